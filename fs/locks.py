"""Locks between writers. Processes use flock(2), which the kernel releases when the holder exits."""

import errno
import fcntl
import functools
import threading
import time
from collections.abc import Iterator

from acp_server.fs.errors import FsError

_LOCK_TIMEOUT_SECONDS = 10.0
# NFS returns EBADF: it locks only descriptors that are open for writing, which a directory never is.
_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF)


@functools.lru_cache(1024)
def get_thread_lock(path: str) -> threading.Lock:
    """Return the lock that serializes this process's threads on `path`.

    It only avoids wasted work, so the cache may evict it: `atomic.py` is safe with concurrent writers.
    """
    return threading.Lock()


def try_lock(fd: int) -> bool | None:
    """Try to flock `fd`. Return False if another process holds the lock, or None if flock is unsupported."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno in _UNSUPPORTED_ERRNOS:
            return None
        raise
    return True


def iter_lock_attempts() -> Iterator[None]:
    """Yield once per lock attempt, with exponential backoff. Raise `io_error` on timeout."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    delay = 0.0001
    while time.monotonic() < deadline:
        yield
        time.sleep(delay)
        delay = min(delay * 2, 0.005)
    raise FsError(
        "io_error", f"Timed out waiting for the directory lock after {_LOCK_TIMEOUT_SECONDS:.0f} seconds"
    )
