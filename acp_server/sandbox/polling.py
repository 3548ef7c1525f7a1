"""Detect changes by polling, in the directories for which no inotify watch is available."""

import os
import stat
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable

from acp_server.sandbox.listings import CachedListing, ListingCache

_MIN_INTERVAL_SECONDS = 0.05
_INTERVAL_PER_CPU_SECOND = 30  # limits a poller to about 3% of a core

type _Signature = tuple[int, ...]


class Poller[State](ABC):
    """Any thread may add or remove paths. One thread calls `poll_changes`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._states: dict[str, State | None] = {}
        self._next_poll_time = 0.0

    def __contains__(self, path: str) -> bool:
        return path in self._states

    def add_path(self, path: str, *, assume_absent: bool = False) -> None:
        """With `assume_absent`, the next poll reports whatever is at `path` as new."""
        with self._lock:
            if path not in self._states:
                self._states[path] = None if assume_absent else self._read_state(path)

    def retain_paths(self, paths: Container[str]) -> None:
        with self._lock:
            self._states = {path: state for path, state in self._states.items() if path in paths}

    def get_timeout(self, max_seconds: float) -> float:
        """Return the seconds until the next poll is due."""
        return (
            min(max_seconds, max(0, self._next_poll_time - time.monotonic())) if self._states else max_seconds
        )

    def poll_changes(self) -> list[str]:
        """Return the new or changed paths, or nothing if no poll is due."""
        if time.monotonic() < self._next_poll_time:
            return []
        changed_paths: list[str] = []
        cpu_start = time.thread_time()
        with self._lock:
            for path, before in self._states.items():
                after = self._states[path] = self._read_state(path)
                if after is not None and after != before:
                    changed_paths += self._list_changes(path, before, after)
        interval = _INTERVAL_PER_CPU_SECOND * (time.thread_time() - cpu_start)
        self._next_poll_time = time.monotonic() + max(_MIN_INTERVAL_SECONDS, interval)
        return changed_paths

    @abstractmethod
    def _read_state(self, path: str) -> State | None: ...

    @abstractmethod
    def _list_changes(self, path: str, before: State | None, after: State) -> Iterable[str]: ...


class PathPoller(Poller[_Signature]):
    """Reports a path that was created or replaced, or a file that was written."""

    def _read_state(self, path: str) -> _Signature | None:
        try:
            info = os.lstat(path)
        except OSError:
            return None
        return (info.st_ino, info.st_ctime_ns, info.st_size) if stat.S_ISREG(info.st_mode) else (info.st_ino,)

    def _list_changes(self, path: str, before: _Signature | None, after: _Signature) -> Iterable[str]:
        return [path]


class DirectoryPoller(Poller[CachedListing]):
    """Reports the new entries of a directory."""

    def __init__(self, listings: ListingCache) -> None:
        super().__init__()
        self._listings = listings

    def _read_state(self, path: str) -> CachedListing | None:
        try:
            return self._listings.get_listing(path, should_cache=True)
        except OSError:
            return None

    def _list_changes(self, path: str, before: CachedListing | None, after: CachedListing) -> Iterable[str]:
        return [f"{path}/{name}" for name in set(after.names).difference(before.names if before else ())]
