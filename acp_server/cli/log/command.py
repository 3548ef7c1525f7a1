"""The options and output of `acp-server log`. Rows are streamed, since there may be millions."""

import argparse
import datetime
import itertools
import json
import re
import signal
import sys
import time
from collections.abc import Iterable, Sequence

import orjson

from acp_server.cli.arguments import CommandParser
from acp_server.cli.log.events import AuditLogReader, LogEvent
from acp_server.cli.log.summary import SummaryRow, summarize_events
from acp_server.printable import escape_unencodable_output, escape_unprintable

_DESCRIPTION = """\
Summarizes an --audit-log: for each session, the files changed, the denied requests with their reasons, the
hosts reached and the files read. WHEN is a date or time (2026-03-01, 2026-03-01T14:30; local unless it
has an offset), or a duration before now (90s, 15m, 2h, 7d)."""
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_ROW_FORMAT = "  {:<7}  {:>5}  {:<19}  {}"
_REASON_INDENT = " " * len(_ROW_FORMAT.format("", "", "", "  "))


def main(arguments: Sequence[str]) -> int:
    options = _parse_arguments(arguments)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # exit silently on a closed pipe, as with `| head`
    escape_unencodable_output()
    log = AuditLogReader(options.file, follow=options.follow)
    events = (event for event in log if _matches_filters(event, options))
    if options.json:
        sys.stdout.writelines(map(_format_json, events))
    elif options.follow:
        _print_events(events)
    else:
        _print_tables(summarize_events(events))
    if log.malformed_count:
        warning = f"skipped {log.malformed_count} malformed line(s), from line {log.first_malformed_line}"
        print(f"acp-server: {warning}", file=sys.stderr)
    return 0


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = CommandParser(
        "acp-server log", usage="acp-server log [OPTION...] FILE", description=_DESCRIPTION
    )
    add_argument = parser.add_argument
    add_argument("file", metavar="FILE", help="the audit log")
    add_argument("--session", metavar="ID", action="append", help="only this session; can be repeated")
    add_argument("--refused", action="store_true", help="only what was refused")
    add_argument(
        "--since", metavar="WHEN", type=_parse_time, default=float("-inf"), help="only from this time on"
    )
    add_argument(
        "--until", metavar="WHEN", type=_parse_time, default=float("inf"), help="only before this time"
    )
    add_argument("--follow", action="store_true", help="print a line for each event, and wait for more")
    add_argument("--json", action="store_true", help="print the events themselves, one JSON object a line")
    return parser.parse_args(arguments)


def _parse_time(text: str) -> float:
    if duration := re.fullmatch(r"(\d{1,9})([smhd])", text):
        return time.time() - int(duration[1]) * _SECONDS_PER_UNIT[duration[2]]
    try:
        return datetime.datetime.fromisoformat(text).timestamp()
    except ValueError, OverflowError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2026-03-01T14:30 or 15m") from None


def _matches_filters(event: LogEvent, options: argparse.Namespace) -> bool:
    return (
        options.since <= event.time < options.until
        and (event.action == "refused" or not options.refused)
        and (not options.session or event.session in options.session)
    )


def _format_json(event: LogEvent) -> str:
    """Format `event` as ASCII, so that it cannot control a terminal.

    orjson is faster, but cannot escape non-ASCII characters or DEL.
    """
    line = orjson.dumps(event.fields).decode()
    if not line.isascii() or "\x7f" in line:
        line = json.dumps(event.fields, separators=(",", ":"))
    return line + "\n"


def _print_events(events: Iterable[LogEvent]) -> None:
    for event in events:
        cells = (
            _format_local_time(event.time),
            event.session or "-",
            f"{event.action:<7}",
            event.path,
            event.reason,
        )
        print(escape_unprintable("  ".join(filter(None, cells))))


def _print_tables(rows: Iterable[SummaryRow]) -> None:
    separator = ""
    for session, session_rows in itertools.groupby(rows, lambda row: row.session):
        print(f"{separator}Session {escape_unprintable(session)}" if session else f"{separator}No session")
        print(_ROW_FORMAT.format("ACTION", "TIMES", "LAST", "PATH"))
        for row in session_rows:
            print(
                _ROW_FORMAT.format(
                    row.action,
                    row.event_count,
                    _format_local_time(row.last_time),
                    escape_unprintable(row.path),
                )
            )
            if row.reason:
                print(_REASON_INDENT + escape_unprintable(row.reason))
        separator = "\n"
    if not separator:
        print("No events.")


def _format_local_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))
