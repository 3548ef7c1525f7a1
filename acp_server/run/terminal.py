"""Runs the command on a separate pty, so that it cannot inject input into the user's terminal.

Threads copy the data, because the user's terminal is shared with the shell and must stay in blocking mode.
"""

import contextlib
import os
import select
import termios
import threading
import tty
from collections.abc import Iterator
from typing import Any

from acp_server.run.clipboard import ClipboardFilter
from acp_server.run.screen_modes import ScreenModes

_FOREGROUND_CHECK_SECONDS = 0.2  # a shell's `fg` sends no signal to a job that is running
_READ_BYTES = 65536


class PtyProxy:
    """Replaces each standard stream that is a terminal with a pty. Other streams are not affected."""

    def __init__(self, hides_clipboard: bool) -> None:
        tty_fds = [fd for fd in (0, 1, 2) if os.isatty(fd)]
        self._user_tty_fd = next((fd for fd in tty_fds if fd), 0)
        self._master_fd, self._slave_fd = os.openpty()
        self._is_stdin_tty, self._is_stdout_piped = 0 in tty_fds, 1 not in tty_fds
        self._modes = ScreenModes()
        self._filter_input = ClipboardFilter().apply if hides_clipboard else bytes
        self._saved_attributes: list[Any] | None = None  # set while the user's terminal is in raw mode
        self._lock = threading.Lock()
        self._closed = False
        self.streams = dict.fromkeys(tty_fds, self._slave_fd)
        # A background job would copy the attributes that the shell set for its prompt.
        if self._is_in_foreground():
            termios.tcsetattr(self._slave_fd, termios.TCSANOW, termios.tcgetattr(self._user_tty_fd))

    def start(self) -> None:
        """Start forwarding. Call immediately before the command starts."""
        self.resize()
        self._enter_raw_mode()
        threading.Thread(target=self._forward_output, daemon=True).start()
        if self._is_stdin_tty:
            threading.Thread(target=self._forward_input, daemon=True).start()

    def resize(self) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(self._master_fd, termios.tcgetwinsize(self._user_tty_fd))

    def close(self) -> None:
        """Call after the command has exited. Flushes its remaining output and restores the terminal."""
        with self._lock:
            self._flush_output()
            self._closed = True
            self._write_all(self._user_tty_fd, self._modes.build_reset_sequence())
            self._restore_attributes()

    @contextlib.contextmanager
    def suspend(self) -> Iterator[None]:
        """Restore the terminal for the user's shell while the command is stopped."""
        with self._lock:
            self._flush_output()
            self._restore_attributes()
            yield
        self._enter_raw_mode()
        self.resize()

    def _is_in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._user_tty_fd) == os.getpgrp()
        except OSError:  # not the controlling terminal, so there is no job control
            return True

    def _enter_raw_mode(self) -> bool:
        """Enter raw mode, unless running in the background. Return whether the terminal is in raw mode."""
        with self._lock, contextlib.suppress(termios.error):
            if (
                self._is_stdin_tty
                and not self._saved_attributes
                and not self._closed
                and self._is_in_foreground()
            ):
                self._saved_attributes = termios.tcgetattr(0)
                tty.setraw(0, termios.TCSANOW)
                if self._is_stdout_piped:  # the next program in the pipeline still writes plain newlines
                    attributes = termios.tcgetattr(0)
                    attributes[tty.OFLAG] = self._saved_attributes[tty.OFLAG]
                    termios.tcsetattr(0, termios.TCSANOW, attributes)
        return self._saved_attributes is not None

    def _restore_attributes(self) -> None:
        if self._saved_attributes:
            # Discard unread input too: responses to the command's terminal queries would reach the shell.
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSAFLUSH, self._saved_attributes)
            self._saved_attributes = None

    def _forward_input(self) -> None:
        with contextlib.suppress(OSError):
            while not self._closed:
                if select.select([0] if self._enter_raw_mode() else [], [], [], _FOREGROUND_CHECK_SECONDS)[0]:
                    with self._lock:
                        if not self._saved_attributes or not select.select([0], [], [], 0)[0]:
                            continue
                        if not (data := os.read(0, _READ_BYTES)):
                            return
                    self._write_all(self._master_fd, self._filter_input(data))

    def _forward_output(self) -> None:
        while not self._closed:
            select.select([self._master_fd], [], [])
            with self._lock:
                self._flush_output(max_reads=1)

    def _flush_output(self, max_reads: int = 100) -> None:
        """Forward pending output. `_slave_fd` stays open, so reads do not fail after the command exits."""
        for _ in range(max_reads):
            if self._closed or not select.select([self._master_fd], [], [], 0)[0]:
                return
            self._modes.feed(output := os.read(self._master_fd, _READ_BYTES))
            self._write_all(self._user_tty_fd, output)

    @staticmethod
    def _write_all(fd: int, data: bytes) -> None:
        with contextlib.suppress(OSError):  # a terminal that has hung up
            while data:
                select.select([], [fd], [])
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(fd, data) :]
