"""Launchers and clients for both HTTP servers: a raw socket for single requests, and wrk for load."""

import contextlib
import functools
import os
import re
import signal
import socket
import subprocess
import time
from urllib.parse import urlencode

import orjson
import peers

from bench_suite.measure import UnexpectedResponseError, check_equal
from bench_suite.run_context import ACP_SERVER, SUITE_DIRECTORY, get_or_start, open_agent_environment

CONNECTION_COUNT = 16
TOKEN = "bench-token-5c1e"

_ROUTES = {
    "read": "GET /file",
    "page": "GET /file",
    "read_bytes": "GET /file/bytes",
    "stat": "GET /stat",
    "list": "GET /list",
    "glob": "GET /glob",
    "write": "POST /file/write",
    "edit": "POST /file/edit",
}
_BUFFER = bytearray(64 * 1024 * 1024)
_VIEW = memoryview(_BUFFER)
_CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


class HttpBenchmarkClient:
    def __init__(self, process, port):
        self.process = process
        self.port = port
        self._connection = None
        self._last_use = 0

    def connect(self):
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def build_request(self, route, params=None):
        body = orjson.dumps(params) if route.startswith("POST") else b""
        query = f"?{urlencode(params)}" if params and not body else ""
        header_lines = [
            f"{route}{query} HTTP/1.1",
            f"Host: 127.0.0.1:{self.port}",
            f"Authorization: Bearer {TOKEN}",
        ]
        if body:
            header_lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
        return "\r\n".join([*header_lines, "", ""]).encode() + body

    def exchange(self, request):
        """Send `request`, and return the status and the body. The body is valid until the next call."""
        if time.monotonic() - self._last_use > 2:  # the server may be about to close an idle connection
            self.close()
            self._connection = self.connect()
        self._last_use = time.monotonic()
        self._connection.sendall(request)
        size, body_offset, length = 0, 0, 0
        while not body_offset or size < body_offset + length:
            received = self._connection.recv_into(_VIEW[size:])
            if not received:
                raise UnexpectedResponseError("the server closed the connection")
            size += received
            if not body_offset and (header_end := _BUFFER.find(b"\r\n\r\n", 0, size)) > 0:
                length_match = _CONTENT_LENGTH.search(_BUFFER, 0, header_end)
                body_offset, length = header_end + 4, int(length_match[1]) if length_match else 0
        return int(_BUFFER[9:12]), _VIEW[body_offset:size]

    def prepare(self, step):
        return functools.partial(self.exchange, self.build_request(_ROUTES[step.operation], step.params))

    @staticmethod
    def decode(response):
        status, body = response
        if status >= 300:
            raise UnexpectedResponseError(f"status {status}: {bytes(body[:500])}")
        return orjson.loads(body) if body else None

    def call(self, route, params=None):
        return self.decode(self.exchange(self.build_request(route, params)))

    def close(self):
        if self._connection:
            self._connection.close()
        self._last_use = 0


def measure_request_rate(context, server, job):
    """Return requests per second under wrk. If `job` modifies a file, each connection gets its own."""
    steps = job(context)
    for step in steps:
        response = server.prepare(step)()
        step.check(server.decode(response))
    thread_steps = [steps] if len(steps) == 1 else [job(context) for _ in range(CONNECTION_COUNT)]
    directory = context.make_temporary_path()
    directory.mkdir()
    for thread, job_steps in enumerate(thread_steps):
        for number, step in enumerate(job_steps):
            (directory / f"{thread}-{number}").write_bytes(
                server.build_request(_ROUTES[step.operation], step.params)
            )
    load_options = f"--threads={len(thread_steps)}", f"--connections={CONNECTION_COUNT}", "--timeout=30"
    url = f"http://127.0.0.1:{server.port}"
    with context.start_process(
        "wrk", *load_options, "--script", SUITE_DIRECTORY / "load.lua", url, directory, len(steps)
    ) as wrk:
        time.sleep(context.sample_seconds)
        wrk.send_signal(signal.SIGINT)  # wrk's --duration accepts only whole seconds
        requests, microseconds, received, errors = map(int, wrk.stdout.read().splitlines()[-1].split())
    check_equal(errors, 0, "failed requests under load")
    check_equal(received >= requests * len(response[1]) > 0, True, "responses under load are complete")
    _wait_until_idle(server)
    return requests / microseconds * 1e6


def _wait_until_idle(server):
    """Wait for the requests that wrk left in flight, so that they do not slow the next sample."""
    server.close()
    server.call("GET /health")
    os.sync()


@contextlib.contextmanager
def _start_server(context, command, extra_arguments=(), env=None, workspace=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = "serve", "--port", port, "--token", TOKEN, "--workspace", workspace or context.workspace
    with (
        context.start_process(
            command, *options, *extra_arguments, env=env, stdout=subprocess.DEVNULL
        ) as process,
        contextlib.closing(HttpBenchmarkClient(process, port)) as server,
    ):
        while not _is_ready(server):
            check_equal(process.poll(), None, "server exit status")
            time.sleep(0.05)
        yield server


def _is_ready(server):
    try:
        return server.exchange(server.build_request("GET /stat", {"path": "."}))[0] == 200
    except ConnectionRefusedError:
        return False


def start_daemon(context, *options):
    return _start_server(context, ACP_SERVER, options)


def start_daemon_in(context, workspace, *options):
    return _start_server(context, ACP_SERVER, options, workspace=workspace)


def start_qwen_serve(context):
    return _start_server(
        context, peers.get_executable("qwen"), env=get_or_start(context, open_agent_environment, "qwen")
    )
