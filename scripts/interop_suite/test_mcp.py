"""`acp-server mcp`, compared with the official server and configured in real agents' settings."""

import contextlib
import json
import shutil

import peers
import pytest

from interop_suite.processes import LoggedProcess
from interop_suite.scenario import ACP_SERVER, SECRET, write_file

FILES = {
    "notes.txt": b"one\ntwo\nthree",
    "empty": b"",
    "picture.png": b"\x89PNG\0",
    "data.bin": b"\0" * 2000,
    "src/app.py": b"".join(b"    line(%d)\n" % number for number in range(30)),
    "src/.hidden.py": b"```\n",
    "src/lib/util.py": b"\xc3\xa9\n",
    "src-old/lib/x.txt": b"x",
}
TWO_EDITS = [{"oldText": "line(2)", "newText": "first()"}, {"oldText": "    line(25)\n", "newText": ""}]
CALLS = [
    ("list_allowed_directories", {}),
    ("read_file", {"path": "notes.txt"}),
    *(("read_text_file", {"path": name}) for name in ("empty", "src/lib/util.py", "missing", "../outside")),
    *(
        ("read_text_file", {"path": "notes.txt", end: count})
        for end in ("head", "tail")
        for count in (0, 2, 9)
    ),
    ("read_text_file", {"path": "src/app.py", "head": 30}),
    ("read_text_file", {"path": "notes.txt", "head": 1, "tail": 1}),
    *(("read_media_file", {"path": name}) for name in ("picture.png", "data.bin")),
    ("read_multiple_files", {"paths": ["notes.txt", "src/lib/util.py"]}),
    ("list_directory", {"path": "."}),
    *(("list_directory_with_sizes", {"path": ".", "sortBy": sort_key}) for sort_key in ("name", "size")),
    *(
        ("directory_tree", {"path": ".", "excludePatterns": patterns})
        for patterns in ([], ["lib"], ["*.txt", "src/**"])
    ),
    *(
        ("search_files", {"path": ".", "pattern": pattern})
        for pattern in ("*", "**", "**/*.py", "src/**", "**/lib", "no")
    ),
    ("search_files", {"path": "src", "pattern": "**/*.{py,txt}", "excludePatterns": ["lib"]}),
    ("get_file_info", {"path": "src/lib/util.py"}),
    ("edit_file", {"path": "src/app.py", "edits": TWO_EDITS, "dryRun": True}),
    ("edit_file", {"path": "src/app.py", "edits": TWO_EDITS}),
    ("edit_file", {"path": "src/app.py", "edits": [{"oldText": "\tline(7) ", "newText": "\tseventh()"}]}),
    ("edit_file", {"path": "src/.hidden.py", "edits": [{"oldText": "```\n", "newText": "a"}]}),
    ("edit_file", {"path": "notes.txt", "edits": [{"oldText": "four", "newText": ""}]}),
    ("edit_file", {"path": "notes.txt", "edits": []}),
    *(("write_file", {"path": name, "content": "é\n"}) for name in ("new.txt", "notes.txt")),
    *(("create_directory", {"path": name}) for name in ("a/b/c", "a/b")),
    ("move_file", {"source": "src", "destination": "a/src"}),
    ("move_file", {"source": "new.txt", "destination": "notes.txt"}),
    ("directory_tree", {"path": "."}),
    ("read_multiple_files", {"paths": ["a/src/app.py", "a/src/.hidden.py", "new.txt", "notes.txt"]}),
]


@contextlib.contextmanager
def connect_server(scenario, *command):
    """Start a server on a fresh copy of `FILES`, and yield a function that sends it a request."""
    shutil.rmtree(scenario.workspace)
    for name, data in FILES.items():
        write_file(scenario.workspace / name, data)
    server = LoggedProcess([*command, str(scenario.workspace)], scenario.workspace, scenario.environment)

    def send_request(method, **params):
        return server.call(method, **params)["result"]

    send_request(
        "initialize",
        protocolVersion="2025-11-25",
        capabilities={},
        clientInfo={"name": "test", "version": "1"},
    )
    yield send_request
    server.finish()


def call_tool(send_request, name, arguments):
    result = send_request("tools/call", name=name, arguments=arguments)
    if name == "get_file_info":  # drop timestamps, which differ between the two copies
        return [
            line.split(": ")[0] if "GMT" in line else line
            for line in result["content"][0]["text"].split("\n")
        ]
    return "error" if result.get("isError") else result


def test_tool_results_match_official_server(scenario):
    tools, results = [], []
    for command in ([peers.get_executable("server-filesystem")], [ACP_SERVER, "mcp"]):
        with connect_server(scenario, *command) as send_request:
            tools.append({tool["name"]: tool for tool in send_request("tools/list")["tools"]})
            results.append([call_tool(send_request, *call) for call in CALLS])
    for call, expected, actual in zip(CALLS, *results, strict=True):
        assert actual == expected, call
    assert {name for name, _ in CALLS} == tools[0].keys()
    for name, expected in tools[0].items():
        actual = tools[1][name]
        assert actual["annotations"] == expected["annotations"]
        assert actual["inputSchema"].get("required") == expected["inputSchema"].get("required")
        assert actual["inputSchema"]["properties"].keys() >= expected["inputSchema"]["properties"].keys()


@pytest.mark.parametrize(("agent", "prefix"), [("qwen", "mcp__files__"), ("gemini", "mcp_files_")])
def test_agent_uses_tools_configured_in_settings(scenario, agent, prefix):
    settings = scenario.home / f".{agent}/settings.json"
    server = {"command": ACP_SERVER, "args": ["mcp", "--audit-log", str(scenario.audit_log)]}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"mcpServers": {"files": server}}))
    path = write_file(scenario.workspace / "a.txt", b"one\r\ntwo\r\n")
    secret = write_file(scenario.outside / "key", SECRET.encode())
    edits = [{"oldText": "one\ntwo", "newText": "one\nthree"}]
    scenario.model.queue_call(f"{prefix}edit_file", {"path": str(path), "edits": edits})
    search = scenario.model.queue_call(f"{prefix}search_content", {"path": ".", "pattern": "thr+ee"})
    denied_read = scenario.model.queue_call(f"{prefix}read_text_file", {"path": str(secret)})
    model = ["-m", "gemini-2.5-flash"] * (agent == "gemini")
    scenario.run_command(peers.get_executable(agent), *model, "--yolo", "-p", "Follow the script.")
    assert path.read_bytes() == b"one\r\nthree\r\n"
    assert [event["route"] for event in scenario.get_audit_events("edit", path)] == ["MCP edit_file"]
    assert "a.txt:2:three" in scenario.model.get_result(search)
    assert (
        "--allow-read" in scenario.model.get_result(denied_read)
        and SECRET not in scenario.model.request_bodies
    )
    scenario.assert_no_processes()
