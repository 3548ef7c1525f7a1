"""Decides which paths a snapshot excludes, and which content is never displayed."""

import functools
import json
import os
from collections.abc import Sequence

import attrs

from acp_server.fs.descriptors import closing
from acp_server.fs.errors import FsError
from acp_server.fs.git.files import open_regular_file
from acp_server.fs.git.repository import find_enclosing_repository
from acp_server.fs.history import vcs
from acp_server.fs.history.trees import CACHE, DIRECTORY, PACKAGES, RECORDED, Snapshot, TreeStore
from acp_server.fs.history.worktrees import find_outside_git_directories
from acp_server.fs.paths import is_within, relative_to
from acp_server.fs.rules.path_rules import AnchoredRules, PathRules

_PACKAGE_DIRECTORIES = {"node_modules", "bower_components", "jspm_packages", "__pypackages__", ".pnpm-store"}
_CACHE_DIRECTORIES = {
    *("__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox", ".nox"),
    *(".next", ".nuxt", ".svelte-kit", ".turbo", ".parcel-cache", ".dart_tool", ".stack-work", ".zig-cache"),
}
# `python -m venv .` puts pyvenv.cfg among the user's files, so a virtualenv may contain only these names.
_ENVIRONMENT_NAMES = {
    *("pyvenv.cfg", "bin", "lib", "lib64", "include", "share", "etc", "man", "Scripts", "Lib", "Include"),
    *(".gitignore", ".lock", "CACHEDIR.TAG", ".DS_Store"),
}
_CACHE_TAG = b"Signature: 8a477f597d28d172789f06886806bc55"  # see bford.info/cachedir


@attrs.frozen(slots=False)
class SnapshotScope:
    """Stored with the history, so that `acp-server undo` takes snapshots with the session's rules."""

    hide: Sequence[str]
    hide_secrets: bool
    anchors: Sequence[str]
    skipped: Sequence[str]  # acp-server's internal paths, which no snapshot or undo covers
    records_hidden: bool
    git_directories: Sequence[str] = ()  # outside the workspace, and recorded as additional roots

    @classmethod
    def from_rules(
        cls,
        rules: PathRules,
        roots: Sequence[str],
        internal_paths: Sequence[str],
        records_hidden: bool,
        monitored_paths: Sequence[str] = (),
    ) -> SnapshotScope:
        """`roots` may be nested, since each anchors the rules."""
        git_directories = find_outside_git_directories(roots)
        skipped = {*rules.own_files, *rules.anchor_to(()).private_paths, *internal_paths}
        scanned = (*roots, *git_directories, *monitored_paths)
        inside = sorted(path for path in skipped if any(is_within(path, other) for other in scanned))
        anchors = [*roots, *rules.anchors]
        return cls(rules.hide, rules.hide_secrets, anchors, inside, records_hidden, git_directories)

    @classmethod
    def decode(cls, encoded: bytes) -> SnapshotScope:
        fields = json.loads(encoded)
        return cls(
            hide=fields["hide"],
            hide_secrets=fields["hide_secrets"],
            anchors=fields["anchors"],
            skipped=fields["skipped"],
            records_hidden=fields["keeps_hidden"],
            git_directories=fields.get("git_folders", ()),
        )

    @functools.cached_property
    def encoded(self) -> bytes:
        """The keys are part of the store's format."""
        fields = {
            "hide": self.hide,
            "hide_secrets": self.hide_secrets,
            "anchors": self.anchors,
            "skipped": self.skipped,
            "keeps_hidden": self.records_hidden,
            "git_folders": self.git_directories,
        }
        return json.dumps(fields).encode()

    def is_skipped(self, path: str) -> bool:
        return bool(self.skipped) and any(is_within(path, skipped) for skipped in self.skipped)

    def is_git_metadata(self, path: str) -> bool:
        """Whether `path` is a git directory or is inside one."""
        return is_in_git_directory(path) or any(
            is_within(path, directory) for directory in self.git_directories
        )

    def is_vcs_metadata(self, path: str) -> bool:
        """Whether `path` is version control metadata of any system, which is recorded completely."""
        return self.is_git_metadata(path) or vcs.find_directory(path) is not None

    def is_hidden(self, path: str, is_directory: bool) -> bool:
        # A branch may be named `release.key`.
        return not self.is_vcs_metadata(path) and self.is_redacted(path, is_directory)

    def is_redacted(self, path: str, is_directory: bool) -> bool:
        try:
            return self._rules.is_hidden(path, is_directory)
        except FsError, OSError:  # the rules read git's files, which a turn may have corrupted
            return True

    def find_possibly_hidden(self, directory: str, names: Sequence[str]) -> set[str]:
        return set(self._rules.filter_hide_candidates(directory, names))

    @functools.cached_property
    def _rules(self) -> AnchoredRules:
        return PathRules(hide=self.hide, hide_secrets=self.hide_secrets).anchor_to(self.anchors)


@attrs.frozen
class PreviousSnapshot:
    """Paths in the previous snapshot stay recorded, or an agent could evade undo with a CACHEDIR.TAG."""

    trees: TreeStore
    snapshot: Snapshot
    in_turn: bool  # a turn has begun, and its end is not yet recorded

    def is_recorded(self, path: str) -> bool:
        node = self.trees.find_node(self.snapshot, path)
        return node is not None and not node.exclusion_reason and (node.kind != DIRECTORY or node.size > 0)

    def needs_hidden(self, hidden_path: str) -> bool:
        """Whether to record `hidden_path` even under the sandbox, which does not mask agent-created files."""
        return self.is_recorded(hidden_path) or (
            self.in_turn and self.trees.find_node(self.snapshot, hidden_path) is None
        )


def is_in_git_directory(path: str) -> bool:
    return "/.git/" in path or path.endswith("/.git")


def classify_generated_directory(path: str, directory_fd: int, names: Sequence[str]) -> int:
    """Return PACKAGES or CACHE for a directory that a tool can regenerate, and otherwise RECORDED."""
    name = path.rpartition("/")[2]
    if ".git" in names or not vcs.DIRECTORY_NAMES.isdisjoint(names):
        return RECORDED
    if name in _PACKAGE_DIRECTORIES or "conda-meta" in names:
        return PACKAGES
    if "pyvenv.cfg" in names and _ENVIRONMENT_NAMES.issuperset(names):
        return PACKAGES
    if name in _CACHE_DIRECTORIES or ("CACHEDIR.TAG" in names and _has_cache_tag(directory_fd)):
        return CACHE
    return RECORDED


def is_tracked_by_git(directory: str) -> bool:
    try:
        repository = find_enclosing_repository(os.path.dirname(directory))
        return repository is not None and repository.get_tracked_paths().contains_path(
            relative_to(directory, repository.work_tree), True
        )
    except FsError, OSError:  # when in doubt, record it
        return True


def _has_cache_tag(directory_fd: int) -> bool:
    fd = open_regular_file("CACHEDIR.TAG", directory_fd)
    if fd is None:
        return False
    with closing(fd):
        return os.read(fd, len(_CACHE_TAG)) == _CACHE_TAG
