"""Flushing to disk for writes and undo, with as few blocking syncs per batch as possible."""

import ctypes
import errno
import functools
import itertools
import os
import sys
import threading

from acp_server.fs.steps import StepMode, Steps

CAN_SYNC_FILE_SYSTEMS = sys.platform == "linux"

_SYNC_FILE_RANGE_WRITE = 2
_WHOLE_FILE = ctypes.c_int64(0), ctypes.c_int64(0)

_libc = ctypes.CDLL(None, use_errno=True)


class _LastSync:
    """The start of the latest successful fsync of one directory, as a value from `_sequence_numbers`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.started_at = -1


_sequence_numbers = itertools.count()


@functools.lru_cache(256)
def _get_last_sync(device: int, inode: int) -> _LastSync:
    return _LastSync()


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def sync_file_batched(fd: int) -> Steps[None]:
    """Start writeback of `fd`, and fsync it only after the batch's other files have started theirs.

    On a journaling file system, one commit then covers all of them instead of one commit per file.
    """
    if sys.platform == "linux":
        _libc.sync_file_range(fd, *_WHOLE_FILE, _SYNC_FILE_RANGE_WRITE)  # fsync reports any failure
    yield StepMode.BATCHED
    os.fsync(fd)


def sync_directory_batched(fd: int) -> Steps[None]:
    """Fsync the just-modified directory `fd`, unless another write's fsync has started since."""
    changed_at, info = next(_sequence_numbers), os.fstat(fd)
    last_sync = _get_last_sync(info.st_dev, info.st_ino)
    yield StepMode.BATCHED
    with last_sync.lock:
        if last_sync.started_at < changed_at:
            started_at = next(_sequence_numbers)
            sync_directory(fd)
            last_sync.started_at = started_at


def sync_directory(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot fsync a directory
            raise


def sync_file_system(fd: int) -> None:
    """Call syncfs(2). It also flushes other processes' writes, so use it only for many files."""
    if _libc.syncfs(fd):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
