"""Large messages get a response under an address space limit, whatever their shape."""

import contextlib
import json

import pytest
from serve.daemons import DaemonProcess, WorkspaceDriver

from support.agents import Host
from support.peers import COMMAND

MIB = 1024 * 1024
LIMITED_COMMAND = ["/bin/sh", "-c", 'ulimit -v 393216 && exec "$@"', "sh", *COMMAND]  # KiB


def build_array(item, size=12 * MIB):
    return b"[%b%b]" % ((item + b",") * (size // (len(item) + 1)), item)


def build_request(method, params):
    return b'{"jsonrpc":"2.0","params":%b,"id":"large","method":"%b"}\n' % (params, method)


SHAPES = {
    "objects": lambda: build_array(b"{}"),
    "strings": lambda: build_array(b'"ab"'),
    "nested": lambda: build_array(b"[" * 500 + b"]" * 500, 8 * MIB),
    "ascii": lambda: b'"%b"' % (b"x" * 40 * MIB),
    "escapes": lambda: b'"%b\\ud83d"' % (b"line\\n" * 2 * MIB),
    "emoji": lambda: b'"%b"' % (("x" * 1020 + "😀").encode() * 30 * 1024),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_endpoint_responds(start, root, shape):
    (root / "a").write_text("text")
    server, params = start(command=LIMITED_COMMAND), b'{"sessionId":"s","path":"a","_meta":{"x":%b}}'
    server.send_bytes(build_request(b"fs/read_text_file", params % SHAPES[shape]()))
    assert server.receive() == {"jsonrpc": "2.0", "id": "large", "result": {"content": "text"}}


@pytest.mark.parametrize("arguments", [[], ["mcp"]])
def test_excess_values_are_rejected(start, arguments):
    server = start(*arguments, command=LIMITED_COMMAND)
    server.send_bytes(
        build_array(b"{}")
        + b"\n"
        + build_request(b"initialize", b'{"paths":%b}' % build_array(b"0", 2 * MIB))
    )
    for expected_id in (None, "large"):
        response = server.receive()
        assert (response["id"], response["error"]["code"]) == (expected_id, -32600)
    assert "result" in server.call("initialize")


def test_long_id_is_echoed(start):
    server, request_id = start(command=LIMITED_COMMAND), "x" * 48 * MIB
    server.send(id=request_id, method="initialize")
    assert len(server.receive()["id"]) == len(request_id)


def test_host_relays_or_rejects_in_both_directions(start, agent_listener):
    editor = start(*agent_listener.arguments, command=LIMITED_COMMAND)
    host, array = Host(editor, agent_listener.accept_agent()), build_array(b"{}", 6 * MIB)
    for sender, receiver in ((host.editor, host.agent), (host.agent, host.editor)):
        sender.send_bytes(build_request(b"_x", b'{"prompt":%b}' % array))
        response = sender.receive()
        assert (response["id"], response["error"]["code"]) == ("large", -32600)
        sender.send_bytes(request := build_request(b"_x", b'{"data":%b}' % array))
        assert receiver.receive_line() == request[:-1]
        receiver.send_bytes(b'{"jsonrpc":"2.0","result":%b,"id":"large"}\n' % array)
        assert sender.receive()["id"] == "large"


def test_daemon_limits_bodies_and_publishes_dense_updates(agent_listener, root, cleanup):
    daemon = DaemonProcess(*agent_listener.arguments, cwd=root, command=LIMITED_COMMAND)
    desk = WorkspaceDriver(cleanup.enter_context(contextlib.closing(daemon)), agent_listener, root)
    session = cleanup.enter_context(contextlib.closing(desk)).open()
    assert daemon.call("POST", "/file/write", build_array(b"{}")).status == 413
    events, update = session.subscribe(), {"sessionUpdate": "tool_call", "rawOutput": [0] * 600_000}
    session.agent.notify("session/update", sessionId=session.agent_session_id, update=update)
    assert events.expect("session_update")["update"] == update
    block = {"type": "text", "text": "", "_meta": {"data": update["rawOutput"]}}
    body = json.dumps({"prompt": [block]}, indent=0).encode()
    assert daemon.call("POST", f"{session.url}/prompt", body).status == 202
    assert session.agent.expect("session/prompt")["params"]["prompt"] == [block]


def test_replay_sends_a_dense_batch(start, root):
    batch = {"$join": ["[", {"$repeat": ["{},", 4 * MIB]}, "{}]"]}
    steps = [{"transcript": 2}, {"fromAgent": batch}, {"toAgent": {"id": None, "error": {"code": -32600}}}]
    (root / "dense.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
    replay = start("replay", "dense.jsonl", command=LIMITED_COMMAND)
    assert replay.finish() == 0, replay.receive_line()
