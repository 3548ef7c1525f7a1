"""Attribute the files that change during a turn to the agent or to the user.

A key or .env file that the agent wrote is not secret from it, and its next command may need the file. Both
run under one UID, and Linux reports a file's writer only to root. So this module records the intervals in
which a sandboxed process starts, exits or writes to disk. A file that changed outside those intervals is
attributed to the user.
"""

import contextlib
import errno
import os
import socket
import stat
import threading
import time

from acp_server.fs.descriptors import closing
from acp_server.sandbox.system import read_socket_names

_SAMPLE_INTERVAL_SECONDS = 0.2
_CLOCK_TICK_NS = 10_000_000  # maximum lag of file timestamps behind the clock
_CMINFLT_INDEX = 8  # in /proc/PID/stat, after the command name; grows whenever a child exits


class AuthorshipTracker:
    """Thread-safe."""

    def __init__(self) -> None:
        self.pid = 0  # of a process in the sandbox, once there is one
        self._lock = threading.Lock()
        self._active_turn_count = 0
        self._start_time_ns = 0
        self._stop_event = threading.Event()
        self._last_sample: tuple[int, dict[str, list[bytes]]] = 0, {}
        self._active_intervals: list[tuple[int, int]] = []  # (start, end) in ns, since `_start_time_ns`
        self._user_files: set[str] = set()  # already masked; later agent activity does not unmask them
        self._fifo_results: dict[tuple[str, int], bool] = {}

    def start_turn(self) -> None:
        with self._lock:
            self._active_turn_count += 1
            if self._active_turn_count == 1:
                self._start_time_ns = time.time_ns() - _CLOCK_TICK_NS
                self._last_sample, self._active_intervals = (
                    (time.time_ns(), self._read_process_counters()),
                    [],
                )
                self._stop_event = stop_event = threading.Event()
                threading.Thread(target=self._sample_periodically, args=[stop_event], daemon=True).start()

    def end_turn(self) -> None:
        """Timing is only a heuristic, so exempted files are evaluated again before the next prompt."""
        with self._lock:
            self._active_turn_count -= 1
            if not self._active_turn_count:
                self._stop_event.set()
                self._take_sample()  # the event for a FIFO from this turn may be handled after it
                self._user_files = set()

    def is_agent_authored(self, path: str) -> bool:
        """Return whether `path` contains no user data. A directory's entries are evaluated separately."""
        with self._lock, contextlib.suppress(OSError):
            info = os.lstat(path)
            is_new = self._active_turn_count > 0 and info.st_ctime_ns >= self._start_time_ns
            if stat.S_ISSOCK(info.st_mode):
                return not _is_bound(path) or os.path.basename(path) in self._read_socket_basenames()
            if stat.S_ISFIFO(info.st_mode):  # each use changes its timestamps, so cache the first result
                return self._fifo_results.setdefault((path, info.st_ino), self._was_active_at_change(info))
            if not is_new or path in self._user_files:
                return False
            is_empty = stat.S_ISREG(info.st_mode) and not info.st_size  # and may be about to be written
            if is_empty or stat.S_ISDIR(info.st_mode) or self._was_active_at_change(info):
                return True
            self._user_files.add(path)
        return False

    def _was_active_at_change(self, info: os.stat_result) -> bool:
        if self._active_turn_count and info.st_ctime_ns + _CLOCK_TICK_NS >= self._last_sample[0]:
            self._take_sample()
        timestamps = info.st_mtime_ns, info.st_ctime_ns
        return any(
            start - _CLOCK_TICK_NS <= timestamp <= end
            for start, end in self._active_intervals
            for timestamp in timestamps
        )

    def _sample_periodically(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
            with self._lock:
                self._take_sample()

    def _take_sample(self) -> None:
        start_time_ns, previous_counters = self._last_sample
        self._last_sample = time.time_ns(), self._read_process_counters()
        if self._last_sample[1] != previous_counters:
            if self._active_intervals and self._active_intervals[-1][1] >= start_time_ns:
                start_time_ns = self._active_intervals.pop()[0]
            self._active_intervals.append((start_time_ns, time.time_ns()))

    def _read_process_counters(self) -> dict[str, list[bytes]]:
        """Return the activity counters of each sandboxed process, by PID."""
        proc = f"/proc/{self.pid}/root/proc"
        counters_by_pid: dict[str, list[bytes]] = {}
        with contextlib.suppress(OSError):
            counters_by_pid = {name: [] for name in os.listdir(proc) if name.isdigit()}
        for name, counters in counters_by_pid.items():
            # The process exited, or its counters are unreadable.
            with contextlib.suppress(OSError, IndexError):
                with open(f"{proc}/{name}/stat", "rb") as file:
                    counters.append(file.read().rpartition(b")")[2].split()[_CMINFLT_INDEX])
                with open(f"{proc}/{name}/io", "rb") as file:
                    counters += (line for line in file if line.startswith(b"write_bytes"))
        return counters_by_pid

    def _read_socket_basenames(self) -> set[str]:
        return set(map(os.path.basename, read_socket_names(self.pid))) if self.pid else set()


def _is_bound(path: str) -> bool:
    """Return whether a process is bound to the socket at `path`.

    The probe sends no data and opens no stream, so that process cannot detect it.
    """
    with (
        closing(os.open(path, os.O_PATH | os.O_NOFOLLOW)) as path_fd,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe,
    ):
        return probe.connect_ex(f"/proc/self/fd/{path_fd}") != errno.ECONNREFUSED
