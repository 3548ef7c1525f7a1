"""Which of the paths that an agent may write are recorded, and which are only monitored for changes."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from acp_server.directories import contains_home
from acp_server.fs import is_within
from acp_server.fs.history import vcs


class Coverage(NamedTuple):
    roots: list[str]
    monitored_paths: list[str]


def compute_coverage(
    session_roots: Sequence[str], workspaces: Sequence[str], allow_write: Sequence[str]
) -> Coverage:
    """All paths are resolved. A writable repository that contains a session root is recorded as a whole."""
    # A workspace that contains no root of this session belongs to another session, which records it.
    enclosing = [path for path in workspaces if any(is_within(root, path) for root in session_roots)]
    writable = [*enclosing, *allow_write]
    repositories = [
        repository
        for repository in map(_find_repository_root, session_roots)
        if repository and any(is_within(repository, path) for path in writable)
    ]
    return Coverage([*session_roots, *repositories], writable)


def _find_repository_root(path: str) -> str | None:
    while not contains_home(path):
        if any(os.path.lexists(f"{path}/{name}") for name in (".git", *vcs.DIRECTORY_NAMES)):
            return path
        path = os.path.dirname(path)
    return None
