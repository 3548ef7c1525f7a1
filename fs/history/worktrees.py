"""Handles linked worktrees and submodules, whose git directory is outside the workspace (see git-worktree).

That directory is recorded as an additional root. Other worktrees share it and modify it concurrently. Their
changes must be neither attributed to a turn nor reverted, so they are copied from a later snapshot into an
earlier one, which removes them from the difference.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from acp_server.directories import contains_home
from acp_server.fs.git import reftable
from acp_server.fs.git.refs import read_head, read_reflog, uses_reftable
from acp_server.fs.history import git_metadata, git_state
from acp_server.fs.history.trees import (
    DIRECTORY,
    FILE,
    RECORDED,
    Snapshot,
    TreeNode,
    TreeStore,
    include_ancestors,
    is_same_node,
)
from acp_server.fs.paths import is_within

Nodes = dict[str, TreeNode | None]  # by path

# Per-worktree files. The main worktree has them at the root of the common directory.
_PRIVATE = re.compile(
    r"[A-Z_]+|index|sharedindex\..*|logs/HEAD|(?:rebase-merge|rebase-apply|sequencer)(?:/.*)?"
    r"|refs/(?:bisect|worktree|rewritten)(?:/.*)?|(?:HEAD|index)\.lock",
    re.DOTALL,
)
_NEW_DIRECTORY = TreeNode(DIRECTORY, 0o755, RECORDED, False, 0, b"")


def find_outside_git_directories(roots: Sequence[str]) -> list[str]:
    """Return the git directories outside `roots` that name a root as their worktree.

    That check is needed because an agent can point `.git` at any path.
    """
    common_directories = {
        repository.common_dir
        for root in roots
        if (repository := git_metadata.find_readable_repository(root)) and repository.work_tree == root
        if git_metadata.owns_work_tree(repository)
    }
    return sorted(
        directory
        for directory in common_directories
        if not contains_home(directory) and not any(is_within(directory, root) for root in roots)
    )


def merge_other_worktree_changes(
    tree_store: TreeStore, snapshot: Snapshot, start: Snapshot, end: Snapshot
) -> Snapshot:
    """Return `snapshot` plus the changes made in other worktrees between the snapshots `start` and `end`."""
    nodes: Nodes = {}
    # A git directory may contain other worktrees, which does not make them part of the workspace.
    workspace = [
        root for root in snapshot if not git_state.is_git_directory(tree_store, root, None, end.get(root))
    ]
    for root in snapshot:
        for git in (root, f"{root}/.git"):
            before, after = tree_store.find_node(start, git), tree_store.find_node(end, git)
            if is_same_node(before, after) or not git_state.is_git_directory(tree_store, git, None, after):
                continue
            workspace_prefixes, other_prefixes = _partition_linked_worktrees(
                tree_store, git, before, after, workspace
            )
            is_main_elsewhere = git == root and bool(workspace_prefixes)
            (other_prefixes if is_main_elsewhere else workspace_prefixes).append("")
            files, ref_names = _collect_other_worktree_changes(
                tree_store, before, after, workspace_prefixes, other_prefixes
            )
            copy_refs = (
                _build_reftable_files
                if uses_reftable(git_state.make_reader(tree_store, after))
                else _build_branch_files
            )
            files |= copy_refs(tree_store, tree_store.find_node(snapshot, git), after, ref_names)
            nodes |= {f"{git}/{path}": node for path, node in files.items()}
    for directory in include_ancestors(os.path.dirname(path) for path, node in nodes.items() if node):
        if directory not in nodes and not tree_store.find_node(snapshot, directory):
            nodes[directory] = _NEW_DIRECTORY
    return tree_store.replace_nodes(snapshot, nodes) if nodes else snapshot


def find_branches_in_use(tree_store: TreeStore, start: Snapshot, end: Snapshot) -> set[str]:
    """Return the branches that a worktree switched to, or staged changes on, between `start` and `end`.

    Each is given as its path in the git directory. Moving one would make that worktree's index inconsistent.
    """
    branches = set()
    for root in end:
        for git in (root, f"{root}/.git"):
            before, after = tree_store.find_node(start, git), tree_store.find_node(end, git)
            if not git_state.is_git_directory(tree_store, git, None, after):
                continue
            linked = [
                f"worktrees/{name}"
                for name in tree_store.get_children(tree_store.get_descendant(after, "worktrees"))
            ]
            for directory in (".", *linked):
                worktree_before, worktree_after = (
                    tree_store.get_descendant(before, directory),
                    tree_store.get_descendant(after, directory),
                )
                branch = _read_branch(tree_store, worktree_after, "")
                if branch != _read_branch(tree_store, worktree_before, "") or git_state.has_staged_changes(
                    tree_store, worktree_before, worktree_after
                ):
                    branches.add(f"{git}/{branch}")
    return branches


def _partition_linked_worktrees(
    tree_store: TreeStore,
    git_path: str,
    before: TreeNode | None,
    after: TreeNode | None,
    roots: Sequence[str],
) -> tuple[list[str], list[str]]:
    """Return the path prefixes, relative to `git_path`, of the worktrees inside and outside `roots`."""
    dot_gits = {
        f"worktrees/{name}/": os.path.normpath(os.path.join(git_path, "worktrees", name, dot_git))
        for git in (before, after)
        for name in tree_store.get_children(tree_store.get_descendant(git, "worktrees"))
        if (dot_git := git_state.read_text(tree_store, git, f"worktrees/{name}/gitdir").strip())
    }
    # A worktree that is missing on disk may have been in the sandbox's private /tmp.
    other_prefixes = [
        prefix
        for prefix, dot_git in dot_gits.items()
        if os.path.lexists(dot_git) and not any(is_within(dot_git, root) for root in roots)
    ]
    return [prefix for prefix in dot_gits if prefix not in other_prefixes], other_prefixes


def _collect_other_worktree_changes(
    tree_store: TreeStore,
    before: TreeNode | None,
    after: TreeNode | None,
    workspace_prefixes: list[str],
    other_prefixes: list[str],
) -> tuple[Nodes, set[str]]:
    """Return the files and refs that other worktrees changed between `before` and `after`."""
    files: Nodes = {}
    commits: set[str] = set()
    previous_branches: set[str] = set()
    private_refs: set[str] = set()
    for prefix in other_prefixes:
        worktree_before, worktree_after = (
            tree_store.get_descendant(git, prefix.rstrip("/") or ".") for git in (before, after)
        )
        visited_commits = _list_visited_commits(tree_store, worktree_before, worktree_after)
        # In the sandbox, an agent cannot write these files of another worktree.
        if visited_commits or any(
            _is_rewritten(tree_store, worktree_before, worktree_after, name)
            for name in ("HEAD", "index", "index.lock")
        ):
            if not prefix:
                private_refs = _list_private_table_refs(
                    tree_store, worktree_before
                ) | _list_private_table_refs(tree_store, worktree_after)
            files |= {
                prefix + path[1:]: node
                for path, _, node in tree_store.iter_differences("", worktree_before, worktree_after)
                if path and (prefix or _PRIVATE.fullmatch(path[1:]))
            }
            commits |= visited_commits
            previous_branches |= {_read_branch(tree_store, before, prefix)} - {
                _read_branch(tree_store, after, prefix)
            }
    if not (files or private_refs):
        return {}, set()
    before_refs, after_refs = (
        git_state.read_snapshot_refs(tree_store, before),
        git_state.read_snapshot_refs(tree_store, after),
    )
    moved_refs = {
        name
        for name in before_refs.keys() | after_refs.keys()
        if before_refs.get(name) != after_refs.get(name)
    }
    other_worktree_refs = {
        name for name in moved_refs if name in previous_branches or after_refs.get(name) in commits
    }
    other_worktree_refs -= {_read_branch(tree_store, after, prefix) for prefix in workspace_prefixes}
    return files, private_refs | {name for name in other_worktree_refs if name.startswith("refs/heads/")}


def _is_rewritten(
    tree_store: TreeStore, worktree_before: TreeNode | None, worktree_after: TreeNode | None, name: str
) -> bool:
    return (node := tree_store.get_descendant(worktree_after, name)) is not None and not is_same_node(
        node, tree_store.get_descendant(worktree_before, name)
    )


def _list_visited_commits(
    tree_store: TreeStore, worktree_before: TreeNode | None, worktree_after: TreeNode | None
) -> set[str]:
    """Return the commits that a worktree's HEAD visited, by its reflog. An undo only truncates the reflog."""
    if not any(
        _is_rewritten(tree_store, worktree_before, worktree_after, name)
        for name in ("logs/HEAD", reftable.TABLE_LIST)
    ):
        return set()
    with contextlib.suppress(ValueError):
        before_reflog, after_reflog = (
            read_reflog(git_state.make_reader(tree_store, version), "HEAD")
            for version in (worktree_before, worktree_after)
        )
        if before_reflog != after_reflog:
            return {commit for commit, _ in {*after_reflog} - {*before_reflog} | {*after_reflog[-1:]}}
    return set()


def _read_branch(tree_store: TreeStore, git: TreeNode | None, prefix: str) -> str:
    with contextlib.suppress(ValueError):
        return read_head(
            git_state.make_reader(tree_store, tree_store.get_descendant(git, prefix.rstrip("/") or "."))
        )
    return ""


def _list_private_table_refs(tree_store: TreeStore, git: TreeNode | None) -> set[str]:
    """With reftable, the main worktree's HEAD and other private refs are in the shared tables."""
    with contextlib.suppress(ValueError):
        stack = reftable.read_stack(git_state.make_reader(tree_store, git), with_logs=False)
        return set(filter(_PRIVATE.fullmatch, stack.get_refs()))
    return set()


def _build_reftable_files(
    tree_store: TreeStore, git: TreeNode | None, after: TreeNode | None, ref_names: set[str]
) -> Nodes:
    """Return the tables that give `ref_names` in `git` the values and reflogs that they have in `after`."""
    if not ref_names or not uses_reftable(git_state.make_reader(tree_store, git)):
        return {}
    with contextlib.suppress(ValueError):
        base, source = (
            reftable.read_stack(git_state.make_reader(tree_store, version), with_logs=True)
            for version in (git, after)
        )
        if (merged := base.copy_refs(source, ref_names.__contains__)) == source:
            # So that the snapshots compare equal.
            tables = tree_store.get_children(tree_store.get_descendant(after, "reftable"))
        else:
            name, content = reftable.encode_table(merged)
            tables = {
                name: _store_file(tree_store, content),
                "tables.list": _store_file(tree_store, f"{name}\n"),
            }
        removed = dict.fromkeys(tree_store.get_children(tree_store.get_descendant(git, "reftable")))
        return {f"reftable/{name}": node for name, node in (removed | tables).items()}
    return {}


def _build_branch_files(
    tree_store: TreeStore, git: TreeNode | None, after: TreeNode | None, branches: set[str]
) -> Nodes:
    """Return the files that give `branches` in `git` their values in `after`, packed or loose."""
    if not branches:
        return {}
    values = git_state.read_snapshot_refs(tree_store, after)
    files: Nodes = {f"logs/{name}": tree_store.get_descendant(after, f"logs/{name}") for name in branches}
    for name in branches:
        loose = tree_store.get_descendant(after, name)
        files[name] = loose or (_store_file(tree_store, f"{values[name]}\n") if name in values else None)
    packed = git_state.read_text(tree_store, git, "packed-refs")
    if (filtered_refs := "".join(_filter_packed_refs(packed, branches - values.keys()))) != packed:
        files["packed-refs"] = _store_file(tree_store, filtered_refs)
    return files


def _filter_packed_refs(packed_refs: str, names: set[str]) -> Iterator[str]:
    return (
        line for line in packed_refs.splitlines(keepends=True) if line.partition(" ")[2][:-1] not in names
    )


def _store_file(tree_store: TreeStore, content: str | bytes) -> TreeNode:
    data = os.fsencode(content)
    return TreeNode(FILE, 0o644, RECORDED, False, len(data), tree_store.objects.put(data))
