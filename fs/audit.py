"""The audit log. Events go to a ring buffer, a file and a callback; denials are also logged to stderr."""

import collections
import logging
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable

import orjson

from acp_server.fs.errors import FsError, quote
from acp_server.fs.events import AuditEvent, ChangeEvent, Intent, NetworkEvent
from acp_server.fs.limits import AUDIT_RING_EVENTS, MAX_PATH_LENGTH
from acp_server.fs.observation import Observation
from acp_server.fs.paths import StrPath

log = logging.getLogger("acp_server")


class Audit:
    """The sink for audit events. Workspaces can share an `Audit`, and processes can share its `file`."""

    def __init__(
        self, file: StrPath | None = None, *, on_event: Callable[[AuditEvent], object] | None = None
    ) -> None:
        self._ring_buffer: collections.deque[AuditEvent] = collections.deque(maxlen=AUDIT_RING_EVENTS)
        self._file = _LogFile(file) if file is not None else None
        self._on_event = on_event
        self.path = self._file.path if self._file else None
        # If set, called with each operation's `Observation`, in the operation's thread, before it returns.
        self.observer: Callable[[Observation], None] | None = None

    def get_recent_events(self) -> list[AuditEvent]:
        """Return the file requests in the ring buffer, oldest first."""
        return list(self._ring_buffer.copy())

    def record(self, event: AuditEvent) -> None:
        # The caller controls `path` and `session`, so truncate them to bound the ring buffer's memory.
        event.path = event.path[:MAX_PATH_LENGTH]
        event.session = event.session and event.session[:MAX_PATH_LENGTH]
        self._ring_buffer.append(event)
        if self._file:
            self._file.append(_serialize_event(event))
        if event.error_kind not in (None, "path_not_found"):
            log.warning("%s %s (%s): %s", event.intent, event.outcome, event.error_kind, event.message)
        if self._on_event:
            try:
                self._on_event(event)
            except Exception:
                log.exception("the audit callback failed")

    def record_denial(
        self, error: FsError, *, route: str, session: str | None, intent: Intent, path: str
    ) -> FsError:
        """Record a request that reached no workspace, such as one for an unknown session. Return `error`."""
        event = AuditEvent(time.time(), route, session, intent, path)
        event.error_kind, event.message = error.kind, error.message
        self.record(event)
        return error

    def record_activity(self, events: Iterable[ChangeEvent | NetworkEvent]) -> None:
        """Append `events` to the log file only. Without a log file, `events` is not iterated."""
        if self._file:
            for event in events:
                self._file.append(_serialize_event(event))

    def require_writable(self) -> None:
        """Raise `io_error` if the log file has a backlog that cannot be flushed."""
        if self._file and self._file.backlog and not self._file.flush():
            raise FsError(
                "io_error", "The audit log cannot be written", "Ask the user to free disk space, then retry."
            )

    def close(self) -> None:
        if self._file:
            self._file.close()


def _serialize_event(event: AuditEvent | ChangeEvent | NetworkEvent) -> bytes:
    return orjson.dumps(event.to_json(), option=orjson.OPT_APPEND_NEWLINE)


class _LogFile:
    """Appends each line with one O_APPEND write, so lines from different processes do not interleave."""

    def __init__(self, file: StrPath) -> None:
        self.path = os.path.realpath(file)
        self.backlog: list[bytes] = []
        self._lock = threading.Lock()
        self._is_failing = False
        self._fd = self._open()
        self._has_partial_line = self._has_unterminated_line()

    def append(self, line: bytes) -> None:
        # While there is a backlog, all new operations are denied, so only denial events can be dropped.
        if len(self.backlog) < AUDIT_RING_EVENTS:
            self.backlog.append(line)
        self.flush()

    def flush(self) -> bool:
        with self._lock:
            try:
                while self.backlog:
                    self._write(self.backlog[0])
                    del self.backlog[0]
                self._is_failing = False
            except OSError as error:
                if not self._is_failing:
                    log.error("cannot write the audit log %s: %s", quote(self.path), error.strerror)
                self._is_failing = True
            return not self._is_failing

    def close(self) -> None:
        self.flush()
        os.close(self._fd)
        self._fd = -1

    def _write(self, line: bytes) -> None:
        if os.fstat(self._fd).st_nlink == 0:  # the file was unlinked, so further writes to it would be lost
            unlinked_fd, self._fd = self._fd, self._open()
            os.close(unlinked_fd)
        while True:
            data = b"\n" + line if self._has_partial_line else line
            self._has_partial_line = os.write(self._fd, data) < len(data)
            if not self._has_partial_line:
                return

    def _open(self) -> int:
        fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        info = os.fstat(fd)
        if stat.S_ISREG(info.st_mode) and info.st_uid == os.geteuid():
            os.fchmod(fd, 0o600)
        return fd

    def _has_unterminated_line(self) -> bool:
        size = os.fstat(self._fd).st_size
        return size > 0 and os.pread(self._fd, 1, size - 1) != b"\n"
