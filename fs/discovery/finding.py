"""Breadth-first path search, so that a truncated result still shows the top levels.

Unlike a glob, it never follows symlinks, accepts exclusion patterns, and is not paginated.
"""

import collections
import contextlib
import os
import time
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from acp_server.fs.discovery.ignore import IgnoreRules, IgnoreScope
from acp_server.fs.discovery.scanning import (
    BATCH_ENTRIES,
    EntryKinds,
    filter_visible,
    scan_directory,
    with_trailing_slash,
)
from acp_server.fs.errors import FsError
from acp_server.fs.git.files import UNAVAILABLE_ERRNOS
from acp_server.fs.limits import MAX_PATH_LENGTH, MAX_SEARCH_SECONDS
from acp_server.fs.listings import FindResult, PathMatch, PathSelection
from acp_server.fs.paths import Resolver
from acp_server.fs.patterns.globs import GlobState, compile_glob
from acp_server.fs.resolved_path import ResolvedPath
from acp_server.fs.rules.path_rules import AnchoredRules

_MAX_EXCLUSIONS = 64
_MAX_PENDING_DIRECTORIES = 100_000


class NameBatch(NamedTuple):
    """A batch of the selected names in one directory."""

    fd: int  # open until the next batch
    directory: str  # relative to the start: empty, or with a trailing slash
    names: list[str]
    kinds: EntryKinds


class _PendingDirectory(NamedTuple):
    directory: str
    state: GlobState
    excluded: Sequence[GlobState]
    scope: IgnoreScope | None


class PathFinder:
    """A single search. `is_truncated` reports a time or size limit, `skipped_ignored` an ignored path."""

    def __init__(
        self, resolver: Resolver, rules: AnchoredRules, ignore: IgnoreRules, selection: PathSelection
    ) -> None:
        if len(selection.exclude) > _MAX_EXCLUSIONS:
            raise FsError("parse_error", f"At most {_MAX_EXCLUSIONS} exclusion patterns are allowed")
        self._resolver = resolver
        self._rules = rules
        self._ignore = ignore
        self._selection = selection
        self._deadline = time.monotonic() + MAX_SEARCH_SECONDS
        self._pending: collections.deque[_PendingDirectory] = collections.deque()
        self.is_truncated = False
        self.skipped_ignored = False

    def find(self, start: ResolvedPath, limit: int, *, with_sizes: bool) -> FindResult:
        matches: list[PathMatch] = []
        with contextlib.closing(self.iter_batches(start)) as batches:
            for fd, directory, names, kinds in batches:
                for name in names[: limit + 1 - len(matches)]:
                    size = _get_size(name, fd) if with_sizes else None
                    matches.append(PathMatch(directory + name, kinds.get(name, "file"), size))
                if len(matches) > limit:
                    self.is_truncated = True
                    break
        sorted_matches = sorted(matches[:limit], key=lambda entry: entry.path.replace("/", "\0"))
        return FindResult(start.path, sorted_matches, self.is_truncated, self.skipped_ignored)

    def can_read(self, path: str) -> bool:
        """Return whether the content of `path`, a file from `iter_batches`, may be read."""
        return not self._rules.is_git_config_withheld(path)

    def check_deadline(self) -> bool:
        is_expired = time.monotonic() > self._deadline
        self.is_truncated |= is_expired
        return is_expired

    def iter_batches(self, start: ResolvedPath) -> Generator[NameBatch]:
        root_path, (pattern, exclude, include_ignored) = with_trailing_slash(start.path), self._selection
        excluded = [compile_glob(exclusion.rstrip("/")) for exclusion in exclude if exclusion]
        scope = None if include_ignored else self._ignore.get_scope(root_path)
        if scope and scope.match_directory():
            scope = None  # an ignored directory is searched if it is requested explicitly
        yield from self._scan(
            start.open_directory(), root_path, _PendingDirectory("", compile_glob(pattern), excluded, scope)
        )
        while self._pending and not self.check_deadline():
            pending = self._pending.popleft()
            if (fd := self._open_directory(root_path + pending.directory[:-1])) is not None:
                yield from self._scan(fd, root_path + pending.directory, pending)

    def _open_directory(self, path: str) -> int | None:
        try:
            with self._resolver.resolve(path, follow=False) as resolved:
                # Any symlink in the path was created after the rules were checked, so do not follow it.
                return None if resolved.links else resolved.open_directory()
        except FsError:
            self.is_truncated |= len(path) > MAX_PATH_LENGTH
        except OSError as error:
            if error.errno not in UNAVAILABLE_ERRNOS:
                raise
        return None

    def _scan(self, fd: int, path: str, pending: _PendingDirectory) -> Iterator[NameBatch]:
        directory, state, excluded, scope = pending
        try:
            for batch_index, (names, kinds) in enumerate(scan_directory(fd)):
                if batch_index and self.check_deadline():
                    return
                if scope and directory and not batch_index:
                    all_names = names if len(names) < BATCH_ENTRIES else None
                    scope = self._ignore.add_ignore_files(scope, fd, all_names)
                subdirectories = _match_subdirectories(state, kinds)
                names = [name for name in names if state.matches_file(name) or name in subdirectories]
                for pattern in excluded:
                    names = [name for name in names if not pattern.matches_file(name)]
                names = filter_visible(sorted(names), kinds, path, self._rules)
                candidates = set(scope.find_candidates(names) if scope and names else ())
                if scope and (ignored := scope.filter_ignored(list(candidates), kinds)):
                    names = [name for name in names if name not in ignored]
                    self.skipped_ignored |= ignored != {".git"}
                if subdirectories:
                    current = pending._replace(scope=scope)
                    for name in filter(subdirectories.__contains__, names):
                        self._enqueue(current, name, subdirectories[name], name in candidates)
                    intermediate_names = {
                        name
                        for name, child_state in subdirectories.items()
                        if not (state.matches_file(name) or _is_directory_terminal(child_state))
                    }
                    names = [name for name in names if name not in intermediate_names]
                yield NameBatch(fd, directory, names, kinds)
        finally:
            os.close(fd)

    def _enqueue(self, parent: _PendingDirectory, name: str, state: GlobState, is_candidate: bool) -> None:
        if not state.can_descend:
            return
        if len(self._pending) >= _MAX_PENDING_DIRECTORIES:
            self.is_truncated = True
            return
        excluded = [child_state for pattern in parent.excluded if (child_state := pattern.enter(name))]
        scope = parent.scope and parent.scope.get_child_scope(name, is_candidate=is_candidate)
        self._pending.append(_PendingDirectory(f"{parent.directory}{name}/", state, excluded, scope))


def _match_subdirectories(state: GlobState, kinds: EntryKinds) -> dict[str, GlobState]:
    """Map each subdirectory that the pattern matches or descends into to its glob state."""
    directories = (name for name, kind in kinds.items() if kind == "directory")
    return {name: child_state for name in directories if (child_state := state.enter(name))}


def _is_directory_terminal(state: GlobState) -> bool:
    """Return whether a directory-only pattern, such as `**/tests/`, ends at `state`."""
    return any(node.is_directory_terminal for node in state.nodes)


def _get_size(name: str, directory_fd: int) -> int:
    try:
        return os.lstat(name, dir_fd=directory_fd).st_size
    except FileNotFoundError, PermissionError:
        return 0
