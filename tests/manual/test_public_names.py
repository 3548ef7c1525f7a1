"""Every name in the manual of release 0.2.0 still exists. The list is data, so a rename cannot rewrite it."""

import annotationlib
import inspect
import pkgutil
import re
import tomllib

import httpx
import pytest

from acp_server.conformance import replay
from acp_server.fs import Audit, FsError, PathRules, Workspace
from acp_server.fs.history import History
from acp_server.settings import Settings
from support.released import FIXTURE_DIRECTORY, run_cli

PUBLIC_NAMES = tomllib.loads((FIXTURE_DIRECTORY / "public-names.toml").read_text())


@pytest.mark.parametrize("name", PUBLIC_NAMES["callables"])
def test_callable_accepts_documented_arguments(name):
    positional_count, *keywords = PUBLIC_NAMES["callables"][name]
    signature = inspect.signature(pkgutil.resolve_name(name), annotation_format=annotationlib.Format.STRING)
    signature.bind(*[None] * positional_count, **dict.fromkeys(keywords))
    assert set(keywords) <= signature.parameters.keys()  # `bind` also accepts any keyword for **kwargs


def test_settings_accepts_documented_keywords(root, monkeypatch):
    monkeypatch.chdir(root)
    settings = Settings(**PUBLIC_NAMES["settings"])
    assert [name for name in PUBLIC_NAMES["settings"] if getattr(settings, name) is None] == []
    embedder_values = {"rules": PathRules(), "audit": Audit()}
    settings = Settings(**embedder_values)
    assert {name: getattr(settings, name) for name in embedder_values} == embedder_values


def test_results_have_documented_attributes(root, cleanup):
    workspace, history = Workspace(root, trusted=True), History(root)
    cleanup.callback(history.close)
    with pytest.raises(FsError) as raised:
        workspace.stat("missing.txt")
    results = {
        "begin": (turn := history.begin()),
        "write_text": workspace.write_text("a.txt", "one\n"),
        "edit": workspace.edit("a.txt", "one", "two"),
        "read_text": workspace.read_text("a.txt"),
        "read_bytes": workspace.read_bytes("a.txt"),
        "stat": workspace.stat("a.txt"),
        "list_folder": (listing := workspace.list_folder(".")),
        "list_entry": listing.entries[0],
        "glob": workspace.glob("*"),
        "error": raised.value,
        "end": history.end(turn),
        "undo": history.undo(),
        "replay": replay(FIXTURE_DIRECTORY / "transcripts/endpoint-options.jsonl", timeout=60),
    }
    documented = [(call, name) for call, names in PUBLIC_NAMES["attributes"].items() for name in names]
    assert [(call, name) for call, name in documented if not hasattr(results[call], name)] == []


@pytest.mark.parametrize(("kind", "status"), PUBLIC_NAMES["error-kinds"].items())
def test_error_kind_has_documented_status(kind, status):
    error = FsError(kind, "Cause")
    assert (error.kind, error.status) == (kind, status)


@pytest.mark.parametrize("command", PUBLIC_NAMES["commands"])
def test_command_has_documented_options(root, command):
    help_text = run_cli(root, *command.split(), "--help", check=True).stdout
    assert help_text.startswith(f"usage: acp-server {command}")
    assert set(PUBLIC_NAMES["commands"][command].split()) - set(re.findall(r"--[\w-]+", help_text)) == set()


@pytest.mark.parametrize(("program", "profile"), PUBLIC_NAMES["profiles"].items())
def test_agent_program_selects_documented_profile(root, install_program, program, profile):
    install_program(program)
    assert f"/sandbox/agents/{profile}/" in run_cli(root, "doctor", "--", program, check=True).stdout


def test_chat_offers_documented_commands(root, start, install_program):
    install_program("qwen")
    editor = start("--", "qwen", "--acp", receives_commands=True)
    editor.call("initialize", protocolVersion=1, clientCapabilities={})
    editor.send_request("session/new", cwd=str(root), mcpServers=[])
    while not (commands := editor.receive().get("params", {}).get("update", {}).get("availableCommands")):
        pass
    assert set(PUBLIC_NAMES["chat-commands"]) <= {command["name"] for command in commands}


def test_mcp_tools_have_documented_arguments(start):
    server = start("mcp")
    server.call("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo={"name": "client"})
    schemas = {tool["name"]: tool["inputSchema"] for tool in server.call("tools/list")["result"]["tools"]}
    for tool, arguments in PUBLIC_NAMES["mcp-tools"].items():
        assert set(arguments.split()) <= schemas[tool].get("properties", {}).keys(), tool


def test_http_responses_have_documented_keys(root, start):
    url = start("serve", "--port", "0", "--no-auth").receive_line().split()[-1].decode()
    (root / "b.txt").touch()
    with httpx.Client(base_url=url, trust_env=False) as client:
        written = client.post("/file/write", json={"path": "a.txt", "content": "1\n2\n", "mode": "create"})
        edit = {"path": "a.txt", "oldText": "1", "newText": "3", "expectedHash": written.json()["hash"]}
        responses = [written, client.post("/file/edit", json=edit)]
        for target in ("/file?path=a.txt&limit=1", "/file/bytes?path=a.txt", "/stat?path=a.txt", "/audit"):
            responses.append(client.get(target))
        for target in (
            "/list?path=.&limit=1",
            "/glob?pattern=*&maxResults=1",
            "/capabilities",
            "/health?deep=1",
        ):
            responses.append(client.get(target))
    bodies = {f"{response.request.method} {response.url.path}": response.json() for response in responses}
    for route, keys in PUBLIC_NAMES["http-responses"].items():
        assert set(keys.split()) - bodies[route].keys() == set(), route
