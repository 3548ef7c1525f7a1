"""Detect that a path no longer names the directory that it named at first."""

import contextlib
import os

from acp_server.fs.descriptors import TRAVERSAL_FLAGS
from acp_server.fs.errors import quote


class PinnedDirectory:
    """Holds a descriptor, so that no other directory can get the same inode number."""

    def __init__(self, path: str) -> None:
        """`path` is absolute and resolved. Raises `OSError`."""
        self.path = path
        self._fd = os.open(path, TRAVERSAL_FLAGS)

    def is_moved(self) -> bool:
        """Whether it, or an ancestor, was renamed, deleted or replaced, even by a symlink to it."""
        try:
            is_same_inode = os.path.samestat(os.lstat(self.path), os.fstat(self._fd))
            return not is_same_inode or os.path.realpath(self.path) != self.path
        except PermissionError:
            return False
        except OSError:
            return True

    def is_deleted(self) -> bool:
        try:
            return os.fstat(self._fd).st_nlink == 0
        except OSError:
            return False

    def describe_move(self) -> str:
        change = "deleted" if self.is_deleted() else "moved or replaced"
        with contextlib.suppress(OSError):  # only Linux has /proc
            current_path = os.readlink(f"/proc/self/fd/{self._fd}")
            if current_path != self.path and not self.is_deleted():
                change = f"moved to {quote(current_path)}"
        return f"The directory {quote(self.path)} was {change}"

    def close(self) -> None:
        os.close(self._fd)
