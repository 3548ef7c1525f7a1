"""The version 2 transcripts that release 0.2.0 recorded still replay."""

import pytest

from acp_server.conformance import replay
from support.released import FIXTURE_DIRECTORY


@pytest.mark.parametrize(
    "name",
    [
        "endpoint-defaults",
        "endpoint-options",
        "host-defaults-and-undo",
        "host-editor-buffers",
    ],
)
def test_released_transcript_replays(name):
    replay(FIXTURE_DIRECTORY / f"transcripts/{name}.jsonl", timeout=60).check()
