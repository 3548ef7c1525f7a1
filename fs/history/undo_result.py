"""The result of an undo or a redo: the reverted paths and the skipped paths."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import attrs

from acp_server.fs import to_printable_name
from acp_server.fs.errors import FsError
from acp_server.fs.history import vcs
from acp_server.fs.history.changes import format_json_path, refs_to_json
from acp_server.fs.history.entries import HistoryEntry
from acp_server.fs.history.git_state import MovedRef
from acp_server.fs.history.packed_list import PackedList
from acp_server.fs.history.plan import RestoreStep, SkippedPath, SkipReason, UndoPlan
from acp_server.fs.history.request import UndoRequest
from acp_server.fs.history.trees import DIRECTORY, is_directory

Action = Literal["restored", "merged", "moved", "removed"]

MAX_LISTED = 10_000  # in JSON

_PERMANENT_REASONS: set[SkipReason] = {"not_recorded", "git_outside", "outside", "inseparable"}


class RevertedFile(NamedTuple):
    path: str
    action: Action
    is_directory: bool


class RevertedRepository(NamedTuple):
    path: str
    # "held": a ref or the index has changed since the turn, so only missing objects were restored.
    action: Literal["restored", "removed", "held"]
    refs: list[MovedRef]  # `before` precedes the turn, and `after` precedes the undo
    object_file_count: int


@attrs.frozen(slots=False)
class UndoResult:
    kind: Literal["undo", "redo"]
    target: HistoryEntry  # the reverted entry: for a redo, an undo
    number: int | None  # of the undo's entry, or None if it changed nothing
    dry_run: bool
    files: Collection[RevertedFile]
    repositories: list[RevertedRepository]
    skipped: Collection[SkippedPath]
    has_selected_paths: bool  # the request was limited to some paths
    is_command_running: bool = False  # under `acp-server run`

    @functools.cached_property
    def skip_reasons(self) -> set[SkipReason]:
        return {skipped.reason for skipped in self.skipped}

    @property
    def is_final(self) -> bool:
        """Whether another attempt, even with `force`, could revert nothing more."""
        has_retained_repository = any(repository.action == "held" for repository in self.repositories)
        return not has_retained_repository and self.skip_reasons.isdisjoint(
            {"changed_since", "in_the_way", "in_use", "failed"}
        )

    @property
    def complete(self) -> bool:
        if not (self.is_final and self.skip_reasons.isdisjoint(_PERMANENT_REASONS)):
            return False
        return all(skipped.detail != "over_limit" for skipped in self.skipped)

    def list_cautions(self, quote: Callable[[str], str] = str) -> list[str]:
        """Return warnings for the user. `quote` escapes untrusted text."""
        turn, cautions = f"Turn {self.target.number}", []
        if self.target.overlapped:
            cautions.append(
                f"{turn} ran at the same time as {', '.join(map(quote, self.target.overlapped))}. "
                "Their changes cannot be distinguished, so all that changed while it ran is included."
            )
        if self.target.state == "cut_short" and self.target.kind == "turn":
            cautions.append(
                f"{turn} was interrupted, and its end was recorded later. "
                "Whatever else changed until then cannot be distinguished, and is included."
            )
        if self.is_command_running:
            cautions.append("A command is still running here. If it is an agent, tell it what was reverted.")
        return cautions

    def to_json(self, root: str) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "turn": self.number,
            "takesBack": self.target.number,
            "dryRun": self.dry_run,
            "complete": self.complete,
            "files": [
                {"path": format_json_path(item.path, root), "action": item.action}
                for item in itertools.islice(self.files, MAX_LISTED)
            ],
            "repositories": [
                {
                    "path": format_json_path(item.path, root),
                    "action": item.action,
                    "refs": refs_to_json(item.refs),
                    "objectFilesRestored": item.object_file_count,
                }
                for item in self.repositories
            ],
            "left": [
                {
                    "path": format_json_path(item.path, root),
                    "because": item.reason,
                    "detail": item.detail and to_printable_name(item.detail),
                }
                for item in itertools.islice(self.skipped, MAX_LISTED)
            ],
            "truncated": max(len(self.files), len(self.skipped)) > MAX_LISTED,
            "cautions": list(map(to_printable_name, self.list_cautions())),
        }


def get_inverse_kind(target: HistoryEntry) -> Literal["undo", "redo"]:
    """Return the kind of entry that reverts `target`: `undo 5` is a redo if entry 5 is an undo."""
    return "redo" if target.kind == "undo" else "undo"


def build_undo_result(
    request: UndoRequest,
    target: HistoryEntry,
    plan: UndoPlan,
    failures: Mapping[str, FsError] = MappingProxyType({}),
) -> UndoResult:
    added_or_removed: set[str | None] = set()  # repositories whose files are not listed individually
    failed_repositories: set[str | None] = set()
    object_counts = Counter[str | None]()
    for step in plan.steps if plan.repositories else ():
        if step.path in failures:
            failed_repositories.add(step.git_directory or vcs.find_directory(step.path))
        elif step.path == step.git_directory and is_directory(step.current) != is_directory(step.target):
            added_or_removed.add(step.git_directory)
        elif step.role == "object" and step.target and not is_directory(step.target):
            object_counts[step.git_directory] += 1
    files = PackedList(
        RevertedFile(step.path, _get_action(step), step.node.kind == DIRECTORY)
        for step in plan.steps
        if step.path not in failures and step.git_directory not in added_or_removed and _should_list(step)
    )
    repositories = [
        RevertedRepository(
            item.path,
            "held" if item.is_retained else "removed" if item.is_removed else "restored",
            item.refs,
            object_counts[item.path],
        )
        for item in plan.repositories
        if item.is_retained or item.path not in failed_repositories
    ]
    failed = (SkippedPath(path, "failed", error.cause) for path, error in failures.items())
    planned = (item for item in plan.skipped if item.reason != "displaced" or item.path not in failures)
    skipped = PackedList(itertools.chain(planned, failed))
    return UndoResult(
        get_inverse_kind(target),
        target,
        None,
        request.dry_run,
        files,
        repositories,
        skipped,
        bool(request.paths),
    )


def _get_action(step: RestoreStep) -> Action:
    return (
        "moved" if step.moved_from else "merged" if step.merged else "restored" if step.target else "removed"
    )


def _should_list(step: RestoreStep) -> bool:
    """Whether to list `step`. A directory that is added or removed along with its files is omitted."""
    node = step.node
    if node.exclusion_reason:
        return bool(step.moved_from) and not step.is_displacement
    if step.group and vcs.find_directory(step.path[len(step.group) :]):
        return False  # the directory is listed as one repository
    if step.git_directory:
        return step.role == "plain" and not is_directory(node)
    return not is_directory(node) or not node.size or bool(step.current and step.target)
