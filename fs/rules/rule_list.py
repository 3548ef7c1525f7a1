"""An ordered list of path patterns, in which the last match on a path or its ancestors wins."""

import functools
import glob
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from acp_server.fs.errors import FsError, quote
from acp_server.fs.paths import is_within

if TYPE_CHECKING:
    from acp_server.fs.patterns.gitignore import GitignorePatterns

_NO_MATCH = -1
_CACHED_PATHS = 4096
# HFS+ and others ignore these in a name.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_HINTS_BY_INVALID_SYNTAX = {
    r"\A#": "Write \\# for a name that starts with #.",
    r"\0|(?<!\\)[\r\n]": "Pass each pattern separately.",
    r"(?:\A!?|/)\.\.?(?:/|\Z)": "Omit . and ..; a leading / means the workspace root.",
    r"(?<!\\)\{[^{}]*,[^{}]*\}": "Braces are not expanded: give one pattern for each choice.",
}


def fold_path(path: str) -> str:
    """Normalize the case and Unicode form of `path`, which a file system may ignore."""
    if path.isascii():
        return path.lower()
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", _INVISIBLE.sub("", path)).casefold())


def validate_patterns(patterns: Iterable[str]) -> tuple[str, ...]:
    """Raise `FsError` for a pattern that can match nothing. Git skips those, but here that exposes a file."""
    if isinstance(patterns, str):
        raise FsError("parse_error", f"{quote(patterns)} is a single string", "Pass a list of patterns.")
    lines = tuple(patterns)
    single_slash_lines = tuple(re.sub(r"\A(!?)//(?=[^/])", r"\1/", line) for line in lines)
    valid_indexes = {rule.index for rule in _compile_patterns(single_slash_lines).rules} if lines else set()
    for index, line in enumerate(lines):
        hint = next(
            (hint for regex, hint in _HINTS_BY_INVALID_SYNTAX.items() if re.search(regex, line)), None
        )
        if hint or index not in valid_indexes:
            cause = f"The pattern {quote(line)} can match no path"
            raise FsError("parse_error", cause, hint or "Use gitignore syntax.")
    return lines


def to_literal_pattern(path: str) -> str:
    """Return a gitignore pattern for exactly `path`. A line break, which git cannot store, becomes `?`."""
    return re.sub(r"\\[\r\n]", "?", escape_path(path))


def build_negation(path: str, roots: Iterable[str]) -> str:
    """Return the `!` pattern that matches the absolute `path` and no other.

    Outside `roots`, `/PATH` would also match below each root, so the absolute-only form `//PATH` is used.
    """
    return ("!" if _is_under_root(path, roots) else "!/") + escape_path(path)


def escape_path(path: str) -> str:
    return re.sub(r"[\\*?\[{ \r\n]", r"\\\g<0>", path)


def _unescape_pattern(pattern: str) -> str:
    return re.sub(r"(?s)\\(.)", r"\1", pattern)


def _is_under_root(path: str, roots: Iterable[str]) -> bool:
    return any(root != "/" and is_within(path, root) for root in roots)


def to_absolute_pattern(pattern: str) -> str | None:
    """Return `pattern` as an absolute path with its parent resolved, or None if it is relative."""
    path = pattern.removeprefix("!")
    first, slash, rest = path.partition("/")
    if (home := os.path.expanduser(first)) != first:  # ~ or ~user
        path = glob.escape(os.path.realpath(home)) + slash + rest
    if not path.startswith("/"):
        return None
    directory, name = os.path.split(path.rstrip("/"))
    return os.path.join(os.path.realpath(directory), name) + ("/" if path.endswith("/") else "")


class PatternRule(NamedTuple):
    name: str  # for the denial message
    is_negated: bool


class RuleList:
    """The patterns of one option, relative to each of `anchors`. Paths are normalized with `fold_path`."""

    def __init__(self, option: str, lines: Sequence[str], anchors: Sequence[str]) -> None:
        self._rules = [
            PatternRule(f"the rule {option} {quote(line)}", line.startswith("!")) for line in lines
        ]
        self._prefixes = [anchor.rstrip("/") + "/" for anchor in anchors]
        self._anchors = anchors
        self._lines = tuple("" if self._is_absolute_negation(line) else line for line in lines)
        self._absolute_lines = tuple(self._get_absolute_pattern(line) or "" for line in lines)
        self._cached_match_ancestors = functools.lru_cache(_CACHED_PATHS)(self._match_ancestors)
        self._cached_match_path = functools.lru_cache(_CACHED_PATHS)(self._match_path)

    def find_last_match(self, path: str, is_directory: bool) -> PatternRule | None:
        """Return the last rule that matches `path` or an ancestor."""
        if not self._rules:
            return None
        directory = path if path in self._anchors else path.rpartition("/")[0]
        index = max(self._cached_match_ancestors(directory), self._match_path(path, is_directory))
        return None if index == _NO_MATCH else self._rules[index]

    def find_candidates(self, directory: str, names: Sequence[str]) -> set[str]:
        """Return the subset of `names` in `directory` that a rule may match."""
        if not self._rules:
            return set()
        if self._cached_match_ancestors(directory) != _NO_MATCH:
            return set(names)
        match_inputs = self._list_match_inputs(f"{directory}/")
        return {
            name for patterns, prefix in match_inputs for name in patterns.filter_candidates(prefix, names)
        }

    def _match_ancestors(self, directory: str) -> int:
        last_index = _NO_MATCH
        is_in_anchor = self._is_in_anchor(directory)
        while directory:
            if not is_in_anchor or self._is_in_anchor(directory.rpartition("/")[0]):
                last_index = max(last_index, self._cached_match_path(directory, True))
            elif directory in self._anchors and any(self._absolute_lines):
                # An anchor matches only a pattern with its absolute path. Its ancestors match none.
                rule = _compile_patterns(self._absolute_lines).match(directory[1:], True)
                last_index = max(last_index, rule.index if rule else _NO_MATCH)
            directory = directory.rpartition("/")[0]
        return last_index

    def _match_path(self, path: str, is_directory: bool) -> int:
        rules = [patterns.match(name, is_directory) for patterns, name in self._list_match_inputs(path)]
        return max([rule.index for rule in rules if rule], default=_NO_MATCH)

    def _list_match_inputs(self, path: str) -> list[tuple[GitignorePatterns, str]]:
        """Return each pattern set with the part of `path` to match it against."""
        names = [path[len(prefix) :] for prefix in self._prefixes if path.startswith(prefix)]
        if not names and path not in self._anchors:
            names = [path[1:]]
        match_inputs = [(_compile_patterns(self._lines), name) for name in names]
        return (
            [*match_inputs, (_compile_patterns(self._absolute_lines), path[1:])]
            if any(self._absolute_lines)
            else match_inputs
        )

    def _is_in_anchor(self, path: str) -> bool:
        return any(is_within(path or "/", anchor) for anchor in self._anchors)

    def _get_absolute_pattern(self, line: str) -> str | None:
        """Return `line` as an absolute pattern if it is one: `/build` is not, but `~/a` and `/ROOT/a` are."""
        path = to_absolute_pattern(line)
        if path and (line.removeprefix("!")[0] == "~" or path != line.removeprefix("!")):
            return path
        is_in_anchor = path and fold_path(f"{_unescape_pattern(path)}/").startswith(tuple(self._prefixes))
        return path if is_in_anchor else None

    def _is_absolute_negation(self, line: str) -> bool:
        """`!/ROOT/a` must not also be read as relative to ROOT, where it would expose `/ROOT/ROOT/a`."""
        return line.startswith("!") and _is_under_root(fold_path(_unescape_pattern(line[1:])), self._anchors)


@functools.lru_cache(64)
def _compile_patterns(lines: tuple[str, ...]) -> GitignorePatterns:
    from acp_server.fs.patterns.gitignore import (
        GitignorePatterns,  # slow to load, and most starts have no patterns
    )

    return GitignorePatterns(map(fold_path, lines), fold_case=True)
