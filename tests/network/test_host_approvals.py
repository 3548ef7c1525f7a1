"""Pending approval requests, multiple sessions, and large numbers of connections."""

import json
import resource
import subprocess

import pytest

from support.gated import CURL, run_allow_command
from support.peers import COMMAND, TIMEOUT_SECONDS

TUNNEL_SCRIPT_TEMPLATE = """$PYTHON - <<'END'
import socket, subprocess, time
def open_tunnel(host):
    client = socket.create_connection(("127.0.0.1", 23128))
    client.sendall(b"CONNECT %s HTTP/1.0\\r\\n\\r\\n" % host)
    return client
{}
END"""


def test_session_grants_do_not_apply_to_other_sessions(net, host_factory, root, outside):
    net.serve_http(80, {"a": "x"})
    run_allow_command(root, "lasting.test")
    host, fetch_script = host_factory(), f"{CURL} -f once.test/a lasting.test/a"
    host.open_session(outside, "other")
    assert host.turn(fetch_script, "allow_once").output == "xx"
    assert host.turn(fetch_script, "reject_once", "reject_once", session="other").output.count("403") == 2
    assert ".test" not in host.turn("/allow", session="other").notices
    assert host.turn(fetch_script).output == host.shell(fetch_script) == "xx"


def test_pending_approval_does_not_block_other_sessions(net, host_factory, root):
    net.serve_http(80, {"a": "x"})
    host = host_factory()
    host.open_session(root, "other")
    host.start_turn(f"{CURL} a.test/a")
    host.receive_permission_request()
    assert host.turn(f"{CURL} b.test/a", "allow_once", session="other").output == "x"


def test_allow_command_resolves_pending_approval(net, host_factory, root):
    net.serve_http(80, {"a": "x"})
    host = host_factory()
    host.start_turn(f"{CURL} a.test/a")
    host.receive_permission_request()
    run_allow_command(root, "a.test")
    assert host.finish_shell() == ("x", [], "")


@pytest.mark.parametrize("is_cancelled", [True, False])
def test_approvals_pending_at_turn_end_are_reported_as_denials(net, host_factory, root, is_cancelled):
    net.serve_http(80, {"a": "x"})
    host = host_factory()
    script = (
        "clients = open_tunnel(b'a.test:80'), open_tunnel(b'b.test:80'); subprocess.run(['sh', '-c', '{}'])"
    )
    host.start_turn(TUNNEL_SCRIPT_TEMPLATE.format(script.format("until [ -e go ]; do sleep 0.1; done")))
    request = host.receive_permission_request()
    if is_cancelled:
        host.editor.send(method="session/cancel", params={"sessionId": "s"})
    (root / "go").touch()
    notice = host.finish_shell().notices
    assert "`/allow a.test`" in notice and "`/allow b.test`" in notice
    host.editor.respond(request, {"outcome": {"outcome": "selected", "optionId": "allow_always"}})
    assert ".test" not in host.turn("true").notices and run_allow_command(root).stdout.startswith("No host")


def test_editor_disconnect_during_pending_approval_exits_cleanly(net, host_factory):
    host = host_factory()
    host.start_turn(f"{CURL} -Z 'h[1-5].test'")
    host.receive_permission_request()
    host.editor.process.stdin.close()
    assert host.editor.process.wait(TIMEOUT_SECONDS) == 1  # the prompt received no response
    assert "Traceback" not in host.editor.stderr and not net.lookups


def test_allowed_host_is_reached_and_recorded_despite_pending_connections(net, host_factory, root):
    net.serve_echo(443)
    host = host_factory("--allow-host", "model.test")
    script = """
for index in range(1500):
    open_tunnel(b"same.test:443").close()
    open_tunnel(b"h%d.test:443" % index).close()
    time.sleep(0.001)
print(open_tunnel(b"model.test:443").recv(12))"""
    host.start_turn(TUNNEL_SCRIPT_TEMPLATE.format(script))
    host.receive_permission_request()
    assert host.finish_shell().output == "b'HTTP/1.1 200'\n"
    history = json.loads(subprocess.check_output([*COMMAND, "history", "--json"], cwd=root))
    assert "model.test:443" in str(history)


def test_connection_limit_leaves_descriptors_for_history(net, host_factory):
    net.serve_echo(443)

    def lower_fd_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, 4096))

    host = host_factory("--allow-host", "a.test", preexec_fn=lower_fd_limit)
    script = """
clients = [open_tunnel(b"a.test:443") for _ in range(410)]
print([client.recv(12) for client in clients].count(b"HTTP/1.1 200"), file=open("count", "w"), flush=True)
print(open("count").read())"""
    turn = host.turn(TUNNEL_SCRIPT_TEMPLATE.format(script))
    assert turn.output.strip() == "400" and "had 400 open" in turn.notices and "`/undo`" in turn.notices
