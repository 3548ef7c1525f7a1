"""How much one snapshot may add to the previous one.

Whatever exceeds the budget is excluded and reported. The snapshot itself still succeeds, so nothing that an
agent creates can block the undo of its other changes.
"""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Container

from acp_server.fs.descriptors import closing
from acp_server.fs.history import disk, scope, trees
from acp_server.fs.history.history_limits import HistoryLimits
from acp_server.fs.history.trees import TreeNode

_NEW_FILE_SHARE = 0.75  # of the bytes. The rest is reserved for modified files, which an undo must replace
_MIN_ENTRY_SHARE = 0.01  # of `HistoryLimits.files`, so that a full workspace still records ordinary work
_DIGEST_MODULUS = 2**256


class SnapshotBudget:
    def __init__(self, limits: HistoryLimits, recorded_entries: int, max_bytes: int) -> None:
        self._limits = limits
        self._max_bytes = max_bytes
        self._remaining_entries = max(limits.files - recorded_entries, int(limits.files * _MIN_ENTRY_SHARE))

    def allows_bytes(self, total_bytes: int, *, is_new_file: bool) -> bool:
        return total_bytes <= self._max_bytes * (_NEW_FILE_SHARE if is_new_file else 1)

    def reserve_entries(self, entry_count: int) -> bool:
        if fits := entry_count <= self._remaining_entries:
            self._remaining_entries -= entry_count
        return fits

    def reserve_tree(self, directory_fd: int, path: str, depth: int) -> bool:
        """Reserve all entries under a new directory, or none of them."""
        return self.reserve_entries(self._count_entries(directory_fd, path, depth, self._remaining_entries))

    def _count_entries(self, directory_fd: int, path: str, depth: int, max_count: int) -> int:
        """Count what a snapshot would record, without reading any file. Stop once past `max_count`."""
        with os.scandir(directory_fd) as entries:
            listed = itertools.islice(entries, self._limits.directory_entries + 1)
            is_directory = {entry.name: entry.is_dir(follow_symlinks=False) for entry in listed}
        if len(is_directory) > self._limits.directory_entries or depth > self._limits.depth:
            return 0
        if scope.classify_generated_directory(path, directory_fd, list(is_directory)):
            return 0
        count = len(is_directory)
        for name in itertools.compress(is_directory, is_directory.values()):
            if count > max_count:
                break
            with contextlib.suppress(OSError), closing(disk.open_directory(name, directory_fd)) as child_fd:
                count += self._count_entries(child_fd, f"{path}/{name}", depth + 1, max_count - count)
        return count


def build_overflow_node(
    directory_fd: int, recorded_names: Container[str], get_stat_signature: Callable[[os.stat_result], bytes]
) -> TreeNode:
    """Return one node for all entries outside `recorded_names`, in constant memory."""
    total = 0
    with os.scandir(directory_fd) as entries:
        for entry in entries:
            if entry.name not in recorded_names:
                with contextlib.suppress(FileNotFoundError):
                    signature = os.fsencode(entry.name) + get_stat_signature(
                        entry.stat(follow_symlinks=False)
                    )
                    total += int.from_bytes(hashlib.sha256(signature).digest())  # a sum ignores the order
    return TreeNode(trees.SPECIAL, 0, trees.OVER_LIMIT, False, 0, (total % _DIGEST_MODULUS).to_bytes(32))
