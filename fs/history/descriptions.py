"""Text that the terminal, chat and patch output share. Callers must escape the names in it."""

import re

from acp_server.fs.history import trees
from acp_server.fs.history.changes import Change, RepositoryChange
from acp_server.fs.history.git_state import MovedRef

NOT_RECORDED = {
    "cache": "a cache",
    "packages": "installed packages",
    "hidden": "hidden",
    "too_large": "too large",
    "unreadable": "unreadable",
    "special": "a socket, FIFO or device",
    "unstable": "it changed while it was read",
    "over_limit": "more new data than the history's limits allow",
    "outside": "outside the workspace",
}

BOOKKEEPING = "reflogs or other bookkeeping changed"
UNSCANNED = "writable, outside the workspace, and too large to check for changes"
METADATA = "version control metadata changed"
STAGED = "the index changed"

_MAX_REFS = 20


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def list_annotations(change: Change) -> list[str]:
    """Return the descriptions of `change` that a line diff does not convey."""
    before, after, lines = change.before, change.after, []
    if change.exclusion_reason:
        lines.append(f"not recorded: {NOT_RECORDED[change.exclusion_reason]}")
    elif change.hidden:
        lines.append("hidden")
    if before and after and before.kind != after.kind:
        lines.append(f"was a {trees.KIND_NAMES[before.kind]}, now a {trees.KIND_NAMES[after.kind]}")
    elif before and after and before.mode != after.mode:
        lines.append(f"mode {before.mode:03o} -> {after.mode:03o}")
    elif trees.is_directory(change.node):
        lines.append("empty folder")
    if change.auto_executed:
        lines.append(f"runs later: {change.auto_executed}")
    return lines


def describe_repository_change(change: RepositoryChange) -> list[str]:
    difference = change.difference
    if change.kind != "modified":
        return ["new repository" if change.kind == "added" else "repository deleted"]
    if not change.is_git:
        return [METADATA]
    lines = describe_ref_changes(difference.refs)
    if difference.staged:
        lines.append(STAGED)
    if difference.lost_objects:
        lines.append(f"{format_count(difference.lost_objects, 'object file')} removed or repacked")
    return lines or [BOOKKEEPING]


def describe_ref_changes(refs: list[MovedRef]) -> list[str]:
    """Describe each ref's change from `before` to `after`."""
    lines = []
    for name, before, after in refs:
        if before and after:
            lines.append(
                f"{format_ref_name(name)} moved: {format_ref_value(before)} -> {format_ref_value(after)}"
            )
        elif after:
            lines.append(f"{format_ref_name(name)} created at {format_ref_value(after)}")
        else:
            lines.append(f"{format_ref_name(name)} deleted, was {format_ref_value(before)}")
    return truncate_ref_lines(lines)


def truncate_ref_lines(lines: list[str]) -> list[str]:
    omitted_count = len(lines) - _MAX_REFS
    return (
        lines
        if omitted_count <= 0
        else [*lines[:_MAX_REFS], f"and {format_count(omitted_count, 'more ref')}"]
    )


def format_ref_name(name: str) -> str:
    for prefix, label in (
        ("refs/heads/", "branch "),
        ("refs/tags/", "tag "),
        ("refs/remotes/", ""),
        ("refs/", ""),
    ):
        if name.startswith(prefix):
            return label + name.removeprefix(prefix)
    return name


def format_ref_value(value: str | None) -> str:
    if value is None:
        return "nothing"
    return value[:10] if re.fullmatch("[0-9a-f]{40,64}", value) else value.removeprefix("refs/heads/")
