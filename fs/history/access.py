"""Selects a history's roots and store, and opens the store for reading or writing."""

import contextlib
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence

import attrs

from acp_server.directories import contains_home, get_state_directory
from acp_server.fs.audit import Audit, log
from acp_server.fs.errors import CommandHintError, FsError, as_fs_error, quote
from acp_server.fs.history.entries import HistoryEntry, Journal
from acp_server.fs.history.history_limits import HistoryLimits
from acp_server.fs.history.objects import BlobStore
from acp_server.fs.history.scope import SnapshotScope
from acp_server.fs.history.snapshotter import Snapshotter
from acp_server.fs.history.store import Database, HistoryStore
from acp_server.fs.history.timeline import Timeline, is_alive
from acp_server.fs.history.trees import TreeStore, is_same_node
from acp_server.fs.history.watcher import ChangeWatcher
from acp_server.fs.paths import StrPath, is_within
from acp_server.fs.rules.path_rules import PathRules

_LOCK_DIRECTORY_NAME = "running"  # a sibling of the stores


def resolve_stores_directory(configured_directory: StrPath | None) -> str:
    return os.path.realpath(configured_directory or os.path.join(get_state_directory(), "history"))


def find_workspace(path: StrPath, stores_directory: StrPath | None = None) -> str | None:
    """Return the directory at or above `path` that has a history, preferring the one with the newest turn.

    If a candidate is a repository or a worktree, a turn of an enclosing workspace counts only if it changed a
    path inside that candidate.
    """
    current_path = os.path.realpath(path)
    ancestors = [current_path]
    while current_path != "/":
        ancestors.append(current_path := os.path.dirname(current_path))
    resolved_stores_directory = resolve_stores_directory(stores_directory)
    roots = [
        root for root in ancestors if HistoryStore.for_workspace(root, resolved_stores_directory).exists()
    ]
    repository_root = next((root for root in roots if os.path.lexists(f"{root}/.git")), None)
    return max(
        roots,
        key=lambda root: _get_last_turn_time(resolved_stores_directory, root, repository_root),
        default=None,
    )


def has_history(root: StrPath, stores_directory: StrPath | None = None) -> bool:
    return HistoryStore.for_workspace(
        os.path.realpath(root), resolve_stores_directory(stores_directory)
    ).exists()


def _get_last_turn_time(stores_directory: str, root: str, repository_root: str | None) -> float:
    with (
        contextlib.suppress(FsError),
        HistoryStore.for_workspace(root, stores_directory).open_for_reading() as database,
    ):
        turns = (entry for entry in Journal(database).iter_newest_first() if entry.kind == "turn")
        if repository_root and not is_within(root, repository_root):
            find_node = TreeStore(BlobStore(database)).find_node
            turns = (
                entry
                for entry in turns
                if not (
                    entry.state == "running"
                    and is_alive(entry, os.path.join(stores_directory, _LOCK_DIRECTORY_NAME))
                )
                and not is_same_node(
                    find_node(entry.before, repository_root), find_node(entry.after, repository_root)
                )
            )
        return next((entry.started for entry in turns), 0)
    return math.inf  # select a corrupt store, so that its error is reported and no other workspace is undone


def contains_path(directories: Iterable[str], path: str) -> bool:
    return any(is_within(path, directory) for directory in directories)


def _remove_nested(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if sum(is_within(path, other) for other in paths) == 1]


class StoreAccess:
    def __init__(
        self,
        roots: Sequence[StrPath],
        stores_directory: StrPath | None,
        rules: PathRules | None,
        record_hidden: bool,
        audit: Audit,
        limits: HistoryLimits,
        watcher: ChangeWatcher,
        monitored_paths: Iterable[StrPath],
    ) -> None:
        resolved_roots = list(dict.fromkeys(map(os.path.realpath, roots)))
        self.root = resolved_roots[0]
        self.unrecorded_roots = list(filter(contains_home, resolved_roots))
        resolved_roots = [root for root in resolved_roots if root not in self.unrecorded_roots]
        self.roots = _remove_nested(resolved_roots)
        self.stores_directory = resolve_stores_directory(stores_directory)
        self.lock_directory = os.path.join(self.stores_directory, _LOCK_DIRECTORY_NAME)
        self.store = HistoryStore.for_workspace(self.root, self.stores_directory)
        self.snapshotter = Snapshotter(self.store.directory, limits, watcher)
        self.lock = threading.RLock()
        internal_paths = [self.stores_directory, *filter(None, [audit.path])]
        resolved_monitored_paths = _remove_nested(list(dict.fromkeys(map(os.path.realpath, monitored_paths))))
        path_rules = rules or PathRules(hide_secrets=True)
        self._scope = SnapshotScope.from_rules(
            path_rules, resolved_roots, internal_paths, record_hidden, resolved_monitored_paths
        )
        self.snapshot_roots = [*self.roots, *self._scope.git_directories]
        self.monitored_paths = [
            path for path in resolved_monitored_paths if not contains_path(self.snapshot_roots, path)
        ]
        self._has_explicit_rules = rules is not None
        self._audit = audit
        self._pending_entries: dict[int, HistoryEntry] = {}

    @contextlib.contextmanager
    def open_timeline(self) -> Iterator[Timeline]:
        if self.root in self.unrecorded_roots:
            cause = f"{quote(self.root)} is never recorded, as it contains the home directory"
            raise FsError("permission_denied", cause, "Start in a project directory.")
        try:
            with self.lock, self.store.open_for_writing() as database:
                scope = self.load_scope(database)
                database.set_metadata("scope", scope.encoded)
                self._save_pending_entries(database)
                yield Timeline(database, self.snapshotter, scope, self.lock_directory, self._audit)
        except FsError:
            raise
        except Exception as error:
            log.exception("the history failed")
            raise as_fs_error(error, self.root) from error

    @contextlib.contextmanager
    def open_for_reading(self) -> Iterator[Database]:
        """Open the store, first ending any turn whose process was killed so that its changes are listed."""
        with self.store.open_for_reading() as database:
            if any(not is_alive(entry, self.lock_directory) for entry in Journal(database).list_running()):
                with contextlib.suppress(FsError), self.open_timeline() as timeline:
                    timeline.checkpoint(self.snapshot_roots, is_urgent=True)
            generation = database.get_metadata("generation")
            try:
                yield database
            except FsError as error:
                # A reader holds no lock, since it may block on a pager, so pruning can delete its objects.
                if error.kind == "io_error" and database.get_metadata("generation") != generation:
                    raise CommandHintError(
                        "path_not_found",
                        "That turn has just been pruned",
                        "`acp-server history` lists the turns.",
                    ) from error
                raise

    def save_or_defer(self, entry: HistoryEntry) -> None:
        """Save the `entry` of an unrecorded turn, or queue it until the store is writable.

        Without the entry, `undo` would revert the preceding turn.
        """
        if self.root in self.unrecorded_roots:
            return
        with self.lock, contextlib.suppress(FsError):
            self._pending_entries[id(entry)] = entry
            with self.open_timeline():
                pass

    def _save_pending_entries(self, database: Database) -> None:
        for key, entry in list(self._pending_entries.items()):
            number = Journal(database).save_entry(attrs.evolve(entry)).number
            database.commit()
            entry.number = number  # only after the commit, since a rollback frees the number
            del self._pending_entries[key]

    def load_scope(self, database: Database) -> SnapshotScope:
        if not (encoded := database.get_metadata("scope")):
            return self._scope
        stored_scope = SnapshotScope.decode(encoded)
        # An earlier turn may still refer to a git directory that the workspace no longer points to.
        git_directories = sorted({*stored_scope.git_directories, *self._scope.git_directories})
        if self._has_explicit_rules:
            return attrs.evolve(self._scope, git_directories=git_directories)
        skipped = sorted({*stored_scope.skipped, *self._scope.skipped})
        return attrs.evolve(stored_scope, skipped=skipped, git_directories=git_directories)
