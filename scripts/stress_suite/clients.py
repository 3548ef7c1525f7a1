"""A common client interface to the endpoint, the host and the daemon.

A reply is a result, or has an `errorKind`.
"""

import hashlib
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import orjson
from bench_suite import pipes, web

from support.peers import Peer

BATCH_SIZE = 100  # this many small requests fit in a pipe, so sending them never waits for a reply

_SESSION_COUNTER = itertools.count()


class StressRequest(NamedTuple):
    operation: str  # the benchmark's name; over pipes, `read` and `write` are the ACP methods
    params: dict


def make_request(operation, **params):
    return StressRequest(operation, params)


def make_write(path, content):
    return make_request("write", path=path, content=content, mode="overwrite", expectedHash=None)


def make_edit(path, content, old_text, new_text):
    """Return an edit request whose expected hash is that of `content`."""
    expected_hash = "sha256:" + hashlib.sha256(content.encode()).hexdigest()
    return make_request("edit", path=path, oldText=old_text, newText=new_text, expectedHash=expected_hash)


def get_outcome(reply):
    return reply.get("errorKind", "ok")


class StressClient:
    def __init__(self, name, pid):
        self.name, self.pid = name, pid

    def call(self, request):
        return self.call_all([request])[0]

    def list_fds(self):
        return set(map(int, os.listdir(f"/proc/{self.pid}/fd")))

    def get_resident_bytes(self):
        pages = Path(f"/proc/{self.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")


class PipeClient(StressClient):
    def __init__(self, name, pid, read_fd, write_fd):
        super().__init__(name, pid)
        self.peer = Peer(read_fd, write_fd)

    def send(self, requests):
        if self.name == "endpoint":
            # The scenarios restore files between requests, which a reused session would detect as stale.
            session = {"sessionId": f"session-{next(_SESSION_COUNTER)}"}
            requests = [request._replace(params=request.params | session) for request in requests]
        self.peer.send_bytes(
            b"".join(pipes.encode_request(request, request_id) for request_id, request in enumerate(requests))
        )

    def call_all(self, requests):
        """Send all `requests` before reading any response. Return the replies in request order."""
        self.send(requests)
        messages = {message["id"]: message for message in (self.peer.receive() for _ in requests)}
        return [_parse_reply(messages[request_id]) for request_id in range(len(requests))]


class HttpClient(StressClient):
    def __init__(self, server):
        super().__init__("daemon", server.process.pid)
        self.server = server

    def call_all(self, requests):
        return [self._exchange(*request) for request in requests]

    def _exchange(self, operation, params):
        non_null_params = {name: value for name, value in params.items() if value is not None}
        _, body = self.server.prepare(StressRequest(operation, non_null_params))()
        return orjson.loads(body)


def _parse_reply(message):
    if "error" in message:
        return {"errorKind": f"none, in {message['error']}"} | message["error"].get("data", {})
    return message["result"]


def start_endpoint(lab, *options):
    connection = lab.enter_context(pipes.start_endpoint(lab, *options))
    client = PipeClient("endpoint", connection.process.pid, connection.read_fd, connection.write_fd)
    client.peer.call("initialize", protocolVersion=1)
    return client


def start_host(lab):
    """Start a host whose editor has no file capabilities, and return a client on the agent's side."""
    _, connection = lab.enter_context(pipes.start_host(lab))
    return PipeClient("host", connection.process.pid, connection.read_fd, connection.write_fd)


def start_daemon(lab, *options):
    return HttpClient(lab.enter_context(web.start_daemon(lab, *options)))
