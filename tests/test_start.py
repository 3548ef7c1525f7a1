"""The early process starts and deferred imports that reduce an agent's startup time."""

import asyncio
import os
import subprocess
import sys

import pytest

import acp_server.fs
from acp_server.agent.process import AgentProcess
from acp_server.agent.supervisor_client import SupervisorClient
from acp_server.settings import Settings
from support.peers import COMMAND


def test_lazy_exports_match_all():
    for name in acp_server.fs.__all__:
        assert getattr(acp_server.fs, name) is not None
    with pytest.raises(ImportError):
        from acp_server.fs import Workspaces  # noqa: F401


def test_unused_supervisor_exits_silently(capfd):
    SupervisorClient(None).close()  # waits for the process to exit
    assert capfd.readouterr() == ("", "")


def test_agent_inherits_only_specified_environment_and_fds(tmp_path):
    env = {f"LARGE_{number}": "x" * 100_000 for number in range(5)} | {"ODD": os.fsdecode(b"\xff\n=")}
    env["LC_CTYPE"] = "C.UTF-8"  # or Python would add it
    script = "import os; print(ascii((dict(os.environ), sorted(map(int, os.listdir('/dev/fd'))))))"
    with open(tmp_path / "stdout", "wb") as stdout_file, open(os.devnull) as inherited_file:
        command, streams = (
            [sys.executable, "-I", "-S", "-c", script],
            (inherited_file.fileno(), stdout_file.fileno(), 2),
        )
        agent = AgentProcess(command, env=env, streams=streams, pass_fds=[inherited_file.fileno()])
        result = asyncio.run(agent.start(Settings(sandbox=False)).wait())
        agent.close()
        env |= agent.profile.env_overrides
        expected = subprocess.check_output(command, env=env, pass_fds=[inherited_file.fileno()])
    assert (result.code, (tmp_path / "stdout").read_bytes()) == (0, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs the sandbox")
def test_run_imports_no_unused_libraries(root):
    command = [*COMMAND, "run", "--", "true"]
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run(command, cwd=root, env=env, input="", capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "uvloop" in imported and not imported & {"anyio", "pygls", "h11"}


def test_unsandboxed_host_defers_slow_imports():
    script = "import sys, acp_server.cli.stdio, acp_server.cli.host; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "acp_server.agent.process" in imported
    assert not imported & {"asyncio", "attrs", "dataclasses", "inspect", "acp_server.fs"}
