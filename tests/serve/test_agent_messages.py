"""For any agent message, HTTP clients receive parseable events and every turn ends."""

import json

import pytest
from serve.clients import get_event_types
from serve.daemons import (
    COMMANDS_EVENT_ID,
    SessionDriver,
    build_selected_outcome,
    build_text_block,
    get_message_texts,
)

from support.agents import PERMISSION_OPTIONS
from support.peers import get_error_kind

MIB = 1024 * 1024
USAGE = {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}


def build_nested_json(depth):
    return "[" * depth + "]" * depth


def send_update(agent, session_id, kind, **fields):
    agent.notify("session/update", sessionId=session_id, update={"sessionUpdate": kind, **fields})


@pytest.mark.parametrize(
    "option",
    [
        {"worktree": {}},
        {"branch": {"name": "b"}},
        {"modelServiceId": "m"},
        {"sessionId": "mine"},
        {"sourceType": "chat"},
        {"sourceId": "1"},
        {"workspaceCwd": "/"},
    ],
    ids=str,
)
def test_unsupported_session_option_is_rejected(shared_daemon, option):
    rejected = shared_daemon.post("/session", **option)
    assert (*rejected.status_and_code, [rejected["option"]]) == (400, "unsupported_option", list(option))
    assert shared_daemon.get("/health", deep=1)["sessions"] == 0


def test_turn_complete_includes_usage(session):
    events = session.subscribe()
    session.agent.respond(session.start_turn(), {"stopReason": "end_turn", "usage": USAGE})
    assert events.read_until("turn_complete")[-1]["data"]["usage"] == USAGE


def test_early_updates_become_first_events(driver):
    older = driver.open()
    pending = driver.request_session(sessionScope="thread")
    request = driver.agent.expect("session/new")
    send_update(driver.agent, "early", "available_commands_update", availableCommands=[{"name": "init"}])
    send_update(driver.agent, "never named", "agent_message_chunk", content=build_text_block("lost"))
    send_update(driver.agent, "early", "agent_message_chunk", content=build_text_block("first"))
    older.send_text("its own")
    driver.agent.respond(request, {"sessionId": "early"})
    session = SessionDriver(driver, "early", pending.read_response())
    session.send_text("second")
    session.wait_until_processed()
    events = session.subscribe(0).read_until("replay_complete")
    updates = [event["data"].get("update", {}) for event in events]
    *_, commands = (update["availableCommands"] for update in updates if "availableCommands" in update)
    assert commands[0] == {"name": "init"}
    assert get_message_texts(events) == ["first", "second"]
    assert get_message_texts(older.subscribe(0).read_until("replay_complete")) == ["its own"]


def test_early_updates_are_limited(start_embedded):
    driver = start_embedded(early_update_bytes=2500)
    pending = driver.request_session()
    driver.respond_to_initialize()
    request = driver.agent.expect("session/new")
    for letter in "abcde":
        send_update(driver.agent, "early", "agent_message_chunk", content=build_text_block(letter * 1000))
    driver.agent.respond(request, {"sessionId": "early"})
    events = (
        SessionDriver(driver, "early", pending.read_response()).subscribe(0).read_until("replay_complete")
    )
    assert [content[0] for content in get_message_texts(events)] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "content",
    [
        build_text_block("x" * 17 * MIB),
        build_text_block("\0" * 3 * MIB),
        [build_text_block("x" * 2000)] * 9000,
        {"k" * 17 * MIB: 1},
    ],
    ids=["a string", "escapes", "an array", "a name"],
)
def test_oversized_event_is_truncated_and_flagged(session, content):
    events = session.subscribe()
    send_update(session.agent, session.agent_session_id, "agent_message_chunk", content=content)
    session.send_text("y" * 14 * MIB)
    line = events.read_frame()[-1]
    truncated_event = json.loads(line.removeprefix(b"data: "))
    assert (
        len(line) < 16 * MIB
        and truncated_event["_meta"]["truncated"]
        and truncated_event["data"]["sessionId"] == session.id
    )
    if "text" in content:
        assert truncated_event["data"]["update"]["content"]["text"].endswith("[cut by acp-server]")
    complete_event = next(events)
    assert (
        get_message_texts([complete_event]) == ["y" * 14 * MIB] and "truncated" not in complete_event["_meta"]
    )


def test_oversized_permission_request_accepts_votes(session):
    events = session.subscribe()
    call = {"toolCallId": "c", "content": [{"type": "diff", "path": "/f", "newText": "x" * 17 * MIB}]}
    params = {"sessionId": session.agent_session_id, "toolCall": call, "options": PERMISSION_OPTIONS}
    session.agent.send_request("session/request_permission", **params)
    request = next(events)
    assert request["_meta"]["truncated"] and request["data"]["options"] == PERMISSION_OPTIONS
    session.vote(request["data"]["requestId"], "no")
    assert session.agent.receive()["result"] == {"outcome": build_selected_outcome("no")}


@pytest.mark.parametrize("suffix", ["", "\ud800"], ids=["plain", "with a lone surrogate"])
def test_unicode_line_separators_are_escaped_in_all_output(session, root, suffix):
    content, events = f"a\u2028b\u2029c{suffix}", session.subscribe()
    (root / "a\u2028b").write_text("a\u2029b")
    session.send_prompt(content)
    lines = [session.agent.receive_line(), events.read_frame()[-1]]
    raw = json.dumps(build_text_block(content), ensure_ascii=False).encode(errors="backslashreplace")
    chunk = b'{"sessionId":"%b","update":{"sessionUpdate":"x","content":%b}}' % (session.id.encode(), raw)
    session.agent.send_bytes(b'{"jsonrpc":"2.0","method":"session/update","params":%b}\n' % chunk)
    session.agent.send_request(
        "fs/read_text_file", sessionId=session.agent_session_id, path=f"{root}/a\u2028b"
    )
    lines += [events.read_frame()[-1], session.agent.receive_line()]
    for route, path in (("/file", "a\u2028b"), ("/list", ".")):
        lines.append(session.client.get(session.driver.url + route, path=path).raw)
    lines.append(session.client.get("/audit").raw)
    for line in lines:
        assert len(line.decode().splitlines()) == 1 and rb"\u202" in line, line


RESPONSE_TEMPLATES = [
    '"result": {"stopReason": "end_turn", "usage": {"cost": %s}}',
    '"result": {"stopReason": %s}',
    '"error": {"code": 1, "message": %s}',
    '"error": {"code": 1, "message": "no", "data": {"details": %s}}',
]


@pytest.mark.parametrize("in_batch", [False, True], ids=["alone", "in a batch"])
def test_unparseable_or_unencodable_result_ends_turn(session, in_batch):
    events = session.subscribe()
    values = ['["\\ud800", 1e999]', *map(build_nested_json, (200, 300, 900, 950, 975, 990, 1000, 1015))]
    if not in_batch:  # an unparseable line is identified by its prefix and suffix
        values += ["NaN", "-Infinity", "9" * 5000, build_nested_json(1100), build_nested_json(100_000)]
    for payload in (template % value for template in RESPONSE_TEMPLATES for value in values):
        line = f'{{"jsonrpc": "2.0", "id": {json.dumps(session.start_turn()["id"])}, {payload}}}'
        session.agent.send_bytes((f"[{line}]\n" if in_batch else f"{line}\n").encode())
        events.expect("session_update")
        last_event = next(events)
        if last_event["type"] == "prompt_cancelled":
            last_event = next(events)
        assert last_event["type"] in ("turn_complete", "turn_error") and "Infinity" not in json.dumps(
            last_event
        )


def test_subagent_messages_route_to_parent_session(driver, root, outside):
    other, session = driver.open(), driver.open()
    agent, prompt, events = session.agent, session.start_turn(), session.subscribe()
    send_update(agent, session.agent_session_id, "subagent_update", sessionId="child", cwd=str(outside))
    send_update(agent, "child", "subagent_update", sessionId="grandchild")
    send_update(agent, "grandchild", "agent_message_chunk", content=build_text_block("hello"))
    updates = [events.expect("session_update") for _ in range(3)]
    assert [data.get("subagentSessionId") for data in updates] == [None, "child", "grandchild"]
    assert {data["sessionId"] for data in updates} == {session.id}

    assert "result" in agent.write(root / "f", "a", "child")
    assert get_error_kind(agent.write(outside / "f", "a", "child")) == "path_outside_workspace"
    call = {"toolCallId": "c", "kind": "edit", "locations": [{"path": str(outside / "f")}]}
    agent.send_request(
        "session/request_permission", sessionId="child", toolCall=call, options=PERMISSION_OPTIONS
    )
    request = events.expect("permission_request")
    assert request["subagentSessionId"] == "child"
    assert other.vote(request["requestId"], "yes").status == 404
    assert session.vote(request["requestId"], "yes").status == 200
    assert agent.receive()["result"] == {"outcome": build_selected_outcome("yes")}
    assert "result" in agent.write(outside / "f", "a", "child")

    session.end_turn(prompt)
    assert get_event_types(other.subscribe(COMMANDS_EVENT_ID).read_until("replay_complete")) == [
        "replay_complete"
    ]
    driver.client.delete(session.url)
    assert get_error_kind(agent.write(root / "f", "b", "child")) == "permission_denied"


def test_http_write_blocks_agent_write_until_full_read(serve_agent, root):
    session, file = serve_agent("--reads", "delegated").open(), root / "f"
    file.write_text("old\n")
    session.read(file)
    session.client.post("/file/write", path="f", content="one\ntwo\n", mode="overwrite")
    for _ in range(2):
        session.agent.send_request(
            "fs/write_text_file", sessionId=session.agent_session_id, path=str(file), content="mine"
        )
    assert [get_error_kind(session.agent.receive()) for _ in range(2)] == ["hash_mismatch"] * 2
    session.agent.read(file, session.agent_session_id, limit=1)
    assert get_error_kind(session.write(file)) == "hash_mismatch" and file.read_text() == "one\ntwo\n"
    session.read(file)
    assert "result" in session.write(file)


def test_stale_write_with_local_reads_fails_once_and_keeps_approval(serve_agent, outside):
    # Without the sandbox, the file is visible to the agent.
    session, file = serve_agent("--no-sandbox").open(), outside / "secret.txt"
    session.request_and_vote("yes", "edit", file)
    session.read(file)
    file.write_text("changed meanwhile\n")
    assert get_error_kind(session.write(file)) == "hash_mismatch"
    assert "result" in session.write(file, "retried")
    assert get_error_kind(session.write(file)) == "path_outside_workspace" and file.read_text() == "retried"
