"""The proxy without a sandbox, on a test listener and with a static allowlist as its policy."""

import asyncio
import contextlib
import hashlib
import os
import random
import select
import socket
import struct
import subprocess
import threading
import time

import pytest
import uvloop

from acp_server.hosts import Destination, HostPattern
from acp_server.sandbox.network import limits
from acp_server.sandbox.network.addresses import find_private_address
from acp_server.sandbox.network.errors import ConnectionDeniedError
from acp_server.sandbox.network.ports import GatewayPort, open_listeners
from acp_server.sandbox.network.server import GatewayServer
from support.networks import IP, LOCAL_ADDRESS, PRIVATE_ADDRESS, PUBLIC_ADDRESS, UNROUTED_ADDRESS

PROXY_ADDRESS = Destination("127.0.0.1", 3128)
OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: keep-alive\r\n\r\nhi"


class StaticPolicy:
    def __init__(self, hosts):
        self.patterns = list(map(HostPattern.parse, hosts))

    async def authorize(self, destination, private_address):
        matching_patterns = [pattern for pattern in self.patterns if pattern.matches(destination)]
        is_exact = any(pattern.is_exact for pattern in matching_patterns)
        if not matching_patterns or (private_address and not is_exact):
            raise ConnectionDeniedError(f"no: {private_address}")
        return is_exact

    def record_success(self, destination, reason=None):
        pass

    record_failure = notify_user = record_success


def start_proxy(*hosts, **env):
    port = GatewayPort("proxy", PROXY_ADDRESS)
    listeners = open_listeners(port, socket.socket)

    async def run_server():
        GatewayServer(StaticPolicy(hosts), env, socket.socket).start_accepting(listeners, port)
        await asyncio.Future()

    threading.Thread(target=lambda: uvloop.run(run_server()), daemon=True).start()


def send_request(data):
    client = socket.create_connection(PROXY_ADDRESS, timeout=10)
    client.sendall(data)
    return client


def read_until(connection, terminator=b"\r\n\r\n"):
    data = b""
    while not data.endswith(terminator) and (byte := connection.recv(1)):
        data += byte
    return data


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def open_tunnel(target, early_data=b""):
    """Send CONNECT. Return the client socket, and the status line without its HTTP version."""
    client = send_request(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode() + early_data)
    return client, read_until(client).decode().split("\r\n")[0].partition(" ")[2]


def get_connect_status(target):
    client, status_line = open_tunnel(target)
    client.close()
    return status_line


def start_recording_server(net, port, terminator=b"\r\n\r\n", response=OK_RESPONSE):
    """Send `response` after reading `terminator`. Return a list of the bytes received per connection."""
    received = []

    def handle_connection(connection):
        received.append(read_until(connection, terminator))
        connection.sendall(response)
        connection.settimeout(0.2)
        with contextlib.suppress(TimeoutError):
            received[-1] += connection.recv(65536)

    net.serve_tcp(port, handle_connection)
    return received


def test_tunnel_forwards_early_data_and_half_close(net):
    net.serve_echo(443)
    start_proxy("a.test")
    client, status_line = open_tunnel("a.test:443", early_data=b"early ")
    assert status_line.startswith("200")
    client.sendall(b"late")
    client.shutdown(socket.SHUT_WR)
    assert read_all(client) == b"early late"


def test_denied_name_is_not_resolved(net):
    net.serve_echo(443)
    start_proxy("a.test")
    assert get_connect_status("secret.b.test:443").startswith("403")
    assert get_connect_status("a.test:22").startswith("403")
    assert net.lookups == []
    assert get_connect_status("a.test:443").startswith("200")
    assert net.lookups == ["a.test"]


def test_connection_uses_authorized_address(net):
    connections, lookup_results = net.serve_echo(443), iter([[PUBLIC_ADDRESS], ["127.0.0.1"]])
    net.names["a.wild.test"] = lambda: next(lookup_results)
    start_proxy("*.wild.test")
    client, _ = open_tunnel("a.wild.test:443", early_data=b"x")
    assert client.recv(1) == b"x"
    assert get_connect_status("a.wild.test:443") == "403 acp-server: no: 127.0.0.1, on this machine"
    assert connections == [PUBLIC_ADDRESS]


@pytest.mark.parametrize(
    "addresses",
    [
        ["127.0.0.1"],
        [PRIVATE_ADDRESS],
        [LOCAL_ADDRESS],
        ["::ffff:127.0.0.1"],
        [PUBLIC_ADDRESS, PRIVATE_ADDRESS],
    ],
)
def test_private_address_requires_exact_pattern(net, addresses):
    connections = net.serve_echo(443)
    net.names = {"a.wild.test": addresses, "exact.test": addresses}
    start_proxy("*.wild.test", "exact.test")
    assert get_connect_status("a.wild.test:443").startswith("403") and not connections
    assert get_connect_status("exact.test:443").startswith("200")


def test_failure_reports_reason_and_next_address_is_tried(net):
    net.serve_echo(443)
    net.names = {"none.x.test": [], "two.x.test": [UNROUTED_ADDRESS, PUBLIC_ADDRESS]}
    start_proxy("*.x.test", "localhost")
    assert get_connect_status("none.x.test:443").startswith(
        "502 acp-server: none.x.test could not be resolved"
    )
    assert (
        get_connect_status("localhost:80")
        == "502 acp-server: localhost:80 could not be reached: Connection refused"
    )
    assert get_connect_status("two.x.test:443").startswith("200")


def test_plain_http_is_forwarded_only_to_authorized_host(net):
    received = start_recording_server(net, 80, terminator=b"body")
    start_proxy("a.test")
    client = send_request(
        b"POST http://A.test?q HTTP/1.1\r\nHost: other.test\r\nProxy-Authorization: x\r\nX-Kept: 1\r\n"
        b"Connection: x-hop, content-length\r\nX-Hop: 1\r\nContent-Length: 4\r\n\r\nbody"
        b"GET http://other.test/ HTTP/1.1\r\nHost: other.test\r\n\r\n"
    )
    assert read_all(client) == OK_RESPONSE.replace(b"keep-alive", b"close")
    assert received == [
        b"POST /?q HTTP/1.1\r\nHost: a.test\r\nX-Kept: 1\r\n"
        b"Content-Length: 4\r\nConnection: close\r\n\r\nbody"
    ]


def test_url_userinfo_and_fragment_are_stripped(net):
    received = start_recording_server(net, 80)
    start_proxy("a.test")
    assert read_all(send_request(b"GET http://me:pass@a.test/x@y#z HTTP/1.0\r\n\r\n")).endswith(b"hi")
    assert received == [b"GET /x@y HTTP/1.0\r\nHost: a.test\r\nConnection: close\r\n\r\n"]


def test_chunked_upload_waits_for_100_continue(net):
    def handle_connection(connection):
        read_until(connection)
        connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + read_until(connection, b"0\r\n\r\n"))

    net.serve_tcp(80, handle_connection)
    start_proxy("a.test")
    headers = b"Host: a.test\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked"
    client = send_request(b"PUT http://a.test/ HTTP/1.1\r\n" + headers + b"\r\n\r\n")
    assert read_until(client) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(b"2\r\nhi\r\n0\r\n\r\n")
    assert read_all(client).endswith(b"\r\n\r\n2\r\nhi\r\n0\r\n\r\n")


def test_client_receives_denial_while_sending_body(net):
    start_proxy()
    client = send_request(
        b"PUT http://a.test/ HTTP/1.1\r\nHost: a\r\nContent-Length: 9000000\r\n\r\n" + bytes(9_000_000)
    )
    assert read_all(client).startswith(b"HTTP/1.1 403")


def test_invalid_requests_are_rejected_and_not_forwarded(net):
    received = start_recording_server(net, 80)
    start_proxy("a.test")
    for request, expected_status in {
        b"\x16\x03\x01\x02\x00": 400,
        b"GET / HTTP/1.1\r\nHost: a.test": 400,
        b"GET https://a.test/ HTTP/1.0": 400,
        b"GET http://a.test@b.test/ HTTP/1.0": 403,
        b"CONNECT a.test HTTP/1.0": 400,
        b"CONNECT a.test\x1b:80 HTTP/1.0": 400,
        b"PUT http://a.test/ HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\nTransfer-Encoding: chunked": 400,
        b"PUT http://a.test/ HTTP/1.0\r\nTransfer-Encoding: chunked": 400,
        b"TRACE http://a.test/ HTTP/1.0\r\nMax-Forwards: 0": 501,
        b"GET http://a.test/ HTTP/1.0\r\nX: " + b"x" * limits.MAX_HEAD_BYTES: 431,
    }.items():
        assert read_all(send_request(request + b"\r\n\r\n")).startswith(b"HTTP/1.1 %d " % expected_status), (
            request[:60]
        )
    assert not received
    assert read_all(send_request(b"GET http://a.test/ HTTP/1.0\r\n\r\n")).endswith(b"hi")
    assert received[0].startswith(b"GET / HTTP/1.0\r\n")


def test_only_idle_connections_time_out(net):
    limits.HEAD_TIMEOUT_SECONDS = limits.IDLE_TIMEOUT_SECONDS = 1
    net.serve_echo(443)
    start_proxy("a.test")
    incomplete_client, idle_client, active_client = (
        send_request(b"CONNECT"),
        open_tunnel("a.test:443")[0],
        open_tunnel("a.test:443")[0],
    )
    for _ in range(15):
        active_client.sendall(b"x")
        assert active_client.recv(1) == b"x"
        time.sleep(0.1)
    assert read_all(incomplete_client).startswith(b"HTTP/1.1 408")
    with pytest.raises(ConnectionResetError):
        idle_client.recv(1)


def test_connections_are_limited_and_leak_no_descriptors(net):
    limits.MAX_CONNECTIONS = 3
    net.serve_echo(443)
    start_proxy("a.test")
    clients = [open_tunnel("a.test:443", early_data=b"x")[0] for _ in range(3)]
    assert [client.recv(1) for client in clients] == [b"x"] * 3  # confirms that the server accepted all three
    assert get_connect_status("a.test:443").startswith("503")
    initial_fd_count = len(os.listdir("/proc/self/fd"))
    for client in clients:
        client.close()
    while len(os.listdir("/proc/self/fd")) > initial_fd_count - 3 * 4:  # both ends of both connections
        time.sleep(0.01)
    assert get_connect_status("a.test:443").startswith("200")


def test_idle_half_closed_tunnel_is_evicted_at_connection_limit(net):
    limits.MAX_CONNECTIONS, limits.HALF_CLOSED_TIMEOUT_SECONDS = 3, 0
    net.serve_echo(443)
    net.serve_tcp(80, lambda connection: None)
    start_proxy("a.test")
    active_client, half_closed_clients = (
        open_tunnel("a.test:443")[0],
        [open_tunnel("a.test:80")[0] for _ in range(2)],
    )
    assert [client.recv(1) for client in half_closed_clients] == [b"", b""]
    new_tunnels = [open_tunnel("a.test:443") for _ in range(3)]
    assert [status_line[:3] for _, status_line in new_tunnels] == ["200", "200", "503"]
    active_client.sendall(b"x")
    assert active_client.recv(1) == b"x"


def test_stalled_lookups_do_not_block_other_lookups(net):
    net.serve_echo(443)
    net.silent_names = {f"slow{index}.test" for index in range(8)}
    start_proxy("*.test")
    pending_clients = [
        send_request(f"CONNECT {name}:443 HTTP/1.0\r\n\r\n".encode()) for name in net.silent_names
    ]
    time.sleep(0.2)
    assert get_connect_status("a.test:443").startswith("200")
    assert not select.select(pending_clients, [], [], 0)[0]


def test_public_ipv6_address_on_local_subnet_is_private(net):
    commands = b"address add 2001:db8:1::1/64 dev lo nodad\nroute add 2001:db8::/32 dev lo\n"
    subprocess.run([IP, "-batch", "-"], input=commands, check=True)
    private_addresses = [
        find_private_address([address]) for address in ("2001:db8:1::1", "2001:db8:1::2", "2001:db8:2::2")
    ]
    assert [result and result.scope for result in private_addresses] == [
        "this machine",
        "a private network",
        None,
    ]


def test_backpressure_affects_only_slow_connection(net):
    block, sent_indices = random.Random(1).randbytes(1 << 20), []

    def handle_connection(connection):
        for index in range(128):
            connection.sendall(block[index:])
            sent_indices.append(index)

    net.serve_tcp(80, handle_connection)
    net.serve_echo(443)
    start_proxy("a.test")
    slow_client, _ = open_tunnel("a.test:80")
    time.sleep(0.5)
    assert open_tunnel("a.test:443", early_data=b"x")[0].recv(1) == b"x"
    assert len(sent_indices) < 100
    expected_hash = hashlib.sha1()
    for index in range(128):
        expected_hash.update(block[index:])
    assert hashlib.file_digest(slow_client.makefile("rb"), "sha1").digest() == expected_hash.digest()


def test_reset_is_propagated(net):
    def handle_connection(connection):
        connection.recv(1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()

    net.serve_tcp(443, handle_connection)
    start_proxy("a.test")
    client, _ = open_tunnel("a.test:443")
    client.sendall(b"x")
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_urgent_data_does_not_stall_tunnel(net):
    net.serve_echo(443)
    start_proxy("a.test")
    client, _ = open_tunnel("a.test:443")
    client.send(b"a!", socket.MSG_OOB)
    client.sendall(b"b")
    client.shutdown(socket.SHUT_WR)
    assert read_all(client) == b"ab"


def test_upstream_proxy_receives_allowed_requests_with_credentials(net):
    tunnels = start_recording_server(
        net, 8001, response=b"HTTP/1.1 102 Soon\r\n\r\nHTTP/1.1 200 OK\r\n\r\nhello"
    )
    requests = start_recording_server(net, 8002)
    net.names = {"a.wild.test": [], "inner.wild.test": [PRIVATE_ADDRESS]}
    start_proxy("*.wild.test", HTTPS_PROXY="http://me:p%40ss@proxy.test:8001", http_proxy="127.0.0.1:8002")
    assert get_connect_status("b.test:443").startswith("403") and get_connect_status(
        "inner.wild.test:443"
    ).startswith("403")
    assert read_all(open_tunnel("a.wild.test:443")[0]) == b"hello"
    assert read_all(send_request(b"GET http://a.wild.test/x HTTP/1.0\r\n\r\n")).endswith(b"hi")
    assert tunnels == [
        b"CONNECT a.wild.test:443 HTTP/1.1\r\nHost: a.wild.test:443\r\n"
        b"Proxy-Authorization: Basic bWU6cEBzcw==\r\n\r\n"
    ]
    assert requests == [
        b"GET http://a.wild.test/x HTTP/1.0\r\nHost: a.wild.test\r\nConnection: close\r\n\r\n"
    ]


def test_no_proxy_and_loopback_bypass_upstream_proxy(net):
    net.serve_echo(443)
    start_recording_server(net, 8001, response=b"HTTP/1.1 407 Who\x1b[2J\r\n\r\n")
    no_proxy = "corp.test, .dot.test,port.test:1,203.0.113.0/24,junk/"
    start_proxy("*.test", PUBLIC_ADDRESS, "localhost", ALL_PROXY="http://127.0.0.1:8001", NO_PROXY=no_proxy)
    for host in ("corp.test", "a.corp.test", "a.dot.test", PUBLIC_ADDRESS, "localhost"):
        assert get_connect_status(f"{host}:443").startswith("200"), host
    for host in ("notcorp.test", "port.test"):
        assert (
            get_connect_status(f"{host}:443")
            == "502 acp-server: The user's proxy 127.0.0.1:8001 answered 407 Who?[2J"
        )


def test_unsupported_upstream_proxy_is_not_bypassed(net):
    connections = net.serve_echo(443)
    start_proxy("a.test", HTTPS_PROXY="socks5://me:password@127.0.0.1:1080")
    assert (
        get_connect_status("a.test:443")
        == "502 acp-server: The user's HTTPS_PROXY is not an http:// or https:// proxy"
    )
    assert not connections


@pytest.mark.parametrize("is_trusted", [True, False])
def test_tls_upstream_proxy_is_verified_against_user_ca(net, is_trusted):
    def handle_connection(connection):
        with net.tls.wrap_socket(connection, server_side=True) as tls_socket:
            read_until(tls_socket)
            tls_socket.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            tls_socket.sendall(tls_socket.recv(4) * 1_000_000)

    net.serve_tcp(8443, handle_connection)
    ca_variables = {"NODE_EXTRA_CA_CERTS" if is_trusted else "UNUSED": str(net.authority)}
    start_proxy("a.test", HTTPS_PROXY="https://proxy.example.test:8443", **ca_variables)
    client, status_line = open_tunnel("a.test:443", early_data=b"ping")
    assert (
        read_all(client) == b"ping" * 1_000_000 if is_trusted else "CERTIFICATE_VERIFY_FAILED" in status_line
    )
