"""Cache a result until one of the files that it was computed from changes."""

import os
import time
from collections.abc import Callable, Collection

_SECOND_NS = 10**9
_FINE_TICK_NS = _SECOND_NS // 20
_COARSE_TICK_NS = 2 * _SECOND_NS
_MAX_CACHED_RESULTS = 1024


def _is_ctime_stable(stat_result: os.stat_result, now_ns: int) -> bool:
    """Whether another change would alter the ctime. Changes within one clock tick have the same ctime."""
    ctime_ns = stat_result.st_ctime_ns
    return now_ns - ctime_ns >= (_FINE_TICK_NS if ctime_ns % (_SECOND_NS // 100) else _COARSE_TICK_NS)


class _DirectoryProbe:
    """Tracks which of `names` exist in `directory`. They are probed again only if its ctime changes."""

    def __init__(self, directory: str, names: Collection[str]) -> None:
        self._directory = directory
        self._names = names
        now_ns, stat_result = time.time_ns(), os.stat(directory)
        self._inode = stat_result.st_ino
        self._checked_ctime_ns = stat_result.st_ctime_ns if _is_ctime_stable(stat_result, now_ns) else -1
        self.existing_names = self._find_existing_names()

    def is_unchanged(self) -> bool:
        now_ns, stat_result = time.time_ns(), os.stat(self._directory)
        if stat_result.st_ino != self._inode:
            return False
        if stat_result.st_ctime_ns != self._checked_ctime_ns:
            if self._find_existing_names() != self.existing_names:
                return False
            if _is_ctime_stable(stat_result, now_ns):
                self._checked_ctime_ns = stat_result.st_ctime_ns
        return True

    def _find_existing_names(self) -> list[str]:
        return [name for name in self._names if os.access(self._directory + name, os.F_OK)]


class FileVersions:
    """Detects changes to the recorded paths. Record a path before reading it, or a change can be missed."""

    def __init__(self) -> None:
        self._signatures: set[tuple[bytes, int, int, int]] = set()
        self._missing_paths: set[bytes] = set()
        self._probes: list[_DirectoryProbe] = []
        self._is_cacheable = True

    def record_path(self, path: str) -> bool:
        """Record the stat signature of `path`, and return whether it exists."""
        name, now_ns = os.fsencode(path), time.time_ns()
        try:
            stat_result = os.stat(name)
        except OSError:
            self._missing_paths.add(name)
            return False
        self._signatures.add((name, stat_result.st_ino, stat_result.st_ctime_ns, stat_result.st_mtime_ns))
        self._is_cacheable &= _is_ctime_stable(stat_result, now_ns)
        return True

    def record_names(self, directory: str, names: Collection[str]) -> list[str] | None:
        """Record and return which of `names` exist in `directory`, or None if it is inaccessible.

        `directory` must end in a slash.
        """
        try:
            probe = _DirectoryProbe(directory, names)
        except OSError:
            self._missing_paths.add(os.fsencode(directory))
            return None
        self._probes.append(probe)
        return probe.existing_names

    def include(self, other: FileVersions) -> None:
        self._signatures |= other._signatures
        self._missing_paths |= other._missing_paths
        self._probes += other._probes
        self._is_cacheable &= other._is_cacheable

    def mark_uncacheable(self) -> None:
        """Mark the result as uncacheable, so that each lookup recomputes it."""
        self._is_cacheable = False

    def is_unchanged(self) -> bool:
        try:
            for name, inode, ctime_ns, mtime_ns in self._signatures:
                stat_result = os.stat(name)
                if (
                    stat_result.st_ctime_ns != ctime_ns
                    or stat_result.st_ino != inode
                    or stat_result.st_mtime_ns != mtime_ns
                ):
                    return False
            for probe in self._probes:
                if not probe.is_unchanged():
                    return False
        except OSError:
            return False
        for name in self._missing_paths:
            if os.access(name, os.F_OK):  # faster than a stat that raises
                return False
        return self._is_cacheable


class FileCache[Key, Result]:
    """Memoizes `compute` per key until a file that it recorded changes. Thread-safe without a lock."""

    def __init__(self, compute: Callable[[Key, FileVersions], Result]) -> None:
        self._compute = compute
        self._results: dict[Key, tuple[Result, FileVersions]] = {}

    def get(self, key: Key, dependent: FileVersions | None = None) -> Result:
        """Return the result for `key`. Add its input files to `dependent`, a derived result's versions."""
        cached = self._results.get(key)
        if not (cached and cached[1].is_unchanged()):
            versions = FileVersions()
            cached = self._compute(key, versions), versions
            if len(self._results) >= _MAX_CACHED_RESULTS:
                self._results.clear()
            self._results[key] = cached
        if dependent:
            dependent.include(cached[1])
        return cached[0]
