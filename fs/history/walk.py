"""Walks the roots with descriptor-relative calls, so that no symlink is followed."""

import hashlib
import itertools
import os
import stat
from collections.abc import Callable, Collection

import attrs

from acp_server.fs.descriptors import closing
from acp_server.fs.errors import FsError, as_fs_error
from acp_server.fs.history import disk, git_state, scope, trees
from acp_server.fs.history.budget import SnapshotBudget, build_overflow_node
from acp_server.fs.history.history_limits import HistoryLimits
from acp_server.fs.history.packed_list import PackedList
from acp_server.fs.history.stat_cache import (
    STAT_SIGNATURE,
    StatCache,
    build_excluded_node,
    get_stat_signature,
)
from acp_server.fs.history.store import Database
from acp_server.fs.history.trees import DIRECTORY, NODE, RECORDED, TreeNode
from acp_server.fs.history.watcher import ChangedDirectories, ChangeWatcher
from acp_server.fs.paths import is_within
from acp_server.fs.temporary import TEMPORARY_NAMES


@attrs.define
class DirectoryCache:
    """The results of earlier walks. A directory's node is valid until the watcher reports a change in it."""

    nodes: dict[str, TreeNode] = attrs.Factory(dict)
    root_inodes: dict[str, tuple[int, int]] = attrs.Factory(dict)
    # Every walk visits these, as a file there can change with no event: it has a hard link, a memory
    # mapping, or no watch.
    unwatched: set[str] = attrs.Factory(set)
    untracked: set[str] = attrs.Factory(set)  # excluded until git tracks a file in them
    # For a partial walk: all other directories count as unchanged since the previous snapshot.
    trusts_previous_snapshot: bool = False


def get_staging_prefix(database: Database) -> str:
    """Return the name prefix of an undo's temporary files."""
    return f".acp-server-{database.get_metadata('identity').hex()}-"


class TreeWalker:
    def __init__(
        self,
        database: Database,
        previous_snapshot: scope.PreviousSnapshot,
        snapshot_scope: scope.SnapshotScope,
        limits: HistoryLimits,
        watcher: ChangeWatcher,
        directory_cache: DirectoryCache,
        hints: ChangedDirectories,
        mapped_paths: Collection[str],
        count_files: Callable[[int], None],
        budget: SnapshotBudget | None,
    ) -> None:
        """Without a `budget`, as for a first snapshot, a root that exceeds the limits is an error."""
        self._budget = budget
        self._reserved_tree = "\0"  # the new directory whose entries the budget already includes
        self.stale_temporary_files = PackedList[str]()  # from an interrupted undo
        self._previous_snapshot = previous_snapshot
        self._scope = snapshot_scope
        self._limits = limits
        self._watcher = watcher
        self._directory_cache = directory_cache
        self._replaced = hints.replaced
        self._count_files = count_files
        self._staging_prefix = get_staging_prefix(database)
        self._stat_cache = StatCache(
            database,
            previous_snapshot.trees.objects,
            snapshot_scope,
            limits,
            previous_snapshot.needs_hidden,
            mapped_paths,
            count_files,
            budget,
        )
        directory_cache.unwatched.update(map(os.path.dirname, mapped_paths))
        changed = hints.changed | directory_cache.unwatched
        if any(map(snapshot_scope.is_git_metadata, hints.changed)):
            changed |= directory_cache.untracked
        self._paths_to_visit = trees.include_ancestors(changed)

    def walk_root(self, path: str) -> TreeNode | None:
        self._paths_to_visit.add(path)
        try:
            with closing(disk.open_parent(path)) as parent_fd:
                stat_result = os.lstat(os.path.basename(path), dir_fd=parent_fd)
                is_new = self._directory_cache.root_inodes.get(path) != (
                    stat_result.st_dev,
                    stat_result.st_ino,
                )
                ignores_cache = is_new and not self._directory_cache.trusts_previous_snapshot
                self._directory_cache.root_inodes[path] = stat_result.st_dev, stat_result.st_ino
                return self._walk_directory(parent_fd, path, RECORDED, ignores_cache, 0)
        except OSError as error:
            if error.errno not in disk.RACE_ERRNOS:
                raise as_fs_error(error, path) from error
            self._directory_cache.root_inodes.pop(path, None)
            return None

    def _walk_directory(
        self, parent_fd: int, path: str, outer_reason: int, ignores_cache: bool, depth: int
    ) -> TreeNode | None:
        """Return the node of `path`. `outer_reason` is an ancestor's exclusion reason, or RECORDED."""
        ignores_cache = ignores_cache or path in self._replaced
        cached_node = None if ignores_cache else self._get_cached_node(path)
        if cached_node and path not in self._paths_to_visit:
            return cached_node
        self._directory_cache.nodes.pop(path, None)
        name = path.rpartition("/")[2]
        try:
            try:
                with closing(disk.open_directory(name, parent_fd)) as directory_fd:
                    node = self._scan_directory(directory_fd, path, outer_reason, cached_node, depth)
            except PermissionError:
                return build_excluded_node(os.lstat(name, dir_fd=parent_fd), trees.UNREADABLE)
        except OSError as error:
            if error.errno in disk.RACE_ERRNOS:
                return None
            raise as_fs_error(error, path) from error
        if self._watcher.is_active:
            self._directory_cache.nodes[path] = node
        return node

    def _get_cached_node(self, path: str) -> TreeNode | None:
        if not self._directory_cache.trusts_previous_snapshot:
            return self._directory_cache.nodes.get(path)
        node = self._previous_snapshot.trees.find_node(self._previous_snapshot.snapshot, path)
        return node if node and node.kind == DIRECTORY else None

    def _scan_directory(
        self, directory_fd: int, path: str, outer_reason: int, cached_node: TreeNode | None, depth: int
    ) -> TreeNode:
        stat_result = os.fstat(directory_fd)
        self._watcher.watch_directory(directory_fd, path, stat_result.st_dev)
        is_file = _list_entries(directory_fd, self._limits.directory_entries + 1)
        max_entries = self._limits.directory_entries
        if len(is_file) > max_entries and not outer_reason and self._was_recorded(path, depth):
            max_entries = self._limits.known_directory_entries
            is_file = _list_entries(directory_fd, max_entries + 1)
        elif len(is_file) > max_entries and not depth:
            raise build_file_limit_error(max_entries, "in its root directory")
        elif len(is_file) > max_entries or depth > self._limits.depth:
            return build_excluded_node(stat_result, outer_reason or trees.TOO_LARGE)
        is_outside_git = not depth and path in self._scope.git_directories
        names = sorted(filter(git_state.is_git_entry_name, is_file) if is_outside_git else is_file)
        reason = outer_reason or (
            self._get_exclusion_reason(directory_fd, path, names) if depth else RECORDED
        )
        overflow = None
        if not reason and (
            len(is_file) > max_entries or not self._reserve_entries(directory_fd, path, names, depth)
        ):
            if not self._was_recorded(path, depth):
                return build_excluded_node(stat_result, trees.OVER_LIMIT)
            known_names = self._get_previous_children(path).keys() - {trees.OVERFLOW_NAME}
            names, overflow = (
                sorted(known_names),
                build_overflow_node(directory_fd, known_names, get_stat_signature),
            )
            is_file = dict.fromkeys(names, True)
        if not (reason or self._watcher.watch_files(directory_fd, path, list(filter(is_file.get, names)))):
            self._directory_cache.unwatched.add(path)
        stat_signatures, subdirectories = self._stat_entries(directory_fd, path, names, reason)
        self._count_files(0 if reason else len(stat_signatures))
        ignores_cache = cached_node is None or cached_node.exclusion_reason != reason
        size = 0
        for name in subdirectories:
            if node := self._walk_directory(directory_fd, f"{path}/{name}", reason, ignores_cache, depth + 1):
                stat_signatures[name] = NODE.pack(*node)
                size += node.size
            else:
                del stat_signatures[name]
        mode = stat.S_IMODE(stat_result.st_mode)
        if reason:
            digest = hashlib.sha256(
                trees.encode_directory(list(stat_signatures), stat_signatures.values())
            ).digest()
            return TreeNode(DIRECTORY, mode, reason, reason == trees.HIDDEN, 0, digest)
        if overflow:  # like a subdirectory's node, it is stored as it is
            subdirectories.append(trees.OVERFLOW_NAME)
            stat_signatures = dict(
                sorted((stat_signatures | {trees.OVERFLOW_NAME: NODE.pack(*overflow)}).items())
            )
        digest = self._stat_cache.store_directory(directory_fd, path, stat_signatures, set(subdirectories))
        return TreeNode(DIRECTORY, mode, RECORDED, False, size + len(stat_signatures), digest)

    def _was_recorded(self, path: str, depth: int) -> bool:
        """Whether the previous snapshot recorded this directory, so that its files must stay recorded."""
        previous_snapshot = self._previous_snapshot
        return self._budget is not None and (
            not depth
            or trees.is_directory(previous_snapshot.trees.find_node(previous_snapshot.snapshot, path))
        )

    def _get_previous_children(self, path: str) -> trees.Children:
        return self._previous_snapshot.trees.get_children(
            self._previous_snapshot.trees.find_node(self._previous_snapshot.snapshot, path)
        )

    def _reserve_entries(self, directory_fd: int, path: str, names: list[str], depth: int) -> bool:
        """Charge the directory's new entries to the budget. Return whether they fit."""
        if self._budget is None or is_within(path, self._reserved_tree):
            return True
        if len(names) <= self._stat_cache.get_cached_entry_count(path):  # cheaper than reading its tree
            return True
        if self._was_recorded(path, depth):
            return self._budget.reserve_entries(len(names - self._get_previous_children(path).keys()))
        if fits := self._budget.reserve_tree(directory_fd, path, depth):
            self._reserved_tree = path
        return fits

    def _stat_entries(
        self, directory_fd: int, path: str, names: list[str], reason: int
    ) -> tuple[dict[str, bytes], list[str]]:
        """Return the stat signature of each of `names`, and the names that are directories."""
        stat_signatures, subdirectories = {}, []
        for name in names:
            try:
                stat_result = os.lstat(name, dir_fd=directory_fd)
            except FileNotFoundError:
                continue
            if self._scope.skipped and f"{path}/{name}" in self._scope.skipped:
                continue
            mode, ctime_ns = stat_result.st_mode, stat_result.st_ctime_ns
            if stat.S_ISDIR(mode):
                subdirectories.append(name)
            elif name[0] == "." and self._is_temporary(path, name):
                continue
            elif stat_result.st_nlink > 1:
                if reason:
                    ctime_ns = 0  # pnpm and uv hard-link one file into many projects, which updates its ctime
                else:
                    self._directory_cache.unwatched.add(path)
            stat_signatures[name] = STAT_SIGNATURE.pack(
                mode, stat_result.st_ino, stat_result.st_size, stat_result.st_mtime, ctime_ns
            )
        return stat_signatures, subdirectories

    def _is_temporary(self, path: str, name: str) -> bool:
        if name.startswith(self._staging_prefix):
            self.stale_temporary_files.append(f"{path}/{name}")
            return True
        return name in TEMPORARY_NAMES

    def _get_exclusion_reason(self, directory_fd: int, path: str, names: list[str]) -> int:
        if (
            not self._scope.records_hidden
            and self._scope.is_hidden(path, True)
            and not self._previous_snapshot.needs_hidden(path)
        ):
            return trees.HIDDEN
        reason = scope.classify_generated_directory(path, directory_fd, names)
        if not reason or self._scope.is_vcs_metadata(path):
            return RECORDED
        if self._previous_snapshot.is_recorded(path) or scope.is_tracked_by_git(path):
            return RECORDED
        self._directory_cache.untracked.add(path)
        return reason


def _list_entries(directory_fd: int, max_count: int) -> dict[str, bool]:
    """Return up to `max_count` names, each with whether it is a regular file."""
    with os.scandir(directory_fd) as entries:
        listed = itertools.islice(entries, max_count)
        return {entry.name: entry.is_file(follow_symlinks=False) for entry in listed}


def build_file_limit_error(limit: int, location: str = "") -> FsError:
    return FsError(
        "file_too_large",
        f"The workspace has over {limit:,} files {location}".strip(),
        "Start in a smaller folder, move some out, or use --no-history.",
    )
