import fcntl
import json
import os
import select
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.agents import BOTH_FILE_METHODS

MIB = 1024 * 1024
# Each line would change if it were parsed and re-encoded.
NON_CANONICAL_LINES = [
    b'{ "params" : {"b":1.0, "a":1E3, "a":-0},\t"method":"x/unknown", "jsonrpc":"2.0", "extra":null }',
    rb'{"jsonrpc":"2.0","method":"session/update","params":{"update":{"text":"cut \ud83d \u00e9 \/"}}}',
    '{"jsonrpc":"2.0","method":"_x","params":{"_meta":{"é":"😀\u2028"}}}'.encode(),
    b'{"jsonrpc":"2.0","id":123456789012345678901234567890,"method":"x/request","params":[1e999]}',
    b'{"jsonrpc":"2.0","id":"never asked","error":{"code":1,"message":"m","data":0.10}}',
    b'{"jsonrpc":"2.0", "method":"$/cancel_request", "params":{"requestId":[]}}',
    b'{"jsonrpc":"2.0", "method":"session/update", "params":{"sessionId":[],"update":{"toolCallId":{}}}}',
    b'{"jsonrpc":"2.0", "method":"session/cancel"}\r',
    b'[{"jsonrpc":"2.0","method":"a"} , {"jsonrpc":"2.0","method":"b"}]',
]


def encode_update(text):
    params = {"sessionId": "s", "update": {"sessionUpdate": "agent_message_chunk", "text": text}}
    return json.dumps({"jsonrpc": "2.0", "method": "session/update", "params": params}).encode()


@pytest.fixture
def host(start_host, root):
    host = start_host()
    host.initialize()
    host.new_session(root)
    return host


def test_lines_are_forwarded_unchanged_and_in_order_in_both_directions(host):
    lines = [
        *NON_CANONICAL_LINES,
        encode_update("é" * 5 * MIB),
        *(encode_update(str(index)) for index in range(2000)),
    ]
    with ThreadPoolExecutor() as pool:
        for peer in (host.editor, host.agent):
            pool.submit(peer.send_bytes, b"\n".join(lines) + b"\n")
        for peer in (host.editor, host.agent):
            modified_lines = [line[:200] for line in lines if peer.receive_line() != line]
            assert not modified_lines
    assert host.editor.stderr == ""


def test_every_line_in_update_burst_is_inspected(host, root):
    plain = encode_update("plain")
    subagent = {"sessionId": "s", "update": {"sessionUpdate": "subagent_update", "sessionId": "sub"}}
    subagent_line = json.dumps({"jsonrpc": "2.0", "method": "session/update", "params": subagent}).encode()
    params = json.loads(plain)["params"] | {"sessionId": "sub", "path": str(root / "a"), "content": "a"}
    write = json.dumps({"jsonrpc": "2.0", "id": 7, "method": "fs/write_text_file", "params": params}).encode()
    cases = [
        (subagent_line, [subagent_line]),
        (plain.replace(b" ", b"\r"), [plain]),
        (plain[:-1] + b', "method": "fs/read_text_file"}', []),
        (plain[:-1], []),
        (plain + b"," + plain, []),
        (write, []),
    ]
    host.agent.send_bytes(b"".join(b"%b\n%b\n" % (plain, sent) for sent, _ in cases) + plain + b"\n")
    expected = [line for _, forwarded in cases for line in (plain, *forwarded)] + [plain]
    assert [host.editor.receive_line() for _ in expected] == expected
    assert host.agent.receive() == {"jsonrpc": "2.0", "id": 7, "result": {}}


def test_both_peers_can_use_same_id_concurrently(start_host, root):
    host = start_host()
    editor, agent = host.editor, host.agent
    host.initialize(BOTH_FILE_METHODS)
    host.new_session(root)
    editor.send(id=0, method="session/prompt", params={"sessionId": "s", "prompt": []})
    prompt = agent.expect("session/prompt")
    agent.send(id=0, method="fs/read_text_file", params={"sessionId": "s", "path": str(root / "file")})
    agent.send(id="0", method="_x/request", params={"sessionId": "s"})
    read, other = sorted(
        [editor.receive(), editor.receive()], key=lambda message: message["method"], reverse=True
    )

    agent.respond(prompt, {"stopReason": "end_turn"})
    assert editor.receive() == {"jsonrpc": "2.0", "id": 0, "result": {"stopReason": "end_turn"}}
    editor.respond(other, {"value": "t"})
    assert agent.receive() == {"jsonrpc": "2.0", "id": "0", "result": {"value": "t"}}
    editor.respond(read, {"content": "cut \ud83d"})
    assert agent.receive() == {"jsonrpc": "2.0", "id": 0, "result": {"content": "cut \ud83d"}}


def test_non_protocol_output_is_logged_and_not_forwarded(host):
    noise = [b"Loading...", b"\x1b[2Jcleared \xff", b'{"level":"info"}', b"4242", b"[]", b'{"jsonrpc":"2.0",']
    host.agent.run("print('from its stderr', file=sys.stderr, flush=True)")
    host.agent.send_bytes(b"\n".join([*noise, b"", encode_update("real")]) + b"\n")
    assert host.editor.receive_line() == encode_update("real")
    host.editor.finish()
    lines = host.editor.stderr.splitlines()
    lines.remove("from its stderr")
    expected_fragments = ["Loading...", "cleared", "level", "4242", "[]", "jsonrpc"]
    assert all(
        fragment in line and line.isprintable()
        for fragment, line in zip(expected_fragments, lines, strict=True)
    )


def test_oversized_message_fails_its_request(host):
    prompt = host.editor.send_request("session/prompt", sessionId="s", prompt=[])
    host.agent.respond(host.agent.expect("session/prompt"), "x" * 64 * MIB)
    response = host.editor.receive()
    assert response["id"] == prompt and "error" in response
    assert "error" in host.editor.call("session/prompt", sessionId="s", prompt="x" * 64 * MIB)
    host.relay("session/prompt", {"stopReason": "end_turn"}, sessionId="s", prompt=[])


def test_slow_editor_pauses_agent_but_cancel_is_forwarded(host):
    line, sent = encode_update("x" * 300), 0
    while select.select([], [host.agent.write_fd], [], 0.3)[1]:
        host.agent.send_bytes(line + b"\n")
        sent += 1
        assert sent * len(line) < 8 * MIB
    host.editor.notify("session/cancel", sessionId="s")
    host.agent.expect("session/cancel")
    assert all(host.editor.receive_line() == line for _ in range(sent))


def test_blocked_write_does_not_stall_relay(host, root, cleanup):
    directory_fd = os.open(root, os.O_RDONLY)
    cleanup.callback(os.close, directory_fd)
    fcntl.flock(directory_fd, fcntl.LOCK_EX)
    write = host.agent.send_request(
        "fs/write_text_file", sessionId="s", path=str(root / "file"), content="text"
    )
    host.relay("session/prompt", {"stopReason": "end_turn"}, sessionId="s", prompt=[])
    fcntl.flock(directory_fd, fcntl.LOCK_UN)
    assert host.agent.receive() == {"jsonrpc": "2.0", "id": write, "result": {}}


def test_agent_can_write_before_reading_large_response(host, root):
    (root / "large").write_text("x" * 2 * MIB)
    host.agent.send_request("fs/read_text_file", sessionId="s", path=str(root / "large"))
    lines = [encode_update("y" * 1000)] * 1000
    with ThreadPoolExecutor() as pool:
        pool.submit(host.agent.send_bytes, b"\n".join(lines) + b"\n")
        assert [host.editor.receive_line() for _ in lines] == lines
    assert len(host.agent.receive()["result"]["content"]) == 2 * MIB
