"""The program under test, and the peers that the replay simulates for it."""

import contextlib
import json
import os
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anyio

from acp_server.agent.process import AgentExit, AgentProcess
from acp_server.conformance.transcript import Transcript, is_internal_message
from acp_server.directories import HOME_VARIABLE
from acp_server.lifetime import wait_for_first
from acp_server.protocol import jsonrpc
from acp_server.protocol.channel import Channel
from acp_server.protocol.framing import MAX_MESSAGE_BYTES, DroppedMessage, Line
from acp_server.settings import Settings

_ACP_SERVER_COMMAND = (sys.executable, "-P", "-m", "acp_server")
_STUB_AGENT_COMMAND = (sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "stub_agent.py"))
# A fixed umask makes file modes reproducible. The shell exports the home variable, because `AgentProcess`
# would remove it from `env`.
_PREAMBLE = ("/bin/sh", "-c", f'umask 022; export {HOME_VARIABLE}="$1"; shift; exec "$@"', "sh")
_MAX_UNMATCHED_MESSAGES = 10_000
_MAX_UNMATCHED_BYTES = 2 * MAX_MESSAGE_BYTES
_MAX_INVALID_LINE_BYTES = 64 * 1024
_EXIT_TIMEOUT_SECONDS = 2.0


class SimulatedPeer:
    """The simulated agent or editor. A line that is not JSON is added to `inbox` as a string."""

    def __init__(self, channel: Channel, *, keep_internal: bool = False) -> None:
        """acp-server's notices and approval requests are dropped unless `keep_internal` is true."""
        self.channel = channel
        self._keep_internal = keep_internal
        self.inbox: list[tuple[Any, int]] = []  # (message, size) pairs that no step has matched yet
        self.request_ids: dict[Any, Any] = {}  # maps a transcript's request id to the program's
        self._unmatched_bytes = 0
        self._message_received = anyio.Event()
        channel.reader.start(self._receive)

    async def take_message(self, predicate: Callable[[Any], bool]) -> Any:
        """Remove and return the first message that satisfies `predicate`. Raises `EOFError` at EOF."""
        reader, start_index = self.channel.reader, 0
        while True:
            for index in range(start_index, len(self.inbox)):
                if predicate(self.inbox[index][0]):
                    message, size = self.inbox.pop(index)
                    self._unmatched_bytes -= size
                    reader.resume(self)
                    return message
            if reader.ended.is_set():
                raise EOFError
            start_index, self._message_received = len(self.inbox), anyio.Event()
            await wait_for_first(self._message_received.wait, reader.ended.wait)

    def _receive(self, line: Line) -> None:
        if isinstance(line, DroppedMessage):
            line = b"(a line that is too long)"
        if jsonrpc.is_blank(line):
            return
        try:
            message = jsonrpc.loads(line)
        except ValueError:
            message = line[:_MAX_INVALID_LINE_BYTES].decode(errors="replace")
        if is_internal_message(message) and not self._keep_internal:
            return
        self.inbox.append((message, len(line)))
        self._unmatched_bytes += len(line)
        if len(self.inbox) > _MAX_UNMATCHED_MESSAGES or self._unmatched_bytes > _MAX_UNMATCHED_BYTES:
            self.channel.reader.pause(self)
        self._message_received.set()


class ProgramUnderTest:
    """Runs under the agent supervisor, so that neither the program nor its children outlive the replay."""

    def __init__(
        self,
        command: Sequence[str],
        options: Sequence[str],
        transcript: Transcript,
        cwd: str,
        temp_directory: str,
    ) -> None:
        """`temp_directory` receives the temporary home and the stub agent's socket."""
        self._stub_resources = contextlib.ExitStack()  # the stub agent's sockets and pipes, in host mode
        self._exit_info: AgentExit | None = None
        is_host = transcript.mode == "host"
        subcommand = ["mcp"] if transcript.mode == "mcp" else []
        arguments = [*(_make_paths_absolute(command) or _ACP_SERVER_COMMAND), *subcommand, *options]
        defaults: dict[str, Any] = dict(transcript.flag_defaults)
        if is_host:
            address = os.path.join(temp_directory, "agent")
            self._listener = self._stub_resources.enter_context(
                socket.create_server(address, family=socket.AF_UNIX)
            )
            arguments += ["--", *_STUB_AGENT_COMMAND, address]
            defaults["allow-read"] = [address]  # lets the stub agent connect from inside a sandbox
        arguments = [*_PREAMBLE, _create_home(temp_directory, defaults), *arguments]
        self._process = AgentProcess(
            arguments, cwd=cwd, env=_build_environment(command), forward_stderr=False
        )
        self._process.start(Settings(sandbox=False, history=False))
        keep_internal = any(is_internal_message(step.value) for step in transcript.steps)
        self._stdio_peer = SimulatedPeer(
            Channel(self._process.stdout, self._process.stdin), keep_internal=keep_internal
        )
        self.peers = {"editor" if is_host else "agent": self._stdio_peer}

    async def get_peer(self, name: str) -> SimulatedPeer:
        """Return the peer `name`. Raises `EOFError` if a host exits without starting its agent."""
        if name not in self.peers:
            await wait_for_first(
                lambda: anyio.wait_readable(self._listener), self._stdio_peer.channel.reader.ended.wait
            )
            if self._stdio_peer.channel.reader.ended.is_set():
                raise EOFError
            stub_socket = self._stub_resources.enter_context(self._listener.accept()[0])
            descriptors = socket.recv_fds(stub_socket, 1, 2)[1]
            for fd in descriptors:
                self._stub_resources.callback(os.close, fd)
            if not descriptors:
                raise EOFError
            channel = Channel(*descriptors)
            self._stub_resources.callback(channel.stop)
            self.peers[name] = SimulatedPeer(channel)
        return self.peers[name]

    async def close_input(self) -> AgentExit | None:
        """Close stdin, read the remaining output and wait for the exit. Return None on timeout."""
        with anyio.move_on_after(_EXIT_TIMEOUT_SECONDS):
            await self._stdio_peer.channel.writer.drain()
            self._stdio_peer.channel.writer.stop()
            self._process.close_stdin()
            for peer in reversed(self.peers.values()):  # the stub agent exits when its input closes
                await peer.channel.reader.ended.wait()
                self._stub_resources.close()
            return await self._process.wait()
        return None

    async def stop(self) -> AgentExit:
        with anyio.CancelScope(shield=True):
            if self._exit_info is None:
                for peer in self.peers.values():
                    peer.channel.reader.stop()
                    peer.channel.writer.stop()
                self._process.terminate()
                self._stub_resources.close()
                self._exit_info = await self._process.wait()
                self._process.close()
        assert self._exit_info
        return self._exit_info


def _create_home(temp_directory: str, defaults: dict[str, Any]) -> str:
    """Create a directory for acp-server's config and state, so that the user's are not used.

    `defaults` go in the config file, because another program or an older acp-server would reject them as
    options.
    """
    os.mkdir(home := os.path.join(temp_directory, "home"))
    lines = (f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in defaults.items())
    Path(home, "config.toml").write_text("".join(lines), "utf-8")
    return home


def _make_paths_absolute(command: Sequence[str]) -> list[str]:
    """Make the file paths in `command` absolute, because the program starts in the scratch workspace."""
    return [
        os.path.abspath(argument) if os.path.isfile(argument) and (index or "/" in argument) else argument
        for index, argument in enumerate(command)
    ]


def _build_environment(command: Sequence[str]) -> dict[str, str]:
    """Copy the environment so that program and module lookups never search the transcript's workspace."""
    environment = dict(os.environ)
    for name in ("PATH", "PYTHONPATH"):
        if environment.get(name):
            environment[name] = ":".join(map(os.path.abspath, environment[name].split(":")))
    return environment | ({"PYTHONSAFEPATH": "1"} if {"-m", "-c"} & set(command) else {})
