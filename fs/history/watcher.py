"""Uses inotify to find the directories changed since the last snapshot. This only optimizes a scan."""

import contextlib
import errno
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from acp_server.fs.statfs import LOCAL_TYPES, get_file_system_type
from acp_server.fs.watches import Inotify, Priority

if sys.platform == "linux":
    from inotify_simple import flags

    _EVENTS = int(
        flags.MODIFY
        | flags.CLOSE_WRITE  # the only event for a write through a memory mapping
        | flags.ATTRIB
        | flags.CREATE
        | flags.DELETE
        | flags.MOVED_FROM
        | flags.MOVED_TO
        | flags.DELETE_SELF
        | flags.MOVE_SELF
    )
    _FILE_EVENTS = int(flags.ATTRIB | flags.DONT_FOLLOW | flags.MASK_ADD)
    _LOST_EVENTS = flags.Q_OVERFLOW | flags.UNMOUNT
    _SELF_EVENTS = flags.DELETE_SELF | flags.MOVE_SELF

_MAX_REPLACED_HINTS = 100_000
_MAX_FILE_WATCHES = 100_000  # each pins about 1 KiB of kernel memory


class ChangedDirectories(NamedTuple):
    changed: set[str]  # directories with an event
    replaced: set[str]  # directories that were added or removed, and need a recursive scan


class ChangeWatcher:
    """After a failure the watcher stays closed, and every snapshot is a full scan."""

    def __init__(self, is_enabled: bool, *, with_files: bool = False) -> None:
        self._with_files = with_files
        self._inotify: Inotify | None = None
        self._paths: dict[int, str] = {}  # by watch descriptor: the directory, or the file's parent
        self._local_devices: set[int] = set()
        self._hints: ChangedDirectories | None = ChangedDirectories(set(), set())
        if is_enabled and sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._inotify = Inotify()

    @property
    def is_active(self) -> bool:
        return self._inotify is not None

    def watch_directory(self, directory_fd: int, path: str, device: int) -> None:
        """Call before listing the directory, so that no change is missed between the two."""
        if self._inotify is None:
            return
        if self._inotify.count_available(Priority.HISTORY_DIRECTORY) > 0 and self._is_local(
            directory_fd, device
        ):
            with contextlib.suppress(OSError):
                self._paths[self._inotify.add_watch(b"/proc/self/fd/%d" % directory_fd, _EVENTS)] = path
                return
        self.close()

    def watch_files(self, directory_fd: int, path: str, names: Sequence[str]) -> bool:
        """Watch the files `names`, and return whether that succeeded.

        Only a watch on the file itself reports a new hard link.
        """
        if self._inotify is None or not self._with_files:
            return False
        available = self._inotify.count_available(Priority.HISTORY_FILE)
        if len(names) > min(available, _MAX_FILE_WATCHES - len(self._paths)):
            return not names  # the remaining watches are reserved for directories
        add_watch, prefix = self._inotify.add_watch, b"/proc/self/fd/%d/" % directory_fd
        try:
            for name in names:
                self._paths[add_watch(prefix + os.fsencode(name), _FILE_EVENTS)] = path
        except OSError as error:
            if error.errno == errno.ENOSPC:
                self.close()
            return False
        return True

    def poll(self) -> set[str] | None:
        """Read pending events and return their directories, or None if any directory may have changed."""
        if self._inotify and self._inotify.count_available(Priority.MOUNT) < 0:
            self.close()  # the budget was reduced, and a scan only costs time
        if self._inotify is None:
            return None
        changes = ChangedDirectories(set(), set())
        has_lost_events = False
        for watch, mask, _, name in self._inotify.read_events():
            if mask & _LOST_EVENTS:
                has_lost_events = True
            elif mask & flags.IGNORED:
                self._paths.pop(watch, None)
            elif path := self._paths.get(watch):
                changes.changed.add(path)
                if mask & _SELF_EVENTS:
                    changes.replaced.add(path)
                elif name and mask & flags.ISDIR:
                    changes.replaced.add(f"{path}/{name}")
        if has_lost_events or self._hints is None or len(self._hints.replaced) > _MAX_REPLACED_HINTS:
            self._hints = None
        else:
            self._hints.changed.update(changes.changed)
            self._hints.replaced.update(changes.replaced)
        return None if has_lost_events else changes.changed

    def consume_hints(self) -> ChangedDirectories | None:
        """Return the directories changed since the last call, or None if any directory may have changed."""
        self.poll()
        hints, self._hints = self._hints, ChangedDirectories(set(), set())
        return hints if self.is_active else None

    def close(self) -> None:
        if self._inotify is not None:
            self._inotify.close()
            self._inotify = None
            self._paths.clear()

    def _is_local(self, directory_fd: int, device: int) -> bool:
        if device not in self._local_devices:
            if get_file_system_type(directory_fd) not in LOCAL_TYPES:
                return False
            self._local_devices.add(device)
        return True
