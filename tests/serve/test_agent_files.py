"""The capabilities that the daemon advertises to agents, and which of their reads and writes it allows.

The `test_8618_*` tests are the acceptance criteria of Qwen Code issue 8618, "align same-host daemon text
reads with CLI permissions".
"""

import contextlib
import os

import pytest
from serve.clients import TOKEN
from serve.daemons import WorkspaceDriver, build_selected_outcome, get_message_texts

from acp_server.agent.bridge import Bridge
from acp_server.agent.process import AgentProcess
from acp_server.settings import Settings
from support.peers import get_error_kind
from support.trees import create_files

LOCAL_READS = {"readTextFile": False, "writeTextFile": True}
DELEGATED = {"readTextFile": True, "writeTextFile": True}
OUTSIDE = "path_outside_workspace"


def build_marker(**marker):
    return {"_meta": {"qwen-code/tool-write-origin": marker}}


MARKED = build_marker(version=1, source="write_file")


def get_fs_capabilities(driver):
    driver.open()
    return driver.client_capabilities["fs"]


def build_outside_write_options(setting):
    return ["--outside-writes", setting, *(["--no-sandbox"] if setting == "marked" else [])]


def get_allowed_by(session):
    event = session.client.get("/audit")["events"][-1]
    assert (event["route"], event["session"]) == ("ACP writeTextFile", session.id)
    return event.get("allowedBy")


def test_8618_custom_bridge_is_unmodified_and_delegates_reads(start_embedded, agent_listener, outside):
    async def start_custom_bridge(cwd):
        return Bridge(
            AgentProcess(agent_listener.command, cwd=cwd, env={"MINE": "1"}),
            Settings(trusted=True, sandbox=False),
        )

    driver = start_embedded(agent=start_custom_bridge)
    session = driver.open()
    assert (driver.client_capabilities["fs"], session.agent.env["MINE"]) == (DELEGATED, "1")
    session.request_and_vote("yes", "edit", outside / "f")
    # The bridge's default policy applies, not the daemon's.
    assert get_error_kind(session.write(outside / "f")) == OUTSIDE


def test_8618_default_workspace_reads_locally(shared_daemon):
    with contextlib.closing(
        WorkspaceDriver(shared_daemon, shared_daemon.agent_listener, shared_daemon.root)
    ) as driver:
        pending = shared_daemon.start_request("POST", "/session")
        driver.respond_to_new_session()
        assert driver.client_capabilities["fs"] == LOCAL_READS
        assert shared_daemon.delete(f"/session/{pending.read_response()['sessionId']}").status == 204


def test_8618_embedded_default_bridge_reads_locally(start_embedded):
    assert get_fs_capabilities(start_embedded()) == LOCAL_READS


@pytest.mark.parametrize(
    ("options", "capabilities"), [([], LOCAL_READS), (["--reads", "delegated"], DELEGATED)]
)
def test_8618_all_workspace_types_get_same_capabilities(
    serve_agent, make_workspace_driver, root, options, capabilities
):
    create_files(root.parent, "static/", "dynamic/")
    static, dynamic = root.parent / "static", root.parent / "dynamic"
    daemon = serve_agent("--workspace", root, "--workspace", static, *options).client
    daemon.post("/workspaces", cwd=str(dynamic))
    drivers = [make_workspace_driver(daemon, directory) for directory in (root, static, dynamic)]
    assert list(map(get_fs_capabilities, drivers)) == [capabilities] * 3
    assert [driver.agent.cwd for driver in drivers] == [str(root), str(static), str(dynamic)]


@pytest.mark.parametrize(("option", "expected_texts"), [("yes", ["outside secret\n"]), ("no", [])])
def test_8618_outside_read_requires_approval(session, outside, option, expected_texts):
    prompt = session.start_turn()
    events = session.subscribe()
    # Act as an agent with local reads: request permission, then read from disk.
    if session.request_and_vote(option, "read", outside / "secret.txt") == build_selected_outcome("yes"):
        session.send_text((outside / "secret.txt").read_text())
    delegated = session.read(outside / "secret.txt")
    session.end_turn(prompt)
    [text] = get_message_texts(events.read_until("turn_complete"))
    assert (
        [text] == expected_texts if expected_texts else "Refused reading" in text and "--allow-read" in text
    )
    assert (
        delegated["result"]["content"] == expected_texts[0]
        if expected_texts
        else get_error_kind(delegated) == OUTSIDE
    )


def test_8618_writes_are_delegated_and_delegated_reads_are_confined(session, root, outside):
    assert session.write(root / "new/f", "text")["result"] == {}
    assert get_allowed_by(session) is None
    assert session.read(root / "new/f")["result"] == {"content": "text"}
    assert get_error_kind(session.read(outside / "secret.txt")) == OUTSIDE


def test_8618_http_stays_confined_despite_agent_grants(serve_agent, root, outside):
    create_files(root.parent, {"extra/f": "extra"})
    extra = root.parent / "extra"
    session = serve_agent(
        "--allow-write", extra, "--allow-read", extra, *build_outside_write_options("marked")
    ).open()
    daemon, client = session.client, {"X-Qwen-Client-Id": session.open_response["clientId"]}
    session.request_and_vote("yes", "edit", outside / "secret.txt")
    for file in (outside / "secret.txt", extra / "f"):
        responses = [daemon.get(route, client, path=file) for route in ("/file", "/file/bytes", "/stat")]
        responses += [
            daemon.get("/list", path=file.parent),
            daemon.get("/glob", pattern="*", cwd=file.parent),
        ]
        responses += [
            daemon.post("/file/write", client, path=str(file), content="", mode="overwrite", **MARKED)
        ]
        assert {response.status_and_code for response in responses} == {(400, OUTSIDE)}
        assert all(
            "POST /workspaces" in response["hint"] and "--allow" not in response["error"]
            for response in responses
        )
        assert "result" in session.read(file) and "result" in session.write(file)
    added = daemon.post("/workspaces", cwd=str(extra))
    assert daemon.get(f"/workspaces/{added['id']}/file", path=extra / "f").status == 200


def test_8618_unapproved_outside_write_is_denied(driver, session, outside):
    file = outside / "secret.txt"
    assert get_error_kind(session.write(file)) == get_error_kind(session.write(file, **MARKED)) == OUTSIDE
    assert get_error_kind(session.write(driver.client.root / "in another workspace")) == OUTSIDE
    for requester, option, kind, path in [
        (session, "no", "edit", file),
        (session, "yes", "read", file),
        (session, "yes", "edit", outside / "another"),
        (driver.open(), "yes", "edit", file),
    ]:
        requester.request_and_vote(option, kind, path)
        assert get_error_kind(session.write(file)) == OUTSIDE
    session.request_permission("edit", file)  # still pending
    assert get_error_kind(session.write(file)) == OUTSIDE
    assert file.read_text() == "outside secret\n"


@pytest.mark.parametrize("setting", ["approved", "marked", "never"])
def test_8618_untrusted_workspace_always_denies_writes(serve_agent, root, outside, setting):
    session = serve_agent("--untrusted", *build_outside_write_options(setting)).open()
    for file in (root / "f", outside / "f"):
        session.request_and_vote("yes", "edit", file)
        assert get_error_kind(session.write(file, **MARKED)) == "untrusted_workspace"
        assert not file.exists()


@pytest.mark.parametrize("setting", ["approved", "marked", "never"])
def test_8618_writes_through_symlinks_are_always_denied(serve_agent, root, outside, setting):
    create_files(root, "f", "inside -> f", f"out -> {outside}/secret.txt", f"folder -> {outside}")
    create_files(outside, "link -> secret.txt")
    session = serve_agent(*build_outside_write_options(setting)).open()
    for link in (root / "inside", root / "out", root / "folder/secret.txt", outside / "link"):
        session.request_and_vote("yes", "edit", link)
        kind = OUTSIDE if (setting, link.parent) == ("never", outside) else "symlink_escape"
        assert get_error_kind(session.write(link, **MARKED)) == kind, link
    assert ((root / "f").read_text(), (outside / "secret.txt").read_text()) == ("", "outside secret\n")


def test_approval_allows_one_write_of_its_path(session, outside):
    session.request_and_vote("yes", "edit", outside / "f")
    assert session.write(outside / "f", "approved")["result"] == {}
    assert get_allowed_by(session) == "approval"
    assert get_error_kind(session.write(outside / "f", "again")) == OUTSIDE
    assert (outside / "f").read_text() == "approved"


@pytest.mark.parametrize("ending", ["complete", "cancel"])
def test_approval_expires_with_turn(session, outside, ending):
    prompt = session.start_turn()
    session.request_and_vote("yes", "edit", outside / "f")
    if ending == "cancel":
        session.client.post(f"{session.url}/cancel")
        session.agent.expect("session/cancel")
    else:
        session.end_turn(prompt)
    assert get_error_kind(session.write(outside / "f")) == OUTSIDE


def test_never_policy_denies_approved_and_marked_writes(serve_agent, outside):
    session = serve_agent("--outside-writes", "never").open()
    session.request_and_vote("yes", "edit", outside / "f")
    assert get_error_kind(session.write(outside / "f", **MARKED)) == OUTSIDE


def test_marked_policy_accepts_exact_marker_or_approval(serve_agent, outside):
    session = serve_agent(*build_outside_write_options("marked")).open()
    for invalid_marker in [
        {},
        {"_meta": {"qwen-code/tool-write-origin": "write_file"}},
        {"_meta": {"qwen-code/Tool-Write-Origin": {"version": 1, "source": "edit"}}},
        build_marker(version=1),
        build_marker(version=1, source="edit", more=None),
        *(build_marker(version=version, source="edit") for version in (2, "1", True, None)),
        *(build_marker(version=1, source=source) for source in ("shell", "Edit", ["edit"])),
    ]:
        assert get_error_kind(session.write(outside / "f", **invalid_marker)) == OUTSIDE, invalid_marker
    assert get_error_kind(session.write("../outside/f", **MARKED)) == OUTSIDE
    assert get_error_kind(session.write(outside, **MARKED)) == "parse_error"
    assert (
        get_error_kind(
            session.agent.call("fs/read_text_file", sessionId=session.id, path=str(outside), **MARKED)
        )
        == OUTSIDE
    )
    for source in ("write_file", "edit", "notebook_edit", "shell_sed_edit"):
        session.write(outside / "f", source, **build_marker(version=1, source=source))
        assert ((outside / "f").read_text(), get_allowed_by(session)) == (source, "marker")
    session.request_and_vote("yes", "edit", outside / "f")
    assert "result" in session.write(outside / "f") and get_allowed_by(session) == "approval"


def test_agent_environment_has_no_token_or_local_read_roots(serve_agent):
    added = {"COPY": f"Bearer {TOKEN}", "QWEN_ACP_LOCAL_READ_ROOTS": "/", "API_KEY": "its own"}
    driver = serve_agent(
        "--env", "API_KEY", "--env", "COPY", token=None, env=os.environ | added | {"ACP_SERVER_TOKEN": TOKEN}
    )
    driver.client.token = TOKEN
    env = driver.open().agent.env
    assert TOKEN not in str(env)
    assert (env["QWEN_ACP_LOCAL_READ_ROOTS"], env["API_KEY"]) == ("", "its own")
