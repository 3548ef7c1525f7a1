"""The audit log of release 0.2.0 opens, and the same operations still write the same events."""

import json
import sys

from support.audit_scenario import write_audit_log
from support.released import FIXTURE_DIRECTORY, relocate_paths, run_cli

LOG_FILE = FIXTURE_DIRECTORY / "audit.jsonl"
# Prose, and values that differ between runs. Only their types are compared.
VARIABLE_KEYS = {"time", "durationMs", "message", "reason", "port"}


def parse_events(text):
    return list(map(json.loads, text.splitlines()))


def normalize_event(event):
    return {key: type(value) if key in VARIABLE_KEYS else value for key, value in event.items()}


def test_log_prints_every_released_event(root):
    events = parse_events(LOG_FILE.read_text())
    process = run_cli(root, "log", LOG_FILE, "--json", check=True)
    assert (parse_events(process.stdout), process.stderr) == (events, "")
    summary = run_cli(root, "log", LOG_FILE, check=True).stdout
    for event in events:
        if event["type"] != "fs.access" and event.get("outcome") != "failed":
            assert (event.get("path") or event["host"]) in summary


def test_same_operations_write_released_keys_and_values(root, scratch_home):
    (workspace := root / "audit").mkdir()
    events = write_audit_log(sys.executable, workspace, scratch_home, scratch_home / "audit.jsonl")
    unmatched_events = list(map(normalize_event, events))
    for expected in map(
        normalize_event, parse_events(relocate_paths(LOG_FILE.read_text(), root, scratch_home))
    ):
        # A later release may add keys and events.
        matches = [event for event in unmatched_events if event.items() >= expected.items()]
        assert matches, (expected, [event for event in unmatched_events if event["type"] == expected["type"]])
        unmatched_events.remove(matches[0])
