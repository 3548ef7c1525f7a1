"""Scenarios that run real agents and clients against acp-server. `scripts/interop` runs them with pytest.

Each test gets an `InteropScenario`: temporary directories, a clean environment and a `ScriptedModel` on
loopback. The test queues tool calls on the model, runs a turn through a fake editor, a real editor or the
daemon, and asserts on the files, the audit log and the tool results that the agent sent to the model.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))  # for the `support` package
