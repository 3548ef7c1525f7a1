"""Turns and acp-server's messages during them, with a plugin that the test can block."""

import sys
import time
from pathlib import Path

import pytest

from support.agents import Host
from support.peers import TIMEOUT_SECONDS

HOST_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("slow_host.py"))]
END_TURN_RESULT = {"stopReason": "end_turn"}


@pytest.fixture
def initialized_host(start, agent_listener):
    host = Host(
        start(*agent_listener.command, command=HOST_COMMAND, receives_commands=True),
        agent_listener.accept_agent(),
    )
    host.initialize()
    return host


@pytest.fixture
def host(initialized_host, root):
    initialized_host.new_session(root)
    assert get_command_names(initialized_host.editor.receive()) == ["echo"]
    return initialized_host


@pytest.fixture
def wait_for_checkpoints(root):
    """Wait until `count` checkpoints have been logged since the session opened, and return them."""

    def wait_for_count(count):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while len(lines := (root / "checkpoints").read_text().splitlines()[1:]) < count:
            assert time.monotonic() < deadline, lines
            time.sleep(0.01)
        return lines

    return wait_for_count


def get_command_names(message):
    return [command["name"] for command in message["params"]["update"]["availableCommands"]]


def send_prompt(host, text):
    return host.editor.send_request("session/prompt", sessionId="s", prompt=[{"type": "text", "text": text}])


def get_notice_text(message):
    return message["params"]["update"]["content"]["text"].strip().removeprefix("**acp-server:** ")


def send_command_list(host, *names, session="s"):
    commands = [{"name": name, "description": "the agent's"} for name in names]
    update = {"sessionUpdate": "available_commands_update", "availableCommands": commands}
    host.agent.notify("session/update", sessionId=session, update=update)


def test_relay_continues_while_turn_starts_and_ends(host, root, wait_for_checkpoints):
    (root / "start").touch()
    (root / "end").touch()
    request_id = send_prompt(host, "first line\nsecond")
    host.editor.notify("x/about", sessionId="s")
    host.relay("x/other", {})
    (root / "start").unlink()
    agent_request = host.agent.expect("session/prompt")
    host.agent.expect("x/about")  # queued behind its session's prompt

    tool_call = {"toolCallId": "c", "kind": "execute", "rawInput": {"command": ["rm", "a b"]}}
    host.agent.notify("session/update", sessionId="s", update={"sessionUpdate": "tool_call", **tool_call})
    host.agent.respond(agent_request, END_TURN_RESULT)
    assert host.editor.receive()["method"] == "session/update"
    assert wait_for_checkpoints(2) == ["start first line", "end end_turn rm 'a b'"]
    host.relay("x/other", {})
    (root / "end").unlink()
    assert host.editor.receive() == {"jsonrpc": "2.0", "id": request_id, "result": END_TURN_RESULT}


@pytest.mark.parametrize("method", ["session/cancel", "$/cancel_request"])
def test_prompt_cancelled_while_preparing_is_not_forwarded(host, root, wait_for_checkpoints, method):
    (root / "start").touch()
    request_id = send_prompt(host, "one")
    wait_for_checkpoints(1)
    host.editor.notify(method, **{"sessionId": "s"} if "session" in method else {"requestId": request_id})
    assert host.editor.receive()["result"] == {"stopReason": "cancelled"}
    host.agent.expect(method)
    (root / "start").unlink()
    send_prompt(host, "two")
    assert host.agent.expect("session/prompt")["params"]["prompt"][0]["text"] == "two"
    assert wait_for_checkpoints(3) == ["start one", "end cancelled", "start two"]


def test_cancel_applies_to_queued_prompt(host, root, wait_for_checkpoints):
    (root / "start").touch()
    request_ids = [send_prompt(host, "first"), send_prompt(host, "second")]
    wait_for_checkpoints(1)
    host.editor.notify("session/cancel", sessionId="s")
    responses = [host.editor.receive() for _ in request_ids]
    assert [(response["id"], response["result"]["stopReason"]) for response in responses] == [
        (request_id, "cancelled") for request_id in request_ids
    ]
    (root / "start").unlink()
    host.agent.expect("session/cancel")
    send_prompt(host, "third")
    assert host.agent.expect("session/prompt")["params"]["prompt"][0]["text"] == "third"


@pytest.mark.parametrize(("count", "size"), [(1024, 0), (4, 16 * 1024 * 1024)])
def test_session_queue_is_limited_but_accepts_cancel(host, root, wait_for_checkpoints, count, size):
    (root / "start").touch()
    request_id = send_prompt(host, "one")
    wait_for_checkpoints(1)
    for number in range(count + 1):
        host.editor.notify("x/note", sessionId="s", number=number, padding="x" * size)
    assert "Too many messages" in host.editor.call("x/ask", sessionId="s")["error"]["message"]
    host.relay("x/other", {}, sessionId="another")

    host.editor.notify("session/cancel", sessionId="s")
    assert host.editor.receive() == {
        "jsonrpc": "2.0",
        "id": request_id,
        "result": {"stopReason": "cancelled"},
    }
    assert [host.agent.expect("x/note")["params"]["number"] for _ in range(count)] == list(range(count))
    host.agent.expect("session/cancel")

    send_prompt(host, "two")  # the queue has capacity again
    host.editor.send_request("x/ask", sessionId="s")
    host.relay("x/other", {})
    (root / "start").unlink()
    host.agent.expect("session/prompt")
    host.agent.expect("x/ask")


def test_overlapping_prompts_share_one_turn(host, wait_for_checkpoints):
    request_ids = [send_prompt(host, "one"), send_prompt(host, "two")]
    first, second = host.agent.receive(), host.agent.receive()
    host.agent.respond(second, END_TURN_RESULT)
    assert (host.editor.receive()["id"], wait_for_checkpoints(1)) == (request_ids[1], ["start one"])
    host.agent.respond(first, END_TURN_RESULT)
    assert (host.editor.receive()["id"], wait_for_checkpoints(2)) == (
        request_ids[0],
        ["start one", "end end_turn"],
    )


def test_prompt_after_cancel_ends_unfinished_turn(host, wait_for_checkpoints):
    request_id = send_prompt(host, "one")
    first = host.agent.receive()
    host.editor.notify("session/cancel", sessionId="s")
    host.agent.expect("session/cancel")
    send_prompt(host, "two")
    host.agent.expect("session/prompt")
    host.agent.respond(first, {"stopReason": "cancelled"})
    assert host.editor.receive()["id"] == request_id
    assert wait_for_checkpoints(3) == ["start one", "end cancelled", "start two"]


@pytest.mark.parametrize("interruption", ["agent exit", "SIGTERM", "session/close"])
def test_interrupted_turn_ends_before_its_session(host, wait_for_checkpoints, interruption):
    send_prompt(host, "one")
    host.agent.receive()
    if interruption == "agent exit":
        host.agent.run("os._exit(1)")
        assert "status 1" in host.editor.receive()["error"]["message"]
    elif interruption == "SIGTERM":
        host.editor.process.terminate()
    else:
        host.relay(interruption, {}, sessionId="s")
    assert [line.split()[0] for line in wait_for_checkpoints(3)] == ["start", "end", "close"]


def test_plugin_failure_rejects_prompt_but_not_result(host, root):
    (root / "fail-start").touch()
    send_prompt(host, "one")
    assert "No start" in host.editor.receive()["error"]["message"]
    (root / "fail-start").rename(root / "fail-end")
    send_prompt(host, "two")
    assert host.agent.expect("session/prompt", END_TURN_RESULT)["params"]["prompt"][0]["text"] == "two"
    assert "No end" in get_notice_text(host.editor.receive())
    assert host.editor.receive()["result"] == END_TURN_RESULT


def test_session_rejected_by_plugin_accepts_no_prompts(initialized_host, root):
    (root / "fail-open").touch()
    response = initialized_host.editor.call("session/load", sessionId="s", cwd=str(root), mcpServers=[])
    assert "No open" in response["error"]["message"]
    assert "error" in initialized_host.editor.call("session/prompt", sessionId="s", prompt=[])
    (root / "fail-open").unlink()
    initialized_host.new_session(root)


def test_response_to_unforwarded_prompt_is_ignored(host, root, wait_for_checkpoints):
    (root / "start").touch()
    request_id = send_prompt(host, "one")
    wait_for_checkpoints(1)
    host.agent.send(id=request_id, result={"stopReason": "guessed"})
    host.relay("x/other", {})
    (root / "start").unlink()
    host.agent.expect("session/prompt", END_TURN_RESULT)
    assert host.editor.receive()["result"] == END_TURN_RESULT


def test_injected_text_follows_user_prompt(host):
    send_prompt(host, "tell")
    assert [block["text"] for block in host.agent.receive()["params"]["prompt"]] == ["tell", "\n\nfrom us"]


def test_server_commands_are_merged_and_renamed_on_conflict(host):
    send_prompt(host, "/echo a")
    assert get_notice_text(host.editor.receive()) == "`a /echo`"
    assert host.editor.receive()["result"] == END_TURN_RESULT

    send_command_list(host, "echo", "other")
    assert get_command_names(host.editor.receive()) == ["echo", "other", "acp-echo"]
    send_prompt(host, "/acp-echo b")
    assert get_notice_text(host.editor.receive()) == "`b /acp-echo`"
    host.editor.receive()
    send_prompt(host, "/echo c")
    assert host.agent.receive()["params"]["prompt"][0]["text"] == "/echo c"


def test_command_list_sent_before_session_response_is_kept(initialized_host, root):
    initialized_host.editor.send_request("session/new", cwd=str(root), mcpServers=[])
    agent_request = initialized_host.agent.receive()
    send_command_list(initialized_host, "early")
    initialized_host.agent.respond(agent_request, {"sessionId": "s"})
    _, response, command_update = (initialized_host.editor.receive() for _ in range(3))
    assert "result" in response and get_command_names(command_update) == ["early", "echo"]


@pytest.mark.parametrize("is_approved", [True, False])
def test_server_permission_request_is_hidden_from_agent(host, wait_for_checkpoints, is_approved):
    send_prompt(host, "ask")
    agent_request = host.agent.receive()
    _, permission_request = host.editor.receive(), host.editor.receive()
    assert permission_request["params"]["toolCall"]["title"] == "May it?"
    approval = {
        "outcome": {"outcome": "selected", "optionId": permission_request["params"]["options"][0]["optionId"]}
    }
    if is_approved:
        host.editor.respond(permission_request, approval)
        assert wait_for_checkpoints(2)[1] == "chose Yes"
    host.agent.respond(agent_request, END_TURN_RESULT)
    messages = [host.editor.receive() for _ in range(2 if is_approved else 3)]
    if not is_approved:
        assert {"requestId": permission_request["id"]} in [message.get("params") for message in messages]
        assert "chose None" in wait_for_checkpoints(3)
        host.editor.respond(permission_request, approval)
    host.relay("x/other", {})
