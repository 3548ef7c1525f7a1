"""`acp-server diff`: a turn's changes, to read in a terminal or as a patch."""

import itertools
import sys
from collections.abc import Iterator, Sequence

from acp_server.cli.history import terminal, workspace
from acp_server.cli.history.terminal import BOLD, DIM, GREEN, RED, style_text
from acp_server.fs.diffs import Hunk, iter_hunks
from acp_server.fs.history import Change, Comparison, History
from acp_server.fs.history.descriptions import format_count
from acp_server.fs.history.patch import generate_patch
from acp_server.fs.history.trees import FILE, LINK
from acp_server.session.history import arguments, report

_DESCRIPTION = (
    "Shows what a turn changed: in colour on a terminal, and otherwise as a patch that `git apply` takes."
)
_SIGN_COLORS = {b"-": RED, b"+": GREEN, b" ": ""}
_REVERSE_VIDEO = "7"


def main(argv: Sequence[str]) -> int:
    parser = workspace.create_parser("diff", _DESCRIPTION, with_json=False)
    arguments.add_turn_argument(parser, "default: the newest agent's turn that changed something")
    options = parser.parse_args(argv)
    return workspace.run_command(
        workspace.find_root(options), lambda history: _print_diff(history, options.turn)
    )


def _print_diff(history: History, turn: int | None) -> int:
    history.end_if_idle(turn)  # otherwise the diff would be of an earlier turn than `undo` reverts
    with history.comparing(turn) as comparison:
        comparison.require_recorded()
        if not sys.stdout.isatty():
            sys.stdout.buffer.writelines(generate_patch(comparison))
            return 0
        print(terminal.format_heading(comparison.entry))
        print(terminal.format_counts(comparison.entry) or "Nothing changed on disk.")
        if rows := list(report.iter_repository_rows(comparison)):
            print()
            terminal.print_rows(rows)
        for change in comparison.iter_file_changes():
            _print_file(comparison, change)
    return 0


def _print_file(comparison: Comparison, change: Change) -> None:
    row, texts = report.build_change_row(change, comparison.root), comparison.read_texts(change)
    sides = [node for node in (change.before, change.after) if node]
    if texts is None and not change.hidden and change.node.kind == FILE:
        row.annotations.append(format_count(change.node.size, "byte"))
    elif all(node.kind == LINK for node in sides):
        row.annotations.append("a link")
    verb = style_text(row.verb, terminal.VERB_COLORS[row.verb])
    print(f"\n{style_text(row.path, BOLD)}  {verb}  {terminal.format_annotations(row.annotations)}".rstrip())
    if texts:
        width = len(str(max(text.count(b"\n") for text in texts) + 1))
        for index, hunk in enumerate(iter_hunks(*texts)):
            if index:
                print(style_text("...".rjust(2 * width + 2), DIM))
            print(*_format_hunk_lines(hunk, width, any(node.kind == LINK for node in sides)), sep="\n")


def _format_hunk_lines(hunk: Hunk, width: int, is_link: bool) -> Iterator[str]:
    old_numbers, new_numbers = itertools.count(hunk.start + 1), itertools.count(hunk.new_start + 1)
    texts = [_decode_line(line, is_link) for _, line in hunk.lines]
    paired_indexes = dict(_pair_replaced_lines(hunk))
    for index, (sign, _) in enumerate(hunk.lines):
        before_number, after_number = (
            "" if sign == b"+" else next(old_numbers),
            "" if sign == b"-" else next(new_numbers),
        )
        color, text = _SIGN_COLORS[sign], texts[index]
        start, end = (
            _find_differing_range(text, texts[paired_indexes[index]]) if index in paired_indexes else (0, 0)
        )
        segments = (
            (f"{sign.decode()} {text[:start]}", color),
            (text[start:end], f"{color};{_REVERSE_VIDEO}"),
            (text[end:], color),
        )
        yield style_text(f" {before_number:>{width}} {after_number:>{width}} ", DIM) + "".join(
            itertools.starmap(style_text, segments)
        )


def _decode_line(line: bytes, is_link: bool) -> str:
    """Decode `line`. A carriage return is retained and displayed escaped, as it may be the only change."""
    ending = "" if line.endswith(b"\n") or is_link else "  (no line end)"
    return line.removesuffix(b"\n").decode(errors="backslashreplace").expandtabs(4) + ending


def _pair_replaced_lines(hunk: Hunk) -> Iterator[tuple[int, int]]:
    """Pair the indexes of removed and added lines, where a run is replaced by one of equal length."""
    runs = [
        (sign, [index for index, _ in run])
        for sign, run in itertools.groupby(enumerate(hunk.lines), lambda indexed_line: indexed_line[1][0])
    ]
    for (sign, removed_indexes), (next_sign, added_indexes) in itertools.pairwise(runs):
        if (sign, next_sign) == (b"-", b"+") and len(removed_indexes) == len(added_indexes):
            yield from zip(removed_indexes + added_indexes, added_indexes + removed_indexes, strict=True)


def _find_differing_range(text: str, second: str) -> tuple[int, int]:
    """Return the start and end of the part of `text` that differs, or (0, 0) if little is in common."""
    start = _get_common_prefix_length(text, second)
    suffix_length = _get_common_prefix_length(text[start:][::-1], second[start:][::-1])
    common_length = len(text[:start].lstrip()) + suffix_length
    return (
        (start, len(text) - suffix_length)
        if 3 * common_length >= max(len(text.lstrip()), len(second.lstrip()))
        else (0, 0)
    )


def _get_common_prefix_length(first: str, second: str) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, first, second, strict=False)))
