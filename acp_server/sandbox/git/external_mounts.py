"""Mounts for the paths outside a workspace that its git commands need."""

import contextlib
import os
import shlex
from collections.abc import Callable

from acp_server.fs.errors import FsError
from acp_server.fs.git.repository import Repository, read_pointer
from acp_server.fs.paths import is_within, relative_to
from acp_server.fs.rules.path_rules import PathRules
from acp_server.sandbox.plan import RULE_MOUNTS, Mount, MountPlan, MountType, get_mount_type, iter_ancestors
from acp_server.session.notifier import format_code


def plan_work_tree_mounts(
    repository: Repository, plan: MountPlan, notify: Callable[[str], None]
) -> dict[str, Mount]:
    """Mount the external git directory of a fully mounted linked worktree or submodule."""
    mount_type, common_dir = (
        get_mount_type(repository.work_tree, plan) or MountType.READ,
        repository.common_dir,
    )
    if get_mount_type(common_dir, plan) in (mount_type, MountType.WRITE, MountType.HIDDEN):
        return {}
    if not repository.owns_work_tree():
        notify(
            f"The git directory of {format_code(repository.work_tree)} is outside it, and does not list it "
            "as its work "
            f"tree. To let the agent use it, add {format_code('--allow-write ' + shlex.quote(common_dir))}."
        )
        return {}
    mounts = {common_dir: Mount(mount_type, reason="the workspace's git directory")}
    if repository.git_dir != common_dir:
        git_dirs = [common_dir, *(entry.path for entry in os.scandir(f"{common_dir}/worktrees"))]
        files = (
            f"{git_dir}/{name}"
            for git_dir in git_dirs
            if git_dir != repository.git_dir
            for name in ("HEAD", "index")
        )
        mounts |= dict.fromkeys(files, Mount(MountType.READ, reason="of another work tree"))
    return mounts


def plan_other_worktree_mounts(repository: Repository, plan: MountPlan) -> dict[str, Mount]:
    """Mount each other worktree's .git file, or `git gc` and `git worktree prune` would prune it."""
    unmounted_gitfiles = (
        f"{work_tree}/.git"
        for work_tree in _list_linked_worktrees(repository)
        if get_mount_type(f"{work_tree}/.git", plan) is None
    )
    return dict.fromkeys(unmounted_gitfiles, Mount(MountType.READ, reason="of another work tree"))


def plan_git_directory_masks(
    repository: Repository, plan: MountPlan, rules: PathRules, placeholder: str
) -> dict[str, Mount]:
    """Mask the worktrees and secrets that users keep inside a bare repository's mounted git directory.

    `placeholder` is a directory with only a .git file, the mount point for `plan_other_worktree_mounts`.
    """
    common_dir = repository.common_dir
    work_trees = (
        work_tree
        for work_tree in _list_linked_worktrees(repository)
        if is_within(work_tree, common_dir) and get_mount_type(work_tree, plan) is None
    )
    mounts = dict.fromkeys(work_trees, Mount(MountType.READ, placeholder, "in place of another work tree"))
    anchored_rules = rules.anchor_to([common_dir])
    with os.scandir(common_dir) as entries:
        secrets = [
            entry.path
            for entry in entries
            if not entry.is_symlink() and anchored_rules.is_hidden(entry.path, entry.is_dir())
        ]
    return mounts | {path: RULE_MOUNTS[MountType.HIDDEN] for path in secrets if path not in plan}


def _list_linked_worktrees(repository: Repository) -> list[str]:
    """Return the roots of the linked worktrees whose .git file still points to `repository`."""
    work_trees = []
    with contextlib.suppress(OSError), os.scandir(f"{repository.common_dir}/worktrees") as entries:
        for entry in entries:
            with contextlib.suppress(FsError):  # oversized pointer file
                file = read_pointer(f"{entry.path}/gitdir")
                if file and file.endswith("/.git") and read_pointer(file, "gitdir: ") == entry.path:
                    work_trees.append(os.path.dirname(file))
    return work_trees


def plan_subdirectory_mounts(
    repository: Repository, root: str, plan: MountPlan, notify: Callable[[str], None]
) -> dict[str, Mount]:
    """Mount `repository` read-only for its subdirectory `root`: a checkout would miss the unmounted files."""
    work_tree = repository.work_tree
    is_tracked = (
        repository.get_tracked_paths().contains_path(relative_to(root, work_tree), is_directory=True)
        and repository.owns_work_tree()
    )
    if not is_tracked or is_within(
        os.path.realpath(os.path.expanduser("~")), work_tree
    ):  # a dotfiles repository
        return {}
    if is_within(work_tree, repository.common_dir):  # mounting the git directory would expose the work tree
        return {}
    if get_mount_type(root, plan) is MountType.WRITE:
        notify(
            f"The workspace is a subdirectory of repository {format_code(work_tree)}, "
            "so the agent's git can show status and history, but cannot commit or switch branches. "
            f"To allow that, add {format_code('--allow-write ' + shlex.quote(work_tree))}. "
            "Undo then covers the whole repository."
        )
    ancestors = [directory for directory in iter_ancestors(root) if is_within(directory, work_tree)]
    files = [f"{directory}/{name}" for directory in ancestors for name in (".gitignore", ".gitattributes")]
    paths = [
        repository.common_dir,
        f"{work_tree}/.git",
        *(file for file in files if not os.path.islink(file)),
    ]
    exposed_paths = (
        path for path in paths if os.path.exists(path) and get_mount_type(path, plan) is not MountType.HIDDEN
    )
    return dict.fromkeys(
        exposed_paths, Mount(MountType.READ, reason="of the repository around the workspace")
    )
