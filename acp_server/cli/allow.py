"""`acp-server allow [HOST...]`: edit or list the persistent host allowlist of a workspace."""

import os
import sys
from collections.abc import Sequence

from acp_server.cli.arguments import CommandParser, UsageError
from acp_server.directories import SANDBOX_VARIABLE, contains_home
from acp_server.hosts import HostError, HostPattern
from acp_server.printable import escape_unencodable_output, escape_unprintable
from acp_server.sandbox.network.allowlist_store import AllowlistEntry, AllowlistStore, AllowlistStoreError

_DESCRIPTION = """\
Allow agents in this directory and its subdirectories to connect to a host, immediately and persistently.
A HOST is a name, *.name or an address, with a port or else 80 and 443. Without HOST, print the allowlist."""


def main(arguments: Sequence[str]) -> int:
    parser = CommandParser("acp-server allow", description=_DESCRIPTION)
    parser.add_argument("hosts", nargs="*", metavar="HOST")
    parser.add_argument("--remove", action="store_true", help="remove these hosts from the allowlist")
    parser.add_argument("--workspace", metavar="DIR", help="default: the current directory; / for everywhere")
    options = parser.parse_intermixed_args(arguments)
    if options.remove and not options.hosts:
        parser.error("--remove needs a HOST")
    if SANDBOX_VARIABLE in os.environ:
        raise UsageError("only the user can allow a host, in a terminal outside the sandbox")
    directory = "." if options.workspace is None else options.workspace
    if not (os.path.isdir(directory) or options.remove):  # the hosts of a deleted project stay listed
        raise UsageError(f"--workspace: {directory!r} is not a folder")
    escape_unencodable_output()
    allowlist, workspace = AllowlistStore(), os.path.realpath(directory)
    # A new terminal starts in the home directory, where an entry would apply to every project.
    if options.hosts and not options.remove and options.workspace is None and contains_home(workspace):
        raise UsageError(
            "change to the project directory first, or pass --workspace / to allow it everywhere"
        )
    try:
        patterns = list(map(HostPattern.parse, options.hosts))
        if options.remove:
            return max(_remove_pattern(allowlist, pattern, workspace) for pattern in patterns)
        for pattern in patterns:
            allowlist.add_entry(entry := AllowlistEntry(pattern, workspace))
            print(f"Allowed {_format_entry(entry)}")
        if not patterns:
            _print_entries(allowlist.read_entries(), workspace)
    except HostError as error:
        raise UsageError(str(error)) from None
    except AllowlistStoreError as error:
        print(f"acp-server: {error}", file=sys.stderr)
        return 1
    return 0


def _print_entries(entries: list[AllowlistEntry], workspace: str) -> None:
    """Print the entries that apply in `workspace` or belong to its subdirectories."""
    prefix = workspace.rstrip("/") + "/"
    matching_entries = [
        entry for entry in entries if entry.is_applicable_in(workspace) or entry.workspace.startswith(prefix)
    ]
    print(
        "\n".join(map(_format_entry, matching_entries))
        or f"No host is allowed in {escape_unprintable(workspace)}"
    )


def _remove_pattern(allowlist: AllowlistStore, pattern: HostPattern, workspace: str) -> int:
    removed = allowlist.remove_entries(pattern, workspace)
    for entry in removed:
        print(f"Removed {_format_entry(entry)}")
    remaining = [
        entry
        for entry in allowlist.read_entries()
        if entry.is_applicable_in(workspace) and entry.pattern.overlaps(pattern)
    ]
    for entry in remaining:
        print(f"acp-server: still allowed: {_format_entry(entry)}", file=sys.stderr)
    if not removed and not remaining:
        print(f"acp-server: {pattern} was not allowed in {escape_unprintable(workspace)}", file=sys.stderr)
    return int(bool(remaining) or not removed)


def _format_entry(entry: AllowlistEntry) -> str:
    return f"{entry.pattern} in {escape_unprintable(entry.workspace)}"
