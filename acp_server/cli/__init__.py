"""The `acp-server` command line.

`main` dispatches on the first argument to the module of that name, which is imported only then to keep
startup fast. `arguments` merges the command line with the config file (`config`) into `Settings`, and
`startup` has the initialization that the long-running commands share. Usage errors exit with status 2.
"""

import importlib
import os
import sys
from typing import NoReturn

# Each of these modules defines `main(arguments) -> int`. Any other first argument is handled by `stdio`.
COMMANDS = ("run", "allow", "serve", "mcp", "doctor", "replay", "log", "history", "diff", "undo", "redo")


def main() -> NoReturn:
    if sys.platform == "win32":
        sys.exit("acp-server: native Windows is not supported; run it under WSL")
    _ensure_standard_fds()
    arguments = sys.argv[1:]
    name = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "stdio"
    if name in ("stdio", "run") and "--" in arguments[:-1]:
        from acp_server.agent.supervisor_client import prestart_supervisor

        prestart_supervisor()  # its interpreter starts concurrently with the remaining imports

    from acp_server.cli.arguments import CWD_DELETED_MESSAGE, UsageError
    from acp_server.options import SettingsError

    try:
        status = importlib.import_module(f"acp_server.cli.{name}").main(arguments)
    except (UsageError, SettingsError) as error:
        print(f"acp-server: {error}", file=sys.stderr)
        status = 2
    except FileNotFoundError:  # raised for any relative path if the working directory was deleted
        if _has_working_directory():
            raise
        print(f"acp-server: {CWD_DELETED_MESSAGE}", file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)


def _has_working_directory() -> bool:
    try:
        return bool(os.getcwd())
    except OSError:
        return False


def _ensure_standard_fds() -> None:
    """Open /dev/null on closed fds 0 to 2.

    Otherwise the next file opened, such as the audit log, could become stdout and receive protocol messages.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
