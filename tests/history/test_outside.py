"""Writes outside the session's roots are undone in a writable repository, and otherwise reported."""

import json
import os
import socket
import subprocess

import pytest

from acp_server.fs.history import History, HistoryLimits
from support.peers import COMMAND
from support.trees import create_files
from support.turns import get_skipped_paths, read_git_state, read_tree, run_shell_script, run_turn, turn

COMMIT = "git -c user.name=A -c user.email=a@example.com commit -qam More"


def run_command(directory, *arguments):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=directory, input="", capture_output=True, text=True)


def run_chat_turn(host, action):
    """Call `action` during a turn, and return the messages that the editor receives, as JSON."""
    host.editor.send_request("session/prompt", sessionId="s", prompt=[{"type": "text", "text": "Go"}])
    request = host.agent.expect("session/prompt")
    action()
    host.agent.respond(request, {"stopReason": "end_turn"})
    messages = []
    while "method" in (message := host.editor.receive()):
        messages.append(message)
    return json.dumps(messages)


@pytest.mark.parametrize("option", ["--allow-write", "--workspace"])
def test_undo_restores_sibling_package_in_writable_repository(repository, option):
    before, package = (read_tree(repository), read_git_state(repository)), repository / "src"
    result = run_command(package, "run", option, repository, "--", "sh", "-ec", f"rm ../a.txt; {COMMIT}")
    assert result.returncode == 0, result.stderr
    assert "--- a/a.txt" in run_command(package, "diff").stdout
    assert run_command(package, "undo").returncode == 0
    assert (read_tree(repository), read_git_state(repository)) == before


@pytest.mark.parametrize("option", ["--allow-write", "--workspace"])
def test_chat_in_package_records_writable_repository(repository, start_host, option):
    before, package = read_tree(repository), repository / "src"
    host = start_host("--no-sandbox", "--hide", "/private", option, str(repository))
    host.initialize(None)
    host.new_session(package)
    run_chat_turn(host, lambda: run_shell_script(package, "rm ../a.txt; echo TOKEN > private"))
    assert "TOKEN" not in run_command(package, "diff").stdout
    assert run_command(package, "undo").returncode == 0
    assert read_tree(repository) == before


def test_change_under_allow_write_is_reported_everywhere(root, outside):
    script = f"touch inside; rm {outside}/secret.txt"
    result = run_command(root, "run", "--allow-write", outside, "--", "sh", "-ec", script)
    assert f"undo cannot revert: `{outside}/secret.txt` (deleted)" in result.stderr
    for arguments in (["history", 1], ["diff"]):
        assert f"{outside}/secret.txt" in run_command(root, *arguments).stdout
    result = run_command(root, "undo", "--force")
    assert result.returncode == 1
    assert f"{outside}/secret.txt  deleted outside the workspace" in result.stdout
    assert os.listdir(root) == []


def test_approved_write_is_reported(root, outside, start_host):
    path = str(outside / "secret.txt")
    host = start_host("--no-sandbox", "--outside-writes", "approved")
    host.initialize(None)
    host.new_session(root)

    def approve_and_write():
        locations = [{"path": path}, {"path": str(outside / "unwritten")}]
        host.agent.send_request(
            "session/request_permission",
            sessionId="s",
            toolCall={"toolCallId": "1", "kind": "edit", "locations": locations},
            options=[{"optionId": "yes", "name": "Yes", "kind": "allow_once"}],
        )
        request = host.editor.receive()
        host.editor.respond(request, {"outcome": {"outcome": "selected", "optionId": "yes"}})
        host.agent.receive()
        host.agent.send_request("fs/write_text_file", sessionId="s", path=path, content="new")
        assert "result" in host.agent.receive()

    assert f"undo cannot revert: `{path}` (modified)" in run_chat_turn(host, approve_and_write)
    outcome = History(root, watch=False).undo()
    assert get_skipped_paths(outcome) == {"secret.txt": "outside"} and not outcome.complete


def test_caches_sockets_roots_and_own_state_are_not_reported(root, tmp_path, open_history, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = open_history(monitored_paths=[tmp_path], stores_directory=tmp_path / "stores")
    with turn(history), socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
        create_files(tmp_path, "__pycache__/a.pyc")
        create_files(root, "inside")
    assert history.undo().complete
    assert os.listdir(root) == []


def test_directory_too_large_to_scan_makes_undo_incomplete(outside, open_history):
    create_files(outside, "a", "b")
    history = open_history(monitored_paths=[outside], limits=HistoryLimits(outside_entries=2))
    assert not run_turn(history, "true").summary
    run_turn(history, "touch inside")
    assert b"too large to check" in b"".join(history.diff())
    outcome = history.undo()
    assert [(skipped.path, skipped.detail) for skipped in outcome.skipped] == [(str(outside), "unknown")]
    assert not outcome.complete


def test_outside_changes_of_interrupted_turn_survive_pruning(outside, open_history):
    history = open_history(monitored_paths=[outside], limits=HistoryLimits(quota_bytes=1000))
    open_turn = history.begin()
    (outside / "secret.txt").unlink()
    open_turn.lock.release()  # as the kernel does when the process is killed
    run_turn(history, "true")
    assert get_skipped_paths(open_history().undo()) == {"secret.txt": "outside"}
