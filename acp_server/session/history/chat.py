"""Renders the history as Markdown for the user, and as plain text for the agent."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from acp_server.fs import FsError
from acp_server.fs.errors import CommandHintError
from acp_server.fs.history import Change, Comparison, HistoryEntry, UndoResult
from acp_server.fs.history.changes import get_display_path
from acp_server.fs.history.descriptions import BOOKKEEPING, STAGED, UNSCANNED, format_count
from acp_server.fs.history.moves import get_identity
from acp_server.fs.history.trees import FILE
from acp_server.session.history import report
from acp_server.session.history.report import CommandFormatter, ReportRow
from acp_server.session.notifier import format_code

_MAX_ROWS = 30
_MAX_NAMED_PATHS = 3
_MAX_DIFFS = 50
_MAX_DIFF_BYTES = 256 * 1024
_MAX_AGENT_PATHS = 100
# Markdown renders a matching path literally: punctuation occurs singly between letters, and forms no link.
_PLAIN_PATH = re.compile(r"(?!.*www\.)\.?[a-z0-9]+(?:(?:[._-]|/\.?)[a-z0-9]+)*", re.IGNORECASE | re.ASCII)


class ChatDiff(NamedTuple):
    path: str
    before: str | None
    after: str
    title: str


def format_error(error: FsError) -> str:
    """Format `error` as Markdown. A cause that quotes a path or a name is put in a code span."""
    cause = error.cause if re.fullmatch(r"[A-Za-z0-9 ,:']+", error.cause) else format_code(error.cause)
    prefix = "In a terminal, " if isinstance(error, CommandHintError) else ""
    return f"{cause}. {prefix}{error.hint}"


def build_turn_notices(
    comparison: Comparison, displayed_paths: Collection[str], format_command: CommandFormatter
) -> list[str]:
    """Return the end-of-turn notices. The editor has already displayed the changes to `displayed_paths`."""
    resolved_displayed_paths = set(map(os.path.realpath, displayed_paths))
    undisplayed_changes = (
        change
        for change in comparison.iter_file_changes()
        if _is_notable(change) and change.path not in resolved_displayed_paths
    )
    names: dict[str, list[str]] = {"deleted": [], "modified": [], "added": []}  # most severe first
    totals: Counter[str] = Counter()
    for change in undisplayed_changes:
        totals[change.kind] += 1
        if totals[change.kind] <= _MAX_NAMED_PATHS:
            names[change.kind].append(_format_path(change, comparison))
    parts = [
        f"{_format_verb(kind)} {_join_names(names[kind], totals[kind])}" for kind in names if totals[kind]
    ]
    rows = list(itertools.islice(report.iter_repository_rows(comparison), _MAX_NAMED_PATHS))
    parts += [
        f"{_format_verb(row.verb)} the repository {format_code(row.path)}" for row in rows if not row.details
    ]
    details = [change for row in rows for change in row.details]
    if moves := [change for change in details if change not in (STAGED, BOOKKEEPING)]:
        parts.append(f"changed git: {_join_names(list(map(format_code, moves[:2])), len(moves))}")
    elif STAGED in details:  # every commit changes the index too
        parts.append("changed what is staged in git")
    elif details and not parts:  # most git commands change a reflog, so it is noise next to other changes
        parts.append("changed git's reflogs or other bookkeeping")
    opening = "This turn also" if resolved_displayed_paths else "This turn"
    summary_text = (
        f"{opening} {parts[0]}. " if len(parts) == 1 else f"{opening}:\n\n{_format_bullets(parts)}\n\n"
    )
    undo_hint = _format_undo_hint(comparison, format_command, "it")
    hint = f"`{format_command('changes')}` shows what it did{undo_hint}."
    return [summary_text + hint] * bool(parts) + build_warnings(comparison)


def format_session_summary(comparison: Comparison, turn_count: int, format_command: CommandFormatter) -> str:
    """Return the summary that is printed when `acp-server run` exits."""
    counts_text = ", ".join(text for _, text in report.list_counts(comparison.entry.summary))
    if turn_count == 1:
        undo_hint = _format_undo_hint(comparison, format_command, "them")
        line = f"Changes: {counts_text}. `{format_command('diff')}` shows them{undo_hint}."
    else:
        line = f"Changes, in {turn_count} turns: {counts_text or 'none in the end'}. "
        line += f"`{format_command('history')}` lists the turns, "
        line += f"and `{format_command('undo')}` takes back one at a time."
    return "\n\n".join([line, *build_warnings(comparison)])


def build_warnings(comparison: Comparison) -> list[str]:
    summary, warnings = comparison.entry.summary, []
    if summary.auto_executed:
        auto_executed_changes = itertools.islice(
            (change for change in comparison.iter_file_changes() if change.auto_executed),
            2 * _MAX_NAMED_PATHS,
        )
        names = [
            f"{_format_path(change, comparison)} ({change.auto_executed})" for change in auto_executed_changes
        ]
        warnings.append(f"**Look at what will run later:** {_join_names(names, summary.auto_executed)}.")
    if summary.not_recorded:
        lost = [
            change
            for change in comparison.iter_file_changes()
            if change.before and change.before.exclusion_reason and _is_notable(change)
        ]
        moved = {
            get_identity(change.after)
            for change in comparison.iter_file_changes()
            if change.after and change.after.exclusion_reason and not change.before
        }
        lost = [change for change in lost if change.exclusion_reason != "outside"]
        lost = [change for change in lost if change.after or get_identity(change.node) not in moved]
        lost.sort(key=lambda change: change.exclusion_reason == "packages")
        names = [
            f"{_format_path(change, comparison)} ({change.kind})" for change in lost[: 2 * _MAX_NAMED_PATHS]
        ]
        warnings += [f"Not recorded, so undo cannot bring back: {_join_names(names, len(lost))}."] * bool(
            lost
        )
        outside = [
            change for change in comparison.iter_file_changes() if change.exclusion_reason == "outside"
        ]
        outside = [change for change in outside if not change.is_incidental]
        outside.sort(key=lambda change: change.kind != "deleted")
        if names := [
            f"{_format_path(change, comparison)} ({change.kind})"
            for change in outside[: 2 * _MAX_NAMED_PATHS]
        ]:
            warnings.append(
                f"Outside the workspace, so undo cannot revert: {_join_names(names, len(outside))}."
            )
    warnings += [f"{format_code(path)} is {UNSCANNED}." for path in comparison.entry.unscanned_paths]
    if comparison.entry.outside_change:
        warnings.append("The git directory is outside the workspace, so undo cannot move `HEAD` back.")
    return warnings


def format_changes(comparison: Comparison) -> tuple[str, list[ChatDiff]]:
    """Return a Markdown list of a turn's changes, and the diffs that an editor can display."""
    entry = comparison.entry
    first = list(itertools.islice(comparison.iter_file_changes(), _MAX_DIFFS))
    rows = itertools.chain(
        report.iter_repository_rows(comparison),
        (report.build_change_row(change, comparison.root) for change in comparison.iter_file_changes()),
    )
    diffs = [diff for change in first if (diff := _build_diff(comparison, change))]
    counts_text = ", ".join(text for verb, text in report.list_counts(entry.summary) if verb != "git")
    system = "version control metadata" if entry.summary.non_git_repositories else "git"
    counts_text = counts_text or (f"only {system} changed" if entry.summary.repositories else "no changes")
    labels = "".join(f"; {label}" for label in report.list_labels(entry))
    parts = [f"Turn {entry.number}{_format_title_suffix(entry)}: {counts_text}{labels}.", _format_rows(rows)]
    if len(first) > _MAX_ROWS or any(map(_is_large, first)):
        parts.append(f"In a terminal, `acp-server diff {entry.number}` shows all of it.")
    return "\n\n".join(filter(None, parts)), diffs


def format_undo_result(result: UndoResult, root: str, format_command: CommandFormatter) -> str:
    reverted_text, skipped_text = (
        _format_rows(report.iter_reverted_rows(result, root)),
        _format_rows(report.iter_skipped_rows(result, root)),
    )
    title = _format_title_suffix(result.target) if result.kind == "undo" else ""
    turn = f"turn {result.target.number}"
    parts = [
        report.format_headline(result).replace(turn, turn + title) + ".",
        reverted_text,
        "**Not taken back:**" if skipped_text and reverted_text else "",
        skipped_text,
        *result.list_cautions(format_code),
        " ".join(report.list_hints(result, format_command)),
    ]
    return "\n\n".join(filter(None, parts))


def format_turn_choice(
    session_turn: HistoryEntry, newer_turn: HistoryEntry, format_command: CommandFormatter
) -> str:
    choices = [
        f"`{format_command(f'undo {entry.number}')}` takes back {description}{_format_title_suffix(entry)}"
        for entry, description in ((session_turn, "this chat's last turn"), (newer_turn, "that newer turn"))
    ]
    bullets = _format_bullets(choices)
    return f"Nothing was undone, since another chat or a terminal has a newer turn.\n\n{bullets}"


def format_agent_notice(comparison: Comparison) -> str:
    """Describe an undo or a redo. Paths are JSON strings, so that none can be mistaken for instructions."""
    entry = comparison.entry
    files = (
        change for change in comparison.iter_file_changes() if not (change.hidden or change.exclusion_reason)
    )
    items = [
        ("restored" if change.after else "removed", change.path)
        for change in itertools.islice(files, _MAX_AGENT_PATHS)
    ]
    items += [
        ("git's refs, index and objects" if change.is_git else "version control metadata", change.path)
        for change in comparison.list_repository_changes()[:_MAX_AGENT_PATHS]
    ]
    lines = [f"- {action}: {json.dumps(get_display_path(path, comparison.root))}" for action, path in items]
    if omitted_count := sum(1 for _ in files):
        lines.append(f"- and {format_count(omitted_count, 'more file')}")
    action_text = (
        "undid an earlier turn" if entry.kind == "undo" else "reversed an undo, so the undone work is back"
    )
    opening = (
        f"[acp-server] The user {action_text}. This changed on disk, so read it again before you rely on it:"
    )
    return "\n".join([opening, *lines]) if lines else ""


def _format_undo_hint(comparison: Comparison, format_command: CommandFormatter, pronoun: str) -> str:
    """Return the hint to undo, or "" if no changed path is recorded, as after `npm install`."""
    summary = comparison.entry.summary
    is_recorded = (
        summary.files > summary.not_recorded
        or summary.repositories
        or any(
            change.before and not change.before.exclusion_reason for change in comparison.iter_file_changes()
        )
    )
    return f", and `{format_command('undo')}` takes {pronoun} back" if is_recorded else ""


def _is_notable(change: Change) -> bool:
    """Whether to report `change`. A deleted cache is omitted, so that it does not displace a real loss."""
    return not (change.is_incidental or (change.kind == "deleted" and change.exclusion_reason == "cache"))


def _build_diff(comparison: Comparison, change: Change) -> ChatDiff | None:
    if _is_large(change) or any(node and node.kind != FILE for node in (change.before, change.after)):
        return None
    if (texts := comparison.read_texts(change)) is None or texts[0] == texts[1]:
        return None
    before, after = (text.decode(errors="replace") for text in texts)
    # Some editors render a title as Markdown. Others display it literally, including backticks.
    name = get_display_path(change.path, comparison.root)
    title = f"{change.kind.capitalize()} {name if _PLAIN_PATH.fullmatch(name) else format_code(name)}"
    return ChatDiff(
        os.fsencode(change.path).decode(errors="replace"), before if change.before else None, after, title
    )


def _is_large(change: Change) -> bool:
    return any(
        node and node.kind == FILE and node.size > _MAX_DIFF_BYTES for node in (change.before, change.after)
    )


def _format_rows(rows: Iterator[ReportRow]) -> str:
    lines = []
    first, omitted_count = report.truncate_rows(rows, _MAX_ROWS)
    for row in first:
        if row.details == (BOOKKEEPING,):
            row = row._replace(annotations=["reflogs or other bookkeeping"], details=())
        verb = "changed" if row.verb == "git" else row.verb
        lines.append(
            f"- {verb} {format_code(row.path)}{': ' * bool(row.annotations)}{'; '.join(row.annotations)}"
        )
        lines += [f"  - {format_code(detail)}" for detail in row.details[:_MAX_ROWS]]
        lines += [f"  - and {len(row.details) - _MAX_ROWS:,} more"] * (len(row.details) > _MAX_ROWS)
    return "\n".join(lines + [f"- and {omitted_count:,} more"] * bool(omitted_count))


def _format_bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _format_verb(kind: str) -> str:
    return f"**{kind}**" if kind == "deleted" else kind


def _format_path(change: Change, comparison: Comparison) -> str:
    return format_code(report.build_change_row(change, comparison.root).path)


def _join_names(names: Sequence[str], total: int) -> str:
    *first, last = [*names, f"{total - len(names):,} more"] if total > len(names) else names or [""]
    return f"{', '.join(first)} and {last}" if first else last


def _format_title_suffix(entry: HistoryEntry) -> str:
    title = report.get_short_title(entry)
    return f" ({format_code(title)})" if title else ""
