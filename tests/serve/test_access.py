"""Authorization: the bearer token, the Host and Origin checks, and CORS."""

import os

import pytest
from serve.clients import TOKEN
from serve.daemons import serve_on_uvicorn

from acp_server.serve import Access, App
from acp_server.settings import Settings

ANONYMOUS = {"Authorization": None}
APP_ORIGIN = "https://app.example"


@pytest.mark.parametrize(
    ("authorization", "status"),
    [
        (f"Bearer {TOKEN}", 200),
        (f"bEARER {TOKEN}", 200),
        *((invalid, 401) for invalid in (None, "", "Bearer", TOKEN, f"Basic {TOKEN}", "Bearer é")),
        *((f"Bearer {invalid}", 401) for invalid in (TOKEN[:-1], TOKEN + "x", TOKEN.upper())),
    ],
)
def test_only_correct_bearer_token_is_accepted(shared_daemon, authorization, status):
    assert shared_daemon.get("/capabilities", {"Authorization": authorization}, token=TOKEN).status == status


def test_all_routes_except_health_require_token(shared_daemon):
    for route in (
        "/file",
        "/file/bytes",
        "/stat",
        "/list",
        "/glob",
        "/audit",
        "/session/s/events",
        "/health/",
    ):
        assert shared_daemon.get(route, ANONYMOUS).status == 401, route
    for route in ("/file/write", "/file/edit", "/workspaces", "/session", "/permission/r", "/nowhere"):
        assert shared_daemon.post(route, ANONYMOUS).status == 401, route
    assert shared_daemon.delete("/workspaces/x/health", ANONYMOUS).headers["WWW-Authenticate"] == "Bearer"
    assert shared_daemon.get("/health", ANONYMOUS).status == 200


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("Host", f"{name}:{{port}}", 200) for name in ("LocalHost", "[::1]", "host.docker.internal")),
        *(("Host", host, 403) for host in ("evil.example:{port}", "localhost", "localhost:1", "")),
        ("Host", "localhost.evil.example:{port}", 403),
        *(("Origin", origin, 200) for origin in ("http://localhost:{port}", "https://127.0.0.1:{port}")),
        *(("Origin", origin, 403) for origin in (APP_ORIGIN, "null", "", "http://localhost:1")),
        ("Origin", "ftp://localhost:{port}", 403),
    ],
)
def test_host_and_origin_are_checked_before_token(shared_daemon, header, value, status):
    headers = {header: value.format(port=shared_daemon.port)}
    assert (
        shared_daemon.get("/capabilities", headers).status
        == shared_daemon.get("/health", headers).status
        == status
    )
    assert shared_daemon.get("/capabilities", headers | ANONYMOUS).status == (401 if status == 200 else 403)


def test_allowed_origin_gets_cors_headers_but_requires_token(serve):
    daemon = serve("--allow-origin", APP_ORIGIN)
    preflight = daemon.call("OPTIONS", "/file/write", headers={"Origin": APP_ORIGIN} | ANONYMOUS)
    expected = {
        "Access-Control-Allow-Origin": APP_ORIGIN,
        "Access-Control-Allow-Methods": "GET, POST, PATCH, DELETE, OPTIONS",
        "Access-Control-Allow-Headers": (
            "Authorization, Content-Type, X-Qwen-Client-Id, Last-Event-ID, X-Qwen-Event-Epoch"
        ),
        "Access-Control-Max-Age": "86400",
        "Vary": "Origin",
    }
    assert (preflight.status, {name: preflight.headers[name] for name in expected}) == (204, expected)
    for headers, status in (({}, 200), (ANONYMOUS, 401)):
        response = daemon.get("/stat", {"Origin": APP_ORIGIN} | headers, path=".")
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, APP_ORIGIN)
        assert "X-Qwen-Event-Epoch" in response.headers["Access-Control-Expose-Headers"]
    rejected = daemon.call("OPTIONS", "/file/write", headers={"Origin": APP_ORIGIN + ".evil.example"})
    assert (rejected.status, rejected.headers["Access-Control-Allow-Origin"]) == (403, None)


def test_generated_token_is_printed_once(serve):
    daemon = serve(token=None, env=os.environ | {"ACP_SERVER_TOKEN": ""})
    assert daemon.get("/capabilities").status == 401
    daemon.token = daemon.server.receive_line().decode().removeprefix("token: ")
    assert len(daemon.token) >= 32 and daemon.get("/capabilities").status == 200
    daemon.process.terminate()
    assert (daemon.server.receive_line(), daemon.server.stderr) == (None, "")


def test_token_from_environment_is_not_printed(serve):
    daemon = serve(token=None, env=os.environ | {"ACP_SERVER_TOKEN": TOKEN})
    assert daemon.get("/capabilities").status == 401
    assert daemon.get("/capabilities", {"Authorization": f"Bearer {TOKEN}"}).status == 200
    daemon.process.terminate()
    assert (daemon.server.receive_line(), daemon.server.stderr) == (None, "")


def test_no_auth_still_checks_host_and_origin(serve):
    daemon = serve("--no-auth", token=None)
    assert daemon.post("/file/write", path="f", content="", mode="create").status == 201
    assert daemon.get("/file", {"Origin": APP_ORIGIN}, path="f").status == 403
    assert daemon.get("/file", {"Host": f"evil.example:{daemon.port}"}, path="f").status == 403


def test_non_loopback_accepts_any_host_but_health_requires_token(root):
    app = App(Settings(workspaces=[str(root)], trusted=False), Access(TOKEN, address="0.0.0.0"))
    with serve_on_uvicorn(app) as client:
        assert client.get("/health", {"Host": "files.example"}).status == 200
        assert client.get("/health", ANONYMOUS).status == 401
        assert client.get("/health", {"Origin": APP_ORIGIN}).status == 403
