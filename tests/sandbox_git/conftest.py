"""Fixtures: a shell in a real sandbox as the agent, and an unsandboxed shell with real git as the user."""

import os
import re
import subprocess

import anyio
import pytest

from acp_server.agent.process import AgentProcess
from acp_server.settings import Settings
from support.trees import isolate_git

USER_CONFIG = """
[user]
name = A
email = a@example.com
[init]
defaultBranch = main
[protocol "file"]
allow = always
"""
SHELL_LOOP = 'while read -r line; do sh -ec "$line" </dev/null 2>&1; printf "\\0%s\\n" $?; done'


class SandboxedShell:
    def __init__(self, cwd, **options):
        settings = Settings(sandbox=True, trusted=True, network="open", **options)
        self.notices = []
        self._process = AgentProcess(["sh", "-c", SHELL_LOOP], cwd=str(cwd)).start(settings)
        if self._process.has_exited:
            cause = anyio.run(self._process.wait).cause
            self._process.close()
            raise RuntimeError(cause)
        self.sandbox = self._process.confinement.sandbox
        self.sandbox.set_notice_listener(self.notices.append)

    def try_run(self, script):
        os.write(self._process.stdin, script.replace("\n", ";").encode() + b"\n")
        output = ""
        while not re.search(r"\0\d+\n", output):
            output += (chunk := os.read(self._process.stdout, 65536).decode())
            assert chunk, (output, self._process.stop_reason)
        text, _, status = output.partition("\0")
        return int(status), text

    def run(self, script):
        status, text = self.try_run(script)
        assert status == 0, (script, text)
        return text

    def assert_fails(self, script, expected_errors="Read-only|busy"):
        status, text = self.try_run(script)
        assert status and any(substring in text for substring in expected_errors.split("|")), (script, text)

    def has_notice(self, substring):
        return any(substring in notice for notice in self.notices)

    def close(self):
        if not self._process.has_exited:
            self._process.close_stdin()
            anyio.run(self._process.wait)
            self._process.close()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    home = isolate_git(tmp_path.resolve() / "home", monkeypatch)
    (home / ".gitconfig").write_text(USER_CONFIG)
    return home


@pytest.fixture
def user_shell(root):
    """A function that runs a script outside the sandbox. The workspace is a repository with one commit."""

    def run_script(script, check=True):
        result = subprocess.run(["sh", "-ec", script], cwd=root, capture_output=True, text=True)
        assert result.returncode == 0 or not check, (script, result.stderr)
        return result.stdout

    run_script("git init; echo a > a; git add a; git commit -m first")
    return run_script


@pytest.fixture
def start_agent(root, cleanup):
    def start_agent(cwd=root, **options):
        cleanup.callback((agent := SandboxedShell(cwd, **options)).close)
        return agent

    return start_agent
