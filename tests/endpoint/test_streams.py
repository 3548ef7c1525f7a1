"""The file types of stdin and stdout, shutdown, and resource limits with a misbehaving peer."""

import json
import os
import pty
import select
import signal
import socket
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from support.peers import COMMAND, TIMEOUT_SECONDS, Peer

MIB = 1024 * 1024
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def encode_request(method, **params):
    message = {"jsonrpc": "2.0", "id": 0, "method": f"fs/{method}", "params": {"sessionId": "s", **params}}
    return json.dumps(message).encode() + b"\n"


REQUESTS = encode_request("write_text_file", path="file", content="text") + encode_request(
    "read_text_file", path="file"
)
EXPECTED_RESULTS = [{}, {"content": "text"}]


def get_peak_memory(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


@pytest.fixture
def start_process(root, cleanup):
    def start_process(stdin, stdout):
        process = cleanup.enter_context(subprocess.Popen(COMMAND, stdin=stdin, stdout=stdout, cwd=root))
        cleanup.callback(process.kill)
        return process

    return start_process


def test_stdin_and_stdout_may_be_files(start_process, tmp_path):
    (tmp_path / "in").write_bytes(REQUESTS * 100)
    with (tmp_path / "in").open() as stdin, (tmp_path / "out").open("w") as stdout:
        assert start_process(stdin, stdout).wait(TIMEOUT_SECONDS) == 0
    assert [
        json.loads(line)["result"] for line in (tmp_path / "out").read_text().splitlines()
    ] == EXPECTED_RESULTS * 100


def test_stdin_and_stdout_may_be_one_socket(start_process):
    parent_socket, child_socket = socket.socketpair()
    with parent_socket, child_socket:
        process, peer = (
            start_process(child_socket, child_socket),
            Peer(parent_socket.fileno(), parent_socket.fileno()),
        )
        peer.send_bytes(REQUESTS)
        parent_socket.shutdown(socket.SHUT_WR)
        assert [peer.receive()["result"] for _ in EXPECTED_RESULTS] == EXPECTED_RESULTS
        assert process.wait(TIMEOUT_SECONDS) == 0


def test_stdin_may_be_a_terminal_and_its_mode_is_restored(start_process, cleanup):
    master_fd, slave_fd = pty.openpty()
    cleanup.callback(os.close, master_fd)
    cleanup.callback(os.close, slave_fd)
    attributes = termios.tcgetattr(slave_fd)
    attributes[3] &= ~termios.ECHO
    termios.tcsetattr(slave_fd, termios.TCSANOW, attributes)
    process, peer = start_process(slave_fd, slave_fd), Peer(master_fd, master_fd)
    peer.send_bytes(REQUESTS)
    assert [peer.receive()["result"] for _ in EXPECTED_RESULTS] == EXPECTED_RESULTS
    peer.send_bytes(b"\x04")
    assert process.wait(TIMEOUT_SECONDS) == 0
    assert os.get_blocking(slave_fd)


@pytest.mark.parametrize("redirection", ["</dev/null", "<&-", ">&-", "2>&-", "--audit-log log >&-"])
def test_standard_stream_may_be_empty_or_closed_at_startup(root, redirection):
    (root / "file").write_text("PRIVATE")
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND]
    result = subprocess.run(
        command, input=encode_request("read_text_file", path="file"), capture_output=True, cwd=root
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert not any("PRIVATE" in log.read_text() for log in root.glob("log"))


@linux_only
def test_stdout_write_error_causes_nonzero_exit(root):
    with open("/dev/full", "w") as full_device:
        result = subprocess.run(COMMAND, input=REQUESTS, stdout=full_device, stderr=subprocess.PIPE, cwd=root)
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1


def test_pending_requests_complete_after_eof(start, unlock_directory):
    server = start()
    server.send_request("fs/write_text_file", sessionId="s", path="slow/file", content="new")
    server.send_request("fs/read_text_file", sessionId="s", path="slow/file")
    server.call("initialize", protocolVersion=1)
    server.process.stdin.close()
    unlock_directory()
    assert [server.receive()["result"] for _ in range(2)] == [{}, {"content": "new"}]
    assert (server.receive_line(), server.finish(), server.stderr) == (None, 0, "")


@pytest.mark.parametrize(
    ("shutdown_cause", "expected_status"), [("SIGTERM", 0), ("SIGINT", 130), ("closed stdout", 0)]
)
def test_shutdown_during_write_is_silent_and_atomic(
    start, root, unlock_directory, shutdown_cause, expected_status
):
    server = start()
    server.send_request("fs/write_text_file", sessionId="s", path="slow/file", content="new" * MIB)
    server.call("initialize", protocolVersion=1)
    if shutdown_cause == "closed stdout":
        server.process.stdout.close()
        server.send_request("initialize", protocolVersion=1)
    else:
        server.process.send_signal(signal.Signals[shutdown_cause])
    unlock_directory()
    assert (server.process.wait(TIMEOUT_SECONDS), server.stderr) == (expected_status, "")
    assert os.listdir(root / "slow") == ["file"]
    assert (root / "slow/file").read_text() in ("old", "new" * MIB)


def test_sigterm_stops_server_when_peer_does_not_read(start, root):
    (root / "file").write_text("x" * 200_000)
    server = start()
    server.send_bytes(encode_request("read_text_file", path="file") * 50)
    server.receive()
    server.process.terminate()
    assert (server.process.wait(TIMEOUT_SECONDS), server.stderr) == (0, "")


@linux_only
@pytest.mark.parametrize("stall_cause", ["unread responses", "a slow disk"])
def test_stall_applies_backpressure_with_bounded_memory(start, root, unlock_directory, stall_cause):
    (root / "file").write_text("x" * 100_000)
    line = encode_request("read_text_file", path="file")
    if stall_cause == "a slow disk":
        line = encode_request("write_text_file", path="slow/file", content="x" * 3000)
    server = start()
    server.read("file")
    initial_peak, sent_count = get_peak_memory(server.process), 0
    while select.select([], [server.write_fd], [], 0.3)[1]:
        server.send_bytes(line)
        sent_count += 1
        assert sent_count < 10_000
    assert get_peak_memory(server.process) - initial_peak < 16 * MIB
    unlock_directory()
    assert all("result" in server.receive() for _ in range(sent_count))
    assert (server.finish(), server.receive_line()) == (0, None)


@linux_only
def test_line_over_64_mib_is_rejected_without_buffering(start):
    server = start()
    server.call("initialize", protocolVersion=1)
    initial_peak = get_peak_memory(server.process)
    server.send_bytes(b'{"jsonrpc":"2.0","id":"long","method":"fs/write_text_file","params":{"content":"')
    for _ in range(200):
        server.send_bytes(b"x" * MIB)
    response = server.receive()
    assert (response["id"], response["error"]["code"]) == ("long", -32600)
    server.send_bytes(b'"}}\n')
    assert server.write("file", "text")["result"] == {}
    assert get_peak_memory(server.process) - initial_peak < 100 * MIB


def test_unread_stderr_does_not_block_server(start):
    server = start(stderr=subprocess.PIPE)
    for _ in range(1500):
        assert "error" in server.read("/outside")
    os.read(server.process.stderr.fileno(), 1 << 20)
    server.read("/outside")
    with server.process.stderr as stderr:
        assert b"lines were dropped" in stderr.readline()
