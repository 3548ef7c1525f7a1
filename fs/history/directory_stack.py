"""Opens the directories that an undo modifies, one component at a time and without following symlinks."""

import contextlib
import os
import stat
from collections.abc import Collection, Sequence

from acp_server.fs.descriptors import closing
from acp_server.fs.durability import sync_directory, sync_file_system
from acp_server.fs.history import disk
from acp_server.fs.paths import is_within

_OWNER_RWX = 0o700


class DirectoryStack:
    """Keeps the last directory and its ancestors open, since consecutive paths usually share a prefix."""

    def __init__(self, roots: Sequence[str]) -> None:
        self.final_modes: dict[str, int] = {}  # applied after all steps
        self._roots = roots
        self._open_directories: list[tuple[str, int]] = []
        self._writable: set[str] = set()

    def open_directory(self, path: str) -> int:
        """Return a descriptor for `path` that is valid until the next call."""
        if self._open_directories and self._open_directories[-1][0] == path:
            return self._open_directories[-1][1]
        while self._open_directories and not is_within(path, self._open_directories[-1][0]):
            os.close(self._open_directories.pop()[1])
        if not self._open_directories:
            root = next(root for root in self._roots if is_within(path, root))
            with closing(disk.open_parent(root)) as parent_fd:
                self._open_directories.append((root, disk.open_directory(os.path.basename(root), parent_fd)))
        for name in path[len(self._open_directories[-1][0]) :].split("/")[1:]:
            current_path, fd = self._open_directories[-1]
            self._open_directories.append((f"{current_path}/{name}", disk.open_directory(name, fd)))
        return self._open_directories[-1][1]

    def open_parent(self, path: str) -> tuple[int, str]:
        """Return a descriptor for the parent directory of `path`, and the base name."""
        directory, _, name = path.rpartition("/")
        if path in self._roots:
            self.close()
            self._open_directories.append(("\0", disk.open_parent(path)))  # no path has this prefix
            return self._open_directories[0][1], name
        return self.open_directory(directory), name

    def open_writable_parent(self, path: str) -> tuple[int, str]:
        """Like `open_parent`, but make the directory writable, and save its mode in `final_modes`."""
        fd, name = self.open_parent(path)
        directory = path.rpartition("/")[0]
        if directory not in self._writable and path not in self._roots:
            self._writable.add(directory)
            stat_result = os.fstat(fd)
            if stat_result.st_uid == os.geteuid() and ~stat_result.st_mode & _OWNER_RWX:
                self.final_modes.setdefault(directory, stat.S_IMODE(stat_result.st_mode))
                os.fchmod(fd, stat.S_IMODE(stat_result.st_mode) | _OWNER_RWX)
        return fd, name

    def sync_directories(self, paths: Collection[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                sync_directory(self.open_directory(path))

    def sync_file_systems(self, paths: Collection[str]) -> None:
        """Flush each file system that contains one of the directories `paths`. Requires Linux."""
        devices = set()
        for path in paths:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                fd = self.open_directory(path)
                if (device := os.fstat(fd).st_dev) not in devices:
                    devices.add(device)
                    sync_file_system(fd)

    def close(self) -> None:
        while self._open_directories:
            os.close(self._open_directories.pop()[1])


def make_readable(parent_fd: int, name: str, depth: int) -> None:
    """Give the owner read permission on `name`, and on its descendants down to `depth` levels."""
    # The last two are raised if `name` has become a symlink.
    with contextlib.suppress(OSError, NotImplementedError, ValueError):
        stat_result = os.lstat(name, dir_fd=parent_fd)
        is_directory = stat.S_ISDIR(stat_result.st_mode)
        # A file with several hard links may also be outside the workspace.
        if not is_directory and not (stat.S_ISREG(stat_result.st_mode) and stat_result.st_nlink == 1):
            return
        required_mode = 0o500 if is_directory else 0o400
        if ~stat_result.st_mode & required_mode:
            os.chmod(
                name,
                stat.S_IMODE(stat_result.st_mode) | required_mode,
                dir_fd=parent_fd,
                follow_symlinks=False,
            )
        if is_directory and depth:
            with closing(disk.open_directory(name, parent_fd)) as directory_fd:
                for child in os.listdir(directory_fd):
                    make_readable(directory_fd, child, depth - 1)
