"""A resolved path: a directory descriptor and a name, which a later symlink swap cannot redirect."""

import errno
import os
import stat
from typing import NamedTuple, Self

from acp_server.fs.errors import FsError, make_os_error, quote

# O_NONBLOCK: a FIFO swapped in after the check must not block. O_NOCTTY: a terminal must not become the
# controlling terminal.
READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

_FILE_TYPES = {stat.S_IFDIR: "a directory", stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}


class PathStep(NamedTuple):
    """A directory, symlink or file visited during path resolution."""

    path: str
    info: os.stat_result | None  # from lstat; None if the path is missing
    target: str | None = None  # set for a symlink


class ResolvedPath:
    """The result of path resolution. As a context manager, it closes its directory descriptor."""

    __slots__ = ("directory_fd", "info", "links", "missing_parents", "name", "path", "steps", "walk_errno")

    def __init__(self, steps: list[PathStep] | None = None) -> None:
        self.steps = steps  # if not None, the resolver appends each component it visits
        self.path = ""  # absolute and resolved
        self.directory_fd = -1  # descriptor of the deepest existing directory
        self.missing_parents: list[str] = []  # missing directories between that directory and `name`
        self.name = "."
        self.info: os.stat_result | None = None  # lstat of `name`, if it exists
        self.links: list[str] = []  # absolute paths of the symlinks followed
        # The errno that ended resolution early. It is raised only on use, after the path rules are checked,
        # so that it reveals nothing about a hidden path.
        self.walk_errno = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.directory_fd >= 0:
            os.close(self.directory_fd)
            self.directory_fd = -1

    def set_directory_fd(self, directory_fd: int) -> None:
        if self.directory_fd >= 0:
            os.close(self.directory_fd)
        self.directory_fd = directory_fd

    def stat(self) -> os.stat_result:
        if self.info is None:
            raise make_os_error(self.walk_errno or errno.ENOENT)
        return self.info

    def is_directory(self) -> bool:
        return self.info is not None and stat.S_ISDIR(self.info.st_mode)

    def require_file_or_absent(self) -> None:
        if self.walk_errno:
            raise make_os_error(self.walk_errno)
        if self.info is not None:
            self._require_file(self.info)

    def open_file(self) -> tuple[int, os.stat_result]:
        """Open a regular file for reading. The caller closes the descriptor."""
        self._require_file(self.stat())  # opening a device can have side effects
        fd = os.open(self.name, READ_FLAGS, dir_fd=self.directory_fd)
        try:
            info = os.fstat(fd)
            self._require_file(info)
        except BaseException:
            os.close(fd)
            raise
        return fd, info

    def open_directory(self) -> int:
        """Open a directory for listing. The caller closes the descriptor."""
        self.stat()
        return os.open(self.name, READ_FLAGS | os.O_DIRECTORY, dir_fd=self.directory_fd)

    def refresh_stat(self) -> os.stat_result | None:
        """Call lstat on `name` again, update `info` and return it."""
        try:
            self.info = None if self.missing_parents else os.lstat(self.name, dir_fd=self.directory_fd)
        except FileNotFoundError:
            self.info = None
        return self.info

    def _require_file(self, info: os.stat_result) -> None:
        if stat.S_ISREG(info.st_mode):
            return
        if stat.S_ISLNK(info.st_mode):
            raise make_os_error(errno.ELOOP)
        file_type = _FILE_TYPES.get(stat.S_IFMT(info.st_mode), "a device")
        raise FsError("parse_error", f"{quote(self.path)} is {file_type}", "Name a regular file.")
