"""Namespace and mount system calls that Python's `os` lacks. They require Linux 5.12.

Mounts are always addressed by descriptor, so a concurrent rename cannot redirect an operation.
"""

import ctypes
import fcntl
import os
import struct

READ_ONLY, NO_SETUID, NO_DEVICES = 0x1, 0x2, 0x4
MOUNT_NAMESPACE, USER_NAMESPACE, NETWORK_NAMESPACE = 0x20000, 0x10000000, 0x40000000

_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _OPENAT2, _MOUNT_SETATTR = *range(428, 433), 437, 442
_PIDFD_SEND_SIGNAL, _FSPICK, _PIDFD_OPEN = 424, 433, 434
_FSPICK_CLOEXEC, _FSPICK_EMPTY_PATH = 0x1, 0x8
_AT_EMPTY_PATH, _AT_RECURSIVE = 0x1000, 0x8000
_OPEN_TREE_CLONE = 0x1
_MOVE_BY_DESCRIPTORS = 0x4 | 0x40
_MS_PRIVATE = 1 << 18
_MNT_DETACH = 0x2
_NS_GET_USERNS = 0xB701
_RESOLVE_NO_SYMLINKS = 0x4
_STATX_MNT_ID, _STATX_MNT_ID_OFFSET, _STATX_SIZE = 0x1000, 144, 256
_SET_FLAG, _SET_STRING, _CREATE, _RECONFIGURE = 0, 1, 6, 7

_libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _syscall(*arguments: int | bytes | None) -> int:
    return _check_result(
        _libc.syscall(
            *(ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments)
        )
    )


def enter_namespace(namespace_fd: int, namespace_type: int) -> None:
    _check_result(_libc.setns(namespace_fd, namespace_type))


def unshare(namespace_type: int) -> None:
    _check_result(_libc.unshare(namespace_type))


def open_process(pid: int) -> int:
    """`os.pidfd_open`, which conda's and older uv's builds of Python lack."""
    return _syscall(_PIDFD_OPEN, pid, 0)


def open_sandbox_init(agent_pid: int) -> int:
    """Return a pidfd for the parent of `agent_pid`: the sandbox's PID 1, which is the last to exit."""
    with open(f"/proc/{agent_pid}/stat", "rb") as file:
        return open_process(int(file.read().rpartition(b")")[2].split()[1]))


def send_signal(pidfd: int, signal_number: int) -> None:
    """`signal.pidfd_send_signal`, which those builds lack too."""
    _syscall(_PIDFD_SEND_SIGNAL, pidfd, int(signal_number), None, 0)


def open_owner_namespace(namespace_fd: int) -> int:
    """Return a descriptor for the user namespace that owns `namespace_fd`."""
    return fcntl.ioctl(namespace_fd, _NS_GET_USERNS)


def open_without_symlinks(directory_fd: int, path: str, flags: int = 0) -> int:
    """Open `path` below `directory_fd`. An intermediate symlink is an error; a final one is opened itself."""
    open_how = struct.pack(
        "QQQ", (flags or os.O_PATH) | os.O_NOFOLLOW | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS
    )
    return _syscall(_OPENAT2, directory_fd, os.fsencode(path.lstrip("/") or "."), open_how, len(open_how))


def get_mount_id(path_fd: int) -> int:
    """Return the ID of the mount that contains `path_fd`."""
    statx_buffer = ctypes.create_string_buffer(_STATX_SIZE)
    _check_result(_libc.statx(path_fd, b"", _AT_EMPTY_PATH, _STATX_MNT_ID, statx_buffer))
    return int(struct.unpack_from("Q", statx_buffer, _STATX_MNT_ID_OFFSET)[0])


def clone_mount(path_fd: int, *, recursive: bool = True) -> int:
    """Return a detached bind mount of `path_fd`, which must belong to the current mount namespace."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    return _syscall(_OPEN_TREE, path_fd, b"", flags)


def set_mount_flags(mount_fd: int, add_flags: int, *, remove_flags: int = 0, recursive: bool = True) -> None:
    """Change a mount's flags and make it private, so later mounts at its source do not propagate to it."""
    mount_attr = struct.pack("QQQQ", add_flags, remove_flags, _MS_PRIVATE, 0)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    _syscall(_MOUNT_SETATTR, mount_fd, b"", flags, mount_attr, len(mount_attr))


def attach_mount(mount_fd: int, mount_point_fd: int) -> None:
    """Attach `mount_fd` and its submounts at `mount_point_fd`. An attached mount is moved."""
    _syscall(_MOVE_MOUNT, mount_fd, b"", mount_point_fd, b"", _MOVE_BY_DESCRIPTORS)


def detach_mount(mount_fd: int, proc_fd: int) -> None:
    """`proc_fd` is a /proc that lists this process: umount2 takes a path, and only self/fd names a mount."""
    os.fchdir(proc_fd)
    _check_result(_libc.umount2(f"self/fd/{mount_fd}".encode(), _MNT_DETACH))


def create_mount(file_system: str, options: dict[str, str | None]) -> int:
    context_fd = _syscall(_FSOPEN, file_system.encode(), 1)
    try:
        _apply_options(context_fd, options, _CREATE)
        return _syscall(_FSMOUNT, context_fd, 1, 0)
    finally:
        os.close(context_fd)


def reconfigure_file_system(mount_fd: int, options: dict[str, str | None]) -> None:
    context_fd = _syscall(_FSPICK, mount_fd, b"", _FSPICK_CLOEXEC | _FSPICK_EMPTY_PATH)
    try:
        _apply_options(context_fd, options, _RECONFIGURE)
    finally:
        os.close(context_fd)


def _apply_options(context_fd: int, options: dict[str, str | None], final_command: int) -> None:
    for name, value in options.items():
        command, text = (_SET_FLAG, None) if value is None else (_SET_STRING, value.encode())
        _syscall(_FSCONFIG, context_fd, command, name.encode(), text, 0)
    _syscall(_FSCONFIG, context_fd, final_command, None, None, 0)
