"""The pipe client of the tests and the scripts, and acp-server on its other end."""

import contextlib
import functools
import itertools
import json
import os
import select
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

COMMAND = [sys.executable, "-P", "-m", "acp_server"]
TIMEOUT_SECONDS = 60  # seconds; only a failing test waits this long
_SHUTDOWN_SECONDS = 0.5


class Peer:
    """Speaks JSON-RPC over two descriptors, and numbers its requests from 0."""

    def __init__(self, read_fd, write_fd):
        self.read_fd, self.write_fd = read_fd, write_fd
        self._buffer = bytearray()
        self._ids = itertools.count()

    def send_bytes(self, data):
        view = memoryview(data)
        while view:
            view = view[os.write(self.write_fd, view) :]

    def send_in_background(self, blocks):
        """Send from a thread, for more than a pipe holds."""

        def send_all():
            with contextlib.suppress(OSError):  # the reader reports a program that died
                for block in blocks:
                    self.send_bytes(block)

        threading.Thread(target=send_all, daemon=True).start()

    def send(self, **fields):
        self.send_bytes(json.dumps({"jsonrpc": "2.0", **fields}).encode() + b"\n")

    def send_request(self, method, **params):
        """Send a request, and return its id."""
        request_id = next(self._ids)
        self.send(id=request_id, method=method, params=params)
        return request_id

    def notify(self, method, **params):
        self.send(method=method, params=params)

    def respond(self, request, result):
        self.send(id=request["id"], result=result)

    def receive_line(self):
        """The next line without its LF, or None at EOF."""
        search_offset = 0
        while (end := self._buffer.find(b"\n", search_offset)) < 0:
            search_offset = len(self._buffer)
            assert select.select([self.read_fd], [], [], TIMEOUT_SECONDS)[0], "no line arrived"
            chunk = os.read(self.read_fd, 1 << 20)
            if not chunk:
                return None
            self._buffer += chunk
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        return line

    def receive_lines(self, count=1):
        """For timing: that many lines, neither copied nor parsed, and valid until the next call.

        No other line may be on its way.
        """
        assert not self._buffer, "more has arrived than was received"
        buffer, size = _get_receive_buffer(), 0
        while count > 0:
            start, size = size, size + os.readv(self.read_fd, [buffer[size:]])
            assert size > start, "the other end closed"
            # The last line is not searched: it is whole once a read ends with it.
            count -= buffer[size - 1] == 10 if count == 1 else buffer.obj.count(10, start, size)
        return buffer[:size]

    def exchange(self, data):
        self.send_bytes(data)
        return self.receive_lines()

    def receive(self):
        line = self.receive_line()
        assert line is not None, "the other end closed"
        return json.loads(line)

    def call(self, method, **params):
        """Send a request, and return its response, which must be the next message."""
        request_id = self.send_request(method, **params)
        response = self.receive()
        assert "method" not in response and response["id"] == request_id, response
        return response

    def read(self, path, session="s", **params):
        return self.call("fs/read_text_file", sessionId=session, path=str(path), **params)

    def write(self, path, content, session="s", **params):
        return self.call("fs/write_text_file", sessionId=session, path=str(path), content=content, **params)


class Server(Peer):
    """An acp-server process, seen through its stdin and stdout.

    A host announces its slash commands in each session. Those updates are skipped unless `receives_commands`.
    """

    def __init__(self, *arguments, command=COMMAND, receives_commands=False, **popen):
        self._receives_commands = receives_commands
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._stderr}
        self.process = subprocess.Popen([*command, *map(str, arguments)], **pipes | popen)
        super().__init__(self.process.stdout.fileno(), self.process.stdin.fileno())

    def receive_line(self):
        while (line := super().receive_line()) and not self._receives_commands and _announces_commands(line):
            pass
        return line

    @property
    def stderr(self):
        return os.pread(self._stderr.fileno(), 1 << 24, 0).decode()

    def finish(self):
        """Close its input, and return its exit status."""
        self.process.stdin.close()
        return self.process.wait(TIMEOUT_SECONDS)

    def close(self):
        # SIGKILL would start the sandbox's watchdogs, which take a third as much CPU time as most tests.
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SHUTDOWN_SECONDS)
        self.process.kill()
        self.process.wait()
        for file in (self.process.stdin, self.process.stdout, self._stderr):
            file.close()


def _announces_commands(line):
    if b'"available_commands_update"' not in line or b'"acp-server":{"own":true}' not in line:
        return False
    match json.loads(line):
        case {"params": {"update": {"sessionUpdate": "available_commands_update"}}}:
            return True
    return False


@functools.cache
def _get_receive_buffer():
    """Shared, so that no reply waits for an allocation."""
    return memoryview(bytearray(64 * 1024 * 1024))


def list_descendants(pid):
    lists = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    children = [int(child) for pids in lists for child in pids]
    return [pid for child in children for pid in (child, *list_descendants(child))]


def get_error_kind(response):
    return response["error"]["data"]["errorKind"]
