"""The client of the mounter: starts its process and sends it requests."""

import errno
import marshal
import os
import socket
import subprocess
import sys
import threading
from typing import Any

from acp_server.sandbox.mounter import LENGTH_BYTES, encode_plan
from acp_server.sandbox.plan import MountPlan

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
# This package is last on `sys.path`, so that nothing beside it can shadow the standard library.
_BOOTSTRAP_SCRIPT = (
    "import sys; sys.path.append(sys.argv[1]); from acp_server.sandbox.mounter import main; main()"
)
_MAX_RESPONSE_BYTES = 16384


class MounterClient:
    """Thread-safe. Methods raise `OSError`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._channel, child_socket = socket.socketpair()
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BOOTSTRAP_SCRIPT, _PACKAGE_PARENT],
                stdin=child_socket.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )

    def enter_sandbox(self, pid: int, has_private_network: bool, base_plan: MountPlan) -> None:
        self._send_request("enter", pid, has_private_network, encode_plan(base_plan))

    def apply_plan(self, plan: MountPlan) -> None:
        self._send_request("apply", encode_plan(plan))

    def mask_path(self, path: str) -> None:
        self._send_request("cover", path)

    def make_directory(self, path: str) -> None:
        self._send_request("folder", path)

    def create_socket(
        self, family: int = socket.AF_INET, socket_type: int = socket.SOCK_STREAM, protocol: int = 0
    ) -> socket.socket:
        (fd,) = self._send_request("socket", int(family), int(socket_type), int(protocol))
        os.set_inheritable(fd, False)
        return socket.socket(fileno=fd)

    def set_sysctl(self, name: str, value: int) -> None:
        self._send_request("sysctl", name, value)

    def close(self) -> None:
        with self._lock:
            self._channel.close()
        self._process.kill()  # it may still be starting
        self._process.wait()

    def _send_request(self, *request: Any) -> list[int]:
        body = marshal.dumps(request)
        with self._lock:
            self._channel.sendall(len(body).to_bytes(LENGTH_BYTES) + body)
            response, fds, _, _ = socket.recv_fds(self._channel, _MAX_RESPONSE_BYTES, 1)
        if not response:
            raise OSError(errno.EPIPE, "The mount helper process has exited")
        if failure := marshal.loads(response):
            raise OSError(*failure)
        return fds
