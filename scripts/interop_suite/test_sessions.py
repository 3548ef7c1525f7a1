"""Real agents behind `acp-server serve -- AGENT`, with Qwen's DaemonClient as the client."""

import json

import pytest

from interop_suite.daemon import TOKEN, run_daemon_turn
from interop_suite.dialects import FINAL_MESSAGE
from interop_suite.scenario import SECRET, read_files, write_file


def assert_one_permission_request(events):
    event_types = [event["type"] for event in events if event["type"].startswith("permission_")]
    assert event_types == ["permission_request", "permission_resolved"]


def test_approved_outside_read_reaches_model(scenario):
    read = scenario.model.queue_read(write_file(scenario.outside / "notes.txt", SECRET.encode()))
    assert_one_permission_request(run_daemon_turn(scenario))
    assert SECRET in scenario.model.get_result(read)


def test_rejected_outside_read_does_not_reach_model(scenario):
    scenario.model.queue_read(write_file(scenario.outside / "notes.txt", SECRET.encode()))
    events = run_daemon_turn(scenario, option_kind="reject_once")
    assert_one_permission_request(events)
    assert SECRET not in scenario.model.request_bodies + json.dumps(events)


def test_approved_outside_write_succeeds(scenario):
    scenario.model.queue_write(scenario.outside / "new.txt", "approved\n")
    assert_one_permission_request(run_daemon_turn(scenario))
    scenario.assert_written_by_server(scenario.outside / "new.txt", b"approved\n")


def test_rejected_outside_write_creates_no_file(scenario):
    scenario.model.queue_write(scenario.outside / "new.txt", "rejected\n")
    assert_one_permission_request(run_daemon_turn(scenario, option_kind="reject_once"))
    assert read_files(scenario.outside) == {}


def test_agent_environment_omits_token(scenario):
    env_call = scenario.model.queue_shell("env")
    run_daemon_turn(scenario)
    assert f"HOME={scenario.home}" in scenario.model.get_result(env_call)
    assert TOKEN not in scenario.model.request_bodies


@pytest.mark.parametrize("agent", ["qwen", "gemini", "claude-code-acp"])
def test_turn_edits_file(scenario):
    path = write_file(scenario.workspace / "settings.txt", b"colour = red\r\nend\r\n")
    scenario.model.queue_read(path)
    scenario.model.queue_edit(path, "red", "green")
    events = run_daemon_turn(scenario)
    assert_one_permission_request(events)
    assert FINAL_MESSAGE in json.dumps(events)
    scenario.assert_written_by_server(path, b"colour = green\r\nend\r\n")
