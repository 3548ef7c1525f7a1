"""The gateway's handling of the hosts in an agent's profile."""

import json
import sys

import pytest

from acp_server.agent.profiles import PROFILES
from acp_server.hosts import HostPattern
from support.gated import ProxiedHost

_CUSTOM_PROFILE_SCRIPT = """
import sys
from acp_server.agent.profiles import PROFILES, Profile
from acp_server.cli import main
PROFILES["made-up"] = Profile("made-up", telemetry_hosts=("a.test",), start_up_hosts=("b.test",))
sys.exit(main())
"""
FETCH_COMMAND = "curl -sS --max-time 20 a.test/a"


def test_profile_hosts_are_canonical():
    for profile in PROFILES.values():
        assert profile.hosts
        for host in (*profile.hosts, *profile.telemetry_hosts, *profile.start_up_hosts):
            assert str(HostPattern.parse(host)) == host


def test_telemetry_is_denied_silently_until_allowed(net, start, root, tmp_path):
    net.serve_http(80, {"a": "reached"})
    log_path = tmp_path / "audit.jsonl"
    command = [sys.executable, "-P", "-c", _CUSTOM_PROFILE_SCRIPT]
    host = ProxiedHost(start, root, "--profile", "made-up", "--audit-log", log_path, command=command)
    assert "usage data" in host.shell(FETCH_COMMAND)
    turn = host.turn(FETCH_COMMAND)
    assert "usage data" in turn.output
    assert (turn.questions, turn.notices) == ([], "")
    assert not net.lookups
    host.command("/allow a.test")
    assert host.turn(FETCH_COMMAND).output == "reached"
    event_types = {event["type"] for event in map(json.loads, log_path.read_text().splitlines())}
    assert event_types == {"net.refused", "net.reached"}


@pytest.mark.parametrize("is_starting", [True, False])
def test_startup_host_denial_is_reported_only_after_startup(net, start, root, is_starting):
    script = "from acp_server.sandbox.network import limits\n"
    script += f"limits.STARTUP_PERIOD_SECONDS = {3600 * is_starting}{_CUSTOM_PROFILE_SCRIPT}"
    options = "--profile", "made-up", "--network", "listed"
    turn = ProxiedHost(start, root, *options, command=[sys.executable, "-P", "-c", script]).turn(
        "curl -sS --max-time 20 b.test c.test"
    )
    assert "Refused b.test" in turn.output and "`/allow c.test`" in turn.notices
    assert ("b.test" in turn.notices) != is_starting
