"""The type of a file system, by the magic numbers of statfs(2). Linux only."""

import ctypes

# ext4, XFS, Btrfs, tmpfs, F2FS, ZFS, bcachefs, overlay. Others can change without an inotify event.
LOCAL_TYPES = frozenset(
    (0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0xF2F52010, 0x2FC12FC1, 0xCA451A4E, 0x794C7630)
)
SMB_TYPES = frozenset((0xFF534D42, 0xFE534D42))

_libc = ctypes.CDLL(None)


def get_file_system_type(fd: int) -> int | None:
    """Return None if fstatfs fails."""
    result = (ctypes.c_ulong * 32)()  # a struct statfs, which starts with the type
    return None if _libc.fstatfs(fd, result) else result[0] & 0xFFFFFFFF
