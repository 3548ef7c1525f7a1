"""Parameter and result types of listings and searches, separate so that `discovery` can load lazily."""

import functools
from collections.abc import Mapping, Sequence, Set
from typing import Literal, NamedTuple

import attrs

DEFAULT_LIST_LIMIT = 2000
DEFAULT_GLOB_LIMIT = 5000
DEFAULT_LINE_LIMIT = 200
MAX_PAGE_LIMIT = 50_000

EntryKind = Literal["file", "directory", "symlink", "other"]
# "directory" if the rule that ignores the path, or one of its ancestors, has a trailing slash.
IgnoreMatch = Literal["file", "directory"]


@attrs.define
class DirectoryEntry:
    name: str
    kind: EntryKind
    ignored: bool


@attrs.frozen
class DirectoryListing:
    """One page of a directory's entries, sorted by name. `next_cursor` is set if more follow."""

    path: str
    names: list[str]
    kinds: Mapping[str, EntryKind]  # omits regular files
    ignored: Set[str]
    next_cursor: str | None
    matched_ignore: IgnoreMatch | None  # of the directory itself

    @functools.cached_property
    def entries(self) -> list[DirectoryEntry]:
        return [
            DirectoryEntry(name, self.kinds.get(name, "file"), name in self.ignored) for name in self.names
        ]


@attrs.frozen
class GlobResult:
    """One page of sorted paths: relative if under the first root, otherwise absolute."""

    paths: list[str]
    next_cursor: str | None


class PathSelection(NamedTuple):
    """Selects paths under a directory. `pattern` and `exclude` are globs relative to that directory."""

    pattern: str = "**"
    exclude: Sequence[str] = ()
    include_ignored: bool = False


class PathMatch(NamedTuple):
    path: str  # relative to the searched directory
    kind: EntryKind
    size_bytes: int | None


@attrs.frozen
class FindResult:
    """Paths in tree order. A truncated result keeps the shallowest paths."""

    directory: str
    paths: list[PathMatch]
    is_truncated: bool
    skipped_ignored: bool


class LineQuery(NamedTuple):
    pattern: str  # in RE2's syntax, unless `literal`
    ignore_case: bool = False
    literal: bool = False


class LineMatch(NamedTuple):
    path: str
    number: int
    text: str  # a long line is truncated around its match


@attrs.frozen
class SearchResult:
    lines: list[LineMatch]
    is_truncated: bool
    skipped_ignored: bool
    skipped_large: int  # number of text files larger than `MAX_SCAN_BYTES`
