"""Mounts that protect the hooks and config of the repositories that the agent can write."""

import itertools
import os
from collections.abc import Callable, Iterable

from acp_server import directories
from acp_server.fs import FsError
from acp_server.fs.git.control_paths import find_repository_control_paths, find_user_control_paths
from acp_server.fs.git.repository import (
    Repository,
    find_enclosing_repository,
    find_repository_at,
    is_git_directory,
    open_repository,
)
from acp_server.fs.git.versions import FileVersions
from acp_server.fs.paths import is_within, relative_to
from acp_server.fs.rules.path_rules import PathRules
from acp_server.sandbox.git import disk, state_files
from acp_server.sandbox.git.config_filter import ConfigFilter
from acp_server.sandbox.git.inspector import RepositoryInspector
from acp_server.sandbox.git.shadow_config import ShadowConfig
from acp_server.sandbox.git.shadow_gitfile import ShadowGitfile
from acp_server.sandbox.git.shadow_hooks import ShadowHooks
from acp_server.sandbox.plan import Mount, MountPlan, MountType, get_mount_type, iter_ancestors
from acp_server.session.notifier import format_code

SANDBOX_CONFIG_DIRECTORY = "/run/acp-server/git-config"

# A larger hooks directory is mounted read-only, since each synchronisation compares all of its files.
_MAX_HOOK_FILES = 200
_MAX_HOOK_BYTES = 4 * 1024 * 1024
_MOUNT_REASON = "git's hooks and config"


class ControlMounts:
    def __init__(
        self,
        private_directory: str,
        inspector: RepositoryInspector,
        config_filter: ConfigFilter,
        notify: Callable[[str], None],
    ) -> None:
        self._private_directory = private_directory
        self._inspector = inspector
        self._config_filter = config_filter
        self._notify = notify
        self.config_directory = f"{private_directory}/configs"
        os.mkdir(self.config_directory)
        self.mounts: dict[str, Mount] = {}
        self.created_directories: list[str] = []
        self.shadows: list[ShadowConfig | ShadowHooks | ShadowGitfile] = []
        self._open_fds: list[int] = []
        self._saved_hooks_prefix = f"{directories.get_state_directory()}/git-hooks/{os.urandom(4).hex()}"

    def add_watch_root(self, watch_root: str, repository_paths: Iterable[str], plan: MountPlan) -> None:
        for control_path in find_user_control_paths(FileVersions()):
            if is_within(control_path, watch_root):
                self._protect_path(control_path, None, plan)
        for repository_path in repository_paths:
            repository = find_repository_at(repository_path)
            if (
                repository is None
                and is_git_directory(repository_path)
                and not os.path.lexists(f"{repository_path}/commondir")
            ):
                repository = open_repository(repository_path, repository_path, FileVersions())
            if repository and not _is_project_content(repository_path, watch_root):
                self.add_repository(repository, plan)

    def add_repository(self, repository: Repository, plan: MountPlan) -> None:
        git_dir, dot_git = repository.git_dir, f"{repository.work_tree}/.git"
        for file in map(os.path.realpath, (f"{repository.common_dir}/config", f"{git_dir}/config.worktree")):
            if self._needs_mount(file, plan) and os.path.isfile(file) and not self._inspector.is_hidden(file):
                self._mount_shadow_config(file)
        pointers = [f"{git_dir}/commondir", f"{git_dir}/gitdir", *([dot_git] if git_dir != dot_git else [])]
        for control_path in sorted(
            {*filter(os.path.lexists, pointers), *find_repository_control_paths(repository, FileVersions())}
        ):
            self._protect_path(control_path, repository, plan)

    def synchronise(self) -> None:
        # A moved setting must be written to config.worktree before it is removed from the shared config.
        for shadow in sorted(
            self.shadows, key=lambda shadow: not shadow.real_path.endswith("/config.worktree")
        ):
            try:
                shadow.synchronise()
            except FileNotFoundError, NotADirectoryError, IsADirectoryError:
                pass  # a checkout is in progress, which triggers another call
            except (OSError, FsError) as error:
                self._notify(
                    f"The agent's copy of {format_code(shadow.real_path)} failed to sync: "
                    f"{format_code(str(error))}"
                )

    def report_unmerged_changes(self) -> None:
        for index, shadow in enumerate(self.shadows):
            if isinstance(shadow, ShadowConfig):
                shadow.report_unmerged_changes()
            elif isinstance(shadow, ShadowHooks):
                shadow.save_unmerged_changes(f"{self._saved_hooks_prefix}-{index}", self._notify)

    def close(self) -> None:
        while self._open_fds:
            os.close(self._open_fds.pop())

    def _is_writable(self, path: str, plan: MountPlan) -> bool:
        return get_mount_type(path, plan) is MountType.WRITE and self.mounts.keys().isdisjoint(
            (path, *iter_ancestors(path))
        )

    def _needs_mount(self, path: str, plan: MountPlan) -> bool:
        return (
            self._is_writable(path, plan)
            and self._inspector.is_protected(path)
            and not state_files.is_package_managed(path)
        )

    def _mount_shadow_config(self, file: str) -> None:
        name = str(len(self.shadows))
        shadow_path = f"{self.config_directory}/{name}"
        self.shadows.append(
            ShadowConfig(file, shadow_path, self._config_filter, self._inspector.is_safe_path, self._notify)
        )
        os.symlink(f"{SANDBOX_CONFIG_DIRECTORY}/{name}", link := f"{self._private_directory}/link-{name}")
        self.mounts[file] = Mount(MountType.SYMLINK, link, "a private copy of git's config")

    def _protect_path(self, control_path: str, repository: Repository | None, plan: MountPlan) -> None:
        path, is_directory = control_path.rstrip("/"), control_path.endswith("/")
        if self._needs_mount(path, plan):
            if (
                repository
                and is_directory
                and (_is_in_work_tree(path, repository) or path == f"{repository.common_dir}/hooks")
            ):
                self._create_mount_point(path)
            if os.path.lexists(path):
                self.mounts[path] = self._create_mount(path, repository)
        is_new = path not in self._inspector.protected_inodes and os.path.lexists(path)
        if is_new and self._inspector.is_protected(path) and not self._is_writable(path, plan):
            # An open descriptor prevents the reuse of the inode number by a new directory.
            self._open_fds.append(os.open(path, os.O_PATH | os.O_NOFOLLOW))
            self._inspector.protected_inodes[path] = os.fstat(self._open_fds[-1]).st_ino

    def _create_mount(self, path: str, repository: Repository | None) -> Mount:
        if os.path.islink(path):
            return Mount(MountType.SYMLINK, reason=_MOUNT_REASON)
        if repository and _is_submodule_gitfile(path, repository):
            self.shadows.append(
                gitfile := ShadowGitfile(path, f"{self._private_directory}/pointer-{len(self.shadows)}")
            )
            self._open_fds.append(gitfile.fd)
            return Mount(MountType.WRITE, gitfile.shadow_path, "a private copy of a submodule's .git file")
        if repository and _is_in_work_tree(path, repository) and _is_small_directory(path):
            shadow_path = f"{self._private_directory}/hooks-{len(self.shadows)}"
            self.shadows.append(ShadowHooks(path, shadow_path, repository, self._inspector.baseline))
            return Mount(MountType.WRITE, shadow_path, "a private copy of git's hooks")
        return Mount(MountType.READ, reason=_MOUNT_REASON)

    def _create_mount_point(self, path: str) -> None:
        """Create the missing directory `path`. Git ignores empty directories, and it is removed at exit."""
        missing = list(
            itertools.takewhile(lambda ancestor: not os.path.lexists(ancestor), (path, *iter_ancestors(path)))
        )
        if missing and ":(" not in path and os.access(os.path.dirname(missing[-1]) + "/", os.W_OK):
            with disk.open_parent(f"{path}/any", create_parents=True):
                self.created_directories += missing


def _is_in_work_tree(path: str, repository: Repository) -> bool:
    return is_within(os.path.dirname(path), repository.work_tree) and not is_within(
        path, repository.common_dir
    )


def _is_submodule_gitfile(path: str, repository: Repository) -> bool:
    return (
        path == f"{repository.work_tree}/.git"
        and repository.git_dir == repository.common_dir
        and os.path.isfile(path)
    )


def _is_small_directory(path: str) -> bool:
    sizes = [os.lstat(file).st_size for file in itertools.islice(disk.walk_files(path), _MAX_HOOK_FILES + 1)]
    return os.path.isdir(path) and len(sizes) <= _MAX_HOOK_FILES and sum(sizes) <= _MAX_HOOK_BYTES


def _is_project_content(repository_path: str, watch_root: str) -> bool:
    """Whether the repository is a test fixture or a build dependency. Mounts would prevent its removal."""
    work_tree = repository_path.partition("/.git/")[0].removesuffix("/.git")
    enclosing = (
        find_enclosing_repository(os.path.dirname(work_tree))
        if work_tree != watch_root and is_within(work_tree, watch_root)
        else None
    )
    if enclosing is None or not is_within(enclosing.work_tree, watch_root):
        return False
    if enclosing.get_tracked_paths().contains_path(
        relative_to(f"{repository_path}/HEAD", enclosing.work_tree), is_directory=False
    ):
        return True
    if os.path.dirname(work_tree) == enclosing.work_tree or enclosing.get_tracked_paths().contains_path(
        relative_to(work_tree, enclosing.work_tree), is_directory=False
    ):
        return False
    from acp_server.fs import Workspace  # slow to import, and rarely needed

    workspace = Workspace(watch_root, trusted=False, rules=PathRules(hide_secrets=False))
    return workspace.matched_ignore(os.path.dirname(work_tree), is_directory=True) is not None
