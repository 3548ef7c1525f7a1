"""HTTP-specific behaviour: request parsing, responses, workspace routes and mounting."""

import contextlib
import hashlib
import itertools
import threading
import urllib.parse

import pytest
from serve.clients import TOKEN, DaemonHttpClient, compute_hash
from serve.daemons import get_message_texts, is_running, serve_on_uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from acp_server.fs import Audit
from acp_server.serve import Access, App
from acp_server.settings import Settings
from support.trees import create_files

NEW_FILE = {"path": "f", "content": "a", "mode": "create"}
MIB = 1024 * 1024


def compute_workspace_id(directory):
    return hashlib.sha256(bytes(directory)).hexdigest()[:16]


@pytest.mark.parametrize("route", ["/stat?path=.", "/stat?path=absent", "/health", "/nowhere"])
def test_responses_are_json_with_no_store_and_nosniff(shared_daemon, route):
    headers = shared_daemon.call("GET", route).headers
    assert headers.get_content_type() == "application/json"
    assert (headers["Cache-Control"], headers["X-Content-Type-Options"]) == ("no-store", "nosniff")


def test_file_error_has_hint(shared_daemon):
    assert shared_daemon.get("/file", path="absent").keys() == {"errorKind", "error", "hint", "status"}


@pytest.mark.parametrize(
    ("method", "route", "status"),
    [("GET", "/nowhere", 404), ("GET", "/file/", 404), ("POST", "/file", 405), ("GET", "/file/write", 405)],
)
def test_unknown_route_or_method_is_rejected(shared_daemon, method, route, status):
    assert shared_daemon.call(method, route).status_and_code == (status, "no_such_route")


def test_repeated_parameter_is_rejected(shared_daemon):
    assert shared_daemon.call("GET", "/stat?path=.&path=.").status_and_code == (400, "parse_error")


@pytest.mark.parametrize(("flag", "count"), [("1", 2), ("true", 2), ("0", 1), ("yes", 1), ("", 1)])
def test_boolean_parameter_is_true_for_1_or_true(shared_daemon, shared_root, flag, count):
    create_files(shared_root, {".gitignore": "a\n"}, "a")
    assert len(shared_daemon.get("/list", path=".", includeIgnored=flag)["entries"]) == count


@pytest.mark.parametrize("route", ["/file/write", "/file/edit", "/workspaces", "/session", "/permission/x"])
def test_malformed_body_is_rejected(shared_daemon, route):
    for body in (b"{", b"[]", b"null", b'"text"', b"\xff", b'{"a": NaN}', b"[" * 50_000):
        assert shared_daemon.call("POST", route, body).status_and_code == (400, "parse_error"), body[:20]


@pytest.mark.parametrize("name", ["bom", "encoding", "lineEnding", "expectedHash"])
def test_null_option_is_rejected(shared_daemon, shared_root, name):
    assert shared_daemon.post("/file/write", **NEW_FILE, **{name: None}).status_and_code == (
        400,
        "parse_error",
    )


def test_oversized_content_length_is_rejected_before_body(shared_daemon):
    response = shared_daemon.call("POST", "/file/write", headers={"Content-Length": 64 * MIB + 1})
    assert (response.status, response["errorKind"]) == (413, "file_too_large")


def test_chunked_body_is_rejected_at_limit(shared_daemon):
    pending = shared_daemon.start_request("POST", "/file/write", headers={"Transfer-Encoding": "chunked"})
    for _ in range(65):  # no terminating chunk follows
        pending.connection.send(b"%x\r\n%b\r\n" % (MIB, b" " * MIB))
    assert pending.read_response().status == 413


@pytest.mark.parametrize("start", [b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"], ids=["head", "trailer"])
def test_unterminated_header_is_not_buffered(shared_daemon, start):
    connection = shared_daemon.start_request("GET", "/health").connection
    connection.getresponse().read()
    with contextlib.closing(connection), pytest.raises(ConnectionError):
        for chunk in itertools.chain([b"POST /health HTTP/1.1\r\n%bX-Long: " % start], [b"a" * MIB] * 32):
            connection.send(chunk)


def test_disconnect_during_body_writes_nothing(shared_daemon, shared_root):
    body = b'{"path": "f", "content": "a", "mode": "create"}'
    shared_daemon.start_request(
        "POST", "/file/write", body, {"Content-Length": len(body) + 1}
    ).connection.close()
    assert shared_daemon.get("/stat", path="f").status == 404


def test_exactly_one_concurrent_write_with_same_hash_succeeds(shared_daemon, shared_root):
    create_files(shared_root, {"f": "old"})
    body = {"path": "f", "mode": "replace", "expectedHash": compute_hash(b"old")}
    writes = [
        shared_daemon.start_request("POST", "/file/write", body | {"content": str(number)})
        for number in range(16)
    ]
    statuses = [write.read_response().status for write in writes]
    assert sorted(statuses) == [200] + [409] * 15
    assert (shared_root / "f").read_text() == str(statuses.index(200))


def test_write_rejects_unknown_client_id(shared_daemon, shared_root, session):
    def build_headers(name):
        return {"X-Qwen-Client-Id": name}

    for malformed in ("a b", "x" * 129, "é"):
        assert shared_daemon.get("/stat", build_headers(malformed), path=".").status_and_code == (
            400,
            "invalid_client_id",
        )
    assert shared_daemon.get("/stat", build_headers("unissued"), path=".").status == 200
    rejected = shared_daemon.post("/file/write", build_headers("unissued"), **NEW_FILE)
    assert (*rejected.status_and_code, rejected["clientId"]) == (400, "invalid_client_id", "unissued")
    assert (
        shared_daemon.post("/file/write", build_headers(session.open_response["clientId"]), **NEW_FILE).status
        == 201
    )
    assert shared_daemon.get("/audit")["events"][-1]["session"] == session.id


def test_globs_do_not_block_reads_and_writes(root):
    running, release = threading.Event(), threading.Event()

    def block_globs(event):
        if event.intent == "glob":
            running.set()
            release.wait()

    settings = Settings(workspaces=[str(root)], trusted=True, audit=Audit(on_event=block_globs))
    with serve_on_uvicorn(App(settings, Access(TOKEN))) as client:
        try:
            # More than the daemon's thread count.
            globs = [client.start_request("GET", "/glob?pattern=**") for _ in range(50)]
            running.wait()
            assert client.post("/file/write", **NEW_FILE).status == 201
            assert client.get("/file", path="f")["content"] == "a"
            assert client.get("/list", path=".").status == 200
        finally:
            release.set()
        assert {glob.read_response().status for glob in globs} == {200}


def test_health_reports_status_and_counters(shared_daemon, session):
    assert shared_daemon.get("/health") == {"status": "ok"}
    session.start_turn()
    session.request_permission()
    counters = {"workspaceCount": 2, "sessions": 1, "pendingPermissions": 1, "activePrompts": 1}
    assert shared_daemon.get("/health", deep=1) == {"status": "ok", **counters}


def test_capabilities_describe_daemon(shared_daemon):
    capabilities = shared_daemon.get("/capabilities")
    primary = {
        "id": compute_workspace_id(shared_daemon.root),
        "cwd": str(shared_daemon.root),
        "primary": True,
    }
    expected = {
        "v": 1,
        "protocolVersions": {"current": "v1", "supported": ["v1"]},
        "mode": "http-bridge",
        "modelServices": [],
        "workspaceCwd": str(shared_daemon.root),
        "transports": ["rest"],
        "policy": {"permission": "first-responder"},
        "workspaces": [primary | {"trusted": True, "removable": False}],
    }
    assert {name: capabilities[name] for name in expected} == expected
    limits = capabilities["limits"]
    assert (limits["maxPendingPromptsPerSession"], limits["maxSessionsPerWorkspace"]) == (5, 32)
    assert {"workspace_file_write", "session_events", "permission_vote"} <= set(capabilities["features"])
    assert "multi_workspace_sessions" not in capabilities["features"]


def test_without_agent_session_routes_return_usage_hint(start_embedded):
    client = start_embedded(agent=None).client
    features = client.get("/capabilities")["features"]
    assert "workspace_file_read" in features
    assert not [name for name in features if "session" in name or "permission" in name]
    for response in (client.post("/session"), client.get("/session/s/events"), client.post("/permission/r")):
        assert response.status == 404 and "acp-server serve -- AGENT" in response["error"]


def test_file_routes_accept_workspace_id_or_path(shared_daemon, shared_root, driver, root):
    for name in (compute_workspace_id(root), urllib.parse.quote(str(root), safe="")):
        workspace_client = DaemonHttpClient(shared_daemon.port, prefix=f"/workspaces/{name}")
        created = workspace_client.post("/file/write", path="f", content="a", mode="overwrite")
        assert workspace_client.post(
            "/file/edit", path="f", oldText="a", newText="b", expectedHash=created["hash"]
        )["hash"]
        assert workspace_client.get("/file", path="f")["content"] == (root / "f").read_text() == "b"
        assert workspace_client.get("/file/bytes", path="f")["contentBase64"] == "Yg=="
        assert (
            workspace_client.get("/stat", path="f")["type"]
            == workspace_client.get("/list", path=".")["entries"][0]["kind"]
        )
        assert workspace_client.get("/glob", pattern="*")["matches"] == ["f"]
        assert workspace_client.get("/list", path=shared_root).status_and_code == (
            400,
            "path_outside_workspace",
        )
    assert shared_daemon.get("/file", path="f").status == 404
    assert shared_daemon.get("/file", path=root / "f").status_and_code == (400, "path_outside_workspace")
    assert "multi_workspace_sessions" in shared_daemon.get("/capabilities")["features"]


def test_workspace_is_added_by_real_path_and_removed(shared_daemon, root, tmp_path):
    create_files(tmp_path, f"alias -> {root}")
    added = shared_daemon.post("/workspaces", cwd=str(tmp_path / "alias"), displayName="Mine")
    expected = {"id": compute_workspace_id(root), "cwd": str(root), "displayName": "Mine", "primary": False}
    assert (added.status, added) == (201, expected | {"trusted": True, "removable": True})
    assert shared_daemon.get("/capabilities")["workspaces"][1:] == [added]
    removed = shared_daemon.delete(f"/workspaces/{added['id']}")
    assert not any(removed.pop("activity").values())
    assert removed == {
        "removed": True,
        "workspaceId": compute_workspace_id(root),
        "workspaceCwd": str(root),
        "forced": False,
        "persistedRegistrationRemoved": False,
    }
    assert shared_daemon.get(f"/workspaces/{added['id']}/stat", path=".").status_and_code == (
        400,
        "workspace_mismatch",
    )
    assert shared_daemon.delete(f"/workspaces/{added['id']}").status_and_code == (400, "workspace_mismatch")


def test_invalid_workspace_is_rejected(shared_daemon, shared_root, outside):
    create_files(shared_root, "inner/")
    for cwd in (
        "",
        "relative",
        outside / "absent",
        outside / "secret.txt",
        "/a\0",
        "/\ud800",
        "/" + "n" * 5000,
    ):
        assert shared_daemon.post("/workspaces", cwd=str(cwd)).status_and_code == (400, "invalid_path"), (
            ascii(cwd)
        )
    assert shared_daemon.post("/workspaces", cwd=f"{shared_root}/").status_and_code == (
        409,
        "workspace_exists",
    )
    for cwd in (shared_root / "inner", shared_root.parent):
        assert shared_daemon.post("/workspaces", cwd=str(cwd)).status_and_code == (409, "workspace_nested")
    assert shared_daemon.post("/workspaces", cwd=str(outside), persist=True).status == 400
    assert len(shared_daemon.get("/capabilities")["workspaces"]) == 1


def test_workspace_limit_is_enforced(start_embedded, outside):
    rejected = start_embedded(workspaces=1).client.post("/workspaces", cwd=str(outside))
    assert rejected.status_and_code == (409, "workspace_limit_reached")


def test_busy_workspace_removal_requires_force(shared_daemon, driver, session):
    events = session.subscribe()
    rejected = shared_daemon.delete(driver.url)
    assert (*rejected.status_and_code, rejected["activity"]["sessions"]) == (409, "workspace_busy", 1)
    assert shared_daemon.delete(driver.url, force=True)["forced"]
    assert [event["data"]["reason"] for event in events] == ["workspace_removed"]
    assert not is_running(session.agent.pid)


def test_startup_workspaces_are_permanent_and_all_inherit_trust(serve, root, outside):
    daemon = serve("--workspace", root, "--workspace", outside, "--untrusted")
    for directory, kind in ((root, "primary"), (outside, "static")):
        url = f"/workspaces/{compute_workspace_id(directory)}"
        assert daemon.delete(url, force=True).status_and_code == (409, f"{kind}_workspace_removal_forbidden")
        assert daemon.post(f"{url}/file/write", **NEW_FILE).status_and_code == (403, "untrusted_workspace")
        assert daemon.get(f"{url}/list", path=".").status == 200
    create_files(root.parent, "third/")
    assert daemon.post("/workspaces", cwd=str(root.parent / "third"))["trusted"] is False


def test_app_can_be_mounted(root, agent_listener, make_workspace_driver):
    app = App(
        Settings(workspaces=[str(root)], trusted=True, sandbox=False),
        Access(TOKEN),
        agent=agent_listener.command,
    )

    @contextlib.asynccontextmanager
    async def lifespan(_):
        yield
        await app.aclose()

    with serve_on_uvicorn(Starlette(routes=[Mount("/{workspace}/acp", app)], lifespan=lifespan)) as outer:
        client = DaemonHttpClient(outer.port, prefix="/theirs/acp")
        assert client.post("/file/write", **NEW_FILE).status == 201
        assert client.get("/file", path="absent").status_and_code == (404, "path_not_found")
        assert client.get("/nowhere").status_and_code == (404, "no_such_route")
        assert client.get("/health", {"Authorization": None}).status == 200
        assert client.get("/file", {"Authorization": None}, path="f").status == 401
        session = make_workspace_driver(client, root).open()
        with contextlib.closing(session.subscribe()) as events:
            session.send_text("mounted")
            assert get_message_texts([next(events)]) == ["mounted"]
    assert not is_running(session.agent.pid)
