"""Audit log events. They never contain file content.

An `AuditEvent` is a request that passed through the boundary. The other event types have no `intent` or
`outcome` field, so a consumer that only knows requests cannot mistake them for one.
"""

import functools
import time
from typing import Any, Literal

import attrs

from acp_server.fs.errors import ErrorKind

AUDIT_FORMAT_VERSION = 1

Intent = Literal["read", "write", "edit", "stat", "list", "glob"]


def to_printable_name(name: str) -> str:
    """Make `name` valid in strict JSON: non-UTF-8 bytes become escapes such as `\\udcff`."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def to_printable_names(names: list[str]) -> list[str]:
    return names if "".join(names).isascii() else list(map(to_printable_name, names))


@attrs.define
class AuditEvent:
    """One operation."""

    time: float
    route: str
    session: str | None
    intent: Intent
    path: str  # absolute and resolved, or as requested if resolution failed
    duration: float = 0.0
    bytes: int | None = None
    error_kind: ErrorKind | None = None
    message: str | None = None
    sha256: str | None = None
    allowed_by: str | None = None
    split_hard_link: bool = False
    delegated: bool = False
    moved_to: str | None = None  # a move is two write events; set on the source's event

    @property
    def type(self) -> str:
        return "fs.denied" if self.error_kind else "fs.access"

    @property
    def outcome(self) -> str:
        if self.error_kind is None:
            return "ok"
        return "failed" if self.error_kind in ("path_not_found", "io_error", "internal_error") else "refused"

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "v": AUDIT_FORMAT_VERSION,
            "type": self.type,
            "time": _format_utc(self.time),
            "route": self.route,
            "intent": self.intent,
            "path": to_printable_name(self.path),
            "outcome": self.outcome,
            "durationMs": int(self.duration * 1e6) / 1000,
        }
        if self.session is not None:
            fields["session"] = to_printable_name(self.session)
        if self.bytes is not None:
            fields["bytes"] = self.bytes
        if self.error_kind:
            fields["errorKind"], fields["message"] = self.error_kind, self.message
        if self.sha256:
            fields["sha256"] = self.sha256
        if self.allowed_by:
            fields["allowedBy"] = self.allowed_by
        if self.split_hard_link:
            fields["splitHardLink"] = True
        if self.delegated:
            fields["delegated"] = True
        if self.moved_to:
            fields["movedTo"] = to_printable_name(self.moved_to)
        return fields


@attrs.frozen(kw_only=True)
class ChangeEvent:
    """A change on disk that was not a file request: detected after a turn, or made by undo or redo."""

    path: str  # absolute
    change: Literal["added", "modified", "deleted"]
    by: Literal["turn", "undo", "redo"] = "turn"
    turn: int | str | None = None
    session: str | None = None
    bytes: int | None = None
    sha256: str | None = None  # of the new content, in hex
    recorded: bool | None = None  # whether history has stored the change and can revert it
    time: float = attrs.Factory(time.time)

    def to_json(self) -> dict[str, Any]:
        values = {
            "path": self.path,
            "change": self.change,
            "by": self.by,
            "turn": self.turn,
            "session": self.session,
            "bytes": self.bytes,
            "sha256": self.sha256,
            "recorded": self.recorded,
        }
        return _to_json("fs.changed", self.time, values)


@attrs.frozen(kw_only=True)
class NetworkEvent:
    """An agent's connection attempt and its result."""

    host: str
    port: int
    result: Literal["reached", "refused", "failed"]  # failed: allowed, but could not connect
    reason: str | None = None  # what allowed it, or the reason for the denial or failure
    session: str | None = None
    time: float = attrs.Factory(time.time)

    def to_json(self) -> dict[str, Any]:
        values = {"host": self.host, "port": self.port, "reason": self.reason, "session": self.session}
        return _to_json(f"net.{self.result}", self.time, values)


def _to_json(event_type: str, timestamp: float, values: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"v": AUDIT_FORMAT_VERSION, "type": event_type, "time": _format_utc(timestamp)}
    for key, value in values.items():
        if value is not None:
            fields[key] = to_printable_name(value) if isinstance(value, str) else value
    return fields


def _format_utc(timestamp: float) -> str:
    second, millisecond = divmod(int(timestamp * 1000), 1000)
    return f"{_format_utc_second(second)}.{millisecond:03}+00:00"


@functools.lru_cache(maxsize=1)
def _format_utc_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
