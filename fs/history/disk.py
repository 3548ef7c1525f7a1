"""Opens workspace files without following symlinks or updating access times."""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator

from acp_server.fs.descriptors import open_directory_without_symlinks
from acp_server.fs.errors import make_os_error
from acp_server.fs.git.files import open_after_lease
from acp_server.fs.history.objects import CHUNK_BYTES
from acp_server.fs.paths import READ_FLAGS

# These errors mean that an entry was deleted or replaced after it was listed.
RACE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO, errno.ESTALE)

_NO_ACCESS_TIME = getattr(os, "O_NOATIME", 0)


def open_parent(root: str) -> int:
    """Open the parent directory of `root`, which an undo needs to recreate a deleted root."""
    return open_directory_without_symlinks(os.path.dirname(root))


def open_directory(name: str, parent_fd: int) -> int:
    return _open_without_atime(name, READ_FLAGS | os.O_DIRECTORY, parent_fd)


def open_file(name: str, parent_fd: int) -> tuple[int, os.stat_result]:
    """Open `name`, which `lstat` must just have reported as a regular file."""
    try:
        fd = _open_without_atime(name, READ_FLAGS, parent_fd)
    except BlockingIOError:
        fd = open_after_lease(name, parent_fd)
    stat_result = os.fstat(fd)
    if not stat.S_ISREG(stat_result.st_mode):
        os.close(fd)
        raise make_os_error(errno.EINVAL)
    return fd, stat_result


def is_regular_file(name: str, parent_fd: int) -> bool:
    try:
        return stat.S_ISREG(os.lstat(name, dir_fd=parent_fd).st_mode)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
            return False
        raise


def read_chunks(fd: int, size: int) -> Iterator[bytes]:
    """Yield at most `size` bytes, so that reading a growing file terminates."""
    while size > 0 and (chunk := os.read(fd, min(size, CHUNK_BYTES))):
        size -= len(chunk)
        yield chunk


def read_small(fd: int, size: int) -> bytes:
    data = os.read(fd, size)
    return data if len(data) == size else b"".join([data, *read_chunks(fd, size - len(data))])


def compute_digest(fd: int, size: int) -> bytes:
    hasher = hashlib.sha256()
    for chunk in read_chunks(fd, size):
        hasher.update(chunk)
    return hasher.digest()


def _open_without_atime(name: str, flags: int, parent_fd: int) -> int:
    try:
        return os.open(name, flags | _NO_ACCESS_TIME, dir_fd=parent_fd)
    except PermissionError:  # only a file's owner may use O_NOATIME
        return os.open(name, flags, dir_fd=parent_fd)
