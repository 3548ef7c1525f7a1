"""The command's parent process inside the sandbox. It provides job control, as a shell would.

The command starts only when acp-server is ready. It runs in a separate process group, because Ctrl-C would
otherwise terminate bubblewrap too. This file is passed to Python as source text, because the package may not
be visible in the sandbox:

    python -c SOURCE CHANNEL_FD TERMINAL_FD|-1 sandboxed|open COMMAND [ARG...]

The first byte received on CHANNEL_FD starts the command, and each later byte is a signal number to forward.
One byte is sent back each time the command stops.
"""

import _thread
import fcntl
import os
import signal
import sys
import termios

_EXIT_CANNOT_RUN = 126
_EXIT_NOT_FOUND = 127


def main(channel_fd: int, terminal_fd: int, is_sandboxed: bool, command: list[str]) -> int:
    os.set_inheritable(channel_fd, False)
    if not os.read(channel_fd, 1):
        return _EXIT_CANNOT_RUN
    if terminal_fd >= 0:
        if os.getpgrp() == os.getpid():  # a process group leader cannot call setsid
            os.setpgid(0, os.getpgid(os.getppid()))
        os.setsid()
        fcntl.ioctl(terminal_fd, termios.TIOCSCTTY, 0)
    job_pid = _spawn_command(command, terminal_fd)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda signal_number, _: _send_signal(-job_pid, signal_number))
    # acp-server cannot enforce the rules while it is stopped, so all sandboxed processes stop with it.
    stop_target = -1 if is_sandboxed and os.getppid() == 1 else -job_pid
    _thread.start_new_thread(_forward_signals, (channel_fd, job_pid, stop_target))
    while os.WIFSTOPPED(status := os.waitpid(job_pid, os.WUNTRACED)[1]):
        os.write(channel_fd, b"\0")
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _spawn_command(command: list[str], terminal_fd: int) -> int:
    read_fd, write_fd = os.pipe()
    if job_pid := os.fork():
        os.close(write_fd)
        os.read(read_fd, 1)  # blocks until the child has created its process group
        return job_pid
    os.setpgid(0, 0)
    if terminal_fd >= 0:
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        os.tcsetpgrp(terminal_fd, os.getpid())
    for signal_number in (signal.SIGTTOU, signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores the last two
        signal.signal(signal_number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        print(f"acp-server: {command[0]!a} could not be run: {reason}", file=sys.stderr, flush=True)
        os._exit(_EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else _EXIT_CANNOT_RUN)


def _forward_signals(channel_fd: int, job_pid: int, stop_target: int) -> None:
    try:
        while data := os.read(channel_fd, 1):
            _send_signal(stop_target if data[0] in (signal.SIGSTOP, signal.SIGCONT) else -job_pid, data[0])
    except ConnectionError:
        return


def _send_signal(target: int, signal_number: int) -> None:
    try:
        os.kill(target, signal_number)
    except OSError:  # the target has already exited
        return


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "sandboxed", sys.argv[4:]))
