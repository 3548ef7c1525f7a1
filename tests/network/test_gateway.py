"""The gateway in a real sandbox. The test controls both the editor and the agent."""

import json
import socket
import subprocess
import time

import pytest

from support.gated import CURL, ProxiedHost, run_allow_command
from support.networks import PRIVATE_ADDRESS, PUBLIC_ADDRESS
from support.peers import COMMAND, TIMEOUT_SECONDS


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS / 4
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_gateway_is_only_egress_unless_network_is_open(net, host_factory):
    net.serve_http(80, {"a": "public"})
    net.serve_http(8000, {"a": "local"}, address="127.0.0.1")
    direct_script = f"{CURL} --noproxy '*' {PUBLIC_ADDRESS}/a; {CURL} localhost:8000/a; getent hosts a.test"
    turn = host_factory("--network", "listed").turn(direct_script)
    assert "public" not in turn.output and "local\n" not in turn.output and not net.lookups
    assert (
        host_factory("--allow-host", PUBLIC_ADDRESS).turn(direct_script).output.startswith("publiccurl: (7)")
    )
    assert host_factory("--network", "open").turn(direct_script).output.startswith("publiclocal")


def test_concurrent_connections_share_one_session_approval(net, host_factory, root):
    net.serve_http(80, {"a": "x"})
    host = host_factory()
    turn = host.turn(f"for i in 1 2 3 4 5; do {CURL} a.test/a & done; wait", "allow_once")
    assert (turn.output, turn.questions, turn.notices) == (
        "xxxxx",
        ["Let the agent connect to a.test:80?"],
        "",
    )
    assert host.turn(f"{CURL} a.test/a").output == "x"
    host.close_session()
    host.open_session(root)
    assert len(host.turn(f"{CURL} a.test/a", "allow_once").questions) == 1


@pytest.mark.parametrize("option_kind", ["reject_once", None])
def test_denial_lasts_for_turn_and_is_reported_with_remedy(net, host_factory, option_kind):
    net.serve_http(80, {"a": "x"})
    host = host_factory()
    turn = host.turn(f"{CURL} -i a.test/a; {CURL} a.test/a", option_kind)
    assert turn.output.startswith("HTTP/1.1 403 acp-server: Refused a.test:80: the ") and not net.lookups
    assert len(turn.questions) == 1 and "`a.test:80`" in turn.notices and "`/allow a.test`" in turn.notices
    assert host.turn(f"{CURL} a.test/a", "allow_once").output == "x"


def test_persistent_approval_is_limited_to_workspace(net, host_factory, start, root, outside):
    net.serve_http(80, {"a": "x"})
    assert host_factory().turn(f"{CURL} a.test/a", "allow_always").output == "x"
    assert host_factory("--network", "listed").turn(f"{CURL} a.test/a").output == "x"
    assert "Refused" in ProxiedHost(start, outside, "--network", "listed").turn(f"{CURL} a.test/a").output
    assert run_allow_command(root).stdout == f"a.test:80 in {root}\n"


def test_private_address_requires_explicit_approval(net, host_factory):
    net.serve_http(80, {"a": "x"})
    net.names = dict.fromkeys(["in.test", "in.wild.test", "exact.test"], (PRIVATE_ADDRESS,))
    host = host_factory("--allow-host", "*.wild.test", "--allow-host", "exact.test")
    scope_warning = f"leads to {PRIVATE_ADDRESS}, on a private network"
    turn = host.turn(f"{CURL} in.test/a", "allow_always", "reject_once")
    assert turn.questions[1] == f"in.test:80 {scope_warning}. Let the agent connect to it?"
    assert scope_warning in turn.output
    turn = host.turn(f"{CURL} in.test/a in.wild.test/a exact.test/a {PRIVATE_ADDRESS}/a", *["allow_once"] * 3)
    assert turn.output == "xxxx"
    assert [title.partition(". ")[0] for title in turn.questions] == [
        f"in.test:80 {scope_warning}",
        f"in.wild.test:80 {scope_warning}",
        f"{PRIVATE_ADDRESS}:80 is on a private network",
    ]


def test_denial_between_turns_is_reported_in_next_turn(net, host_factory):
    net.serve_http(80, {"a": "x"})
    host = host_factory("--allow-host", "b.test")
    assert "no turn was running" in host.shell(f"{CURL} a.test/a")
    assert host.shell(f"{CURL} b.test/a") == "x"
    assert "/allow a.test" in host.turn("true").notices
    host.shell(f"{CURL} a.test/a")
    assert host.turn("true").notices == ""


def test_approval_requests_per_turn_are_limited(net, host_factory):
    turn = host_factory().turn(f"{CURL} 'h[1-22].test'", *["reject_once"] * 20)
    assert turn.output.count("has had 20 questions") == 2 and "17 more" in turn.notices


def test_slash_allow_adds_lists_and_removes_hosts(net, host_factory, root):
    net.serve_http(80, {"a": "x"})
    host = host_factory("--network", "listed", "--allow-host", "*.given.test")
    assert "is not a host" in host.command("/allow https://a.test/")
    assert "Allowed `a.test`" in host.command("/allow A.test")
    assert host.turn(f"{CURL} a.test/a").output == "x"
    assert all(f"`{name}`" in host.command("/allow") for name in ("a.test", "*.given.test"))
    assert f"- allowed in `{root}`: `a.test`" in host.command("/allow")
    assert "no longer" in host.command("/allow --remove a.test")
    assert "can still be reached" in host.command("/allow --remove x.given.test")
    assert "Refused" in host.turn(f"{CURL} a.test/a").output


def test_allow_command_applies_immediately_and_removal_resets_connections(net, host_factory, root):
    net.serve_http(80, {"a": "x"})
    connections = net.serve_echo(5432, address="127.0.0.1")
    host = host_factory("--network", "listed")
    assert run_allow_command(root, "a.test", "localhost:5432").returncode == 0
    assert host.shell(f"{CURL} a.test/a") == "x"
    echo_script = "exec 3<>/dev/tcp/127.0.0.1/5432 && echo hi >&3 && head -1 <&3"
    wait_until(lambda: host.shell(echo_script) == "hi\n")
    host.start_shell(f"{echo_script}; cat <&3")
    wait_until(lambda: len(connections) == 2)
    assert run_allow_command(root, "--remove", "a.test", "localhost:5432").returncode == 0
    assert "reset" in host.finish_shell().output
    assert "refused" in host.shell(echo_script) and "Refused" in host.shell(f"{CURL} a.test/a")


def test_agent_cannot_modify_allowlist(net, host_factory, root, scratch_home):
    assert run_allow_command(root, "b.test").returncode == 0
    allowlist_path = scratch_home / ".local/state/acp-server/allowed-hosts.json"
    host = host_factory("--network", "listed")
    document = json.dumps({"version": 1, "hosts": [{"host": "a.test", "workspace": "/", "private": True}]})
    script = f"cat {allowlist_path}; mkdir -p {allowlist_path.parent}; echo '{document}' >{allowlist_path}"
    output = host.shell(f"{script}; {CURL} a.test")
    assert "Refused" in output and "b.test" not in output and "b.test" in allowlist_path.read_text()


def test_profile_hosts_and_base_url_are_allowed(net, host_factory, monkeypatch):
    net.serve_http(11434, {"v1": "model"}, address="127.0.0.1")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:11434/v1")
    host = host_factory("--profile", "qwen")
    assert host.turn(f"{CURL} $OPENAI_BASE_URL; {CURL} --noproxy '' $OPENAI_BASE_URL").output == "modelmodel"
    assert "`chat.qwen.ai`" in host.command("/allow")


def test_upstream_proxy_credentials_are_hidden_from_agent(net, host_factory, monkeypatch):
    net.serve_tcp(
        8080, lambda connection: connection.recv(9999) and connection.sendall(b"HTTP/1.0 200 OK\r\n\r\nvia")
    )
    monkeypatch.setenv("HTTP_PROXY", "http://me:hunter2@127.0.0.1:8080")
    output = host_factory("--allow-host", "a.test").shell(f"{CURL} a.test; env")
    assert output.startswith("via") and "hunter2" not in output


@pytest.mark.parametrize(
    ("proxy", "expected_reason"),
    [("socks5://me:hunter2@127.0.0.1:1", "HTTP_PROXY"), ("127.0.0.1:1", "127.0.0.1:1")],
)
def test_unusable_upstream_proxy_is_reported(net, host_factory, monkeypatch, proxy, expected_reason):
    monkeypatch.setenv("HTTP_PROXY", proxy)
    notice = host_factory("--allow-host", "a.test").turn(f"{CURL} a.test").notices
    assert expected_reason in notice and "`--network open`" in notice and "hunter2" not in notice


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_denied_loopback_port_with_host_listener_is_reported(net, host_factory, address):
    connections = net.serve_echo(5432, address)
    host = host_factory("--publish", 3000)
    echo_script = f"exec 3<>/dev/tcp/{address}/5432 && echo hi >&3 && head -1 <&3"
    turn = host.turn(f"{CURL} localhost:3000 localhost:3001; {echo_script}")
    assert "`/allow localhost:5432`" in turn.notices and "300" not in turn.notices and not connections
    host.command("/allow localhost:5432")
    assert host.turn(echo_script) == ("hi\n", [], "")


def test_run_omits_denial_of_host_allowed_later(net, root):
    net.serve_http(80, {"a": "x"})
    script = f"{CURL} a.test b.test -f 2>&-; echo; read line; {CURL} a.test/a"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([*COMMAND, "run", "--", "sh", "-c", script], cwd=root, text=True, **pipes)
    process.stdout.readline()
    run_allow_command(root, "a.test")
    output, summary = process.communicate("\n")
    assert output == "x" and "allow b.test" in summary and "a.test" not in summary


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_agent_server_is_reachable_inside_and_published_only_on_loopback(net, host_factory, root, address):
    (root / "page").write_text("mine")
    host = host_factory("--publish", 3000)
    for port in (3000, 3001):
        host.shell(f"$PYTHON -m http.server -b {address} {port} &>/dev/null &")
    wait_until(lambda: host.shell(f"{CURL} localhost:3000/page localhost:3001/page") == "minemine")
    assert subprocess.check_output([*CURL.split(), "--noproxy", "*", "localhost:3000/page"]) == b"mine"
    listeners = subprocess.check_output(["ss", "-Hltn"], text=True).splitlines()
    assert {line.split()[3] for line in listeners} == {"127.0.0.1:3000", "[::1]:3000"}


def test_publish_failure_prevents_command_start(net, root):
    net.serve_echo(3000)
    result = subprocess.run(
        [*COMMAND, "run", "--sandbox", "--publish", "3000", "--", "touch", "ran"],
        cwd=root,
        capture_output=True,
    )
    assert result.returncode == 125 and b"Port 3000" in result.stderr and not (root / "ran").exists()


def test_login_port_is_published_only_while_agent_listens(net, host_factory, root):
    (root / "callback").write_text("welcome")
    host = host_factory("--profile", "codex")
    assert not is_port_open(1455)
    pid = host.shell("$PYTHON -m http.server -b 127.0.0.1 1455 &>/dev/null & echo $!")
    wait_until(lambda: is_port_open(1455))
    assert subprocess.check_output([*CURL.split(), "--noproxy", "*", "localhost:1455/callback"]) == b"welcome"
    host.shell(f"kill {pid}")
    wait_until(lambda: not is_port_open(1455))


def test_audit_log_and_history_record_hosts_without_request_data(net, host_factory, root, tmp_path):
    net.serve_http(80, {"secret": "x"})
    net.names["gone.test"] = []
    options = ["--network", "listed", "--audit-log", tmp_path / "log"]
    host = host_factory(*options, "--allow-host", "a.test", "--allow-host", "gone.test")
    (root / "urls").write_text("".join(f"url={name}.test/secret\n" for name in ("a", "a", "b", "gone")))
    host.turn(f"{CURL} -K urls")
    log = (tmp_path / "log").read_text()
    events = [event for event in map(json.loads, log.splitlines()) if event["type"].startswith("net.")]
    assert [(event["type"], event["host"], event["port"], event["session"]) for event in events] == [
        ("net.reached", "a.test", 80, "s"),
        ("net.refused", "b.test", 80, "s"),
        ("net.failed", "gone.test", 80, "s"),
    ]
    history = subprocess.check_output([*COMMAND, "history", "--json"], cwd=root, text=True)
    assert "a.test:80" in history and "b.test:80" in history and "secret" not in log + history
