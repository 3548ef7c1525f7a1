"""Line-based diff and three-way merge.

difflib alone can take minutes on a large file. So lines that occur exactly once on each side are matched
first, as in git's patience diff, and difflib compares only the short ranges between them.
"""

import bisect
import collections
import difflib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

Lines = Sequence[bytes]

_MAX_COMPARISONS = 250_000  # a larger range without unique lines is treated as one replacement
_MAX_DEPTH = 8
_NO_NEWLINE_MARKER = b"\n\\ No newline at end of file\n"


class LineEdit(NamedTuple):
    """Replaces `old[start:end]` with `new[new_start:new_end]`."""

    start: int
    end: int
    new_start: int
    new_end: int


class Hunk(NamedTuple):
    start: int  # zero-based
    new_start: int
    lines: list[tuple[bytes, bytes]]  # (sign, line), where sign is a space, - or +

    def __bytes__(self) -> bytes:
        """Format the hunk as in a unified diff, starting with its @@ header."""
        old_count, new_count = (
            sum(sign != excluded_sign for sign, _ in self.lines) for excluded_sign in (b"+", b"-")
        )
        ranges = self.start + bool(old_count), old_count, self.new_start + bool(new_count), new_count
        body = (
            sign + line + (b"" if line.endswith(b"\n") else _NO_NEWLINE_MARKER) for sign, line in self.lines
        )
        return b"@@ -%d,%d +%d,%d @@\n" % ranges + b"".join(body)


def is_text(data: bytes) -> bool:
    return b"\0" not in data


def split_lines(data: bytes) -> list[bytes]:
    """Split at LF only, as git does, and keep the line endings."""
    *complete_lines, remainder = data.split(b"\n")
    return [line + b"\n" for line in complete_lines] + ([remainder] if remainder else [])


def compute_edits(old: Lines, new: Lines) -> list[LineEdit]:
    return list(_iter_edits(old, new, LineEdit(0, len(old), 0, len(new)), _MAX_DEPTH))


def iter_hunks(old_text: bytes, new_text: bytes, context: int = 3) -> Iterator[Hunk]:
    # Skip the common prefix and suffix first: comparing bytes is much faster than comparing lines.
    start, suffix_length = _measure_common_margins(old_text, new_text, context)
    old, new = (split_lines(text[start : len(text) - suffix_length]) for text in (old_text, new_text))
    line_offset = old_text.count(b"\n", 0, start)
    hunk, position = None, 0
    for edit in compute_edits(old, new):
        if hunk and edit.start - position > 2 * context:
            hunk.lines.extend((b" ", line) for line in old[position : position + context])
            yield hunk
            hunk = None
        if hunk is None:
            position = max(edit.start - context, 0)
            hunk = Hunk(line_offset + position, line_offset + edit.new_start - (edit.start - position), [])
        hunk.lines.extend((b" ", line) for line in old[position : edit.start])
        hunk.lines.extend((b"-", line) for line in old[edit.start : edit.end])
        hunk.lines.extend((b"+", line) for line in new[edit.new_start : edit.new_end])
        position = edit.end
    if hunk:
        hunk.lines.extend((b" ", line) for line in old[position : position + context])
        yield hunk


def merge_texts(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """Apply both sides' changes to `base`. Return None if differing changes overlap or are adjacent."""
    if not all(map(is_text, (base, ours, theirs))):
        return None
    lines = split_lines(base)
    changes = {
        (edit.start, edit.end, b"".join(side[edit.new_start : edit.new_end]))
        for side in map(split_lines, (ours, theirs))
        for edit in compute_edits(lines, side)
    }
    merged: list[bytes] = []
    position = 0
    for start, end, text in sorted(changes):
        if merged and start <= position:
            return None
        merged += [*lines[position:start], text]
        position = end
    return b"".join([*merged, *lines[position:]])


def _measure_common_margins(old: bytes, new: bytes, context: int) -> tuple[int, int]:
    """Return the byte lengths of the common leading and trailing lines, less `context` lines each."""
    max_length = min(len(old), len(new))
    start = _find_common_length(max_length, lambda a, b: old[a:b] == new[a:b])
    start = old.rfind(b"\n", 0, start) + 1
    suffix_length = _find_common_length(
        max_length - start, lambda a, b: old[-b : len(old) - a] == new[-b : len(new) - a]
    )
    end = old.find(b"\n", len(old) - suffix_length) + 1 or len(old)
    for _ in range(context):
        start = old.rfind(b"\n", 0, max(start - 1, 0)) + 1
        end = old.find(b"\n", end) + 1 or len(old)
    return start, len(old) - end


def _find_common_length(limit: int, is_same: Callable[[int, int], bool]) -> int:
    """Binary-search the greatest length up to `limit` over which `is_same(start, end)` is true."""
    length = 0
    while length < limit:
        middle = (length + limit + 1) // 2
        length, limit = (middle, limit) if is_same(length, middle) else (length, middle - 1)
    return length


def _iter_edits(old: Lines, new: Lines, span: LineEdit, remaining_depth: int) -> Iterator[LineEdit]:
    start, end, new_start, new_end = span
    while start < end and new_start < new_end and old[start] == new[new_start]:
        start, new_start = start + 1, new_start + 1
    while start < end and new_start < new_end and old[end - 1] == new[new_end - 1]:
        end, new_end = end - 1, new_end - 1
    if start == end and new_start == new_end:
        return
    left, right = old[start:end], new[new_start:new_end]
    has_common_lines = not set(left).isdisjoint(right)
    if has_common_lines and remaining_depth and (anchors := _find_unique_matches(left, right)):
        index, new_index = start, new_start
        for line, new_line in [*anchors, (len(left), len(right))]:
            yield from _iter_edits(
                old, new, LineEdit(index, start + line, new_index, new_start + new_line), remaining_depth - 1
            )
            index, new_index = start + line + 1, new_start + new_line + 1
    elif has_common_lines and len(left) * len(right) <= _MAX_COMPARISONS:
        for tag, a, b, c, d in difflib.SequenceMatcher(None, left, right).get_opcodes():
            if tag != "equal":
                yield LineEdit(start + a, start + b, new_start + c, new_start + d)
    else:
        yield LineEdit(start, end, new_start, new_end)


def _find_unique_matches(old: Lines, new: Lines) -> list[tuple[int, int]]:
    """Return index pairs for the longest common subsequence of lines that are unique on both sides."""
    old_counts, new_counts = collections.Counter(old), collections.Counter(new)
    new_indexes = {line: index for index, line in enumerate(new) if new_counts[line] == old_counts[line] == 1}
    ends: list[int] = []  # per subsequence length, the lowest index in `new` at which one ends
    matches = []
    for index, line in enumerate(old):
        if (new_index := new_indexes.get(line)) is not None:
            length = bisect.bisect_left(ends, new_index)
            ends[length : length + 1] = [new_index]
            matches.append((length, index, new_index))
    sequence: list[tuple[int, int]] = []
    for length, index, new_index in reversed(matches):
        if length == len(ends) - len(sequence) - 1:
            sequence.append((index, new_index))
    return sequence[::-1]
