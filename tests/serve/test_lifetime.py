"""Daemon startup and shutdown."""

import fcntl
import json
import os
import signal
import socket

import pytest
from serve.clients import get_event_types
from serve.daemons import is_running, wait_until

from support.peers import TIMEOUT_SECONDS, list_descendants
from support.trees import create_files

IGNORE_SIGTERM = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)"


def read_startup_error(server):
    assert server.process.wait(TIMEOUT_SECONDS) == 2
    assert server.receive_line() is None
    (line,) = server.stderr.splitlines()
    return line


def test_port_in_use_prints_one_error_line(start):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        line = read_startup_error(start("serve", "--port", port))
    assert f"port {port}" in line and "in use" in line


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("serve --port 0 --no-auth --hostname 0.0.0.0", "not loopback"),
        ("serve --port 0 --no-auth --token t", "contradict"),
        ("serve --port 0 --token=", "token"),
        ("serve --port 0 --allow-origin null", "not an origin"),
        ("serve --port 0 --workspace . --workspace inner", "cannot nest"),
        ("serve --port 65536", "range 0 to 65535"),
        ("--outside-writes marked -- true", "marked"),
    ],
)
def test_invalid_arguments_print_one_error_line(start, root, arguments, reason):
    create_files(root, "inner/")
    assert reason in read_startup_error(start(*arguments.split()))


@pytest.mark.parametrize("arguments", [[], ["--", "true"]], ids=["endpoint", "host"])
def test_stdio_modes_do_not_import_daemon(start, arguments):
    server = start(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    server.finish()
    imported = {line.rpartition("|")[2].strip() for line in server.stderr.splitlines()}
    assert "acp_server.adapter" in imported
    assert not imported & {"acp_server.serve", "starlette", "uvicorn", "httptools"}


def test_sigterm_completes_in_flight_writes(serve_agent, root, cleanup):
    session = serve_agent().open()
    daemon = session.client
    lock = os.open(root, os.O_RDONLY)
    cleanup.callback(os.close, lock)
    fcntl.flock(lock, fcntl.LOCK_EX)  # writes block on the directory lock
    session.agent.send_request(
        "fs/write_text_file", sessionId=session.agent_session_id, path=f"{root}/agent", content="a"
    )
    waiting = daemon.start_request(
        "POST", "/file/write", {"path": "waiting", "content": "a", "mode": "create"}
    )
    body = json.dumps({"path": "arriving", "content": "a", "mode": "create"}).encode()
    arriving = daemon.start_request("POST", "/file/write", body[:9], {"Content-Length": len(body)})
    session.wait_until_processed()
    assert daemon.get("/list", path=".")["entries"] == []

    daemon.process.terminate()
    wait_until(lambda: not daemon.is_listening() and not is_running(session.agent.pid))
    arriving.connection.send(body[9:])
    fcntl.flock(lock, fcntl.LOCK_UN)
    assert (
        waiting.read_response().status,
        arriving.read_response().status,
        daemon.process.wait(TIMEOUT_SECONDS),
    ) == (201, 201, 0)
    written = {file.name: file.read_text() for file in root.iterdir()}
    assert written == dict.fromkeys(["agent", "waiting", "arriving"], "a")


@pytest.mark.parametrize(
    "signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda value: value.name
)
def test_signal_ends_turns_votes_and_streams_with_events(serve_agent, signal_number):
    # Reset the disposition inherited from nohup.
    session = serve_agent(preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL)).open()
    session.start_turn()
    session.request_permission()
    events = session.subscribe()
    session.client.process.send_signal(signal_number)
    events = list(events)
    assert get_event_types(events) == [
        "prompt_cancelled",
        "permission_resolved",
        "turn_complete",
        "session_closed",
    ]
    assert events[-1]["data"]["reason"] == "daemon_shutdown"
    assert (session.client.process.wait(TIMEOUT_SECONDS), session.client.server.stderr) == (0, "")


@pytest.mark.parametrize("sandbox", ["--sandbox", "--no-sandbox"])
def test_shutdown_leaves_no_process(serve_agent, make_workspace_driver, root, outside, sandbox):
    driver = serve_agent(sandbox, "--workspace", root, "--workspace", outside)
    agent = driver.open().agent
    agent.run(f"{IGNORE_SIGTERM}; import subprocess; child = subprocess.Popen(['sleep', '600'])")
    pids = list_descendants(driver.client.process.pid)
    assert agent.pid in pids and list_descendants(agent.pid)
    opening = make_workspace_driver(driver.client, outside).request_session()
    starting = driver.agent_listener.accept_agent()  # never responds to initialize

    driver.client.process.terminate()
    assert opening.read_response().status in (502, 503)
    assert driver.client.process.wait(TIMEOUT_SECONDS) == 0
    assert not any(map(is_running, [starting.pid, *pids]))


def test_stalled_subscriber_does_not_block_shutdown(serve_agent):
    session = serve_agent().open()
    session.subscribe()
    session.send_text(*["x" * 100_000] * 200)
    session.wait_until_processed()
    session.client.process.terminate()
    assert (session.client.process.wait(TIMEOUT_SECONDS), session.client.server.stderr) == (0, "")


def test_agent_exits_when_daemon_is_killed(serve_agent):
    session = serve_agent().open()
    session.client.process.kill()
    wait_until(lambda: not is_running(session.agent.pid))
