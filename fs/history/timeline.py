"""Starts and ends entries so that every change on disk belongs to one. Requires the store's lock."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import Literal

import attrs

from acp_server.fs.audit import Audit
from acp_server.fs.events import ChangeEvent
from acp_server.fs.history import git_metadata, pruning, turn_locks
from acp_server.fs.history.changes import Change, RepositoryChange
from acp_server.fs.history.entries import ChangeSummary, EntryState, HistoryEntry, Journal, OutsideGit
from acp_server.fs.history.objects import BlobStore
from acp_server.fs.history.outside import UNSCANNED, OutsideScanner
from acp_server.fs.history.scope import PreviousSnapshot, SnapshotScope
from acp_server.fs.history.snapshotter import ProgressCallback, Snapshotter
from acp_server.fs.history.store import Database
from acp_server.fs.history.trees import FILE, Snapshot, TreeStore, snapshot_from_json
from acp_server.fs.history.watcher import ChangedDirectories
from acp_server.fs.history.worktrees import merge_other_worktree_changes


class Timeline:
    def __init__(
        self,
        database: Database,
        recorder: Snapshotter,
        scope: SnapshotScope,
        lock_directory: str,
        audit: Audit,
    ) -> None:
        self.database = database
        self.journal = Journal(database)
        self.trees = TreeStore(BlobStore(database))
        self.snapshotter = recorder
        self.scope = scope
        self.lock_directory = lock_directory
        self.audit = audit

    def take_snapshot(
        self,
        roots: Sequence[str],
        *,
        full_scan: bool = False,
        only_directories: ChangedDirectories | None = None,
        is_urgent: bool = False,
        progress: ProgressCallback | None = None,
    ) -> Snapshot:
        previous_snapshot = PreviousSnapshot(
            self.trees, self.journal.get_head(), in_turn=bool(self.journal.list_running())
        )
        with pruning.clean_up_on_failure(self):
            return self.snapshotter.take_snapshot(
                self.database,
                self.scope,
                roots,
                previous_snapshot,
                full_scan=full_scan,
                only_directories=only_directories,
                is_urgent=is_urgent,
                progress=progress,
            )

    def checkpoint(
        self,
        roots: Sequence[str],
        *,
        full_scan: bool = False,
        only_directories: ChangedDirectories | None = None,
        is_urgent: bool = False,
        progress: ProgressCallback | None = None,
    ) -> Snapshot:
        """Take a snapshot.

        Attribute its changes to an interrupted turn, or else to an external-change entry.
        """
        self.finish_interrupted()
        current = self.take_snapshot(
            roots,
            full_scan=full_scan,
            only_directories=only_directories,
            is_urgent=is_urgent,
            progress=progress,
        )
        if not self.journal.list_running():
            head = self.journal.get_head()
            before = {root: head[root] for root in roots if root in head}
            entry = HistoryEntry.from_external_changes(
                self.trees, before, {root: current[root] for root in before}, time.time()
            )
            if entry.summary:
                self.journal.save_entry(entry)
        self.journal.advance_head(current)
        self.database.commit()
        return current

    def finish_interrupted(self) -> None:
        """End the turns and undos whose process has exited."""
        # Undos come first, since ending one changes the `before` snapshot of a terminal turn.
        for undo in (candidate for candidate in self.journal.list_running() if candidate.kind != "turn"):
            self.finish_entry(undo, self.take_snapshot(list(undo.before), is_urgent=True), "cut_short")
        for entry in self.journal.list_running():
            if not is_alive(entry, self.lock_directory):
                if entry.lock_name and (
                    reports := turn_locks.read_reports(self.lock_directory, entry.lock_name)
                ):
                    entry.report = attrs.evolve(
                        entry.report,
                        commands=reports.get("commands", entry.report.commands),
                        files=reports.get("files", entry.report.files),
                    )
                self.finish_entry(entry, self.take_snapshot(list(entry.before), is_urgent=True), "cut_short")

    def start_turn(self, entry: HistoryEntry, before: Snapshot) -> HistoryEntry:
        entry.started, entry.before = time.time(), before
        if head := git_metadata.read_outside_head(list(before)):
            entry.outside_git = OutsideGit(head.git_directory, head.commit, head.commit)
        return self.journal.save_entry(entry)

    def scan_outside(self, paths: Iterable[str], roots: Iterable[str]) -> Snapshot:
        excluded_paths = {*roots, *self.scope.skipped}
        return OutsideScanner(self.trees.objects, excluded_paths, self.snapshotter.limits).scan_paths(paths)

    def split_turn(self, turn: HistoryEntry, current: Snapshot) -> None:
        """End the running `turn` at `current`, and start a new entry under the same lock.

        `History.end` finds both entries. It also audits the first, since only the turn's process has its
        audit log.
        """
        next_segment = HistoryEntry(
            kind="turn", started=0, agent=turn.agent, session=turn.session, prompt=turn.prompt
        )
        next_segment.lock_name, next_segment.in_terminal = turn.lock_name, turn.in_terminal
        next_segment.outside_before = self.scan_outside(turn.outside_before, current)
        self.start_turn(next_segment, current)
        self._save_end(turn, current, "done")

    def record_external_changes(self, turn: HistoryEntry, before: Snapshot) -> None:
        """Set `turn.before` to `before`, and save the difference as an external-change entry."""
        if (
            entry := HistoryEntry.from_external_changes(self.trees, turn.before, before, turn.started)
        ).summary:
            self.journal.save_entry(entry)
        turn.before = before

    def finish_entry(self, entry: HistoryEntry, after: Snapshot, state: EntryState) -> None:
        self._save_end(entry, after, state)
        self.audit_changes(entry)

    def audit_changes(self, entry: HistoryEntry) -> None:
        if entry.kind != "between":
            self.audit.record_activity(
                _build_change_event(entry, entry.kind, change) for change in entry.iter_changes(self.trees)
            )

    def _scan_outside_after(self, turn: HistoryEntry) -> None:
        for text in (
            turn_locks.read_reports(self.lock_directory, turn.lock_name).get("outside", ())
            if turn.lock_name
            else ()
        ):
            turn.outside_before = snapshot_from_json(json.loads(text)) | turn.outside_before
        paths = [path for path, node in turn.outside_before.items() if node != UNSCANNED]
        turn.outside_after = turn.outside_before | self.scan_outside(paths, turn.before)

    def _save_end(self, entry: HistoryEntry, after: Snapshot, state: EntryState) -> None:
        entry.state, entry.ended, entry.after = state, time.time(), after
        other_entries = [
            candidate for candidate in self.journal.list_running() if candidate.number != entry.number
        ]
        if entry.kind == "turn":
            self.record_external_changes(
                entry, merge_other_worktree_changes(self.trees, entry.before, entry.before, after)
            )
            entry.hook_directories = git_metadata.find_hook_directories(self.trees, entry.before, after)
            self._scan_outside_after(entry)
        else:  # restart terminal turns, so that the undo's changes are not attributed to them
            for turn in (candidate for candidate in other_entries if candidate.in_terminal):
                self.start_turn(turn, {root: after.get(root, node) for root, node in turn.before.items()})
        if entry.outside_git:
            head = git_metadata.read_outside_head(list(entry.before))
            entry.outside_git = entry.outside_git._replace(after=head.commit if head else "gone")
        entry.summary = ChangeSummary.from_changes(entry.iter_changes(self.trees))
        if entry.lock_name:
            entry.overlapped = [
                _describe_turn(other, list(entry.before))
                for other in turn_locks.read_overlapping_turns(self.lock_directory, entry.lock_name)
            ]
        self.journal.save_entry(entry)
        self.journal.advance_head(after)
        self.database.commit()
        if entry.lock_name and not any(candidate.lock_name == entry.lock_name for candidate in other_entries):
            turn_locks.remove_lock_file(self.lock_directory, entry.lock_name)


def is_alive(entry: HistoryEntry, lock_directory: str) -> bool:
    """Whether `entry`'s turn lock is held. An undo has none: it holds the store's lock while it runs."""
    return entry.lock_name is not None and turn_locks.is_running(lock_directory, entry.lock_name)


def _describe_turn(other: turn_locks.RunningTurn, roots: Sequence[str]) -> str:
    turn = f"turn {other.number}" if other.number else "a turn"
    location = "" if other.roots[0] == roots[0] else f" in {other.roots[0]}"
    return turn + (f" of {other.agent}" if other.agent else "") + location


def _build_change_event(
    entry: HistoryEntry, by: Literal["turn", "undo", "redo"], change: Change | RepositoryChange
) -> ChangeEvent:
    event = ChangeEvent(path=change.path, change=change.kind, by=by, turn=entry.number, session=entry.session)
    if isinstance(change, RepositoryChange):
        return attrs.evolve(event, recorded=change != entry.outside_change)
    if change.after and change.after.kind == FILE and not (change.hidden or change.exclusion_reason):
        return attrs.evolve(event, recorded=True, bytes=change.after.size, sha256=change.after.digest.hex())
    return attrs.evolve(event, recorded=not change.exclusion_reason)
