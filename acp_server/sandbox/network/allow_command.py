"""The `/allow` command: list the allowed hosts, or add or remove persistent allowlist entries."""

import re

from acp_server.fs import FsError
from acp_server.hosts import HostError, HostPattern
from acp_server.sandbox.network.allowlist import Allowlist
from acp_server.sandbox.network.allowlist_store import AllowlistEntry, AllowlistStoreError
from acp_server.session.notifier import format_code
from acp_server.session.session import Session

_REMOVE_OPTION = "--remove"


def run_allow_command(allowlist: Allowlist, session: Session, text: str) -> str:
    """Run `/allow` with the arguments in `text`, and return the Markdown response. Raises `FsError`."""
    arguments, workspace = [argument.strip("'`") for argument in text.split()], session.workspace.root
    try:
        patterns = [HostPattern.parse(argument) for argument in arguments if argument != _REMOVE_OPTION]
        if not patterns:
            return _format_allowlist(allowlist, session)
        if _REMOVE_OPTION in arguments:
            return " ".join(_remove_pattern(allowlist, pattern, workspace) for pattern in patterns)
        for pattern in patterns:
            allowlist.store.add_entry(AllowlistEntry(pattern, workspace))
    except (HostError, AllowlistStoreError) as error:
        raise FsError("parse_error" if isinstance(error, HostError) else "io_error", str(error)) from None
    names = [str(pattern) for pattern in patterns]
    remove_command = session.notifier.format_command(f"allow {_REMOVE_OPTION} {' '.join(names)}")
    hosts = ", ".join(map(format_code, names))
    return f"Allowed {hosts} in this workspace. To revoke: {format_code(remove_command)}"


def _format_allowlist(allowlist: Allowlist, session: Session) -> str:
    patterns_by_source: dict[str, dict[str, None]] = {}
    for grant in allowlist.get_grants([session]):
        patterns_by_source.setdefault(grant.source, {})[format_code(str(grant.pattern))] = None
    lines = "".join(
        f"\n- {_format_source(source)}: {', '.join(names)}" for source, names in patterns_by_source.items()
    )
    summary = f"The agent may reach:\n{lines}" if lines else "No host is listed."
    add_command, remove_command = (
        format_code(session.notifier.format_command(f"allow {arguments}"))
        for arguments in ("HOST", f"{_REMOVE_OPTION} HOST")
    )
    return f"{summary}\n\n{add_command} adds a host permanently, and {remove_command} removes it."


def _format_source(source: str) -> str:
    """Format a grant's `source` as Markdown, with any path or option in a code span."""
    prefix, slash, path = source.partition("/")
    if slash:
        return prefix + format_code(slash + path)
    return source if re.fullmatch(r"[A-Za-z' ]+", source) else format_code(source)


def _remove_pattern(allowlist: Allowlist, pattern: HostPattern, workspace: str) -> str:
    removed_entries = [
        *allowlist.store.remove_entries(pattern, workspace),
        *allowlist.remove_session_grants(pattern),
    ]
    allowlist.refresh()
    name = format_code(str(pattern))
    if remaining_grant := next(
        (grant for grant in allowlist.grants if grant.pattern.overlaps(pattern)), None
    ):
        source = _format_source(remaining_grant.source)
        return f"{name} can still be reached, as {format_code(str(remaining_grant.pattern))} ({source})."
    return f"{name} is no longer allowed." if removed_entries else f"{name} was not allowed."
