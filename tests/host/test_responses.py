"""Every request gets a response, however a peer behaves."""

import json
import resource
import time

import pytest

from support.agents import BOTH_FILE_METHODS
from support.fake_agent import line as encode_line

MIB = 1024 * 1024
DEEP_JSON = "[" * 1100 + "]" * 1100
# Responses that a strict JSON-RPC peer would reject. ID is a placeholder for the request id.
MALFORMED_RESPONSES = {
    "NaN": b'{"jsonrpc":"2.0","id":ID,"result":{"usage":NaN}}',
    "deep": b'{"jsonrpc":"2.0","id":ID,"result":%b}' % DEEP_JSON.encode(),
    "deep, in a batch": b'[{"jsonrpc":"2.0","result":{"a":"]","b":%b},"id":ID,"_meta":{}}]'
    % DEEP_JSON.encode(),
    "id last": b'{"result":{"id":"inner","usage":-Infinity},"jsonrpc":"2.0","id":ID}',
    "not UTF-8": b'{"jsonrpc":"2.0","id":ID,"result":"\xff"}',
    "truncated": b'{"jsonrpc":"2.0","id":ID,"result":{"stopRea',
    "no version": b'{"id":ID,"result":{}}',
    "null method": b'{"jsonrpc":"2.0","id":ID,"method":null,"params":null,"result":{}}',
    "no result": b'{"jsonrpc":"2.0","id":ID}',
    "id in the middle": b'{"result":{"usage":NaN},"id":ID,"jsonrpc":"2.0","_meta":{}}',
    "NaN in a batch": b'[{"jsonrpc":"2.0","id":ID,"result":{"usage":NaN}}]',
    "no result in a batch": b'[{"jsonrpc":"2.0","id":ID}]',
}


@pytest.fixture
def open_host(start_host, root):
    def start_with_session(capabilities=None, **popen_options):
        host = start_host(**popen_options)
        host.initialize(capabilities)
        host.new_session(root)
        return host

    return start_with_session


def test_malformed_response_becomes_error_for_requester(open_host):
    host = open_host(BOTH_FILE_METHODS)
    for name, line in MALFORMED_RESPONSES.items():
        request_id = host.editor.send_request("session/prompt", sessionId="s", prompt=[])
        host.agent.receive()
        read_id = host.agent.send_request("fs/read_text_file", sessionId="s", path="file")
        host.editor.receive()
        host.editor.send_bytes(line.replace(b"ID", b"%d" % read_id) + b"\n")
        assert "error" in host.agent.receive(), name
        host.agent.send_bytes(line.replace(b"ID", b"%d" % request_id) + b"\n")
        response = host.editor.receive()
        assert (response["id"], "error" in response) == (request_id, True), name
    host.relay("session/prompt", {"stopReason": "end_turn"}, sessionId="s", prompt=[])


@pytest.mark.parametrize("template", [b"%b\n", b"[%b]\n"])
def test_malformed_request_is_rejected_and_not_forwarded(open_host, template):
    host = open_host()
    for sender in (host.editor, host.agent):
        sender.send_bytes(
            template % b'{"jsonrpc":"2.0","id":"x","method":"session/prompt","params":{"a":NaN}}'
        )
        response = sender.receive()
        assert (response["id"], response["error"]["code"]) == ("x", -32600)
    host.relay("x/next", {})


def test_oversized_response_is_matched_by_trailing_id(open_host):
    host = open_host()
    request_id = host.editor.send_request("x/work")
    host.agent.receive()
    host.agent.send_bytes(b'{"result":["%b"],"jsonrpc":"2.0","id":%d}\n' % (b"x" * 65 * MIB, request_id))
    assert host.editor.receive()["id"] == request_id


def test_cancel_and_result_are_forwarded_at_pending_request_limit(open_host):
    host = open_host(BOTH_FILE_METHODS)
    request_id = host.editor.send_request("session/prompt", sessionId="s", prompt=[])
    prompt_request = host.agent.receive()
    for _ in range(1024):
        read_id = host.agent.send_request("fs/read_text_file", sessionId="s", path="file")
        assert host.editor.receive()["id"] == read_id
    assert "has not answered 1024" in host.agent.read("file")["error"]["message"]
    assert "has not answered 1024" in host.agent.call("session/request_permission")["error"]["message"]
    host.agent.notify("$/cancel_request", requestId=read_id)
    host.agent.respond(prompt_request, {"stopReason": "cancelled"})
    assert host.editor.receive()["params"] == {"requestId": read_id}
    assert host.editor.receive()["id"] == request_id


def encode_batch(count, method, **params):
    requests = [
        {"jsonrpc": "2.0", "id": index, "method": method, "params": {"sessionId": "s", **params}}
        for index in range(count)
    ]
    return json.dumps(requests).encode() + b"\n"


def test_batch_of_large_reads_respects_backpressure(open_host, root):
    (root / "large").write_text("x" * 5_000_000)
    host = open_host(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (300 * MIB, 300 * MIB)))
    host.agent.send_bytes(encode_batch(100, "fs/read_text_file", path="large"))
    assert all(len(host.agent.receive_line()) > 5_000_000 for _ in range(100))


def test_pending_editor_writes_do_not_retain_content(open_host):
    memory_limit = 250 * MIB
    host = open_host(
        BOTH_FILE_METHODS,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit)),
    )
    for index in range(60):
        write_id = host.agent.send_request(
            "fs/write_text_file", sessionId="s", path=f"{index}", content="x" * 5 * MIB
        )
        assert len(host.editor.receive_line()) > 5 * MIB
    host.editor.send(id=write_id, result={})
    assert host.agent.receive()["result"] == {}


def test_slow_agent_pauses_editor_responses(open_host):
    host = open_host(BOTH_FILE_METHODS)
    host.agent.send_bytes(encode_batch(40, "fs/read_text_file", path="large"))
    request_ids, sent_ids = [host.editor.receive()["id"] for _ in range(40)], []

    def generate_responses():
        for request_id in request_ids:
            yield encode_line(id=request_id, result={"content": "x" * MIB})
            sent_ids.append(request_id)

    host.editor.send_in_background(generate_responses())
    time.sleep(1)  # let the host read until back-pressure stops it
    assert len(sent_ids) < 10
    assert [host.agent.receive()["id"] for _ in request_ids] == request_ids


def test_editor_batch_is_limited_to_1000_requests(open_host):
    host = open_host()
    host.editor.send_bytes(encode_batch(1001, "session/prompt", prompt=[]))
    assert all("at most 1000" in host.editor.receive()["error"]["message"] for _ in range(1001))


@pytest.mark.parametrize(("count", "expected_key"), [(1000, "result"), (1001, "error")])
def test_agent_batch_is_limited_to_1000_requests(open_host, root, count, expected_key):
    (root / "file").touch()
    host = open_host()
    host.agent.send_bytes(encode_batch(count, "fs/read_text_file", path="file"))
    assert all(expected_key in host.agent.receive() for _ in range(count))


def test_unicode_line_separators_are_escaped(open_host, root):
    (root / "file").write_text("a\u2028b\u2029c €")
    host = open_host()
    host.agent.send_request("fs/read_text_file", sessionId="s", path="file")
    line = host.agent.receive_line().decode()
    assert len(line.splitlines()) == 1 and json.loads(line)["result"]["content"] == "a\u2028b\u2029c €"


@pytest.mark.parametrize(
    ("option", "expected_text"),
    [("--workspace=/no/such", "/no/such"), ("--reads=lokal", "local"), ("--oops", "--oops")],
)
def test_invalid_option_is_reported_in_initialize_response(start, option, expected_text):
    editor = start(option, "--", "cat")
    error = editor.call("initialize", protocolVersion=1)["error"]
    assert error["code"] == -32001 and expected_text in error["message"]
    assert editor.finish() == 2 and expected_text in editor.stderr


def test_agent_exit_error_includes_stderr_tail(open_host):
    host = open_host()
    host.editor.send_request("x/work")
    host.agent.receive()
    host.agent.run(r"os.write(2, b'early\n' * 1000 + b'\x1b[31mNo API key\x1b[0m\x07\n'); os._exit(1)")
    message = host.editor.receive()["error"]["message"]
    assert message.endswith(r"No API key\x07") and len(message) < 300
    host.editor.finish()
    assert host.editor.stderr.count("early") == 1000
