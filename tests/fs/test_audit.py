import datetime
import hashlib
import json
import stat

import pytest

from acp_server.fs import Audit, Caller, Workspace

OPERATIONS = {
    "read_text": ("read", lambda workspace, path: workspace.read_text(path)),
    "window": ("read", lambda workspace, path: workspace.read_text(path, limit=1)),
    "read_bytes": ("read", lambda workspace, path: workspace.read_bytes(path)),
    "stat": ("stat", lambda workspace, path: workspace.stat(path)),
    "write_text": ("write", lambda workspace, path: workspace.write_text(path, "PRIVATE new")),
    "edit": ("edit", lambda workspace, path: workspace.edit(path, "old", "PRIVATE")),
    "list_folder": ("list", lambda workspace, path: workspace.list_folder(path)),
    "glob": ("glob", lambda workspace, path: workspace.glob("*", cwd=path)),
}


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def callback_events():
    return []


@pytest.fixture
def workspace(root, log_path, callback_events, cleanup):
    audit = Audit(log_path, on_event=callback_events.append)
    cleanup.callback(audit.close)
    return Workspace(root, trusted=True, audit=audit)


def read_events(log_path):
    return [json.loads(line) for line in log_path.read_bytes().splitlines()]


@pytest.mark.parametrize(("intent", "call"), OPERATIONS.values(), ids=OPERATIONS)
def test_every_operation_emits_one_event_without_content(
    workspace, root, log_path, callback_events, get_outcome, intent, call
):
    (root / "file").write_text("PRIVATE old\n")
    outcomes = [
        get_outcome(call, workspace, path) for path in ("file", ".", "no/file", "../out", "", "\udcff/\n")
    ]
    assert {"ok", "path_not_found", "path_outside_workspace", "parse_error"} <= set(outcomes)
    assert [
        (event["type"], event["intent"], event.get("errorKind", "ok")) for event in read_events(log_path)
    ] == [("fs.access" if outcome == "ok" else "fs.denied", intent, outcome) for outcome in outcomes]
    assert [event.to_json() for event in callback_events] == read_events(log_path)
    assert workspace.audit.get_recent_events() == callback_events
    assert "PRIVATE" not in log_path.read_text()


def test_write_event_records_caller_path_and_time(workspace, root, log_path):
    before = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=1)
    workspace.write_text("file", "é\n", line_ending="crlf", caller=Caller("a route", "a session"))
    [event] = read_events(log_path)
    assert before <= datetime.datetime.fromisoformat(event.pop("time")) <= datetime.datetime.now(datetime.UTC)
    assert event.pop("durationMs") > 0
    assert event == {
        "v": 1,
        "type": "fs.access",
        "route": "a route",
        "session": "a session",
        "intent": "write",
        "path": str(root / "file"),
        "outcome": "ok",
        "bytes": 4,
        "sha256": hashlib.sha256("é\r\n".encode()).hexdigest(),
    }
    assert stat.S_IMODE(log_path.stat().st_mode) == 0o600


def test_ring_buffer_keeps_last_512_events(workspace, log_path):
    for number in range(600):
        workspace.stat(".", caller=Caller(session=str(number)))
    assert [event.session for event in workspace.audit.get_recent_events()] == [
        str(number) for number in range(88, 600)
    ]
    assert len(read_events(log_path)) == 600


def test_denial_logs_one_printable_line(workspace, get_outcome, caplog):
    get_outcome(workspace.read_text, "../a\nforged line\x1b[2J")
    [line] = caplog.messages
    assert line.isprintable() and "path_outside_workspace" in line


def test_failing_callback_does_not_fail_operation(root):
    workspace = Workspace(root, trusted=True, audit=Audit(on_event=lambda _: 1 / 0))
    assert workspace.write_text("file", "text").created
    assert len(workspace.audit.get_recent_events()) == 1


def test_log_file_is_write_protected(root, get_outcome, cleanup):
    audit = Audit(root / "log")
    cleanup.callback(audit.close)
    assert (
        get_outcome(Workspace(root, trusted=True, audit=audit).write_text, "log", "") == "permission_denied"
    )
    assert len(read_events(root / "log")) == 1


def test_processes_share_log_after_partial_line(root, log_path, spawn_script):
    log_path.write_text('{"torn')
    script = f"""
        workspace = Workspace(".", trusted=True, audit=Audit({str(log_path)!r}))
        for _ in range(300):
            workspace.stat(".")
    """
    assert [process.wait() for process in [spawn_script(root, script), spawn_script(root, script)]] == [0, 0]
    partial_line, *lines = filter(None, log_path.read_text().splitlines())
    assert partial_line == '{"torn'
    assert [json.loads(line)["intent"] for line in lines] == ["stat"] * 600
