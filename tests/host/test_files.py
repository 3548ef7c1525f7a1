"""File request behaviour that transcripts cannot cover: the audit log, and concurrent disk changes."""

import hashlib
import json

import pytest

from support.agents import BOTH_FILE_METHODS, PERMISSION_OPTIONS
from support.peers import get_error_kind


def test_editor_buffer_requests_are_audited_once(start_host, root, outside, tmp_path):
    host = start_host("--audit-log", tmp_path / "log")
    host.initialize(BOTH_FILE_METHODS)
    host.new_session(root)
    exchanges = [
        ("read", {}, {"result": {"content": "PRIVATE é"}}),
        ("write", {"content": "PRIVATE"}, {"result": None}),
        ("read", {}, {"error": {"code": -32002, "message": "PRIVATE"}}),
        ("write", {"content": "PRIVATE"}, {"error": {"code": -32603, "message": "PRIVATE"}}),
    ]
    for intent, params, response in exchanges:
        host.agent.send_request(f"fs/{intent}_text_file", sessionId="s", path=str(root / "file"), **params)
        host.editor.send(id=host.editor.receive()["id"], **response)
        assert host.agent.receive().get("error") == response.get("error")
    host.agent.read(outside / "secret.txt")
    host.agent.read(root / "file", session="unknown")
    host.agent.send_request("fs/write_text_file", sessionId="s", path=str(root / "unanswered"), content="")
    assert host.editor.receive()["params"]["path"] == str(root / "unanswered")
    host.editor.process.terminate()
    host.editor.finish()

    log = (tmp_path / "log").read_text()
    events = [json.loads(line) for line in log.splitlines()]
    assert [(event["intent"], event.get("errorKind"), event.get("bytes")) for event in events] == [
        ("read", None, 10),
        ("write", None, 7),
        ("read", "path_not_found", None),
        ("write", "io_error", None),
        ("read", "path_outside_workspace", None),
        ("read", "permission_denied", None),
        ("write", "io_error", None),
    ]
    assert events[1]["sha256"] == hashlib.sha256(b"PRIVATE").hexdigest()
    assert "PRIVATE" not in log + host.editor.stderr
    assert not any(root.iterdir())


@pytest.mark.parametrize("kind", ["read", "edit"])
def test_approval_does_not_follow_swapped_symlink(start_host, root, outside, tmp_path, kind):
    # In the sandbox, an approved write never replaces a file that the agent could not see.
    host = start_host("--outside-writes", "approved", "--no-sandbox" if kind == "edit" else "--sandbox")
    host.initialize()
    host.new_session(root)

    def access_after_approval(name, swapped_name=None, swap_before_approval=False):
        def swap_in_symlink():
            (directory / swapped_name).resolve().rename(tmp_path / f"{name} moved")
            (directory / swapped_name).symlink_to(outside / swapped_name)

        directory = tmp_path / name
        directory.mkdir()
        path = directory / "secret.txt"
        path.write_text("approved")
        tool_call = {"toolCallId": name, "kind": kind, "locations": [{"path": str(path)}]}
        host.agent.send_request(
            "session/request_permission", sessionId="s", toolCall=tool_call, options=PERMISSION_OPTIONS
        )
        permission_request = host.editor.receive()
        if swapped_name and swap_before_approval:
            swap_in_symlink()
        host.editor.respond(permission_request, {"outcome": {"outcome": "selected", "optionId": "yes"}})
        host.agent.receive()
        if swapped_name and not swap_before_approval:
            swap_in_symlink()
        return host.agent.read(path) if kind == "read" else host.agent.write(path, "written")

    assert "result" in access_after_approval("untouched")
    for index, case in enumerate([(".", False), (".", True), ("secret.txt", False), ("secret.txt", True)]):
        assert get_error_kind(access_after_approval(str(index), *case)) in (
            "path_outside_workspace",
            "symlink_escape",
        )
    assert (outside / "secret.txt").read_text() == "outside secret\n"


@pytest.mark.parametrize("was_link", [True, False])
def test_extra_root_is_resolved_once_at_startup(start_host, root, outside, was_link):
    (root / "cache").mkdir()
    (root / "out").symlink_to("cache") if was_link else (root / "out").mkdir()
    host = start_host("--no-sandbox", "--allow-write", root / "out")  # the sandbox stops if a root moves
    host.initialize()
    (root / "out").rename(root / "old")
    (root / "out").symlink_to(outside)
    host.new_session(root)
    assert get_error_kind(host.agent.write(outside / "new", "")) == "path_outside_workspace"


def test_resumed_session_keeps_read_state(start_host, root):
    host = start_host()
    host.initialize()
    host.new_session(root)
    host.agent.write(root / "file", "the agent's")
    (root / "file").write_text("the user's")
    host.relay("session/resume", {}, sessionId="s", cwd=str(root))
    assert get_error_kind(host.agent.write(root / "file", "again")) == "hash_mismatch"


def test_editor_gets_validated_path_after_root_symlink_changes(start_host, root, outside, tmp_path):
    (link := tmp_path / "current").symlink_to(root)
    host = start_host()
    host.initialize(BOTH_FILE_METHODS)
    host.new_session(link)
    link.unlink()
    link.symlink_to(outside)
    host.agent.send_request("fs/write_text_file", sessionId="s", path=str(root / "file"), content="")
    assert host.editor.receive()["params"]["path"] == str(root / "file")


def test_host_exits_with_many_pending_editor_requests(start_host, root):
    host = start_host()
    host.initialize(BOTH_FILE_METHODS)
    host.new_session(root)
    for _ in range(200):
        host.agent.send_request("fs/read_text_file", sessionId="s", path="file")
    assert host.editor.receive()["method"] == "fs/read_text_file"
    assert host.editor.finish() == 0
