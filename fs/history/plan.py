"""The plan for an undo or a redo: its steps, and the paths that it skips."""

from typing import Literal, NamedTuple

import attrs

from acp_server.fs.history import git_state
from acp_server.fs.history.git_state import MovedRef
from acp_server.fs.history.packed_list import PackedList
from acp_server.fs.history.trees import TreeNode

SkipReason = Literal[
    "changed_since",  # `force` overrides this
    "in_the_way",  # the current content is not recorded, so replacing it would lose data
    "in_use",  # a running process has it mapped for writing
    "failed",
    "inseparable",  # version control metadata, of which another part is skipped
    "not_recorded",  # the content before the turn is not recorded
    "made_by_a_tool",  # not recorded, but a tool can regenerate it
    "git_outside",  # the turn moved HEAD in a git directory outside all roots
    "outside",  # outside all roots. `detail` is the kind of change, or "unknown"
    "only_copy",  # the turn added it, possibly by moving a hidden file
    "stays",  # the turn added it, and it is not recorded
    "displaced",  # not recorded, and renamed so that a recorded path can be restored
]


class RestoreStep(NamedTuple):
    path: str
    current: TreeNode | None
    target: TreeNode | None
    merged: bool = False
    git_directory: str | None = None  # the git directory that contains `path`
    moved_from: str | None = None  # the current path of unrecorded content that is moved to `path`
    group: str | None = None  # if one step of a group cannot be staged, none is applied
    is_displacement: bool = False  # a move that frees `moved_from` for another step

    @property
    def node(self) -> TreeNode:
        node = self.target or self.current
        assert node is not None
        return node

    @property
    def role(self) -> git_state.Role:
        return git_state.get_role(self.path[len(self.git_directory) + 1 :]) if self.git_directory else "plain"


class SkippedPath(NamedTuple):
    path: str
    reason: SkipReason
    detail: str | None = None  # the exclusion reason, or the error


@attrs.define
class RepositoryPlan:
    path: str
    is_touched: bool  # the turn changed its state or removed objects
    is_retained: bool  # a ref or the index has changed since the turn, so its state is not reverted
    refs: list[MovedRef]  # from before the turn to the current state
    is_removed: bool = False  # the turn created the repository, so the undo removes all of it


@attrs.define
class UndoPlan:
    # A directory is created before its children, and removed after them.
    steps: PackedList[RestoreStep] = attrs.Factory(PackedList)
    skipped: PackedList[SkippedPath] = attrs.Factory(PackedList)
    repositories: list[RepositoryPlan] = attrs.Factory(list)
    unreadable_paths: list[str] = attrs.Factory(list)  # the turn made these unreadable
