"""The history of one workspace, as used by the chat, the CLI and the daemon."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator
from typing import Literal

import attrs

from acp_server.fs.audit import Audit
from acp_server.fs.errors import FsError
from acp_server.fs.history import (
    git_metadata,
    outside,
    patch,
    pruning,
    turn_locks,
    undo_preparation,
    unsaved_text,
)
from acp_server.fs.history.access import StoreAccess, contains_path, find_workspace
from acp_server.fs.history.comparison import Comparison
from acp_server.fs.history.entries import ChangeSummary, HistoryEntry, Journal, TurnReport, truncate_text
from acp_server.fs.history.history_limits import HistoryLimits
from acp_server.fs.history.objects import BlobStore
from acp_server.fs.history.request import UndoRequest
from acp_server.fs.history.snapshotter import ProgressCallback
from acp_server.fs.history.timeline import Timeline, is_alive
from acp_server.fs.history.trees import Snapshot, TreeStore, snapshot_to_json
from acp_server.fs.history.undo_result import UndoResult
from acp_server.fs.history.undo_runner import run_undo
from acp_server.fs.history.watcher import ChangeWatcher
from acp_server.fs.paths import StrPath, is_within
from acp_server.fs.rules.path_rules import PathRules

# Polling without a watcher, or retrying a slow snapshot that failed, uses at most 1/10 of the elapsed time.
_BACKOFF_FACTOR = 10
_SLOW_FAILURE_SECONDS = 3.0


@attrs.define
class OpenTurn:
    """A turn that has begun. Pass it to `History.end`, whether or not it is recorded."""

    entry: HistoryEntry
    failure: FsError | None = None  # if set, the turn is not recorded and cannot be undone
    lock: turn_locks.TurnLock | None = None
    _outside_writes: set[str] = attrs.field(init=False, factory=set)

    def track_outside_write(self, path: str) -> None:
        """Call before the resolved `path` is written. If no root contains it, a change to it is reported."""
        known_paths = [*self.entry.before, *self.entry.outside_before]
        if path in self._outside_writes or contains_path(known_paths, path) or os.path.isdir(path):
            return
        self._outside_writes.add(path)
        if self.lock:
            self.lock.append_report(
                "outside", path, json.dumps(snapshot_to_json({path: outside.stat_file(path)}))
            )

    def record_report(self, kind: Literal["commands", "files"], key: str, text: str) -> None:
        """Persist an item that the agent reported, in case `History.end` is never called."""
        if self.lock:
            self.lock.append_report(kind, key, text)


class History:
    """Records each turn's changes under a set of roots, and reverts them. `root` identifies the history.

    All methods block, raise only `FsError`, and are safe to call from any thread and any process.
    """

    def __init__(
        self,
        root: StrPath,
        *more_roots: StrPath,
        rules: PathRules | None = None,
        record_hidden: bool = True,
        audit: Audit | None = None,
        stores_directory: StrPath | None = None,
        limits: HistoryLimits | None = None,
        watch: bool = True,
        watch_files: bool = True,
        monitored_paths: Iterable[StrPath] = (),
    ) -> None:
        """Configure the history without opening it. Without `rules`, the last session's rules apply.

        `record_hidden=False` excludes hidden files, which a sandboxed agent cannot modify. `stores_directory`
        contains the stores of all workspaces. `watch_files=False` speeds up the first snapshot, but makes
        each later one a full scan. Changes under `monitored_paths` are reported, but cannot be undone.
        """
        self._limits = limits or HistoryLimits()
        watcher = ChangeWatcher(watch, with_files=watch_files)
        roots, audit = (root, *more_roots), audit or Audit()
        self._access = StoreAccess(
            roots, stores_directory, rules, record_hidden, audit, self._limits, watcher, monitored_paths
        )
        self.root, self.roots = self._access.root, self._access.roots
        self.unrecorded_roots = self._access.unrecorded_roots
        self._cached_failure: tuple[float, FsError] | None = None  # the earliest retry time, and the error
        self._changed_at: float | None = None
        self._last_snapshot: Snapshot = {}
        self._next_scan_time = 0.0

    find_workspace = staticmethod(find_workspace)

    def prepare(self, progress: ProgressCallback | None = None) -> None:
        """Take the first snapshot ahead of the first turn."""
        with self._access.open_timeline() as timeline:
            self._checkpoint(timeline, progress)
        self.remove_abandoned()

    def remove_abandoned(self) -> None:
        """Prune the stores of the workspaces that are no longer used."""
        with self._access.open_timeline():
            pruning.prune_abandoned(self._access.stores_directory, self._limits)
            turn_locks.remove_abandoned(self._access.lock_directory, self._limits.age_seconds)

    def begin(
        self,
        *,
        agent: str | None = None,
        session: str | None = None,
        prompt: str | None = None,
        progress: ProgressCallback | None = None,
        in_terminal: bool = False,
        after: HistoryEntry | None = None,
    ) -> OpenTurn:
        """Take a snapshot before the agent starts. If that fails, the result's `failure` is the error.

        A command `in_terminal` does not signal completion, so an undo may end its turn whenever no files are
        changing. It also keeps running between turns, so all changes since the turn `after` belong to this
        one.
        """
        first_line = prompt and prompt.strip().partition("\n")[0]
        entry = HistoryEntry(
            kind="turn", started=time.time(), agent=truncate_text(agent), session=truncate_text(session)
        )
        entry.prompt, entry.in_terminal = truncate_text(first_line), in_terminal
        turn = OpenTurn(entry)
        try:
            with self._access.open_timeline() as timeline:
                if after and after.after and not _was_undo_since(timeline.journal, after):
                    timeline.start_turn(entry, after.after)
                else:
                    timeline.start_turn(entry, self._checkpoint(timeline, progress))
                if after and after.outside_after:
                    entry.outside_before = after.outside_after
                else:
                    entry.outside_before = timeline.scan_outside(self._access.monitored_paths, entry.before)
                self._acquire_turn_lock(turn, entry.number)
                timeline.journal.save_entry(entry)
        except FsError as failure:
            turn.failure, entry.failure = failure, failure.message
            entry.number, entry.state, entry.before = 0, "not_recorded", {}
            entry.outside_before = {}
            self._access.save_or_defer(entry)
            with contextlib.suppress(OSError):
                self._acquire_turn_lock(turn, entry.number)
        return turn

    def end(
        self,
        turn: OpenTurn,
        report: TurnReport | None = None,
        editor_texts: unsaved_text.EditorTexts | None = None,
    ) -> HistoryEntry:
        """Take a snapshot after the agent has finished. If that fails, the next snapshot ends the turn."""
        entry = turn.entry
        entry.report = report or entry.report
        try:
            if turn.failure:
                entry.ended = time.time()
                self._access.save_or_defer(entry)
                return entry
            with self._access.open_timeline() as timeline:
                if entry.in_terminal:
                    entry = turn.entry = _get_last_segment(timeline, entry)
                try:
                    after = timeline.take_snapshot(self._access.snapshot_roots, is_urgent=True)
                except FsError:
                    timeline.journal.save_entry(entry)
                    timeline.database.commit()
                    raise
                unsaved_text.preserve_unsaved_text(timeline, entry, after, editor_texts or {})
                timeline.finish_entry(entry, after, "done")
                self._last_snapshot, self._changed_at = after, None
            with contextlib.suppress(FsError), self._access.open_timeline() as timeline:
                pruning.prune_if_due(timeline.database, self._limits)
            return entry
        finally:
            if turn.lock:
                turn.lock.release()
                if turn.failure:
                    turn_locks.remove_lock_file(self._access.lock_directory, turn.lock.name)

    def end_if_idle(self, turn: int | None = None) -> None:
        """End `turn` (default: the newest) as an undo would, if it is a running terminal turn."""
        with self._access.open_for_reading() as database:
            journal = Journal(database)
            turns = (candidate for candidate in journal.iter_newest_first() if candidate.kind == "turn")
            newest = next(
                (candidate for candidate in turns if candidate.summary or candidate.state == "running"), None
            )
            entry = newest if turn is None else journal.find_entry(turn)
        if entry and entry.in_terminal and entry.state == "running":
            with self._access.open_timeline() as timeline:
                undo_preparation.end_idle_turns(timeline)

    def poll_last_change(self) -> float | None:
        """Return the `time.monotonic` time at which this method last detected a change.

        Return None if it has detected none since the last snapshot. It is cheap enough to call every second.
        Rewriting a file with the same bytes may count as a change.
        """
        with self._access.lock:
            changed_directories = self._access.snapshotter.watcher.poll()
            if changed_directories is not None:
                changed = bool(changed_directories)
            elif changed := time.monotonic() >= self._next_scan_time:
                started, previous_snapshot = time.monotonic(), self._last_snapshot
                # The command must keep running. `end` hits the same error, and reports it.
                with contextlib.suppress(FsError), self._access.open_timeline() as timeline:
                    self._last_snapshot = timeline.take_snapshot(self._access.snapshot_roots)
                changed = previous_snapshot != self._last_snapshot
                self._next_scan_time = started + _BACKOFF_FACTOR * (time.monotonic() - started)
            if changed:
                self._changed_at = time.monotonic()
            return self._changed_at

    def entries(self, limit: int | None = None) -> list[HistoryEntry]:
        """Return up to `limit` entries, newest first."""
        with self._access.open_for_reading() as database:
            return [
                self._annotate_failure(candidate)
                for candidate in itertools.islice(Journal(database).iter_newest_first(), limit)
            ]

    def list_undos_before(self, turn: OpenTurn, *, since: float) -> list[HistoryEntry]:
        """Return the undos and redos since the previous turn of `turn`'s session, oldest first.

        For a session's first turn, return those that started at or after the timestamp `since`.
        """
        undo_entries: list[HistoryEntry] = []
        with self._access.store.open_for_reading() as database:
            for entry in Journal(database).iter_newest_first():
                if entry.kind != "turn":
                    if entry.target and entry.summary:
                        undo_entries.append(entry)
                elif entry.session == turn.entry.session and entry.number != turn.entry.number:
                    return undo_entries[::-1]
        return [entry for entry in reversed(undo_entries) if entry.started >= since]

    def list_changing_turns(self, session: str | None, *, first: int) -> list[int]:
        """Return the numbers, from `first` on, of `session`'s turns that have changes and are not undone."""
        with self._access.store.open_for_reading() as database:
            turns = (
                entry
                for entry in Journal(database).list_since(first)
                if entry.kind == "turn" and entry.session == session
            )
            return [candidate.number for candidate in turns if candidate.summary and not candidate.undone]

    @contextlib.contextmanager
    def comparing(self, turn: int | None = None, *, since: int | None = None) -> Iterator[Comparison]:
        """Yield the changes of `turn`, or all changes from the start of turn `since` to the end of `turn`.

        `turn` defaults to the newest agent turn with changes.
        """
        with self._access.open_for_reading() as database:
            journal, tree_store = Journal(database), TreeStore(BlobStore(database))
            entry = self._annotate_failure(
                journal.get_newest_changing_turn() if turn is None else journal.get_entry(turn)
            )
            if first := journal.find_entry(since):
                entry.before = first.before
                entry.outside_before |= first.outside_before
                entry.hook_directories = git_metadata.find_hook_directories(
                    tree_store, entry.before, entry.after
                )
                if first.outside_git and entry.outside_git:
                    entry.outside_git = entry.outside_git._replace(before=first.outside_git.before)
                entry.summary = ChangeSummary.from_changes(entry.iter_changes(tree_store))
            yield Comparison(entry, self.root, tree_store, self._access.load_scope(database))

    def diff(self, turn: int | None = None) -> Iterator[bytes]:
        """Yield the chunks of a patch for `git apply`."""
        with self.comparing(turn) as comparison:
            comparison.require_recorded()
            yield from patch.generate_patch(comparison)

    def undo(
        self,
        turn: int | None = None,
        *,
        paths: Iterable[StrPath] = (),
        force: bool = False,
        dry_run: bool = False,
        session: str | None = None,
    ) -> UndoResult:
        """Revert `turn`, by default the newest agent turn that has changes and is not undone."""
        selected_paths = [self._resolve_path(path) for path in paths]
        return self._run_undo(UndoRequest("undo", turn, selected_paths, force, dry_run, session))

    def redo(self, *, force: bool = False, dry_run: bool = False, session: str | None = None) -> UndoResult:
        """Revert the last undo."""
        return self._run_undo(UndoRequest("redo", None, (), force, dry_run, session))

    def forget(self) -> None:
        with self._access.lock, self._access.store.acquire_lock():
            turn_locks.require_no_turn(self._access.lock_directory, [self.root])
            self._access.store.clear()
            self._cached_failure = None

    def close(self) -> None:
        """Close the watcher, and cancel any snapshot in progress in another thread."""
        self._access.snapshotter.stopping.set()
        with self._access.lock:
            self._access.snapshotter.watcher.close()

    def _annotate_failure(self, entry: HistoryEntry) -> HistoryEntry:
        if (
            entry.kind == "turn"
            and entry.state == "running"
            and not is_alive(entry, self._access.lock_directory)
        ):
            entry.failure = (
                "It has stopped, but its end could not be recorded yet. "
                "`acp-server undo --dry-run` shows the reason."
            )
        return entry

    def _resolve_path(self, user_path: StrPath) -> str:
        """Make `user_path` absolute.

        Symlinks within `root` are not followed, as they are recorded as links.
        """
        path = os.path.normpath(os.path.join(self.root, user_path))
        if is_within(path, self.root) or "\0" in path:
            return path
        return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))

    def _run_undo(self, request: UndoRequest) -> UndoResult:
        if not self._access.store.exists():
            raise FsError(
                "path_not_found",
                f"There is nothing to {request.kind}",
                "No turn was recorded here. A workspace that was moved has its history under its old path.",
            )
        with self._access.open_timeline() as timeline:
            return run_undo(timeline, self._access.snapshot_roots, request)

    def _checkpoint(self, timeline: Timeline, progress: ProgressCallback | None) -> Snapshot:
        if self._cached_failure and time.monotonic() < self._cached_failure[0]:
            raise self._cached_failure[1]
        started = time.monotonic()
        try:
            self._last_snapshot = timeline.checkpoint(self._access.snapshot_roots, progress=progress)
            self._changed_at = None
        except FsError as failure:
            # Cache the error, or an oversized workspace would delay every prompt only to fail again.
            if (elapsed_seconds := time.monotonic() - started) > _SLOW_FAILURE_SECONDS:
                self._cached_failure = started + _BACKOFF_FACTOR * elapsed_seconds, failure
            raise
        return self._last_snapshot

    def _acquire_turn_lock(self, turn: OpenTurn, number: int) -> None:
        if turn.lock:
            turn.lock.release()
        turn.lock = turn_locks.TurnLock(
            self._access.lock_directory,
            turn_locks.RunningTurn(self.roots or [self.root], number, turn.entry.agent),
        )
        turn.entry.lock_name = turn.lock.name


def _was_undo_since(journal: Journal, turn: HistoryEntry) -> bool:
    return any(
        entry.target and entry.started >= (turn.ended or 0) for entry in journal.list_since(turn.number)
    )


def _get_last_segment(timeline: Timeline, turn: HistoryEntry) -> HistoryEntry:
    """Return the last segment of a terminal `turn`, and write the earlier segments to the audit log.

    An undo may have split the turn or moved its start.
    """
    timeline.finish_interrupted()
    segments = [
        candidate
        for candidate in timeline.journal.list_since(turn.number)
        if candidate.lock_name == turn.lock_name
    ]
    *ended_segments, last_segment = segments or [turn]
    for segment in ended_segments:
        timeline.audit_changes(segment)
    return attrs.evolve(last_segment, report=turn.report)
