"""The keys of history format 1, which must not follow a renamed field."""

import json

from acp_server.fs.history import ChangeSummary, TurnReport
from acp_server.fs.history.entries import Journal
from acp_server.fs.history.scope import SnapshotScope
from acp_server.fs.history.store import HistoryStore

ENTRY_DETAILS = {
    "kind": "undo",
    "started": 1.5,
    "state": "cut_short",
    "ended": 2.5,
    "agent": "agent",
    "session": "session",
    "prompt": "prompt",
    "report": {
        "refusals": ["a"],
        "hosts_reached": ["b"],
        "hosts_refused": ["c"],
        "commands": ["d"],
        "files": ["e"],
    },
    "overlapped": ["turn 9"],
    "failure": "failure",
    "summary": {
        "added": 1,
        "modified": 2,
        "deleted": 3,
        "not_recorded": 4,
        "repositories": 5,
        "runs_later": 6,
        "paths": ["/workspace/a"],
    },
    "undone": True,
    "target": 7,
    "subject": 8,
    "resumes": 9,
    "resumed": False,
    "claim": "claim",
    "in_terminal": True,
    "hook_folders": ["/workspace/hooks"],
    "outside_git": ["/.git", "old", "new"],
    "before": {"/workspace": None},
    "after": {"/workspace": "0101ed0000" + "00" * 8 + "ab" * 32},
}


def test_entry_round_trips_with_format_1_keys(tmp_path):
    with HistoryStore(str(tmp_path / "store")).open_for_writing() as database:
        database.sql.execute("INSERT INTO entries VALUES (1, 'cut_short', ?)", [json.dumps(ENTRY_DETAILS)])
        entry = Journal(database).get_entry(1)
        assert entry.summary == ChangeSummary(1, 2, 3, 4, 5, 6, ["/workspace/a"])
        assert entry.report == TurnReport(
            denials=["a"], hosts_reached=["b"], hosts_denied=["c"], commands=["d"], files=["e"]
        )
        Journal(database).save_entry(entry)
        (stored,) = database.sql.execute("SELECT details FROM entries").fetchone()
    assert json.loads(stored) == ENTRY_DETAILS


def test_scope_round_trips_with_format_1_keys():
    stored = (
        b'{"hide": ["a"], "hide_secrets": true, "anchors": ["/b"], "skipped": ["/c"], '
        b'"keeps_hidden": false, "git_folders": ["/d"]}'
    )
    scope = SnapshotScope.decode(stored)
    assert scope == SnapshotScope(["a"], True, ["/b"], ["/c"], False, ["/d"])
    assert scope.encoded == stored
