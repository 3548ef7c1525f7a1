"""Finds files with writable shared memory mappings, as SQLite and LMDB use (see proc_pid_maps(5)).

A write through a mapping raises no inotify event and may not update timestamps, so every snapshot reads such
a file again. An undo must not replace it, or the process would keep writing to an unlinked inode.
"""

import contextlib
import os
import re
from collections.abc import Sequence

from acp_server.fs.paths import is_within

_WRITABLE_SHARED_MAPPING = re.compile(rb"w[-x]s \S+ \S+ \d+ +(/.*)")
_STAT_BYTES = 2048


class MappedFileScanner:
    """Covers only the current user's processes, and requires /proc."""

    def __init__(self) -> None:
        self._paths_by_signature: dict[bytes, set[str]] = {}
        self._kernel_threads: set[tuple[str, int]] = set()  # most processes are kernel threads

    def find_mapped_paths(self, roots: Sequence[str]) -> set[str]:
        cached_paths, self._paths_by_signature = self._paths_by_signature, {}
        processes = _list_processes()
        self._kernel_threads &= processes
        for process in processes - self._kernel_threads:
            with contextlib.suppress(OSError, IndexError):  # the process has exited
                if signature := _read_process_signature(process[0]):
                    # Reading a browser's maps takes milliseconds, so they are cached for an idle process.
                    self._paths_by_signature[signature] = (
                        cached_paths[signature]
                        if signature in cached_paths
                        else _read_mapped_paths(process[0])
                    )
                else:
                    self._kernel_threads.add(process)
        paths = set().union(*self._paths_by_signature.values())
        return {path for path in paths if any(is_within(path, root) for root in roots)}


def _list_processes() -> set[tuple[str, int]]:
    """Return each PID with its /proc inode, which distinguishes processes that reuse a PID."""
    with contextlib.suppress(OSError), os.scandir("/proc") as entries:
        return {(entry.name, entry.inode()) for entry in entries if entry.name.isdigit()}
    return set()


def _read_process_signature(pid: str) -> bytes | None:
    """Return a value that changes at each page fault, as the first write through a new mapping causes one.

    Return None for a process without memory.
    """
    fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
    try:
        fields = os.read(fd, _STAT_BYTES).rpartition(b")")[2].split(maxsplit=21)
    finally:
        os.close(fd)
    minor_faults, major_faults, start, size = fields[7], fields[9], fields[19], fields[20]
    return None if size == b"0" else b" ".join([pid.encode(), start, size, minor_faults, major_faults])


def _read_mapped_paths(pid: str) -> set[str]:
    try:
        with open(f"/proc/{pid}/maps", "rb", buffering=0) as file:
            paths = _WRITABLE_SHARED_MAPPING.findall(file.read())
    except PermissionError:
        return set()
    return {os.fsdecode(path.replace(b"\\012", b"\n")) for path in paths}
