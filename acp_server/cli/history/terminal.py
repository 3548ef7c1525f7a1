"""Formats the history for a terminal, and escapes all untrusted text."""

import datetime
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence

from acp_server.fs.history import HistoryEntry
from acp_server.printable import escape_unprintable
from acp_server.session.history import report
from acp_server.session.history.report import ReportRow

BOLD, DIM, RED, GREEN, YELLOW, BLUE, CYAN = "1", "2", "31", "32", "33", "34", "36"

VERB_COLORS = {
    **dict.fromkeys(("added", "restored", "moved"), GREEN),
    **dict.fromkeys(("deleted", "removed", "lost", "failed"), RED),
    **dict.fromkeys(("modified", "merged", "left"), YELLOW),
    "not recorded": DIM,
    "git": BLUE,
}

ROW_BATCH_SIZE = 300

_VERB_WIDTH = len("modified")
_MAX_PATH_COLUMN_WIDTH = 56


def style_text(text: str, style: str) -> str:
    """Escape `text`, and apply the SGR `style` if stdout is a terminal and NO_COLOR is unset."""
    text = escape_unprintable(text)
    if text and style and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        return f"\x1b[{style}m{text}\x1b[m"
    return text


def format_time(seconds: float) -> str:
    local_time = datetime.datetime.fromtimestamp(seconds)
    return (
        f"{local_time:%H:%M}" if local_time.date() == datetime.date.today() else f"{local_time:%b %d %H:%M}"
    )


def format_command(command: str) -> str:
    return f"acp-server {command}"


def abbreviate_home(path: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    return "~" + path[len(home) :] if home and path.startswith(home + "/") else path


def format_heading(entry: HistoryEntry) -> str:
    description = ", ".join(
        filter(None, [entry.agent, format_time(entry.started), *report.list_labels(entry)])
    )
    return format_title_line(f"Turn {entry.number}", report.get_short_title(entry), description)


def format_title_line(headline: str, title: str, description: str) -> str:
    return "  ".join(
        filter(None, [style_text(headline, BOLD), style_text(title, ""), style_text(f"({description})", DIM)])
    )


def format_counts(entry: HistoryEntry) -> str:
    return ", ".join(style_text(text, VERB_COLORS[verb]) for verb, text in report.list_counts(entry.summary))


def format_annotations(texts: Iterable[str]) -> str:
    return "; ".join(
        style_text(text, f"{BOLD};{YELLOW}" if text.startswith("runs later") else DIM) for text in texts
    )


def print_row_batches(rows: Iterator[ReportRow]) -> None:
    while batch := list(itertools.islice(rows, ROW_BATCH_SIZE)):
        print_rows(batch)


def print_rows(rows: Sequence[ReportRow], prefixes: Sequence[str] = ()) -> None:
    """Print `rows`. Each of `prefixes` is already formatted, and precedes its row's annotations."""
    width = min(max((len(escape_unprintable(row.path)) for row in rows), default=0), _MAX_PATH_COLUMN_WIDTH)
    for index, row in enumerate(rows):
        verb = style_text(row.verb.ljust(_VERB_WIDTH), VERB_COLORS[row.verb])
        trailing_text = "  ".join(
            filter(None, [*prefixes[index : index + 1], format_annotations(row.annotations)])
        )
        print(
            f"  {verb}  {escape_unprintable(row.path).ljust(width if trailing_text else 0)}"
            f"{'  ' * bool(trailing_text)}{trailing_text}"
        )
        for detail in row.details:
            print(" " * (_VERB_WIDTH + 6) + escape_unprintable(detail))
