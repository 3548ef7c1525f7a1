"""Every request gets a response when a peer closes one pipe and keeps running."""

import contextlib
import os

import pytest
from serve.daemons import DaemonProcess, WorkspaceDriver

from support.agents import Host


def close_stream(agent, name):
    """Close the agent's descriptor, and the test's copy of it."""
    agent.run(f"os.close({int(name == 'stdout')})")
    with open(os.devnull) as null_file:
        os.dup2(null_file.fileno(), agent.write_fd if name == "stdout" else agent.read_fd)


def receive_response(peer):
    while "method" in (message := peer.receive()):
        pass
    return message


@pytest.fixture
def host(start, agent_listener):
    return Host(start(*agent_listener.arguments), agent_listener.accept_agent())


@pytest.mark.parametrize("stream", ["stdin", "stdout"])
def test_host_fails_the_turn_and_later_requests(host, root, stream):
    host.new_session(root)
    prompt_id = host.editor.send_request("session/prompt", sessionId="s", prompt=[])
    host.agent.expect("session/prompt")
    close_stream(host.agent, stream)
    later_id = host.editor.send_request("_x")
    responses = [receive_response(host.editor) for _ in range(2)]
    assert {response["id"] for response in responses} == {prompt_id, later_id}
    assert all(f"closed its {stream}" in response["error"]["message"] for response in responses)
    assert host.editor.finish() != 0


def test_agent_can_respond_after_closing_stdin(host):
    request_id = host.editor.send_request("_x")
    request = host.agent.expect("_x")
    close_stream(host.agent, "stdin")
    host.agent.respond(request, "done")
    assert host.editor.receive() == {"jsonrpc": "2.0", "id": request_id, "result": "done"}
    assert host.editor.receive_line() is None  # the host detects the close without writing


def test_agent_requests_fail_once_the_editor_closes_stdin(host):
    request_id = host.editor.send_request("_x")
    request = host.agent.expect("_x")
    host.agent.send_request("_pending")
    assert host.editor.receive()["method"] == "_pending"
    host.editor.process.stdin.close()
    assert [host.agent.receive()["error"]["code"], host.agent.call("_later")["error"]["code"]] == [-32800] * 2
    host.agent.respond(request, {})
    assert host.editor.receive() == {"jsonrpc": "2.0", "id": request_id, "result": {}}


def test_host_exits_once_the_editor_closes_stdout(host):
    host.editor.process.stdout.close()
    assert host.editor.process.wait(60) == 0


@pytest.mark.parametrize("stream", ["stdin", "stdout"])
def test_daemon_ends_the_turn_and_starts_a_new_agent(agent_listener, root, cleanup, stream):
    daemon = DaemonProcess(*agent_listener.arguments, cwd=root)
    desk = WorkspaceDriver(cleanup.enter_context(contextlib.closing(daemon)), agent_listener, root)
    session = cleanup.enter_context(contextlib.closing(desk)).open()
    events = session.subscribe()
    session.start_turn()
    close_stream(session.agent, stream)
    [error] = [event["data"] for event in events if event["type"] == "turn_error"]
    assert f"closed its {stream}" in error["message"]
    desk.agent = None
    assert desk.open().open_response.status == 200
