"""Lists the differences between two snapshots: one change for each file, and one for each repository."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple

from acp_server.fs import to_printable_name
from acp_server.fs.history import databases, editor_files, git_state, trees, vcs, vcs_caches
from acp_server.fs.history.auto_execution import classify_auto_executed
from acp_server.fs.history.git_state import GitDifference, MovedRef
from acp_server.fs.history.trees import Snapshot, TreeNode, TreeStore, is_directory, is_same_node
from acp_server.fs.paths import is_within, relative_to

ChangeKind = Literal["added", "modified", "deleted"]


class Change(NamedTuple):
    path: str  # absolute
    before: TreeNode | None
    after: TreeNode | None
    auto_executed: str | None = None

    @property
    def kind(self) -> ChangeKind:
        return "added" if self.before is None else "deleted" if self.after is None else "modified"

    @property
    def node(self) -> TreeNode:
        node = self.after or self.before
        assert node is not None
        return node

    @property
    def exclusion_reason(self) -> str | None:
        """The reason that the content of `before` or `after` was not recorded, or None."""
        return trees.EXCLUSION_REASON_NAMES[
            (self.after and self.after.exclusion_reason)
            or (self.before and self.before.exclusion_reason)
            or 0
        ]

    @property
    def hidden(self) -> bool:
        return any(node.hidden for node in (self.before, self.after) if node)

    @property
    def is_incidental(self) -> bool:
        """Whether the change is a side effect: a cache, a socket, a SQLite WAL index or an editor's file."""
        if editor_files.is_growing_transcript(self.path, self.before, self.after):
            return True
        if self.kind != "modified" and editor_files.is_lock(self.path, self.node):
            return not self.auto_executed
        if self.before and self.after and self.path.endswith(databases.INDEX_SUFFIX):
            return self.before.size == self.after.size and self.before.size % databases.INDEX_PAGE_BYTES == 0
        if self.before is None or self.before.exclusion_reason:
            return self.exclusion_reason == "special" or (
                self.exclusion_reason == "cache" and self.after is not None
            )
        return False

    def to_json(self, root: str) -> dict[str, Any]:
        return {
            "path": format_json_path(self.path, root),
            "change": self.kind,
            "old": _node_to_json(self.before),
            "new": _node_to_json(self.after),
            "notRecorded": self.exclusion_reason,
            "hidden": self.hidden,
            "runsLater": self.auto_executed,
        }


class RepositoryChange(NamedTuple):
    path: str  # of the git directory
    kind: ChangeKind
    difference: GitDifference

    @property
    def is_git(self) -> bool:
        return not vcs.is_directory_name(self.path)

    def to_json(self, root: str) -> dict[str, Any]:
        return {
            "path": format_json_path(self.path, root),
            "change": self.kind,
            "refs": refs_to_json(self.difference.refs),
            "staged": self.difference.staged,
            "objectFilesRemoved": self.difference.lost_objects,
        }


def get_display_path(path: str, root: str) -> str:
    """Return `path` relative to `root` if `root` contains it, and otherwise unchanged."""
    return relative_to(path, root) if is_within(path, root) else path


def format_json_path(path: str, root: str) -> str:
    return to_printable_name(get_display_path(path, root))


def refs_to_json(refs: list[MovedRef]) -> list[dict[str, str | None]]:
    return [
        {
            "name": to_printable_name(ref.name),
            "old": ref.before and to_printable_name(ref.before),
            "new": ref.after and to_printable_name(ref.after),
        }
        for ref in refs
    ]


def iter_changes(
    tree_store: TreeStore, before: Snapshot, after: Snapshot, hook_directories: Collection[str] = ()
) -> Iterator[Change | RepositoryChange]:
    """Yield changes in path order. A directory is listed only if it is empty, or its mode or kind changed."""
    for root in filter(after.__contains__, before):
        is_git = git_state.is_git_directory(tree_store, root, None, after[root])
        classify_path = functools.partial(
            classify_auto_executed, root=root, is_git=is_git, hook_directories=hook_directories
        )
        yield from _iter_path_changes(tree_store, classify_path, root, before[root], after[root], None)


def _iter_path_changes(
    tree_store: TreeStore,
    classify_path: Callable[[str], str | None],
    path: str,
    before: TreeNode | None,
    after: TreeNode | None,
    repository_change: RepositoryChange | None,
) -> Iterator[Change | RepositoryChange]:
    if is_same_node(before, after):
        return
    change = Change(
        path, before, after, classify_path(path) if after and after.kind != trees.DIRECTORY else None
    )
    if (
        repository_change is None
        and vcs.is_directory_name(path)
        and all(is_directory(node) for node in (before, after) if node)
    ):
        if vcs_caches.is_equivalent(tree_store, path, before, after):
            return
        yield RepositoryChange(path, change.kind, GitDifference([], False, True, 0))
        for child_path, before_child, after_child in tree_store.iter_differences(path, before, after):
            child = Change(child_path, before_child, after_child)
            if child.exclusion_reason or (before and after and vcs.is_config_file(child_path)):
                yield child
        return
    if (
        git_state.is_git_directory(
            tree_store, path, repository_change and repository_change.path, before, after
        )
        and not change.exclusion_reason
    ):
        # Under the sandbox, `rm -rf .git` leaves the config and the hooks.
        was_repository, is_repository = (
            not {"HEAD", "objects"}.isdisjoint(tree_store.get_children(node)) for node in (before, after)
        )
        kind: ChangeKind = (
            "modified" if was_repository == is_repository else "added" if is_repository else "deleted"
        )
        repository_change = RepositoryChange(
            path, kind, git_state.compare_repositories(tree_store, before, after)
        )
        if kind != "modified" or any(repository_change.difference):
            yield repository_change
        if (was_repository == is_repository or (before and after)) and _should_list(change):
            yield change
    elif repository_change is None:
        if _should_list(change):
            yield change
    elif git_state.get_role(path[len(repository_change.path) + 1 :]) != "plain":
        return
    elif not is_directory(change.node) and (repository_change.kind == "modified" or change.auto_executed):
        yield change
    if not (is_directory(before) or is_directory(after)):
        return
    for name, before_child, after_child in tree_store.iter_changed_children(before, after):
        yield from _iter_path_changes(
            tree_store, classify_path, f"{path}/{name}", before_child, after_child, repository_change
        )


def _should_list(change: Change) -> bool:
    if change.before and change.after:
        return (
            not (is_directory(change.before) and is_directory(change.after))
            or change.before.mode != change.after.mode
        )
    return not is_directory(change.node) or not change.node.size


def _node_to_json(node: TreeNode | None) -> dict[str, Any] | None:
    if node is None:
        return None
    fields: dict[str, Any] = {"type": trees.KIND_NAMES[node.kind], "mode": f"{node.mode:04o}"}
    if node.kind == trees.FILE:
        fields["bytes"] = node.size
        if not (node.exclusion_reason or node.hidden):
            fields["sha256"] = node.digest.hex()
    return fields
