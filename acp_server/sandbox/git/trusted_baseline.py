"""The baseline of hooks and settings that existed before the agent started, and are trusted as the user's."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Callable

from acp_server.fs.git.config import Setting, parse_settings
from acp_server.fs.git.files import read_config
from acp_server.fs.git.objects import ObjectStore
from acp_server.fs.git.refs import read_all_refs
from acp_server.fs.git.repository import Repository
from acp_server.fs.paths import is_within, relative_to

_TREE_ENTRY = rb"(?s)([0-7]+) ([^\0]+)\0(.{%d})"


class TrustedBaseline:
    def __init__(self) -> None:
        self._settings: dict[str, set[Setting]] = {}
        self._files: set[tuple[str, bytes]] = set()
        self._commits: dict[str, set[bytes]] = {}  # by common directory: the commits at its refs
        # By file key: the file's modes and object IDs in those commits.
        self._committed_versions: dict[str, set[tuple[int, bytes]]] = {}

    def relocate_paths(self, translate: Callable[[str], str]) -> None:
        def translate_key(key: str) -> str:
            path, separator, relative_path = key.partition("\0")
            return translate(path) + separator + relative_path

        self._settings = {translate(file): settings for file, settings in self._settings.items()}
        self._files = {(translate_key(key), digest) for key, digest in self._files}
        self._commits = {translate(directory): commits for directory, commits in self._commits.items()}

    def add_config(self, file: str) -> None:
        self._settings.setdefault(file, set(parse_settings(read_config(file))))

    def has_config(self, file: str) -> bool:
        return file in self._settings

    def has_setting(self, file: str, setting: Setting) -> bool:
        return setting in self._settings.get(file, ())

    def add_file(self, path: str, content: tuple[bytes, int] | None, repository: Repository | None) -> None:
        if content:
            self._files.add((_make_file_key(path, repository), _compute_digest(content)))

    def add_commits(self, repository: Repository) -> None:
        if repository.common_dir not in self._commits:
            commits = self._commits[repository.common_dir] = set()
            with contextlib.suppress(ValueError):  # no commit of an invalid reftable is trusted
                object_id = re.compile(f"[0-9a-f]{{{2 * repository.hash_bytes}}}")
                commits.update(
                    map(bytes.fromhex, filter(object_id.fullmatch, read_all_refs(repository).values()))
                )

    def has_file(self, path: str, content: tuple[bytes, int], repository: Repository | None) -> bool:
        """Whether the baseline has `content` for `path`: on disk, in another worktree, or at a ref."""
        return (_make_file_key(path, repository), _compute_digest(content)) in self._files or (
            repository is not None and self.is_committed(path, content, repository)
        )

    def is_committed(self, path: str, content: tuple[bytes, int], repository: Repository) -> bool:
        if not is_within(path, repository.work_tree) or is_within(path, repository.common_dir):
            return False
        store, key = ObjectStore(repository), _make_file_key(path, repository)
        if key not in self._committed_versions:
            components = os.fsencode(relative_to(path, repository.work_tree)).split(b"/")
            self._committed_versions[key] = _find_committed_versions(
                store, self._commits.get(repository.common_dir, set()), components
            )
        return (content[1], store.compute_object_id(content[0])) in self._committed_versions[key]


def _find_committed_versions(
    store: ObjectStore, commits: set[bytes], components: list[bytes]
) -> set[tuple[int, bytes]]:
    """Return the (mode, object ID) pairs that the path with these `components` has in `commits`."""
    versions = set()
    for commit in commits:
        with contextlib.suppress(ValueError):  # a tag, or a missing object
            first_line = (store.read(commit) or b"").partition(b"\n")[0]
            versions.add((stat.S_IFDIR, bytes.fromhex(first_line.removeprefix(b"tree ").decode())))
    for component in components:
        trees = [tree for mode, tree in versions if mode == stat.S_IFDIR and tree]
        entries = (
            entry for tree in trees for entry in re.findall(_TREE_ENTRY % len(tree), store.read(tree) or b"")
        )
        versions = {(int(mode, 8), object_id) for mode, name, object_id in entries if name == component}
    return versions


def _make_file_key(path: str, repository: Repository | None) -> str:
    """Return a key for `path` that is the same in every worktree of `repository`."""
    if repository and is_within(path, repository.work_tree) and not is_within(path, repository.common_dir):
        return f"{repository.common_dir}\0{relative_to(path, repository.work_tree)}"
    return path


def _compute_digest(content: tuple[bytes, int]) -> bytes:
    return hashlib.sha256(b"%o %b" % (content[1], content[0])).digest()
