"""Make npx and uvx use their caches. By default they query the registry, and fail if the proxy denies it."""

import os
from collections.abc import Sequence

# If the package is not cached, uvx goes online, and the denial tells the user which host to allow.
_OFFLINE_IF_CACHED = """
uvx=$1 package=$2; shift 2
"$uvx" --offline --from "$package" python -c '' </dev/null >/dev/null 2>&1 && set -- --offline "$@"
exec "$uvx" "$@"
"""


def get_runner_variables(command: Sequence[str]) -> dict[str, str]:
    return {"npm_config_prefer_offline": "true"} if os.path.basename(command[0]) == "npx" else {}


def wrap_offline_command(command: Sequence[str]) -> Sequence[str]:
    """Wrap `uvx PACKAGE ...` and `uvx --from PACKAGE ...`. Other options may change the required packages."""
    match command:
        case [uvx, "--from", package, *_] | [uvx, package, *_] if os.path.basename(uvx) == "uvx":
            if not package.startswith("-"):
                return ["/bin/sh", "-c", _OFFLINE_IF_CACHED, "sh", uvx, package, *command[1:]]
    return command
