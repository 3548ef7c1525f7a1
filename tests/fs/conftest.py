import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from acp_server.fs import FsError, Workspace

NOBODY = 65534


@pytest.fixture
def workspace(root):
    return Workspace(root, trusted=True)


@pytest.fixture
def get_outcome():
    """Return a function that makes a call and returns its `FsError.kind`, or "ok"."""

    def get_outcome(call, *args, **kwargs):
        try:
            call(*args, **kwargs)
        except FsError as error:
            return error.kind
        return "ok"

    return get_outcome


@pytest.fixture
def spawn_script(cleanup):
    """Return a function that runs `script` in a subprocess, with `workspace` rooted at `directory`."""

    def spawn_script(directory, script):
        prelude = "import os, sys\nfrom acp_server.fs import *\nworkspace = Workspace('.', trusted=True)\n"
        command = [sys.executable, "-P", "-u", "-c", prelude + textwrap.dedent(script)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = cleanup.enter_context(subprocess.Popen(command, cwd=directory, text=True, **pipes))
        cleanup.callback(process.kill)
        return process

    return spawn_script


@pytest.fixture
def public_root():
    """A workspace directory that every user can access, unlike pytest's temporary directories."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o777)
        yield Path(directory).resolve()


@pytest.fixture
def run_unprivileged(public_root, spawn_script):
    """Return a function that evaluates `calls` in `public_root` as non-root and returns the outcomes."""

    def run_unprivileged(*calls):
        script = f"""
            if os.geteuid() == 0:
                workspace.write_text("warm-up", "")  # lazy imports may fail after setuid
                os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
            for call in {calls!r}:
                try:
                    eval(call)
                    print("ok")
                except FsError as error:
                    print(error.kind)
        """
        return spawn_script(public_root, script).communicate()[0].split()

    return run_unprivileged
