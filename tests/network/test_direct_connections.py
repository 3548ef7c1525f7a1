"""Programs that use no proxy reach hosts by name, under the proxy's policy."""

import json
import os
import shlex
import subprocess
import threading

import pytest

from support.gated import CURL, run_allow_command
from support.networks import IP, PRIVATE_ADDRESS, PUBLIC_ADDRESS
from support.peers import COMMAND

DIRECT_CURL = f"{CURL} --noproxy '*'"

_CLIENT_PRELUDE = """
import socket
def request_echo(host, port):
    try:
        with socket.create_connection((host, port), timeout=20) as client:
            client.sendall(b"echo")
            client.shutdown(socket.SHUT_WR)
            return client.makefile().read()
    except OSError as error:
        return type(error).__name__
"""


def build_python_command(source):
    return f"$PYTHON -I -S -c {shlex.quote(_CLIENT_PRELUDE + source)}"


def build_echo_command(*destinations):
    return build_python_command(f"print(*(request_echo(*target) for target in {destinations!r}))")


def test_allowed_name_is_reachable_on_exactly_its_allowed_ports(net, host_factory):
    connections = {port: net.serve_echo(port) for port in (1, 5432, 65535, 6000)}
    options = [f"--allow-host=a.test:{port}" for port in (1, 5432, 65535)]
    command = build_echo_command(*(("a.test", port) for port in connections))
    turn = host_factory("--network", "listed", *options).turn(command)
    assert turn.output == "echo echo echo ConnectionRefusedError\n"
    assert connections == {1: [PUBLIC_ADDRESS], 5432: [PUBLIC_ADDRESS], 65535: [PUBLIC_ADDRESS], 6000: []}
    assert "`a.test:6000`: it is not listed" in turn.notices and "`/allow a.test:6000`" in turn.notices
    assert "localhost" not in turn.notices


def test_name_is_resolved_outside_only_after_approval(net, host_factory):
    net.serve_echo(22)
    host, command = host_factory(), build_echo_command(("a.test", 22))
    turn = host.turn(f"getent hosts other.test >/dev/null; {command}", "reject_once")
    assert (turn.output, net.lookups) == ("ConnectionRefusedError\n", [])
    assert turn.questions == ["Let the agent connect to a.test:22?"] and "`/allow a.test:22`" in turn.notices
    assert host.turn(command, "allow_once").output == "echo\n"
    assert net.lookups == ["a.test"]


def test_private_address_requires_second_approval(net, host_factory):
    connections = net.serve_echo(22)
    net.names["internal.test"] = [PRIVATE_ADDRESS]
    host, command = host_factory(), build_echo_command(("internal.test", 22))
    turn = host.turn(command, "allow_once", "reject_once")
    assert f"leads to {PRIVATE_ADDRESS}, on a private network" in turn.questions[1] and not connections
    assert host.turn(command, "allow_once").output == "echo\n"


def test_retransmitted_syn_opens_one_connection(net, host_factory, root):
    connections = net.serve_echo(22)
    host = host_factory()
    # Linux retransmits a SYN after one second.
    host.start_turn(build_echo_command(("a.test", 22)))
    host.receive_permission_request()
    host.shell("sleep 1.2")
    assert not connections and run_allow_command(root, "a.test:22").returncode == 0
    assert (host.finish_shell().output, connections) == ("echo\n", [PUBLIC_ADDRESS])
    assert host.shell("cat /proc/sys/net/ipv4/tcp_syn_retries") == "40\n"


def test_address_literals_follow_the_policy(net, host_factory):
    subprocess.run([IP, "address", "add", "2001:db8::7", "dev", "lo", "nodad"], check=True)
    net.serve_echo(22)
    net.serve_echo(2222, "2001:db8::7")
    host, command = host_factory(), build_echo_command((PUBLIC_ADDRESS, 22), ("2001:db8::7", 2222))
    assert host.turn(command, "reject_once", "reject_once").output.split() == ["ConnectionRefusedError"] * 2
    turn = host.turn(command, "allow_once", "allow_once")
    assert turn.output == "echo echo\n" and "[2001:db8::7]:2222" in turn.questions[1]


def test_audit_log_and_history_record_the_name(net, host_factory, root, tmp_path):
    net.serve_echo(22)
    net.names["a.test"] = ["127.0.0.1"]
    options = ["--network", "listed", "--audit-log", tmp_path / "log"]
    host = host_factory(*options, "--allow-host", "a.test:22", "--allow-host", "a.test:23")
    turn = host.turn(build_echo_command(("a.test", 22), ("b.test", 22), ("a.test", 23)))
    assert turn.output == "echo ConnectionRefusedError ConnectionRefusedError\n"
    events = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [(event["type"], event["host"], event["port"]) for event in events if "host" in event] == [
        ("net.reached", "a.test", 22),
        ("net.refused", "b.test", 22),
        ("net.failed", "a.test", 23),
    ]
    history = subprocess.check_output([*COMMAND, "history", "--json"], cwd=root, text=True)
    assert "a.test:22" in history and "b.test:22" in history and "198.18" not in history


def test_removing_a_host_resets_its_connections(net, host_factory, root):
    is_connected = threading.Event()

    def hold_connection(connection):
        connection.recv(1)
        is_connected.set()
        connection.recv(1)

    net.serve_tcp(22, hold_connection)
    run_allow_command(root, "a.test:22")
    host = host_factory("--network", "listed")
    host.start_shell("exec 3<>/dev/tcp/a.test/22; echo >&3; cat <&3")
    assert is_connected.wait(20) and run_allow_command(root, "--remove", "a.test:22").returncode == 0
    assert "reset" in host.finish_shell().output


def test_connection_uses_the_upstream_proxy(net, host_factory, monkeypatch):
    def accept_tunnel(connection):
        request_line = connection.recv(9999).partition(b"\r\n")[0]
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + request_line)

    net.serve_tcp(8080, accept_tunnel)
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:8080")
    output = host_factory("--allow-host", "a.test:22").shell("cat </dev/tcp/a.test/22")
    assert (output, net.lookups) == ("CONNECT a.test:22 HTTP/1.1", [])


def test_proxy_accepts_a_synthetic_address(net, host_factory):
    net.serve_http(80, {"file": "fetched"})
    script = f"read address _ < <(getent hosts a.test); {CURL} $address/file; {CURL} -p $address/file"
    assert host_factory("--allow-host", "a.test").turn(script) == ("fetchedfetched", [], "")


def test_agents_server_shares_a_port_with_an_allowed_host(net, host_factory):
    net.serve_echo(8000)
    source = """
outbound = socket.create_connection(("a.test", 8000))
server = socket.socket()
server.bind(("0.0.0.0", 8000))
server.listen()
print(request_echo("a.test", 8000), request_echo("b.test", 8000))
for name in ("localhost", "app.localhost", socket.gethostname()):
    client = socket.create_connection((name, 8000))
    print(server.accept()[1] == client.getsockname())
"""
    output = host_factory("--allow-host", "a.test:8000").shell(build_python_command(source))
    assert output.split() == ["echo", "ConnectionRefusedError", "True", "True", "True"]


def test_connection_limit_includes_direct_connections(net, host_factory):
    net.serve_echo(22)
    source = """
clients = [socket.create_connection(("a.test", 22)) for _ in range(399)]
clients.append(socket.create_connection(("127.0.0.1", 23128)))
print(request_echo("a.test", 22))
"""
    turn = host_factory("--allow-host", "a.test:22").turn(build_python_command(source))
    assert turn.output == "ConnectionRefusedError\n" and "had 400 open" in turn.notices


def test_lookup_variants_work_and_datagrams_fail_immediately(net, host_factory):
    source = """
def resolve_name(name, family):
    return sorted({entry[4][0] for entry in socket.getaddrinfo(name, 1, family, flags=socket.AI_ADDRCONFIG)})
print(*resolve_name("a.test", socket.AF_INET), *resolve_name("A.test.", 0), *resolve_name("a.localhost", 0))
try:
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("a.test", 443))
except OSError as error:
    print(type(error).__name__)
"""
    host = host_factory()
    for options in ("", "use-vc"):  # UDP and TCP
        output = host.shell(f"RES_OPTIONS={options} {build_python_command(source)}")
        assert output == "198.18.0.1 198.18.0.1 127.0.0.1 ::1\nPermissionError\n"
    assert not net.lookups


@pytest.mark.parametrize("is_symlink", [False, True], ids=["file", "systemd-resolved"])
def test_machines_resolver_configuration_applies_only_outside(net, host_factory, is_symlink):
    net.serve_http(80, {"file": "fetched"})
    etc = net.replace_etc()
    (etc / "hosts").write_text(
        f"{PRIVATE_ADDRESS} intranet.test\n127.0.0.2 alias.test model.test # comment\n"
    )
    (etc / "nsswitch.conf").write_text("passwd: files\nhosts: files [NOTFOUND=return] dns\n")
    (etc / "resolv.conf").unlink()
    resolv_conf = net.directory / "stub-resolv.conf" if is_symlink else etc / "resolv.conf"
    resolv_conf.write_text("nameserver 127.0.0.53\nsearch corp.test\n")
    if is_symlink:
        (etc / "resolv.conf").symlink_to(resolv_conf)
    host = host_factory("--allow-host", "intranet.test", "--allow-host", "model.test")
    assert host.turn(f"{DIRECT_CURL} model.test/file; getent hosts alias.test").output.split() == [
        "fetched127.0.0.2",
        "alias.test",
    ]
    assert host.turn(f"{DIRECT_CURL} intranet.test/file") == ("fetched", [], "")
    # A network manager replaces the file by renaming another over it.
    (replacement := resolv_conf.with_suffix(".new")).write_text("nameserver 127.0.0.54\n")
    replacement.replace(resolv_conf)
    assert host.turn(f"{DIRECT_CURL} intranet.test/file") == ("fetched", [], "")


def test_missing_kernel_support_is_reported_and_the_proxy_still_works(net, host_factory, tmp_path):
    net.serve_http(80, {"file": "fetched"})
    # A kernel module cannot be unloaded for one test, so request a netlink protocol that does not exist.
    (tmp_path / "sitecustomize.py").write_text(
        "from acp_server.sandbox.network import routing\nrouting._NETLINK_NETFILTER = 31\n"
    )
    host = host_factory("--allow-host", "a.test", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert host.turn(f"{CURL} a.test/file") == ("fetched", [], "")
    turn = host.turn(f"{DIRECT_CURL} a.test/file")
    assert "Could not resolve" in turn.output
    assert "Protocol not supported" in turn.notices and "modprobe" in turn.notices


@pytest.mark.parametrize(
    ("program", "expected"), [("claude-code-acp", "unset"), ("claude-agent-acp", "http")]
)
def test_proxy_incompatible_agent_connects_without_proxy_variables(net, root, program, expected):
    net.serve_http(80, {"file": "fetched"})
    variables = "${https_proxy:-${HTTPS_PROXY:-${http_proxy:-${HTTP_PROXY:-unset}}}}"
    (root / program).write_text(f"#!/bin/sh\n{DIRECT_CURL} a.test/file; echo {variables}\n")
    (root / program).chmod(0o755)
    command = [*COMMAND, "run", "--allow-host", "a.test", "--", root / program]
    assert subprocess.check_output(command, cwd=root, input="", text=True).startswith(f"fetched{expected}")


def test_redirect_listener_resets_a_connection_that_was_not_released(net, host_factory):
    connections = net.serve_echo(22)
    output = host_factory("--allow-host", "a.test:22").shell(
        f"cat </dev/tcp/127.0.0.1/23129; {build_echo_command(('a.test', 22))}"
    )
    assert "reset" in output and output.endswith("echo\n") and connections == [PUBLIC_ADDRESS]


def test_client_that_exits_before_approval_leaves_no_connection_open(net, host_factory, root):
    is_closed = threading.Event()
    net.serve_tcp(22, lambda connection: connection.recv(1) or is_closed.set())
    host = host_factory()
    host.start_turn("cat </dev/tcp/a.test/22 & echo $! >pid; wait; sleep 60")
    host.receive_permission_request()
    assert host.shell("kill $(<pid); while [ -e /proc/$(<pid) ]; do sleep 0.05; done") == ""
    run_allow_command(root, "a.test:22")
    assert is_closed.wait(20)
