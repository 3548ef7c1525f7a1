"""Locate a repository's directories and config (see gitrepository-layout).

Git is never run: it may not be installed, and a repository's settings can make it execute programs.
"""

import os

import attrs

from acp_server.fs.git.config import GitConfig
from acp_server.fs.git.files import read_config
from acp_server.fs.git.index import TrackedPaths, load_tracked_paths
from acp_server.fs.git.versions import FileVersions


@attrs.frozen
class Repository:
    work_tree: str  # the work tree's root, or the git directory of a bare repository
    git_dir: str  # contains HEAD and the index
    common_dir: str  # contains objects, config and hooks; equals `git_dir` except in a linked worktree
    config: GitConfig  # excludes the user's global config

    @property
    def index_path(self) -> str:
        return f"{self.git_dir}/index"

    @property
    def hash_bytes(self) -> int:
        return 32 if self.config.values.get("extensions.objectformat") == "sha256" else 20

    def get_tracked_paths(self) -> TrackedPaths:
        return load_tracked_paths(self.index_path, self.hash_bytes)

    def owns_work_tree(self) -> bool:
        """Whether the git directory points back to the work tree. A .git file can point to any repository."""
        dot_git = os.path.join(self.work_tree, ".git")
        if self.git_dir != self.common_dir:
            is_registered = os.path.dirname(
                self.git_dir
            ) == f"{self.common_dir}/worktrees" and is_git_directory(self.common_dir)
            return is_registered and read_pointer(f"{self.git_dir}/gitdir") == dot_git
        configured_work_tree = self.config.values.get("core.worktree")
        return self.git_dir == dot_git or (
            configured_work_tree is not None
            and _resolve_path(self.git_dir, configured_work_tree) == self.work_tree
        )


def find_enclosing_repository(directory: str, versions: FileVersions | None = None) -> Repository | None:
    """Return the innermost repository whose work tree contains the resolved path `directory`."""
    while not (repository := find_repository_at(directory, versions)) and directory != "/":
        directory = os.path.dirname(directory)
    return repository


def find_repository_at(work_tree: str, versions: FileVersions | None = None) -> Repository | None:
    """Return the repository rooted at `work_tree`: a main worktree, a linked worktree or a submodule."""
    versions = versions or FileVersions()
    git_dir = resolve_git_directory(work_tree, versions)
    if git_dir and not os.path.lexists(f"{git_dir}/HEAD"):
        versions.record_path(f"{git_dir}/HEAD")  # `git init` may be in progress
        return None
    return open_repository(work_tree, git_dir, versions) if git_dir else None


def resolve_git_directory(work_tree: str, versions: FileVersions) -> str | None:
    """Return the git directory for `work_tree`/.git, which may be a directory, a symlink or a gitfile."""
    dot_git = os.path.join(work_tree, ".git")
    if os.path.isdir(dot_git):
        return os.path.realpath(dot_git)
    return read_pointer(dot_git, "gitdir: ") if versions.record_path(dot_git) else None


def open_repository(work_tree: str, git_dir: str, versions: FileVersions) -> Repository:
    common_dir = (
        versions.record_path(f"{git_dir}/commondir") and read_pointer(f"{git_dir}/commondir")
    ) or git_dir
    return Repository(
        work_tree,
        git_dir,
        common_dir,
        GitConfig([f"{common_dir}/config", f"{git_dir}/config.worktree"], versions),
    )


def is_git_directory(directory: str) -> bool:
    return os.path.lexists(f"{directory}/HEAD") and (
        os.path.lexists(f"{directory}/objects") or os.path.lexists(f"{directory}/commondir")
    )


def read_pointer(file: str, prefix: str = "") -> str | None:
    """Return the resolved path after `prefix` in a pointer `file` such as .git or commondir, or None."""
    text = os.fsdecode(read_config(file)).rstrip("\r\n").partition("\0")[0]
    if text == prefix or not text.startswith(prefix):
        return None
    return _resolve_path(os.path.dirname(file), text.removeprefix(prefix))


def _resolve_path(directory: str, path: str) -> str:
    return os.path.realpath(os.path.join(directory, path))
