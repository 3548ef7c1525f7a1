"""Size-limited reads of git's files and of ignore files."""

import contextlib
import errno
import functools
import logging
import os
import stat
import time
from typing import BinaryIO

from acp_server.fs.errors import FsError, quote
from acp_server.fs.paths import READ_FLAGS

MAX_CONFIG_BYTES = 16 * 1024 * 1024
MAX_RULES_BYTES = 1024 * 1024
MAX_RULES_LINES = 20_000
MAX_RULES_WILDCARDS = 4000
_LEASE_RETRY_COUNT, _LEASE_RETRY_SECONDS = 200, 0.005

# The path is missing or inaccessible. Other errors, such as EMFILE, are raised because the file may exist.
UNAVAILABLE_ERRNOS = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM, errno.ENAMETOOLONG}


def open_regular_file(path: str, directory_fd: int | None = None) -> int | None:
    """Open `path` for reading. Return None if it is unavailable, a symlink, or not a regular file."""
    try:
        if not stat.S_ISREG(os.lstat(path, dir_fd=directory_fd).st_mode):
            return None
        fd = open_after_lease(path, directory_fd)
    except OSError as error:
        if error.errno not in UNAVAILABLE_ERRNOS:
            raise
        return None
    if stat.S_ISREG(os.fstat(fd).st_mode):
        return fd
    os.close(fd)
    return None


def open_after_lease(path: str, directory_fd: int | None) -> int:
    """Open `path` with retries: a non-blocking open fails while `GitGuard` holds a lease on the index."""
    for _ in range(_LEASE_RETRY_COUNT):
        with contextlib.suppress(BlockingIOError):
            return os.open(path, READ_FLAGS, dir_fd=directory_fd)
        time.sleep(_LEASE_RETRY_SECONDS)
    return os.open(path, READ_FLAGS, dir_fd=directory_fd)


def read_config(path: str) -> bytes:
    """Read a config or pointer file, following symlinks as git does. Raise FsError over MAX_CONFIG_BYTES."""
    data = read_file_prefix(os.path.realpath(path) if os.path.islink(path) else path, MAX_CONFIG_BYTES)
    if len(data) > MAX_CONFIG_BYTES:
        cause = f"Git's {quote(path)} is over {MAX_CONFIG_BYTES} bytes, so its hooks cannot be found"
        raise FsError("io_error", cause, "Ask the user to shorten it.")
    return data


def read_ignore_file(path: str, directory_fd: int | None = None) -> bytes:
    """Read an ignore file, from `directory_fd` if given. Return b"" if it exceeds a MAX_RULES_* limit."""
    data = read_file_prefix(path, MAX_RULES_BYTES, directory_fd)
    wildcard_count = sum(map(data.count, b"*?["))
    if (
        len(data) > MAX_RULES_BYTES
        or data.count(b"\n") > MAX_RULES_LINES
        or wildcard_count > MAX_RULES_WILDCARDS
    ):
        _warn_skipped(path)
        return b""
    return data


def read_file_prefix(path: str, limit: int, directory_fd: int | None = None) -> bytes:
    """Read at most `limit` + 1 bytes, so that overflow is detectable.

    Return b"" unless it is a regular file.
    """
    fd = open_regular_file(path if directory_fd is None else os.path.basename(path), directory_fd)
    if fd is None:
        return b""
    try:
        return os.read(fd, min(os.fstat(fd).st_size, limit) + 1)
    finally:
        os.close(fd)


def read_offset(file: BinaryIO) -> int:
    """Read a varint in git's offset encoding: 7 value bits per byte, and a high continuation bit."""
    number = -1
    for _ in range(9):
        byte = int.from_bytes(file.read(1))
        number = (number + 1 << 7) + (byte & 0x7F)
        if byte < 0x80:
            break
    return number


def encode_offset(number: int) -> bytes:
    """The inverse of `read_offset`."""
    encoded = [number & 0x7F]
    while number := number >> 7:
        number -= 1
        encoded.append(0x80 | number & 0x7F)
    return bytes(reversed(encoded))


@functools.lru_cache(64)
def _warn_skipped(path: str) -> None:
    limits = MAX_RULES_BYTES, MAX_RULES_LINES, MAX_RULES_WILDCARDS
    logging.getLogger("acp_server").warning(
        "%s is skipped: it has over %d bytes, %d lines or %d wildcards", quote(path), *limits
    )
