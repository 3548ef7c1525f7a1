"""Ignore rules: git's, overridden by agent ignore files such as .aiignore.

An `IgnoreScope` contains the rules that apply in one directory, and is derived from its parent's scope.
Directory paths have a trailing slash.
"""

import functools
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

import attrs

from acp_server.fs.discovery.scanning import EntryKinds, with_trailing_slash
from acp_server.fs.errors import FsError
from acp_server.fs.git.config import get_excludes_path, is_true, load_user_config
from acp_server.fs.git.files import UNAVAILABLE_ERRNOS, read_ignore_file
from acp_server.fs.git.repository import Repository, find_enclosing_repository, find_repository_at
from acp_server.fs.git.versions import FileCache, FileVersions
from acp_server.fs.listings import IgnoreMatch
from acp_server.fs.paths import ResolvedPath, Resolver, is_within, open_subdirectory, relative_to
from acp_server.fs.patterns.gitignore import GitignorePatterns, GitignoreRule, split_ignore_lines
from acp_server.fs.rules.path_rules import AnchoredRules

_AGENT_FILES = (".qwenignore", ".agentignore", ".aiignore")
_MARKERS = frozenset((".git", ".gitignore", *_AGENT_FILES))
_MAX_CACHED_DEPTH = 32  # ancestors are cached down to this depth, which bounds the recursion


class _Layer(NamedTuple):
    """The rules of one file."""

    patterns: GitignorePatterns
    start: int  # offset in an absolute path of the part that `patterns` are matched against


_Layers = tuple[_Layer, ...]  # highest precedence first


@attrs.define
class IgnoreScope:
    """The ignore rules that apply in `directory`. Treat as immutable; `frozen` would slow construction."""

    directory: str
    repository: Repository | None = None
    fold_case: bool = False
    git_layers: _Layers = ()
    agent_layers: _Layers = ()
    # Set if the directory itself is ignored. Git's rules exempt tracked files; agent rules do not.
    git_match: IgnoreMatch | None = None
    agent_match: IgnoreMatch | None = None

    def match(self, name: str, is_directory: bool) -> IgnoreMatch | None:
        git_match, agent_match = self._match_layers(name, is_directory)
        if git_match and not agent_match and self.is_tracked(self.directory + name, is_directory):
            return None
        return agent_match or git_match

    def match_directory(self) -> IgnoreMatch | None:
        if self.git_match and not self.agent_match and self.is_tracked(self.directory[:-1], True):
            return None
        return self.agent_match or self.git_match

    def find_candidates(self, names: list[str]) -> list[str]:
        """Return the `names` that a rule may match. No other name is ignored."""
        if self.git_match or self.agent_match:
            return names
        candidates = [".git"] if ".git" in names else []
        for patterns, start in self.git_layers + self.agent_layers:
            candidates += patterns.filter_candidates(self.directory[start:], names)
        return candidates

    def filter_ignored(self, candidates: list[str], kinds: EntryKinds) -> set[str]:
        return {name for name in candidates if self.match(name, kinds.get(name) == "directory")}

    def is_tracked(self, path: str, is_directory: bool) -> bool:
        repository = self.repository
        return repository is not None and repository.get_tracked_paths().contains_path(
            relative_to(path, repository.work_tree), is_directory
        )

    def get_child_scope(self, name: str, *, is_candidate: bool = True) -> IgnoreScope:
        """Return the scope of the subdirectory `name`, without the rules from its own ignore files."""
        matches = self._match_layers(name, True) if is_candidate else (None, None)
        return IgnoreScope(
            f"{self.directory}{name}/",
            self.repository,
            self.fold_case,
            self.git_layers,
            self.agent_layers,
            *matches,
        )

    def _match_layers(self, name: str, is_directory: bool) -> tuple[IgnoreMatch | None, IgnoreMatch | None]:
        if self.agent_match or name == ".git":
            return None, self.agent_match or ("directory" if is_directory else "file")
        path = self.directory + name
        if rule := _find_deciding_rule(self.agent_layers, path, is_directory):
            return self.git_match, _to_ignore_match(rule)
        return self.git_match or _to_ignore_match(
            _find_deciding_rule(self.git_layers, path, is_directory)
        ), None


class IgnoreRules:
    """Provides the up-to-date `IgnoreScope` of any directory. Threads share it without a lock."""

    def __init__(self, resolver: Resolver, rules: AnchoredRules, roots: Sequence[str]) -> None:
        self._resolver = resolver
        self._rules = rules
        self._roots = sorted(roots, key=len)
        self._scopes = FileCache(self._build_scope)

    def get_scope(self, directory: str) -> IgnoreScope:
        return self._scopes.get(directory)

    def add_ignore_files(
        self,
        scope: IgnoreScope,
        fd: int | None,
        names: Collection[str] | None = None,
        versions: FileVersions | None = None,
    ) -> IgnoreScope:
        """Return `scope` extended with the ignore files in its directory.

        `names` is the directory's complete listing, if known. `fd` is None for a directory above a root.
        """
        present_markers = _MARKERS if names is None else _MARKERS.intersection(names)
        if not present_markers or scope.agent_match:
            return scope

        def load_layers(name: str) -> _Layers:
            path = scope.directory + name
            if name not in present_markers or not os.access(path if fd is None else name, os.F_OK, dir_fd=fd):
                return ()
            if versions:
                versions.record_path(path)
            return _parse_layers(read_ignore_file(path, fd), scope.directory, scope.fold_case)

        if ".git" in present_markers and os.access(scope.directory + ".git", os.F_OK):
            scope = self._enter_repository(scope, versions or FileVersions())
        agent_layers = scope.agent_layers
        for name in _AGENT_FILES:
            agent_layers = load_layers(name) + agent_layers
        return attrs.evolve(
            scope, git_layers=load_layers(".gitignore") + scope.git_layers, agent_layers=agent_layers
        )

    def _build_scope(self, directory: str, versions: FileVersions) -> IgnoreScope:
        root = next((root for root in self._roots if is_within(directory, root)), None)
        if root is None:
            return IgnoreScope(directory)
        root = with_trailing_slash(root)
        components = _split_components(root, directory)
        if not components:
            return self._build_root_scope(root, versions)
        # Start from the parent's scope, which is probably cached.
        cached_depth = min(len(components) - 1, _MAX_CACHED_DEPTH)
        scope = self._scopes.get(root + "/".join([*components[:cached_depth], ""]), versions)
        with self._resolver.resolve(root) as resolved:
            for name in components[:cached_depth]:
                _descend(resolved, name)
            for name in components[cached_depth:]:
                scope = scope.get_child_scope(name)
                present_markers = versions.record_names(scope.directory, _MARKERS)
                if _descend(resolved, name):
                    scope = self.add_ignore_files(scope, resolved.directory_fd, present_markers, versions)
        return scope

    def _build_root_scope(self, root: str, versions: FileVersions) -> IgnoreScope:
        # Rules start at the root of the enclosing repository, if any, or else at `root`.
        enclosing = find_enclosing_repository(root[:-1] or "/", versions)
        scope = IgnoreScope(with_trailing_slash(enclosing.work_tree) if enclosing else root)
        for name in _split_components(scope.directory, root):
            present_markers = versions.record_names(scope.directory, _MARKERS)
            scope = self.add_ignore_files(scope, None, present_markers, versions).get_child_scope(name)
        present_markers = versions.record_names(root, _MARKERS)
        with self._resolver.resolve(root) as resolved:
            return self.add_ignore_files(scope, resolved.directory_fd, present_markers, versions)

    def _enter_repository(self, scope: IgnoreScope, versions: FileVersions) -> IgnoreScope:
        """Reset git's rules for a nested repository, unless the enclosing repository ignores all of it."""
        if scope.git_match and scope.repository:
            versions.record_path(scope.repository.index_path)
        if scope.git_match and not scope.is_tracked(scope.directory[:-1], True):
            return scope
        repository = find_repository_at(scope.directory[:-1] or "/", versions)
        if repository is None:
            return scope
        settings = load_user_config(versions).values | repository.config.values
        repository_file = f"{repository.common_dir}/info/exclude"
        user_file = get_excludes_path(settings, repository.work_tree)
        excludes = [read_ignore_file(repository_file) if versions.record_path(repository_file) else b""]
        if "core.excludesfile" in repository.config.values:
            # The agent may have set this path, and could infer a secret's lines from what is ignored.
            excludes.append(self._read_confined(user_file, versions))
        elif versions.record_path(user_file):
            excludes.append(read_ignore_file(os.path.realpath(user_file)))
        fold_case = is_true(settings.get("core.ignorecase", ""))
        layers = tuple(
            layer for data in excludes for layer in _parse_layers(data, scope.directory, fold_case)
        )
        return IgnoreScope(scope.directory, repository, fold_case, layers, scope.agent_layers)

    def _read_confined(self, path: str, versions: FileVersions) -> bytes:
        """Return the content of `path` if a caller is allowed to read it, otherwise b""."""
        try:
            with self._resolver.resolve(path) as resolved:
                self._rules.check_access(resolved, writes=False)
                versions.record_path(path)
                return read_ignore_file(resolved.path, resolved.directory_fd) if resolved.info else b""
        except FsError:
            return b""


def _split_components(root: str, directory: str) -> list[str]:
    return directory[len(root) :].split("/")[:-1]


def _descend(resolved: ResolvedPath, name: str) -> bool:
    try:
        if resolved.directory_fd >= 0:
            resolved.set_directory_fd(open_subdirectory(name, resolved.directory_fd))
    except OSError as error:
        if error.errno not in UNAVAILABLE_ERRNOS:
            raise
        resolved.close()
    return resolved.directory_fd >= 0


def _parse_layers(data: bytes, directory: str, fold_case: bool) -> _Layers:
    patterns = _compile_patterns(data, fold_case)
    return (_Layer(patterns, len(directory)),) if patterns.rules else ()


@functools.lru_cache(512)
def _compile_patterns(data: bytes, fold_case: bool) -> GitignorePatterns:
    return GitignorePatterns(split_ignore_lines(data), fold_case=fold_case)


def _find_deciding_rule(layers: _Layers, path: str, is_directory: bool) -> GitignoreRule | None:
    for patterns, start in layers:
        if rule := patterns.match(path[start:], is_directory):
            return rule
    return None


def _to_ignore_match(rule: GitignoreRule | None) -> IgnoreMatch | None:
    if rule is None or rule.negated:
        return None
    return "directory" if rule.directories_only else "file"
