import os
import shlex
import sys
from pathlib import Path

import pytest

from support.peers import COMMAND


@pytest.fixture
def install_program(tmp_path, monkeypatch):
    """Put `acp-server` on PATH. Return a function that adds a program, by default the scripted agent."""
    (directory := tmp_path / "tools/bin").mkdir(parents=True)
    monkeypatch.setenv(
        "PATH", os.pathsep.join([str(directory), os.path.dirname(sys.executable), os.environ["PATH"]])
    )
    agent_source = f"#!{sys.executable} -IS\n" + Path(__file__).with_name("scripted_agent.py").read_text()

    def install(name, source=agent_source):
        (directory / name).write_text(source)
        (directory / name).chmod(0o755)

    install("acp-server", f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    return install
