"""Selects and validates the entry and the paths that an undo or a redo reverts."""

from collections.abc import Sequence
from typing import Literal

import attrs

from acp_server.fs.errors import CommandHintError, FsError, quote
from acp_server.fs.history import git_state, vcs
from acp_server.fs.history.entries import HistoryEntry, Journal
from acp_server.fs.history.timeline import Timeline
from acp_server.fs.paths import is_within

_LIST_TURNS_HINT = "`acp-server history` lists the turns."


@attrs.frozen
class UndoRequest:
    kind: Literal["undo", "redo"]
    number: int | None
    paths: Sequence[str]  # absolute
    force: bool
    dry_run: bool
    session: str | None  # the requesting session


def select_entry(journal: Journal, request: UndoRequest) -> HistoryEntry:
    if request.number is not None:
        entry = journal.get_entry(request.number)
    elif default_entry := next(
        (
            candidate
            for candidate in journal.iter_newest_first()
            if _is_default_target(candidate, request.kind)
        ),
        None,
    ):
        entry = default_entry
    else:
        raise CommandHintError("path_not_found", f"There is nothing to {request.kind}", _LIST_TURNS_HINT)
    if entry.state == "not_recorded":
        raise FsError(
            "path_not_found",
            f"Turn {entry.number} was not recorded, so it cannot be undone",
            f"To undo an earlier turn, give its number. {_LIST_TURNS_HINT}",
        )
    if entry.state == "running":
        raise CommandHintError(
            "hash_mismatch", f"Turn {entry.number} has changed nothing so far", _LIST_TURNS_HINT
        )
    if entry.undone:
        raise CommandHintError("hash_mismatch", f"Turn {entry.number} is already undone", _LIST_TURNS_HINT)
    return entry


def _is_default_target(entry: HistoryEntry, kind: str) -> bool:
    if kind == "redo":
        return entry.kind == "undo" and not entry.undone and not entry.resumed
    return (
        entry.kind == "turn" and not entry.undone and (bool(entry.summary) or entry.state == "not_recorded")
    )


def select_paths(timeline: Timeline, target: HistoryEntry, request: UndoRequest) -> set[str]:
    for path in request.paths:
        if not any(is_within(path, root) for root in target.before):
            raise FsError("path_outside_workspace", f"{quote(path)} is outside the workspace")
        work_tree, _, git_relative_path = path.partition("/.git/")
        if git_relative_path and not git_state.is_plain_file(git_relative_path):
            raise FsError(
                "parse_error", "Git's state goes back as a whole", f"Name {quote(work_tree + '/.git')}."
            )
        directory = vcs.find_directory(path)
        if directory and directory != path and not any(is_within(root, directory) for root in target.before):
            raise FsError(
                "parse_error", "Version control metadata is restored as a whole", f"Name {quote(directory)}."
            )
        before, after = (
            timeline.trees.find_node(snapshot, path) for snapshot in (target.before, target.after)
        )
        if before == after:
            hint = f"`acp-server history {target.number}` lists what it changed."
            raise CommandHintError(
                "path_not_found", f"Turn {target.number} did not change {quote(path)}", hint
            )
    return set(request.paths)
