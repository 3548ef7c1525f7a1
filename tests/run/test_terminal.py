"""`acp-server run` on a terminal, started by a real shell with job control."""

import os
import re
import select
import shlex
import signal
import subprocess
import sys
import termios
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acp_server.run.clipboard import ClipboardFilter
from acp_server.run.screen_modes import ScreenModes
from support.peers import COMMAND, TIMEOUT_SECONDS

ACP_SERVER = shlex.join(COMMAND)


class Shell:
    def __init__(self, cwd):
        self.master_fd, self.slave_fd = os.openpty()
        termios.tcsetwinsize(self.master_fd, (24, 200))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "sh", "-i"],  # unlike bash, dash does not restore the terminal after a job
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave_fd),
            cwd=cwd,
            env=os.environ | {"PS1": "READY>"},
        )
        self._unread = b""
        self.expect("READY>")
        self.initial_attributes = termios.tcgetattr(self.slave_fd)

    def send_keys(self, text):
        os.write(self.master_fd, text.encode())

    def start(self, program, *options, suffix=""):
        """Run the Python source `program` under acp-server, and wait until it has started."""
        arguments = [
            sys.executable,
            "-I",
            "-S",
            "-u",
            "-c",
            f"import os, signal, sys, tty; print(6 * 7); {program}",
        ]
        self.send_keys(
            f"{ACP_SERVER} {' '.join(options or ['run', '--sandbox'])} -- {shlex.join(arguments)} {suffix}\n"
        )
        self.expect(r"(?m)^(READY>)?42\r")

    def expect(self, pattern):
        """Wait for `pattern`, and return the output up to the end of the match."""
        while not (match := re.search(pattern.encode(), self._unread)):
            assert select.select([self.master_fd], [], [], TIMEOUT_SECONDS / 3)[0], (pattern, self._unread)
            self._unread += os.read(self.master_fd, 65536)
        output, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return output.decode()

    def read_exit_status(self):
        """Wait for the prompt, assert that the terminal attributes are restored, and return `$?`."""
        self.expect("READY>")
        assert termios.tcgetattr(self.slave_fd) == self.initial_attributes
        self.send_keys("echo status=$?\n")
        return int(re.search(r"status=(\d+)", self.expect(r"status=\d+\r\nREADY>"))[1])

    def close(self):
        os.close(self.master_fd)
        os.close(self.slave_fd)
        self.process.wait(TIMEOUT_SECONDS)


@pytest.fixture
def shell(root, cleanup):
    cleanup.callback((shell := Shell(root)).close)
    return shell


@pytest.fixture(params=["--sandbox", "--no-sandbox"])
def run_arguments(request):
    return "run", "--no-history", request.param


def test_raw_input_and_window_size_reach_separate_pty(shell, run_arguments):
    size = "lambda *_: print(*os.get_terminal_size())"
    keys = "tty.setraw(0); print(os.fstat(0).st_rdev); print(open('/dev/tty', 'rb').read(4)); sys.exit(3)"
    shell.start(f"({size})(); signal.signal(signal.SIGWINCH, {size}); {keys}", *run_arguments)
    shell.expect("200 24\r\n")
    assert int(shell.expect(r"\d+\n")) != os.fstat(shell.slave_fd).st_rdev
    termios.tcsetwinsize(shell.master_fd, (30, 100))
    shell.expect("100 30")
    shell.send_keys("\x03\x1a\r\x04")
    shell.expect(re.escape(r"b'\x03\x1a\r\x04'"))
    assert shell.read_exit_status() == 3


def test_sandboxed_command_gets_empty_clipboard(shell, run_arguments):
    shell.start(
        "tty.setraw(0); print('raw'); print(b''.join(iter(lambda: os.read(0, 1), b'.')))", *run_arguments
    )
    shell.expect("raw")
    shell.send_keys("a\x1b]52;c;U0VDUkVU\x07b.")
    output = shell.expect(r"x07b'")
    assert r"a\x1b]52;" in output and ("U0VDUkVU" in output) == ("--no-sandbox" in run_arguments)


FILTERED_KEYS = {key: key for key in (b"a", b"\x1b", b"]", b"\x1b[A", b"\x1b]11;rgb:0/0/0\x07", "é".encode())}
FILTERED_KEYS |= {
    b"\x1b]52;c;QUJD\x07": b"\x1b]52;\x07",
    b"\x1b]5522;type=read;QUJD\x1b\\": b"\x1b]5522;\x1b\\",
}


@given(st.lists(st.sampled_from(list(FILTERED_KEYS))), st.integers(1, 40))
def test_filter_strips_only_clipboard_for_any_chunk_size(keys, size):
    typed, apply = b"".join(keys), ClipboardFilter().apply
    filtered = b"".join(apply(typed[offset : offset + size]) for offset in range(0, len(typed), size))
    assert filtered == b"".join(FILTERED_KEYS[key] for key in keys)


def test_ctrl_c_is_delivered_to_command(shell, run_arguments):
    handler_script = "signal.signal(2, lambda *_: print('caught')); print('set'); input()"
    shell.start(
        f"{handler_script}; signal.signal(2, signal.SIG_DFL); print('unset'); input()", *run_arguments
    )
    shell.expect("set")
    shell.send_keys("\x03")
    shell.expect("caught")
    shell.send_keys("\n")
    shell.expect("unset")
    shell.send_keys("\x03")
    assert shell.read_exit_status() == 130


@pytest.mark.parametrize("stop", ["", "os.kill(os.getpid(), signal.SIGSTOP);"])
def test_ctrl_z_suspends_and_fg_resumes(shell, run_arguments, stop):
    shell.start(f"{stop} print(input().upper())", *run_arguments)
    shell.send_keys("" if stop else "\x1a")
    assert shell.read_exit_status() == 128 + signal.SIGTSTP
    shell.send_keys("fg\n")
    shell.expect("upper")
    while termios.tcgetattr(shell.slave_fd) == shell.initial_attributes:
        time.sleep(0.01)
    shell.send_keys("again\r")
    shell.expect("AGAIN")
    assert shell.read_exit_status() == 0


SLOW_SNAPSHOT_SCRIPT = """
import time
from acp_server.cli import main
from acp_server.fs.history import History

def snapshot_slowly(history):
    with history._access.open_timeline():
        print("recording", flush=True)
        time.sleep(0.5)

History.poll_last_change = snapshot_slowly
main()
"""


def test_undo_works_after_ctrl_z_during_snapshot(shell, root, outside):
    (outside / "slow.py").write_text(SLOW_SNAPSHOT_SCRIPT)
    (root / "mine").touch()
    shell.send_keys(f"{sys.executable} {outside}/slow.py run -- sh -c 'rm mine; echo $((6 * 7)); read _'\n")
    shell.expect("(?s)42\r.*recording")
    shell.send_keys("\x1a")
    assert shell.read_exit_status() == 128 + signal.SIGTSTP
    subprocess.run([*COMMAND, "undo"], cwd=root, check=True, timeout=TIMEOUT_SECONDS)
    assert (root / "mine").exists()


def test_all_sandboxed_processes_stop_with_command(shell, root):
    ticker_script = (
        "setsid sh -c 'while echo >>ticks; do sleep 0.01; done' & until [ -e ticks ]; do sleep 0.01; done"
    )
    shell.start(f"os.system({ticker_script!r}); print('on'); input()")
    shell.expect("on\r")
    shell.send_keys("\x1a")
    shell.read_exit_status()
    time.sleep(0.3)
    size = (root / "ticks").stat().st_size
    time.sleep(0.3)
    assert (root / "ticks").stat().st_size == size
    shell.send_keys("fg\n")
    while (root / "ticks").stat().st_size == size:
        time.sleep(0.01)


def test_screen_modes_are_reset_after_command_is_killed(shell):
    shell.start(r"tty.setraw(0); print('\x1b[?1049h\x1b[?25l\x1b[?1000;1006h'); os.kill(os.getpid(), 9)")
    shell.expect(re.escape("\x1b[?1006l\x1b[?1000l\x1b[?25h\x1b[?1049l"))
    assert shell.read_exit_status() == 137


def test_terminal_is_restored_on_sigterm(shell):
    shell.start("input()")
    os.killpg(os.tcgetpgrp(shell.master_fd), signal.SIGTERM)
    assert shell.read_exit_status() == 143


def test_injected_input_does_not_reach_shell(shell, root):
    injection = r"[fcntl.ioctl(0, termios.TIOCSTI, bytes([key])) for key in b'touch typed\n']"
    shell.start(f"import fcntl, termios; {injection}")
    shell.read_exit_status()
    assert not (root / "typed").exists()


def test_piped_stdout_is_not_replaced_by_pty(shell):
    shell.start("print(*map(os.isatty, (0, 1, 2)))", suffix="| cat")
    shell.expect("True False True\r\n")
    assert shell.read_exit_status() == 0


def test_background_job_does_not_read_input(shell):
    shell.start("print(input().upper())", suffix="&")
    shell.send_keys("echo $((5 * 5))\n")
    shell.expect("25\r\n")
    shell.send_keys("fg\n")
    while termios.tcgetattr(shell.slave_fd) == shell.initial_attributes:
        time.sleep(0.01)
    shell.send_keys("late\r")
    shell.expect("LATE")


@pytest.mark.parametrize("directory", [".", "~"])
def test_host_on_terminal_shows_login_prompt(shell, directory):
    shell.send_keys(f"cd {directory}\n")
    shell.expect("READY>")
    shell.start("print(input('Key: ').upper())", "--sandbox")
    shell.expect("Key: ")
    shell.send_keys("abc\r")
    shell.expect("ABC")
    assert shell.read_exit_status() == 0


MODE_SEQUENCES = [
    "?1049h",
    "?1049l",
    "?25l",
    "?25h",
    "?1000;2004h",
    ">1u",
    "<u",
    ">4;2m",
    ">4m",
    "31m",
    "0m",
    "2J",
]


@given(st.lists(st.sampled_from(MODE_SEQUENCES)), st.integers(1, 20))
def test_modes_are_tracked_for_any_chunk_size(sequences, size):
    output, unchunked, chunked = (
        "".join(f"\x1b[{sequence}text" for sequence in sequences).encode(),
        ScreenModes(),
        ScreenModes(),
    )
    unchunked.feed(output)
    for start in range(0, len(output), size):
        chunked.feed(output[start : start + size])
    assert chunked.build_reset_sequence() == unchunked.build_reset_sequence()
    unchunked.feed(unchunked.build_reset_sequence())
    assert unchunked.build_reset_sequence() == b""
