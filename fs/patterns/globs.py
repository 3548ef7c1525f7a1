"""Glob matching, one path component at a time, so that a walk can prune directories.

Braces are expanded, and the resulting patterns are merged into a trie of segments. A `GlobState` is the set
of trie nodes reached by the directories traversed so far.
"""

import functools
import operator
import re
from collections.abc import Callable

import bracex
import re2

from acp_server.fs.errors import FsError, quote
from acp_server.fs.patterns.brackets import BRACKETS, translate_brackets

MAX_PATTERN_LENGTH = 1024
MAX_ALTERNATIVES = 256

_TOKEN = re.compile(rf"{BRACKETS}|[@?*+!]\(|\*+(?!\()|\\?.", re.S)
_STAR_AND_SUFFIX = re.compile(r"\.\*(?:\w|\\[.-])*")  # matches the regex of a segment such as *.py
_WILDCARDS = {"*": ".*", "?": "."}
_GROUP_ENDS = {"@(": ")", "?(": ")?", "*(": ")*", "+(": ")+"}

_NameMatcher = Callable[[str], object]


class _TrieNode:
    """A trie node: the state after a sequence of pattern segments."""

    def __init__(self, is_globstar: bool = False) -> None:
        self.is_globstar = is_globstar  # the last segment was `**`
        self.children: dict[str, _TrieNode] = {}  # keyed by the segment's regex
        self.globstar_child: _TrieNode | None = None  # the node after a `**` segment
        self.is_terminal = False
        self.is_directory_terminal = False

    def add_segment(self, segment: str) -> _TrieNode:
        if segment != "**":
            return self.children.setdefault(_translate_segment(segment), _TrieNode())
        if self.is_globstar:
            return self
        self.globstar_child = self.globstar_child or _TrieNode(is_globstar=True)
        return self.globstar_child


class GlobState:
    """The state of a glob match in one directory."""

    def __init__(self, nodes: frozenset[_TrieNode]) -> None:
        self.nodes = nodes
        nodes |= {node.globstar_child for node in nodes if node.globstar_child}
        transitions = [transition for node in nodes for transition in node.children.items()]
        self._transitions = [(_compile_matcher(regex), node) for regex, node in transitions]
        self._globstar_nodes = frozenset(node for node in nodes if node.is_globstar)
        self.matches_directory = any(node.is_terminal or node.is_directory_terminal for node in nodes)
        self.can_descend = bool(transitions or self._globstar_nodes)
        terminal_regexes = {regex for regex, node in transitions if node.is_terminal}
        if any(node.is_terminal for node in self._globstar_nodes):
            terminal_regexes = {".*"}
        self.matches_file = _compile_matcher(*sorted(terminal_regexes))

    def enter(self, name: str, *, is_link: bool = False) -> GlobState | None:
        """Return the state in subdirectory `name`, or None if neither it nor a descendant can match."""
        nodes = frozenset() if is_link else self._globstar_nodes
        for matcher, node in self._transitions:
            if matcher(name):
                nodes |= {node}
        return _get_state(nodes) if nodes else None


_get_state = functools.lru_cache(256)(GlobState)


def compile_glob(pattern: str) -> GlobState:
    if not 0 < len(pattern) <= MAX_PATTERN_LENGTH:
        raise FsError(
            "parse_error", f"A pattern must have 1 to {MAX_PATTERN_LENGTH} characters, not {len(pattern)}"
        )
    start = _TrieNode()
    try:
        for alternative in bracex.expand(pattern, keep_escapes=True, limit=MAX_ALTERNATIVES):
            _add_pattern(start, alternative)
    except bracex.ExpansionLimitException, RecursionError:
        raise FsError(
            "parse_error", f"The braces of {quote(pattern)} expand to over {MAX_ALTERNATIVES} patterns"
        ) from None
    except ValueError as error:
        raise FsError("parse_error", f"The pattern {quote(pattern)} is not valid: {error}") from None
    return GlobState(frozenset([start]))


def _add_pattern(node: _TrieNode, pattern: str) -> None:
    segments = pattern.split("/")
    if pattern.startswith("/") or ".." in segments:
        raise FsError(
            "parse_error",
            f"The pattern {quote(pattern)} is absolute or has a .. segment",
            "Make it relative to the searched directory.",
        )
    for segment in segments:
        if segment not in ("", "."):
            node = node.add_segment(segment)
    if segments[-1] in ("", "."):
        node.is_directory_terminal = True
    else:
        node.is_terminal = True


def _translate_segment(segment: str) -> str:
    parts, group_ends = [], []
    for token in _TOKEN.findall(segment):
        if token == "!(":
            raise ValueError("!(...) is not supported, so match more and filter the result")
        if token in _GROUP_ENDS:
            parts.append("(?:")
            group_ends.append(_GROUP_ENDS[token])
        elif group_ends and token in ("|", ")"):
            parts.append("|" if token == "|" else group_ends.pop())
        elif token[0] == "[" and len(token) > 1:
            parts.append(translate_brackets(token))
        else:
            parts.append(_WILDCARDS.get(token[0]) or re.escape(token[-1]))
    if group_ends:
        raise ValueError("a group must close before the next slash")
    return "".join(parts)


@functools.lru_cache(1024)
def _compile_matcher(*regexes: str) -> _NameMatcher:
    """Return the fastest safe matcher: a suffix test, `re` if backtracking is bounded, otherwise RE2."""
    if all(map(_STAR_AND_SUFFIX.fullmatch, regexes)):
        suffixes = tuple(regex.removeprefix(".*").replace("\\", "") for regex in regexes)
        return operator.methodcaller("endswith", suffixes)
    alternation = "(?s)" + "|".join(regexes)
    if len(regexes) <= 8 and all(regex.count("*") <= 1 and "(?:" not in regex for regex in regexes):
        return re.compile(alternation).fullmatch
    options = re2.Options()
    options.log_errors = False
    regex_set = re2.Set.FullMatchSet(options)
    try:
        regex_set.Add(alternation.encode(errors="surrogatepass"))
        regex_set.Compile()
    except re2.error:
        raise FsError("parse_error", "The pattern is too complex", "Split it into several.") from None
    return lambda name: regex_set.Match(name.encode(errors="surrogatepass"))
