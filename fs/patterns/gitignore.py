"""Gitignore pattern matching in linear time.

Git matches bytes, so patterns are processed as Latin-1, one character per byte. All rules are compiled into
one RE2 set that searches for NUL /path NUL. Names cannot contain NUL, so one search can cover many paths.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from acp_server.fs.limits import MAX_PATH_LENGTH
from acp_server.fs.patterns.brackets import BRACKETS, translate_brackets

_TRAILING_SPACES = re.compile(r"((?: *+(?:\\.?|[^ ]))*+) *", re.S)
_SPECIAL = re.compile(rf"{BRACKETS}|\\.?|\[", re.S)
_NAME_BYTES = "".join(map(chr, range(1, 256))).replace("/", "")
# Outside Latin-1, so no pattern contains them, and pathspec passes them through unchanged.
_PLACEHOLDER, _END_MARKER = "\u0100", "\u0101"


@attrs.frozen
class GitignoreRule:
    index: int  # zero-based line index
    text: str
    negated: bool
    directories_only: bool


class GitignorePatterns:
    """Compiled gitignore lines. As in git, invalid lines match nothing, and case folding is ASCII-only."""

    def __init__(self, lines: Iterable[str], *, fold_case: bool) -> None:
        self.rules: list[GitignoreRule] = []
        self._fold_case = fold_case
        regexes = []
        for index, line in enumerate(lines):
            text = _TRAILING_SPACES.sub(r"\1", line.partition("\0")[0], count=1)
            if text.startswith("#") or len(text) > MAX_PATH_LENGTH:
                continue
            try:
                regexes.append(_translate_pattern(text.removeprefix("!").removesuffix("/"), fold_case))
            except ValueError:
                continue
            self.rules.append(GitignoreRule(index, text, text.startswith("!"), text.endswith("/")))
        self._search: Callable[[bytes], list[int] | None]
        self._search = _compile_set(regexes).Match if regexes else lambda _: None

    def match(self, relative_path: str, is_directory: bool) -> GitignoreRule | None:
        """Return the last rule that matches `relative_path` itself. Matches of its ancestors do not count."""
        if rule_indexes := self._search(self._encode(f"\0/{relative_path}\0")):
            for rule_index in sorted(rule_indexes, reverse=True):
                if is_directory or not self.rules[rule_index].directories_only:
                    return self.rules[rule_index]
        return None

    def filter_candidates(self, prefix: str, names: Sequence[str]) -> list[str]:
        """Return the `names` for which a rule may match `prefix + name`. One search usually excludes all."""
        text = self._encode(f"\0/{prefix}" + f"\0\0/{prefix}".join(names) + "\0")
        if not self._search(text):
            return []
        paths = [b"\0%b\0" % path for path in text[1:-1].split(b"\0\0")]
        return list(itertools.compress(names, map(self._search, paths)))

    def _encode(self, text: str) -> bytes:
        data = text.encode("utf-8", "surrogateescape")
        return data.lower() if self._fold_case else data


def split_ignore_lines(data: bytes) -> list[str]:
    """Split the content of an ignore file, which may have a BOM and CRLF line endings."""
    return [line.removesuffix("\r") for line in data.decode("utf-8-sig", "surrogateescape").split("\n")]


def _translate_pattern(pattern: str, fold_case: bool) -> bytes:
    """Translate `pattern` to a regex. pathspec handles wildcards, but differs from git in brackets and
    escapes.

    Those two are therefore replaced by placeholders and translated separately.
    """
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern  # slow to import

    pieces: list[str] = []

    def extract_special(special: re.Match[str]) -> str:
        pieces.append(_translate_special(special[0], fold_case))
        return _PLACEHOLDER

    template = _SPECIAL.sub(extract_special, pattern.encode(errors="surrogateescape").decode("latin-1"))
    segments = re.sub(r"\*{3,}", "**", template).removeprefix("/").split("/")
    if "" in segments:
        raise ValueError("empty path segment")
    if segments[-1] == "**":
        segments.append("*")  # match the directory's content, not the directory itself
    # `_END_MARKER` preserves trailing whitespace, and marks where pathspec's suffix for descendants starts.
    regex, _ = GitIgnoreSpecPattern.pattern_to_regex("/" + "/".join(segments) + _END_MARKER)
    regex = str(regex).removeprefix("^").partition(_END_MARKER)[0]
    regex = (
        regex.replace("[^/]", "[^/\0]").replace("(?:.+/)", "(?:[^\0]+/)").replace("(?:/.+)", "(?:/[^\0]+)")
    )
    fragments = [_fold_case(text) if fold_case else text for text in regex.split(_PLACEHOLDER)]
    regex = "".join(text + piece for text, piece in zip(fragments, [*pieces, ""], strict=True))
    start = "\0/" if "/" in pattern else "/"
    return f"{start}{regex}\0".encode("latin-1")


def _translate_special(special: str, fold_case: bool) -> str:
    if special in ("[", "\\"):
        raise ValueError("unclosed bracket or trailing backslash")
    if special[0] == "\\":
        return re.escape(_fold_case(special[1]) if fold_case else special[1])
    # Enumerate the members, so that neither a range nor a negation includes the slash.
    members = re.findall(translate_brackets(special), _NAME_BYTES, re.A | re.I if fold_case else 0)
    if not members:
        raise ValueError("empty bracket expression")
    return f"[{re.escape(''.join(members))}]"


def _fold_case(text: str) -> str:
    return text.encode("latin-1").lower().decode("latin-1")


def _compile_set(regexes: list[bytes]) -> Any:
    import re2

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.log_errors = False
    options.max_mem = 2**20 + 256 * sum(map(len, regexes))  # upper bound; compilation fails if it is too low
    regex_set = re2.Set.SearchSet(options)
    for regex in regexes:
        regex_set.Add(regex)
    regex_set.Compile()
    return regex_set
