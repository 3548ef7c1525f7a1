import asyncio
import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acp_server.protocol.connection import Connection

texts = st.text(st.characters(exclude_categories=["Cs"])) | st.just("cut \ud83d")
ids = st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
values = st.recursive(
    ids | st.booleans(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=4
)


class EchoConnection:
    """A connection with an `echo` method. `sent` collects its output."""

    def __init__(self):
        self.sent = []
        self.connection = Connection(lambda line: self.sent.append(json.loads(line)))
        self.connection.register_handler("echo", lambda params: {"echo": params})

    def receive(self, **fields):
        self.connection.receive(json.dumps({"jsonrpc": "2.0", **fields}).encode())


@given(ids)
def test_response_echoes_request_id(request_id):
    peer = EchoConnection()
    peer.receive(id=request_id, method="echo")
    peer.receive(id=request_id, method="unknown")
    assert [repr(response["id"]) for response in peer.sent] == [repr(request_id)] * 2


@given(st.sampled_from(["echo", "unknown", "$/cancel_request", "$/cancelRequest"]), values)
def test_requests_get_one_response_and_notifications_none(method, params):
    peer = EchoConnection()
    peer.receive(method=method, params=params)
    peer.receive(id=1, method=method, params=params)
    assert [response["id"] for response in peer.sent] == [1]


@given(st.binary() | st.just(b"[" * 100_000) | values.map(lambda value: json.dumps(value).encode()))
def test_connection_survives_any_line(line):
    peer = EchoConnection()
    peer.connection.receive(line)
    peer.receive(id=1, method="echo", params=[])
    assert peer.sent[1:] or not line.removeprefix(codecs.BOM_UTF8).strip()
    assert peer.sent[-1] == {"jsonrpc": "2.0", "id": 1, "result": {"echo": []}}


@pytest.mark.parametrize("is_async", [False, True])
def test_handler_exception_is_not_disclosed(caplog, is_async):
    def raise_error(params):
        raise RuntimeError(params)

    async def raise_error_async(params):
        raise_error(params)

    async def run_exchange():
        peer.receive(id=1, method="crash", params="PRIVATE")
        await peer.connection.wait_until_idle()

    caplog.set_level("DEBUG")
    peer = EchoConnection()
    peer.connection.register_handler("crash", raise_error_async if is_async else raise_error)
    asyncio.run(run_exchange())
    assert peer.sent == [{"jsonrpc": "2.0", "id": 1, "error": {"code": -32603, "message": "Internal error"}}]
    assert "PRIVATE" not in caplog.text


def test_incoming_and_outgoing_requests_can_share_an_id():
    async def run_exchange():
        peer.connection.register_handler("wait", lambda _: asyncio.Event().wait())
        outgoing_future = peer.connection.send_request("question", {}, msg_id=0)
        peer.receive(id=0, method="wait")
        peer.receive(method="$/cancel_request", params={"requestId": 0})
        await peer.connection.wait_until_idle()
        peer.receive(id=0, result="answer")
        return outgoing_future.result(0)

    peer = EchoConnection()
    assert asyncio.run(run_exchange()) == "answer"
    request, cancelled = peer.sent
    assert (request["id"], request["method"]) == (0, "question")
    assert (cancelled["id"], cancelled["error"]["code"]) == (0, -32800)
