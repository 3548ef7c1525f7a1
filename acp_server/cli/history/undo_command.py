"""The code that `undo` and `redo` share: opening the audit log, and printing the result."""

import argparse
import os
from collections.abc import Callable

from acp_server.cli.arguments import CommandParser, UsageError
from acp_server.cli.config import load_config
from acp_server.cli.history import terminal, workspace
from acp_server.cli.history.terminal import BOLD, DIM, YELLOW, style_text
from acp_server.directories import get_config_path
from acp_server.fs import Audit
from acp_server.fs.history import History, UndoResult
from acp_server.session.history import report

_MAX_ROWS = 40


def create_parser(name: str, description: str) -> CommandParser:
    parser = workspace.create_parser(name, description + " Exits with 1 if any path was skipped.")
    parser.add_argument(
        "--audit-log", metavar="FILE", help="append the changes (default: as in the config file)"
    )
    return parser


def run_undo_command(options: argparse.Namespace, action: Callable[[History], UndoResult]) -> int:
    def run_action(history: History) -> int:
        result = action(history)
        if options.json:
            workspace.print_json(result.to_json(history.root))
        else:
            _print_result(result, history.root)
        return 0 if result.complete else 1

    root = workspace.find_root(options)
    return workspace.run_command(root, run_action, _open_audit(options.audit_log, root))


def _open_audit(log_path: str | None, root: str) -> Audit:
    if log_path is None:
        config = load_config(get_config_path(), required=False)
        log_path = config.get_option_values(None, config.find_table_directories([root]), ["audit-log"]).get(
            "audit-log"
        )
    try:
        return Audit(os.path.expanduser(log_path) if log_path else None)
    except OSError as error:
        raise UsageError(f"cannot open the audit log {log_path!r}: {error.strerror}") from None


def _print_result(result: UndoResult, root: str) -> None:
    target = result.target
    description = ", ".join(
        filter(None, [target.agent, terminal.format_time(target.started), terminal.abbreviate_home(root)])
    )
    title = report.get_short_title(target) if result.kind == "undo" else ""
    print(terminal.format_title_line(report.format_headline(result), title, description))
    if result.number is None:  # print all rows, as no entry exists from which to list the rest
        terminal.print_row_batches(report.iter_reverted_rows(result, root))
    else:
        rows, omitted_count = report.truncate_rows(report.iter_reverted_rows(result, root), _MAX_ROWS)
        terminal.print_rows(rows)
        if omitted_count:
            print(
                style_text(
                    f"  and {omitted_count:,} more, which `acp-server history {result.number}` lists", DIM
                )
            )
    if any(report.iter_skipped_rows(result, root)):
        print("\n" + style_text("Not taken back", BOLD))
        terminal.print_row_batches(report.iter_skipped_rows(result, root))
    lines = [style_text(text, YELLOW) for text in result.list_cautions(str)]
    if lines := lines + [
        style_text(text, DIM) for text in report.list_hints(result, terminal.format_command)
    ]:
        print("", *lines, sep="\n")
