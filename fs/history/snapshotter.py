"""Takes snapshots of a set of roots, by a full scan or from the watcher's hints, within the limits."""

import shutil
import threading
import time
from collections.abc import Callable, Collection, Sequence

from acp_server.fs.errors import FsError
from acp_server.fs.history.budget import SnapshotBudget
from acp_server.fs.history.history_limits import MIB, HistoryLimits
from acp_server.fs.history.mappings import MappedFileScanner
from acp_server.fs.history.scope import PreviousSnapshot, SnapshotScope
from acp_server.fs.history.store import Database
from acp_server.fs.history.trees import Snapshot
from acp_server.fs.history.walk import DirectoryCache, TreeWalker, build_file_limit_error
from acp_server.fs.history.watcher import ChangedDirectories, ChangeWatcher

ProgressCallback = Callable[[int], None]  # receives the number of files scanned so far

_FULL_SCAN_INTERVAL_SECONDS = 300.0  # inotify does not report new mounts
_SMALL_SNAPSHOT_BYTES = 4 * MIB


class Snapshotter:
    """Use only while holding the store's lock."""

    def __init__(self, store_directory: str, limits: HistoryLimits, watcher: ChangeWatcher) -> None:
        self.stale_temporary_files: Collection[str] = ()  # from an interrupted undo, as of the last snapshot
        self.mapped_paths: Collection[str] = ()  # mapped for writing, as of the last snapshot
        self.stopping = threading.Event()
        self.watcher = watcher
        self._store_directory = store_directory
        self.limits = limits
        self._mappings = MappedFileScanner()
        self._directory_cache = DirectoryCache()
        self._cache_key: object = None
        self._last_scan_time = 0.0

    def take_snapshot(
        self,
        database: Database,
        scope: SnapshotScope,
        roots: Sequence[str],
        previous_snapshot: PreviousSnapshot,
        *,
        full_scan: bool = False,
        only_directories: ChangedDirectories | None = None,
        progress: ProgressCallback | None = None,
        is_urgent: bool = False,
    ) -> Snapshot:
        """Snapshot `roots`. `full_scan` ignores the watcher's hints, and `only_directories` replaces them.

        With `is_urgent`, for a snapshot that an undo depends on, most of the reserved disk space may be used.
        """
        file_count, budget = 0, self._create_budget(roots, previous_snapshot, is_urgent)

        def count_files(added_count: int) -> None:
            nonlocal file_count
            if self.stopping.is_set():
                raise FsError("io_error", "The history was closed")
            file_count += added_count
            if not budget and file_count > self.limits.files:
                raise build_file_limit_error(self.limits.files)
            if progress and added_count:
                progress(file_count)

        def check_limits() -> None:
            count_files(0)
            if not budget:
                self._require_quota(previous_snapshot.trees.objects.added_bytes)
            self._require_disk_space(previous_snapshot.trees.objects.added_bytes, is_urgent)

        check_limits()
        previous_snapshot.trees.objects.after_batch = check_limits
        # Pruning changes the generation, since it may delete objects that `_directory_cache` references.
        cache_key: object = list(roots), scope, database.get_metadata("generation")
        if only_directories:  # the watcher's hints remain queued for the next complete snapshot
            hints, directory_cache, watcher = (
                only_directories,
                DirectoryCache(trusts_previous_snapshot=True),
                ChangeWatcher(False),
            )
            cache_key = self._cache_key
        else:
            hints = self._consume_hints(is_trusted=not full_scan and cache_key == self._cache_key)
            directory_cache, watcher = self._directory_cache, self.watcher
        self._cache_key = None  # invalid until the walk succeeds
        self.mapped_paths = self._mappings.find_mapped_paths(roots)
        walker = TreeWalker(
            database,
            previous_snapshot,
            scope,
            self.limits,
            watcher,
            directory_cache,
            hints,
            self.mapped_paths,
            count_files,
            budget,
        )
        snapshot = {root: walker.walk_root(root) for root in roots}
        if not budget and sum(node.size for node in snapshot.values() if node) > self.limits.files:
            raise build_file_limit_error(self.limits.files)
        check_limits()
        previous_snapshot.trees.objects.after_batch = lambda: None
        database.commit()
        self._cache_key, self.stale_temporary_files = cache_key, walker.stale_temporary_files
        return snapshot

    def _consume_hints(self, is_trusted: bool) -> ChangedDirectories:
        """Return the watcher's hints. If they are unreliable, clear the cache to force a full scan."""
        hints = self.watcher.consume_hints()
        if (
            hints is None
            or not is_trusted
            or abs(time.time() - self._last_scan_time) > _FULL_SCAN_INTERVAL_SECONDS
        ):
            hints, self._directory_cache, self._last_scan_time = (
                ChangedDirectories(set(), set()),
                DirectoryCache(),
                time.time(),
            )
        return hints

    def _create_budget(
        self, roots: Sequence[str], previous_snapshot: PreviousSnapshot, is_urgent: bool
    ) -> SnapshotBudget | None:
        """Return None for a first snapshot, which must be complete."""
        if not all(root in previous_snapshot.snapshot for root in roots):
            return None
        entry_count = sum(node.size for root in roots if (node := previous_snapshot.snapshot[root]))
        free_bytes, min_free_bytes = self._get_disk_space(is_urgent)
        max_bytes = min(self.limits.quota_bytes, max(free_bytes - min_free_bytes, _SMALL_SNAPSHOT_BYTES))
        return SnapshotBudget(self.limits, entry_count, max_bytes)

    def _get_disk_space(self, is_urgent: bool) -> tuple[int, int]:
        """Return the free bytes on the store's disk, and how many of them must stay free."""
        total, _, free = shutil.disk_usage(self._store_directory)
        return free, min(self.limits.free_bytes, total // 20) // (4 if is_urgent else 1)

    def _require_quota(self, added_bytes: int) -> None:
        if added_bytes > self.limits.quota_bytes:
            raise FsError(
                "file_too_large",
                f"The workspace needs more than the history's {self.limits.quota_bytes // MIB:,} MiB",
                "Start in a smaller folder, move large files out, or use --no-history.",
            )

    def _require_disk_space(self, added_bytes: int, is_urgent: bool) -> None:
        free, min_free_bytes = self._get_disk_space(is_urgent)
        if free < min_free_bytes and not (is_urgent and added_bytes <= _SMALL_SNAPSHOT_BYTES):
            raise FsError(
                "io_error",
                f"The disk that holds the history has only {free // MIB:,} MiB free",
                "Free some disk space.",
            )
