"""Computes the steps that revert one entry, from three snapshots.

Throughout, `before` and `after` are a path's nodes before and after the entry, and `current` is its node on
disk.
"""

import itertools
import os
from collections.abc import Collection

import attrs

from acp_server.fs.history import databases, editor_files, git_state, trees, vcs, vcs_caches
from acp_server.fs.history.merging import merge_file, merge_mode
from acp_server.fs.history.moves import MoveDetector, get_identity
from acp_server.fs.history.plan import RepositoryPlan, RestoreStep, SkippedPath, SkipReason, UndoPlan
from acp_server.fs.history.scope import SnapshotScope
from acp_server.fs.history.trees import Children, Snapshot, TreeNode, TreeStore, is_directory, is_same_node
from acp_server.fs.paths import is_within, relative_to

_OVERSIZED = (trees.TOO_LARGE, trees.OVER_LIMIT)
_DISPLACEABLE = (*_OVERSIZED, trees.NOT_A_FILE, trees.CACHE, trees.PACKAGES)
_MAX_DISPLACED_NAME_BYTES = 220  # with the suffix, within NAME_MAX


@attrs.define
class UndoPlanner:
    tree_store: TreeStore
    scope: SnapshotScope
    entry_number: int
    force: bool = False
    paths: Collection[str] | None = None  # limits the plan to these paths and their descendants
    mapped_paths: Collection[str] = ()  # mapped for writing
    branches_in_use: Collection[str] = ()  # switched to, or staged on, since the turn
    made_readable: Collection[str] = ()  # the turn made these unreadable, and `make_readable` fixed that
    interrupted: Snapshot | None = None  # the `before` snapshot of an interrupted first attempt
    earlier_attempts: Collection[tuple[Snapshot, Snapshot]] = ()  # `before` and `after` of each
    _selected_ancestors: set[str] = attrs.field(init=False, factory=set)
    _plan: UndoPlan = attrs.field(init=False, factory=UndoPlan)
    _unrecorded_added_count: int = attrs.field(init=False, default=0)
    _retained_git_directories: set[str] = attrs.field(init=False, factory=set)
    _moves: MoveDetector = attrs.field(init=False, factory=MoveDetector)

    def build_plan(self, before: Snapshot, after: Snapshot, current: Snapshot) -> UndoPlan:
        """Return the plan. A second pass handles the moves that the first pass detects."""
        self._selected_ancestors, self._moves = trees.include_ancestors(self.paths or ()), MoveDetector()
        plan = self._revert_roots(before, after, current)
        return self._revert_roots(before, after, current) if self._moves.match_candidates() else plan

    def _revert_roots(self, before: Snapshot, after: Snapshot, current: Snapshot) -> UndoPlan:
        self._plan = UndoPlan()
        for root in before:
            is_selected = self.paths is None or not trees.include_ancestors([root]).isdisjoint(self.paths)
            self._revert_path(root, before[root], after[root], current[root], is_selected, None)
        return self._plan

    def _revert_path(
        self,
        path: str,
        before: TreeNode | None,
        after: TreeNode | None,
        current: TreeNode | None,
        is_selected: bool,
        git_plan: RepositoryPlan | None,
    ) -> bool:
        """Plan the steps for `path` and its descendants. Return whether the plan removes `path`.

        `is_selected` is whether the request includes `path`. `git_plan` is for the git directory that
        contains it.

        The rules apply in order: ignore a path that needs no revert, reverse a move, displace unrecorded
        content, skip a blocked path, and otherwise restore or remove the path.
        """
        is_selected = is_selected or path in (self.paths or ())
        if not (is_selected or path in self._selected_ancestors):
            return False
        if is_same_node(before, current) or self._is_exempt(path, before, after):
            return False
        role = git_state.get_role(path[len(git_plan.path) + 1 :]) if git_plan else "plain"
        if not _should_revert(role, before, after, current, git_plan):
            return False
        before = self._resolve_target(role, before)
        if role != "plain" or path in self.made_readable:
            after = current  # a change since the turn is not a conflict for these paths

        if path in self._moves.source_by_destination or path in self._moves.source_paths:
            source_path = self._moves.source_by_destination.get(path)
            self._plan.steps.append(RestoreStep(path, current, before, moved_from=source_path))
            return before is None
        if _is_already_moved_back(before, after, current):
            return False

        may_replace = is_selected and not git_plan and self._may_replace(path, after, current)
        if may_replace and current and _can_displace(before, current):
            self._plan_displacement(path, current)
            after = current = None
        if self._skip_if_blocked(path, before, after, current):
            is_overwritable = may_replace and _can_move_over(before, current)
            self._moves.add_candidate(path, before, None if is_overwritable else current)
            return False
        return self._revert_by_kind(path, before, after, current, is_selected, git_plan)

    def _is_exempt(self, path: str, before: TreeNode | None, after: TreeNode | None) -> bool:
        """Whether `path` is out of scope, or a sandbox or an editor changed it rather than the turn."""
        return (
            self.scope.is_skipped(path)
            or git_state.is_shadow_index(path)  # a running sandbox recreates it at once
            or editor_files.is_growing_transcript(path, before, after)
            or (editor_files.is_lock(path, before) and not after)
        )

    def _resolve_target(self, role: git_state.Role, before: TreeNode | None) -> TreeNode | None:
        """Return the node to restore in place of `before`, or None to remove the path."""
        if role == "transient":
            return None
        if before and before.exclusion_reason == trees.HIDDEN and self.tree_store.objects.has(before.digest):
            # It was moved, and is stored under its new path.
            return before._replace(exclusion_reason=trees.RECORDED)
        return before

    def _may_replace(self, path: str, after: TreeNode | None, current: TreeNode | None) -> bool:
        """Whether `path` is not mapped for writing, and `current` is the turn's result or `force` is set."""
        return path not in self.mapped_paths and (self.force or _is_intact(after, current))

    def _revert_by_kind(
        self,
        path: str,
        before: TreeNode | None,
        after: TreeNode | None,
        current: TreeNode | None,
        is_selected: bool,
        git_plan: RepositoryPlan | None,
    ) -> bool:
        """Plan `path` as a repository, a directory or a file. Return whether the plan removes it."""
        if git_state.is_git_directory(
            self.tree_store, path, git_plan.path if git_plan else None, before, after
        ):
            git_plan = self._plan_repository(path, before, after, current, git_plan)
            if git_plan.is_retained and not (is_directory(before) and is_directory(current)):
                return False
        step = RestoreStep(path, current, before, git_directory=git_plan.path if git_plan else None)
        if is_directory(current) and (is_directory(before) or is_directory(after)):
            return self._revert_directory(step, after, is_selected, git_plan)
        if is_directory(before):
            self._recreate_directory(step, after, is_selected, git_plan)
            return False
        return is_selected and self._revert_file(step, after)

    def _plan_displacement(self, path: str, node: TreeNode) -> None:
        """Plan to rename the unrecorded `node`, since replacing it would lose its content."""
        directory, name = os.path.split(path)
        # Ignore rules often match the extension.
        stem, extension = os.path.splitext(os.fsdecode(os.fsencode(name)[-_MAX_DISPLACED_NAME_BYTES:]))
        destination = f"{directory}/{stem}.acp-server-turn-{self.entry_number}{extension}"
        self._plan.steps.append(RestoreStep(destination, None, node, moved_from=path, is_displacement=True))
        self._moves.add_candidate(destination, None, node)
        if destination in self._moves.source_paths:  # a later step moves it to its path from before the turn
            self._plan.steps.append(RestoreStep(destination, node, None))
        else:
            self._skip_path(destination, "displaced", node)

    def _skip_if_blocked(
        self, path: str, before: TreeNode | None, after: TreeNode | None, current: TreeNode | None
    ) -> bool:
        """If `path` cannot be reverted, add it to the skipped paths with the reason, and return True."""
        if before and before.exclusion_reason:
            is_regenerable = before.exclusion_reason in (trees.CACHE, trees.PACKAGES, trees.NOT_A_FILE)
            self._skip_path(path, "made_by_a_tool" if is_regenerable else "not_recorded", before)
        elif current and current.exclusion_reason:
            if current.exclusion_reason == trees.UNREADABLE and (self.force or is_same_node(current, after)):
                self._plan.unreadable_paths.append(path)
            if current.exclusion_reason == trees.UNSTABLE:
                self._skip_path(path, "in_use")
            else:
                self._skip_path(path, "in_the_way" if before else "stays", current)
        elif path in self.mapped_paths and current:
            self._skip_path(path, "in_use")
        elif self._moves.hidden_is_lost and not (before or self.force) and current and current.hidden:
            self._skip_path(path, "only_copy")
        else:
            return False
        return True

    def _revert_directory(
        self, step: RestoreStep, after: TreeNode | None, is_selected: bool, git_plan: RepositoryPlan | None
    ) -> bool:
        """Plan for a path that is currently a directory. Return whether the plan removes it."""
        path, current, before = step.path, step.current, step.target
        assert current is not None
        if before and is_directory(before):
            mode = self._compute_directory_mode(before, after, current)
            if is_selected and mode != current.mode:
                self._plan.steps.append(step._replace(target=before._replace(mode=mode)))
            self._revert_children(path, before, after, current, is_selected, git_plan)
            return False
        # The path was not a directory before. If it was a file, `force` also removes entries added since the
        # turn.
        unrecorded_added_count = self._unrecorded_added_count
        removed_count = self._revert_children(
            path, None, current if before and self.force else after, current, is_selected, git_plan
        )
        if is_selected and removed_count == len(self.tree_store.get_children(current)):
            self._plan.steps.append(step)
            return before is None
        if is_selected and before:
            self._skip_path(
                path,
                "in_the_way" if self._unrecorded_added_count > unrecorded_added_count else "changed_since",
            )
        return False

    def _compute_directory_mode(self, before: TreeNode, after: TreeNode | None, current: TreeNode) -> int:
        if after and after.kind == trees.DIRECTORY:
            was_made_writable = self.interrupted is not None and current.mode == after.mode | 0o700
            return before.mode if was_made_writable else merge_mode(before, after, current)
        return before.mode if self.force or self.interrupted is not None else current.mode

    def _recreate_directory(
        self, step: RestoreStep, after: TreeNode | None, is_selected: bool, git_plan: RepositoryPlan | None
    ) -> None:
        """Plan for a path that was a directory before the turn, and currently is not."""
        if step.current and not (self.force or (is_selected and is_same_node(step.current, after))):
            self._skip_path(step.path, "changed_since")
            return
        self._plan.steps.append(step)
        step_count = len(self._plan.steps)
        self._revert_children(step.path, step.target, after, None, is_selected, git_plan)
        if len(self._plan.steps) == step_count and (is_directory(after) or not is_selected):
            self._plan.steps.drop_last()  # it was removed externally, and has no children to restore

    def _revert_children(
        self,
        path: str,
        before: TreeNode | None,
        after: TreeNode | None,
        current: TreeNode | None,
        is_selected: bool,
        git_plan: RepositoryPlan | None,
    ) -> int:
        before_children, after_children, current_children = map(
            self.tree_store.get_children, (before, after, current)
        )
        names, removed_count = {*itertools.chain(before_children, after_children, current_children)}, 0
        # Any other name may have existed unrecorded, so it is not deleted.
        if trees.OVERFLOW_NAME in before_children:
            names = set(before_children)
            after_children, current_children = (
                {name: side[name] for name in names & side.keys()}
                for side in (after_children, current_children)
            )
        elif trees.OVERFLOW_NAME in after_children or (after and after.exclusion_reason == trees.OVER_LIMIT):
            recorded_later = current_children.keys() - after_children.keys() - before_children.keys()
            if is_selected and recorded_later and trees.OVERFLOW_NAME not in current_children:
                self._plan.skipped.append(SkippedPath(f"{path}/{trees.OVERFLOW_NAME}", "stays", "over_limit"))
        if metadata_names := [] if git_plan else vcs.select_metadata_names(names):
            names -= {*metadata_names, ".git"}
            removed_count += self._revert_metadata(
                path, metadata_names, before_children, after_children, current_children, is_selected
            )
        for members in databases.find_database_groups(
            self.tree_store, before_children, after_children, current_children
        ):
            if members[0] in metadata_names:
                continue
            names -= set(members)
            if is_selected or any(f"{path}/{name}" in (self.paths or ()) for name in members):
                removed_count += self._revert_database(
                    path, members, before_children, after_children, current_children, git_plan
                )
        return removed_count + sum(
            self._revert_path(
                f"{path}/{name}",
                before_children.get(name),
                after_children.get(name),
                current_children.get(name),
                is_selected,
                git_plan,
            )
            for name in sorted(names)
        )

    def _revert_metadata(
        self,
        directory: str,
        names: list[str],
        before_children: Children,
        after_children: Children,
        current_children: Children,
        is_selected: bool,
    ) -> int:
        """Plan the version control metadata in `directory` as one group, including a colocated `.git`.

        Return the number of entries of `directory` that the plan removes.
        """
        git_path, git_nodes = (
            f"{directory}/.git",
            (before_children.get(".git"), after_children.get(".git"), current_children.get(".git")),
        )
        members = [
            (
                f"{directory}/{name}",
                before_children.get(name),
                after_children.get(name),
                current_children.get(name),
            )
            for name in names
        ]
        is_selected = is_selected or any(
            f"{directory}/{name}" in (self.paths or ()) for name in (*names, ".git")
        )
        git_is_touched = self._is_git_touched(*git_nodes[:2])
        is_touched = git_is_touched or not all(
            vcs_caches.is_equivalent(self.tree_store, path, before, after)
            for path, before, after, _ in members
        )
        members = [member for member in members if not is_same_node(member[1], member[3])]
        if not (is_selected and is_touched and members):
            return self._revert_path(git_path, *git_nodes, is_selected, None)
        blocked = [path for path, *nodes in members if self._blocks_metadata(path, *nodes)]
        if blocked:
            self._retained_git_directories.add(git_path)
        removed_count = int(self._revert_path(git_path, *git_nodes, is_selected, None))
        self._retained_git_directories.discard(git_path)
        if blocked or any(plan.path == git_path and plan.is_retained for plan in self._plan.repositories):
            for path in (path for path, *_ in members if path not in blocked):
                self._skip_path(path, "inseparable")
            return removed_count
        for path, before, _, current in members:
            self._replace_tree(path, before, current, directory)
            if is_directory(before) or is_directory(current):
                self._plan.repositories.append(
                    RepositoryPlan(path, True, False, [], is_removed=before is None)
                )
            removed_count += before is None
        return removed_count

    def _blocks_metadata(
        self, path: str, before: TreeNode | None, after: TreeNode | None, current: TreeNode | None
    ) -> bool:
        """If part of the metadata at `path` cannot be restored, record it as skipped and return True."""
        if any(is_within(readable_path, path) for readable_path in self.made_readable):
            after = current
        for child_path, before_child, current_child in self.tree_store.iter_differences(
            path, before, current
        ):
            is_unreadable = current_child and current_child.exclusion_reason == trees.UNREADABLE
            after_child = (
                self.tree_store.get_descendant(after, relative_to(child_path, path))
                if is_unreadable
                else None
            )
            if self._skip_if_blocked(child_path, before_child, after_child, current_child):
                if child_path != path:
                    self._skip_path(path, "inseparable")
                return True
        if not self.force and vcs.has_changed_since(self.tree_store, path, before, after, current):
            self._skip_path(path, "changed_since")
            return True
        return False

    def _replace_tree(self, path: str, before: TreeNode | None, current: TreeNode | None, group: str) -> None:
        """Plan the steps that make everything at `path` equal to `before`."""
        step = RestoreStep(path, current, before, group=group)
        if is_directory(before) and not (
            current and before and is_directory(current) and before.mode == current.mode
        ):
            self._plan.steps.append(step)
        for name, before_child, current_child in self.tree_store.iter_changed_children(before, current):
            self._replace_tree(f"{path}/{name}", before_child, current_child, group)
        if not is_directory(before):
            self._plan.steps.append(step)

    def _revert_database(
        self,
        directory: str,
        names: list[str],
        before_children: Children,
        after_children: Children,
        current_children: Children,
        git_plan: RepositoryPlan | None,
    ) -> int:
        """Plan the database files `names` as one group. Return the number of files that the plan removes."""
        files = [
            (
                f"{directory}/{name}",
                before_children.get(name),
                after_children.get(name),
                current_children.get(name),
            )
            for name in names
        ]
        data_files = [file for file in files if not file[0].endswith(databases.INDEX_SUFFIX)]
        if all(is_same_node(before, after) for _, before, after, _ in data_files) or all(
            is_same_node(before, current) for _, before, _, current in data_files
        ):
            return 0
        if any(path in self.mapped_paths and current for path, _, _, current in files):
            self._skip_path(files[0][0], "in_use")
            return 0
        if any(self._skip_if_blocked(*file) for file in files if not is_same_node(file[1], file[3])):
            return 0
        if not self.force and not all(
            is_same_node(current, after) or is_same_node(current, before)
            for _, before, after, current in data_files
        ):
            self._skip_path(files[0][0], "changed_since")
            return 0
        steps = [
            RestoreStep(
                path, current, before, git_directory=git_plan.path if git_plan else None, group=files[0][0]
            )
            for path, before, _, current in files
            if not is_same_node(before, current)
        ]
        for step in steps:
            self._plan.steps.append(step)
        return sum(step.target is None for step in steps)

    def _revert_file(self, step: RestoreStep, after: TreeNode | None) -> bool:
        """Plan for a path that was a file, a symlink or absent. Return whether the plan removes it."""
        current, before = step.current, step.target
        # An earlier attempt, or the user, may have removed the directory or unrecorded file that replaced it.
        if not (
            is_same_node(current, after)
            or (current is None and after and (is_directory(after) or after.exclusion_reason))
        ):
            if self._was_merged(step, after):
                return False
            if not self.force and (merged := merge_file(self.tree_store.objects, before, after, current)):
                if not is_same_node(merged, current):
                    self._plan.steps.append(
                        step._replace(target=merged, merged=not is_same_node(merged, before))
                    )
                return False
            if not self.force:
                self._skip_path(step.path, "changed_since")
                return False
            if is_directory(current):
                return self._revert_directory(step, current, True, None)
        self._plan.steps.append(step)
        return before is None

    def _was_merged(self, step: RestoreStep, after: TreeNode | None) -> bool:
        """Whether an earlier attempt has already merged this file.

        A second merge could duplicate a line, and `force` applies only to the files that the attempt skipped.
        """
        if self.force and step.path in (self.paths or ()):
            return False
        find_node = self.tree_store.find_node
        return step.current is not None and any(
            is_same_node(step.current, find_node(attempt_after, step.path))
            and is_same_node(
                step.current,
                merge_file(self.tree_store.objects, step.target, after, find_node(attempt_before, step.path)),
            )
            for attempt_before, attempt_after in self.earlier_attempts
        )

    def _plan_repository(
        self,
        path: str,
        before: TreeNode | None,
        after: TreeNode | None,
        current: TreeNode | None,
        outer_plan: RepositoryPlan | None,
    ) -> RepositoryPlan:
        if not self._is_git_touched(before, after):
            return RepositoryPlan(path, is_touched=False, is_retained=False, refs=[])
        difference = git_state.compare_repositories(self.tree_store, before, current)
        is_in_use = any(f"{path}/{ref.name}" in self.branches_in_use for ref in difference.refs)
        has_moved = is_in_use or self._has_moved(path, before, after, current)
        if has_moved and not difference.has_moved and is_directory(before):
            # The user has already reverted the refs. Retain the reflog, and report nothing.
            return RepositoryPlan(path, is_touched=True, is_retained=True, refs=[])
        is_retained = (has_moved and not self.force) or bool(
            outer_plan and outer_plan in self._plan.repositories and outer_plan.is_retained
        )
        is_retained = is_retained or path in self._retained_git_directories
        plan = RepositoryPlan(
            path,
            True,
            is_retained,
            difference.refs,
            is_removed=not (is_directory(before) or has_moved or is_retained),
        )
        self._plan.repositories.append(plan)
        return plan

    def _is_git_touched(self, before: TreeNode | None, after: TreeNode | None) -> bool:
        return is_directory(before) != is_directory(after) or any(
            git_state.compare_repositories(self.tree_store, before, after)
        )

    def _has_moved(
        self, path: str, before: TreeNode | None, after: TreeNode | None, current: TreeNode | None
    ) -> bool:
        """Whether a ref or the index has changed since the turn."""
        if not git_state.compare_repositories(self.tree_store, after, current).has_moved:
            return False
        if self.interrupted is None:
            return True
        # What the interrupted attempt itself restored does not count.
        at_first_attempt = self.tree_store.find_node(self.interrupted, path)
        return git_state.compare_repositories(self.tree_store, after, at_first_attempt).has_moved or any(
            git_state.get_role(name[1:]) == "state"
            and not (is_directory(node) or is_directory(first_attempt_node))
            and not is_same_node(node, self.tree_store.get_descendant(before, name[1:]))
            for name, first_attempt_node, node in self.tree_store.iter_differences(
                "", at_first_attempt, current
            )
        )

    def _skip_path(self, path: str, reason: SkipReason, node: TreeNode | None = None) -> None:
        self._unrecorded_added_count += reason == "stays"
        self._plan.skipped.append(
            SkippedPath(path, reason, node and trees.EXCLUSION_REASON_NAMES[node.exclusion_reason])
        )


def _should_revert(
    role: git_state.Role,
    before: TreeNode | None,
    after: TreeNode | None,
    current: TreeNode | None,
    git_plan: RepositoryPlan | None,
) -> bool:
    """Whether the undo applies to a path with `role`, given that `current` differs from `before`."""
    if git_plan is None:
        return not is_same_node(before, after)
    match role:
        case "plain":  # a directory that the turn did not change may contain state that has changed since
            return not is_same_node(before, after) or (git_plan.is_touched and is_directory(before))
        case "state":
            return git_plan.is_touched and not git_plan.is_retained
        case "object":  # a new object is removed only with its repository
            return git_plan.is_touched and (before is not None or git_plan.is_removed)
        case "transient":
            return current is not None and (
                git_plan.is_removed or _is_stale_from_turn(before, after, current, git_plan)
            )


def _is_stale_from_turn(
    before: TreeNode | None, after: TreeNode | None, current: TreeNode, git_plan: RepositoryPlan
) -> bool:
    """Whether the turn created the transient file `current` in a repository whose state is reverted."""
    is_state_reverted = git_plan.is_touched and not git_plan.is_retained
    return is_state_reverted and before is None and is_same_node(after, current)


def _is_already_moved_back(before: TreeNode | None, after: TreeNode | None, current: TreeNode | None) -> bool:
    """Whether the turn removed the unrecorded `before` from its path, and `current` is that same file."""
    if before is None or after is not None or current is None:
        return False
    return bool(before.exclusion_reason) and get_identity(before) == get_identity(current)


def _is_intact(expected: TreeNode | None, current: TreeNode | None) -> bool:
    """Like `is_same_node`, but ignore the ctime of an unrecorded file, which a rename changes."""
    if expected and current and current.exclusion_reason:
        return get_identity(expected) == get_identity(current)
    return is_same_node(expected, current)


def _can_displace(before: TreeNode | None, current: TreeNode) -> bool:
    """Whether `current` may be displaced. A hidden file may not, since its new name could be visible."""
    if before is None or before.exclusion_reason or before.hidden:
        return False
    return current.exclusion_reason in _DISPLACEABLE and not before.kind == current.kind == trees.DIRECTORY


def _can_move_over(before: TreeNode | None, current: TreeNode | None) -> bool:
    """Whether the unrecorded file `before`, if it is found at another path, may replace `current`."""
    if not (before and before.kind == trees.FILE and before.exclusion_reason in _OVERSIZED):
        return False
    return current is not None and current.kind != trees.DIRECTORY and not current.exclusion_reason
