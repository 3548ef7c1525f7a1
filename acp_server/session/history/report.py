"""Describes a turn or an undo as rows and sentences, which the terminal and the chat then render.

Rows contain paths and other untrusted text, which the renderer must escape. Sentences contain only trusted
text.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from acp_server.fs.history import Change, ChangeSummary, Comparison, HistoryEntry, UndoResult, descriptions
from acp_server.fs.history.changes import get_display_path
from acp_server.fs.history.plan import SkippedPath
from acp_server.fs.history.trees import DIRECTORY
from acp_server.fs.history.undo_result import RevertedRepository

CommandFormatter = Callable[[str], str]  # formats a command name as the user must type it

# {exclusion} is the parenthesized reason that the path is not recorded, or empty.
_SKIP_REASON_TEXTS = {
    "changed_since": "it has changed since",
    "in_the_way": "what is there now is not recorded{exclusion}, so move it away first",
    "in_use": "a running program has it open, so stop that first",
    "git_outside": "the git directory is outside the workspace, and is not recorded",
    "inseparable": "it is restored only together with metadata that was skipped",
    "only_copy": "it may be the only copy of a hidden file that the turn moved",
    "not_recorded": "it was not recorded{exclusion}",
    "made_by_a_tool": "it was not recorded{exclusion}, and its tool can make it again",
    "stays": "it is new, but not recorded{exclusion}, so it is not deleted",
    "displaced": (
        "it replaced a restored path and is not recorded{exclusion}, so it is kept under this name"
    ),
}
_ACTION_TEXTS = {"merged": "the later edits are kept", "moved": "back from where the turn put it"}
_MAX_TITLE_LENGTH = 80
_HARMLESS_REASONS = ("made_by_a_tool", "stays", "displaced")


class ReportRow(NamedTuple):
    verb: str
    path: str
    annotations: list[str]
    details: tuple[str, ...] = ()  # one line each


def get_title(entry: HistoryEntry) -> str:
    """Return the prompt of a turn, or a description of any other entry."""
    if entry.kind == "turn":
        return entry.prompt or ""
    if entry.kind == "between":
        return "Changes between turns"
    return f"{entry.kind.capitalize()} of turn {entry.subject}"


def get_short_title(entry: HistoryEntry, max_length: int = _MAX_TITLE_LENGTH) -> str:
    text = get_title(entry)
    return text if len(text) <= max_length else text[: max_length - 3] + "..."


def list_labels(entry: HistoryEntry) -> list[str]:
    conditions = {
        "end not recorded" if entry.failure else "running": entry.state == "running",
        "cut short": entry.state == "cut_short",
        "not recorded": entry.state == "not_recorded",
        "redone" if entry.kind == "undo" else "undone": entry.undone,
        "overlapped": entry.overlapped,
        "outside changes unknown": entry.unscanned_paths,
        f"{len(entry.report.denials)} refused": entry.report.denials,
        f"{entry.summary.auto_executed} will run later": entry.summary.auto_executed and entry.kind == "turn",
    }
    return [label for label, applies in conditions.items() if applies]


def list_counts(summary: ChangeSummary) -> list[tuple[str, str]]:
    """Return a (verb, label) pair for each nonzero count in `summary`."""
    numbers = {"added": summary.added, "modified": summary.modified, "deleted": summary.deleted}
    numbers["not recorded"] = summary.not_recorded
    counts = [(verb, f"{number:,} {verb}") for verb, number in numbers.items() if number]
    counts += [("git", "git")] * (summary.repositories > summary.non_git_repositories)
    return counts + [("git", "repository")] * bool(summary.non_git_repositories)


def build_change_row(change: Change, root: str) -> ReportRow:
    path = get_display_path(change.path, root) + "/" * (change.node.kind == DIRECTORY)
    return ReportRow(change.kind, path, descriptions.list_annotations(change))


def iter_repository_rows(comparison: Comparison) -> Iterator[ReportRow]:
    for change in comparison.list_repository_changes():
        path = get_display_path(change.path, comparison.root) + "/"
        if change.kind == "modified" and not change.is_git:
            yield ReportRow("modified", path, ["version control metadata"])
        elif change.kind == "modified":
            yield ReportRow("git", path, [], tuple(descriptions.describe_repository_change(change)))
        else:
            yield ReportRow(change.kind, path, ["the whole repository"])


def format_headline(result: UndoResult) -> str:
    target = result.target
    target_text = f"the undo of turn {target.subject}" if result.kind == "redo" else f"turn {target.number}"
    if not result.files and all(item.action == "held" for item in result.repositories):
        if result.complete and not result.skipped:
            subject = "What you named" if result.has_selected_paths else "All"
            return f"{subject} is already as it was before {target_text}"
        if not any(item.object_file_count for item in result.repositories):
            return f"Nothing of {target_text} {'would be' if result.dry_run else 'was'} taken back"
    qualifier = "" if result.complete and not result.has_selected_paths else "part of "
    return f"{'Would take' if result.dry_run else 'Took'} back {qualifier}{target_text}"


def iter_reverted_rows(result: UndoResult, root: str) -> Iterator[ReportRow]:
    yield from (_build_repository_row(item, root) for item in result.repositories if item.action != "held")
    for item in result.files:
        annotations = [_ACTION_TEXTS[item.action]] if item.action in _ACTION_TEXTS else []
        yield ReportRow(item.action, get_display_path(item.path, root) + "/" * item.is_directory, annotations)


def iter_skipped_rows(result: UndoResult, root: str) -> Iterator[ReportRow]:
    """Yield a row for each skipped path, most severe first."""
    yield from (_build_repository_row(item, root) for item in result.repositories if item.action == "held")
    yield from (
        _build_skipped_row(item, root) for item in result.skipped if item.reason not in _HARMLESS_REASONS
    )
    harmless = [item for item in result.skipped if item.reason in _HARMLESS_REASONS]
    yield from (_build_skipped_row(item, root) for item in harmless if item.detail != "cache")
    # Any test run creates dozens of caches.
    if caches := [item for item in harmless if item.detail == "cache"]:
        suffix = f" (the same goes for {len(caches) - 1:,} more)" if len(caches) > 1 else ""
        yield ReportRow("left", get_display_path(caches[0].path, root), [f"caches are not recorded{suffix}"])


def truncate_rows(rows: Iterator[ReportRow], count: int) -> tuple[list[ReportRow], int]:
    """Return the first `count` rows, and the number of remaining rows."""
    return list(itertools.islice(rows, count)), sum(1 for _ in rows)


def list_hints(result: UndoResult, format_command: CommandFormatter) -> list[str]:
    hints = []
    retry_command = "redo" if result.kind == "redo" else f"undo {result.target.number}"
    has_retained_repository = any(item.action == "held" for item in result.repositories)
    if has_retained_repository or "changed_since" in result.skip_reasons:
        hints.append(
            f"`{format_command(retry_command + ' --force')}` takes the old version. "
            "The history keeps what it replaces."
        )
    if result.skip_reasons & {"failed", "in_use"}:
        hints.append(f"Fix the cause, then run `{format_command(retry_command)}` to finish.")
    if "not_recorded" in result.skip_reasons and any(item.action == "removed" for item in result.files):
        hints.append("If the turn packed or converted what is lost, look among the removed files.")
    if not result.is_final and result.kind == "undo" and not result.dry_run:
        hints.append("The turn does not count as undone yet. To undo an earlier one, give its number.")
    if result.number and result.kind == "undo" and (result.files or result.repositories):
        hints.append(f"`{format_command('redo')}` reverses this.")
    return hints


def _build_skipped_row(skipped: SkippedPath, root: str) -> ReportRow:
    if skipped.reason == "failed":
        return ReportRow("failed", get_display_path(skipped.path, root), [], (skipped.detail or "",))
    if skipped.reason == "outside":
        annotation = f"{skipped.detail} outside the workspace, where nothing is recorded"
        return ReportRow(
            "left", skipped.path, [descriptions.UNSCANNED if skipped.detail == "unknown" else annotation]
        )
    if skipped.reason == "git_outside":
        return ReportRow(
            "left", skipped.path + "/", [_SKIP_REASON_TEXTS[skipped.reason]], (skipped.detail or "",)
        )
    exclusion = f" ({descriptions.NOT_RECORDED[skipped.detail]})" if skipped.detail else ""
    reason_text = _SKIP_REASON_TEXTS[skipped.reason].format(exclusion=exclusion)
    return ReportRow(
        "lost" if skipped.reason == "not_recorded" else "left",
        get_display_path(skipped.path, root),
        [reason_text],
    )


def _build_repository_row(repository: RevertedRepository, root: str) -> ReportRow:
    path, format_name, format_value = (
        get_display_path(repository.path, root) + "/",
        descriptions.format_ref_name,
        descriptions.format_ref_value,
    )
    if repository.action == "removed":
        return ReportRow("removed", path, ["the whole repository"])
    if repository.action == "held":
        annotations = ["a ref has moved or something was staged since"]
        if repository.object_file_count:
            annotations.append("only the missing objects are back")
        lines = [
            f"{format_name(ref)} was {format_value(before)}, and is {format_value(after)}"
            for ref, before, after in repository.refs
        ]
        return ReportRow("left", path, annotations, tuple(lines))
    lines = [
        f"{format_name(ref)} back at {format_value(before)}"
        if before
        else f"{format_name(ref)} removed, was {format_value(after)}"
        for ref, before, after in repository.refs
    ]
    return ReportRow("restored", path, [], tuple(descriptions.truncate_ref_lines(lines)))
