"""Session state is correct in any event order, and no unread change is overwritten."""

import pytest

from support.agents import BOTH_FILE_METHODS, PERMISSION_OPTIONS
from support.peers import get_error_kind


@pytest.fixture
def host(start_host, root):
    host = start_host("--workspace", root, "--outside-writes", "approved")
    host.initialize()
    host.new_session(root)
    return host


@pytest.fixture
def stale_file(host, root):
    """A file that the user modified after the session read it."""
    (root / "a").write_text("one\ntwo\n")
    host.agent.read(root / "a")
    (root / "a").write_text("the user's\nchange\n")
    return root / "a"


def announce_subagent(host, parent, child, **extra_fields):
    update = {"sessionUpdate": "subagent_update", "sessionId": child, **extra_fields}
    host.agent.notify("session/update", sessionId=parent, update=update)
    assert host.editor.receive()["params"]["update"] == update


def fork_session(host, root):
    host.relay("session/fork", {"sessionId": "other"}, sessionId="s", cwd=str(root))
    return "other"


def close_and_resume(host, root):
    host.relay("session/close", {}, sessionId="s")
    host.relay("session/resume", {}, sessionId="s", cwd=str(root))
    return "s"


def delegate_to_subagent(host, root):
    announce_subagent(host, "s", "child")
    return "child"


@pytest.mark.parametrize("continue_session", [fork_session, close_and_resume, delegate_to_subagent])
def test_stale_write_detection_is_inherited(host, root, stale_file, continue_session):
    session = continue_session(host, root)
    for _ in range(2):
        assert get_error_kind(host.agent.write(stale_file, "lost", session)) == "hash_mismatch"
    host.agent.read(stale_file, session)
    assert "result" in host.agent.write(stale_file, "merged", session)


def test_parent_cannot_overwrite_unread_subagent_write(host, root):
    host.agent.write(root / "a", "the parent's")
    assert "result" in host.agent.write(root / "a", "the child's", delegate_to_subagent(host, root))
    assert get_error_kind(host.agent.write(root / "a", "lost")) == "hash_mismatch"


def test_stale_write_is_denied_only_once_with_local_reads(start_host, root):
    host = start_host("--reads", "local")
    host.initialize()
    host.new_session(root)
    host.agent.write(root / "a", "the agent's")
    (root / "a").write_text("the user's")
    assert get_error_kind(host.agent.write(root / "a", "stale")) == "hash_mismatch"
    assert "result" in host.agent.write(root / "a", "after a local read")


def test_editor_writes_are_checked_against_disk(start_host, root):
    def request_via_editor(intent, result, **params):
        host.agent.send_request(f"fs/{intent}_text_file", sessionId="s", path=str(file), **params)
        host.editor.respond(host.editor.receive(), result)
        return host.agent.receive()

    host, file = start_host(), root / "new/directory/a"
    host.initialize(BOTH_FILE_METHODS)
    host.new_session(root)
    response = request_via_editor("write", "Failed to write file: disk full", content="one")
    assert "disk full" in response["error"]["message"] and file.parent.is_dir()

    file.write_text("one")
    request_via_editor("read", {"content": "one"})
    file.write_text("another agent's")
    assert get_error_kind(host.agent.write(file, "lost")) == "hash_mismatch"
    request_via_editor("read", {"content": "another agent's"})
    assert "result" in request_via_editor("write", None, content="merged")


@pytest.mark.parametrize("is_write_complete", [False, True])
def test_sessions_cannot_overwrite_each_other_in_editor_buffer(start_host, root, is_write_complete):
    def send_file_request(session, intent, **params):
        host.agent.send_request(f"fs/{intent}_text_file", sessionId=session, path=str(root / "a"), **params)
        return host.editor.receive()

    def complete_request(request, result):
        host.editor.respond(request, result)
        assert "result" in host.agent.receive()

    host = start_host()
    host.initialize(BOTH_FILE_METHODS)
    host.new_session(root)
    (root / "a").write_text("one")
    complete_request(send_file_request("s", "read"), {"content": "one"})
    announce_subagent(host, "s", "child")
    early_read = send_file_request("child", "read")
    write = send_file_request("s", "write", content="two")  # which this editor never saves
    complete_request(early_read, {"content": "one"})
    if is_write_complete:
        complete_request(write, None)
    assert get_error_kind(host.agent.write(root / "a", "lost", "child")) == "hash_mismatch"
    complete_request(send_file_request("child", "read"), {"content": "two"})
    complete_request(send_file_request("child", "write", content="two, three"), None)


def test_subagent_inherits_roots_until_parent_closes(host, root, outside):
    assert get_error_kind(host.agent.write(root / "a", "", "child")) == "permission_denied"
    announce_subagent(host, "s", "child", cwd=str(outside), additionalDirectories=["/"])
    announce_subagent(host, "child", "grandchild")
    assert "result" in host.agent.write("a", "", "grandchild") and (root / "a").exists()
    assert get_error_kind(host.agent.read(outside / "secret.txt", "child")) == "path_outside_workspace"
    host.relay("session/archive", {}, sessionId="s")
    assert {get_error_kind(host.agent.read(root / "a", name)) for name in ("s", "grandchild")} == {
        "permission_denied"
    }


def test_subagent_update_cannot_reparent_existing_session(host, root):
    (root / "narrow").mkdir()
    host.new_session(root / "narrow", session="narrow")
    announce_subagent(host, "s", "narrow")
    assert get_error_kind(host.agent.write(root / "a", "", "narrow")) == "path_outside_workspace"


def test_request_in_same_chunk_as_new_session_response_is_served(host, root):
    (root / "a").write_text("text")
    request = host.editor.send_request("session/new", cwd=str(root), mcpServers=[])
    host.agent.receive()
    host.agent.send_bytes(
        b'{"jsonrpc":"2.0","id":%d,"result":{"sessionId":"t"}}\n' % request
        + b'{"jsonrpc":"2.0","id":0,"method":"fs/read_text_file","params":{"sessionId":"t","path":"a"}}\n'
    )
    assert host.agent.receive()["result"] == {"content": "text"}


def test_session_options_is_confined_to_workspace(host, root, outside):
    assert get_error_kind(host.editor.call("session/options", cwd=str(outside))) == "path_outside_workspace"
    host.relay("session/options", {"configOptions": []}, cwd=str(root))


def test_proxy_methods_are_rejected_in_both_directions(host):
    wrapped = {"method": "fs/write_text_file", "params": {}}
    for peer in (host.editor, host.agent):
        peer.send(method="proxy/successor", params=wrapped)
        peer.send(id="p", method="proxy/successor", params=wrapped)
        assert peer.receive()["error"]["code"] == -32601
    host.relay("x/next", {})


def test_version_2_client_info_and_capabilities_are_translated(start_host):
    host, info = start_host(), {"name": "editor", "version": "2"}
    client_capabilities = {"auth": {"terminal": {}}, "elicitation": {"form": {}}, "_meta": {"x": 1}}
    request = host.relay(
        "initialize", {"protocolVersion": 1}, protocolVersion=2, info=info, capabilities=client_capabilities
    )
    capabilities = request["params"].pop("clientCapabilities")
    assert request["params"] == {"protocolVersion": 1, "clientInfo": info}
    assert capabilities.items() >= (client_capabilities | {"auth": {"terminal": True}, "plan": {}}).items()


def test_only_successful_write_consumes_approval(start_host, root, outside):
    host = start_host("--outside-writes", "approved", "--no-sandbox")  # so that the agent can see the file
    host.initialize()
    host.new_session(root)
    file = outside / "secret.txt"
    tool_call = {"toolCallId": "c", "kind": "edit", "locations": [{"path": str(file)}]}
    host.agent.send_request(
        "session/request_permission", sessionId="s", toolCall=tool_call, options=PERMISSION_OPTIONS
    )
    host.editor.respond(host.editor.receive(), {"outcome": {"outcome": "selected", "optionId": "yes"}})
    host.agent.receive()
    host.agent.read(file)
    file.write_text("changed")
    assert get_error_kind(host.agent.write(file, "stale")) == "hash_mismatch"
    host.agent.read(file)
    assert "result" in host.agent.write(file, "retried")
    assert get_error_kind(host.agent.write(file, "once more")) == "path_outside_workspace"
