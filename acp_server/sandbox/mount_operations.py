"""Primitive operations on a running sandbox's mounts. Only the mounter process uses this module.

That process has two mount namespaces: the sandbox's, in which it normally runs, and a copy of the host's,
which it enters to clone a path. Mounts that must exist in the sandbox without being visible are attached in
a staging directory that the agent cannot enter.
"""

import contextlib
import fcntl
import itertools
import os
import stat

from acp_server.fs.descriptors import closing
from acp_server.sandbox import kernel
from acp_server.sandbox.fd_paths import get_file_id, remove_if_empty, try_open
from acp_server.sandbox.plan import Mount, MountType, is_in_directory

STAGING_DIRECTORY = "/dev/.mounts"

_RESTRICTED_FLAGS = kernel.READ_ONLY | kernel.NO_SETUID | kernel.NO_DEVICES
_STANDARD_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
# The size of each tmpfs is the physical memory divided by this number. /dev includes /dev/shm.
_TMPFS_SIZE_DIVISORS = {"/tmp": 4, "/var/tmp": 16, "/dev": 16, "/": 1024, STAGING_DIRECTORY: 1024}
# An inode takes about 1 KiB of kernel memory, which `size` does not count.
_MEMORY_BYTES_PER_INODE = 32 * 1024


class MountOperations:
    def __init__(self, pid: int, has_private_network: bool) -> None:
        """Enter the namespaces of the waiting process `pid`, and make the sandbox's root read-only."""
        self._proc_fd = os.open("/proc", os.O_PATH)
        self._host_root_fd = os.open("/", os.O_PATH)
        self._sandbox_namespace_fd = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
        network_namespace_fd = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        kernel.enter_namespace(kernel.open_owner_namespace(self._sandbox_namespace_fd), kernel.USER_NAMESPACE)
        if has_private_network:
            kernel.enter_namespace(network_namespace_fd, kernel.NETWORK_NAMESPACE)
        # In a nested user namespace the agent could remove mounts. Old versions of bubblewrap cannot forbid
        # one.
        with closing(os.open("/proc/sys/user/max_user_namespaces", os.O_WRONLY)) as limit_fd:
            os.write(limit_fd, b"0")
        kernel.unshare(kernel.MOUNT_NAMESPACE)
        self._host_namespace_fd = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self._cloned_root_fd = os.open("/", os.O_PATH)
        kernel.enter_namespace(self._sandbox_namespace_fd, kernel.MOUNT_NAMESPACE)

        self.root_fd = os.open("/", os.O_PATH)
        self._staging_fd = kernel.open_without_symlinks(self.root_fd, STAGING_DIRECTORY)
        self._staging_names = map(str, itertools.count())
        self._writable_staging_fd = kernel.clone_mount(self._staging_fd)
        self._mask_sources = {True: self._create_staging_directory(), False: self._create_file_mask()}
        self._limit_tmpfs_mounts()
        kernel.set_mount_flags(self.root_fd, 0)
        # Root owns the devices, and could otherwise change their modes for the whole machine.
        for path in ("/", STAGING_DIRECTORY, *(f"/dev/{name}" for name in _STANDARD_DEVICES)):
            with closing(kernel.open_without_symlinks(self.root_fd, path)) as mount_fd:
                kernel.set_mount_flags(mount_fd, kernel.READ_ONLY, recursive=False)

    def get_source_id(self, source: str) -> tuple[int, int] | None:
        """Return the device and inode of the host path `source`, or None if it is missing."""
        if (fd := try_open(self._host_root_fd, source)) is None:
            return None
        with closing(fd):
            return get_file_id(fd)

    def clone_host_path(self, source: str, mount: Mount) -> int | None:
        """Return a detached mount of the host path `source`, or None if it is unavailable."""
        kernel.enter_namespace(self._host_namespace_fd, kernel.MOUNT_NAMESPACE)
        try:
            if (path_fd := try_open(self._cloned_root_fd, source)) is None:
                return None
            with closing(path_fd):
                overlay_fd = _create_overlay(path_fd, mount.layer) if mount.layer else None
                if overlay_fd is None and mount.layer and mount.optional:
                    return None
                mount_fd = kernel.clone_mount(path_fd) if overlay_fd is None else overlay_fd
        finally:
            kernel.enter_namespace(self._sandbox_namespace_fd, kernel.MOUNT_NAMESPACE)
        writable = mount.kind in (MountType.WRITE, MountType.PRIVATE) or overlay_fd is not None
        omitted_flags = (kernel.READ_ONLY if writable else 0) | (
            kernel.NO_DEVICES if is_in_directory(source, "/dev") else 0
        )
        kernel.set_mount_flags(mount_fd, _RESTRICTED_FLAGS & ~omitted_flags)
        return mount_fd

    def lock_placeholder(self, placeholder_fd: int) -> int:
        """Replace `placeholder_fd` with a locked descriptor, so that other runs do not remove it."""
        try:
            locked_fd = os.open(
                f"self/fd/{placeholder_fd}", os.O_RDONLY | os.O_NONBLOCK, dir_fd=self._proc_fd
            )
        except OSError:  # a symlink, or unreadable
            return placeholder_fd
        os.close(placeholder_fd)
        with contextlib.suppress(OSError):
            fcntl.flock(locked_fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return locked_fd

    def remove_placeholder(self, path: str) -> None:
        """Do nothing if another run has locked `path`, because that run would lose its mount."""
        with (
            contextlib.suppress(OSError),
            closing(
                self.lock_placeholder(kernel.open_without_symlinks(self.root_fd, path))
            ) as placeholder_fd,
        ):
            fcntl.flock(placeholder_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_if_empty(self.root_fd, path)

    def create_mask(self, is_directory: bool) -> int:
        """Return a mount that cannot be opened. If it merely appeared empty, git could commit it as empty."""
        mask_fd = kernel.clone_mount(self._mask_sources[is_directory])
        kernel.set_mount_flags(mask_fd, _RESTRICTED_FLAGS)
        return mask_fd

    def move_to_staging(self, mount_fd: int) -> None:
        with closing(self._create_staging_directory()) as path_fd:
            kernel.attach_mount(mount_fd, path_fd)

    def detach_mount(self, mount_fd: int) -> None:
        kernel.detach_mount(mount_fd, self._proc_fd)

    def _create_file_mask(self) -> int:
        """Create the inode that masks files: character device 0:0, which needs no privilege.

        Opening it fails with EACCES, so it produces no inotify events. Programs such as Vite skip a
        device, but abort on an unreadable regular file.
        """
        name = next(self._staging_names)
        os.mknod(name, stat.S_IFCHR, 0, dir_fd=self._writable_staging_fd)
        os.chmod(name, 0o666, dir_fd=self._writable_staging_fd)
        return kernel.open_without_symlinks(self._staging_fd, name)

    def _limit_tmpfs_mounts(self) -> None:
        """Set the limits by remounting, because bubblewrap 0.6.1 has no --size and none limits inodes."""
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        max_inodes = memory_bytes // _MEMORY_BYTES_PER_INODE
        for path, divisor in _TMPFS_SIZE_DIVISORS.items():
            with closing(kernel.open_without_symlinks(self.root_fd, path)) as mount_fd:
                kernel.reconfigure_file_system(
                    mount_fd, {"size": str(memory_bytes // divisor), "nr_inodes": str(max_inodes)}
                )

    def _create_staging_directory(self) -> int:
        name = next(self._staging_names)
        os.mkdir(name, 0, dir_fd=self._writable_staging_fd)
        return kernel.open_without_symlinks(self._staging_fd, name)


def _create_overlay(lower_fd: int, layer: str) -> int | None:
    """Return an overlay on `lower_fd`, or None if the file system (NFS, overlayfs) cannot store `layer`."""
    # Without `volatile`, each exit would wait for a sync of the whole file system. With it, the kernel
    # leaves a marker that would make the next mount fail.
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{layer}/work/work/incompat/volatile/dirty")
        os.rmdir(f"{layer}/work/work/incompat/volatile")
    for directory in ("changes", "work"):
        os.makedirs(f"{layer}/{directory}", exist_ok=True)
    with closing(os.open(layer, os.O_PATH)) as layer_fd:
        # Paths are given by descriptor, because a comma or colon would be parsed as a separator.
        options = {
            "lowerdir": f"/proc/self/fd/{lower_fd}",
            "upperdir": f"/proc/self/fd/{layer_fd}/changes",
            "workdir": f"/proc/self/fd/{layer_fd}/work",
            "userxattr": None,
            "volatile": None,
        }
        try:
            return kernel.create_mount("overlay", options)
        except OSError:
            return None
