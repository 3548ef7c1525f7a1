"""A streaming parser for audit logs."""

import datetime
import os
import stat
import sys
import time
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import orjson

from acp_server.cli.arguments import UsageError
from acp_server.fs.events import AUDIT_FORMAT_VERSION

_MAX_LINE_BYTES = 1024 * 1024  # far larger than any event
_POLL_SECONDS = 0.2
_ACTIONS = {
    "write": "changed",
    "edit": "changed",
    "read": "read",
    "stat": "listed",
    "list": "listed",
    "glob": "listed",
}


class LogEvent(NamedTuple):
    time: float
    session: str
    action: str  # changed, read, listed, reached, refused or failed
    path: str  # or a host
    reason: str  # the denial reason, the grant that allowed it, or the kind of change
    fields: dict[str, Any]


class AuditLogReader:
    """A single-use iterable of events. Malformed lines are skipped and counted."""

    def __init__(self, path: str, *, follow: bool) -> None:
        self.malformed_count = 0
        self.first_malformed_line = 0  # 1-based; 0 if there is none
        self._path = path
        self._follow = follow

    def __iter__(self) -> Iterator[LogEvent]:
        has_valid_event = False
        for line_number, line in enumerate(self._read_lines(), 1):
            try:
                fields = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
                if fields["v"] != AUDIT_FORMAT_VERSION:
                    raise UsageError(
                        f"line {line_number} of {self._path!r} is not of version {AUDIT_FORMAT_VERSION}"
                    )
                event = _parse_event(fields)
            except ValueError, TypeError, KeyError, OverflowError:
                if line.strip():
                    self.malformed_count += 1
                    self.first_malformed_line = self.first_malformed_line or line_number
                continue
            has_valid_event = True
            if event:
                yield event
        if self.malformed_count and not has_valid_event:
            raise UsageError(f"{self._path!r} is not an audit log: no line is a UTF-8 JSON event")

    def _read_lines(self) -> Iterator[bytes]:
        while True:
            try:
                with open(self._path, "rb") as file:
                    yield from self._read_file_lines(file)
                    if not self._should_follow(file):
                        return
            except OSError as error:
                raise UsageError(f"cannot read {self._path!r}: {error.strerror}") from None

    def _read_file_lines(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield the lines of `file` until EOF or, when following, until it is truncated or replaced."""
        line, is_last_pass = b"", not self._should_follow(file)
        while True:
            while chunk := file.readline(_MAX_LINE_BYTES):
                line = line[:_MAX_LINE_BYTES] + chunk
                if chunk.endswith(b"\n"):
                    yield line
                    line = b""
            if is_last_pass:
                yield line
                return
            sys.stdout.flush()
            time.sleep(_POLL_SECONDS)
            is_last_pass = self._is_truncated_or_replaced(file)

    def _should_follow(self, file: BinaryIO) -> bool:
        return self._follow and stat.S_ISREG(os.fstat(file.fileno()).st_mode)

    def _is_truncated_or_replaced(self, file: BinaryIO) -> bool:
        try:
            current = os.stat(self._path)
        except FileNotFoundError:
            return False
        return not os.path.samestat(current, os.fstat(file.fileno())) or current.st_size < file.tell()


def _parse_event(fields: dict[str, Any]) -> LogEvent | None:
    """Return None for an unknown event type, which a later release may have added."""
    if "intent" in fields:  # fs.access or fs.denied
        (action, reason), path = _describe_request(fields), fields["path"]
    elif (event_type := fields["type"]) == "fs.changed":
        action, reason, path = "changed", _describe_change(fields), fields["path"]
    elif event_type in ("net.reached", "net.refused", "net.failed"):
        host = f"[{fields['host']}]" if ":" in fields["host"] else fields["host"]
        action, reason, path = (
            event_type.removeprefix("net."),
            fields.get("reason", ""),
            f"{host}:{fields['port']}",
        )
    else:
        return None
    timestamp = datetime.datetime.fromisoformat(fields["time"]).timestamp()
    return LogEvent(timestamp, str(fields.get("session", "")), action, str(path), str(reason), fields)


def _describe_request(fields: dict[str, Any]) -> tuple[str, str]:
    if fields["outcome"] == "ok":
        reason = f"outside the roots, allowed by {fields['allowedBy']}" if "allowedBy" in fields else ""
        return _ACTIONS[fields["intent"]], reason
    action = "refused" if fields["outcome"] == "refused" else "failed"
    return action, f"{fields['intent']}: {fields['errorKind']}: {fields.get('message', '')}"


def _describe_change(fields: dict[str, Any]) -> str:
    cause = "in turn" if fields["by"] == "turn" else f"by {fields['by']}"
    suffix = ", and not recorded" if fields.get("recorded") is False else ""
    return f"{fields['change']} {cause} {fields.get('turn', '?')}{suffix}"
