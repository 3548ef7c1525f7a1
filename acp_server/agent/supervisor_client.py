"""The client of the supervisor process: start it, send it the agent's command, and read its report.

The supervisor is started first, so that its interpreter is ready once the command has been built.
"""

import contextlib
import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

TOKEN_VARIABLE = "ACP_SERVER_TOKEN"

_SCRIPT_PATH = os.path.join(os.path.dirname(__file__), "supervisor.py")
_LENGTH_BYTES = 4
_MAX_REPORT_BYTES = 65536

_prestarted: list[SupervisorClient] = []


class SupervisorClient:
    """A supervisor that was sent no command exits when the socket is closed."""

    def __init__(self, cwd: str | None) -> None:
        with contextlib.ExitStack() as on_failure:
            self._channel, child_socket = socket.socketpair()
            on_failure.enter_context(self._channel)
            with child_socket:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", _SCRIPT_PATH],
                    stdin=child_socket.fileno(),
                    stdout=subprocess.DEVNULL,
                    cwd=cwd,
                    env={name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE},
                    start_new_session=True,
                )
            on_failure.pop_all()

    def start_agent(
        self, command: Sequence[str], env: Mapping[str, str], descriptors: Mapping[int, int]
    ) -> None:
        """`descriptors` maps the agent's descriptor numbers to those of this process."""
        variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
        payload = marshal.dumps((list(map(os.fsencode, command)), variables, list(descriptors)))
        with contextlib.suppress(ConnectionError):  # the supervisor exited, which `read_report` detects
            socket.send_fds(self._channel, [len(payload).to_bytes(_LENGTH_BYTES)], descriptors.values())
            self._channel.sendall(payload)

    async def read_report(self) -> str:
        """Wait for the report of the agent's exit. Return an empty string if the supervisor was killed."""
        import asyncio

        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._channel.fileno(), is_readable.set)
        try:
            await is_readable.wait()
            return self._channel.recv(_MAX_REPORT_BYTES).decode(errors="replace")
        except ConnectionError:
            return ""
        finally:
            loop.remove_reader(self._channel.fileno())

    def terminate(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        self._channel.close()
        self._process.wait()


def prestart_supervisor() -> None:
    """Prestart a supervisor for an agent that will run in the current directory."""
    with contextlib.suppress(OSError):  # `acquire_supervisor` retries, and reports the failure
        _prestarted.append(SupervisorClient(None))


def acquire_supervisor(cwd: str | None) -> SupervisorClient:
    return _prestarted.pop() if _prestarted and cwd is None else SupervisorClient(cwd)
