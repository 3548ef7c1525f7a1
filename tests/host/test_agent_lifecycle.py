import json
import os
import select
import signal
import sys

import pytest

from support.peers import TIMEOUT_SECONDS

both_sandbox_modes = pytest.mark.parametrize("sandbox", ["--sandbox", "--no-sandbox"])

# The agent and its children inherit the write end of a FIFO, so EOF on it means that all have exited.
FORK_CHILDREN_SCRIPT = f"""
import signal, time
fifo_fd = os.open("fifo", os.O_WRONLY)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for detaches in (False, sys.platform == "linux"):
    if os.fork() == 0:
        os.close(control_socket.fileno())  # otherwise the test would block until this child exits
        if detaches:
            os.setsid()
            os.fork()
        time.sleep({2 * TIMEOUT_SECONDS})
        os._exit(0)
"""

SHUTDOWN_TRIGGERS = {
    "EOF": lambda host: host.editor.process.stdin.close(),
    "SIGTERM": lambda host: host.editor.process.terminate(),
    "SIGINT to the group": lambda host: os.killpg(host.editor.process.pid, signal.SIGINT),
    "SIGKILL to the group": lambda host: os.killpg(host.editor.process.pid, signal.SIGKILL),
    "closed stdout": lambda host: (host.editor.process.stdout.close(), host.agent.notify("anything")),
    "agent exit": lambda host: host.agent.run("os._exit(1)"),
}


@both_sandbox_modes
@pytest.mark.parametrize("trigger_shutdown", SHUTDOWN_TRIGGERS.values(), ids=SHUTDOWN_TRIGGERS)
def test_no_process_survives_shutdown(start_host, root, cleanup, trigger_shutdown, sandbox):
    os.mkfifo(root / "fifo")
    fifo_fd = os.open(root / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    cleanup.callback(os.close, fifo_fd)
    host = start_host(sandbox, "--allow-write", root / "fifo", start_new_session=True)
    host.initialize()
    host.agent.run(FORK_CHILDREN_SCRIPT)
    with pytest.raises(BlockingIOError):
        os.read(fifo_fd, 1)
    trigger_shutdown(host)
    if host.editor.process.wait(TIMEOUT_SECONDS) == -signal.SIGKILL:
        select.select([fifo_fd], [], [], TIMEOUT_SECONDS)
    assert os.read(fifo_fd, 1) == b""
    assert "Traceback" not in host.editor.stderr


def test_editor_disconnect_stops_agent_that_is_not_reading(start_host):
    host = start_host()
    host.initialize()
    host.editor.notify("x/large", text="x" * 2_000_000)
    host.editor.process.stdout.close()
    host.editor.finish()
    with pytest.raises(ProcessLookupError):
        os.kill(host.agent.pid, 0)


@pytest.mark.parametrize(
    ("sandbox", "name", "cause"),
    [
        ("--sandbox", "missing", "not a program"),
        ("--sandbox", "plain", "not an executable file"),
        ("--no-sandbox", "missing", "No such file"),
        ("--no-sandbox", "plain", "Permission denied"),
    ],
)
def test_start_failure_is_reported_to_editor(start, root, sandbox, name, cause):
    (root / "plain").touch()
    editor = start(sandbox, "--", root / name)
    message = editor.call("initialize", protocolVersion=1)["error"]["message"]
    assert name in message and cause in message
    assert editor.process.wait(TIMEOUT_SECONDS) != 0
    [line] = editor.stderr.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("sandbox", "exit_script", "cause", "data"),
    [
        ("--sandbox", "os._exit(3)", "status 3", {"exitCode": 3, "signal": None}),
        ("--sandbox", "os._exit(0)", "status 0", {"exitCode": 0, "signal": None}),
        ("--sandbox", "os.kill(os.getpid(), 9)", "status 137", {"exitCode": 137, "signal": None}),
        ("--no-sandbox", "os.kill(os.getpid(), 9)", "signal 9", {"exitCode": None, "signal": "SIGKILL"}),
    ],
)
def test_agent_exit_delivers_last_response_and_fails_pending_requests(
    start_host, sandbox, exit_script, cause, data
):
    host = start_host(sandbox)
    completed_id, *pending_ids = [host.editor.send_request("x/work") for _ in range(3)]
    requests = [host.agent.receive() for _ in range(3)]
    host.agent.respond(requests[0], {})
    host.agent.run(exit_script)
    last_response, *errors = map(json.loads, iter(host.editor.receive_line, None))
    assert last_response == {"jsonrpc": "2.0", "id": completed_id, "result": {}}
    assert [(error["id"], error["error"]["data"]) for error in errors] == [
        (request_id, data) for request_id in pending_ids
    ]
    assert all(cause in error["error"]["message"] for error in errors)
    assert host.editor.process.wait(TIMEOUT_SECONDS) != 0


def test_agent_that_closes_stdout_is_terminated(start):
    editor = start("--", "sh", "-c", f"exec sleep {2 * TIMEOUT_SECONDS} >&-")
    assert "error" in editor.call("initialize", protocolVersion=1)
    assert editor.process.wait(TIMEOUT_SECONDS) != 0


def test_agent_responds_to_pending_requests_before_eof(start_host):
    host = start_host()
    request_id = host.editor.send_request("x/work")
    host.editor.process.stdin.close()
    host.agent.expect("x/work", {})
    assert host.editor.receive() == {"jsonrpc": "2.0", "id": request_id, "result": {}}
    assert host.agent.receive_line() is None
    assert (host.editor.finish(), host.editor.stderr) == (0, "")


def test_agent_receives_arguments_cwd_and_environment(start, root):
    script = """
import json, os, sys
params = [sys.argv[1:], os.getcwd(), os.environ["GREETING"]]
print(json.dumps({"jsonrpc": "2.0", "method": "x/hello", "params": params}))
"""
    arguments = ["--help", "--", "two words", "$HOME", ""]
    env = os.environ | {"GREETING": "hello"}
    editor = start("--env", "GREETING", "--", sys.executable, "-c", script, *arguments, env=env)
    assert editor.receive()["params"] == [arguments, str(root), "hello"]


def test_stopped_agent_is_not_reported_as_crashed(start_host):
    host = start_host()
    host.editor.send_request("x/never_answered")
    assert host.editor.finish() != 0
    assert "its client disconnected" in host.editor.receive()["error"]["message"]
