import asyncio
import json
import os
import stat
import subprocess
import sys

import pytest

from acp_server import __version__, cli
from acp_server.agent.process import AgentProcess
from acp_server.settings import Settings
from support.peers import COMMAND, TIMEOUT_SECONDS, get_error_kind

OPTIONS = """--workspace --untrusted --reads --files --allow-read --allow-write --outside-writes
--new-file-mode --encoding --max-read-bytes --protect --hide --hide-secrets --sandbox --audit-log --record"""


@pytest.fixture
def run_cli(root):
    def run_cli(*arguments, **options):
        options = {"input": "", "cwd": root, "timeout": TIMEOUT_SECONDS} | options
        return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **options)

    return run_cli


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--no-such-option"], "--no-such-option"),
        (["--work", "."], "--work"),
        (["gemini", "--acp"], "after --"),
        (["--no-history", "run", "--", "true"], "goes first"),
        (["--"], "command"),
        (["--workspace", "no\nwhere"], "where"),
        (["--workspace", ""], "--workspace"),
        (["--allow-read", "/no/such"], "/no/such"),
        (["--allow-write"], "--allow-write"),
        (["--reads", "never"], "delegated"),
        (["--max-read-bytes", "0"], "--max-read-bytes"),
        (["--max-read-bytes", "5MB"], "5MB"),
        (["--encoding", "klingon"], "klingon"),
        (["--encoding", "base64", "--", "cat"], "base64"),
        (["--audit-log", "missing/log"], "missing/log"),
        (["--sandbox"], "--sandbox"),
        (["--hide=--"], "value of an option"),
        (["--record", "log", "--audit-log", "./log"], "audit log"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_invalid_option_prints_one_line_error(run_cli, arguments, expected_text):
    result = run_cli(*arguments)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert line.startswith("acp-server: ") and expected_text in line


@pytest.mark.parametrize(
    "command_line",
    ["run --workspace ~ -- true", "doctor --workspace ~", "allow", "mcp .", "undo --workspace a"],
)
def test_deleted_working_directory_is_reported(root, command_line):
    command = ["sh", "-c", 'rmdir "$PWD"; exec "$@"', "sh", *COMMAND, *command_line.split()]
    result = subprocess.run(
        command, cwd=root, input="", capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and "current folder is gone" in line


def test_help_lists_options_and_commands(run_cli):
    result = run_cli("--help")
    assert result.returncode == 0
    assert {*OPTIONS.split(), "serve", "replay", "log"} <= set(result.stdout.replace(",", " ").split())


def test_version_matches_package(run_cli):
    assert run_cli("--version").stdout == f"acp-server {__version__}\n"


HTTP_MODULES = ("starlette", "uvicorn", "acp_server.serve")


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], ("pygls", *HTTP_MODULES)),
        (["--version"], ("pygls", *HTTP_MODULES)),
        ([], HTTP_MODULES),
        (["--", "cat"], HTTP_MODULES),
    ],
    ids=["help", "version", "endpoint", "host"],
)
def test_mode_imports_only_required_modules(run_cli, arguments, forbidden_modules):
    result = run_cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    # Cat does not implement ACP.
    assert result.returncode == ("cat" in arguments) and "acp_server.settings" in imported
    assert not imported & {*forbidden_modules, "lsprotocol.types"}


@pytest.mark.parametrize(
    ("option", "deferred_module"), [("--no-sandbox", "acp_server.fs"), ("--sandbox", "asyncio")]
)
def test_agent_starts_before_slow_imports(root, option, deferred_module):
    script = """
import os, sys
from acp_server.cli import main
def stop_at_spawn(event, _):
    if event == "socket.sendmsg":  # the supervisor receives the agent's command
        print(*sys.modules, flush=True)
        os._exit(0)
sys.addaudithook(stop_at_spawn)
main()
"""
    command = [sys.executable, "-P", "-c", script, option, "--", "cat"]
    loaded_modules = subprocess.check_output(command, cwd=root, text=True)
    assert "acp_server.settings" in loaded_modules.split()
    assert not {"pygls", "anyio", "acp_server.fs.workspace", deferred_module} & set(loaded_modules.split())


def test_options_configure_file_access(start, root, outside, tmp_path):
    for name in ("second", "extra"):
        (tmp_path / name).mkdir()
    (root / "legacy").write_bytes(b"caf\xe9")
    (root / "long").write_text("x" * 21)
    options = """--workspace workspace --workspace second --allow-read outside --allow-write ~/extra
        --encoding cp1252 --max-read-bytes 20 --new-file-mode system --audit-log log"""
    server = start(*options.split(), cwd=tmp_path, umask=0o027, env=os.environ | {"HOME": str(tmp_path)})

    assert server.read("legacy")["result"]["content"] == "café"
    assert server.read(outside / "secret.txt")["result"]["content"] == "outside secret\n"
    for path in (tmp_path / "second/new", tmp_path / "extra/new"):
        server.write(path, "text", session="mine")
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
    denied = [server.read("long"), server.write(outside / "new", ""), server.read(tmp_path / "log")]
    assert list(map(get_error_kind, denied)) == [
        "file_too_large",
        "permission_denied",
        "path_outside_workspace",
    ]

    assert server.finish() == 0
    events = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [event["session"] for event in events] == ["s", "s", "mine", "mine", "s", "s", "s"]
    assert stat.S_IMODE((tmp_path / "log").stat().st_mode) == 0o600
    assert len(server.stderr.splitlines()) == len(denied)


def test_native_windows_error_suggests_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="WSL"):
        cli.main()


@pytest.mark.parametrize(("directory", "cause"), [("missing", "No such file"), (".", "keeper")])
def test_failed_spawn_reports_cause_without_leaking_fds(fp, root, directory, cause):
    fp.allow_unregistered(True)
    if cause == "keeper":
        fp.register([fp.any()], returncode=1)  # the supervisor exits before it starts the agent
    fd_count_before = len(os.listdir("/dev/fd"))
    agent = AgentProcess(["agent"], cwd=str(root / directory)).start(Settings(sandbox=False))
    result = asyncio.run(agent.wait())
    agent.close()
    assert cause in result.cause and result.shell_status != 0
    assert len(os.listdir("/dev/fd")) <= fd_count_before
