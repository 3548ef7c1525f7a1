"""Oversized, incomplete and slow requests, against a daemon with a memory limit."""

import contextlib
import http.client
import json
import os
import resource
import select
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from serve.clients import TOKEN, HttpResponse
from serve.daemons import is_running, wait_until

from support.peers import COMMAND, TIMEOUT_SECONDS

MIB = 1024 * 1024
MEMORY_LIMIT = 250 * MIB
H2C = {
    "Connection": "Upgrade, HTTP2-Settings",
    "Upgrade": "h2c",
    "HTTP2-Settings": "AAMAAABkAAQCAAAAAAIAAAAA",
}


def build_rlimit_options(max_descriptors=1024, memory=MEMORY_LIMIT):
    def apply_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptors, max_descriptors))

    return {"preexec_fn": apply_limits}


def build_head(daemon, line, *headers, token=TOKEN):
    lines = [f"{line} HTTP/1.1", f"Host: localhost:{daemon.port}", f"Authorization: Bearer {token}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def build_write_request(daemon, path, content, *headers):
    body = json.dumps({"path": path, "content": content, "mode": "overwrite"}).encode()
    return build_head(daemon, "POST /file/write", f"Content-Length: {len(body)}", *headers) + body


def read_responses(connection, count):
    """Yield `count` (status, body) pairs from one buffer, which http.client would close after the first."""
    with connection.makefile("rb") as file:
        for _ in range(count):
            status = int(file.readline().split()[1])
            yield status, json.loads(file.read(int(http.client.parse_headers(file)["Content-Length"])))


def send_until_blocked(connections, data, timeout=1):
    """Return the unsent byte count of each connection, which is 0 if the daemon closed it."""
    unsent = dict.fromkeys(connections, memoryview(data))
    poll, connections_by_fd = select.poll(), {connection.fileno(): connection for connection in connections}
    for connection in connections:
        poll.register(connection, select.POLLOUT)
    while any(unsent.values()) and (ready := poll.poll(timeout * 1000)):
        for connection in (connections_by_fd[fd] for fd, _ in ready):
            try:
                unsent[connection] = unsent[connection][connection.send(unsent[connection][:MIB]) :]
            except ConnectionError:
                unsent[connection] = b""
            if not unsent[connection]:
                poll.unregister(connection)
    return list(map(len, unsent.values()))


def get_peak_memory(daemon):
    with open(f"/proc/{daemon.process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def terminate_cleanly(daemon):
    daemon.process.terminate()
    return (daemon.process.wait(TIMEOUT_SECONDS), daemon.server.stderr) == (0, "")


def is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(65536):
            pass
    return True


@pytest.fixture
def connect(cleanup):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), limits[1]))
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    return lambda daemon: cleanup.enter_context(
        socket.create_connection(("127.0.0.1", daemon.port), TIMEOUT_SECONDS)
    )


def test_pipelined_requests_get_responses_in_order(shared_daemon, shared_root, connect):
    contents = [str(number) * (number * 997 % 70_000) for number in range(100)]
    read = build_head(shared_daemon, "GET /file?path=f")
    requests = b"".join(build_write_request(shared_daemon, "f", content) + read * 3 for content in contents)
    connection = connect(shared_daemon)
    with ThreadPoolExecutor() as threads:
        threads.submit(connection.sendall, requests)
        read_back = [body["content"] for _, body in read_responses(connection, 400) if "content" in body]
    assert read_back == [content for content in contents for _ in range(3)]


def test_head_response_is_flushed_and_connection_is_reusable(shared_daemon, connect):
    connection = connect(shared_daemon)
    connection.sendall(build_head(shared_daemon, "HEAD /stat?path=."))
    with connection.makefile("rb") as file:
        assert file.readline().startswith(b"HTTP/1.1 200")
        assert int(http.client.parse_headers(file)["Content-Length"]) > 0
    connection.sendall(build_head(shared_daemon, "GET /stat?path=.%2F."))
    assert [response["type"] for _, response in read_responses(connection, 1)] == ["directory"]


@pytest.mark.parametrize("line", ["GET /file?path=f", "GET /health", "POST /session"])
def test_unauthenticated_pipelining_uses_bounded_memory(serve, connect, line):
    daemon = serve(**build_rlimit_options())
    before = get_peak_memory(daemon)
    request = build_head(daemon, line, token="wrong")
    assert send_until_blocked([connect(daemon)], request * (40 * MIB // len(request))) != [0]
    assert daemon.get("/stat", path=".").status == 200
    assert get_peak_memory(daemon) - before < 10 * MIB and terminate_cleanly(daemon)


@pytest.mark.parametrize(
    "start",
    [
        b"GET / HTTP/1.1\r\n" + b"a:b\r\n" * 12_000,
        b"GET /" + b"a" * 60_000,
        b"GET / HTTP/1.1\r\na: " + b"b" * 60_000,
    ],
    ids=["many headers", "long line", "long header"],
)
def test_incomplete_request_heads_use_bounded_memory(serve, connect, start):
    daemon = serve(**build_rlimit_options())
    before = get_peak_memory(daemon)
    connections = [connect(daemon) for _ in range(700)]
    assert daemon.get("/health").status == 200
    daemon.process.send_signal(signal.SIGSTOP)  # makes all the data arrive at once
    send_until_blocked(connections, start)
    daemon.process.send_signal(signal.SIGCONT)
    assert daemon.get("/stat", {"Cookie": "c" * 60_000}, path=".").status == 200
    assert get_peak_memory(daemon) - before < 20 * MIB and terminate_cleanly(daemon)


def test_disconnect_with_pending_requests_logs_no_traceback(serve, root, connect):
    daemon = serve()
    (root / "f").write_text("x" * 200_000)
    for rest in (b"", b"not HTTP\r\n\r\n", b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"):
        with connect(daemon) as connection:
            connection.sendall(
                build_write_request(daemon, "g", "") + build_head(daemon, "GET /file?path=f") * 5 + rest
            )
    assert daemon.get("/file", path="f").status == 200 and terminate_cleanly(daemon)


def test_stalled_uploads_use_bounded_memory_and_allow_shutdown(serve, root, connect):
    daemon = serve(**build_rlimit_options())
    before = get_peak_memory(daemon)
    stalled = [connect(daemon) for _ in range(20)]
    send_until_blocked(
        stalled, build_head(daemon, "POST /file/write", f"Content-Length: {60 * MIB}") + b" " * 30 * MIB
    )
    assert daemon.post("/file/write", path="small", content="a", mode="create").status == 201
    assert get_peak_memory(daemon) - before < 130 * MIB
    rejected = http.client.HTTPResponse(select.select(stalled, [], [], TIMEOUT_SECONDS)[0][0])
    rejected.begin()
    assert HttpResponse(rejected).status_and_code == (408, "body_stalled")
    assert terminate_cleanly(daemon)


def test_uploads_over_shared_limit_all_complete(start_embedded, root):
    client = start_embedded(total_body_bytes=100_000).client

    def write(number):
        return client.post("/file/write", path=f"f{number}", content=str(number) * MIB, mode="create").status

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(write, range(8))) == [201] * 8
    assert (root / "f7").read_text() == "7" * MIB


def test_stalled_upload_is_rejected_for_active_upload(start_embedded):
    client = start_embedded(total_body_bytes=100_000, body_stall_seconds=2 * TIMEOUT_SECONDS).client
    stalled = client.start_request("POST", "/file/write", b" " * MIB, {"Content-Length": 2 * MIB})
    assert client.get("/health").status == 200
    assert client.post("/file/write", path="f", content="a" * MIB, mode="create").status == 201
    assert stalled.read_response().status_and_code == (408, "body_stalled")


def test_stalled_body_times_out(start_embedded):
    client = start_embedded(body_stall_seconds=0.1).client
    assert client.call("POST", "/workspaces", b"{", {"Content-Length": 2}).status_and_code == (
        408,
        "body_stalled",
    )


def test_connection_limit_evicts_oldest_idle_but_no_stream(serve_agent, root, connect):
    session = serve_agent(**build_rlimit_options()).open()
    daemon, events = session.client, session.subscribe()
    idle = [connect(daemon) for _ in range(1030)]
    assert daemon.post("/file/write", path="f", content="a", mode="create").status == 201
    session.send_text("still here")
    assert events.expect("session_update") and is_closed(idle[0])
    idle[-1].sendall(build_head(daemon, "GET /health"))
    assert list(read_responses(idle[-1], 1)) == [(200, {"status": "ok"})]
    assert terminate_cleanly(daemon)


def test_connection_without_request_times_out(serve_agent, connect):
    script = (
        "import acp_server.cli as cli, acp_server.serve.server as s; "
        "s._REQUEST_HEAD_TIMEOUT_SECONDS = 1; cli.main()"
    )
    session = serve_agent(command=[COMMAND[0], "-c", script]).open()
    events = session.subscribe()
    idle, partial = connect(session.client), connect(session.client)
    partial.sendall(b"GET /health HTTP/1.1\r\n")
    assert is_closed(idle) and is_closed(partial)
    session.send_text("a stream may be quiet for longer")
    assert events.expect("session_update")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_agent_started_with_many_connections_exits_with_daemon(serve_agent, connect):
    driver = serve_agent(**build_rlimit_options(max_descriptors=4096))
    reserved_fds = [os.dup(0) for _ in range(20)]  # reserve low descriptors for the test's pipes
    for _ in range(1100):
        connect(driver.client)
    for fd in reserved_fds:
        os.close(fd)
    session = driver.open()
    session.end_turn(session.start_turn())
    assert max(map(int, os.listdir(f"/proc/{driver.client.process.pid}/fd"))) > 1023
    driver.client.process.kill()
    wait_until(lambda: not is_running(session.agent.pid))
    assert driver.client.server.stderr == ""


def test_upgrade_is_declined_and_request_is_served(driver, shared_daemon, shared_root, root, connect):
    pending = shared_daemon.start_request("POST", "/session", {"cwd": str(root)}, H2C)
    driver.respond_to_new_session()
    assert pending.read_response()["workspaceCwd"] == str(root)
    chunks = iter([b'{"path": "chunked", "content": ', b'"a", "mode": "create"}'])
    assert shared_daemon.call("POST", "/file/write", chunks, H2C).status == 201

    upgrade_headers = [f"{name}: {value}" for name, value in H2C.items()]
    connection = connect(shared_daemon)
    requests = build_write_request(shared_daemon, "f", "a" * 100_000, *upgrade_headers) + build_head(
        shared_daemon, "GET /file?path=f", *upgrade_headers
    )
    connection.sendall(
        requests + build_head(shared_daemon, "GET /health", "Connection: upgrade", "Upgrade: websocket")
    )
    (created, _), (_, read), (_, health) = read_responses(connection, 3)
    assert (created, read["content"], health) == (201, "a" * 100_000, {"status": "ok"})


def test_body_lost_by_embedding_server_is_not_treated_as_empty(start_embedded, outside):
    client = start_embedded().client
    assert client.call("POST", "/session", {"cwd": str(outside)}, H2C).status_and_code[1] in (
        "body_lost",
        "workspace_mismatch",  # if uvicorn preserved the body
    )
    assert client.get("/health", H2C).status == 200
