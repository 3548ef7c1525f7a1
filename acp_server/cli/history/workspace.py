"""The code that the history commands share: finding the workspace, and reporting errors."""

import argparse
import contextlib
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Callable

from acp_server.cli.arguments import CommandParser, UsageError
from acp_server.fs import Audit, FsError
from acp_server.fs.history import History
from acp_server.fs.history.access import has_history
from acp_server.printable import escape_unencodable_output, escape_unprintable


def create_parser(name: str, description: str, *, with_json: bool = True) -> CommandParser:
    parser = CommandParser(f"acp-server {name}", description=description)
    parser.add_argument(
        "--workspace", metavar="DIR", help="default: the one containing the current directory"
    )
    if with_json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def get_current_directory() -> str:
    """Return the current directory, falling back to $PWD if an agent has deleted it."""
    with contextlib.suppress(OSError):
        return os.getcwd()
    if os.path.isabs(directory := os.environ.get("PWD", "")):
        return os.path.realpath(directory)
    raise UsageError("the current folder is gone; name it with --workspace")


def find_root(options: argparse.Namespace) -> str:
    if options.workspace and has_history(options.workspace):
        return os.path.realpath(str(options.workspace))  # even if an enclosing workspace has a newer turn
    if options.workspace is not None and not os.path.isdir(options.workspace):
        raise UsageError(f"--workspace: {options.workspace!r} is not a directory, and has no history")
    start = options.workspace or get_current_directory()
    return History.find_workspace(start) or os.path.realpath(start)


def run_command(root: str, command: Callable[[History], int], audit: Audit | None = None) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # exit silently on a closed pipe, as with `| head`
    escape_unencodable_output()
    logging.getLogger("acp_server").setLevel(logging.ERROR)  # the report already lists each failure
    gc.set_threshold(100_000, 2, 2)  # a large turn allocates many objects, but few cycles
    try:
        with contextlib.closing(History(root, audit=audit, watch=False)) as history:
            return command(history)
    except FsError as error:
        sys.stdout.flush()
        print(f"acp-server: {escape_unprintable(error.message)}", file=sys.stderr)
        return 1


def print_json(value: object) -> None:
    """Print `value` as ASCII JSON, so that it contains no terminal control characters."""
    print(json.dumps(value, indent=2).replace("\x7f", "\\u007f"))
