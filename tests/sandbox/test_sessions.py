"""Mounted roots follow the open sessions, and an approval grants one path for one turn."""

import json
import subprocess

import pytest

from support.peers import COMMAND, get_error_kind
from support.sandboxes import wait_until
from support.trees import create_files


def test_new_session_mounts_its_root_with_rules(sandboxed, home, outside):
    create_files(home, "code/other/.env", f"linked -> {outside}")
    host = sandboxed()
    host.check(absent=["ls ../other"])
    host.new_session(home / "code/other", "second", additionalDirectories=[str(home / "linked")])
    host.check(works=["echo > ../other/a", "echo > ~/linked/a"], denied=["cat ../other/.env"])
    assert (home / "code/other/a").exists() and (outside / "a").exists()


@pytest.mark.parametrize("reads", ["delegated", "local"])
def test_session_in_parent_directory_preserves_agent_cwd(sandboxed, root, user_shell, reads):
    create_files(root, ".env", "../.env")
    host = sandboxed("--reads", reads)
    host.new_session(root.parent, "above")
    assert host.sh("echo > a; echo > ../b; pwd -P") == f"{root}\n"
    user_shell("echo > t; mv t .env")
    wait_until(lambda: host.outcome("cat .env") == "denied")
    host.check(denied=["cat ../.env", f"cat {root}/.env"])


@pytest.mark.parametrize(("reads", "expected_outcome"), [("delegated", "absent"), ("local", "read_only")])
def test_root_is_unmounted_when_last_session_closes(sandboxed, home, root, reads, expected_outcome):
    create_files(home, "code/other/.env")
    other = home / "code/other"
    host = sandboxed("--reads", reads)
    for name in ("first", "second"):
        host.new_session(other, name)
    host.agent.run(f"os.chdir({str(other)!r})")
    host.relay("session/close", {}, sessionId="first")
    with host.turn():
        host.check(works=[f"echo > {other}/a"])
    host.relay("session/close", {}, sessionId="second")
    wait_until(lambda: host.attempt(f"test -w {other}/a")[0])
    with host.turn():
        host.check(works=[f"echo > {root}/a"], read_only=["echo > a"], denied=["cat .env"])
        assert host.outcome(f"echo > {other}/a") == expected_outcome
    host.new_session(other, "third")
    host.check(works=[f"echo > {other}/b"], denied=[f"cat {other}/.env"])


def test_failed_read_outside_workspace_is_explained(sandboxed, home, root, outside):
    create_files(home, "notes/to do", "notes/other", "code/app/inside")
    unmounted, requested = home / "notes/to do", outside / "secret.txt"
    host = sandboxed()

    def report_tool_call(path, status):
        call = {"toolCallId": str(path), "kind": "read", "locations": [{"path": str(path)}]}
        final_update = {"sessionUpdate": "tool_call_update", "toolCallId": str(path), "status": status}
        for update in ({"sessionUpdate": "tool_call", **call}, final_update):
            host.agent.notify("session/update", sessionId="s", update=update)

    with host.turn():
        report_tool_call(home / "notes/other", "completed")
        for path in (root / "inside", home / "notes/missing", home):
            report_tool_call(path, "failed")
    assert host.notices == []
    with host.turn():
        assert "error" in host.agent.read(requested)
        report_tool_call(requested, "failed")
        report_tool_call(unmounted, "failed")
    remedy = "it is outside the workspace. To allow it, start acp-server with `--allow-read"
    assert host.notices == [
        "**acp-server:** Refused:\n\n"
        f"- reading `{requested}`: {remedy} {requested}`\n"
        f"- reading `{unmounted}`: {remedy} '{unmounted}'`"
    ]
    sandboxed("--allow-read", unmounted).check(works=[f"cat '{unmounted}'"])


def test_closing_session_does_not_affect_concurrent_run(sandboxed, home):
    create_files(home, "code/other/a")
    first, second = (sandboxed(session=home / "code/other") for _ in range(2))
    first.relay("session/close", {}, sessionId="s")
    wait_until(lambda: first.outcome("cat ~/code/other/a") == "absent")
    first.end()
    second.check(works=["cat ~/code/other/a"])


def test_closing_parent_session_preserves_nested_roots(sandboxed, home, root):
    create_files(home, "code/app/.env", "code/notes", "work/inner/")
    host = sandboxed()
    for name in ("code", "work", "work/inner"):
        host.new_session(home / name, name)
    host.agent.run(f"import sys; sys.inner = os.open('{home}/work/inner', os.O_RDONLY)")
    for name in ("work", "code"):
        host.relay("session/close", {}, sessionId=name)
    with host.turn():
        wait_until(lambda: host.outcome("ls ~/code/notes") == "absent")
        host.check(works=["echo > a", f"echo > {root}/b"], denied=["cat .env"])
        host.agent.run("import sys; os.mkdir('made', dir_fd=sys.inner)")
    assert (root / "a").exists() and (home / "work/inner/made").exists()


def test_entry_in_private_home_cannot_redirect_new_root(sandboxed, home):
    create_files(home, "second/.env", "third/deep/a")
    host = sandboxed()
    host.sh("ln -s /tmp ~/second; echo > ~/third")
    host.new_session(home / "second", "2", additionalDirectories=[str(home / "third/deep")])
    host.check(works=["cat ~/third/deep/a", "echo > ~/second/a"], denied=["cat ~/second/.env"])
    assert (home / "second/a").exists()


def test_root_is_reattached_and_masked_after_agent_moves_parent(sandboxed, root, user_shell):
    create_files(root, ".env")
    host = sandboxed()
    host.sh("mv ~/code ~/moved")
    user_shell("echo > t; mv t .env")
    wait_until(lambda: host.outcome("cat .env") == "denied")
    assert host.sh("pwd -P") == f"{root}\n"


def test_rules_apply_to_session_in_subdirectory(sandboxed, root):
    create_files(root, "part/keys/key")
    host = sandboxed("--hide", "part/keys", session=root / "part")
    assert get_error_kind(host.agent.read(root / "part/keys/key")) == "permission_denied"
    host.check(denied=["cat part/keys/key"])


def test_home_is_root_only_with_workspace_option(sandboxed, home, root):
    create_files(home, "notes")
    host = sandboxed(cwd=home, session=None)
    for directory in (home, home.parent, "/"):
        assert "--workspace" in host.get_session_error(directory)
    host.check(absent=["cat notes"])
    host.new_session(root)
    host.check(works=[f"echo > {root}/a"])
    sandboxed("--workspace", home, session=home).check(works=["echo new > ~/notes"])
    assert (home / "notes").read_text() == "new\n"


def test_session_includes_all_configured_workspaces(sandboxed, root, outside, home):
    host = sandboxed("--workspace", root, "--workspace", outside)
    assert "result" in host.agent.write(outside / "a", "text")
    host.check(works=[f"echo > {outside}/b"])
    assert "was started for" in host.get_session_error(home / "code")


def test_version_1_transcript_isolates_configured_workspaces(tmp_path):
    header = {"transcript": 1, "mode": "host", "files": {"${outside}/second/a": "text"}}
    header["options"] = {"workspace": ["${workspace}", "${outside}/second"]}
    request = {"id": 1, "method": "session/new", "params": {"cwd": "${workspace}", "mcpServers": []}}
    response = {"id": 1, "result": {"sessionId": "s"}}
    read_params = {"sessionId": "s", "path": "${outside}/second/a"}
    steps = [{"fromEditor": request}, {"toAgent": request}, {"fromAgent": response}, {"toEditor": response}]
    steps.append({"fromAgent": {"id": 2, "method": "fs/read_text_file", "params": read_params}})
    steps.append({"toAgent": {"id": 2, "error": {"data": {"errorKind": "path_outside_workspace"}}}})
    (tmp_path / "t.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in (header, *steps)))
    replay = subprocess.run([*COMMAND, "replay", tmp_path / "t.jsonl"], capture_output=True, text=True)
    assert replay.returncode == 0, replay.stdout + replay.stderr


@pytest.mark.parametrize("reads", ["delegated", "local"])
class TestApprovals:
    def test_approved_read_expires_at_end_of_turn(self, sandboxed, outside, reads):
        create_files(outside, "other", "link -> secret.txt", "system -> /etc/passwd")
        host = sandboxed("--reads", reads)
        with host.turn():
            host.request_permission("read", outside / "other", answer="no")
            host.request_permission("read", outside / "link")
            host.request_permission("read", outside / "system")
            assert "root" in host.sh(f"cat {outside}/system")
            assert host.sh(f"cat {outside}/link") == "outside secret\n"
            assert host.agent.read(outside / "link")["result"] == {"content": "outside secret\n"}
            host.check(absent=[f"cat {outside}/other"], read_only=[f"echo > {outside}/link"])
        host.check(absent=[f"cat {outside}/link", f"cat {outside}/secret.txt"])

    @pytest.mark.parametrize("kind", ["read", "search"])
    def test_approved_directory_is_readable_except_secrets(self, sandboxed, outside, reads, kind):
        create_files(outside, "docs/deep/a", "docs/deep/.env", "docs/values", "docs/a.key -> values")
        docs = outside / "docs"
        host = sandboxed("--reads", reads)
        with host.turn():
            host.request_permission(kind, docs)
            host.check(
                works=[f"cat {docs}/deep/a"],
                denied=[f"cat {docs}/deep/.env", f"cat {docs}/values"],
                read_only=[f"echo > {docs}/deep/a"],
                absent=[f"cat {outside}/secret.txt"],
            )
            assert "result" in host.agent.read(docs / "deep/a")
            assert "error" in host.agent.read(docs / "values")
        host.check(absent=[f"ls {docs}"])
        assert "error" in host.agent.read(docs / "deep/a")

    def test_approved_parent_directory_keeps_workspace_writable(self, sandboxed, home, root, reads):
        create_files(home, "code/other/a", "code/other/.env", "code/app/.env")
        host = sandboxed("--reads", reads)
        with host.turn():
            host.request_permission("read", home / "code")
            host.check(works=["cat ../other/a", f"echo > {root}/a"], denied=["cat .env", "cat ../other/.env"])
        host.check(works=["echo > b", f"echo > {root}/c"], denied=["cat .env"])

    def test_approval_does_not_expose_secrets_or_home(self, sandboxed, home, outside, reads):
        create_files(outside, ".env")
        create_files(home, ".local/state/acp-server/kept")
        host = sandboxed("--reads", reads)
        with host.turn():
            for path in (outside / ".env", outside, home, home / ".local"):
                host.request_permission("read", path)
            for path in (outside / ".env", home / ".local/state/acp-server/kept"):
                assert host.outcome(f"cat {path}") in ("absent", "denied")

    def test_approved_write_creates_file_but_does_not_overwrite_unmounted_one(
        self, sandboxed, home, outside, reads
    ):
        host = sandboxed("--reads", reads, "--outside-writes", "approved")
        with host.turn():
            host.request_permission("edit", home / "code/new/a")
            host.sh("mkdir -p ~/code/new")
            assert "result" in host.agent.write(home / "code/new/a", "made")
            if host.outcome(f"ls {outside}/secret.txt") == "absent":
                host.request_permission("edit", outside / "secret.txt")
                assert (
                    get_error_kind(host.agent.write(outside / "secret.txt", "new")) == "file_already_exists"
                )
        assert (home / "code/new/a").read_text() == "made"
        assert (outside / "secret.txt").read_text() == "outside secret\n"


def test_agent_cannot_make_editor_run_command(sandboxed, root):
    host = sandboxed(session=None)
    offered = {"terminal": True, "auth": {"terminal": True}, "_meta": {"terminal-auth": True}}
    host.editor.send_request("initialize", protocolVersion=1, clientCapabilities=offered)
    request = host.agent.expect("initialize")
    forwarded = request["params"]["clientCapabilities"]
    assert (forwarded["terminal"], forwarded["_meta"], forwarded["auth"]) == (
        False,
        {"terminal-auth": False},
        {"terminal": True},
    )
    methods = [
        {"id": "a", "name": "A", "_meta": {"terminal-auth": {"command": "planted"}, "other": 1}},
        {"id": "b", "name": "B", "type": "terminal", "args": ["login"], "env": {"PYTHONPATH": "planted"}},
    ]
    host.agent.respond(request, {"protocolVersion": 1, "authMethods": methods})
    offered = host.editor.receive()["result"]["authMethods"]
    assert "no browser opens" in offered[0].pop("description")
    assert offered == [
        {"id": "a", "name": "A", "_meta": {"other": 1}},
        {"id": "b", "name": "B", "type": "terminal", "args": ["login"]},
    ]
    host.editor.send_request("session/new", cwd=str(root), mcpServers=[])
    host.agent.send(id=host.agent.receive()["id"], error={"code": -32000, "message": "Log in"})
    error = host.editor.receive()["error"]
    assert error["code"] == -32000 and error["message"].startswith("Log in (acp-server: no browser opens")
    assert host.agent.call("terminal/create", sessionId="s", command="planted")["error"]["code"] == -32601
