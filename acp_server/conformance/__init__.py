"""Records sessions as transcripts, and replays them against acp-server or any other program.

A transcript (`transcript.py`) is a header followed by steps, which send or expect messages and create or
check files. Its values may contain placeholders and operators (`patterns.py`). `record` writes a transcript
from a live session. `replay` runs a program in a scratch directory, simulates its peers, and reports the
differences.

>>> for file in find_transcripts(tags=["acp"]):
...     replay(file, ["my-host"]).check()
"""

from acp_server.conformance.replay.outcome import Outcome, Problem
from acp_server.conformance.replay.suite import find_transcripts, replay, replay_async

# The function `replay` shadows the subpackage of the same name, whose modules remain importable.
__all__ = ["Outcome", "Problem", "find_transcripts", "replay", "replay_async"]
