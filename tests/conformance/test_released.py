"""Transcripts and audit logs from release 0.1.0 remain compatible. Never edit or regenerate the fixtures."""

import json
import subprocess
from pathlib import Path

import pytest

from acp_server.conformance import find_transcripts, replay
from support.peers import COMMAND, TIMEOUT_SECONDS

RELEASED = Path(__file__).parents[2] / "fixtures/released"


@pytest.mark.parametrize("file", find_transcripts(RELEASED / "transcripts"), ids=lambda file: file.stem)
def test_released_transcript_replays(file):
    replay(file, timeout=TIMEOUT_SECONDS).check()


def test_version_defaults_apply_to_explicit_acp_server_command():
    replay(RELEASED / "transcripts/host-refusals-in-a-turn.jsonl", COMMAND, timeout=TIMEOUT_SECONDS).check()


@pytest.mark.parametrize(
    ("name", "lines", "difference"),
    [
        ("overwritten-after-one-refusal", [17, 18], r'a.txt.text: expected "mine\n", got "changed\n"'),
        ("approval-spent-by-a-refusal", [27, 28], "asked.txt: changed"),
        ("suite-host-stale-writes", [27, 31], "has changed on disk"),
    ],
)
def test_transcript_of_fixed_bug_fails_only_at_bug(name, lines, difference):
    outcome = replay(RELEASED / f"faults/{name}.jsonl", timeout=TIMEOUT_SECONDS)
    assert (outcome.status, [problem.line for problem in outcome.problems]) == ("failed", lines)
    assert difference in outcome.explain()


@pytest.mark.parametrize("file", sorted((RELEASED / "audit").iterdir()), ids=lambda file: file.stem)
def test_released_audit_log_is_fully_readable(file):
    def run_log_command(*options):
        result = subprocess.run([*COMMAND, "log", file, *options], capture_output=True, text=True, check=True)
        assert not result.stderr
        return result.stdout

    events = list(map(json.loads, file.read_text().splitlines()))
    assert list(map(json.loads, run_log_command("--json").splitlines())) == events
    summary = run_log_command()
    assert all(event["path"] in summary for event in events if event["intent"] == "write")
