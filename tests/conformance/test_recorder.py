"""Records real sessions, deletes their directories, and replays them."""

import json
import os
import shutil
import subprocess

import pytest

from acp_server.conformance import replay
from support.agents import BOTH_FILE_METHODS, PERMISSION_OPTIONS
from support.peers import COMMAND, get_error_kind

ALLOW = {"outcome": {"outcome": "selected", "optionId": "yes"}}


def approve_tool_call(host, kind, path):
    call = {"toolCallId": "c", "kind": kind, "locations": [{"path": str(path)}]}
    host.agent.send_request(
        "session/request_permission", sessionId="s", toolCall=call, options=PERMISSION_OPTIONS
    )
    host.editor.respond(host.editor.receive(), ALLOW)
    assert host.agent.receive()["result"] == ALLOW


def test_files_of_every_kind_replay(start, recording, root, replay_recording):
    files = {
        "crlf.txt": b"\xef\xbb\xbfa\r\nb\r\n",
        "wide.txt": f"in {root}\n".encode("utf-16"),
        "src/self.txt": f"{root} ${{workspace}} ${{$}}\n".encode(),
        "binary": b"\0\1",
        "large.log": b"line\n" * 100_000,
        "read-only": b"x",
        "untouched": b"nobody asked",
    }
    (root / "src").mkdir()
    (root / "empty").mkdir()
    for name, data in files.items():
        (root / name).write_bytes(data)
    (root / "read-only").chmod(0o444)
    (root / "alias").symlink_to(root / "src")
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "fifo")
    server = start("--record", recording)
    server.call("initialize", protocolVersion=1)
    edge_case_paths = [
        "alias/self.txt",
        "loop",
        "fifo",
        "empty",
        "empty/../crlf.txt",
        "crlf.txt/x",
        "no/such",
        "a\0b",
        "",
    ]
    for name in [*list(files)[:-1], *edge_case_paths]:
        server.read(f"{root}/{name}")
        server.read(name, line=2, limit=1)
        server.write(name, f"new\n{root}\n")
        server.read(name)
    assert server.finish() == 0
    assert recording.stat().st_mode & 0o777 == 0o600
    assert "nobody asked" not in replay_recording()


def test_changed_result_fails_replay(start, recording, root):
    (root / "a.txt").write_text("a\r\n")
    server = start("--record", recording)
    server.write("a.txt", "b\n")
    server.finish()
    recording.write_text(recording.read_text().replace(r'"a\r\n"', r'"a\n"'))
    assert r'a.txt.text: expected "b\r\n", got "b\n"' in replay(recording).explain()


def test_denied_files_are_not_recorded(start, recording, root, outside, replay_recording):
    (root / ".env").write_text("hidden secret")
    (root / "private").mkdir()
    (root / "private/way").symlink_to("../name-secret")
    (root / "to-env").symlink_to(".env")
    (root / "out").symlink_to(outside)
    (root / "data.bin").write_bytes(b"\0binary secret")
    server = start("--record", recording, "--hide-secrets", "--hide", "private/")
    denied_paths = [
        ".env",
        "to-env",
        "private/way",
        "out/secret.txt",
        outside / "secret.txt",
        "../outside/secret.txt",
    ]
    for path in [*denied_paths, "../" * 40 + "etc/passwd", f"{root}/{'../' * 40}etc/passwd"]:
        assert "error" in server.read(path)
        assert "error" in server.write(path, "x")
    assert get_error_kind(server.read("data.bin")) == "binary_file"
    assert get_error_kind(server.read("~/notes")) == "path_not_found"
    server.finish()
    text = replay_recording()
    assert " secret" not in text and "name-secret" not in text and "root:" not in text
    puts = [json.loads(line).get("put", {}) for line in text.splitlines()]
    assert {name for put in puts for name in put} == {"to-env", "out", "data.bin"}


def test_pipelined_requests_batches_and_bad_lines_replay(start, recording, root, replay_recording):
    (root / "a").write_bytes(b"old\r\n")
    (root / "link").symlink_to("a")
    server = start("--record", recording)
    for index in range(20):
        server.send_request("fs/write_text_file", sessionId="s", path="a", content=f"{index}\n")
        server.send_request("fs/read_text_file", sessionId="s", path="link")
        server.send_request("fs/write_text_file", sessionId="s", path=f"new/directory/{index}", content="x")
    read = {
        "jsonrpc": "2.0",
        "id": "b",
        "method": "fs/read_text_file",
        "params": {"sessionId": "s", "path": "a"},
    }
    server.send_bytes(json.dumps([read, 7, {"id": 99}]).encode() + b"\n")
    server.send_bytes(b'{"token": "a/secret\n\xff\n\n[]\n12\nnull\n{"id": 98, "method": "x"}\n')
    server.send(id="keys", method="x", params={"$ref": {"$any": "\ud800"}})
    server.notify("fs/write_text_file", sessionId="s", path="quiet", content="x")
    server.finish()
    assert "a/secret" not in replay_recording()


def test_workspace_methods_replay(start, recording, root, replay_recording):
    (root / "sub").mkdir()
    (root / ".gitignore").write_text("*.log\n")
    (root / "a.log").write_text("1\n2\n3\n")
    server = start("--record", recording)
    page = server.call("_workspace/read", path="a.log", limit=1)["result"]
    with (root / "a.log").open("a") as log:
        log.write("4\n")
    assert server.call("_workspace/read", path="a.log", cursor=page["nextCursor"])["result"]["content"]
    assert "error" in server.call(
        "_workspace/edit", path="a.log", oldText="1", newText="", expectedHash=page["hash"]
    )
    assert "result" in server.call("_workspace/write", path="sub/new", content="x", mode="create")
    for method in ("stat", "list", "glob", "audit"):
        assert "result" in server.call(f"_workspace/{method}", path="sub", pattern="**")
    cursor = server.call("_workspace/list", path=".", limit=1)["result"]["nextCursor"]
    assert "result" in server.call("_workspace/list", path=".", cursor=cursor)
    server.finish()
    replay_recording()


@pytest.mark.parametrize("truncated_bytes", [0, 5])
def test_truncated_recording_replays(start, recording, root, truncated_bytes):
    (root / "a").write_text("first")
    server = start("--record", recording)
    server.read("a")
    server.write("a", "second")
    server.read("a")
    server.process.kill()
    server.process.wait()
    os.truncate(recording, recording.stat().st_size - truncated_bytes)
    outcome = replay(recording)
    outcome.check()
    assert "cut off" in outcome.title and "second" in recording.read_text()
    assert not replay(recording, ["true"]).passed


def test_existing_file_is_replaced_with_mode_600(start, recording):
    recording.write_text("old\n" * 1000)
    recording.chmod(0o644)
    assert start("--record", recording).finish() == 0
    assert recording.stat().st_mode & 0o777 == 0o600
    assert "old" not in recording.read_text().splitlines()


def test_second_recorder_fails_without_corrupting_file(
    start, agent_listener, recording, root, replay_recording
):
    first = start("--record", recording)
    first.write("a", "one")
    second = start("--record", recording, "--", *agent_listener.command)
    assert "locked by another acp-server" in second.call("initialize")["error"]["message"]
    first.write("a", "two")
    assert first.finish() == 0
    assert json.loads(replay_recording().splitlines()[-1]) == {"end": {"a": {"text": "two"}}}
    assert start("--record", recording, cwd=recording.parent).finish() == 0


@pytest.mark.parametrize(("path", "cause"), [(".", "Is a directory"), ("no/such", "No such file")])
def test_invalid_recording_path_reports_os_error(start, path, cause):
    server = start("--record", path)
    assert server.finish() == 2
    assert "cannot record to" in server.stderr and cause in server.stderr


def test_committed_env_file_and_absolute_patterns_replay(start, recording, root, replay_recording):
    for name in (".env", ".env.local", "key.pem", "notes"):
        (root / name).write_text(f"in {name}")
    for command in (
        ["init"],
        ["add", ".env"],
        ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m."],
    ):
        subprocess.run(["git", *command], cwd=root, check=True, capture_output=True)
    server = start("--record", recording, "--hide", f"!{root}/key.pem", "--hide", f"{root}/notes")
    readable = [name for name in (".env", ".env.local", "key.pem", "notes") if "result" in server.read(name)]
    assert readable == [".env", "key.pem"]
    server.finish()
    text = replay_recording()
    assert "in .env.local" not in text and "in notes" not in text


def test_write_to_recording_is_also_denied_in_replay(start, root):
    server = start("--record", root / "r.jsonl")
    assert get_error_kind(server.write("r.jsonl", "x")) == "permission_denied"
    server.finish()
    replay(root / "r.jsonl").check()


def test_session_continues_after_recording_fails(start, recording, root):
    (root / "a").write_text("x" * 10_000)
    limited_command = ["sh", "-c", 'ulimit -f 4; exec "$@"', "sh", *COMMAND]
    server = start("--record", recording, command=limited_command)
    assert [len(server.read("a")["result"]["content"]) for _ in range(2)] == [10_000, 10_000]
    assert server.finish() == 0
    assert server.stderr.count("recording stopped") == 1


def test_extra_roots_and_approvals_replay(open_session, root, outside, replay_recording):
    for name in ("lib", "more", "notes"):
        (outside / name).mkdir()
        (outside / name / "a").write_text(f"in {name}\r\n")
    (outside / "approved").write_text("read me")
    (outside / "edited").write_text("edit me\r\n")
    options = [
        "--allow-read",
        outside / "lib",
        "--allow-write",
        outside / "notes",
        "--outside-writes=approved",
        "--no-sandbox",  # in the sandbox, an approved write never replaces a file hidden from the agent
    ]
    host = open_session(*options, additionalDirectories=[str(outside / "more")])
    for name in ("lib/a", "more/a", "notes/a", "approved", "secret.txt"):
        host.agent.read(outside / name)
        host.agent.write(outside / name, "new\n")
    approve_tool_call(host, "read", outside / "approved")
    assert host.agent.read(outside / "approved")["result"] == {"content": "read me"}
    approve_tool_call(host, "edit", outside / "edited")
    assert host.agent.write(outside / "edited", "done\n")["result"] == {}
    (outside / "link").symlink_to("secret.txt")
    approve_tool_call(host, "edit", outside / "link")
    assert get_error_kind(host.agent.write(outside / "link", "x")) == "symlink_escape"
    assert get_error_kind(host.agent.read(outside / "secret.txt", session="other")) == "permission_denied"
    host.shut_down()
    assert "outside secret" not in replay_recording()


def test_external_changes_replay(open_session, root, replay_recording):
    host, path = open_session(), root / "a"
    path.write_text("one")
    host.agent.read(path)
    path.write_text("two")
    assert get_error_kind(host.agent.write(path, "three")) == "hash_mismatch"
    host.agent.read(path)
    assert host.agent.write(path, "three")["result"] == {}
    path.unlink()
    assert get_error_kind(host.agent.read(path)) == "path_not_found"
    path.mkdir()
    (path / "b").write_text("by the agent")
    assert host.agent.read(path / "b")["result"] == {"content": "by the agent"}
    assert host.agent.write(path / "c", "c")["result"] == {}
    shutil.rmtree(path)
    assert get_error_kind(host.agent.read(path / "c")) == "path_not_found"
    host.shut_down()
    replay_recording()


def test_editor_buffers_replay(open_session, root, replay_recording):
    (root / "a").write_text("on disk")
    host = open_session(capabilities=BOTH_FILE_METHODS)
    host.agent.send_request("fs/read_text_file", sessionId="s", path=str(root / "a"))
    host.editor.respond(host.editor.receive(), {"content": "unsaved"})
    assert host.agent.receive()["result"] == {"content": "unsaved"}
    host.agent.send_request("fs/write_text_file", sessionId="s", path=str(root / "a"), content="new")
    request = host.editor.receive()
    (root / "a").write_text("new")
    host.editor.respond(request, {})
    host.agent.receive()
    host.shut_down()
    replay_recording()


@pytest.mark.parametrize("size", [10, 300_000])
@pytest.mark.parametrize("change", ["touch", "replace", "chmod", "same size"])
def test_change_preserving_content_or_size_replays(open_session, root, replay_recording, size, change):
    host, path = open_session(), root / "a"
    path.write_text("x\n" * size)
    assert "result" in host.agent.read(path, limit=1)
    if change == "touch":
        os.utime(path, (1, 1))
    elif change == "replace":
        os.replace(shutil.copy(path, root / "copy"), path)
    elif change == "chmod":
        path.chmod(0o600)
    else:
        path.write_text("y\n" * size)
    is_denied = "error" in host.agent.write(path, "mine")
    assert is_denied == (change == "same size" or (size > 10 and change != "chmod"))
    host.agent.read(path)
    assert host.agent.write(path, "mine")["result"] == {}
    host.shut_down()
    replay_recording()


def test_stale_check_on_delegated_writes_replays(open_session, root, replay_recording):
    host, path = open_session(capabilities=BOTH_FILE_METHODS), root / "new/directory/a"

    def write(content, saved):
        host.agent.send_request("fs/write_text_file", sessionId="s", path=str(path), content=content)
        request = host.editor.receive()
        path.write_text(saved)
        host.editor.respond(request, {})
        assert host.agent.receive()["result"] == {}

    write("first", saved="formatted by the editor")
    write("second", saved="second")
    path.write_text("by the user")
    assert get_error_kind(host.agent.write(path, "third")) == "hash_mismatch"
    host.shut_down()
    replay_recording()


def test_symlinked_workspace_replays(start_host, recording, root, outside, replay_recording):
    (outside / "alias").symlink_to(root)
    (root / "a").write_text("text")
    host = start_host("--record", recording, cwd="/")
    host.initialize()
    host.new_session(outside / "alias")
    assert host.agent.read(outside / "alias/a")["result"] == host.agent.read("a")["result"]
    assert "result" in host.agent.write("../workspace/b", "b")
    host.shut_down()
    replay_recording()


def test_turn_replays_up_to_agent_crash(open_session, root, replay_recording):
    host = open_session()
    host.editor.send_request("session/prompt", sessionId="s", prompt=[])
    host.agent.expect("session/prompt")
    host.agent.write(root / "a", "final write")
    host.agent.run("os._exit(3)")
    assert host.editor.finish() == 3
    assert "final write" in replay_recording().splitlines()[-1]


def test_invalid_json_result_replays(open_session, replay_recording):
    host = open_session()
    request_id = host.editor.send_request("session/prompt", sessionId="s", prompt=[])
    host.agent.expect("session/prompt")
    host.agent.send_bytes(b'{"jsonrpc":"2.0","id":%d,"result":{"cost":NaN,"a":"a/secret"}}\n' % request_id)
    assert "error" in host.editor.receive()
    host.shut_down()
    text = replay_recording()
    assert "a/secret" not in text and text.endswith('{"end":{}}\n')
