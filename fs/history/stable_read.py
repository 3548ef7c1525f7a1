"""Copy files that another process is writing, in a state that they really had at one instant.

If two consecutive passes over a set of files read the same bytes and metadata, that state existed between
the passes. For a SQLite database and its journal it is a crash image, from which SQLite recovers. No lock
is taken, since a writer without a busy timeout would fail with SQLITE_BUSY.
"""

import errno
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from acp_server.fs.descriptors import closing
from acp_server.fs.history import disk

_RETRY_SECONDS = 0.002
_FILE_TIMEOUT_SECONDS = 0.5
_SNAPSHOT_TIMEOUT_SECONDS = 2.0


class FileCopy(NamedTuple):
    stat_result: os.stat_result
    data: bytes


def is_same_version(first: os.stat_result, second: os.stat_result) -> bool:
    return (
        first.st_ctime_ns == second.st_ctime_ns
        and first.st_mtime_ns == second.st_mtime_ns
        and first.st_size == second.st_size
        and first.st_ino == second.st_ino
    )


class StableReader:
    """Use one for each snapshot, since it limits the total time spent on retries."""

    def __init__(self, max_file_bytes: int) -> None:
        self._max_file_bytes = max_file_bytes
        self._remaining_seconds = _SNAPSHOT_TIMEOUT_SECONDS

    def copy_files(self, directory_fd: int, names: Sequence[str]) -> dict[str, FileCopy | None] | None:
        """Return each file's copy, or None for a missing file. Return None if the files keep changing."""
        deadline = time.monotonic() + min(_FILE_TIMEOUT_SECONDS, self._remaining_seconds)
        while True:
            started = time.monotonic()
            try:
                copies = {name: self._copy_file(directory_fd, name) for name in names}
                if all(_matches_disk(directory_fd, name, copy) for name, copy in copies.items()):
                    return copies
            except OSError as error:
                if error.errno != errno.ENOENT:  # a journal is deleted at every commit
                    return None
            time.sleep(_RETRY_SECONDS)
            self._remaining_seconds -= time.monotonic() - started
            if time.monotonic() >= deadline:
                return None

    def _copy_file(self, directory_fd: int, name: str) -> FileCopy | None:
        if not disk.is_regular_file(name, directory_fd):
            return None
        fd, stat_result = disk.open_file(name, directory_fd)
        with closing(fd):
            if stat_result.st_size > self._max_file_bytes:
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
            return FileCopy(stat_result, disk.read_small(fd, stat_result.st_size))


def _matches_disk(directory_fd: int, name: str, copy: FileCopy | None) -> bool:
    is_present = disk.is_regular_file(name, directory_fd)
    if copy is None or not is_present:
        return copy is None and not is_present
    fd, stat_result = disk.open_file(name, directory_fd)
    with closing(fd):
        if not is_same_version(copy.stat_result, stat_result):
            return False
        # Timestamps alone miss a write in the same clock tick, and a write through a memory mapping.
        offset = 0
        for chunk in disk.read_chunks(fd, stat_result.st_size):
            if not copy.data.startswith(chunk, offset):
                return False
            offset += len(chunk)
        return offset == len(copy.data) == stat_result.st_size
