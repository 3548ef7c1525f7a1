"""Run the examples of README.md and docs/, as they are extracted from those files."""

import contextlib
import json
import os
import pkgutil
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import httpx
import pytest

from acp_server.conformance import replay
from acp_server.fs import Audit, Caller, Workspace
from acp_server.fs.history import History
from support.audit_scenario import serve_loopback_http
from support.peers import get_error_kind
from support.programs import require_program
from support.released import run_cli
from support.trees import create_files, git

REPOSITORY = Path(__file__).parents[2]
PAGES = {
    str(file.relative_to(REPOSITORY)): file.read_text()
    for file in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")]
}
covered_examples = []  # (page, marker), from each use of `covers`


def extract_blocks(markdown):
    matches = re.finditer(r"(?ms)^[ \t]*(```+|~~~+)[^\n]*\n(.*?)^[ \t]*\1", markdown)
    return [textwrap.dedent(match[2]) for match in matches]


def find_example(page, marker):
    blocks = [block for block in extract_blocks(PAGES[page]) if marker in block]
    assert len(blocks) == 1, f"Expected one fenced block with {marker!r} in {page}, found {len(blocks)}"
    return blocks[0]


def covers(page, marker):
    """Set the test's `example` fixture to the one fenced block of `page` that contains `marker`."""
    covered_examples.append((page, marker))
    return pytest.mark.parametrize("example", [(page, marker)], indirect=True, ids=[page])


@pytest.fixture
def example(request, install_program):
    for agent in ("claude", "gemini", "qwen"):
        install_program(agent)
    return find_example(*request.param)


@pytest.fixture
def run_shell(root, tmp_path):
    """Run a script in bash, return its stdout, and then kill its background jobs."""

    def run(script, cwd=root):
        output_file = tmp_path / "stdout.txt"
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        with output_file.open("w") as output:
            command = ["bash", "-eo", "pipefail", "-c", script]
            process = subprocess.Popen(
                command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, stdout=output, process_group=0
            )
        try:
            assert process.wait(60) == 0, output_file.read_text()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return output_file.read_text()

    return run


def replace_required(text, old, new):
    assert old in text, f"The example no longer contains {old!r}"
    return text.replace(old, new)


def split_commands(script):
    return [words for line in script.splitlines() if (words := shlex.split(line, comments=True))]


def run_editor_turn(start, root, command):
    """Start `command` as an editor does, and approve the scripted agent's write."""
    editor = start(command=command)
    editor.call("initialize", protocolVersion=1, clientCapabilities={})
    prompt = [{"type": "text", "text": "Write hello to hello.txt"}]
    for method, params in [
        ("session/new", {"cwd": str(root), "mcpServers": []}),
        ("session/prompt", {"sessionId": "s", "prompt": prompt}),
    ]:
        editor.send_request(method, **params)
        while "method" in (message := editor.receive()):
            if message["method"] == "session/request_permission":
                editor.respond(message, {"outcome": {"outcome": "selected", "optionId": "proceed_once"}})
        assert "result" in message
    assert editor.finish() == 0
    assert (root / "hello.txt").read_text() == "hello\n"


def assert_table_in_output(expected_lines, output):
    """Compare the words of each line. Times and column widths may differ."""

    def normalize_line(line):
        return re.sub(r"(\d{4}-\d\d-\d\d )?\d\d:\d\d(:\d\d)?", "TIME", line).split()

    actual_lines = list(map(normalize_line, output.splitlines()))
    assert [line for line in expected_lines if normalize_line(line) not in actual_lines] == [], output


def test_every_fenced_block_has_test():
    covered_blocks = {(page, find_example(page, marker)) for page, marker in covered_examples}
    blocks = {(page, block) for page, markdown in PAGES.items() for block in extract_blocks(markdown)}
    assert blocks - covered_blocks == set(), "Add a test with @covers(page, marker) for each of these blocks"


@pytest.mark.parametrize("fence", ["```", "```sh", "  ```json", "````text", "~~~"])
def test_extract_blocks_finds_each_fence_style(fence):
    opening_line, closing_line = fence, fence.rstrip("abcdefghijklmnopqrstuvwxyz")
    assert extract_blocks(f"Text\n{opening_line}\n  code\n{closing_line}\nText\n" * 2) == ["code\n"] * 2


@covers("README.md", "scripts/test")
def test_installation_commands_exist(example):
    """They are not run: they install packages and run this suite. `.ci/run` covers them."""
    scripts = re.findall(r"scripts/[\w-]+", example)
    assert [script for script in scripts if not os.access(REPOSITORY / script, os.X_OK)] == []
    entry_points = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["scripts"]
    assert callable(pkgutil.resolve_name(entry_points["acp-server"]))


@covers("README.md", "acp-server undo")
def test_terminal_commands_record_and_undo_turn(example, run_shell, root):
    assert "\n+hello\n" in run_shell(example)
    assert list(root.iterdir()) == []


def parse_editor_command(setting):
    """Return the command in an editor's setting: JSON, a quoted shell word, or a Lisp or Lua list."""
    if setting.startswith("{"):
        [server] = json.loads(setting)["agent_servers"].values()
        return [server["command"], *server["args"]]
    if match := re.search(r"'(acp-server [^']*)'", setting):
        return shlex.split(match[1])
    return re.findall(r'"([^"]*)"', setting)


def test_editor_settings_start_agent(start, root, install_program):
    settings = re.findall(
        r"(?m)^\|[^|]*\|[^|`]*`([^`]*acp-server[^`]*)`",
        PAGES["README.md"].partition("## In an editor")[2].partition("\n## ")[0],
    )
    assert len(settings) >= 5
    for command in {tuple(parse_editor_command(setting)) for setting in settings}:
        install_program(command[command.index("--") + 1])
        run_editor_turn(start, root, command)
        (root / "hello.txt").unlink()


@covers("docs/audit.md", "$ acp-server log")
def test_log_prints_documented_table(example, run_shell, root, scratch_home):
    workspace = Workspace(root, trusted=True, audit=Audit(scratch_home / "agent.jsonl"))
    caller = Caller("library", "7f3a")
    for content in ("one\n", "two\n"):
        workspace.write_text("src/app.py", content, parents=True, caller=caller)
    for _ in range(3):
        workspace.read_text("src/app.py", caller=caller)
    command, *table = replace_required(example, "/home/me/project", str(root)).splitlines()
    assert_table_in_output(table, run_shell(command.removeprefix("$ ")))


@covers("docs/undo.md", "$ acp-server history")
def test_history_prints_documented_table(example, run_shell, root, cleanup):
    create_files(root, "total.py", "notes.txt", "obsolete.py")
    git(root, "init")
    history = History(root)
    cleanup.callback(history.close)
    turn = history.begin(agent="claude", prompt="Add tax to the total")
    create_files(root, {"total.py": "tax\n", "tax.py": "rate\n"})
    history.end(turn)
    create_files(root, {"notes.txt": "external change\n"})
    turn = history.begin(agent="claude", prompt="Clean up the repository")
    create_files(root, {"total.py": "clean\n", ".envrc": "true\n", "node_modules/index.js": "1\n"})
    (root / "obsolete.py").unlink()
    git(root, "commit", "--allow-empty", "-m", "Clean up")
    history.end(turn)
    command, *table = example.splitlines()
    assert_table_in_output(table, run_shell(command.removeprefix("$ ")))


@covers("docs/start.md", "acp-server allow")
def test_run_summary_names_documented_commands(example, root):
    with serve_loopback_http() as port:
        script = f"touch new.txt; curl -s --noproxy '' http://localhost:{port}/"
        summary = run_cli(root, "run", "--", "sh", "-c", script, input="").stderr
    for code_span in re.findall(r"`[^`]+`", example):
        assert re.sub(r"example\.com(:443)?", f"localhost:{port}", code_span) in summary


@covers("docs/configuration.md", "[profile.")
def test_config_file_applies_to_profile_and_workspace(example, scratch_home, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        example = replace_required(example, "3000", str(listener.getsockname()[1]))
    create_files(scratch_home, {".config/acp-server/config.toml": example, "notes/a.txt": "note\n"})
    create_files(workspace := scratch_home / "work/shop", {"customers/a.txt": "customer\n"})
    monkeypatch.setenv("GITHUB_TOKEN", "dummy")
    script = "cat ~/notes/a.txt customers/a.txt; echo token=$GITHUB_TOKEN"
    for options, token in [(["--profile", "claude"], "dummy"), ([], "")]:
        process = run_cli(workspace, "run", *options, "--", "sh", "-c", script, input="")
        assert process.stdout == f"note\ntoken={token}\n", process.stderr
    assert "localhost:5432" in run_cli(workspace, "doctor", "--", "claude").stdout


@covers("docs/http.md", "acp-server serve")
def test_daemon_example_writes_file_and_completes_turn(example, run_shell, root, scratch_home):
    for program in ("curl", "jq", "openssl"):
        require_program(program)
    create_files(scratch_home, {".config/acp-server/config.toml": "port = 0\n"})
    # The script lacks what its reader does: wait for the daemon and the event, and copy the request's id.
    script = replace_required(example, "http://127.0.0.1:4170", "$url")
    script = replace_required(
        script, "--acp &", "--acp > ~/daemon.txt &\nurl=$(wait_for 'http://.*' ~/daemon.txt)"
    )
    request_id = """$(wait_for '"requestId": ?"[^"]+' ~/events.txt | sed 's/.*"//')"""
    script = replace_required(script, "REQUEST_ID", request_id)
    output = run_shell(
        'wait_for() { until grep -soEm1 "$1" "$2"; do sleep 0.02; done; }\n'
        f"{script}\nwait_for turn_complete ~/events.txt > /dev/null; kill %1; wait"
    )
    written, matches, prompt, vote = map(json.loads, output.splitlines())
    assert (written["created"], matches["matches"], vote) == (True, ["notes.txt"], {})
    assert prompt["promptId"] in (scratch_home / "events.txt").read_text()
    assert (root / "notes.txt").read_text() == "one\ntwo\n"
    assert (root / "hello.txt").read_text() == "hello\n"


@covers("docs/library.md", "history.begin(")
def test_library_example_prints_diff_and_undoes_it(example, root):
    (root / "project").mkdir()
    output = subprocess.check_output([sys.executable, "-P", "-c", example], cwd=root, text=True)
    assert "\n+- [x] milk\n" in output
    assert list((root / "project").iterdir()) == []


@covers("docs/library.md", "Mount(")
def test_mounted_app_serves_files(example, start, root, monkeypatch):
    monkeypatch.setenv("ACP_SERVER_TOKEN", "dummy")
    program = replace_required(example, "port=8000", "port=0")
    server = start(command=[sys.executable, "-P", "-c", program], stderr=subprocess.STDOUT)
    while not (match := re.search(rb"http://\S+", server.receive_line())):
        pass
    body = {"path": "a.txt", "content": "one\n", "mode": "create"}
    with httpx.Client(base_url=match[0].decode(), trust_env=False) as client:
        for token, status in [("wrong", 401), ("dummy", 201)]:
            response = client.post("/acp/file/write", json=body, headers={"Authorization": f"Bearer {token}"})
            assert response.status_code == status
    assert (root / "a.txt").read_text() == "one\n"
    server.process.send_signal(signal.SIGINT)
    assert server.finish() == 0


@covers("docs/library.md", "adapter=")
def test_adapter_example_serves_files_from_memory(example, start, root):
    endpoint = start(command=[sys.executable, "-P", "-c", example])
    assert get_error_kind(endpoint.read(root / "a.txt")) == "path_not_found"
    assert endpoint.write(root / "a.txt", "one\n")["result"] == {}
    assert endpoint.read(root / "a.txt")["result"] == {"content": "one\n"}
    assert (endpoint.finish(), list(root.iterdir())) == (0, [])


@covers("docs/mcp.md", "mcpServers")
def test_mcp_setting_starts_server(example, start, root, tmp_path):
    [setting] = json.loads(replace_required(example, "/home/me/project", str(root)))["mcpServers"].values()
    create_files(root, {"a.txt": "one\n"})
    server = start(command=[setting["command"], *setting["args"]], cwd=tmp_path)
    server.call("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo={"name": "client"})
    response = server.call("tools/call", name="read_text_file", arguments={"path": "a.txt"})
    assert response["result"]["content"] == [{"type": "text", "text": "one\n"}]


@covers("docs/performance.md", "scripts/bench")
def test_benchmark_options_and_cases_exist(example):
    """The benchmark is not run: it installs its peers and takes minutes."""
    command = [sys.executable, REPOSITORY / "scripts/bench"]
    output = "".join(
        subprocess.check_output([*command, option], text=True) for option in ("--help", "--list")
    )
    arguments = [
        word for words in split_commands(example) if words[0] == "scripts/bench" for word in words[1:]
    ]
    assert arguments
    assert [argument for argument in arguments if argument not in output] == []


@covers("docs/protocol.md", "fs/read_text_file")
def test_endpoint_example_reads_first_line(example, run_shell, root):
    create_files(root, {"LICENSE": "first\nsecond\n"})
    assert json.loads(run_shell(example)) == {"jsonrpc": "2.0", "id": 1, "result": {"content": "first\n"}}


@covers("docs/transcripts.md", "--record")
def test_recording_and_suite_replay(example, run_shell, start, root, install_program):
    install_program("my-host", '#!/bin/sh\nexec acp-server "$@"\n')
    (root / "my-host").symlink_to(shutil.which("my-host"))
    record_command, *replay_commands = split_commands(example)
    run_editor_turn(start, root, record_command)
    for command in replay_commands:
        # `scripts/test` replays the whole suite, so one mode's transcripts are enough here.
        if "bug.jsonl" not in command:
            command[2:2] = ["--tag", "host" if "--" in command else "mcp"]
        run_shell(shlex.join(command))


@covers("docs/transcripts.md", '{"transcript":')
def test_transcript_example_replays(example, tmp_path):
    (tmp_path / "example.jsonl").write_text(example)
    replay(tmp_path / "example.jsonl", timeout=60).check()
