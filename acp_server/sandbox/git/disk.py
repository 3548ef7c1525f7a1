"""File operations in directories that the agent can also modify.

A symlink that it swaps in is never followed.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import signal
import stat
import time
from collections.abc import Iterator

from acp_server.fs.errors import make_os_error
from acp_server.fs.git.files import MAX_CONFIG_BYTES, UNAVAILABLE_ERRNOS, read_file_prefix
from acp_server.fs.paths import Resolver, Root

QUARANTINE_SUFFIX = ".disarmed"
UNREADABLE_MODE = 0  # the mode reported for a FIFO or an execute-only file, for example

_WRITE_FLAGS = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_LEASE_TIMEOUT_SECONDS = 1.0
_LEASE_RETRY_SECONDS = 0.005


@contextlib.contextmanager
def open_parent(path: str, *, create_parents: bool = False) -> Iterator[tuple[int, str]]:
    """Yield a descriptor for the parent directory of the resolved `path`, and the path's last component."""
    directory, name = os.path.split(path)
    if create_parents and not os.path.isdir(directory):
        with open_parent(directory, create_parents=True) as (parent_fd, missing_name):
            os.mkdir(missing_name, dir_fd=parent_fd)
    with Resolver([Root("/")]).resolve(directory) as location:
        if location.links:
            raise make_os_error(errno.ENOENT)
        fd = location.open_directory()
    try:
        yield fd, name
    finally:
        os.close(fd)


def read_file(path: str) -> bytes:
    """Read at most MAX_CONFIG_BYTES + 1 bytes. Return b"" if `path` is missing or not a regular file."""
    try:
        with open_parent(path) as (parent_fd, name):
            return read_file_prefix(name, MAX_CONFIG_BYTES, parent_fd)
    except FileNotFoundError, NotADirectoryError:
        return b""


def overwrite_file(path: str, content: bytes, *, exclusive: bool = False) -> None:
    """Write `content` in place, because a new inode would not be covered by the existing mount.

    Pass `exclusive` for an index. Git maps it without a lock, and would report a torn read as corruption.
    """
    with (
        open_parent(path) as (parent_fd, name),
        open(os.open(name, _WRITE_FLAGS, dir_fd=parent_fd), "wb") as file,
    ):
        if exclusive:
            _acquire_lease(file.fileno())
        # A single padded write, so that neither a reader nor a crash can expose a tail of the old content.
        file.write(content.ljust(os.fstat(file.fileno()).st_size, b"\n"))
        file.truncate(len(content))


def _acquire_lease(fd: int) -> None:
    """Wait until `fd` is the file's only descriptor or mapping. Other opens then block until it is closed.

    Return without a lease after the timeout, or if the file system has none. See F_SETLEASE in fcntl(2).
    """
    deadline = time.monotonic() + _LEASE_TIMEOUT_SECONDS
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # ignored by default, whereas SIGIO is fatal
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                return
            time.sleep(_LEASE_RETRY_SECONDS)


def replace_file(path: str, content: bytes, mode: int = 0o600) -> None:
    """Replace `path` atomically. If `mode` is that of a symlink, `content` is the symlink's target."""
    with open_parent(path, create_parents=True) as (parent_fd, name):
        temporary_name = f".{os.urandom(8).hex()}{QUARANTINE_SUFFIX}"
        if stat.S_ISLNK(mode):
            os.symlink(content, temporary_name, dir_fd=parent_fd)
        else:
            with open(
                os.open(
                    temporary_name, _WRITE_FLAGS | os.O_CREAT | os.O_EXCL, mode & 0o777, dir_fd=parent_fd
                ),
                "wb",
            ) as file:
                file.write(content)
        try:
            os.rename(temporary_name, name, src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
        except OSError:
            os.unlink(temporary_name, dir_fd=parent_fd)
            raise


def set_mtime(path: str, mtime_ns: int) -> None:
    with open_parent(path) as (parent_fd, name):
        os.utime(name, ns=(mtime_ns, mtime_ns), dir_fd=parent_fd, follow_symlinks=False)


def remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), open_parent(path) as (parent_fd, name):
        os.unlink(name, dir_fd=parent_fd)


def quarantine_file(path: str) -> str:
    """Rename `path` to an unused name ending in QUARANTINE_SUFFIX, which git ignores. Return that name."""
    with open_parent(path) as (parent_fd, name):
        names = (
            f"{name[:50]}{f'.{number}' * (number > 1)}{QUARANTINE_SUFFIX}" for number in itertools.count(1)
        )
        new_name = next(
            candidate for candidate in names if not os.access(candidate, os.F_OK, dir_fd=parent_fd)
        )
        try:
            os.rename(name, new_name, src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
        except PermissionError:
            os.fchmod(parent_fd, os.fstat(parent_fd).st_mode | stat.S_IRWXU)
            os.rename(name, new_name, src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
    return new_name


def make_listable(path: str) -> None:
    """Add owner read permission. Git can use an execute-only directory, but inotify cannot watch one."""
    with open_parent(path) as (parent_fd, name):
        fd = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
    try:
        os.chmod(f"/proc/self/fd/{fd}", os.fstat(fd).st_mode | stat.S_IRUSR)
    finally:
        os.close(fd)


@contextlib.contextmanager
def hold_git_lock(path: str) -> Iterator[None]:
    """Hold git's lock file for `path`. Raise FileExistsError if it is already held."""
    with open_parent(path) as (parent_fd, name):
        os.close(os.open(f"{name}.lock", _WRITE_FLAGS | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent_fd))
        try:
            yield
        finally:
            os.unlink(f"{name}.lock", dir_fd=parent_fd)


def list_entries(directory: str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, or [] if it is missing or inaccessible (to git as well)."""
    try:
        with os.scandir(directory) as entries:
            return list(entries)
    except OSError as error:
        if error.errno not in UNAVAILABLE_ERRNOS:
            raise
        return []


def walk_entries(directory: str) -> Iterator[os.DirEntry[str]]:
    pending = [directory]
    while pending:
        for entry in list_entries(pending.pop()):
            yield entry
            if entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)


def walk_files(directory: str) -> Iterator[str]:
    """Recursively yield the paths of all non-directories, except quarantined files."""
    for entry in walk_entries(directory):
        if not entry.is_dir(follow_symlinks=False) and not entry.name.endswith(QUARANTINE_SUFFIX):
            yield entry.path


def read_content_and_mode(path: str) -> tuple[bytes, int] | None:
    """Return the content or symlink target of `path` and its git mode, or None if it is missing."""
    try:
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            return os.fsencode(os.readlink(path)), stat.S_IFLNK
    except FileNotFoundError, NotADirectoryError:
        return None
    if not stat.S_ISREG(mode) or not os.access(path, os.R_OK):
        return b"", UNREADABLE_MODE
    return read_file(path), stat.S_IFREG | (0o755 if mode & 0o111 else 0o644)
