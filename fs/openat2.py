"""openat2(2) on Linux: opens a directory at any depth in one call, rejecting symlinks in its path."""

import ctypes
import os
import struct
import sys

_SYS_OPENAT2 = 437
_AT_FDCWD = -100
_RESOLVE_NO_SYMLINKS = 0x04
# Architectures on which openat2 has this syscall number. On others it could be a different syscall.
_MACHINES = ("x86_64", "aarch64", "riscv64", "ppc64le", "s390x")

_syscall = ctypes.CDLL(None).syscall if sys.platform == "linux" and os.uname().machine in _MACHINES else None
_OPEN_HOW = struct.pack(
    "QQQ", getattr(os, "O_PATH", 0) | os.O_DIRECTORY | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS
)
_OPEN_HOW_SIZE = ctypes.c_size_t(len(_OPEN_HOW))


def open_without_symlinks(directory: str) -> int:
    """Return a descriptor, or -1 if the caller must walk: there is a symlink, or openat2 is unavailable."""
    name = directory.encode() if directory.isascii() else os.fsencode(directory)
    return _syscall(_SYS_OPENAT2, _AT_FDCWD, name, _OPEN_HOW, _OPEN_HOW_SIZE) if _syscall else -1
