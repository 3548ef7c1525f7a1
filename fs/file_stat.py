"""File metadata for `Workspace.stat`."""

import ctypes
import os
import stat
import struct
from typing import Literal

import attrs

from acp_server.fs.resolved_path import ResolvedPath

# Python does not expose the birth time on Linux, so call statx(2): see linux/stat.h.
_statx = getattr(ctypes.CDLL(None), "statx", None)
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_STATX = struct.Struct("=I76xqI164x")  # stx_mask, and the seconds and nanoseconds of stx_btime


@attrs.frozen(slots=False)  # a frozen class with slots is slower to construct
class FileStat:
    path: str
    type: Literal["file", "directory", "other"]
    size_bytes: int
    modified_ms: float
    accessed_ms: float = 0.0
    created_ms: float | None = None  # only if requested and supported by the file system
    permissions: int = 0


def get_file_stat(resolved: ResolvedPath, with_creation: bool) -> FileStat:
    info = resolved.stat()
    mode = info.st_mode
    created = (getattr(info, "st_birthtime", None) or _get_birth_time(resolved)) if with_creation else None
    return FileStat(
        resolved.path,
        "file" if stat.S_ISREG(mode) else "directory" if stat.S_ISDIR(mode) else "other",
        info.st_size,
        info.st_mtime_ns / 1e6,
        info.st_atime_ns / 1e6,
        created and created * 1000,
        stat.S_IMODE(mode),
    )


def _get_birth_time(resolved: ResolvedPath) -> float | None:
    buffer = ctypes.create_string_buffer(_STATX.size)
    name = os.fsencode(resolved.name)
    if not _statx or _statx(resolved.directory_fd, name, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, buffer) != 0:
        return None
    result_mask, seconds, nanoseconds = _STATX.unpack(buffer)
    return float(seconds + nanoseconds / 1e9) if result_mask & _STATX_BTIME else None
