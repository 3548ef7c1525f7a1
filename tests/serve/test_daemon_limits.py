"""The daemon's resource limits and timeouts, tested with small values."""

import gc
import os
import select
import time
import tracemalloc
import types

import pytest
from serve.daemons import get_message_texts, is_running, wait_until

from acp_server.serve.events import EventLog
from acp_server.serve.http_session import HttpSession

BLOCK = "x" * 100_000
FLOOD_BLOCK_COUNT = 200  # enough to overflow the socket buffers


def get_earliest_event_id(session):
    return session.subscribe(0).expect("state_resync_required")["earliestAvailableId"]


def test_subscriber_limit_is_enforced_and_disconnect_frees_slot(start_embedded):
    session = start_embedded(subscribers_per_session=1).open()
    first = session.subscribe()
    rejected = session.client.get(f"{session.url}/events")
    assert (*rejected.status_and_code, rejected.headers["Retry-After"]) == (
        503,
        "subscriber_limit_exceeded",
        "5",
    )
    first.close()
    wait_until(lambda: session.client.call("HEAD", f"{session.url}/events").status == 200)


def test_permission_request_over_limit_is_cancelled(start_embedded):
    session = start_embedded(pending_permissions_per_session=1).open()
    request_id = session.request_permission()
    extra = session.agent.call("session/request_permission", sessionId=session.agent_session_id, options=[])
    assert extra["result"] == {"outcome": {"outcome": "cancelled"}}
    assert session.vote(request_id, "yes").status == 200


def test_replay_byte_limit_retains_last_event(start_embedded):
    session = start_embedded(replay_bytes=250_000).open()
    session.send_text(*[BLOCK] * 5)
    session.wait_until_processed()
    assert get_earliest_event_id(session) == 4
    session.send_text(BLOCK * 10)
    session.wait_until_processed()
    assert get_message_texts(session.subscribe(5).read_until("replay_complete")) == [BLOCK * 10]


def test_active_subscriber_receives_events_beyond_replay_limit(start_embedded):
    session = start_embedded(replay_events=2, replay_bytes=1000).open()
    events = session.subscribe()
    texts = [*map(str, range(500)), BLOCK, "last"]
    session.send_text(*texts)
    assert get_message_texts([next(events) for _ in texts]) == texts


def test_shared_budget_evicts_from_largest_log(start_embedded):
    driver = start_embedded(total_event_bytes=1_000_000)
    small, large = driver.open(), driver.open()
    small.send_text(BLOCK)
    large.send_text(*[BLOCK] * 20)
    large.wait_until_processed()
    assert 12 < get_earliest_event_id(large) <= 20
    assert get_message_texts(small.subscribe(0).read_until("replay_complete")) == [BLOCK]
    driver.client.delete(large.url)
    small.send_text(*[BLOCK] * 8)
    small.wait_until_processed()
    assert next(small.subscribe(0))["id"] == 1


def test_closed_session_frees_events_despite_unfinished_turn(start_embedded, cleanup):
    session = start_embedded().open()
    session.start_turn()
    tracemalloc.start()
    cleanup.callback(tracemalloc.stop)
    session.send_text(*[BLOCK] * 100)
    session.wait_until_processed()
    assert tracemalloc.get_traced_memory()[0] > 10_000_000
    session.client.delete(session.url)
    gc.collect()
    assert tracemalloc.get_traced_memory()[0] < 2_000_000


def test_lagging_subscriber_is_dropped_without_blocking_others(start_embedded):
    session = start_embedded(replay_bytes=500_000, subscriber_lag_bytes=1_000_000).open()
    stalled_stream, active_stream = session.subscribe(), session.subscribe()
    for number in range(1, FLOOD_BLOCK_COUNT + 1):
        session.send_text(BLOCK)
        assert next(active_stream)["id"] == number
    *received, last_event = stalled_stream
    assert [event["id"] for event in received] == list(range(1, len(received) + 1))
    assert (last_event["type"], last_event["data"]["droppedAfter"]) == ("client_evicted", len(received))
    assert session.subscribe(len(received)).expect("state_resync_required")["reason"] == "ring_evicted"


def test_stalled_subscriber_is_dropped_and_can_resume(start_embedded):
    driver = start_embedded(subscriber_stall_seconds=0.05, subscribers_per_session=1, replay_bytes=2**25)
    session = driver.open()
    stalled_stream = session.subscribe(query="?maxQueued=16")
    session.send_text(*[BLOCK] * FLOOD_BLOCK_COUNT)
    session.wait_until_processed()
    wait_until(lambda: session.client.call("HEAD", f"{session.url}/events").status == 200)
    *received, last_event = stalled_stream
    assert last_event["type"] == "client_evicted"
    *rest, _ = session.subscribe(len(received), query="?maxQueued=2048").read_until("replay_complete")
    assert [event["id"] for event in received + rest] == list(range(1, FLOOD_BLOCK_COUNT + 1))


def request_permission_without_subscriber(session):
    session.agent.send_request("session/request_permission", sessionId=session.agent_session_id, options=[])
    session.wait_until_processed()


@pytest.fixture
def clock(monkeypatch):
    """A fake monotonic clock for sessions, which the test advances by setting `now`."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time_ns=time.time_ns)
    for cls in (HttpSession, EventLog):
        monkeypatch.setattr(f"{cls.__module__}.time", clock)
    return clock


def test_idle_sessions_expire(start_embedded, clock):
    driver = start_embedded(session_idle_seconds=0.2)
    retained = subscribed, in_turn, with_heartbeat, unsubscribed, recently_requested = [
        driver.open() for _ in range(5)
    ]
    expired = _, awaiting_vote, ignoring_cancel = [driver.open() for _ in range(3)]
    subscribed.subscribe()
    stream = unsubscribed.subscribe()
    for session in (in_turn, recently_requested, awaiting_vote, ignoring_cancel):
        session.start_turn()
    request_permission_without_subscriber(awaiting_vote)
    driver.client.post(f"{ignoring_cancel.url}/cancel")
    driver.agent.expect("session/cancel")

    clock.now = 0.15
    stream.close()
    request_permission_without_subscriber(recently_requested)
    assert with_heartbeat.is_open()
    clock.now = 0.3
    wait_until(lambda: driver.client.get("/health", deep=1)["sessions"] <= len(retained))
    assert [session for session in retained + expired if session.is_open()] == retained


@pytest.mark.parametrize(("method", "timeout"), [("initialize", 1), ("session/new", 2)])
def test_agent_timeout_before_first_session_stops_agent(start_embedded, method, timeout):
    driver = start_embedded(agent_response_timeout_seconds=timeout)
    pending = driver.request_session()
    if method == "session/new":
        driver.respond_to_initialize()
    hung_agent = driver.agent or driver.agent_listener.accept_agent()
    rejected = pending.read_response()
    assert rejected.status_and_code == (502, "agent_failed") and method in rejected["error"]
    assert not is_running(hung_agent.pid)


def test_session_creation_timeout_keeps_other_sessions(start_embedded, root):
    driver = start_embedded(agent_response_timeout_seconds=2)
    session = driver.open()
    assert driver.request_session().read_response().status_and_code == (502, "agent_failed")
    driver.respond_to_new_session("late")
    assert "error" in driver.agent.write(root / "f", "", "late")
    assert session.is_open() and driver.client.get("/health", deep=1)["sessions"] == 1


def test_agent_that_never_reads_gets_backpressure(driver):
    driver.open()
    request = b'{"jsonrpc":"2.0","id":"%s","method":"x/unknown"}\n' % (b"i" * 400)
    sent_bytes = 0
    while sent_bytes < 20_000_000 and select.select([], [driver.agent.write_fd], [], 1)[1]:
        sent_bytes += os.write(driver.agent.write_fd, request)
    assert sent_bytes < 20_000_000
    assert driver.agent.receive()["error"]["code"] == -32601
