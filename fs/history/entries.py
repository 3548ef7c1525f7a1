"""The history's entries (turns, external changes, undos and redos), and the journal that stores them."""

import datetime
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import attrs

from acp_server.fs import to_printable_name
from acp_server.fs.errors import CommandHintError
from acp_server.fs.history.changes import Change, RepositoryChange, format_json_path, iter_changes
from acp_server.fs.history.git_state import GitDifference, MovedRef
from acp_server.fs.history.outside import UNSCANNED
from acp_server.fs.history.store import Database, build_corruption_error
from acp_server.fs.history.trees import DIRECTORY, Snapshot, TreeStore, snapshot_from_json, snapshot_to_json

EntryKind = Literal["turn", "between", "undo", "redo"]
EntryState = Literal["running", "done", "cut_short", "not_recorded"]

_MAX_TEXTS = 500
_MAX_TEXT_LENGTH = 2000
_MAX_SAMPLE_PATHS = 5
_PAGE_SIZE = 200


def truncate_text(text: str | None) -> str | None:
    return text if text is None or len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "..."


def _truncate_texts(texts: Iterable[str]) -> Sequence[str]:
    all_texts = list(texts)
    truncated_texts = [truncate_text(text) or "" for text in all_texts[:_MAX_TEXTS]]
    # A list loaded from the store has one extra element, as it already ends in "(and N more)".
    return (
        truncated_texts + all_texts[-1:]
        if len(all_texts) == _MAX_TEXTS + 1
        else truncated_texts + _format_omitted_count(len(all_texts) - len(truncated_texts))
    )


def _format_omitted_count(count: int) -> list[str]:
    return [f"(and {count:,} more)"] if count else []


@attrs.frozen(kw_only=True)
class TurnReport:
    """A turn's activity other than file changes. `commands` and `files` are unverified agent reports."""

    denials: Sequence[str] = attrs.field(default=(), converter=_truncate_texts)
    hosts_reached: Sequence[str] = attrs.field(default=(), converter=_truncate_texts)
    hosts_denied: Sequence[str] = attrs.field(default=(), converter=_truncate_texts)
    commands: Sequence[str] = attrs.field(default=(), converter=_truncate_texts)
    files: Sequence[str] = attrs.field(default=(), converter=_truncate_texts)


@attrs.define
class ChangeSummary:
    added: int = 0
    modified: int = 0
    deleted: int = 0
    not_recorded: int = 0
    repositories: int = 0
    auto_executed: int = 0
    paths: list[str] = attrs.Factory(list)  # a sample; directories end in a slash
    non_git_repositories: int = 0  # included in `repositories`

    @classmethod
    def from_changes(cls, changes: Iterable[Change | RepositoryChange]) -> ChangeSummary:
        summary = cls()
        for change in changes:
            if isinstance(change, RepositoryChange):
                summary.repositories += 1
                summary.non_git_repositories += not change.is_git
            elif not change.is_incidental:
                if change.exclusion_reason:
                    summary.not_recorded += 1
                elif change.kind == "added":
                    summary.added += 1
                elif change.kind == "deleted":
                    summary.deleted += 1
                else:
                    summary.modified += 1
                summary.auto_executed += bool(change.auto_executed)
                if len(summary.paths) < _MAX_SAMPLE_PATHS:
                    summary.paths.append(change.path + "/" * (change.node.kind == DIRECTORY))
        return summary

    @property
    def files(self) -> int:
        return self.added + self.modified + self.deleted + self.not_recorded

    def __bool__(self) -> bool:
        return bool(self.files or self.repositories)


class OutsideGit(NamedTuple):
    """HEAD at the start and end of a turn, for a git directory outside all roots."""

    git_directory: str
    before: str
    after: str


@attrs.define(kw_only=True)
class HistoryEntry:
    kind: EntryKind
    started: float
    number: int = 0
    state: EntryState = "running"
    ended: float | None = None
    agent: str | None = None
    session: str | None = None
    prompt: str | None = None  # its first line
    report: TurnReport = attrs.Factory(TurnReport)
    overlapped: list[str] = attrs.Factory(list)  # descriptions of concurrent turns
    failure: str | None = None  # the reason that it was not recorded
    summary: ChangeSummary = attrs.Factory(ChangeSummary)
    undone: bool = False
    target: int | None = None  # the entry that this undo or redo reverts
    subject: int | None = None  # the original turn: for a redo, the target's target
    resumes: int | None = None  # for an undo that resumes an interrupted one: the first attempt
    resumed: bool = False  # a later entry resumes this one
    lock_name: str | None = None  # the file name of its `TurnLock`
    in_terminal: bool = False  # such a turn has no end signal, so an undo may end it
    hook_directories: list[str] = attrs.Factory(list)
    outside_git: OutsideGit | None = None
    before: Snapshot = attrs.field(factory=dict, repr=False)
    after: Snapshot = attrs.field(factory=dict, repr=False)
    # The metadata of writable paths outside the roots (see `outside`).
    outside_before: Snapshot = attrs.field(factory=dict, repr=False)
    outside_after: Snapshot = attrs.field(factory=dict, repr=False)

    @classmethod
    def from_external_changes(
        cls, tree_store: TreeStore, before: Snapshot, after: Snapshot, timestamp: float
    ) -> HistoryEntry:
        entry = cls(
            kind="between", state="done", started=timestamp, ended=timestamp, before=before, after=after
        )
        entry.summary = ChangeSummary.from_changes(entry.iter_changes(tree_store))
        return entry

    @property
    def outside_change(self) -> RepositoryChange | None:
        if self.outside_git is None or self.outside_git.before == self.outside_git.after:
            return None
        directory, before, after = self.outside_git
        return RepositoryChange(
            directory, "modified", GitDifference([MovedRef("HEAD", before, after)], False, True, 0)
        )

    def iter_changes(self, tree_store: TreeStore) -> Iterator[Change | RepositoryChange]:
        yield from iter_changes(tree_store, self.before, self.after, self.hook_directories)
        if self.outside_change:
            yield self.outside_change
        yield from self.list_outside_changes(tree_store)

    @property
    def unscanned_paths(self) -> list[str]:
        """The monitored paths that were too large to scan, so that their changes are unknown."""
        after = self.outside_after
        return [path for path, node in self.outside_before.items() if UNSCANNED in (node, after.get(path))]

    def list_outside_changes(self, tree_store: TreeStore) -> Iterator[Change]:
        for root in sorted(self.outside_after.keys() & self.outside_before.keys() - {*self.unscanned_paths}):
            differences = tree_store.iter_differences(
                root, self.outside_before[root], self.outside_after[root]
            )
            yield from (
                change for change in itertools.starmap(Change, differences) if change.exclusion_reason
            )

    def to_json(self, root: str) -> dict[str, Any]:
        summary, report = self.summary, self.report
        return {
            "turn": self.number,
            "kind": self.kind,
            "state": self.state,
            "started": _format_iso_time(self.started),
            "ended": self.ended and _format_iso_time(self.ended),
            "agent": self.agent and to_printable_name(self.agent),
            "session": self.session and to_printable_name(self.session),
            "prompt": self.prompt and to_printable_name(self.prompt),
            "roots": _make_printable(self.before),
            "unscannedPaths": _make_printable(self.unscanned_paths),
            "undone": self.undone,
            "takesBack": self.target,
            "overlapped": _make_printable(self.overlapped),
            "failure": self.failure and to_printable_name(self.failure),
            "summary": {
                "added": summary.added,
                "modified": summary.modified,
                "deleted": summary.deleted,
                "notRecorded": summary.not_recorded,
                "repositories": summary.repositories,
                "runsLater": summary.auto_executed,
                "firstPaths": [format_json_path(path, root) for path in summary.paths],
            },
            "refusals": _make_printable(report.denials),
            "hosts": {
                "reached": _make_printable(report.hosts_reached),
                "refused": _make_printable(report.hosts_denied),
            },
            "reportedByAgent": {
                "commands": _make_printable(report.commands),
                "files": _make_printable(report.files),
            },
        }


def _make_printable(texts: Iterable[str]) -> list[str]:
    return list(map(to_printable_name, texts))


def _format_iso_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="milliseconds")


class Journal:
    """The stored entries, and the head: the latest snapshot of each root."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._sql = database.sql

    def save_entry(self, entry: HistoryEntry) -> HistoryEntry:
        row = entry.number or None, entry.state, json.dumps(_encode_entry(entry))
        entry.number = self._sql.execute("REPLACE INTO entries VALUES (?, ?, ?)", row).lastrowid or 0
        return entry

    def find_entry(self, number: int | None) -> HistoryEntry | None:
        return (
            next(iter(self._select_entries("number = ?", number)), None)
            if number and 0 < number < 2**63
            else None
        )

    def get_entry(self, number: int) -> HistoryEntry:
        if entry := self.find_entry(number):
            return entry
        raise CommandHintError(
            "path_not_found", f"The history has no turn {number}", "`acp-server history` lists them."
        )

    def get_newest_changing_turn(self) -> HistoryEntry:
        for entry in self.iter_newest_first():
            if entry.kind == "turn" and entry.summary:
                return entry
        raise CommandHintError(
            "path_not_found", "No turn has changed anything", "`acp-server history` lists the turns."
        )

    def list_running(self) -> list[HistoryEntry]:
        return self._select_entries("state = ?", "running")

    def list_interrupted(self) -> list[HistoryEntry]:
        return self._select_entries("state = ?", "cut_short")

    def iter_newest_first(self) -> Iterator[HistoryEntry]:
        upper_bound = 2**63 - 1
        while page := self._select_entries(
            f"number < ? ORDER BY number DESC LIMIT {_PAGE_SIZE}", upper_bound
        ):
            yield from page
            upper_bound = page[-1].number

    def list_since(self, number: int) -> list[HistoryEntry]:
        """Return entry `number` and all later entries, oldest first."""
        return self._select_entries("number >= ? ORDER BY number", number)

    def get_oldest(self) -> HistoryEntry | None:
        return next(iter(self._select_entries("number > ? ORDER BY number LIMIT 1", 0)), None)

    def get_head(self) -> Snapshot:
        return snapshot_from_json(json.loads(self._database.get_metadata("head") or "{}"))

    def advance_head(self, snapshot: Snapshot) -> None:
        # The newest roots come first, since `TreeStore.find_node` uses the first root that contains a path.
        self.set_head(
            snapshot | {root: node for root, node in self.get_head().items() if root not in snapshot}
        )

    def set_head(self, snapshot: Snapshot) -> None:
        self._database.set_metadata("head", json.dumps(snapshot_to_json(snapshot)).encode())

    def _select_entries(self, condition: str, value: object) -> list[HistoryEntry]:
        rows = self._sql.execute(f"SELECT number, details FROM entries WHERE {condition}", (value,))
        return [_decode_entry(number, details) for number, details in rows.fetchall()]


def _encode_entry(entry: HistoryEntry) -> dict[str, Any]:
    """The keys are part of the store's format. A key that is added must be optional in `_decode_entry`."""
    report, summary, git = entry.report, entry.summary, entry.outside_git
    details = {
        "kind": entry.kind,
        "started": entry.started,
        "state": entry.state,
        "ended": entry.ended,
        "agent": entry.agent,
        "session": entry.session,
        "prompt": entry.prompt,
        "report": {
            "refusals": report.denials,
            "hosts_reached": report.hosts_reached,
            "hosts_refused": report.hosts_denied,
            "commands": report.commands,
            "files": report.files,
        },
        "overlapped": entry.overlapped,
        "failure": entry.failure,
        "summary": {
            "added": summary.added,
            "modified": summary.modified,
            "deleted": summary.deleted,
            "not_recorded": summary.not_recorded,
            "repositories": summary.repositories,
            "runs_later": summary.auto_executed,
            "paths": summary.paths,
            **({"non_git_repositories": count} if (count := summary.non_git_repositories) else {}),
        },
        "undone": entry.undone,
        "target": entry.target,
        "subject": entry.subject,
        "resumes": entry.resumes,
        "resumed": entry.resumed,
        "claim": entry.lock_name,
        "in_terminal": entry.in_terminal,
        "hook_folders": entry.hook_directories,
        "outside_git": git and [git.git_directory, git.before, git.after],
        "before": snapshot_to_json(entry.before),
        "after": snapshot_to_json(entry.after),
    }
    if entry.outside_before:
        details["outside_before"] = snapshot_to_json(entry.outside_before)
        details["outside_after"] = snapshot_to_json(entry.outside_after)
    return details


def _decode_entry(number: int, encoded: str) -> HistoryEntry:
    try:
        details = json.loads(encoded)
        report, summary, git = details["report"], details["summary"], details.get("outside_git")
        return HistoryEntry(
            number=number,
            kind=details["kind"],
            started=details["started"],
            state=details["state"],
            ended=details["ended"],
            agent=details["agent"],
            session=details["session"],
            prompt=details["prompt"],
            report=TurnReport(
                denials=report["refusals"],
                hosts_reached=report["hosts_reached"],
                hosts_denied=report["hosts_refused"],
                commands=report["commands"],
                files=report["files"],
            ),
            overlapped=details["overlapped"],
            failure=details["failure"],
            summary=ChangeSummary(
                added=summary["added"],
                modified=summary["modified"],
                deleted=summary["deleted"],
                not_recorded=summary["not_recorded"],
                repositories=summary["repositories"],
                auto_executed=summary["runs_later"],
                paths=summary["paths"],
                non_git_repositories=summary.get("non_git_repositories", 0),
            ),
            undone=details["undone"],
            target=details["target"],
            subject=details["subject"],
            resumes=details["resumes"],
            resumed=details["resumed"],
            lock_name=details["claim"],
            in_terminal=details.get("in_terminal", False),
            hook_directories=details.get("hook_folders", []),
            outside_git=git and OutsideGit(git_directory=git[0], before=git[1], after=git[2]),
            before=snapshot_from_json(details["before"]),
            after=snapshot_from_json(details["after"]),
            outside_before=snapshot_from_json(details.get("outside_before", {})),
            outside_after=snapshot_from_json(details.get("outside_after", {})),
        )
    except ValueError, LookupError, TypeError:
        raise build_corruption_error(f"turn {number} cannot be read") from None
