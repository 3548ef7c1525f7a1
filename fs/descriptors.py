"""File descriptor utilities. The sandbox helper process imports this module, so keep its imports minimal."""

import os

# O_PATH requires only search permission on a directory, like the kernel's own path resolution.
TRAVERSAL_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


class closing:
    """Closes a descriptor at the end of a `with` block."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)


def open_directory_without_symlinks(directory: str) -> int:
    """Open the absolute path `directory` one component at a time. Raise `OSError` if any is a symlink."""
    fd = os.open("/", TRAVERSAL_FLAGS)
    for name in filter(None, directory.split("/")):
        with closing(fd) as parent_fd:
            fd = os.open(name, TRAVERSAL_FLAGS, dir_fd=parent_fd)
    return fd
