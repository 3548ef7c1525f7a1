"""The handshake and stateless versions of MCP, and root selection."""

import fcntl
import json
import os
import sys

import anyio
import pytest
from mcp import Client, StdioServerParameters, types

from support.peers import COMMAND

STATELESS = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


def run_with_official_client(mode, arguments, cwd, scenario, **options):
    command, *rest = [*COMMAND, "mcp", *map(str, arguments)]
    server = StdioServerParameters(command=command, args=rest, cwd=cwd, env=dict(os.environ))

    async def run():
        async with Client(server, mode=mode, read_timeout_seconds=60, **options) as client:
            return await scenario(client)

    return anyio.run(run)


@pytest.mark.parametrize(("mode", "version"), [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
def test_official_client_calls_every_tool(root, outside, mode, version):
    file, directory = {"path": "b.png"}, {"path": "."}
    calls = {
        "create_directory": {"path": "a"},
        "write_file": {"path": "a/b.png", "content": "one\n"},
        "edit_file": {"path": "a/b.png", "edits": [{"oldText": "one", "newText": "two"}]},
        "move_file": {"source": "a/b.png", "destination": "b.png"},
        **dict.fromkeys(["read_file", "read_text_file", "read_media_file", "get_file_info"], file),
        "read_multiple_files": {"paths": ["b.png"]},
        **dict.fromkeys(["list_directory", "list_directory_with_sizes", "directory_tree"], directory),
        "search_files": {"path": ".", "pattern": "*.png"},
        "search_content": {"path": ".", "pattern": "tw."},
        "list_allowed_directories": {},
    }

    async def scenario(client):
        assert (client.protocol_version, client.server_info.name) == (version, "acp-server")
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools.keys() == calls.keys()
        assert [name for name in calls if not tools[name].annotations.read_only_hint] == list(calls)[:4]
        results = {name: await client.call_tool(name, arguments) for name, arguments in calls.items()}
        assert not any(result.is_error for result in results.values())
        assert results["read_text_file"].structured_content == {"content": "two\n"}
        denied = await client.call_tool("read_text_file", {"path": str(outside / "secret.txt")})
        assert denied.is_error and denied.structured_content["errorKind"] == "path_outside_workspace"

    run_with_official_client(mode, [root], outside, scenario)


@pytest.mark.parametrize("mode", ["legacy", "auto"])
@pytest.mark.parametrize("is_explicit", [False, True])
def test_official_client_roots_apply_unless_directory_is_explicit(root, outside, mode, is_explicit):
    async def list_roots(_):
        return types.ListRootsResult(roots=[types.Root(uri=root.as_uri())])

    async def scenario(client):
        return (await client.call_tool("list_allowed_directories")).content[0].text

    text = run_with_official_client(
        mode, [outside] * is_explicit, outside, scenario, list_roots_callback=list_roots
    )
    assert text == f"Allowed directories:\n{outside if is_explicit else root}"


def test_version_is_negotiated_or_rejected(start):
    server = start("mcp")
    assert server.call("tools/list")["error"]["code"] == -32602
    unknown = STATELESS | {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}
    error = server.call("tools/list", _meta=unknown)["error"]
    assert (error["code"], error["data"]["requested"]) == (-32022, "2099-01-01")
    assert server.call("tools/list", _meta=STATELESS)["result"]["resultType"] == "complete"
    for requested, negotiated in (
        ("2024-11-05", "2024-11-05"),
        ("2099-01-01", "2025-11-25"),
        ([], "2025-11-25"),
    ):
        assert server.call("initialize", protocolVersion=requested)["result"]["protocolVersion"] == negotiated
    assert server.call("tools/list")["result"].keys() == {"tools"}
    assert server.finish() == 0


def test_features_depend_on_version(start, root):
    (root / "a.mp3").write_bytes(b"\0")
    server, call = start("mcp"), {"name": "read_media_file", "arguments": {"path": "a.mp3"}}
    assert server.call("ping", _meta=STATELESS)["error"]["code"] == -32601
    assert server.call("ping")["result"] == {}
    for version, block in (("2024-11-05", "resource"), ("2025-03-26", "audio")):
        server.call("initialize", protocolVersion=version)
        meta = {"io.modelcontextprotocol/protocolVersion": version}
        assert server.call("tools/call", _meta=meta, **call)["result"]["content"][0]["type"] == block


def test_call_requires_id_and_notification_rejects_id(connect, root):
    client = connect()
    client.server.notify("tools/call", name="write_file", arguments={"path": "a", "content": ""})
    assert client.server.call("notifications/initialized")["error"]["code"] == -32600
    assert client.call_for_error("read_text_file", path="a") == "path_not_found"


def test_directories_may_precede_and_follow_option(connect, root, outside):
    assert TestRoots.list_allowed(connect(root, "--hide", "x", outside)) == [str(root), str(outside)]


def test_cancelled_call_is_not_run_and_gets_no_response(connect, root, cleanup):
    client, directory_fd = connect(), os.open(root, os.O_RDONLY)
    cleanup.callback(os.close, directory_fd)
    fcntl.flock(directory_fd, fcntl.LOCK_EX)  # blocks the first write, so that the second stays queued
    first, second = (client.send_call("write_file", path="a", content=text) for text in ("first", "second"))
    client.server.notify("notifications/cancelled", requestId=second)
    assert client.server.call("ping")["result"] == {}
    fcntl.flock(directory_fd, fcntl.LOCK_UN)
    assert client.server.receive()["id"] == first
    assert client.call_for_text("read_text_file", path="a") == "first"


def test_batch_gets_single_response(connect):
    server, params = connect().server, {"name": "directory_tree", "arguments": {"path": "."}}
    batch = [{"jsonrpc": "2.0", "id": name, "method": "tools/call", "params": params} for name in "ab"]
    server.send_bytes(json.dumps(batch).encode() + b"\n")
    assert {response["id"] for response in server.receive() if "result" in response} == {"a", "b"}


class TestRoots:
    @staticmethod
    def respond_with_roots(client, *uris):
        request = client.server.receive()
        assert request["method"] == "roots/list"
        client.server.respond(request, {"roots": [{"uri": uri} for uri in uris]})

    @staticmethod
    def list_allowed(client):
        return client.call_for_text("list_allowed_directories").splitlines()[1:]

    def test_calls_wait_for_roots_and_roots_can_change(self, connect, root, outside):
        (outside / "a b").mkdir()
        client = connect(capabilities={"roots": {}})
        client.send_call("write_file", path="file", content="text")
        client.send_call("read_text_file", path="file")
        self.respond_with_roots(client, (outside / "a b").as_uri())
        assert [client.server.receive()["result"].get("isError") for _ in "12"] == [None, None]
        assert (os.listdir(outside / "a b"), os.listdir(root)) == (["file"], [])
        client.server.notify("notifications/roots/list_changed")
        self.respond_with_roots(client, root.as_uri())
        assert self.list_allowed(client) == [str(root)]
        client.server.notify("notifications/roots/list_changed")
        self.respond_with_roots(client)
        assert client.call_for_error("list_directory", path=".") == "path_outside_workspace"

    def test_call_arriving_with_roots_keeps_order(self, connect, outside):
        client = connect(capabilities={"roots": {}})
        request = client.server.receive()
        client.send_call("write_file", path="file", content="text")
        client.server.call("ping")
        call = {"name": "read_text_file", "arguments": {"path": "file"}}
        messages = [
            {"jsonrpc": "2.0", "id": "read", "method": "tools/call", "params": call},
            {"jsonrpc": "2.0", "id": request["id"], "result": {"roots": [{"uri": outside.as_uri()}]}},
        ]
        client.server.send_bytes("".join(json.dumps(message) + "\n" for message in messages).encode())
        written, read = (client.server.receive()["result"] for _ in "12")
        assert not written.get("isError") and read["content"][0]["text"] == "text"

    def test_only_latest_roots_request_needs_response(self, connect, outside):
        client = connect(capabilities={"roots": {}})
        client.server.receive()
        client.send_call("write_file", path="file", content="")
        client.server.call("ping")
        client.server.notify("notifications/roots/list_changed")
        self.respond_with_roots(client, outside.as_uri())
        assert not client.server.receive()["result"].get("isError") and (outside / "file").exists()

    def test_roots_withdrawn_before_first_call_allow_nothing(self, connect, outside):
        client = connect(capabilities={"roots": {}})
        self.respond_with_roots(client, outside.as_uri())
        client.server.call("ping")
        client.server.notify("notifications/roots/list_changed")
        self.respond_with_roots(client)
        assert client.call_for_error("list_directory", path=".") == "path_outside_workspace"

    def test_cwd_is_used_without_usable_roots(self, connect, root, outside, scratch_home):
        client = connect(capabilities={"roots": {}})
        unusable_uris = [
            scratch_home.as_uri(),
            scratch_home.parent.as_uri(),
            "file:///",
            f"file://host{outside}",
        ]
        self.respond_with_roots(client, *unusable_uris, "file:///%00", (outside / "missing").as_uri(), 1)
        assert self.list_allowed(client) == [str(root)]
        client = connect(capabilities={"roots": {}})
        client.server.send(id=client.server.receive()["id"], error={"code": -32601, "message": "No"})
        assert self.list_allowed(client) == [str(root)]

    def test_home_and_filesystem_root_must_be_explicit(self, connect, scratch_home):
        for directory in (scratch_home, "/"):
            assert (
                connect(cwd=directory).call_for_error("list_directory", path=".") == "path_outside_workspace"
            )
        assert self.list_allowed(connect(scratch_home)) == [str(scratch_home)]

    def test_client_roots_apply_regardless_of_cwd(self, connect, root):
        client = connect(capabilities={"roots": {}}, cwd="/")
        self.respond_with_roots(client, root.as_uri())
        assert self.list_allowed(client) == [str(root)]

    def test_calls_fail_while_roots_request_is_pending(self, connect, root, outside):
        script = (
            "from acp_server import cli; from acp_server.mcp import server as s; "
            "s._ROOTS_TIMEOUT_SECONDS = 0.05"
        )
        command = [sys.executable, "-P", "-c", f"{script}; cli.main()"]
        client = connect("--audit-log", outside / "log", capabilities={"roots": {}}, command=command)
        request = client.server.receive()
        assert client.call_for_error("write_file", path="a", content="") == "io_error"
        assert (os.listdir(root), json.loads((outside / "log").read_text())["intent"]) == ([], "write")
        client.server.respond(request, {"roots": [{"uri": root.as_uri()}]})
        assert self.list_allowed(client) == [str(root)]

    def test_config_rules_apply_to_each_root(self, connect, root, outside, scratch_home):
        config = scratch_home / ".config/acp-server/config.toml"
        config.parent.mkdir(parents=True)
        config.write_text(f'[workspace."{outside}"]\nhide = ["secret.txt"]\n')
        (outside / "open.txt").write_text("open")
        client = connect(capabilities={"roots": {}})
        self.respond_with_roots(client, root.as_uri(), outside.as_uri())
        assert client.call_for_text("list_directory", path=str(outside)) == "[FILE] open.txt"

    @pytest.mark.parametrize("line", ['allow-read = ["/no/such"]', 'audit-log = "/no/such/log"'])
    def test_config_error_for_root_is_reported(self, connect, outside, scratch_home, line):
        config = scratch_home / ".config/acp-server/config.toml"
        config.parent.mkdir(parents=True)
        config.write_text(f'[workspace."{outside}"]\n{line}\n')
        client = connect(capabilities={"roots": {}})
        self.respond_with_roots(client, outside.as_uri())
        result = client.call_tool("list_directory", path=".")
        assert result["isError"] and "/no/such" in result["content"][0]["text"]


def test_missing_directory_fails_startup(start, root):
    server = start("mcp", root, root / "missing")
    assert (server.finish(), "missing" in server.stderr) == (2, True)
