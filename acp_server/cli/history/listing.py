"""`acp-server history`: the list of turns, or one turn in full."""

import argparse
import datetime
import itertools
import os
import shutil
import sys
from collections.abc import Sequence

from acp_server.cli.history import terminal, workspace
from acp_server.cli.history.terminal import BOLD, DIM, GREEN, RED, YELLOW, style_text
from acp_server.fs import diffs, to_printable_name
from acp_server.fs.history import Change, Comparison, History, HistoryEntry
from acp_server.fs.history.access import has_history
from acp_server.fs.history.changes import get_display_path
from acp_server.fs.history.descriptions import format_count
from acp_server.fs.history.trees import FILE
from acp_server.printable import escape_unprintable
from acp_server.session.history import arguments, report

_DESCRIPTION = (
    "Lists what happened in this workspace: each agent's turn, what changed between turns, and each undo."
)
_SIGNS = {"added": "+", "modified": "~", "deleted": "-", "not recorded": "?"}
_DEFAULT_ENTRY_COUNT = 30
_MAX_LINE_COUNT_BYTES = 1024 * 1024


def main(argv: Sequence[str]) -> int:
    parser = workspace.create_parser("history", _DESCRIPTION)
    arguments.add_turn_argument(parser, "show this turn in full")
    parser.add_argument(
        "--all", action="store_true", help=f"list all entries, not only the newest {_DEFAULT_ENTRY_COUNT}"
    )
    parser.add_argument("--forget", action="store_true", help="empty this workspace's history permanently")
    options = parser.parse_args(argv)
    if options.forget and (options.turn or options.json or options.all):
        parser.error("--forget empties the whole history, and can be combined only with --workspace")
    root = workspace.find_root(options)
    if options.forget and options.workspace:  # never an enclosing workspace, since this is irreversible
        root = os.path.realpath(options.workspace)
    return workspace.run_command(root, lambda history: _run_history_command(history, options))


def _run_history_command(history: History, options: argparse.Namespace) -> int:
    display_root = escape_unprintable(terminal.abbreviate_home(history.root))
    if options.forget and has_history(history.root):
        history.forget()
        print(f"The history of {display_root} is forgotten.")
    elif options.turn:
        with history.comparing(options.turn) as comparison:
            if options.json:
                workspace.print_json(comparison.to_json())
            else:
                _print_turn(comparison)
    elif options.json:
        turns = [entry.to_json(history.root) for entry in history.entries()]
        workspace.print_json({"workspace": to_printable_name(history.root), "turns": turns})
    elif entries := history.entries(None if options.all else _DEFAULT_ENTRY_COUNT + 1):
        print(style_text(f"History of {display_root}", BOLD), end="\n\n")
        if len(entries) > _DEFAULT_ENTRY_COUNT and not options.all:
            entries.pop()
            print(style_text("(--all shows the earlier turns)", DIM))
        _print_table(entries[::-1])
    else:
        print(f"No turns are recorded for {display_root}.")
    return 0


def _print_table(entries: Sequence[HistoryEntry]) -> None:
    headers = "TURN", "WHEN", "AGENT", "CHANGES"
    cells = [
        (
            str(entry.number),
            terminal.format_time(entry.started),
            escape_unprintable(entry.agent or "-")[:20],
            " ".join(text for _, text in _list_signed_counts(entry)),
        )
        for entry in entries
    ]
    widths = [max(map(len, column)) for column in zip(headers, *cells, strict=True)]
    print(style_text("  ".join([*map(str.ljust, headers, widths, strict=False), "PROMPT"]), DIM))
    remaining_columns = (
        shutil.get_terminal_size().columns - sum(widths) - 8 if sys.stdout.isatty() else sys.maxsize
    )
    for entry, (number, start_time, agent, changes) in zip(entries, cells, strict=True):
        dim_style = DIM if entry.kind != "turn" or entry.undone else ""
        labels = f"  [{', '.join(entry_labels)}]" if (entry_labels := report.list_labels(entry)) else ""
        title = report.get_short_title(entry, max(remaining_columns - len(labels), 24))
        line = [
            style_text(number.rjust(widths[0]), dim_style or BOLD),
            style_text(f"{start_time:<{widths[1]}}  {agent:<{widths[2]}}", dim_style),
            " ".join(
                style_text(text, dim_style or terminal.VERB_COLORS[verb])
                for verb, text in _list_signed_counts(entry)
            )
            + " " * (widths[3] - len(changes)),
            style_text(title, dim_style) + style_text(labels, YELLOW),
        ]
        print("  ".join(line).rstrip())
    used_verbs = {verb for entry in entries for verb, _ in _list_signed_counts(entry)}
    if legend := ", ".join(f"{sign} {verb}" for verb, sign in _SIGNS.items() if verb in used_verbs):
        print("\n" + style_text(f"Files: {legend}. `acp-server history TURN` shows one in full.", DIM))


def _list_signed_counts(entry: HistoryEntry) -> list[tuple[str, str]]:
    return [
        (verb, _SIGNS.get(verb, "") + text.split()[0]) for verb, text in report.list_counts(entry.summary)
    ]


def _print_turn(comparison: Comparison) -> None:
    entry, turn_report = comparison.entry, comparison.entry.report
    print(terminal.format_heading(entry), end="\n\n")
    started = f"{datetime.datetime.fromtimestamp(entry.started):%Y-%m-%d %H:%M:%S}"
    duration_text = (
        f", for {_format_duration(entry.ended - entry.started)}"
        if entry.ended and entry.state == "done"
        else ""
    )
    fields = {
        "Prompt": entry.prompt if report.get_short_title(entry) != report.get_title(entry) else None,
        "Time": started + duration_text * (entry.kind == "turn"),
        "Session": entry.session,
        "Failure": entry.failure,
    }
    for name, value in (fields | {"Overlap": ", ".join(entry.overlapped)}).items():
        if value:
            print(f"  {style_text(name.ljust(8), DIM)}  {escape_unprintable(value)}")
    _print_changes(comparison)
    sections = {
        "Refused": turn_report.denials,
        "Hosts reached": turn_report.hosts_reached,
        "Hosts refused": turn_report.hosts_denied,
        "Commands, as reported by the agent": turn_report.commands,
        "Files edited, as reported by the agent": [
            get_display_path(path, comparison.root) for path in turn_report.files
        ],
    }
    for name, lines in sections.items():
        if lines:
            print("", style_text(name, BOLD), *(f"  {escape_unprintable(line)}" for line in lines), sep="\n")


def _print_changes(comparison: Comparison) -> None:
    entry, files = comparison.entry, comparison.iter_file_changes()
    # Line counts are computed only for these.
    first_changes = list(itertools.islice(files, terminal.ROW_BATCH_SIZE))
    repositories = list(report.iter_repository_rows(comparison))
    if not first_changes and not repositories:
        unknown = {
            "running": "What it changed is not known yet.",
            "not_recorded": "What it changed is not known.",
        }
        print("\n" + unknown.get(entry.state, "Nothing changed on disk."))
        return
    print(f"\n{style_text('Changed on disk', BOLD)}  {terminal.format_counts(entry)}".rstrip())
    rows = [report.build_change_row(change, comparison.root) for change in first_changes]
    terminal.print_rows(
        rows + repositories, [_format_line_counts(comparison, change) for change in first_changes]
    )
    terminal.print_row_batches(report.build_change_row(change, comparison.root) for change in files)


def _format_line_counts(comparison: Comparison, change: Change) -> str:
    nodes = [node for node in (change.before, change.after) if node]
    if change.hidden or any(node.kind != FILE for node in nodes):
        return ""
    is_small = all(node.size <= _MAX_LINE_COUNT_BYTES for node in nodes)
    if not is_small or (texts := comparison.read_texts(change)) is None:
        return style_text(format_count(change.node.size, "byte"), DIM)
    edits = diffs.compute_edits(*map(diffs.split_lines, texts))
    added, removed = (
        sum(edit.new_end - edit.new_start for edit in edits),
        sum(edit.end - edit.start for edit in edits),
    )
    return " ".join(
        [style_text(f"+{added}", GREEN)] * bool(added) + [style_text(f"-{removed}", RED)] * bool(removed)
    )


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
