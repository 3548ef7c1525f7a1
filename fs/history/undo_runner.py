"""Runs an undo or a redo: snapshot, plan and restore."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Sequence

import attrs

from acp_server.fs.errors import FsError
from acp_server.fs.history import git_metadata, undo_preparation, vcs
from acp_server.fs.history.directory_stack import DirectoryStack, make_readable
from acp_server.fs.history.entries import HistoryEntry, Journal
from acp_server.fs.history.history_limits import HistoryLimits
from acp_server.fs.history.packed_list import BATCH_SIZE
from acp_server.fs.history.plan import SkippedPath, UndoPlan
from acp_server.fs.history.planner import UndoPlanner
from acp_server.fs.history.request import UndoRequest, select_entry, select_paths
from acp_server.fs.history.restore import Restorer
from acp_server.fs.history.timeline import Timeline
from acp_server.fs.history.trees import Snapshot, is_directory
from acp_server.fs.history.undo_result import UndoResult, build_undo_result, get_inverse_kind
from acp_server.fs.history.walk import get_staging_prefix
from acp_server.fs.history.worktrees import find_branches_in_use, merge_other_worktree_changes


def run_undo(timeline: Timeline, roots: Sequence[str], request: UndoRequest) -> UndoResult:
    journal = timeline.journal
    timeline.audit.require_writable()
    undo_preparation.end_inactive_turns(timeline, roots)
    target = select_entry(journal, request)
    attempts = _list_earlier_attempts(journal, target)
    attempt = next(
        (latest for latest in attempts[:1] if latest.state == "cut_short" and not latest.undone), None
    )
    first_attempt = attempt and (journal.find_entry(attempt.resumes) or attempt)
    before, extent = _get_undo_extent(timeline, target)
    current = undo_preparation.take_undo_snapshot(timeline, before, target.after)
    before, after_turn = (
        merge_other_worktree_changes(timeline.trees, snapshot, target.after, current)
        for snapshot in (before, target.after)
    )
    interrupted = first_attempt.before if first_attempt else None
    planner = UndoPlanner(
        timeline.trees,
        timeline.scope,
        target.number,
        force=request.force,
        paths=select_paths(timeline, target, request) or extent,
        mapped_paths=timeline.snapshotter.mapped_paths,
        branches_in_use=find_branches_in_use(timeline.trees, target.after, interrupted or current),
        earlier_attempts=[
            (earlier_attempt.before, earlier_attempt.after)
            for earlier_attempt in attempts
            if not earlier_attempt.undone
        ],
        interrupted=interrupted,
    )
    plan = planner.build_plan(before, after_turn, current)
    if plan.unreadable_paths and not request.dry_run:
        _make_paths_readable(list(current), plan.unreadable_paths)
        current = timeline.take_snapshot(list(current), full_scan=True, is_urgent=True)
        planner.made_readable = set(plan.unreadable_paths)
        plan = planner.build_plan(before, after_turn, current)
    if not request.paths and (skipped_head := _get_skipped_outside_head(target)):
        plan.skipped.append(skipped_head)
    for skipped in () if request.paths else _iter_skipped_outside_paths(timeline, target):
        plan.skipped.append(skipped)
    if request.dry_run or not (plan.steps or timeline.snapshotter.stale_temporary_files):
        result = build_undo_result(request, target, plan)
        if request.dry_run or request.paths or not result.is_final:
            return result

    entry = HistoryEntry(
        kind=get_inverse_kind(target), started=time.time(), session=request.session, before=current
    )
    entry.target, entry.subject = target.number, target.subject or target.number
    if attempt and first_attempt:
        entry.resumes, attempt.resumed = first_attempt.number, True
        journal.save_entry(attempt)
    after, failures = _apply_plan(timeline, entry, plan)
    result = build_undo_result(request, target, plan, failures)
    # The turn is undone if no paths remain, and no change outside the roots is still to be reported.
    if request.paths:
        planner.paths, planner.force = extent, False
        remaining_plan = planner.build_plan(before, after_turn, after)
        is_last = not (remaining_plan.steps or any(_iter_skipped_outside_paths(timeline, target)))
        _mark_undone(journal, target, is_last and build_undo_result(request, target, remaining_plan).is_final)
    else:
        _mark_undone(journal, target, result.is_final)
    timeline.finish_entry(entry, after, "done")
    return attrs.evolve(result, number=entry.number, is_command_running=bool(journal.list_running()))


def _apply_plan(
    timeline: Timeline, entry: HistoryEntry, plan: UndoPlan
) -> tuple[Snapshot, dict[str, FsError]]:
    """Apply `plan`. Return the resulting snapshot, and the error of each failed path."""
    newest = next(timeline.journal.iter_newest_first())
    if newest.state == "running":  # a terminal turn, which restarts after the undo
        entry.number, newest.number = newest.number, 0
        timeline.journal.save_entry(newest)
    timeline.journal.save_entry(entry)
    timeline.database.commit()
    restorer = Restorer(list(entry.before), timeline.trees.objects, get_staging_prefix(timeline.database))
    restorer.apply_steps(plan.steps, timeline.snapshotter.stale_temporary_files)
    for path, error in restorer.failures.items():
        timeline.audit.record_denial(
            error, route=entry.kind, session=entry.session, intent="write", path=path
        )
    # Compute the snapshot from the steps. A rescan would attribute concurrent changes to the undo.
    after, completed_steps = entry.before, (step for step in plan.steps if step.path not in restorer.failures)
    while batch := {
        step.path: restorer.moved.get(step.path, step.target)
        for step in itertools.islice(completed_steps, BATCH_SIZE)
    }:
        after = timeline.trees.replace_nodes(after, batch)
    return after, restorer.failures


def _get_skipped_outside_head(target: HistoryEntry) -> SkippedPath | None:
    if not (target.outside_git and target.outside_change):
        return None
    git_directory, before, _ = target.outside_git
    current = git_metadata.read_outside_head(list(target.before))
    if current and current.commit == before:
        return None
    return SkippedPath(
        git_directory, "git_outside", f"HEAD was {before}, and is {current.commit if current else 'gone'}"
    )


def _iter_skipped_outside_paths(timeline: Timeline, target: HistoryEntry) -> Iterator[SkippedPath]:
    for change in target.list_outside_changes(timeline.trees):
        if not change.is_incidental and (change.before or os.path.lexists(change.path)):
            yield SkippedPath(change.path, "outside", change.kind)
    for path in target.unscanned_paths:
        yield SkippedPath(path, "outside", "unknown")


def _list_earlier_attempts(journal: Journal, target: HistoryEntry) -> list[HistoryEntry]:
    """Return the entries that tried to revert `target`, newest first."""
    return [entry for entry in reversed(journal.list_since(target.number)) if entry.target == target.number]


def _get_undo_extent(timeline: Timeline, target: HistoryEntry) -> tuple[Snapshot, set[str] | None]:
    """Return the snapshot to restore, and the paths that may be modified (None for all).

    The entry of an interrupted undo also contains the user's changes up to the next snapshot, which a redo
    must not revert.
    """
    first = timeline.journal.find_entry(target.resumes) or target
    undone = timeline.journal.find_entry(target.target)
    if undone is None or (first is target and target.state != "cut_short"):
        return first.before, None
    paths = set()
    for root in undone.before:
        for path, before, after in timeline.trees.iter_differences(
            root, undone.before[root], undone.after[root]
        ):
            if not (
                before
                and after
                and is_directory(before)
                and is_directory(after)
                and before.mode == after.mode
            ):
                paths.add(vcs.find_directory(path) or "".join(path.partition("/.git/")[:2]).rstrip("/"))
    return first.before, paths


def _make_paths_readable(roots: Sequence[str], paths: Sequence[str]) -> None:
    with contextlib.closing(DirectoryStack(roots)) as directories:
        for path in paths:
            with contextlib.suppress(OSError):
                make_readable(*directories.open_parent(path), HistoryLimits().depth)


def _mark_undone(journal: Journal, target: HistoryEntry, undone: bool) -> None:
    """Set `undone` along the chain of targets: a redo's undo, that undo's turn, and so on.

    Reverting an undo, even partly, marks its turn as not undone.
    """
    target.undone = undone
    journal.save_entry(target)
    value = False
    while earlier := journal.find_entry(target.target):
        earlier.undone, value = value, undone and not value
        target = journal.save_entry(earlier)
