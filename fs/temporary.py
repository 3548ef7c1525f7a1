"""Temporary files for atomic writes.

Each has one of a few fixed names and is locked while in use. Only the lock holder may rename or remove it. An
unlocked one was abandoned by a killed writer, and a later write in its directory removes it. On a file system
without locks, it counts as abandoned once its mtime is `_ABANDONED_SECONDS` old.
"""

import contextlib
import errno
import os
import time
import zlib
from collections.abc import Iterator

from acp_server.fs.locks import iter_lock_attempts, try_lock

TEMPORARY_NAMES = tuple(f".acp-server-{slot}.tmp" for slot in range(32))

*_CONTENT_NAMES, _LOCK_FILE_NAME = TEMPORARY_NAMES

_ABANDONED_SECONDS = 60.0
_SWEEP_INTERVAL_SECONDS = 1.0
_MAX_TRACKED_DIRECTORIES = 256

_last_sweeps: dict[str, float] = {}


class TemporaryFile:
    """An open temporary file."""

    __slots__ = ("directory_fd", "fd", "info", "name")

    def __init__(self, directory_fd: int, name: str, fd: int) -> None:
        self.directory_fd, self.name, self.fd = directory_fd, name, fd
        self.info = os.fstat(fd)

    def is_at_original_path(self) -> bool:
        """Return False if another process has removed or replaced the file."""
        try:
            return os.path.samestat(self.info, os.lstat(self.name, dir_fd=self.directory_fd))
        except FileNotFoundError:
            return False

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_at_original_path():
                os.unlink(self.name, dir_fd=self.directory_fd)
        os.close(self.fd)


def create_temporary_file(directory_fd: int, target: str, mode: int) -> TemporaryFile:
    """Create and lock a temporary file that will be renamed to the absolute path `target`."""
    _sweep_if_due(directory_fd, target.rpartition("/")[0])
    first_slot = zlib.crc32(os.fsencode(target)) % len(_CONTENT_NAMES)
    return _create_first_available(
        directory_fd, _CONTENT_NAMES[first_slot:] + _CONTENT_NAMES[:first_slot], mode
    )


@contextlib.contextmanager
def lock_directory(directory_fd: int) -> Iterator[None]:
    """Lock a directory that does not support flock, by creating a lock file with O_EXCL."""
    lock_file = _create_first_available(directory_fd, [_LOCK_FILE_NAME], 0o666)
    try:
        yield
    finally:
        lock_file.discard()


def _create_first_available(directory_fd: int, names: list[str], mode: int) -> TemporaryFile:
    lock_attempts = iter_lock_attempts()
    while True:
        next(lock_attempts)
        for name in names:
            temporary_file = _try_create(directory_fd, name, mode)
            if not temporary_file and _remove_if_abandoned(directory_fd, name):
                temporary_file = _try_create(directory_fd, name, mode)
            if temporary_file:
                return temporary_file


def _try_create(directory_fd: int, name: str, mode: int) -> TemporaryFile | None:
    try:
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=directory_fd)
    except FileExistsError:
        return None
    try:
        # Until it is locked, the file appears abandoned, so another writer may have removed it.
        if (
            try_lock(fd) is not False
            and (temporary_file := TemporaryFile(directory_fd, name, fd)).info.st_nlink
        ):
            return temporary_file
    except OSError:
        os.unlink(name, dir_fd=directory_fd)
        os.close(fd)
        raise
    os.close(fd)
    return None


def _sweep_if_due(directory_fd: int, path: str) -> None:
    now = time.monotonic()
    if now - _last_sweeps.get(path, -_SWEEP_INTERVAL_SECONDS) < _SWEEP_INTERVAL_SECONDS:
        return
    if len(_last_sweeps) >= _MAX_TRACKED_DIRECTORIES:
        _last_sweeps.clear()
    _last_sweeps[path] = now
    for name in TEMPORARY_NAMES:
        if os.access(name, os.F_OK, dir_fd=directory_fd):
            _remove_if_abandoned(directory_fd, name)


def _remove_if_abandoned(directory_fd: int, name: str) -> bool:
    try:
        # Open for writing, because NFS locks only writable descriptors.
        fd = os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory_fd)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.ELOOP, errno.EISDIR, errno.ENXIO):
            raise
        return False
    try:
        is_abandoned, temporary_file = try_lock(fd), TemporaryFile(directory_fd, name, fd)
        if is_abandoned is None:
            is_abandoned = time.time() - temporary_file.info.st_mtime > _ABANDONED_SECONDS
        # Since the open, its writer may have finished and another writer may have reused the name.
        if is_abandoned and temporary_file.is_at_original_path():
            os.unlink(name, dir_fd=directory_fd)
            return True
    except OSError:
        pass
    finally:
        os.close(fd)
    return False
