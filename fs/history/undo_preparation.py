"""Prepares an undo: checks that no turn is active, and snapshots the paths that the undo may replace."""

import time
from collections.abc import Sequence

from acp_server.fs.errors import FsError
from acp_server.fs.history import git_state, turn_locks, vcs
from acp_server.fs.history.changes import iter_changes
from acp_server.fs.history.entries import ChangeSummary
from acp_server.fs.history.timeline import Timeline
from acp_server.fs.history.trees import DIRECTORY, Snapshot, TreeNode, TreeStore, is_directory, is_same_node
from acp_server.fs.history.watcher import ChangedDirectories

_IDLE_SECONDS = 1.0


def end_inactive_turns(timeline: Timeline, roots: Sequence[str]) -> None:
    """End interrupted turns and idle terminal turns, so that they can be undone."""
    _require_no_chat_turn(timeline, roots)
    end_idle_turns(timeline)


def end_idle_turns(timeline: Timeline) -> None:
    timeline.finish_interrupted()
    for turn in (entry for entry in timeline.journal.list_running() if entry.in_terminal):
        first_snapshot = timeline.take_snapshot(list(turn.before), full_scan=True, is_urgent=True)
        if _has_changes(timeline, turn.before, first_snapshot):
            time.sleep(_IDLE_SECONDS)
            current = timeline.take_snapshot(list(turn.before), full_scan=True, is_urgent=True)
            _require_no_change(timeline, first_snapshot, current)
            timeline.split_turn(turn, current)


def take_undo_snapshot(timeline: Timeline, before: Snapshot, after: Snapshot) -> Snapshot:
    """Rescan the directories where `before` and `after` differ, regardless of the watcher's events."""
    journal, roots = timeline.journal, list(before)
    _require_no_chat_turn(timeline, roots)
    # Scan everything: a running terminal turn continues from this snapshot, and an interrupted undo may have
    # left temporary files in any directory.
    if journal.list_running() or any(
        entry.target and not entry.resumed for entry in journal.list_interrupted()
    ):
        current = timeline.checkpoint(roots, full_scan=True, is_urgent=True)
        for turn in journal.list_running():
            _require_no_change(timeline, turn.before, current)
        return current
    scan_directories, head = ChangedDirectories(set(), set()), journal.get_head()
    for root in roots:
        _collect_scan_directories(
            timeline.trees, scan_directories, root, before[root], after[root], head.get(root)
        )
    return timeline.checkpoint(roots, only_directories=scan_directories, is_urgent=True)


def _collect_scan_directories(
    tree_store: TreeStore,
    scan_directories: ChangedDirectories,
    path: str,
    before: TreeNode | None,
    after: TreeNode | None,
    latest: TreeNode | None,
) -> None:
    """Add `path` to `scan_directories`. Added, removed and git directories are rescanned recursively."""
    if is_same_node(before, after):
        return
    is_metadata = vcs.is_directory_name(path) or git_state.is_git_directory(
        tree_store, path, None, before, after
    )
    if is_directory(before) and is_directory(after) and not is_metadata:
        scan_directories.changed.add(path)
        latest_children = tree_store.get_children(latest)
        # Colocated repositories depend on each other.
        if names := vcs.DIRECTORY_NAMES & latest_children.keys():
            scan_directories.replaced.update(f"{path}/{name}" for name in (*names, ".git"))
        for name, before_child, after_child in tree_store.iter_changed_children(before, after):
            _collect_scan_directories(
                tree_store,
                scan_directories,
                f"{path}/{name}",
                before_child,
                after_child,
                latest_children.get(name),
            )
    # Any other directory on disk is new, and is scanned recursively anyway.
    elif latest and latest.kind == DIRECTORY:
        scan_directories.replaced.add(path)


def _require_no_chat_turn(timeline: Timeline, roots: Sequence[str]) -> None:
    in_terminals = [entry.lock_name for entry in timeline.journal.list_running() if entry.in_terminal]
    # Turns in other worktrees share the git directory, but an undo does not revert their changes.
    work_trees = [root for root in roots if root not in timeline.scope.git_directories]
    turn_locks.require_no_turn(timeline.lock_directory, work_trees, ignored_locks=in_terminals)


def _require_no_change(timeline: Timeline, earlier: Snapshot, current: Snapshot) -> None:
    if _has_changes(timeline, earlier, current):
        raise FsError(
            "hash_mismatch",
            "Files are still changing, and a command is running in this workspace",
            "Wait until it is idle, or stop it with Ctrl-Z.",
        )


def _has_changes(timeline: Timeline, earlier: Snapshot, current: Snapshot) -> bool:
    return bool(ChangeSummary.from_changes(iter_changes(timeline.trees, earlier, current)))
