"""Child processes, and detection of the processes that a scenario leaked."""

import contextlib
import os
import signal
import time
from pathlib import Path

from support.peers import Server

SCENARIO_TIMEOUT = 120  # seconds; long enough that only a hang reaches it, even under load


class LoggedProcess(Server):
    """A child process on pipes. Its traffic is printed, so that pytest shows it for a failed scenario."""

    def __init__(self, command, cwd, env):
        super().__init__(
            command=command, cwd=cwd, env=env, stderr=None, start_new_session=True, receives_commands=True
        )

    def send_bytes(self, data):
        print(f"sent: {data.decode().rstrip():.400}")
        super().send_bytes(data)

    def receive_line(self):
        line = super().receive_line()
        print(f"received: {(line or b'').decode():.400}")
        return line

    def finish(self):
        """Close stdin, drain stdout, and return the exit status."""
        with contextlib.closing(self):
            self.process.stdin.close()
            while self.receive_line() is not None:
                pass
            return self.process.wait(SCENARIO_TIMEOUT)


def find_processes_with_home(home):
    """Return {pid: command line} for the processes whose HOME is `home`, which is unique to a scenario."""
    processes = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if b"HOME=" + bytes(home) in (entry / "environ").read_bytes().split(b"\0"):
                processes[int(entry.name)] = (entry / "cmdline").read_bytes().replace(b"\0", b" ")
    return processes


def find_leaked_processes(home):
    """Wait up to `SCENARIO_TIMEOUT` for the processes whose HOME is `home`; return those still running."""
    deadline = time.monotonic() + SCENARIO_TIMEOUT
    while (running := find_processes_with_home(home)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return running


def kill_processes_with_home(home):
    while pids := find_processes_with_home(home):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
