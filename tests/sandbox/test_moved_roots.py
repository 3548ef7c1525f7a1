"""An agent does not keep working in a directory that was renamed or replaced."""

import shutil
import subprocess

import pytest

from support.peers import COMMAND
from support.sandboxes import wait_until
from support.trees import create_files, git

MOVES = {
    "rename": "mv app renamed",
    "rename parent": "mv ../code ../renamed",
    "replace": "mv app renamed; mkdir app",
    "symlink": "mv app renamed; ln -s renamed app",
    "symlink parent": "mv ../code ../renamed; ln -s renamed ../code",
    "recreate": "rm -r app; mkdir app",
}


def move_root(root, move="rename"):
    subprocess.run(["sh", "-ec", MOVES[move]], cwd=root.parent, check=True)


def start_turn(host):
    host.editor.send_request("session/prompt", sessionId="s", prompt=[{"type": "text", "text": "go"}])
    host.agent.expect("session/prompt")


def get_prompt_error(host, session="s"):
    host.editor.send_request("session/prompt", sessionId=session, prompt=[{"type": "text", "text": "go"}])
    return host.receive_non_update()["error"]["message"]


@pytest.mark.parametrize("move", MOVES)
def test_move_during_turn_stops_agent(sandboxed, root, move):
    host = sandboxed()
    host.agent.run("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    start_turn(host)
    move_root(root, move)
    message = host.receive_non_update()["error"]["message"]
    assert f"The directory '{root}' was " in message and "Restart the agent" in message
    assert host.agent.receive_line() is None


def test_move_between_turns_stops_agent(sandboxed, root):
    host = sandboxed()
    with host.turn():
        pass
    move_root(root)
    assert host.agent.receive_line() is None
    assert host.editor.finish() != 0
    assert f"moved to '{root.parent}/renamed'" in host.editor.stderr


@pytest.mark.parametrize("option", ["--allow-write", "--allow-read"])
def test_move_of_allowed_directory_stops_agent(sandboxed, outside, option):
    host = sandboxed(option, outside)
    start_turn(host)
    outside.rename(outside.with_name("renamed"))
    assert f"'{outside}' was moved to" in host.receive_non_update()["error"]["message"]


def test_move_of_main_repository_stops_agent_in_worktree(sandboxed, root, home):
    git(home, "init", "-q", "main")
    git(home / "main", "commit", "--allow-empty", "-m", "initial")
    git(home / "main", "worktree", "add", root)
    host = sandboxed()
    start_turn(host)
    (home / "main").rename(home / "renamed")
    assert f"moved to '{home}/renamed/.git'" in host.receive_non_update()["error"]["message"]


def test_harmless_changes_do_not_stop_agent(sandboxed, root, home, user_shell):
    create_files(home, "notes.txt", "code/app/sub/")
    host = sandboxed("--allow-read", home / "notes.txt")
    user_shell("mv sub renamed; cd; echo new > a; mv a notes.txt")
    with host.turn():
        assert host.sh("ls; cat ~/notes.txt") == "renamed\nnew\n"


def test_replacement_keeps_its_git_config(sandboxed, root, home):
    git(root, "init", "-q")
    git(home, "init", "-q", "other")
    git(home / "other", "config", "core.fsmonitor", "./monitor")
    host = sandboxed()
    move_root(root)
    (home / "other").rename(root)
    assert host.agent.receive_line() is None
    host.editor.finish()
    assert git(root, "config", "core.fsmonitor") == "./monitor\n"


def test_moved_root_of_closed_session_is_not_reopened(sandboxed, root, home):
    create_files(home, "other/file")
    host = sandboxed()
    host.new_session(home / "other", "second")
    host.relay("session/close", {}, sessionId="second")
    wait_until(lambda: host.outcome("cat ~/other/file") == "absent")
    (home / "other").rename(home / "renamed")
    create_files(home, "other/")
    assert "was moved to" in host.get_session_error(home / "other")
    with host.turn():
        host.check(works=["touch file"])


@pytest.mark.parametrize("options", [[], ["--no-sandbox"]], ids=["sandbox", "no sandbox"])
def test_move_ends_run(root, options):
    command = [*COMMAND, "run", *options, "--", "sh", "-c", "echo started; sleep 100"]
    with subprocess.Popen(
        command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        assert run.stdout.readline() == "started\n"
        move_root(root)
        assert f"moved to '{root.parent}/renamed'" in run.communicate()[1]
    assert run.returncode != 0


def test_history_rejects_prompt_until_root_is_moved_back(sandboxed, root):
    host = sandboxed("--no-sandbox")
    move_root(root)
    assert "could not be undone" in get_prompt_error(host)
    root.with_name("renamed").rename(root)
    with host.turn():
        host.sh("touch file")
    assert "`file`" in host.notices[-1]


def test_history_accepts_deleted_and_recreated_root(sandboxed, root):
    host = sandboxed("--no-sandbox")
    shutil.rmtree(root)
    root.mkdir()
    with host.turn():
        host.sh(f"touch {root}/file")
    assert "`file`" in host.notices[-1]


def test_endpoint_reports_rename_and_applies_rules_to_replacement(start, root):
    create_files(root, "file")
    endpoint = start()
    assert "result" in endpoint.read(root / "file")
    move_root(root)
    for response in (endpoint.read(root / "file"), endpoint.write(root / "new", "")):
        assert "removed or renamed" in response["error"]["message"]
    assert not root.exists()
    create_files(root, "file", ".env")
    assert "result" in endpoint.read(root / "file")
    assert "hidden" in endpoint.read(root / ".env")["error"]["message"]


def test_interrupted_turn_can_be_undone_after_root_is_moved_back(sandboxed, root):
    create_files(root, {"deleted": "text", "untouched": "text"})
    host = sandboxed()
    start_turn(host)
    host.sh("rm deleted")
    move_root(root)
    assert "was moved to" in host.receive_non_update()["error"]["message"]
    host.editor.finish()
    root.with_name("renamed").rename(root)
    result = subprocess.run([*COMMAND, "undo"], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [(root / name).read_text() for name in ("deleted", "untouched")] == ["text", "text"]
