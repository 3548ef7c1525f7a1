import shutil

import pytest

from acp_server.conformance import replay
from support.peers import TIMEOUT_SECONDS


@pytest.fixture
def recording(tmp_path):
    return tmp_path / "recording.jsonl"


@pytest.fixture
def replay_recording(recording, root, outside):
    """A function that deletes the original directories, replays the recording and returns its text."""

    def run_replay():
        shutil.rmtree(root)
        shutil.rmtree(outside)
        replay(recording, timeout=TIMEOUT_SECONDS).check()
        assert not root.exists() and not outside.exists()
        return recording.read_text()

    return run_replay


@pytest.fixture
def open_session(start_host, recording, root):
    def start_session(*options, capabilities=None, env=None, **params):
        host = start_host("--record", recording, *options, env=env)
        host.initialize(capabilities)
        host.new_session(root, **params)
        return host

    return start_session
