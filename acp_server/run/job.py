"""Runs the command as a job of the user's shell: standard streams, signal forwarding and job control."""

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from acp_server.agent.process import AgentExit, AgentProcess
from acp_server.run.redirections import FileRedirections
from acp_server.run.terminal import PtyProxy
from acp_server.settings import Settings

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Lock

_STARTER_PATH = os.path.join(os.path.dirname(__file__), "starter.py")
_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)
_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 2.0


class ShellJob:
    """The constructor creates the sandbox, but the command does not start until `run` is called."""

    def __init__(self, command: Sequence[str], settings: Settings) -> None:
        self._terminal = (
            PtyProxy(hides_clipboard=settings.sandbox) if any(map(os.isatty, (0, 1, 2))) else None
        )
        self._redirections = FileRedirections()
        self._received_sigtstp = False
        terminal_streams = self._terminal.streams if self._terminal else {}
        streams = {0: 0, 1: 1, 2: 2} | self._redirections.streams | terminal_streams
        self._channel, child_socket = socket.socketpair()
        with child_socket, open(_STARTER_PATH) as source:
            starter = [
                os.path.realpath(sys.executable),
                "-I",
                "-S",
                "-c",
                source.read(),
                str(child_socket.fileno()),
            ]
            starter += [str(min(terminal_streams, default=-1)), "sandboxed" if settings.sandbox else "open"]
            self.process = AgentProcess(
                command,
                streams=(streams[0], streams[1], streams[2]),
                command_prefix=starter,
                pass_fds=[child_socket.fileno()],
            ).start(settings)

    @property
    def has_redirection_error(self) -> bool:
        return self._redirections.failed

    async def run(self, suspend_lock: Lock) -> AgentExit:
        """Start the command and wait for its exit. Suspension is deferred while `suspend_lock` is held."""
        import asyncio

        loop = asyncio.get_running_loop()
        # Signals inherited as ignored, as under nohup, are not forwarded.
        signal_numbers = [
            signal_number
            for signal_number in (*_FORWARDED_SIGNALS, *_TERMINATION_SIGNALS)
            if signal.getsignal(signal_number) != signal.SIG_IGN
        ]
        for signal_number in signal_numbers:
            loop.add_signal_handler(signal_number, self._forward_signal, signal_number, loop)
        if self._terminal:
            loop.add_signal_handler(signal.SIGWINCH, self._terminal.resize)
            self._terminal.start()
        self._send_to_starter(0)
        async with asyncio.TaskGroup() as tasks:
            monitor_task = tasks.create_task(self._mirror_stops(suspend_lock, loop))
            exit_info = await self.process.wait()
            monitor_task.cancel()
        return exit_info

    async def aclose(self) -> None:
        """Terminate the command if it is running, flush its remaining output, and restore the terminal."""
        if self._channel.fileno() < 0:
            return
        try:
            self._channel.close()
            self.process.terminate()
            await self.process.wait()
            self._redirections.close()
        finally:
            if self._terminal:
                self._terminal.close()

    def _send_to_starter(self, signal_number: int) -> None:
        with contextlib.suppress(OSError):  # the starter has exited
            self._channel.send(bytes([signal_number]))

    def _forward_signal(self, signal_number: int, loop: AbstractEventLoop) -> None:
        self._received_sigtstp |= signal_number == signal.SIGTSTP
        self._send_to_starter(signal_number)
        if signal_number in _TERMINATION_SIGNALS:
            loop.call_later(_GRACE_SECONDS, self.process.terminate)

    async def _mirror_stops(self, suspend_lock: Lock, loop: AbstractEventLoop) -> None:
        """Suspend acp-server when the command stops, so that the shell regains control; then resume both."""
        self._channel.setblocking(False)
        with contextlib.suppress(ConnectionError):
            while await loop.sock_recv(self._channel, 1):
                if self._terminal or self._received_sigtstp:
                    self._received_sigtstp = False
                    self._send_to_starter(signal.SIGSTOP)
                    async with suspend_lock:
                        self._suspend_process_group()
                    self._send_to_starter(signal.SIGCONT)

    def _suspend_process_group(self) -> None:
        with self._terminal.suspend() if self._terminal else contextlib.nullcontext():
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            os.killpg(0, signal.SIGTSTP)  # the whole pipeline, as Ctrl-Z would
            signal.signal(signal.SIGTSTP, handler)
