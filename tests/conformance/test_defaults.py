"""Recordings with history and sandbox enabled, which include acp-server's internal messages."""

import json
import os
import socket
import urllib.parse

import pytest

from acp_server.conformance import replay
from support.peers import COMMAND, TIMEOUT_SECONDS
from support.turns import read_tree


def send_prompt(host, text, agent_action=None):
    """Run a turn or a slash command. Return acp-server's notices, and the prompt blocks sent to the agent."""
    host.editor.send_request("session/prompt", sessionId="s", prompt=[{"type": "text", "text": text}])
    blocks = []
    if agent_action:
        request = host.agent.expect("session/prompt")
        blocks = request["params"]["prompt"]
        agent_action()
        host.agent.respond(request, {"stopReason": "end_turn"})
    notices = ""
    while "method" in (message := host.editor.receive()):
        notices += json.dumps(message)
    assert message["result"] == {"stopReason": "end_turn"}
    return notices, blocks


@pytest.fixture
def open_with_defaults(start_host, recording, root):
    def start_session(*options):
        host = start_host("--record", recording, *options, receives_commands=True)
        host.initialize({"terminal": True})
        host.new_session(root)
        return host

    return start_session


@pytest.mark.parametrize("sandbox", ["--sandbox", "--no-sandbox"])
def test_notices_and_undo_replay(open_with_defaults, root, outside, replay_recording, sandbox):
    for name in ("read", "written", "by the shell", ".env"):
        (root / name).write_text(f"old {name}")
    host = open_with_defaults(sandbox)
    agent = host.agent

    def run_agent_turn():
        agent.notify(
            "session/update",
            sessionId="s",
            update={"sessionUpdate": "available_commands_update", "availableCommands": [{"name": "own"}]},
        )
        assert "error" in agent.read(outside / "secret.txt") and "error" in agent.read(root / ".env")
        assert "result" in agent.read(root / "read") and "result" in agent.write(root / "written", "new")
        assert "result" in agent.write(root / "folder/added", "new")
        agent.run("open('by the shell', 'w').write('new')")
        (root / ".env").write_text("new .env")

    def verify_files():
        for name in ("read", "written", "by the shell"):
            assert agent.read(root / name)["result"] == {"content": f"old {name}"}
        assert "error" in agent.read(root / "folder/added")
        assert "result" in agent.write(root / "read", "at last")

    assert "Refused" in send_prompt(host, "Go", run_agent_turn)[0]
    assert "by the shell" in send_prompt(host, "/changes")[0]
    assert "Took back" in send_prompt(host, "/undo")[0]
    assert len(send_prompt(host, "Look", verify_files)[1]) > 1
    host.shut_down()
    text = replay_recording()
    assert "Took back" in text and "new .env" not in text and "old .env" not in text
    assert ("no-sandbox" in text.splitlines()[0]) == (sandbox == "--no-sandbox")


def test_replay_does_not_use_user_config_or_state(open_with_defaults, root, recording, scratch_home):
    host = open_with_defaults()
    send_prompt(host, "Go", lambda: host.agent.write(root / "a", "new"))
    host.shut_down()
    config = scratch_home / ".config/acp-server/config.toml"
    config.parent.mkdir(parents=True)
    config.write_text("trusted = false")
    before = read_tree(scratch_home)
    assert os.listdir(scratch_home / ".local/state/acp-server")
    for command in ([], COMMAND):
        replay(recording, command, timeout=TIMEOUT_SECONDS).check()
    assert read_tree(scratch_home) == before
    assert not replay(recording, [*COMMAND, "--config", str(config)], timeout=TIMEOUT_SECONDS).passed


@pytest.mark.parametrize(
    ("header", "arguments"),
    [
        ({"transcript": 1}, ""),
        ({"transcript": 1, "options": {"hide-secrets": False, "untrusted": False}}, ""),
        ({"transcript": 1, "options": {"hide-secrets": True}}, "--hide-secrets"),
        ({"transcript": 2, "options": {"hide-secrets": True, "no-history": True}}, "--no-history"),
    ],
)
def test_program_receives_only_non_default_options(tmp_path, header, arguments):
    file = tmp_path / "t.jsonl"
    file.write_text(f"{json.dumps(header)}\n{json.dumps({'end': {'given': arguments}})}\n")
    replay(file, ["sh", "-c", 'printf %s "$*" >given', "sh"]).check()


def test_network_approval_replays(open_with_defaults, root, replay_recording, cleanup):
    port = cleanup.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    host = open_with_defaults()
    proxy = urllib.parse.urlsplit(host.agent.env["HTTPS_PROXY"])

    def run_agent_turn():
        host.agent.run(f"connection = socket.create_connection({(proxy.hostname, proxy.port)})")
        host.agent.run(rf"connection.sendall(b'CONNECT 127.0.0.1:{port} HTTP/1.1\r\nHost: a\r\n\r\n')")
        while "id" not in (request := host.editor.receive()):
            pass
        host.editor.respond(request, {"outcome": {"outcome": "selected", "optionId": "reject_once"}})
        assert "403" in host.agent.run("result = connection.recv(100).decode()")
        assert "result" in host.agent.write(root / "a", "new")

    send_prompt(host, "Go", run_agent_turn)
    send_prompt(host, f"/allow 127.0.0.1:{port}")
    host.shut_down()
    text = replay_recording()
    assert "Let the agent connect" in text and "reject_once" in text
