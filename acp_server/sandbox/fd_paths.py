"""Open and create paths in directories that the agent can modify. Symlinks are never followed."""

import contextlib
import errno
import os
import stat

from acp_server.fs.descriptors import closing
from acp_server.sandbox import kernel

# These errors mean that the path is unreachable for the agent too.
_UNREACHABLE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)


def try_open(root_fd: int, path: str, flags: int = 0) -> int | None:
    try:
        return kernel.open_without_symlinks(root_fd, path, flags)
    except OSError as error:
        if error.errno not in _UNREACHABLE_ERRNOS:
            raise
        return None


def list_entry_paths(directory: str) -> list[str]:
    try:
        return [f"{directory}/{name}" for name in os.listdir(directory)]
    except OSError:
        return []


def is_directory(fd: int) -> bool:
    return stat.S_ISDIR(os.fstat(fd).st_mode)


def get_file_id(fd: int) -> tuple[int, int]:
    info = os.fstat(fd)
    return info.st_dev, info.st_ino


def create_path(root_fd: int, path: str, as_directory: bool) -> int:
    """Open `path` below the private directory `root_fd`. If it is missing, create it empty."""
    *parent_names, last_name = path.strip("/").split("/")
    path_fd = os.dup(root_fd)
    for name, is_directory_component in (*((name, True) for name in parent_names), (last_name, as_directory)):
        with closing(path_fd) as parent_fd:
            path_fd = _create_entry(parent_fd, name, is_directory_component)
    return path_fd


def remove_if_empty(root_fd: int, path: str) -> None:
    parent_path, name = os.path.split(path)
    with (
        contextlib.suppress(OSError),
        closing(kernel.open_without_symlinks(root_fd, parent_path)) as parent_fd,
    ):
        info = os.stat(name, dir_fd=parent_fd, follow_symlinks=False)
        with closing(_open_writable(parent_fd)) as writable_fd:
            if stat.S_ISDIR(info.st_mode):
                os.rmdir(name, dir_fd=writable_fd)
            elif info.st_size == 0:
                os.unlink(name, dir_fd=writable_fd)


def _open_writable(directory_fd: int) -> int:
    """Return a writable descriptor for a private directory that may be mounted read-only."""
    if not os.fstatvfs(directory_fd).f_flag & os.ST_RDONLY:
        return os.dup(directory_fd)
    mount_fd = kernel.clone_mount(directory_fd, recursive=False)
    kernel.set_mount_flags(mount_fd, 0, remove_flags=kernel.READ_ONLY)
    return mount_fd


def _create_entry(parent_fd: int, name: str, as_directory: bool) -> int:
    if (existing_fd := try_open(parent_fd, name)) is not None:
        if is_directory(existing_fd) == as_directory:
            return existing_fd
        os.close(existing_fd)
        # The agent created an entry of another type here, possibly a symlink.
        os.rename(name, f"{name}.{os.urandom(4).hex()}", src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
    with closing(_open_writable(parent_fd)) as writable_fd, contextlib.suppress(FileExistsError):
        if as_directory:
            os.mkdir(name, 0o755, dir_fd=writable_fd)
        else:
            os.mknod(name, stat.S_IFREG | 0o600, dir_fd=writable_fd)
    return kernel.open_without_symlinks(parent_fd, name)
