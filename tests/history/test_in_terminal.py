"""Undo while a command under `acp-server run` is still running."""

import json
import subprocess

import pytest

from acp_server.fs import Audit, FsError
from acp_server.fs.history import History, restore, undo_preparation
from support.peers import COMMAND, TIMEOUT_SECONDS
from support.trees import create_files
from support.turns import get_changes, run_shell_script, run_turn


@pytest.fixture(autouse=True)
def no_wait(monkeypatch):
    monkeypatch.setattr(undo_preparation, "_IDLE_SECONDS", 0)


def summarize_entries(history):
    return [(entry.number, entry.kind, entry.undone) for entry in history.entries()][::-1]


@pytest.mark.parametrize("continues", [False, True])
def test_undo_from_other_terminal_while_command_is_idle(root, continues):
    create_files(root, {"mine": "mine"})
    script = "rm mine; touch .envrc; echo idle; read _; cat mine" + "; touch later" * continues
    command = [*COMMAND, "run", "--sandbox", "--", "sh", "-c", script]
    with subprocess.Popen(command, cwd=root, stdin=-1, stdout=-1, stderr=-1) as process:
        process.stdout.readline()
        message = subprocess.check_output([*COMMAND, "undo"], cwd=root, text=True)
        assert "restored  mine" in message and "still running" in message
        output, summary = process.communicate(b"\n", TIMEOUT_SECONDS)
    assert output == b"mine"
    if continues:
        assert b"Changes: 1 added." in summary
        assert get_changes(History(root, watch=False)) == {"later": "added"}
    else:
        assert b"Changes" not in summary and b"run later" not in summary


@pytest.mark.parametrize("directory", ["node_modules", "source"])
def test_undo_hint_requires_recorded_change(root, directory):
    command = [*COMMAND, "run", "--", "sh", "-c", f"mkdir {directory}; touch {directory}/a"]
    summary = subprocess.run(command, cwd=root, input="", capture_output=True, text=True).stderr
    assert "`acp-server diff` shows them" in summary
    assert ("`acp-server undo`" in summary) == (directory == "source")


@pytest.mark.parametrize("number", [[], ["2"]])
def test_diff_shows_changes_of_idle_command(root, history, number):
    run_turn(history, "touch earlier")
    open_turn = history.begin(in_terminal=True)
    assert b"b/earlier" in subprocess.check_output([*COMMAND, "diff"], cwd=root)
    create_files(root, "first")
    assert b"b/first" in subprocess.check_output([*COMMAND, "diff", *number], cwd=root)
    create_files(root, "second")
    assert get_changes(history, history.end(open_turn).number) == {"second": "added"}


def test_turn_continues_after_undo_and_redo_without_their_changes(root, history):
    open_turn, other = history.begin(in_terminal=True), History(root, watch=False)
    create_files(root, "first")
    assert other.undo(dry_run=True).target.number == 1
    with pytest.raises(FsError, match="nothing so far"):
        other.undo(2)
    assert other.undo().complete and not (root / "first").exists()
    assert other.redo().complete
    create_files(root, "second")
    assert history.end(open_turn).number == 4
    assert summarize_entries(history) == [
        (1, "turn", False),
        (2, "undo", True),
        (3, "redo", False),
        (4, "turn", False),
    ]
    assert (get_changes(history, 1), get_changes(history, 4)) == ({"first": "added"}, {"second": "added"})


@pytest.mark.parametrize("is_undo_audited", [False, True])
def test_turn_ended_by_undo_is_audited_once(root, tmp_path, open_history, is_undo_audited):
    audit = Audit(log := tmp_path / "audit.jsonl")
    history = open_history(audit=audit)
    open_turn = history.begin(in_terminal=True)
    create_files(root, "first")
    History(root, watch=False, audit=audit if is_undo_audited else None).undo()
    create_files(root, "second")
    history.end(open_turn)
    audit.close()
    events = map(json.loads, log.read_text().splitlines())
    turn_paths = [event["path"] for event in events if event.get("by") == "turn"]
    assert turn_paths == [f"{root}/first", f"{root}/second"]


def test_undo_is_rejected_while_files_keep_changing(root, history, monkeypatch):
    open_turn = history.begin(in_terminal=True)
    create_files(root, "first")
    with monkeypatch.context() as patch, pytest.raises(FsError, match="still changing"):
        patch.setattr(undo_preparation.time, "sleep", lambda _: create_files(root, "second"))
        History(root, watch=False).undo()
    assert len(History(root, watch=False).undo().files) == 2
    assert not history.end(open_turn).summary


@pytest.mark.parametrize("is_retried", [False, True])
def test_interrupted_undo_is_not_attributed_to_command(root, history, monkeypatch, is_retried):
    create_files(root, "mine")
    open_turn = history.begin(in_terminal=True)
    run_shell_script(root, "mv mine moved")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(restore.Restorer, "_rename_staged_file", interrupt)
        History(root, watch=False).undo()
    if is_retried:
        assert History(root, watch=False).undo().complete
    assert not history.end(open_turn).summary
    assert is_retried or history.undo().complete
    assert [path.name for path in root.iterdir()] == ["mine"]


def test_undo_between_two_turns_belongs_to_neither(root, history):
    open_turn = history.begin(in_terminal=True)
    create_files(root, "first")
    ended = history.end(open_turn)
    History(root, watch=False).undo()
    assert not history.end(history.begin(in_terminal=True, after=ended)).summary
