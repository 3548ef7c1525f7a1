"""`acp-server run` with no terminal."""

import json
import signal
import subprocess
import sys

import pytest

from support.peers import COMMAND, TIMEOUT_SECONDS

RUN = [*COMMAND, "run", "--sandbox"]
# The real CLI, with the pause that ends a turn shortened to 0.1 s.
SHORT_PAUSE_PATCH = "from acp_server.run import turns; turns._PAUSE_SECONDS = turns._CHECK_SECONDS = 0.1"
SHORT_PAUSE_RUN = [
    sys.executable,
    "-P",
    "-c",
    f"{SHORT_PAUSE_PATCH}; from acp_server.cli import main; main()",
    "run",
    "--sandbox",
]


@pytest.fixture
def run(root):
    def run_script(script, *options, **kwargs):
        kwargs = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "cwd": root,
            "timeout": TIMEOUT_SECONDS,
        } | kwargs
        if "stdin" not in kwargs:
            kwargs.setdefault("input", b"")
        return subprocess.run([*RUN, *options, "--", "sh", "-c", script], **kwargs)

    return run_script


def run_cli(root, *arguments):
    return subprocess.check_output([*COMMAND, *arguments], cwd=root, text=True)


@pytest.mark.parametrize("options", [(), ("--no-sandbox", "--no-history")])
def test_pipes_and_exit_status_pass_through(run, options):
    data = bytes(range(256)) * 1000
    result = run("cat; printf '\\033[1m\\r\\n' >&2; exit 7", *options, input=data)
    assert (result.returncode, result.stdout, result.stderr) == (7, data, b"\x1b[1m\r\n")
    assert run("kill -TERM $$", *options).returncode == 143


def test_command_is_sandboxed_and_undoable(run, root, outside):
    (root / "kept").write_text("old\n")
    result = run(f"echo new >kept; touch added; cat {outside}/secret.txt")
    assert result.returncode == 1 and result.stdout == b"" and (root / "kept").read_text() == "new\n"
    assert b"`acp-server diff`" in result.stderr and b"`acp-server undo`" in result.stderr
    run_cli(root, "undo")
    assert [(path.name, path.read_text()) for path in root.iterdir()] == [("kept", "old\n")]


@pytest.mark.parametrize("option", ["--sandbox", "--no-sandbox"])
def test_missing_command_exits_127(root, option):
    result = subprocess.run([*RUN, option, "--", "no-such-program"], cwd=root, input=b"", capture_output=True)
    assert (
        result.returncode == 127
        and b"no-such-program" in result.stderr
        and b"--no-sandbox" not in result.stderr
    )


@pytest.mark.parametrize("option", ["--sandbox", "--no-sandbox"])
def test_non_executable_file_exits_126(root, option):
    (root / "script").write_text("#!/bin/sh\n")
    for mode, status in ((0o644, 126), (0o755, 0)):
        (root / "script").chmod(mode)
        result = subprocess.run([*RUN, option, "--", "./script"], cwd=root, input=b"", capture_output=True)
        assert (result.returncode, b"./script" in result.stderr) == (status, bool(status))


def test_inaccessible_working_directory_is_rejected(run, root, outside):
    result = run("touch made", "--workspace", outside)
    assert result.returncode == 2 and b"in no workspace" in result.stderr
    assert run("true", "--workspace", outside, "--allow-read", root).returncode == 0
    assert run("touch workspace/made", "--workspace", root, cwd=root.parent).returncode == 0
    assert (root / "made").exists()


def test_run_is_split_into_turns_at_pauses(root):
    script = "echo 1 >first; read _; echo 2 >second"
    with subprocess.Popen(
        [*SHORT_PAUSE_RUN, "--", "sh", "-c", script], cwd=root, stdin=-1, stderr=-1
    ) as process:
        while len(json.loads(run_cli(root, "history", "--json"))["turns"]) < 2:
            assert process.poll() is None
        _, stderr = process.communicate(b"\n")
    assert b"2 turns" in stderr
    run_cli(root, "undo")
    assert [path.name for path in root.iterdir()] == ["first"]
    run_cli(root, "undo")
    assert not list(root.iterdir())


def test_change_between_turns_belongs_to_second_turn(root):
    late_write_patch = (
        "end = History.end; History.end = lambda *a, **k: (end(*a, **k), open('late', 'a').close())[0]"
    )
    program = SHORT_PAUSE_RUN.copy()
    program[3] = f"from acp_server.fs.history import History; {late_write_patch}; {program[3]}"
    script = "touch first; until [ -e late ]; do sleep 0.05; done"
    subprocess.run(
        [*program, "--", "sh", "-c", script], cwd=root, input=b"", check=True, timeout=TIMEOUT_SECONDS
    )
    run_cli(root, "undo")
    assert [path.name for path in root.iterdir()] == ["first"]


def test_command_continues_when_pause_detection_fails(root):
    # Disable the watcher, as on a network mount, and make snapshots fail. The script waits for one failure.
    failure_patch = """
from acp_server.fs import FsError
from acp_server.fs.history import History, snapshotter, watcher
watcher.ChangeWatcher.poll = lambda _: None
def fail(*_): raise FsError("io_error", "The disk is full")
def check_last_change(history, real=History.poll_last_change):
    snapshotter.Snapshotter._require_disk_space = fail
    changed_at = real(history)
    open("checked", "a").close()
    return changed_at
History.poll_last_change = check_last_change
"""
    program = SHORT_PAUSE_RUN.copy()
    program[3] = failure_patch + program[3]
    script = "until [ -e checked ]; do sleep 0.05; done; exit 7"
    result = subprocess.run(
        [*program, "--", "sh", "-c", script],
        cwd=root,
        input=b"",
        capture_output=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == 7 and b"not recorded" in result.stderr and b"Traceback" not in result.stderr


def test_allow_fails_inside_sandbox(run):
    variable = run("env | grep ^ACP_SERVER_").stdout.decode().split()
    result = subprocess.run(["env", *variable, *COMMAND, "allow", "a.example"], capture_output=True)
    assert result.returncode == 2 and b"outside the sandbox" in result.stderr


def test_redirected_files_work_and_cannot_be_reopened(run, outside):
    (log := outside / "log").write_text("earlier\n")
    script = "read line; echo $line; echo error >&2; : >/proc/self/fd/1; echo end; printf '' >/proc/self/fd/0"
    (input_file := outside / "given").write_text("one\ntwo\n")
    with input_file.open("rb", buffering=0) as stdin, log.open("ab") as output:
        assert run(script, stdin=stdin, stdout=output, stderr=output).returncode == 0
        assert stdin.read() == b"two\n"
    assert (log.read_text(), input_file.read_text()) == ("earlier\none\nerror\nend\n", "one\ntwo\n")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_is_forwarded_and_final_change_is_recorded(root, signal_number):
    script = "trap 'touch last; exit 9' INT TERM HUP; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen([*RUN, "--", "sh", "-c", script], cwd=root, stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        assert process.wait(TIMEOUT_SECONDS) == 9
    assert "last" in run_cli(root, "diff")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("option", ["--sandbox", "--no-sandbox"])
def test_command_ignoring_sigterm_exits_with_acp_server(root, signal_number, option):
    command = [*RUN, option, "--no-history", "--", "sh", "-c", "trap '' TERM; echo ready; sleep 600 & wait"]
    with subprocess.Popen(command, cwd=root, stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        assert process.communicate(timeout=TIMEOUT_SECONDS)[0] == b"" and process.returncode != 0


@pytest.mark.parametrize("script", ["true", "echo hello", "sleep 600"])
def test_host_suggests_run_for_non_acp_command(root, script):
    result = subprocess.run([*COMMAND, "--", "sh", "-c", script], cwd=root, input=b"", capture_output=True)
    assert (
        result.returncode != 0
        and b"never spoke ACP" in result.stderr
        and b"acp-server run --" in result.stderr
    )
