"""Reads the refs and the index of a git directory from a snapshot (see gitrepository-layout)."""

import contextlib
import hashlib
import os
import re
from typing import Literal, NamedTuple

from acp_server.fs.git.index import SHADOW_DIRECTORY_PREFIX, parse_index, strip_stat_data
from acp_server.fs.git.refs import ReadFile, read_reflog, read_refs
from acp_server.fs.history import editor_files
from acp_server.fs.history.history_limits import MIB
from acp_server.fs.history.trees import FILE, TreeNode, TreeStore, is_directory, is_same_node

# An undo never deletes an "object", restores all "state" together, and never restores a "transient" file such
# as a lock. All other files, such as config and hooks, are "plain".
Role = Literal["object", "state", "transient", "plain"]

_TRANSIENT = re.compile(
    rf"(?!modules/|worktrees/|hooks/).*\.lock|gc\.pid|objects/(?:.*/)?\.?tmp[_-].*|{SHADOW_DIRECTORY_PREFIX}.*",
    re.S,
)
_OBJECT = re.compile(r"objects/(?:[0-9a-f]{2}(?:/.*)?|pack|pack/(?:pack|loose)-.*)|lfs/objects(?:/.*)?", re.S)
_STATE = re.compile(
    r"""
    (?:refs|logs|reftable|rebase-merge|rebase-apply|sequencer|objects/info/commit-graphs)(?:/.*)?
    | [A-Z_]+ | index | sharedindex\..* | packed-refs | shallow | info/refs
    | objects/info/(?:commit-graph|packs) | objects/pack/multi-pack-index.*
    """,
    re.VERBOSE | re.DOTALL,
)
_BARE_NAMES = {"HEAD", "config", "objects", "refs"}
_OTHER_NAMES = {"branches", "config.worktree", "hooks", "info", "lfs", "modules", "rr-cache", "worktrees"}
# Git rewrites these even when nothing changes.
_ALWAYS_REWRITTEN_NAMES = ("index", "FETCH_HEAD", "ORIG_HEAD", "COMMIT_EDITMSG")
_MAX_FILE_BYTES = 128 * MIB
_MAX_CACHED_INDEXES = 64

_staged_digests: dict[bytes, bytes] = {}


class MovedRef(NamedTuple):
    name: str
    before: str | None
    after: str | None


class GitDifference(NamedTuple):
    refs: list[MovedRef]
    staged: bool  # a refreshed index is no change
    other_state: bool  # reflogs, a rebase in progress, ref packing
    lost_objects: int  # a count of files, each of which may be a pack

    @property
    def has_moved(self) -> bool:
        return bool(self.refs) or self.staged


def get_role(relative_path: str) -> Role:
    if _TRANSIENT.fullmatch(relative_path):
        return "transient"
    return (
        "object"
        if _OBJECT.fullmatch(relative_path)
        else "state"
        if _STATE.fullmatch(relative_path)
        else "plain"
    )


def is_shadow_index(path: str) -> bool:
    """Whether `path` is the directory of a running sandbox's index copy, which only that sandbox changes."""
    return path.rpartition("/")[2].startswith(SHADOW_DIRECTORY_PREFIX)


def is_git_entry_name(name: str) -> bool:
    """Whether `name` at the root of a git directory belongs to git.

    Bare repositories may contain worktrees.
    """
    return name in _BARE_NAMES or name in _OTHER_NAMES or get_role(name) != "plain"


def is_plain_file(relative_path: str) -> bool:
    """Whether `relative_path` in a git directory contains neither state nor objects."""
    return get_role(relative_path) == "plain" and relative_path.partition("/")[0] not in (
        "objects",
        "modules",
        "worktrees",
    )


def is_git_directory(
    tree_store: TreeStore, path: str, outer_git_path: str | None, *nodes: TreeNode | None
) -> bool:
    """Whether `path` is a `.git` or a bare repository in any of `nodes`.

    With `outer_git_path`, whether it is the git directory of one of its submodules or worktrees.
    """
    if outer_git_path is None:
        for node in nodes:
            if is_directory(node) and (
                path.endswith("/.git") or tree_store.get_children(node).keys() >= _BARE_NAMES
            ):
                return True
        return False
    return path.startswith((f"{outer_git_path}/modules/", f"{outer_git_path}/worktrees/")) and any(
        "HEAD" in tree_store.get_children(node) for node in nodes
    )


def compare_repositories(
    tree_store: TreeStore, before: TreeNode | None, after: TreeNode | None
) -> GitDifference:
    other_state, lost_objects = False, 0
    for path, before_node, after_node in tree_store.iter_differences("", before, after):
        if (
            before_node
            and after_node
            and is_directory(before_node)
            and is_directory(after_node)
            and before_node.mode == after_node.mode
        ):
            continue
        # Git requires `refs` even if it is empty.
        if is_directory(before_node or after_node) and not (before_node and after_node) and path != "/refs":
            continue
        role = get_role(path[1:])
        lost_objects += role == "object" and before_node is not None
        other_state |= role == "state" and not _is_incidental(path[1:], before_node)
    moved_refs = []
    if other_state:
        before_refs, after_refs = (
            read_snapshot_refs(tree_store, before),
            read_snapshot_refs(tree_store, after),
        )
        names = sorted(
            name
            for name in before_refs.keys() | after_refs.keys()
            if before_refs.get(name) != after_refs.get(name)
        )
        moved_refs = [MovedRef(name, before_refs.get(name), after_refs.get(name)) for name in names]
    return GitDifference(moved_refs, has_staged_changes(tree_store, before, after), other_state, lost_objects)


def has_staged_changes(tree_store: TreeStore, before: TreeNode | None, after: TreeNode | None) -> bool:
    is_index_unchanged = is_same_node(
        tree_store.get_descendant(before, "index"), tree_store.get_descendant(after, "index")
    )
    return not is_index_unchanged and _hash_staged_entries(tree_store, before) != _hash_staged_entries(
        tree_store, after
    )


def _is_incidental(relative_path: str, before: TreeNode | None) -> bool:
    is_new_part_of_index = before is None and relative_path.startswith("sharedindex.")
    return (
        relative_path in _ALWAYS_REWRITTEN_NAMES
        or is_new_part_of_index
        or relative_path.startswith(editor_files.REF_PREFIX)
    )


def read_snapshot_refs(tree_store: TreeStore, git_directory: TreeNode | None) -> dict[str, str]:
    """Return the value of each ref by name, including HEAD and the stashes."""
    read_file = make_reader(tree_store, git_directory)
    loose_names = (
        name
        for name, _, _ in tree_store.iter_differences(
            "refs", None, tree_store.get_descendant(git_directory, "refs")
        )
    )
    try:
        values = read_refs(read_file, loose_names)
        # All stashes but the newest are only in the reflog.
        stashes = read_reflog(read_file, "refs/stash")[-2::-1] if "refs/stash" in values else []
    except ValueError:  # if the tables cannot be parsed, any change to them counts
        tables = tree_store.get_descendant(git_directory, "reftable")
        return {"reftable": tables.digest.hex() if tables else ""}
    values |= {f"stash@{{{number}}}": commit for number, (commit, _) in enumerate(stashes, 1)}
    return {name: value for name, value in values.items() if not name.startswith(editor_files.REF_PREFIX)}


def _hash_staged_entries(tree_store: TreeStore, git_directory: TreeNode | None) -> bytes:
    """Return a digest of the index without its stat data."""
    node = tree_store.get_descendant(git_directory, "index")
    if node is None:
        return hashlib.sha256().digest()
    if digest := _staged_digests.get(node.digest):
        return digest
    # A linked worktree's git directory has no config that names the hash function.
    for hash_bytes in (20, 32):
        with contextlib.suppress(ValueError):
            index = parse_index(
                _read_node_bytes(tree_store, node), hash_bytes, make_reader(tree_store, git_directory)
            )
            digest = hashlib.sha256(b"".join(map(strip_stat_data, index.entries))).digest()
            if len(_staged_digests) >= _MAX_CACHED_INDEXES:
                _staged_digests.clear()
            _staged_digests[node.digest] = digest
            return digest
    return node.digest  # if it cannot be parsed, any change counts


def make_reader(tree_store: TreeStore, git_directory: TreeNode | None) -> ReadFile:
    return lambda relative_path: _read_node_bytes(
        tree_store, tree_store.get_descendant(git_directory, relative_path)
    )


def _read_node_bytes(tree_store: TreeStore, node: TreeNode | None) -> bytes:
    if node is None or node.kind != FILE or node.exclusion_reason or node.size > _MAX_FILE_BYTES:
        return b""
    return tree_store.objects.read(node.digest)


def read_text(tree_store: TreeStore, git_directory: TreeNode | None, relative_path: str) -> str:
    return os.fsdecode(_read_node_bytes(tree_store, tree_store.get_descendant(git_directory, relative_path)))
