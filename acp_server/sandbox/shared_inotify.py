"""The directory listings and the inotify instance that one sandbox's watchers share.

There are two readers: `watcher.py` maintains the masks, and the git guard's watcher protects repositories.
Each has its own thread and `InotifyReader`, so that slow work in one never delays the other. The thread that
wakes first reads the kernel's events and dispatches them to both.
"""

import contextlib
import errno
import os
import select
import threading
from collections.abc import Iterator

from inotify_simple import Event, flags

from acp_server.fs.errors import make_os_error
from acp_server.fs.watches import Inotify, Priority
from acp_server.sandbox.listings import ListingCache
from acp_server.sandbox.pinned_roots import PinnedRoots

_WATCH_FLAGS = int(flags.ONLYDIR | flags.DONT_FOLLOW | flags.MASK_ADD)
_MAX_PENDING_EVENTS = 16384  # as in the kernel's own queue
_EVENTS_LOST = Event(-1, flags.Q_OVERFLOW, 0, "")


class SharedInotify:
    def __init__(self, stop_fd: int | None = None) -> None:
        """The readers stop waiting when the descriptor `stop_fd` is readable, or after `stop_readers`."""
        self.listings = ListingCache()
        self.pinned_roots = PinnedRoots()
        self.inotify: Inotify | None = None  # without one, the readers poll
        with contextlib.suppress(OSError):
            self.inotify = Inotify()
        self._descriptors: dict[str, int] = {}  # by directory
        self._required_descriptors: set[int] = set()
        self.stop_fd = os.eventfd(0) if stop_fd is None else stop_fd
        self.lock = threading.RLock()
        self.readers: list[InotifyReader] = []

    def add_watch(self, directory: str, mask: int, is_required: bool) -> int:
        """Return the watch descriptor. Raises `OSError`, with ENOSPC if none is available. Hold `lock`."""
        priority = Priority.MOUNT if is_required else Priority.SANDBOX_DIRECTORY
        if not (inotify := self.inotify) or (
            self._descriptors.get(directory) not in inotify.descriptors
            and inotify.count_available(priority) <= 0
        ):
            raise make_os_error(errno.ENOSPC)
        try:
            descriptor = self._descriptors[directory] = inotify.add_watch(
                os.fsencode(directory), mask | _WATCH_FLAGS
            )
        except OSError as error:
            if error.errno == errno.ENOSPC and self._release_excess_watches(inotify):
                return self.add_watch(directory, mask, is_required)
            raise
        if is_required:
            self._required_descriptors.add(descriptor)
        return descriptor

    def forget_watch(self, descriptor: int, directory: str) -> None:
        """Call it, with `lock` held, when the kernel has removed a watch."""
        self._required_descriptors.discard(descriptor)
        if self._descriptors.get(directory) == descriptor:
            del self._descriptors[directory]

    def _release_excess_watches(self, inotify: Inotify) -> bool:
        """Return to the reduced budget, which frees watches for the editor. False if none can be released."""
        excess_count = max(0, -inotify.count_available(Priority.SANDBOX_DIRECTORY))
        released = sorted(inotify.descriptors - self._required_descriptors, reverse=True)[:excess_count]
        for descriptor in released:
            inotify.remove_watch(descriptor)
        for reader in self.readers:
            reader.drop_watches(released)
        return bool(released)

    def stop_readers(self) -> None:
        os.eventfd_write(self.stop_fd, 1)

    def close(self) -> None:
        """Call this after the readers' threads have exited."""
        for fd in (self.stop_fd, *(reader.wakeup_fd for reader in self.readers)):
            os.close(fd)
        self.pinned_roots.close()
        if self.inotify:  # closing blocks for several milliseconds, so do it in the background
            threading.Thread(target=self.inotify.close, daemon=True).start()


class InotifyReader:
    """One reader's watched directories and pending events. Any thread may add a directory."""

    def __init__(self, tree: SharedInotify) -> None:
        self._tree = tree
        self._directories: dict[int, str] = {}  # by watch descriptor
        self._masks: dict[int, int] = {}  # this reader's event mask, by watch descriptor
        self._pending_events: list[Event] = []
        self.wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        tree.readers.append(self)

    def get_directories(self) -> set[str]:
        with self._tree.lock:
            return set(self._directories.values())

    def add_watch(self, directory: str, mask: int, *, is_required: bool = False) -> int:
        """Return the watch descriptor. Raises `OSError`, with ENOSPC if the caller has to poll instead."""
        with self._tree.lock:
            descriptor = self._tree.add_watch(directory, mask, is_required)
            self._directories[descriptor] = directory
            self._masks[descriptor] = self._masks.get(descriptor, 0) | mask
        return descriptor

    def drop_watches(self, descriptors: list[int]) -> None:
        """Report lost events, so that the reader rescans and starts to poll. Hold the tree's lock."""
        if dropped := self._directories.keys() & descriptors:
            for descriptor in dropped:
                self._tree.forget_watch(descriptor, self._directories.pop(descriptor))
                del self._masks[descriptor]
            self._enqueue_events([_EVENTS_LOST])

    def wait(self, timeout_seconds: float | None = None) -> bool:
        """Block until events may be available. Return False if the reader must stop."""
        poller = select.poll()
        for fd in (self._tree.stop_fd, self._tree.inotify, self.wakeup_fd):
            if fd is not None:
                poller.register(fd, select.POLLIN)
        return self._tree.stop_fd not in dict(
            poller.poll(None if timeout_seconds is None else timeout_seconds * 1000)
        )

    def pop_events(self) -> Iterator[tuple[str | None, Event]]:
        """Yield each pending event with its directory. A directory of None means that events were lost."""
        with self._tree.lock:
            events = self._tree.inotify.read_events() if self._tree.inotify else []
            for reader in self._tree.readers:
                reader._enqueue_events(events)
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self.wakeup_fd)
            pending_events, self._pending_events = self._pending_events, []
        for event in pending_events:
            if event.wd == _EVENTS_LOST.wd:
                yield None, event
            elif event.mask & flags.IGNORED:
                with self._tree.lock:
                    self._tree.forget_watch(event.wd, self._directories.pop(event.wd, ""))
                    self._masks.pop(event.wd, None)
            # Looked up late, as an earlier event may rename it.
            elif directory := self._directories.get(event.wd):
                yield directory, event

    def _enqueue_events(self, events: list[Event]) -> None:
        unconditional_mask = int(flags.IGNORED | flags.Q_OVERFLOW)
        if matching_events := [
            event for event in events if event.mask & (self._masks.get(event.wd, 0) | unconditional_mask)
        ]:
            self._pending_events += matching_events
            if len(self._pending_events) > _MAX_PENDING_EVENTS:
                self._pending_events[_MAX_PENDING_EVENTS:] = [_EVENTS_LOST]
            os.eventfd_write(self.wakeup_fd, 1)
