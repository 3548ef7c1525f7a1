"""Detect changes to paths that an agent may write, but that no snapshot records.

Other programs write there too, so an undo never touches them. Only their metadata is stored, to report what
changed during a turn.
"""

import contextlib
import itertools
import os
import stat
from collections.abc import Collection, Iterable

from acp_server.fs.descriptors import closing
from acp_server.fs.history import disk, scope, trees
from acp_server.fs.history.history_limits import HistoryLimits
from acp_server.fs.history.objects import BlobStore
from acp_server.fs.history.stat_cache import build_excluded_node
from acp_server.fs.history.trees import DIRECTORY, NODE, RECORDED, Snapshot, TreeNode

# Represents a path that has too many entries to scan.
UNSCANNED = TreeNode(DIRECTORY, 0, trees.OVER_LIMIT, False, 0, bytes(32))


class _ScanLimitError(Exception):
    pass


def stat_file(path: str) -> TreeNode | None:
    """Return the node of a file or a symlink, or None for anything else."""
    with contextlib.suppress(OSError, ValueError):
        return _build_file_node(os.lstat(path))
    return None


def _build_file_node(stat_result: os.stat_result) -> TreeNode | None:
    is_file = stat.S_ISREG(stat_result.st_mode) or stat.S_ISLNK(stat_result.st_mode)
    return build_excluded_node(stat_result, trees.OUTSIDE) if is_file else None


class OutsideScanner:
    def __init__(self, objects: BlobStore, excluded_paths: Collection[str], limits: HistoryLimits) -> None:
        self._objects = objects
        self._excluded_paths = excluded_paths
        self._limits = limits
        self._remaining_entries = 0

    def scan_paths(self, paths: Iterable[str]) -> Snapshot:
        return {path: self._scan_path(path) for path in paths}

    def _scan_path(self, path: str) -> TreeNode | None:
        self._remaining_entries = self._limits.outside_entries
        try:
            with closing(disk.open_parent(path)) as parent_fd:
                return self._scan_entry(parent_fd, path, 0)
        except _ScanLimitError:
            return UNSCANNED
        except OSError:
            return None

    def _scan_entry(self, parent_fd: int, path: str, depth: int) -> TreeNode | None:
        if path in self._excluded_paths:
            return None
        name = os.path.basename(path) or "."
        try:
            stat_result = os.lstat(name, dir_fd=parent_fd)
        except OSError:
            return None
        if not stat.S_ISDIR(stat_result.st_mode):
            return _build_file_node(stat_result)
        try:
            with closing(disk.open_directory(name, parent_fd)) as directory_fd:
                return self._scan_directory(directory_fd, path, stat_result, depth)
        except OSError:
            return build_excluded_node(stat_result, trees.OUTSIDE)

    def _scan_directory(
        self, directory_fd: int, path: str, stat_result: os.stat_result, depth: int
    ) -> TreeNode | None:
        with os.scandir(directory_fd) as entries:
            names = sorted(entry.name for entry in itertools.islice(entries, self._remaining_entries + 1))
        self._remaining_entries -= len(names)
        if self._remaining_entries < 0 or depth > self._limits.depth:
            raise _ScanLimitError
        reason = scope.classify_generated_directory(path, directory_fd, names)
        if reason == trees.CACHE:
            return None
        if reason == trees.PACKAGES and depth:
            return build_excluded_node(stat_result, trees.OUTSIDE)
        children = {
            name: NODE.pack(*node)
            for name in names
            if (node := self._scan_entry(directory_fd, f"{path.rstrip('/')}/{name}", depth + 1))
        }
        digest = self._objects.put(trees.encode_directory(list(children), children.values()))
        return TreeNode(DIRECTORY, 0, RECORDED, False, len(children), digest)
