"""Resolve the user's symlinks, but none that an agent may have created.

A symlink does not record its creator. So a log lists each directory that any agent has had write access to,
with the time at which the access began. A symlink there with a later ctime is not followed.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from acp_server.sandbox.plan import iter_ancestors

_MAX_SYMLINKS = 40
_FILE_TIME_CLOCK = 5  # CLOCK_REALTIME_COARSE


class SymlinkChain(NamedTuple):
    """The real path that a path resolves to, and the symlinks traversed."""

    target: str
    links: list[tuple[str, str]]  # each symlink, with the full path at that step of the resolution


class SymlinkResolver:
    def __init__(self, directory: str) -> None:
        """The log is stored in `directory`, as one [time, path] array per line."""
        self._log_path = f"{directory}/written-v1.jsonl"
        self._writable_since: dict[str, int] = {}
        self.untrusted_symlinks: set[str] = set()  # symlinks that were not followed
        self.reload()

    def reload(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._log_path, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # a line truncated by a full disk
                    since, path = json.loads(line)
                    self._writable_since.setdefault(path, since)

    def record_writable(self, paths: Iterable[str]) -> None:
        """Call this before an agent gets write access to `paths`."""
        now = time.clock_gettime_ns(_FILE_TIME_CLOCK)
        if new_entries := {path: now for path in paths if path not in self._writable_since}:
            with open(self._log_path, "a") as file:
                file.write("".join(f"\n{json.dumps([now, path])}" for path in new_entries))
            self._writable_since |= new_entries

    def was_writable(self, path: str) -> bool:
        return any(ancestor in self._writable_since for ancestor in (path, *iter_ancestors(path)))

    def is_user_owned(self, path: str) -> bool:
        """Return whether no agent can have created, changed or renamed the entry at the real `path`."""
        times = [
            self._writable_since[ancestor]
            for ancestor in (path, *iter_ancestors(path))
            if ancestor in self._writable_since
        ]
        return not times or os.lstat(path).st_ctime_ns < min(times)

    def resolve_path(self, path: str) -> SymlinkChain | None:
        """Resolve the absolute `path`. Return None if it is missing or traverses an untrusted symlink."""
        if not os.access(path, os.F_OK):
            return None
        symlinks, resolved, remaining_names = [], "", path.split("/")[::-1]
        while remaining_names:
            name = remaining_names.pop()
            if name == "..":
                resolved = resolved.rpartition("/")[0]
            elif name and name != ".":
                candidate = f"{resolved}/{name}"
                try:
                    link_target = os.readlink(candidate)
                except OSError:
                    resolved = candidate
                    continue
                symlinks.append((candidate, os.path.normpath("/".join([candidate, *remaining_names[::-1]]))))
                if len(symlinks) > _MAX_SYMLINKS or not self.is_user_owned(candidate):
                    self.untrusted_symlinks.add(candidate)
                    return None
                resolved = "" if link_target.startswith("/") else resolved
                remaining_names += link_target.split("/")[::-1]
        return SymlinkChain(resolved or "/", symlinks)
