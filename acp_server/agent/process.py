"""Start an agent according to the settings, and own the resources that share its lifetime.

This module has few imports, so that the agent can start before the slow ones.
"""

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from acp_server.agent.profiles import find_profile
from acp_server.agent.stderr_copier import StderrCopier
from acp_server.agent.supervisor_client import TOKEN_VARIABLE, SupervisorClient, acquire_supervisor
from acp_server.directories import HOME_VARIABLE
from acp_server.sandbox.errors import ProgramNotFoundError, SandboxError, require_linux
from acp_server.settings import Settings

if TYPE_CHECKING:
    from acp_server.agent.confinement import Confinement
    from acp_server.sandbox.mounter_client import MounterClient
    from acp_server.session.plugin import SessionPlugin

_STDERR_TIMEOUT_SECONDS = 0.5  # a detached process may keep the agent's stderr open indefinitely
_RESTORE_STDIO = ("/bin/sh", "-c", 'exec "$@" <&8 >&9 8<&- 9>&-', "acp-server")


class AgentExit(NamedTuple):
    """An agent's exit status. `code` and `signal` are both None if it never ran."""

    cause: str
    code: int | None = None
    signal: int | None = None
    stderr_tail: tuple[str, ...] = ()  # the last lines of its stderr

    @classmethod
    def from_report(cls, report: str) -> AgentExit:
        report_type, _, detail = report.partition(" ")
        if report_type != "exit":
            return cls(f"The agent could not start: {detail}" if detail else "The agent's keeper was killed")
        status = int(detail)
        if status < 0:
            return cls(
                f"The agent was killed by signal {-status} ({signal.strsignal(-status)})", None, -status
            )
        return cls(f"The agent exited with status {status}", status)

    @property
    def explanation(self) -> str:
        """`cause` and `stderr_tail`, for a user who may never see acp-server's stderr."""
        if not self.stderr_tail:
            return self.cause
        return f"{self.cause}. Its last output:\n" + "".join(f"\n    {line}" for line in self.stderr_tail)

    @property
    def signal_name(self) -> str | None:
        return next((member.name for member in signal.Signals if member == self.signal), None)

    @property
    def shell_status(self) -> int:
        return 128 + self.signal if self.signal else 127 if self.code is None else self.code


class AgentProcess:
    """An agent and its supervisor. The agent runs once `start` is called, usually by a `Bridge`.

    A failure to start is reported as an immediate exit.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] = os.environ,
        streams: tuple[int, int, int] | None = None,
        command_prefix: Sequence[str] = (),
        pass_fds: Sequence[int] = (),
        forward_stderr: bool = True,
    ) -> None:
        """`streams` are the agent's stdin, stdout and stderr. By default, pipes are created.

        `command_prefix` is prepended to `command` inside the sandbox, and inherits `pass_fds`. The caller
        must close `pass_fds` and `streams`.
        """
        self.stdin = self.stdout = -1  # the parent's ends of the pipes
        self.confinement: Confinement | None = None
        self.plugins: list[SessionPlugin] = []  # the session and turn hooks of `confinement`
        self._command = command
        self._cwd = cwd
        self._env = {
            name: value for name, value in env.items() if name not in (TOKEN_VARIABLE, HOME_VARIABLE)
        }
        self._streams = streams
        self._command_prefix = command_prefix
        self._pass_fds = pass_fds
        self._shows_stderr = forward_stderr
        self._settings: Settings | None = None
        self._supervisor: SupervisorClient | None = None
        self._mounter: MounterClient | None = None
        self._stderr_copier: StderrCopier | None = None
        self._exit: AgentExit | None = None
        self.stop_reason: str | None = None
        self.missing_program_error: ProgramNotFoundError | None = (
            None  # set if the sandbox could not find the program
        )

    def start(self, settings: Settings) -> Self:
        """Start the agent. With `settings.sandbox`, it runs only if the sandbox can enforce `settings`."""
        if self._settings is not None:
            if settings is not self._settings:
                raise ValueError("this agent is running under other settings")
            return self
        self.profile = find_profile(self._command, settings.profile)
        self._settings = settings
        try:
            with contextlib.ExitStack() as child_fds:
                streams = self._streams or self._create_pipes(child_fds)
                self._spawn_agent(settings, streams)
            if self.confinement:
                self.plugins += self.confinement.release_agent()
        except ProgramNotFoundError as error:
            self.missing_program_error = error
            self._fail_start(str(error))
        except SandboxError as error:
            self._fail_start(f"{error} To run it unconfined, pass --no-sandbox.")
        except OSError as error:
            self._fail_start(str(error))
        return self

    @property
    def has_exited(self) -> bool:
        """True immediately after a failed start, and otherwise only after `wait`."""
        return self._exit is not None

    def _spawn_agent(self, settings: Settings, streams: tuple[int, int, int]) -> None:
        command, env = [*self._command_prefix, *self._command], self._env | dict(self.profile.env_overrides)
        descriptors = dict(enumerate(streams)) | {fd: fd for fd in self._pass_fds}
        self._supervisor = supervisor = acquire_supervisor(self._cwd)
        if settings.sandbox:
            require_linux()
            from acp_server.sandbox.mounter_client import MounterClient

            self._mounter = mounter = MounterClient()  # its interpreter starts during the next import
            from acp_server.agent.confinement import Confinement

            cwd = os.path.abspath(self._cwd or ".")
            self.confinement = Confinement(
                self._command, cwd, self._env, settings, self.profile, mounter, self._stop_on_sandbox_error
            )
            sandbox = self.confinement.sandbox
            starter = self._command_prefix
            if not self._streams:
                # bubblewrap's processes keep descriptors 0 to 2 open, so a pipe that the agent closed there
                # would stay open. They close all other descriptors.
                stdin, stdout, stderr = streams
                descriptors |= {0: stderr, 1: stderr, 8: stdin, 9: stdout}
                starter = [*_RESTORE_STDIO, *starter]
            command, sandbox_fds = sandbox.build_command_line(starter, reserved_fds=descriptors)
            env, descriptors = sandbox.environment, descriptors | sandbox_fds
        supervisor.start_agent(command, env, descriptors)

    def _fail_start(self, cause: str) -> None:
        self.terminate()
        if self._stderr_copier:
            self._stderr_copier.join(_STDERR_TIMEOUT_SECONDS)  # the thread closes its pipe on exit
        self._exit, self._stderr_copier = AgentExit.from_report(f"error {cause}"), None

    def _stop_on_sandbox_error(self, error: SandboxError) -> None:
        self.stop_reason = f"The agent was stopped, since its rules could not be kept: {error}"
        self.terminate()

    def _create_pipes(self, child_fds: contextlib.ExitStack) -> tuple[int, int, int]:
        """stderr is a pipe too, since an agent that inherited a log file could read or truncate it."""
        stdin, self.stdin = os.pipe()
        self.stdout, stdout = os.pipe()
        stderr_read_fd, stderr = os.pipe()
        for fd in (stdin, stdout, stderr):
            child_fds.callback(os.close, fd)
        self._stderr_copier = StderrCopier(stderr_read_fd, self._shows_stderr)
        self._stderr_copier.start()
        return stdin, stdout, stderr

    async def wait(self) -> AgentExit:
        """Wait until the agent and all its descendants have exited."""
        import asyncio

        if self._exit is None:
            assert self._supervisor
            self._exit = AgentExit.from_report(await self._supervisor.read_report())
            self._exit = self._exit._replace(cause=self.stop_reason or self._exit.cause)
        if stderr := self._stderr_copier:
            await asyncio.to_thread(stderr.join, _STDERR_TIMEOUT_SECONDS)
            self._exit, self._stderr_copier = self._exit._replace(stderr_tail=stderr.get_last_lines()), None
        return self._exit

    def close_stdin(self) -> None:
        if self.stdin >= 0:
            os.close(self.stdin)
            self.stdin = -1

    def terminate(self) -> None:
        """Make the supervisor terminate the agent: SIGTERM, then SIGKILL."""
        if self._exit is None and self._supervisor:
            self._supervisor.terminate()

    def close(self) -> None:
        """Release the pipes, helper processes and sandbox. Call this after `wait`."""
        self.close_stdin()
        if self.stdout >= 0:
            os.close(self.stdout)
        if self._supervisor:
            self._supervisor.close()
        try:
            if self.confinement:
                self.confinement.close()
        finally:
            if self._mounter:
                self._mounter.close()
