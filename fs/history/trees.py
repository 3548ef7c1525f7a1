"""A snapshot is a Merkle tree of nodes. A directory's names and child nodes are stored as one object.

An unchanged directory therefore keeps its digest, uses no additional space, and is skipped in one comparison.
"""

import itertools
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from acp_server.fs.history.objects import BlobStore
from acp_server.fs.paths import is_within, relative_to

# These values are stored, and must not change.
FILE, DIRECTORY, LINK, SPECIAL = range(4)
RECORDED, CACHE, PACKAGES, HIDDEN, TOO_LARGE, UNREADABLE, NOT_A_FILE = range(7)
UNSTABLE, OVER_LIMIT, OUTSIDE = range(7, 10)

KIND_NAMES = ("file", "folder", "link", "special")
EXCLUSION_REASON_NAMES: tuple[str | None, ...] = (
    None,
    "cache",
    "packages",
    "hidden",
    "too_large",
    "unreadable",
    "special",
)
EXCLUSION_REASON_NAMES += ("unstable", "over_limit", "outside")

# In a directory with too many new entries, a child with this name, which no file can have, represents them.
OVERFLOW_NAME = "."

NODE = struct.Struct("!BHB?Q32s")
_COUNT = struct.Struct("!I")
_MAX_CACHED_NODES = 20_000


class TreeNode(NamedTuple):
    kind: int
    mode: int
    exclusion_reason: int  # if nonzero, the content is not stored and `digest` only detects changes
    hidden: bool  # the content is never displayed
    size: int  # for a directory: the number of recorded descendants
    digest: bytes


Children = dict[str, TreeNode]
Snapshot = dict[str, TreeNode | None]  # by root, with None for a missing root


def is_same_node(first: TreeNode | None, second: TreeNode | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.digest == second.digest and first.mode == second.mode and first.kind == second.kind


def is_directory(node: TreeNode | None) -> bool:
    """Whether `node` is a directory whose content was recorded."""
    return node is not None and node.kind == DIRECTORY and not node.exclusion_reason


def encode_directory(names: list[str], packed_nodes: Iterable[bytes]) -> bytes:
    return b"".join([_COUNT.pack(len(names)), *packed_nodes, os.fsencode("\0".join(names))])


def decode_directory(data: bytes) -> tuple[list[str], memoryview]:
    """Return the names in `data`, and their packed nodes in the same order."""
    end = _COUNT.size + _COUNT.unpack_from(data)[0] * NODE.size
    return os.fsdecode(data[end:]).split("\0") if data[end:] else [], memoryview(data)[_COUNT.size : end]


def snapshot_to_json(snapshot: Snapshot) -> dict[str, str | None]:
    return {root: node and NODE.pack(*node).hex() for root, node in snapshot.items()}


def snapshot_from_json(encoded: dict[str, str | None]) -> Snapshot:
    return {
        root: TreeNode(*NODE.unpack(bytes.fromhex(text))) if text else None for root, text in encoded.items()
    }


class TreeStore:
    """Reads, compares and rebuilds stored directories."""

    def __init__(self, objects: BlobStore) -> None:
        self.objects = objects
        self._cache: dict[bytes, Children] = {}
        self._cached_nodes = 0

    def get_children(self, node: TreeNode | None) -> Children:
        """Return the children of `node`, empty unless it is a recorded directory.

        Do not modify the result.
        """
        if node is None or not is_directory(node):
            return {}
        if (children := self._cache.get(node.digest)) is None:
            names, nodes = decode_directory(self.objects.read(node.digest))
            children = dict(zip(names, map(TreeNode._make, NODE.iter_unpack(nodes)), strict=True))
            if self._cached_nodes > _MAX_CACHED_NODES:
                self._cache.clear()
                self._cached_nodes = 0
            self._cache[node.digest] = children
            self._cached_nodes += len(children) + 1
        return children

    def get_descendant(self, node: TreeNode | None, relative_path: str) -> TreeNode | None:
        for name in relative_path.split("/") if relative_path != "." else ():
            node = self.get_children(node).get(name)
        return node

    def find_node(self, snapshot: Snapshot, path: str) -> TreeNode | None:
        root = next((root for root in snapshot if is_within(path, root)), None)
        return None if root is None else self.get_descendant(snapshot[root], relative_to(path, root))

    def replace_nodes(self, snapshot: Snapshot, nodes: Mapping[str, TreeNode | None]) -> Snapshot:
        """Return `snapshot` with the paths in `nodes` replaced. A directory node sets only the mode."""
        child_names: dict[str, list[str]] = {}
        for path in include_ancestors(nodes):
            directory, _, name = path.rpartition("/")
            child_names.setdefault(directory, []).append(name)
        return {root: self._rebuild_node(root, node, nodes, child_names) for root, node in snapshot.items()}

    def _rebuild_node(
        self,
        path: str,
        before: TreeNode | None,
        nodes: Mapping[str, TreeNode | None],
        child_names: dict[str, list[str]],
    ) -> TreeNode | None:
        node = nodes.get(path, before)
        if node is None or not is_directory(node):
            return node
        children: dict[str, TreeNode | None] = {**self.get_children(before)}
        for name in child_names.get(path, ()):
            children[name] = self._rebuild_node(f"{path}/{name}", children.get(name), nodes, child_names)
        present_children = {name: child for name, child in sorted(children.items()) if child}
        size = len(present_children) + sum(
            child.size for child in present_children.values() if child.kind == DIRECTORY
        )
        digest = self.objects.put(
            encode_directory(list(present_children), itertools.starmap(NODE.pack, present_children.values()))
        )
        return node._replace(size=size, digest=digest)

    def iter_differences(
        self, path: str, before: TreeNode | None, after: TreeNode | None
    ) -> Iterator[tuple[str, TreeNode | None, TreeNode | None]]:
        """Yield each differing path at or under `path`, directories before their children."""
        if not is_same_node(before, after):
            yield path, before, after
            for name, before_child, after_child in self.iter_changed_children(before, after):
                yield from self.iter_differences(f"{path}/{name}", before_child, after_child)

    def iter_changed_children(
        self, before: TreeNode | None, after: TreeNode | None
    ) -> Iterator[tuple[str, TreeNode | None, TreeNode | None]]:
        """Yield the differing children in name order. An excluded directory's children are unknown."""
        if any(node and node.kind == DIRECTORY and node.exclusion_reason for node in (before, after)):
            return
        before_children, after_children = self.get_children(before), self.get_children(after)
        for name in sorted(
            before_children
            if OVERFLOW_NAME in before_children
            else before_children.keys() | after_children.keys()
        ):
            if not is_same_node(before_children.get(name), after_children.get(name)):
                yield name, before_children.get(name), after_children.get(name)


def include_ancestors(paths: Iterable[str]) -> set[str]:
    expanded_paths: set[str] = set()
    for path in paths:
        while path and path not in expanded_paths:
            expanded_paths.add(path)
            path = path.rpartition("/")[0]
    return expanded_paths
