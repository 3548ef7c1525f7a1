"""Throughput of session event streams, with a fake agent that sends updates at its maximum rate."""

import contextlib
import selectors
import time
from types import SimpleNamespace

import httptools
import orjson

from bench_suite import inputs
from bench_suite.measure import (
    BYTES,
    COARSE_SAMPLING,
    MB,
    PER_SECOND,
    SINGLE_SAMPLE,
    BenchmarkCase,
    PerformanceTarget,
    Sampling,
    UnexpectedResponseError,
    check_equal,
)
from bench_suite.run_context import FAKE_AGENT_COMMAND, get_or_start, read_peak_memory
from bench_suite.web import start_daemon_in

REQUIRED_PEERS = ()
FAN_OUT_LOAD = (32, 4, 1000)  # session_count, subscriber_count, update_count


def start_daemon_with_agent(context):
    return start_daemon_in(
        context, inputs.define_repository(50).materialize(context), "--", *FAKE_AGENT_COMMAND
    )


def measure_delivery_rate(context, server, session_count, subscriber_count, update_count):
    """Run one turn in each session, and return the updates delivered per second to all subscribers."""
    session_params = {"sessionScope": "thread"}
    sessions = [server.call("POST /session", session_params)["sessionId"] for _ in range(session_count)]
    with contextlib.ExitStack() as stack:
        streams = {}
        for session in sessions * subscriber_count:
            stream = stack.enter_context(server.connect())
            stream.sendall(server.build_request(f"GET /session/{session}/events"))
            streams[stream] = session, bytearray(stream.recv(65536))
        started = time.perf_counter()
        for session in sessions:
            server.call(
                f"POST /session/{session}/prompt", {"prompt": [{"type": "text", "text": str(update_count)}]}
            )
        _receive_turns(streams)
        seconds = time.perf_counter() - started
    for session, received in streams.values():
        _check_events(received, session, update_count)
    for session in sessions:
        server.call(f"DELETE /session/{session}")
    return len(streams) * update_count / seconds


def _receive_turns(streams):
    with selectors.DefaultSelector() as selector:
        for stream, (_, received) in streams.items():
            selector.register(stream, selectors.EVENT_READ, received)
        while selector.get_map():
            for key, _ in selector.select():
                data = key.fileobj.recv(65536)
                if not data:
                    raise UnexpectedResponseError(f"a stream ended with {key.data[-300:]}")
                key.data.extend(data)
                if b"event: turn_" in key.data[-1000:] and key.data.endswith(b"\n\n\r\n"):
                    selector.unregister(key.fileobj)


def _check_events(response, session, update_count):
    body = bytearray()
    httptools.HttpResponseParser(SimpleNamespace(on_body=body.extend)).feed_data(response)
    events = [orjson.loads(line[5:]) for line in body.splitlines() if line.startswith(b"data:")]
    ids = [event["id"] for event in events if "id" in event]
    check_equal(ids, list(range(ids[0], ids[0] + len(ids))), "event ids")
    chunks = [
        (event["data"]["sessionId"], int(event["data"]["update"]["content"]["text"]))
        for event in events
        if event["data"].get("update", {}).get("sessionUpdate") == "agent_message_chunk"
        if "acp-server" not in event["data"]["update"]["content"]["text"]  # skip acp-server's notices
    ]
    check_equal(chunks, [(session, number) for number in range(update_count)], "updates")
    check_equal(events[-1]["type"], "turn_complete", "last event type")


def make_delivery_sampler(*load):
    return lambda context: measure_delivery_rate(
        context, get_or_start(context, start_daemon_with_agent), *load
    )


def measure_memory(context):
    with start_daemon_with_agent(context) as server:
        measure_delivery_rate(context, server, *FAN_OUT_LOAD)
        return read_peak_memory(server.process)


CASES = [
    BenchmarkCase(
        "events",
        "Updates from one session to one subscriber",
        PER_SECOND,
        make_delivery_sampler(1, 1, 40_000),
        target=PerformanceTarget("absolute", 20_000),
        sampling=COARSE_SAMPLING,
    ),
    BenchmarkCase(
        "crowd",
        "Deliveries to 32 sessions of 4 subscribers, none lost or reordered",
        PER_SECOND,
        make_delivery_sampler(*FAN_OUT_LOAD),
        target=PerformanceTarget("absolute"),
        sampling=Sampling(3, 1, warmup_rounds=0),
    ),
    BenchmarkCase(
        "memory",
        "Peak memory over those",
        BYTES,
        measure_memory,
        target=PerformanceTarget("absolute", 200 * MB),
        sampling=SINGLE_SAMPLE,
    ),
]
