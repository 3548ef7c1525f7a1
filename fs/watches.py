"""Inotify instances that share one budget of watches. The kernel's limit is per user."""

import enum
import errno
import math
import os
import time
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inotify_simple import Event

_LIMIT_FILES = ("/proc/sys/fs/inotify/max_user_watches", "/proc/sys/user/max_inotify_watches")
_REDUCED_BUDGET_SECONDS = 300.0


class Priority(enum.Enum):
    """The fraction of the budget up to which a watch is granted. The remainder is for higher priorities."""

    HISTORY_FILE = 0.7
    HISTORY_DIRECTORY = 0.9
    SANDBOX_DIRECTORY = 0.95
    MOUNT = 1.0


class _Budget:
    """Half of the kernel's limit, or less after ENOSPC has shown that other programs hold the rest."""

    def __init__(self) -> None:
        self.instances: weakref.WeakSet[Inotify] = weakref.WeakSet()
        self.max_watches = 0
        self._reduced_max_watches, self._reduced_until = 0, -math.inf

    def count_watches(self) -> int:
        return sum(len(instance.descriptors) for instance in self.instances)

    def get_limit(self) -> int:
        return self._reduced_max_watches if time.monotonic() < self._reduced_until else self.max_watches

    def reduce_limit(self) -> None:
        self._reduced_max_watches = self.count_watches() // 2
        self._reduced_until = time.monotonic() + _REDUCED_BUDGET_SECONDS


_budget = _Budget()


class Inotify:
    """Not thread-safe. Callers check `count_available` before they add a watch, and poll beyond it."""

    def __init__(self) -> None:
        """Raises `OSError` if the user has no instance left."""
        import ctypes

        import inotify_simple  # only Linux has it

        _budget.max_watches = min(map(_read_limit, _LIMIT_FILES)) // 2
        # By default, inotify_simple locates libc by running ldconfig, or else a compiler from PATH.
        inotify_simple._libc = self._libc = ctypes.CDLL(None, use_errno=True)
        self._get_errno = ctypes.get_errno
        self._inotify = inotify_simple.INotify()
        self._ignored_flag = int(inotify_simple.flags.IGNORED)
        self._fd: int = self._inotify.fileno()
        self.descriptors: set[int] = set()
        _budget.instances.add(self)

    def fileno(self) -> int:
        return self._fd

    def count_available(self, priority: Priority) -> int:
        """Return how many more watches of this priority the process may add. Negative if it has too many."""
        return int(_budget.get_limit() * priority.value) - _budget.count_watches()

    def add_watch(self, path: bytes, mask: int) -> int:
        """Return the watch descriptor. Raises `OSError`; after ENOSPC, the caller must release watches."""
        # Without the binding's wrapper, which would take as long as the call itself.
        descriptor: int = self._libc.inotify_add_watch(self._fd, path, mask)
        if descriptor < 0:
            if (error_number := self._get_errno()) == errno.ENOSPC:
                _budget.reduce_limit()
            raise OSError(error_number, os.strerror(error_number), os.fsdecode(path))
        self.descriptors.add(descriptor)
        return descriptor

    def remove_watch(self, descriptor: int) -> None:
        self.descriptors.discard(descriptor)
        self._libc.inotify_rm_watch(self._fd, descriptor)  # fails only if the watch is already removed

    def read_events(self) -> list[Event]:
        events: list[Event] = self._inotify.read(timeout=0)
        self.descriptors.difference_update(event.wd for event in events if event.mask & self._ignored_flag)
        return events

    def close(self) -> None:
        self.descriptors.clear()
        self._inotify.close()


def _read_limit(path: str) -> int:
    with open(path) as file:
        return int(file.read())
