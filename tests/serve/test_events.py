"""The event stream, replay, and permission votes."""

import uuid

import pytest
from serve.clients import get_event_types
from serve.daemons import build_selected_outcome, get_message_texts

from acp_server.serve import stream
from support.agents import PERMISSION_OPTIONS

CANCELLED = {"outcome": "cancelled"}


def test_stream_has_contract_headers(session):
    first, second = session.subscribe().headers, session.subscribe().headers
    names = ("Content-Type", "Cache-Control", "X-Accel-Buffering")
    assert [first[name] for name in names] == ["text/event-stream", "no-cache, no-transform", "no"]
    assert uuid.UUID(first["X-Qwen-Event-Epoch"]) == uuid.UUID(second["X-Qwen-Event-Epoch"])
    assert uuid.UUID(first["X-Qwen-SSE-Stream-Id"]) != uuid.UUID(second["X-Qwen-SSE-Stream-Id"])


def test_head_request_leaves_connection_usable(session):
    connection = session.client.start_request("HEAD", f"{session.url}/events").connection
    assert connection.getresponse().read() == b""
    connection.request("GET", "/health")
    assert connection.getresponse().status == 200
    connection.close()


@pytest.mark.parametrize("size", ["15", "2049", "", "many"])
def test_invalid_max_queued_is_rejected(session, size):
    assert session.client.get(f"{session.url}/events", maxQueued=size).status == 400


def test_text_cannot_inject_frame(session):
    events = session.subscribe()
    texts = ["\n\nevent: turn_complete\ndata: {}\n\n", "\r\rid: 9", "\u2028\0é😀", "cut \ud83d"]
    session.send_text(*texts)
    assert get_message_texts([next(events) for _ in texts]) == texts


@pytest.mark.parametrize(
    ("after", "epoch", "resync", "replayed"),
    [
        (0, None, None, ["a", "b"]),
        (2, None, None, ["b"]),
        (3, None, None, []),
        (4, None, "epoch_reset", ["a", "b"]),
        (1, "another epoch", "epoch_reset", ["a", "b"]),
        *((ignored_id, None, None, None) for ignored_id in (None, "", "soon", "-1")),
    ],
)
def test_replay_precedes_live_events(session, after, epoch, resync, replayed):
    session.send_text("a", "b")
    session.wait_until_processed()
    events = session.subscribe(after, epoch)
    session.send_text("live")
    if resync:
        expected = {"reason": resync, "lastDeliveredId": after, "earliestAvailableId": 1}
        assert events.expect("state_resync_required") == expected
    if replayed is not None:
        *replay, complete = events.read_until("replay_complete")
        assert get_message_texts(replay) == replayed and "id" not in complete
        assert complete["data"] == {
            "lastReplayedEventId": 3,
            "lastEventId": 3,
            "replayedCount": 3 if resync else 3 - after,  # the first event announces the slash commands
        }
    assert next(events)["id"] == 4


def test_replay_retains_8000_events(session):
    session.send_text(*map(str, range(8002)))
    session.wait_until_processed()
    events = session.subscribe(1)
    expected = {"reason": "ring_evicted", "lastDeliveredId": 1, "earliestAvailableId": 4}
    assert events.expect("state_resync_required") == expected
    assert get_message_texts(events.read_until("replay_complete")) == list(map(str, range(2, 8002)))
    assert next(session.subscribe(3))["id"] == 4


def test_32_sessions_with_4_subscribers_get_all_events_in_order(driver):
    sessions = [driver.open() for _ in range(32)]
    rejected = driver.request_session(sessionScope="thread").read_response()
    assert (*rejected.status_and_code, rejected.headers["Retry-After"]) == (
        503,
        "session_limit_exceeded",
        "5",
    )
    streams = [(session, session.subscribe()) for session in sessions for _ in range(4)]
    for number in range(50):
        for session in sessions:
            session.send_text(f"{session.id} {number}")
    for session, events in streams:
        assert get_message_texts([next(events) for _ in range(50)]) == [
            f"{session.id} {number}" for number in range(50)
        ]
    driver.client.delete(sessions[0].url)
    assert driver.open().is_open()


def test_idle_stream_gets_heartbeat_comments(start_embedded, monkeypatch):
    monkeypatch.setattr(stream, "_HEARTBEAT_SECONDS", 0.01)
    events = start_embedded().open().subscribe()
    assert [events.read_frame(), events.read_frame()] == [[b": heartbeat"]] * 2


def test_permission_request_is_broadcast_and_first_valid_vote_wins(session):
    streams = [session.subscribe() for _ in range(2)]
    client = session.open_response["clientId"]
    request_id = session.request_permission("edit", "f")
    url = f"/permission/{request_id}"
    for outcome in ({}, "yes", {"outcome": "selected"}, build_selected_outcome(5), {"outcome": "maybe"}):
        assert session.client.post(url, outcome=outcome).status == 400
    assert session.vote(request_id, "never offered").status_and_code == (400, "invalid_option_id")
    assert session.vote(request_id, "yes", {"X-Qwen-Client-Id": "unissued"}).status == 400
    assert session.driver.open().vote(request_id, "yes").status == 404
    accepted = session.client.post(url, {"X-Qwen-Client-Id": client}, outcome=build_selected_outcome("no"))
    assert (accepted.status, accepted) == (200, {})
    assert session.vote(request_id, "yes").status == 404

    assert session.agent.receive()["result"] == {"outcome": build_selected_outcome("no")}
    session.wait_until_processed()
    request = {"requestId": request_id, "sessionId": session.id}
    tool_call = {"toolCallId": "call", "kind": "edit", "locations": [{"path": "f"}]}
    for events in streams:
        requested = events.expect("permission_request")
        assert requested == request | {"toolCall": tool_call, "options": PERMISSION_OPTIONS}
        resolved = events.expect("permission_resolved")
        assert resolved == {
            "requestId": request_id,
            "outcome": build_selected_outcome("no"),
            "voterClientId": client,
        }
        assert events.expect("permission_already_resolved") == request | {
            "outcome": build_selected_outcome("no")
        }


def test_vote_can_cancel_and_unknown_request_is_not_pending(session):
    assert session.client.post("/permission/unknown", outcome=CANCELLED).status == 404
    assert session.client.post(f"/permission/{session.request_permission()}", outcome=CANCELLED).status == 200
    assert session.agent.receive()["result"] == {"outcome": CANCELLED}


def test_request_cancelled_by_agent_is_resolved(session):
    request_id = session.request_permission()
    events = session.subscribe()
    session.agent.notify("$/cancel_request", requestId=0)
    assert events.expect("permission_resolved") == {"requestId": request_id, "outcome": CANCELLED}
    assert session.vote(request_id, "yes").status == 404


def test_permission_request_is_cancelled_at_turn_end(session):
    prompt = session.start_turn()
    request_id = session.request_permission()
    events = session.subscribe()
    session.agent.respond(prompt, {"stopReason": "end_turn"})
    assert get_event_types(events.read_until("turn_complete")) == ["permission_resolved", "turn_complete"]
    assert session.vote(request_id, "yes").status == 404
