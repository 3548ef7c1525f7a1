import os
import subprocess

import pytest

from support.sandboxes import SandboxedHost
from support.trees import create_files


@pytest.fixture
def home(scratch_home, monkeypatch):
    """The user's home directory, with a project in it."""
    for name in [name for name in os.environ if name.startswith(("GIT_", "CARGO_", "RUSTUP_"))]:
        monkeypatch.delenv(name)
    create_files(scratch_home, "code/app/")
    return scratch_home


@pytest.fixture
def root(home):
    return home / "code/app"


@pytest.fixture
def user_shell(root):
    """Run a shell script as the user, outside the sandbox."""

    def run_script(script):
        return subprocess.run(
            ["sh", "-ec", script], cwd=root, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    return run_script


@pytest.fixture
def sandboxed(start, agent_listener, root):
    """Start a sandboxed agent with these options, and open a session unless `session` is None."""

    def start_sandboxed(*options, session=root, arguments=(), **popen_options):
        editor = start(*options, *agent_listener.arguments, *arguments, **popen_options)
        try:
            host = SandboxedHost(editor, agent_listener.accept_agent())
        except TimeoutError:
            pytest.fail(editor.stderr)
        if session:
            host.initialize()
            host.new_session(session)
        return host

    return start_sandboxed


@pytest.fixture
def startup_error(start):
    """Return the error message that the editor receives when an agent with these options fails to start."""

    def get_startup_error(*options, command=("/bin/sh", "-c", "echo > started"), **popen_options):
        editor = start(*options, "--", *command, **popen_options)
        message = editor.call("initialize", protocolVersion=1)["error"]["message"]
        assert editor.finish() != 0
        return message

    return get_startup_error
