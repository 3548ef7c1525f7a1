"""The locations of acp-server's config and state. No agent may read or write them."""

import os

# Overrides both the config and the state directory. A replay sets it to isolate itself from the user's.
HOME_VARIABLE = "ACP_SERVER_HOME"

# Set inside a sandbox, where these directories are not the user's real ones.
SANDBOX_VARIABLE = "ACP_SERVER_SANDBOXED"


def get_state_directory() -> str:
    """The directory for the history and other persistent state. `create_state_directory` creates it."""
    return _resolve_xdg_directory("XDG_STATE_HOME", "~/.local/state")


def create_state_directory() -> str:
    os.makedirs(directory := get_state_directory(), 0o700, exist_ok=True)
    os.chmod(directory, 0o700)
    return directory


def get_config_path() -> str:
    return os.path.join(_resolve_xdg_directory("XDG_CONFIG_HOME", "~/.config"), "config.toml")


def contains_home(directory: str) -> bool:
    """Whether `directory` is or contains the user's home. Only --workspace can make it a root."""
    return f"{os.path.realpath(os.path.expanduser('~'))}/".startswith(
        os.path.realpath(directory).rstrip("/") + "/"
    )


def _resolve_xdg_directory(variable: str, default: str) -> str:
    if os.path.isabs(home := os.environ.get(HOME_VARIABLE, "")):
        return home
    # The XDG specification says to ignore a relative path, which would resolve inside the workspace.
    base = os.environ.get(variable, "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser(default), "acp-server")
