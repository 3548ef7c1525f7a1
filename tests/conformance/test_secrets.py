"""Recordings contain no credentials, and still replay."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acp_server.conformance.record.secrets import SecretMasker


def test_credentials_are_masked(start_host, recording, root, replay_recording):
    host = start_host("--record", recording)
    host.initialize()
    host.relay("authenticate", {"_meta": {"jwt": "SECRET-1"}}, methodId="key", _meta={"mine": "SECRET-2"})
    servers = [
        {
            "name": "a",
            "command": "a SECRET-4",
            "args": ["--key=SECRET-3"],
            "env": [{"name": "K", "value": "SECRET-4"}],
        },
        {
            "type": "http",
            "url": "https://h/?SECRET-5",
            "headers": [{"name": "A", "value": "Bearer SECRET-6"}],
        },
    ]
    host.relay(
        "session/new", {"sessionId": "s"}, cwd=str(root), mcpServers=servers, _meta={"apiKey": "SECRET-7"}
    )
    host.new_session(root, "session-2")
    host.relay("_example/set", {}, env={"SESSION": "session-2"})
    assert "result" in host.agent.write("a", "text", session="session-2")
    host.relay("providers/set", {}, headers={"name": "SECRET-8"})
    host.agent.notify("session/update", sessionId="s", update={"text": "bad key SECRET-6", "$ref": 1})
    host.editor.receive()
    host.agent.send_bytes(b"log in with SECRET-9\n")
    host.shut_down()
    text = replay_recording()
    assert "SECRET" not in text
    assert '{"name":"K","value":"***"}' in text and '"methodId":"key"' in text


def test_secret_is_masked_in_later_occurrences(open_session, root, replay_recording):
    keys = [
        "SECRET-in-env",
        "SECRETLETTERS",
        "SECRET/in+args=",
        "SECRET%2Fquery",
        'SECRET"quoted',
        "SECRET-ours",
    ]
    server = {
        "name": "a",
        "command": "server",
        "args": ["--token", keys[2], "--mode", "production"],
        "url": f"https://example.test/mcp?key={keys[3]}",
        "env": [{"name": "A", "value": keys[0]}, {"name": "B", "value": keys[1]}],
        "headers": [{"name": "Authorization", "value": f"Bearer {keys[4]}"}],
    }
    host = open_session(mcpServers=[server], env=os.environ | {"MODEL_API_KEY": keys[5]})
    text = " ".join([*keys, "SECRET/query", json.dumps(keys[4]), "in production"])
    output = dict.fromkeys(["content", "oldText", "id", "path", "method", "output", keys[0]], text)
    diff = {"type": "diff", "path": str(root / "a"), "oldText": text, "newText": text}
    update = {"toolCallId": "c", "title": text, "rawOutput": output, "rawInput": [output], "content": [diff]}
    host.agent.notify("session/update", sessionId="s", update=update)
    assert host.editor.receive()["params"]["update"] == update
    for codec in ("utf-8", "utf-16"):
        (root / codec).write_text(text, codec)
        assert host.agent.read(root / codec)["result"]["content"] == text
        assert host.agent.write(root / codec, text * 200)["result"] == {}
    host.shut_down()
    recorded = replay_recording()
    assert "SECRET" not in recorded and "in production" in recorded


@pytest.mark.parametrize("is_killed", [False, True])
def test_secret_is_masked_in_earlier_occurrences(open_session, root, replay_recording, is_killed):
    host, keys = open_session(), ["SECRET-plain", 'SECRET"quoted', "SECRET-é"]
    text = " ".join(["ordinary words", *keys])
    host.relay("session/prompt", {"stopReason": "end_turn"}, sessionId="s", prompt=[{"text": text}])
    host.agent.notify("session/update", sessionId="s", update={"rawOutput": {keys[0]: f"\ud83d {text}"}})
    host.editor.receive()
    for codec in ("utf-8", "utf-16"):
        (root / codec).write_text(text, codec)
        assert host.agent.read(root / codec)["result"]["content"] == text
    assert "result" in host.agent.write(root / "small", text)
    assert "result" in host.agent.write(root / "large", text * 1000)
    host.relay("_example/set", {}, env=[{"name": "API_KEY", "value": key} for key in keys])
    assert host.agent.read(root / "utf-16")["result"]["content"] == text
    assert "result" in host.agent.write(root / "utf-8", "after")
    if is_killed:
        host.relay("_example/wait", {})  # ensures that the previous response has been recorded
        host.editor.process.kill()
        host.editor.process.wait()
    else:
        host.shut_down()
    recorded = replay_recording()  # fails unless the base64 file is masked like its read result
    assert "SECRET" not in recorded and "ordinary words *** *** ***" in recorded


@pytest.mark.parametrize(
    "name",
    [
        *("secretKey", "secretAccessKey", "privateKey", "passphrase", "cookie", "Set-Cookie", "accessKeyId"),
        *("AWS_SECRET_ACCESS_KEY", "private_key", "client_secret", "passwd", "refreshToken", "x-api-key"),
        "MODEL_KEY",
    ],
)
def test_field_is_masked_by_name(name):
    message = {"a": [{name: "open sesame"}, {"name": name, "value": "x"}], "said": "it is open sesame"}
    masked = SecretMasker("/w").mask(message)
    assert masked == {"said": "it is ***", "a": [{name: "***"}, {"name": name, "value": "***"}]}


def test_ordinary_fields_are_not_masked():
    message = {"key": "Enter", "inputTokens": 12, "secret": True, "keyboard": "qwerty-layout-1"}
    assert SecretMasker("/w").mask(message) == message


@given(st.text("abcXYZ019+/=_-", min_size=8), st.sampled_from(["rawOutput", "content", "text", "_meta"]))
def test_registered_secret_is_always_masked(key, field):
    secrets = SecretMasker("/w")
    secrets.mask({"env": [{"name": "API_KEY", "value": key}]})
    assert secrets.mask({field: {"content": f"<{key}>"}}) == {field: {"content": "<***>"}}
    assert secrets.mask_file(f"<{key}>".encode()) == b"<***>"


def test_recording_stops_at_secret_limit(open_session, recording):
    host = open_session()
    host.relay("_example/set", {}, env=[f"SECRET-{index}" for index in range(2001)])
    host.relay("_example/say", {}, text="SECRET-2000")
    host.shut_down()
    assert "SECRET" not in recording.read_text() and "values that may be secrets" in host.editor.stderr
