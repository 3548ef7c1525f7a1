"""Group commit: one thread advances several writes through their steps. See `fs/atomic.py`.

A thread per write would be slower, because every system call passes the GIL to another thread. A write gets a
dedicated thread only when it must block, so that it delays no other write.
"""

import asyncio
import collections
import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from acp_server.fs.steps import CleanupCallback, StepMode, Steps

_GROUP_SIZE = 8  # small, so that responses for one group overlap with writing the next
_MAX_IN_FLIGHT = 48  # each holds four descriptors, and may need a thread
_MAX_PER_DIRECTORY = 20  # so that a stalled directory leaves capacity for the others
_SLOW_SECONDS = 0.01  # after this, a group is assumed to be I/O-bound, and the next one starts
_STALL_SECONDS = 0.1  # after this additional time, a group is split


class _PendingWrite(NamedTuple):
    steps: Steps[Any]
    future: asyncio.Future[Any]
    directory: str


class _WriteGroup:
    def __init__(self, *writes: _PendingWrite) -> None:
        self.writes = collections.deque(writes)

    def pop_writes(self) -> Iterator[_PendingWrite]:
        """Safe to call from two threads concurrently."""
        with contextlib.suppress(IndexError):
            while True:
                yield self.writes.popleft()


class GroupWriter:
    """Runs generator-based writes in groups. An instance belongs to one event loop."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_MAX_IN_FLIGHT, "writer")
        # The pending writes of each directory. Only the first `_MAX_PER_DIRECTORY` are admitted.
        self._writes_by_directory: dict[str, list[_PendingWrite]] = {}
        # Admitted, but not yet grouped.
        self._ready_writes: collections.deque[_PendingWrite] = collections.deque()
        self._group_timers: dict[_WriteGroup, asyncio.TimerHandle] = {}
        # The next group starts when this one finishes or is marked slow.
        self._blocking_group: _WriteGroup | None = None
        self._in_flight_count = 0
        self._finished_writes: collections.deque[tuple[_PendingWrite, BaseException]] = collections.deque()
        self._cleanup_lock = threading.Lock()

    def submit[T](self, steps: Steps[T], directory: str = "") -> asyncio.Future[T]:
        self._loop = asyncio.get_running_loop()
        write = _PendingWrite(steps, self._loop.create_future(), directory)
        directory_writes = self._writes_by_directory.setdefault(directory, [])
        directory_writes.append(write)
        if len(directory_writes) <= _MAX_PER_DIRECTORY:
            self._ready_writes.append(write)
            self._start_group()
        return write.future

    def _start_group(self) -> None:
        size = min(len(self._ready_writes), _GROUP_SIZE, _MAX_IN_FLIGHT - self._in_flight_count)
        if size and not self._blocking_group:
            group = self._blocking_group = _WriteGroup(*[self._ready_writes.popleft() for _ in range(size)])
            self._in_flight_count += size
            self._group_timers[group] = self._loop.call_later(_SLOW_SECONDS, self._mark_group_slow, group)
            self._submit_group(group)

    def _mark_group_slow(self, group: _WriteGroup) -> None:
        self._group_timers[group] = self._loop.call_later(_STALL_SECONDS, self._split_group, group)
        self._blocking_group = None
        self._start_group()

    def _submit_group(self, group: _WriteGroup) -> None:
        with contextlib.suppress(RuntimeError):  # no thread can be started, so an existing one runs it later
            self._executor.submit(self._run_group, group)

    def _run_group(self, group: _WriteGroup) -> None:
        """Runs in a worker thread. Futures resolve before the cleanup, unless another is still running."""
        cleanups = self._run_steps(group)
        resolves_first = self._cleanup_lock.acquire(blocking=False)
        try:
            if resolves_first:
                self._loop.call_soon_threadsafe(self._resolve_futures, group)
        finally:
            for cleanup in cleanups:
                cleanup()
            if resolves_first:
                self._cleanup_lock.release()
            else:
                self._loop.call_soon_threadsafe(self._resolve_futures, group)

    def _run_steps(self, group: _WriteGroup) -> list[CleanupCallback]:
        """Advance the writes round-robin until all have finished or moved to dedicated threads."""
        cleanups = []
        for write in group.pop_writes():
            try:
                while callable(step := next(write.steps)):
                    cleanups.append(step)
            except BaseException as exception:  # StopIteration carries the result
                self._finished_writes.append((write, exception))
                continue
            if step is StepMode.DEDICATED_THREAD and group in self._group_timers:
                self._submit_group(_WriteGroup(write))
            else:
                group.writes.append(write)
        return cleanups

    def _split_group(self, group: _WriteGroup) -> None:
        """Move the queued writes of `group` to dedicated threads, because the current step may hang."""
        for write in group.pop_writes():
            self._submit_group(_WriteGroup(write))
        self._resolve_futures(group)

    def _resolve_futures(self, group: _WriteGroup) -> None:
        if timer := self._group_timers.pop(group, None):
            timer.cancel()
        if self._blocking_group is group:
            self._blocking_group = None
        while self._finished_writes:
            write, exception = self._finished_writes.popleft()
            self._release_slot(write)
            if write.future.cancelled():
                continue
            if isinstance(exception, StopIteration):
                write.future.set_result(exception.value)
            else:
                write.future.set_exception(exception)
        self._start_group()

    def _release_slot(self, write: _PendingWrite) -> None:
        self._in_flight_count -= 1
        directory_writes = self._writes_by_directory[write.directory]
        directory_writes.remove(write)
        if len(directory_writes) >= _MAX_PER_DIRECTORY:
            self._ready_writes.append(directory_writes[_MAX_PER_DIRECTORY - 1])
        elif not directory_writes:
            del self._writes_by_directory[write.directory]
