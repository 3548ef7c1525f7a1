"""Locates the unique match of an edit in a text, and replaces it."""

import itertools
import operator

from acp_server.fs.errors import FsError, quote
from acp_server.fs.text import detect_line_ending, has_bare_lf, with_crlf, with_lf


def replace_once(text: str, old: str, new: str, path: str, *, any_indentation: bool = False) -> str:
    """Return `text` with the only occurrence of `old` replaced by `new`. LF in `old` also matches CRLF.

    If `text` uses one line ending throughout, `new` is converted to it. With `any_indentation`, whole lines
    without an exact match may match after a uniform change of indentation, which is also applied to `new`.
    """
    if not old:
        raise FsError("parse_error", "The text to replace is empty")
    spans = _find_spans(text, old)
    if not spans and any_indentation and old.strip():
        spans = _find_spans_ignoring_indentation(text, old)
        if len(spans) == 1:
            shifted = _reindent(new, old, text[slice(*spans[0])])
            spans, new = ([], new) if shifted is None else (spans, shifted)
    if not spans:
        raise FsError("text_not_found", f"The text to replace is not in {quote(path)}")
    if len(spans) > 1:
        first, second = (text.count("\n", 0, start) + 1 for start, _ in spans[:2])
        line_description = f"on line {first}" if first == second else f"first on lines {first} and {second}"
        raise FsError(
            "ambiguous_text_match",
            f"The text to replace is in {quote(path)} more than once, {line_description}",
        )
    start, end = spans[0]
    if "crlf" in (detect_line_ending([text]), detect_line_ending([text[start:end]])):
        new = with_crlf(new)
    elif "\r\n" in new and "\r\n" not in text and ("\n" in text or has_bare_lf(new)):
        new = with_lf(new)
    return text[:start] + new + text[end:]


def _find_spans(text: str, old: str) -> list[tuple[int, int]]:
    """Return the (start, end) offsets of the first matches of `old`. Two suffice to detect ambiguity."""
    if "\r" not in text:
        return [(index, index + len(old)) for index in _find_first_two(text, old)]
    if "\r" in old:
        # `old` has explicit line endings. Variants that end at the same offset count as one match.
        starts = {
            index + len(variant): index
            for variant in (old, with_crlf(old))
            for index in _find_first_two(text, variant)
        }
        return sorted((start, end) for end, start in starts.items())
    indexes = _find_first_two(with_lf(text), old)
    return [(_to_crlf_offset(text, index), _to_crlf_offset(text, index + len(old))) for index in indexes]


def _find_spans_ignoring_indentation(text: str, old: str) -> list[tuple[int, int]]:
    lines, old_lines = text.split("\n"), old.removesuffix("\n").split("\n")
    stripped, stripped_old = (
        "\n".join(["", *map(str.strip, line_list), ""]) for line_list in (lines, old_lines)
    )
    spans = []
    for index in _find_first_two(stripped, stripped_old):
        first_line = stripped.count("\n", 0, index)
        start = sum(map(len, lines[:first_line])) + first_line
        match = "\n".join(lines[first_line : first_line + len(old_lines)])
        length = len(match) + 1 if old.endswith("\n") else len(match.removesuffix("\r"))
        spans.append((start, min(start + length, len(text))))
    return spans


def _reindent(new: str, old: str, matched: str) -> str | None:
    """Apply to `new` the indentation change that turns `old` into `matched`, or return None if none does."""
    old_indentation, new_indentation = _get_common_indentation(old), _get_common_indentation(matched)

    def shift_lines(text: str) -> list[str]:
        return [
            new_indentation + line.removeprefix(old_indentation) if line.strip() else line
            for line in text.split("\n")
        ]

    pairs = zip(shift_lines(old), matched.split("\n"), strict=False)
    if any(shifted_line.rstrip() != matched_line.rstrip() for shifted_line, matched_line in pairs):
        return None
    # If a line of `new` is indented less than all of `old`, its correct indentation is ambiguous.
    return (
        "\n".join(shift_lines(new))
        if all(line.startswith(old_indentation) or not line.strip() for line in new.split("\n"))
        else None
    )


def _get_common_indentation(text: str) -> str:
    lines = [line for line in text.split("\n") if line.strip()]
    indentations = [line.removesuffix(line.lstrip()) for line in lines]
    return get_common_prefix(min(indentations), max(indentations)) if indentations else ""


def get_common_prefix(first: str, second: str) -> str:
    return first[: sum(itertools.takewhile(bool, map(operator.eq, first, second, strict=False)))]


def _find_first_two(text: str, substring: str) -> list[int]:
    """Return up to two indexes of `substring`. Unlike `str.count`, this detects overlapping matches."""
    first = text.find(substring)
    return [] if first < 0 else [index for index in (first, text.find(substring, first + 1)) if index >= 0]


def _to_crlf_offset(text: str, offset: int) -> int:
    """Convert `offset`, in which CRLF counts as one character, to an index into `text`."""
    position, remaining = 0, offset
    while remaining:
        # Each CRLF passed adds one more character to advance.
        position, remaining = position + remaining, text.count("\r\n", position, position + remaining + 1)
    return position
