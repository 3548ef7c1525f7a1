"""Identify files that git already stores. Hiding one protects nothing, and breaks diff, stash and rebase.

An index entry is insufficient, because an agent can add any name to the index. The file's content must also
be in the object store. An agent can store only content that it knows, and can read stored content with `git
show`.
"""

import os
from collections.abc import Sequence

from acp_server.fs.errors import FsError
from acp_server.fs.git.files import read_file_prefix
from acp_server.fs.git.objects import MAX_OBJECT_BYTES, ObjectStore
from acp_server.fs.git.repository import Repository, find_enclosing_repository
from acp_server.fs.git.versions import FileCache, FileVersions
from acp_server.fs.paths import is_within, relative_to


class CommittedFiles:
    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = roots
        self._repositories = FileCache(self._find_repository)
        self._files = FileCache(self._is_committed)

    def contains_path(self, path: str) -> bool:
        """Return whether `path` is a committed file, a symlink to one, or a directory that contains one."""
        try:
            return self._is_in_roots(path) and self._files.get(path)
        except FsError, OSError:
            return False

    def _is_committed(self, path: str, versions: FileVersions) -> bool:
        if not versions.record_path(path):
            return False
        path = os.path.realpath(path)
        repository = self._repositories.get(os.path.dirname(path)) if self._is_in_roots(path) else None
        if repository is None:
            versions.mark_uncacheable()
            return False
        versions.record_path(repository.index_path)
        name = relative_to(path, repository.work_tree)
        if os.path.isdir(path):
            versions.mark_uncacheable()  # the result depends on files that `versions` does not track
            files = (
                os.path.join(repository.work_tree, tracked_name)
                for tracked_name in repository.get_tracked_paths().iter_descendants(name)
            )
            return any(not os.path.isdir(file) and self.contains_path(file) for file in files)
        content, store = read_file_prefix(path, MAX_OBJECT_BYTES), ObjectStore(repository)
        if not os.path.isfile(path) or len(content) != os.path.getsize(path):
            return False
        # Git may convert the line endings of a text file on checkout.
        variants = {content, content.replace(b"\r\n", b"\n")}
        is_stored = any(store.read(store.compute_object_id(variant)) == variant for variant in variants)
        return is_stored and repository.get_tracked_paths().contains_path(
            name, is_directory=False
        )  # last: a large index is slow

    def _find_repository(self, directory: str, versions: FileVersions) -> Repository | None:
        """Also return None if a .git file points to another repository, which the agent could not read."""
        repository = find_enclosing_repository(directory, versions)
        return (
            repository
            if repository and (repository.owns_work_tree() or self._is_in_roots(repository.common_dir))
            else None
        )

    def _is_in_roots(self, path: str) -> bool:
        return any(is_within(path, root) for root in self._roots)
