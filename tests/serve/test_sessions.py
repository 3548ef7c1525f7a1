"""Sessions and their turns, including agent failures."""

import datetime
import json

import pytest
from serve.clients import get_event_types
from serve.daemons import SessionDriver, build_text_block, get_message_texts, is_running, wait_until

MODES = {"modes": {"currentModeId": "auto", "availableModes": [{"id": "auto"}, {"id": "default"}]}}
MODE_OPTION = {"id": "how", "category": "mode", "options": [{"value": "auto"}, {"value": "default"}]}
MODE_GROUPS = MODE_OPTION | {"options": [{"group": "all", "options": MODE_OPTION["options"]}]}


def test_clients_share_session_unless_scope_is_thread(driver, root):
    thread = driver.open(sessionScope="thread")
    first, second = driver.request_session(), driver.request_session()
    driver.respond_to_new_session()  # one session/new, sent to the same agent
    created, attached = sorted(
        [first.read_response(), second.read_response()], key=lambda response: response["attached"]
    )
    assert created.keys() == {"sessionId", "workspaceCwd", "attached", "clientId", "createdAt"}
    assert (created["workspaceCwd"], created["attached"]) == (str(root), False)
    assert datetime.datetime.fromisoformat(created["createdAt"]).tzinfo
    assert attached == created | {"attached": True, "clientId": attached["clientId"]}
    assert attached["clientId"] != created["clientId"] and thread.id != created["sessionId"]
    assert driver.agent.cwd == str(root)


def test_attach_does_not_wait_for_other_session_creation(driver):
    shared = driver.open(sessionScope="single")
    slow = driver.request_session(sessionScope="thread")
    request = driver.agent.expect("session/new")
    assert driver.request_session().read_response()["sessionId"] == shared.id
    driver.agent.respond(request, {"sessionId": "slow"})
    assert slow.read_response().status == 200


def test_invalid_session_request_is_rejected(driver, root, outside):
    for cwd in ("relative", outside, root / "inner", "/\0"):
        assert driver.request_session(cwd=str(cwd)).read_response().status_and_code == (
            400,
            "workspace_mismatch",
        )
    assert driver.request_session(sessionScope="all").read_response().status_and_code == (
        400,
        "invalid_session_scope",
    )
    assert driver.request_session(approvalMode=5).read_response().status == 400


@pytest.mark.parametrize(
    ("mode_fields", "body", "method", "params"),
    [
        (MODES, {}, "session/set_mode", {"modeId": "default"}),
        (MODES, {"approvalMode": "auto"}, "session/set_mode", {"modeId": "auto"}),
        *(
            (
                {"configOptions": [option]},
                {},
                "session/set_config_option",
                {"configId": "how", "value": "default"},
            )
            for option in (MODE_OPTION, MODE_GROUPS)
        ),
    ],
)
def test_mode_is_requested_value_or_default(driver, mode_fields, body, method, params):
    pending = driver.request_session(**body)
    agent_session_id = driver.respond_to_new_session(**mode_fields)
    assert driver.agent.expect(method, {})["params"] == {"sessionId": agent_session_id, **params}
    assert pending.read_response().status == 200


@pytest.mark.parametrize("mode_fields", [MODES, {}])
def test_unavailable_mode_is_rejected_and_leaves_no_session(driver, mode_fields):
    pending = driver.request_session(approvalMode="yolo")
    driver.respond_to_new_session(**mode_fields)
    assert pending.read_response().status_and_code == (400, "invalid_approval_mode")
    assert not driver.open(sessionScope="single").open_response["attached"]


def test_set_mode_failure_closes_session(driver):
    pending = driver.request_session()
    agent_session_id = driver.respond_to_new_session(**MODES)
    driver.agent.send(
        id=driver.agent.expect("session/set_mode")["id"], error={"code": -32603, "message": "no"}
    )
    assert pending.read_response().status_and_code == (502, "agent_failed")
    assert driver.client.post(f"/session/{agent_session_id}/heartbeat").status == 404


def test_attach_changes_mode_only_if_requested(driver):
    pending = driver.request_session(approvalMode="auto")
    session_id = driver.respond_to_new_session(**MODES)
    driver.agent.expect("session/set_mode", {})
    assert pending.read_response().status == driver.request_session().read_response().status == 200
    assert driver.request_session(approvalMode="yolo").read_response().status_and_code == (
        400,
        "invalid_approval_mode",
    )
    pending = driver.request_session(approvalMode="default")
    assert driver.agent.expect("session/set_mode", {})["params"]["modeId"] == "default"
    assert pending.read_response()["sessionId"] == session_id


def test_session_closed_during_attach_is_not_found(driver):
    pending = driver.request_session()
    driver.respond_to_new_session(**MODES)
    driver.agent.expect("session/set_mode", {})
    url = f"/session/{pending.read_response()['sessionId']}"
    attaching = driver.request_session(approvalMode="auto")
    request = driver.agent.expect("session/set_mode")
    driver.client.delete(url)
    driver.agent.respond(request, {})
    assert attaching.read_response().status_and_code == (404, "session_not_found")


def test_turn_replays_from_position_in_202_response(session):
    client = session.open_response["clientId"]
    accepted = session.send_prompt("hello", {"X-Qwen-Client-Id": client})
    assert (accepted.status, accepted.keys()) == (202, {"promptId", "lastEventId", "eventEpoch"})
    prompt = session.agent.expect("session/prompt")
    assert prompt["params"] == {"sessionId": session.agent_session_id, "prompt": [build_text_block("hello")]}
    session.send_text("hi")
    session.end_turn(prompt)

    *events, _ = session.subscribe(accepted["lastEventId"], accepted["eventEpoch"]).read_until(
        "replay_complete"
    )
    assert all("serverTimestamp" in event.pop("_meta") for event in events)
    turn = {"v": 1, "promptId": accepted["promptId"], "originatorClientId": client}
    assert events == [
        {"id": number, "type": kind, "data": {"sessionId": session.id, **data}, **turn}
        for number, kind, data in [
            (
                2,
                "session_update",
                {"update": {"sessionUpdate": "user_message_chunk", "content": build_text_block("hello")}},
            ),
            (
                3,
                "session_update",
                {"update": {"sessionUpdate": "agent_message_chunk", "content": build_text_block("hi")}},
            ),
            (4, "turn_complete", {"promptId": accepted["promptId"], "stopReason": "end_turn"}),
        ]
    ]


def test_five_prompts_queue_and_run_sequentially(session):
    events = session.subscribe()
    accepted = [session.send_prompt(str(number))["promptId"] for number in range(5)]
    rejected = session.send_prompt()
    assert (*rejected.status_and_code, rejected.headers["Retry-After"]) == (503, "prompt_queue_full", "5")
    for number, prompt_id in enumerate(accepted):
        prompt = session.agent.expect("session/prompt")
        session.wait_until_processed()
        session.agent.respond(prompt, {"stopReason": "end_turn"})
        turn = events.read_until("turn_complete")
        assert (get_message_texts(turn), turn[-1]["data"]["promptId"]) == ([str(number)], prompt_id)


def test_invalid_prompt_is_rejected_and_session_stays_usable(session):
    def send(prompt):
        return session.client.call("POST", f"{session.url}/prompt", b'{"prompt": %b}' % prompt.encode())

    nested = '[{"a": ' + "[" * 1000 + "]" * 1000 + "}]"
    for prompt in (
        "[]",
        '["text"]',
        "[{}, 5]",
        "{}",
        "null",
        nested,
        json.dumps([build_text_block("")] * 1025),
    ):
        assert send(prompt).status == 400, prompt[:20]
    too_large = session.client.call(
        "POST", f"{session.url}/prompt", headers={"Content-Length": 10 * 2**20 + 1}
    )
    assert too_large.status == 413
    session.start_turn()
    assert get_message_texts(session.subscribe(0).read_until("replay_complete")) == ["hello"]


def test_large_prompts_do_not_block_agent_output(driver):
    busy, *others = [driver.open() for _ in range(3)]
    events = busy.subscribe()
    assert [session.send_prompt("p" * 2_000_000).status for session in others] == [202, 202]
    busy.send_text("still streaming")
    assert get_message_texts([next(events)]) == ["still streaming"]
    assert [driver.agent.receive()["params"]["sessionId"] for _ in others] == [
        session.id for session in others
    ]


def test_cancel_affects_only_current_turn_and_its_requests(session):
    assert session.client.post(f"{session.url}/cancel").status == 204  # idle: nothing is sent to the agent
    prompt = session.start_turn()
    session.send_prompt("next")
    session.request_permission()
    events = session.subscribe()
    assert session.client.post(f"{session.url}/cancel").status == 204
    assert session.agent.expect("session/cancel")["params"] == {"sessionId": session.agent_session_id}
    assert session.agent.receive()["result"] == {"outcome": {"outcome": "cancelled"}}
    late = session.agent.call("session/request_permission", sessionId=session.agent_session_id, options=[])
    assert late["result"] == {"outcome": {"outcome": "cancelled"}}
    session.agent.respond(prompt, {"stopReason": "cancelled"})
    turn = events.read_until("turn_complete")
    assert get_event_types(turn) == ["prompt_cancelled", "permission_resolved", "turn_complete"]
    assert turn[-1]["data"]["stopReason"] == "cancelled"
    assert session.agent.expect("session/prompt")["params"]["prompt"] == [build_text_block("next")]
    assert session.vote(session.request_permission(), "yes").status == 200


def test_agent_error_ends_only_current_turn(session):
    prompt = session.start_turn()
    events = session.subscribe()
    session.agent.send(id=prompt["id"], error={"code": -32000, "message": "Authentication required"})
    events.expect("prompt_cancelled")
    error = events.expect("turn_error")
    assert error["message"].startswith("Authentication required") and error["code"] == "-32000"
    session.start_turn()


def test_turn_error_includes_data_details(session):
    prompt, events = session.start_turn(), session.subscribe()
    error = {"code": -32603, "message": "Internal error", "data": {"details": "quota exceeded"}}
    session.agent.send(id=prompt["id"], error=error)
    assert events.read_until("turn_error")[-1]["data"]["message"] == "Internal error: quota exceeded"


def test_heartbeat_and_client_id_validation(session):
    client = session.open_response["clientId"]
    heartbeat = session.client.post(f"{session.url}/heartbeat", {"X-Qwen-Client-Id": client})
    assert heartbeat == {"sessionId": session.id, "clientId": client, "lastSeenAt": heartbeat["lastSeenAt"]}
    foreign_headers = {"X-Qwen-Client-Id": session.driver.open().open_response["clientId"]}
    assert session.send_prompt(headers=foreign_headers).status_and_code == (400, "invalid_client_id")
    assert session.client.delete(session.url, foreign_headers).status_and_code == (400, "invalid_client_id")


def test_close_ends_all_turns_and_revokes_file_access(driver, root):
    pending = driver.request_session()
    driver.respond_to_initialize(sessionCapabilities={"close": {}})
    session = SessionDriver(driver, driver.respond_to_new_session(), pending.read_response())
    accepted = [session.send_prompt()["promptId"] for _ in range(2)]
    prompt = session.agent.expect("session/prompt")
    events = session.subscribe()
    assert session.client.delete(session.url).status == 204
    _, *turns, closed = events
    assert [(turn["type"], turn["data"]["promptId"]) for turn in turns] == [
        ("turn_complete", prompt_id) for prompt_id in accepted
    ]
    assert closed["data"] == {"sessionId": session.id, "reason": "client_close"}
    session.agent.expect("session/cancel")
    session.agent.expect("session/close", {})
    session.agent.respond(prompt, {"stopReason": "cancelled"})
    assert "error" in session.write(root / "late") and not (root / "late").exists()

    client, url = session.client, session.url
    responses = [client.post(f"{url}/{route}") for route in ("prompt", "cancel", "heartbeat")]
    responses += [session.vote("r", "yes"), client.get(f"{url}/events"), client.delete(url)]
    assert {response.status_and_code for response in responses} == {(404, "session_not_found")}
    assert not driver.open(sessionScope="single").open_response["attached"]


@pytest.mark.parametrize(
    ("exit_statement", "code", "signal"),
    [("os._exit(3)", 3, None), ("os.kill(os.getpid(), 9)", 137, None)],
)
def test_agent_exit_ends_turns_and_requests_with_events(driver, exit_statement, code, signal):
    session, idle = driver.open(sessionScope="single"), driver.open()
    accepted = [session.send_prompt()["promptId"] for _ in range(2)]
    request_id = session.request_permission()
    streams = session.subscribe(), idle.subscribe()
    driver.kill_agent(exit_statement)

    events, idle_events = map(list, streams)
    assert events[0]["data"] == {"requestId": request_id, "outcome": {"outcome": "cancelled"}}
    assert [event["data"]["promptId"] for event in events if event["type"] == "turn_error"] == accepted
    died = {"sessionId": session.id, "reason": "channel_closed", "exitCode": code, "signalCode": signal}
    assert (events[-1]["type"], events[-1]["data"]) == ("session_died", died)
    assert get_event_types(idle_events) == ["session_died"]
    assert session.send_prompt().status == session.vote(request_id, "yes").status == 404
    # A late subscriber must still receive the final events of its prompt.
    assert list(session.subscribe(events[0]["id"] - 1))[:-1] == events

    reopened = driver.open(session.agent_session_id, sessionScope="single")
    assert reopened.agent.pid != session.agent.pid and reopened.id != session.id
    assert reopened.start_turn()["params"]["sessionId"] == session.agent_session_id


@pytest.mark.parametrize("agent_session_id", ["a/b c", "é", "x" * 500])
def test_url_unsafe_session_id_is_replaced(driver, agent_session_id):
    session = driver.open(agent_session_id)
    assert session.start_turn()["params"]["sessionId"] == agent_session_id


@pytest.mark.parametrize(
    ("failing_method", "agent_response", "reason"),
    [
        ("initialize", {"result": {"protocolVersion": 2}}, "version 1"),
        ("initialize", None, "status 3"),
        ("session/new", {"error": {"code": -32000, "message": "Log in first"}}, "Log in first"),
        ("session/new", {"result": {}}, "no id"),
        ("session/new", {"result": None}, "no id"),
        ("session/new", None, "status 3"),
    ],
)
def test_session_creation_failure_is_reported_and_retryable(driver, failing_method, agent_response, reason):
    pending = driver.request_session()
    if failing_method == "initialize":
        driver.agent = driver.agent_listener.accept_agent()
    else:
        driver.respond_to_initialize()
    request = driver.agent.expect(failing_method)
    driver.agent.send(id=request["id"], **agent_response) if agent_response else driver.kill_agent(
        "os._exit(3)"
    )
    rejected = pending.read_response()
    assert rejected.status_and_code == (502, "agent_failed") and reason in rejected["error"]
    if failing_method == "initialize":
        driver.kill_agent()
    assert driver.open().is_open()


def test_agent_start_failure_names_command(start_embedded):
    rejected = start_embedded(agent=["no-such-agent"]).request_session().read_response()
    assert rejected.status_and_code == (502, "agent_failed") and "no-such-agent" in rejected["error"]


def test_workspace_removal_during_session_creation_stops_agent(driver):
    pending = driver.request_session()
    driver.respond_to_initialize()
    request = driver.agent.expect("session/new")
    assert driver.client.delete(driver.url).status_and_code == (409, "workspace_busy")
    removal = driver.client.start_request("DELETE", driver.url, {"force": True})
    wait_until(lambda: driver.client.get(f"{driver.url}/stat", path=".").status == 400)
    driver.agent.respond(request, {"sessionId": "too-late"})
    assert pending.read_response().status in (502, 503)
    assert removal.read_response().status == 200 and not is_running(driver.agent.pid)
    assert driver.client.post("/session/too-late/heartbeat").status == 404


def test_invalid_agent_messages_do_not_affect_session(session):
    events = session.subscribe()
    agent = session.agent
    agent.send_bytes(b"a banner\n[]\n")
    agent.notify("session/update", sessionId="unknown", update={})
    agent.send(method="session/update", params=[1])
    agent.send(id="never asked", result={})
    for depth in range(900, 1030, 5):  # near the depth that Python can parse but not encode
        update = b'{"sessionId": "%b", "update": %b}' % (session.id.encode(), b"[" * depth + b"]" * depth)
        agent.send_bytes(b'{"jsonrpc": "2.0", "method": "session/update", "params": %b}\n' % update)
    assert "error" in agent.call("session/request_permission", sessionId="unknown")
    assert agent.call("terminal/create", sessionId=session.agent_session_id)["error"]["code"] == -32601
    session.send_text("still here")
    frames = [events.read_frame()]
    while b"still here" not in frames[-1][-1]:
        frames.append(events.read_frame())
    assert [lines[0] for lines in frames] == [b"id: %d" % number for number in range(2, len(frames) + 2)]
