"""Depth-first glob traversal through directory descriptors, in result order.

A subdirectory has two sort keys: `name` for itself and `name/` for its content. Paths are therefore produced
in string order, so a walk can stop when its page is full and the next page can skip ahead.
"""

import os

import attrs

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
from acp_server.fs.limits import MAX_PATH_LENGTH
from acp_server.fs.listings import EntryKind
from acp_server.fs.paths import ResolvedPath, Resolver, open_subdirectory
from acp_server.fs.patterns.globs import GlobState
from acp_server.fs.rules.path_rules import AnchoredRules

# Deeper directories are closed after scanning, and their subdirectories are opened from the root.
_MAX_OPEN_DEPTH = 32


@attrs.define
class _DirectoryFrame:
    fd: int
    path: str  # resolved, with a trailing slash
    display_path: str  # `path` as it appears in results
    state: GlobState
    scope: IgnoreScope | None  # None if ignore rules are disabled
    initial_match_count: int = 0
    is_symlinked: bool = False
    # Matching names, and `name/` keys to descend into, in reverse order.
    pending: list[str] = attrs.Factory(list)
    ignore_candidates: set[str] = attrs.Factory(set)  # subdirectories that an ignore rule may match
    # For each `name/` in `pending`: the glob state inside it, and its target if it is a symlink.
    subdirectories: dict[str, tuple[GlobState, str | None]] = attrs.Factory(dict)

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1


class GlobWalker:
    """Finds the first `limit` matches that sort after `after`. If `ignore` is None, nothing is ignored."""

    def __init__(
        self, resolver: Resolver, rules: AnchoredRules, ignore: IgnoreRules | None, after: str, limit: int
    ) -> None:
        self._resolver = resolver
        self._rules = rules
        self._ignore = ignore
        self._after = after
        self._limit = limit
        self._matches: list[str] = []
        self._stack: list[_DirectoryFrame] = []
        # Symlinks can give a directory infinitely many paths. Skip (path, state) pairs that had no match.
        self._exhausted: set[tuple[str, object]] = set()

    def run(self, start: ResolvedPath, display_path: str, state: GlobState) -> list[str]:
        path = with_trailing_slash(start.path)
        try:
            scope = self._ignore.get_scope(path) if self._ignore else None
            self._push(_DirectoryFrame(start.open_directory(), path, display_path, state, scope))
            while self._stack and len(self._matches) < self._limit:
                self._advance(self._stack[-1])
        finally:
            for directory in self._stack:
                directory.close()
        return self._matches[: self._limit]

    def _advance(self, directory: _DirectoryFrame) -> None:
        while directory.pending:
            key = directory.pending.pop()
            if key[-1] != "/":
                self._matches.append(directory.display_path + key)
            elif len(self._matches) < self._limit:
                self._descend(directory, key[:-1])
                return
        self._stack.pop().close()
        if (
            directory.is_symlinked
            and len(self._matches) == directory.initial_match_count
            and directory.display_path > self._after
        ):
            self._exhausted.add((directory.path, directory.state.nodes))

    def _descend(self, parent: _DirectoryFrame, name: str) -> None:
        state, target = parent.subdirectories[name]
        path, display_path = target or f"{parent.path}{name}/", f"{parent.display_path}{name}/"
        if len(display_path) > MAX_PATH_LENGTH or (path, state.nodes) in self._exhausted:
            return
        scope = parent.scope and parent.scope.get_child_scope(
            name, is_candidate=name in parent.ignore_candidates
        )
        if target and self._ignore:
            scope = self._ignore.get_scope(target)
        try:
            fd = self._open_from_root(path) if target or parent.fd < 0 else open_subdirectory(name, parent.fd)
            if fd is not None:
                self._push(
                    _DirectoryFrame(fd, path, display_path, state, scope, len(self._matches), bool(target))
                )
        except OSError as error:
            if error.errno not in UNAVAILABLE_ERRNOS:
                raise

    def _open_from_root(self, path: str) -> int | None:
        try:
            with self._resolver.resolve(path) as resolved:
                # Any symlink in the path was created after the rules were checked, so do not follow it.
                return None if resolved.links else resolved.open_directory()
        except FsError:
            return None

    def _push(self, directory: _DirectoryFrame) -> None:
        needs_ignore_files = bool(self._stack) and not directory.is_symlinked
        self._stack.append(directory)
        matches: list[str] = []
        for names, kinds in scan_directory(directory.fd):
            if needs_ignore_files and self._ignore and directory.scope:
                all_names = names if len(names) < BATCH_ENTRIES else None
                directory.scope = self._ignore.add_ignore_files(directory.scope, directory.fd, all_names)
                needs_ignore_files = False
            names = self._filter_names(directory, names, kinds)
            if kinds:
                names = [
                    name
                    for name in names
                    if name not in kinds or self._match_or_enqueue(directory, name, kinds[name])
                ]
            if self._after.startswith(directory.display_path):
                names = [name for name in names if directory.display_path + name > self._after]
            matches += names
            if len(matches) > 2 * self._limit:
                matches = sorted(matches)[: self._limit]
        if directory.pending:
            directory.pending = sorted(directory.pending + matches, reverse=True)
        else:  # no subdirectory's matches sort between these
            self._matches += [directory.display_path + name for name in sorted(matches)]
        if len(self._stack) > _MAX_OPEN_DEPTH:
            directory.close()

    def _filter_names(self, directory: _DirectoryFrame, names: list[str], kinds: EntryKinds) -> list[str]:
        """Return the matching regular files and all other entries, except hidden or ignored ones."""
        names = list(filter(directory.state.matches_file, names))
        if kinds:
            names = [name for name in names if name not in kinds] + list(kinds)
        names = filter_visible(names, kinds, directory.path, self._rules)
        if names and directory.scope and (candidates := directory.scope.find_candidates(names)):
            ignored = directory.scope.filter_ignored(candidates, kinds)
            directory.ignore_candidates |= (kinds.keys() & candidates) - ignored
            return [name for name in names if name not in ignored]
        return names

    def _match_or_enqueue(self, directory: _DirectoryFrame, name: str, kind: EntryKind) -> bool:
        """Return whether a directory, symlink or device matches. Enqueue it if it may contain matches."""
        is_match = kind != "directory" and bool(directory.state.matches_file(name))
        child_state = None if kind == "other" else directory.state.enter(name, is_link=kind == "symlink")
        target = None
        if kind == "symlink" and (is_match or child_state):
            target = self._resolve_symlink(directory.path + name)
            if target is None or target[-1] != "/":
                return is_match and target is not None
        if child_state is None:
            return is_match
        display_path = f"{directory.display_path}{name}/"
        if child_state.can_descend and (display_path > self._after or self._after.startswith(display_path)):
            directory.pending.append(name + "/")
            directory.subdirectories[name] = child_state, target
        return is_match or child_state.matches_directory

    def _resolve_symlink(self, link: str) -> str | None:
        """Return the target of `link`, or None if it is outside the roots, missing or hidden.

        A directory has a trailing slash.
        """
        try:
            with self._resolver.resolve(link) as target:
                self._rules.check_access(target, writes=False)
                if target.info is None or self._rules.is_hidden(target.path, target.is_directory()):
                    return None
                return with_trailing_slash(target.path) if target.is_directory() else target.path
        except FsError:
            return None
