"""Stores a directory's entries, reading only the files whose stat signature has changed."""

import contextlib
import errno
import hashlib
import os
import stat
import struct
import time
from collections.abc import Callable, Collection

import attrs

from acp_server.fs.descriptors import closing
from acp_server.fs.history import databases, disk, trees
from acp_server.fs.history.budget import SnapshotBudget
from acp_server.fs.history.history_limits import HistoryLimits
from acp_server.fs.history.moves import IDENTITY_BYTES
from acp_server.fs.history.objects import CHUNK_BYTES, BlobStore
from acp_server.fs.history.scope import SnapshotScope
from acp_server.fs.history.stable_read import FileCopy, StableReader, is_same_version
from acp_server.fs.history.store import Database
from acp_server.fs.history.trees import DIRECTORY, FILE, LINK, NODE, RECORDED, SPECIAL, TreeNode

# A stat signature (mode, inode, size, mtime, ctime) changes whenever a file may have changed, since no
# program can set the ctime. It is padded to `NODE.size`, because a subdirectory's node serves as its
# signature.
STAT_SIGNATURE = struct.Struct(f"!IQqdq{NODE.size - 36}x")
_INVALID_SIGNATURE = bytes(STAT_SIGNATURE.size)  # matches no file, which forces a read in the next snapshot

# File system timestamps advance in ticks. A file that changed in the current tick could change again and keep
# its signature.
_FINE_TICK_NS = 30_000_000
_COARSE_TICK_NS = 2_100_000_000
_NO_DIGEST = bytes(32)


def get_stat_signature(stat_result: os.stat_result) -> bytes:
    return STAT_SIGNATURE.pack(
        stat_result.st_mode,
        stat_result.st_ino,
        stat_result.st_size,
        stat_result.st_mtime,
        stat_result.st_ctime_ns,
    )


def build_excluded_node(stat_result: os.stat_result, reason: int) -> TreeNode:
    """Return the node of an excluded path. The first half of its digest survives a rename (see `moves`)."""
    kind, size = (DIRECTORY, 0) if stat.S_ISDIR(stat_result.st_mode) else (FILE, stat_result.st_size)
    rename_invariant_signature = STAT_SIGNATURE.pack(
        stat_result.st_mode, stat_result.st_ino, stat_result.st_size, stat_result.st_mtime, 0
    )
    digest = b"".join(
        hashlib.sha256(stat_signature).digest()[:IDENTITY_BYTES]
        for stat_signature in (rename_invariant_signature, get_stat_signature(stat_result))
    )
    return TreeNode(kind, stat.S_IMODE(stat_result.st_mode), reason, reason == trees.HIDDEN, size, digest)


class StatCache:
    def __init__(
        self,
        database: Database,
        objects: BlobStore,
        scope: SnapshotScope,
        limits: HistoryLimits,
        needs_hidden: Callable[[str], bool],
        mapped_paths: Collection[str],
        count_files: Callable[[int], None],
        budget: SnapshotBudget | None,
    ) -> None:
        self._budget = budget
        self._stable_reader = StableReader(limits.file_bytes)
        self._database_names: set[str] = set()  # the SQLite files read in the current directory
        self._sql = database.sql
        self._objects = objects
        self._scope = scope
        self._limits = limits
        self._needs_hidden = needs_hidden
        self._mapped_paths = mapped_paths
        self._mapped_directories = set(map(os.path.dirname, mapped_paths))
        self._count_files = count_files
        self._rules_id = hashlib.sha256(scope.encoded + repr(attrs.astuple(limits)).encode()).digest()

    def get_cached_entry_count(self, path: str) -> int:
        """Return how many entries the directory had when it was last stored, or 0."""
        query = "SELECT length(stamps) FROM folders WHERE path = ?"
        rows = self._sql.execute(query, (os.fsencode(path),)).fetchall()
        return int(rows[0][0]) // STAT_SIGNATURE.size if rows else 0

    def store_directory(
        self, directory_fd: int, path: str, stat_signatures: dict[str, bytes], subdirectories: set[str]
    ) -> bytes:
        """Store the directory and return its tree's digest.

        `stat_signatures` must be sorted by name, and is modified.
        """
        key = os.fsencode(path)
        query = "SELECT signature, tree, stamps FROM folders WHERE path = ?"
        rows = self._sql.execute(query, (key,)).fetchall()
        mapped_names = (
            [name for name in stat_signatures if f"{path}/{name}" in self._mapped_paths]
            if path in self._mapped_directories
            else ()
        )
        if rows and not mapped_names and rows[0][0] == self._hash_directory_state(stat_signatures):
            return bytes(rows[0][1])
        cached_names, cached_nodes = (
            trees.decode_directory(self._objects.read(rows[0][1])) if rows else ([], memoryview(b""))
        )
        cached_offsets = dict(zip(cached_names, range(0, len(cached_nodes), NODE.size), strict=True))
        possibly_hidden_names = self._scope.find_possibly_hidden(path, list(stat_signatures))
        nodes, self._database_names = bytearray(), set()
        for name in list(stat_signatures):
            if name in subdirectories:
                nodes += stat_signatures[name]
                continue
            hidden = name in possibly_hidden_names and self._scope.is_hidden(f"{path}/{name}", False)
            offset = cached_offsets.get(name)
            if (
                offset is not None
                and name not in mapped_names
                and rows[0][2][offset : offset + NODE.size] == stat_signatures[name]
            ):
                cached_node = TreeNode._make(NODE.unpack_from(cached_nodes, offset))
                if not cached_node.exclusion_reason and cached_node.hidden == hidden:
                    nodes += cached_nodes[offset : offset + NODE.size]
                    continue
            if name.endswith(databases.JOURNAL_SUFFIXES):
                self._queue_database(directory_fd, name.rpartition("-")[0])
            previous = None if offset is None else TreeNode._make(NODE.unpack_from(cached_nodes, offset))
            if read_result := self._read_entry(
                directory_fd, path, name, stat_signatures[name], hidden, previous
            ):
                nodes += NODE.pack(*read_result[0])
                stat_signatures[name] = _INVALID_SIGNATURE if name in mapped_names else read_result[1]
            else:
                del stat_signatures[name]
        if self._database_names:
            children = dict(zip(stat_signatures, map(TreeNode._make, NODE.iter_unpack(nodes)), strict=True))
            for name in self._database_names:
                self._recapture_database(directory_fd, name, children, stat_signatures)
            stat_signatures = {name: stat_signatures[name] for name in sorted(children)}
            nodes = bytearray().join(NODE.pack(*children[name]) for name in stat_signatures)
        tree = self._objects.put(trees.encode_directory(list(stat_signatures), [bytes(nodes)]))
        row = key, self._hash_directory_state(stat_signatures), tree, b"".join(stat_signatures.values())
        self._sql.execute("REPLACE INTO folders VALUES (?, ?, ?, ?)", row)
        return tree

    def _hash_directory_state(self, stat_signatures: dict[str, bytes]) -> bytes:
        return hashlib.sha256(
            self._rules_id + trees.encode_directory(list(stat_signatures), stat_signatures.values())
        ).digest()

    def _queue_database(self, directory_fd: int, name: str) -> None:
        """Queue the file `name` for `_recapture_database` if it is a SQLite database."""
        with contextlib.suppress(OSError):
            if disk.is_regular_file(name, directory_fd):
                with closing(disk.open_file(name, directory_fd)[0]) as fd:
                    if os.read(fd, len(databases.HEADER)) == databases.HEADER:
                        self._database_names.add(name)

    def _recapture_database(
        self, directory_fd: int, name: str, children: trees.Children, stat_signatures: dict[str, bytes]
    ) -> None:
        """Update `children` and `stat_signatures` with one consistent copy of a database and its logs."""
        names = [name, *(name + suffix for suffix in databases.JOURNAL_SUFFIXES)]
        nodes = [children[member] for member in names if member in children]
        if name not in children or any(
            node.kind != FILE or node.exclusion_reason not in (RECORDED, trees.UNSTABLE) for node in nodes
        ):
            return
        # Trusted signatures that still match prove that no file has changed since before the first read.
        if all(
            _read_stat_signature(directory_fd, member) == stat_signatures.get(member)
            for member in reversed(names)
        ):
            return
        copies = self._stable_reader.copy_files(directory_fd, names)
        if copies is None:
            # Use a random digest, since the journal may have changed while the database's signature did not.
            children[name] = children[name]._replace(exclusion_reason=trees.UNSTABLE, digest=os.urandom(32))
            stat_signatures[name] = _INVALID_SIGNATURE
            return
        database_is_hidden = children[name].hidden
        for member, copy in copies.items():
            previous = children.pop(member, None)
            if copy:
                children[member] = self._store_copy(copy, previous.hidden if previous else database_is_hidden)
                stat_signatures[member] = _INVALID_SIGNATURE

    def _store_copy(self, copy: FileCopy, hidden: bool) -> TreeNode:
        mode = stat.S_IMODE(copy.stat_result.st_mode)
        return TreeNode(FILE, mode, RECORDED, hidden, len(copy.data), self._objects.put(copy.data))

    def _read_entry(
        self,
        directory_fd: int,
        path: str,
        name: str,
        stat_signature: bytes,
        hidden: bool,
        previous: TreeNode | None,
    ) -> tuple[TreeNode, bytes] | None:
        """Return the node of `name` and its stat signature when it was read, or None if it was deleted."""
        self._count_files(0)
        mode = STAT_SIGNATURE.unpack(stat_signature)[0]
        for attempt in range(5):
            try:
                if attempt or not stat.S_ISREG(mode):
                    stat_result = os.lstat(name, dir_fd=directory_fd)
                    if stat.S_ISLNK(stat_result.st_mode):
                        target = os.readlink(os.fsencode(name), dir_fd=directory_fd)
                        node = TreeNode(LINK, 0o777, RECORDED, hidden, len(target), self._objects.put(target))
                        return node, _get_trusted_signature(stat_result)
                    if stat.S_ISDIR(stat_result.st_mode):  # it was replaced after the directory was listed
                        return build_excluded_node(stat_result, trees.UNREADABLE), _INVALID_SIGNATURE
                    if not stat.S_ISREG(stat_result.st_mode):
                        return TreeNode(
                            SPECIAL, 0, trees.NOT_A_FILE, False, 0, _NO_DIGEST
                        ), get_stat_signature(stat_result)
                return self._read_file(directory_fd, path, name, hidden, previous)
            except FileNotFoundError:
                return None
            except OSError as error:
                if error.errno == errno.EIO:  # one bad sector must not fail the whole snapshot
                    break
                if error.errno not in disk.RACE_ERRNOS:
                    raise
        return TreeNode(FILE, 0, trees.UNREADABLE, hidden, 0, _NO_DIGEST), _INVALID_SIGNATURE

    def _read_file(
        self, directory_fd: int, path: str, name: str, hidden: bool, previous: TreeNode | None
    ) -> tuple[TreeNode, bytes]:
        try:
            fd, stat_result = disk.open_file(name, directory_fd)
        except PermissionError, BlockingIOError:  # `BlockingIOError`: another process holds a lease
            return build_excluded_node(
                os.lstat(name, dir_fd=directory_fd), trees.UNREADABLE
            ), _INVALID_SIGNATURE
        try:
            stat_signature, size, mode = (
                _get_trusted_signature(stat_result),
                stat_result.st_size,
                stat.S_IMODE(stat_result.st_mode),
            )
            if size > self._limits.file_bytes and not (
                self._scope.is_vcs_metadata(path) and size <= self._limits.git_file_bytes
            ):
                return build_excluded_node(stat_result, trees.TOO_LARGE), stat_signature
            if hidden and not self._scope.records_hidden and not self._needs_hidden(f"{path}/{name}"):
                # Hash the file without storing it, so that a session that does store it detects no change.
                return TreeNode(
                    FILE, mode, trees.HIDDEN, hidden, size, disk.compute_digest(fd, size)
                ), stat_signature
            if self._exceeds_budget(fd, stat_result, previous):
                return build_excluded_node(stat_result, trees.OVER_LIMIT), stat_signature
            if size <= CHUNK_BYTES:
                data = disk.read_small(fd, size)
                digest, size = self._objects.put(data), len(data)
            else:
                data = os.pread(fd, len(databases.HEADER), 0)
                digest = self._objects.put_chunks(disk.read_chunks(fd, size))
                size = os.lseek(fd, 0, os.SEEK_CUR)
            node = TreeNode(FILE, mode, RECORDED, hidden, size, digest)
            if _is_wal_index(directory_fd, name):  # SQLite rebuilds it from the log
                return node, stat_signature
            if data.startswith(databases.HEADER):
                self._database_names.add(name)
            is_mapped = path in self._mapped_directories and f"{path}/{name}" in self._mapped_paths
            if _is_unchanged(
                fd,
                stat_result,
                digest,
                trusts_signature=stat_signature != _INVALID_SIGNATURE and not is_mapped,
            ):
                return node, stat_signature
            copies = (
                None if name in self._database_names else self._stable_reader.copy_files(directory_fd, [name])
            )
            if copies:
                if (copy := copies[name]) is None:
                    raise FileNotFoundError(name)
                return self._store_copy(copy, hidden), _INVALID_SIGNATURE
            return node._replace(exclusion_reason=trees.UNSTABLE, digest=os.urandom(32)), _INVALID_SIGNATURE
        finally:
            os.close(fd)

    def _exceeds_budget(self, fd: int, stat_result: os.stat_result, previous: TreeNode | None) -> bool:
        if self._budget is None:
            return False
        if previous and previous.exclusion_reason == trees.OVER_LIMIT:
            if trees.is_same_node(previous, build_excluded_node(stat_result, trees.OVER_LIMIT)):
                # Otherwise each snapshot would store more of these files, and report them as changed.
                return True
            previous = None
        total_bytes = self._objects.added_bytes + stat_result.st_size
        if self._budget.allows_bytes(total_bytes, is_new_file=previous is None):
            return False
        if previous is None or previous.exclusion_reason or previous.size != stat_result.st_size:
            return True
        digest = disk.compute_digest(fd, stat_result.st_size)  # unchanged content takes no more space
        os.lseek(fd, 0, os.SEEK_SET)
        return digest != previous.digest


def _is_wal_index(directory_fd: int, name: str) -> bool:
    database_name = name.removesuffix(databases.INDEX_SUFFIX)
    return database_name != name and disk.is_regular_file(f"{database_name}-wal", directory_fd)


def _is_unchanged(fd: int, stat_result: os.stat_result, digest: bytes, *, trusts_signature: bool) -> bool:
    """Whether the file was unmodified since `stat_result` was taken, while `digest` was computed."""
    if not trusts_signature:
        os.lseek(fd, 0, os.SEEK_SET)
        if disk.compute_digest(fd, stat_result.st_size) != digest:
            return False
    return is_same_version(stat_result, os.fstat(fd))


def _read_stat_signature(directory_fd: int, name: str) -> bytes | None:
    try:
        return get_stat_signature(os.lstat(name, dir_fd=directory_fd))
    except OSError:
        return None


def _get_trusted_signature(stat_result: os.stat_result) -> bytes:
    tick_ns = _FINE_TICK_NS if stat_result.st_ctime_ns % 10_000_000 else _COARSE_TICK_NS
    return (
        get_stat_signature(stat_result)
        if stat_result.st_ctime_ns + tick_ns < time.time_ns()
        else _INVALID_SIGNATURE
    )
