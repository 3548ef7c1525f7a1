"""Reads repository metadata from disk, since it may be outside the snapshot."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from acp_server.fs.errors import FsError
from acp_server.fs.git.config import expand_config_path, load_user_config
from acp_server.fs.git.refs import resolve_head
from acp_server.fs.git.repository import Repository, find_enclosing_repository
from acp_server.fs.git.versions import FileVersions
from acp_server.fs.history.trees import Snapshot, TreeStore
from acp_server.fs.paths import is_within


class OutsideHead(NamedTuple):
    """HEAD of a repository whose git directory is not recorded, because the workspace is a subdirectory."""

    git_directory: str
    commit: str  # includes the branch name


def find_readable_repository(directory: str) -> Repository | None:
    """Return the repository that contains `directory`, or None if there is none or it is corrupt."""
    with contextlib.suppress(FsError, OSError):
        return find_enclosing_repository(directory)
    return None


def owns_work_tree(repository: Repository) -> bool:
    with contextlib.suppress(FsError, OSError, ValueError):
        return repository.owns_work_tree()
    return False


def read_outside_head(roots: Sequence[str]) -> OutsideHead | None:
    repository = find_readable_repository(roots[0])
    if not repository or any(is_within(repository.common_dir, root) for root in roots):
        return None
    with contextlib.suppress(FsError, OSError, ValueError):
        ref, commit = resolve_head(repository)
        branch = f"{ref.removeprefix('refs/heads/')} at " if ref else ""
        return OutsideHead(repository.common_dir, branch + _abbreviate_commit(commit))
    return None


def find_hook_directories(tree_store: TreeStore, before: Snapshot, after: Snapshot) -> list[str]:
    """Return the resolved `core.hooksPath` of each repository that differs between `before` and `after`."""
    directories = set()
    for root in before:
        for path, _, node in tree_store.iter_differences(root, before[root], after[root]):
            if (path == root or ".git" in tree_store.get_children(node)) and (
                repository := find_readable_repository(path)
            ):
                directories |= _read_hooks_paths(repository)
    return sorted(directories)


def _read_hooks_paths(repository: Repository) -> set[str]:
    with contextlib.suppress(FsError, OSError, ValueError):
        return {
            os.path.realpath(os.path.join(repository.work_tree, expand_config_path(value)))
            for key, value in [*load_user_config(FileVersions()).settings, *repository.config.settings]
            if key == "core.hookspath" and value
        }
    return set()


def _abbreviate_commit(commit: str) -> str:
    """Abbreviate `commit` if it is a valid object ID. The agent can write arbitrary text to a ref."""
    return commit[:10] if len(commit) in (40, 64) and not commit.strip("0123456789abcdef") else "no commit"
