"""Workspace roots: directories, or single files, that paths may resolve to."""

import errno
import os
import stat

from acp_server.fs.descriptors import TRAVERSAL_FLAGS, open_directory_without_symlinks
from acp_server.fs.errors import FsError, quote

StrPath = str | os.PathLike[str]


class Root:
    """An allowed directory or file. It is resolved once, so replacing it with a symlink grants no access."""

    def __init__(self, path: StrPath, *, directory_only: bool = True) -> None:
        self.given_path = os.path.abspath(path)
        try:
            self.path = os.path.realpath(path, strict=True)
            self.is_directory = directory_only or stat.S_ISDIR(os.stat(self.path).st_mode)
            self._directory = self.path if self.is_directory else os.path.dirname(self.path)
            info = os.stat(self._directory + "/")
        except OSError, ValueError:
            kind = "directory" if directory_only else "file or directory"
            raise FsError(
                "parse_error", f"{quote(self.given_path)} is not a {kind}", f"Name an existing {kind}."
            ) from None
        self._identity = info.st_ino, info.st_dev
        self._prefix = self.path.rstrip("/") + "/"

    @classmethod
    def from_path(cls, path: StrPath) -> Root:
        """Create an additional root, which may also be a single file, socket or device."""
        return path if isinstance(path, Root) else cls(path, directory_only=False)

    def __fspath__(self) -> str:
        return self.path

    def contains_path(self, path: str) -> bool:
        """Return whether the absolute, resolved `path` is this root or a descendant of it."""
        return path == self.path or (self.is_directory and path.startswith(self._prefix))

    def open(self) -> int:
        """Return a descriptor of the directory or, for a single-file root, of its parent."""
        try:
            fd = os.open(self._directory, TRAVERSAL_FLAGS)
            info = os.fstat(fd)
            if (info.st_ino, info.st_dev) == self._identity:
                return fd
            os.close(fd)
            return self._open_recreated()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            # Not path_not_found, which would tell an agent that it may create the file.
            raise FsError(
                "io_error",
                f"The workspace directory {quote(self._directory)} was removed or renamed",
                "Ask the user to restore it, or to restart acp-server at its current path.",
            ) from None

    def _open_recreated(self) -> int:
        """Accept a directory recreated at the root's path, unless the path now contains a symlink."""
        fd = open_directory_without_symlinks(self._directory)
        info = os.fstat(fd)
        self._identity = info.st_ino, info.st_dev
        return fd
