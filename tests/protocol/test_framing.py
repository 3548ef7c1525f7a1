import itertools
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.protocol.framing import DroppedMessage, LineSplitter

MAX_LINE_BYTES = 8
streams = st.lists(st.sampled_from([b"\n", b"\r", b"a", b"bcd", b"efghi", "é\u2028".encode()])).map(b"".join)


def split_in_chunks(data, chunk_sizes, max_bytes):
    splitter, lines = LineSplitter(max_bytes), []
    for size in itertools.cycle(chunk_sizes):
        if not data:
            return lines + splitter.finish()
        lines += splitter.feed(data[:size])
        data = data[size:]
    raise AssertionError("chunk_sizes is empty")


@settings(max_examples=400)
@given(streams, st.lists(st.integers(1, MAX_LINE_BYTES), min_size=1))
def test_lines_are_independent_of_chunk_boundaries(data, chunk_sizes):
    lines = data.removesuffix(b"\n").split(b"\n") if data else []
    assert split_in_chunks(data, chunk_sizes, MAX_LINE_BYTES) == [
        line if len(line) <= MAX_LINE_BYTES else DroppedMessage() for line in lines
    ]


def test_oversized_line_is_reported_once_and_not_buffered(cleanup):
    splitter, chunk = LineSplitter(100_000), b"x" * 60_000
    tracemalloc.start()
    cleanup.callback(tracemalloc.stop)
    assert [line for _ in range(500) for line in splitter.feed(chunk)] == [DroppedMessage()]
    assert tracemalloc.get_traced_memory()[1] < 1_000_000
    assert splitter.feed(b"end\nnext\n") == [b"next"]


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (b'{"jsonrpc":"2.0","id":7,"method":"m","params":"', DroppedMessage(7)),
        (b'{"jsonrpc": "2.0", "id": "a b", "method": "m", "params": "', DroppedMessage("a b")),
        (b'{"id":0,"jsonrpc":"2.0","result":"', DroppedMessage(0, is_response=True)),
        (b'{"jsonrpc":"2.0","id":-1,"error":{"message":"', DroppedMessage(-1, is_response=True)),
        (b'{"jsonrpc":"2.0","method":"m","params":{"id":7,"method":"', DroppedMessage()),
    ],
)
def test_oversized_line_reports_its_id_and_type(head, expected):
    assert split_in_chunks(head + b"x" * 200 + b"\n", [7], 100) == [expected]
