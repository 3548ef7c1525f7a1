"""Identifies the program that a command line starts, including through runners such as `npx` or `node`."""

import os
import re
from collections.abc import Sequence

# Maps each runner (a program that starts another) to its options that take a value.
_RUNNERS = {
    "env": ("-u", "--unset", "-C", "--chdir"),
    "nice": ("-n",),
    "python": ("-X", "-W"),
    **dict.fromkeys(("node", "nodejs", "bun", "deno"), ("-r", "--require", "--import", "--env-file")),
    **dict.fromkeys(
        ("npx", "npm", "pnpm", "pnpx", "yarn", "bunx"),
        ("-p", "--package", "--prefix", "--registry", "--cache"),
    ),
    **dict.fromkeys(
        ("uv", "uvx", "pipx"),
        ("-p", "--python", "--from", "--spec", "--with", "--index", "--directory", "--project"),
    ),
}
_SUBCOMMANDS = {"exec", "x", "dlx", "run", "tool"}
_INLINE_CODE_OPTIONS = {"-c", "-e", "--call", "--eval"}


def get_program_name(command: Sequence[str]) -> str:
    """Return the npm package that `command` starts, or else the program's file name, without a version."""
    argument = _find_program_argument(command)
    _, separator, package_path = argument.rpartition("node_modules/")
    if separator and not package_path.startswith(".bin/"):
        package = "/".join(package_path.split("/")[: 2 if package_path.startswith("@") else 1])
        return re.sub("-(linux|darwin).*", "", package)  # native binaries have one package per platform
    argument = argument.removeprefix("npm:")
    name = argument if argument.startswith("@") else os.path.basename(argument)
    return re.sub(r"(?<=.)[@=<>~\[].*", "", name, flags=re.DOTALL)


def _find_program_argument(command: Sequence[str]) -> str:
    """Return the element of `command` that names the program.

    Later arguments are ignored, so that an argument such as `claude` cannot expose that agent's credentials.
    """
    runner = ""
    arguments = iter(command)
    for argument in arguments:
        name = os.path.basename(argument).rstrip("0123456789.")  # python3.12
        if name in _RUNNERS:
            runner = name
        elif not runner:
            return argument
        elif argument in _INLINE_CODE_OPTIONS:
            break
        elif argument in _RUNNERS[runner]:
            next(arguments, None)
        elif not (argument.startswith("-") or argument in _SUBCOMMANDS or re.match(r"\w+=(?!=)", argument)):
            return argument
    return runner
