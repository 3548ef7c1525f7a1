"""Directory listing and globbing, with sorted, paginated results."""

import base64
import bisect
import os
import zlib
from collections.abc import Sequence

from acp_server.fs.discovery.finding import PathFinder
from acp_server.fs.discovery.ignore import IgnoreRules
from acp_server.fs.discovery.scanning import EntryKinds, filter_visible, scan_directory, with_trailing_slash
from acp_server.fs.discovery.walking import GlobWalker
from acp_server.fs.errors import FsError
from acp_server.fs.listings import MAX_PAGE_LIMIT, DirectoryListing, GlobResult, IgnoreMatch, PathSelection
from acp_server.fs.paths import ResolvedPath, Resolver, is_within
from acp_server.fs.patterns.globs import compile_glob
from acp_server.fs.rules.path_rules import AnchoredRules


class Discovery:
    """The entry point for listings and searches. Thread-safe."""

    def __init__(self, resolver: Resolver, rules: AnchoredRules, roots: Sequence[str]) -> None:
        self._resolver = resolver
        self._rules = rules
        self._primary_root = roots[0]
        self._ignore = IgnoreRules(resolver, rules, roots)

    def list_directory(
        self, resolved: ResolvedPath, *, include_ignored: bool, limit: int, cursor: str | None
    ) -> DirectoryListing:
        query = "list", resolved.path, include_ignored
        paginator = _Paginator(query, limit, cursor)
        names: list[str] = []
        kinds: EntryKinds = {}
        ignored: set[str] = set()
        fd = resolved.open_directory()
        try:
            scope = self._ignore.get_scope(with_trailing_slash(resolved.path))
            for batch, batch_kinds in scan_directory(fd):
                kinds |= batch_kinds
                batch = filter_visible(
                    paginator.filter_candidates(batch, names), kinds, scope.directory, self._rules
                )
                ignored |= scope.filter_ignored(scope.find_candidates(batch), kinds)
                if ignored and not include_ignored:
                    batch = [name for name in batch if name not in ignored]
                names = sorted(names + batch)[: paginator.limit + 1]
                if len(kinds) + len(ignored) > 4 * paginator.limit:
                    kinds = {name: kinds[name] for name in names if name in kinds}
                    ignored.intersection_update(names)
        finally:
            os.close(fd)
        next_cursor = paginator.get_next_cursor(names)
        return DirectoryListing(
            resolved.path, names[: paginator.limit], kinds, ignored, next_cursor, scope.match_directory()
        )

    def glob(
        self, resolved: ResolvedPath, pattern: str, *, include_ignored: bool, limit: int, cursor: str | None
    ) -> GlobResult:
        state = compile_glob(pattern)
        query = "glob", resolved.path, pattern, include_ignored
        paginator = _Paginator(query, limit, cursor)
        display_path = with_trailing_slash(resolved.path)
        if is_within(resolved.path, self._primary_root):
            display_path = display_path.removeprefix(with_trailing_slash(self._primary_root))
        ignore = None if include_ignored else self._ignore
        walker = GlobWalker(self._resolver, self._rules, ignore, paginator.after, paginator.limit + 1)
        paths = walker.run(resolved, display_path, state)
        start_path = display_path[:-1] or display_path or "."
        is_ignored = ignore and self.matched_ignore(resolved.path, True)
        if state.matches_directory and start_path > paginator.after and not is_ignored:
            bisect.insort(paths, start_path)
        return GlobResult(paths[: paginator.limit], paginator.get_next_cursor(paths))

    def create_finder(self, selection: PathSelection) -> PathFinder:
        return PathFinder(self._resolver, self._rules, self._ignore, selection)

    def matched_ignore(self, path: str, is_directory: bool) -> IgnoreMatch | None:
        """Match the absolute, resolved `path` against the current ignore rules."""
        try:
            if is_directory:
                return self._ignore.get_scope(with_trailing_slash(path)).match_directory()
            directory, _, name = path.rpartition("/")
            return self._ignore.get_scope(directory + "/").match(name, False)
        except FsError, OSError:
            return None  # this only annotates a result, so it must not fail the read or write


class _Paginator:
    """Cursor pagination. A cursor encodes a page's last name and a checksum that binds it to its query."""

    def __init__(self, query: tuple[object, ...], limit: int, cursor: str | None) -> None:
        if not 1 <= limit <= MAX_PAGE_LIMIT:
            raise FsError("parse_error", f"The page limit must be 1 to {MAX_PAGE_LIMIT}, not {limit}")
        self._query = query
        self.limit = limit
        self.after = "" if cursor is None else self._parse_cursor(cursor)

    def filter_candidates(self, names: list[str], selected: list[str]) -> list[str]:
        """Return the `names` that can still be on the page, given the sorted names `selected` so far."""
        if len(selected) > self.limit:
            after, before = self.after, selected[-1]
            return [name for name in names if after < name < before]
        return [name for name in names if name > self.after] if self.after else names

    def get_next_cursor(self, results: list[str]) -> str | None:
        return self._encode_cursor(results[self.limit - 1]) if len(results) > self.limit else None

    def _encode_cursor(self, last_name: str) -> str:
        checksum = zlib.crc32(ascii((self._query, last_name)).encode())
        return base64.urlsafe_b64encode(checksum.to_bytes(4) + os.fsencode(last_name)).decode()

    def _parse_cursor(self, cursor: str) -> str:
        try:
            last_name = os.fsdecode(base64.urlsafe_b64decode(cursor)[4:])
            if cursor == self._encode_cursor(last_name):
                return last_name
        except ValueError:
            pass
        raise FsError(
            "parse_error", "Invalid cursor for this query", "Repeat the query with its last cursor."
        )
