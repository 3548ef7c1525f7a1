"""Split a byte stream into lines, enforcing the length limit on incomplete lines too."""

import contextlib
import json
import re
from typing import NamedTuple

from acp_server.protocol.large_json import MAX_VALUES, iter_envelopes

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
MESSAGE_TOO_LONG = f"The message exceeds the limit of {MAX_MESSAGE_BYTES} bytes"
_MALFORMED = "The message is not JSON-RPC 2.0 in strict JSON: UTF-8, no NaN, nested less than 1,000 deep"

_MESSAGE_FIELDS = {"jsonrpc", "method", "result", "error"}
_EDGE_BYTES = 1024
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]|\\.)*+"?|([\[{])|([\]}])')
_SCALAR = rb'"(?:[^"\\]|\\.)*"|[-+.\w]+'
_FIELD = rb'\s*"(\w+)"\s*:\s*(?:(%b)\s*(?=[,}]))?' % _SCALAR  # captures the value if it is a complete scalar
_HEAD = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{%b(?:,%b)*" % (_FIELD, _FIELD))
_TAIL = re.compile(rb"(?:,%b)+\}\s*\Z" % _FIELD)


class DroppedMessage(NamedTuple):
    """A dropped message. If its `id` could be recovered, the waiting peer can be sent an error."""

    id: int | float | str | None = None
    is_response: bool = False
    cause: str = MESSAGE_TOO_LONG

    @classmethod
    def from_edges(cls, head: bytes, tail: bytes) -> DroppedMessage:
        fields = _extract_edge_fields(head, tail)
        try:
            request_id = json.loads(fields.get(b"id") or "null")
        except ValueError:
            request_id = None
        if type(request_id) not in (int, str):
            return cls()
        return cls(request_id, not fields.keys() & {b"method", b"params"})

    @classmethod
    def from_line(cls, line: Line) -> DroppedMessage | None:
        """Describe an invalid `line`. Return None unless it has an id and another JSON-RPC member."""
        if isinstance(line, DroppedMessage):
            return line
        head, tail = line[:_EDGE_BYTES], line[-_EDGE_BYTES:]
        message = cls.from_edges(head, tail)
        has_message_field = any(name.decode() in _MESSAGE_FIELDS for name in _extract_edge_fields(head, tail))
        return message._replace(cause=_MALFORMED) if message.id is not None and has_message_field else None

    @classmethod
    def from_value(cls, value: object) -> DroppedMessage | None:
        """Like `from_line`, for a parsed value."""
        if type(value) is not dict or type(value.get("id")) not in (int, str):
            return None
        has_result_or_error = value.get("method") is None and bool(value.keys() & {"result", "error"})
        is_response = has_result_or_error or not value.keys() & {"method", "params"}
        return cls(value["id"], is_response, _MALFORMED) if value.keys() & _MESSAGE_FIELDS else None

    @classmethod
    def find_all(cls, line: Line) -> list[DroppedMessage]:
        """Like `from_line`, for a line that may be a batch. Lenient parsing finds ids anywhere."""
        if isinstance(line, bytes) and len(line) > MAX_VALUES:
            with contextlib.suppress(MemoryError):
                if messages := list(filter(None, map(cls.from_value, iter_envelopes(line)))):
                    return messages
        elif isinstance(line, bytes):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(_truncate_nesting(line).decode("utf-8-sig", "replace"), strict=False)
                return list(filter(None, map(cls.from_value, value if type(value) is list else [value])))
        return list(filter(None, [cls.from_line(line)]))

    @classmethod
    def from_limit_error(cls, line: bytes, error: ValueError) -> list[DroppedMessage]:
        """The messages of a line that exceeds a parse limit, or one with `id` None if none has an id."""
        return [message._replace(cause=str(error)) for message in cls.find_all(line) or [cls()]]


def _truncate_nesting(line: bytes) -> bytes:
    """Replace each container below the second level with 0, to stay within the parser's depth limit."""
    parts, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(line):
        if token[1] and (depth := depth + 1) == 3:
            parts.append(line[start : token.start()] + b"0")
        elif token[2] and (depth := depth - 1) == 2:
            start = token.end()
    return b"".join([*parts, line[start:]])


def _extract_edge_fields(head: bytes, tail: bytes) -> dict[bytes, bytes]:
    """The top-level fields in the `head` and `tail` of a message. A container has an empty value."""
    head_match = _HEAD.match(head)
    tail_match = head_match and _TAIL.search(tail)
    # Append a comma, because a match excludes the delimiter after its last value.
    fields = b",".join([*(part[0] for part in (tail_match, head_match) if part), b""])
    return dict(re.findall(_FIELD, fields))


Line = bytes | DroppedMessage


class LineSplitter:
    """Splits chunks of at most `max_bytes` into lines, without the LF."""

    def __init__(self, max_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()  # the incomplete line, or only its tail if it is too long
        self._dropped_head: bytes | None = None
        self._has_reported = False

    def feed(self, chunk: bytes) -> list[Line]:
        # `in` uses memchr, which is much faster than `split` on a chunk in the middle of a long line.
        segments = chunk.split(b"\n") if b"\n" in chunk else [chunk]
        partial_line = segments.pop()
        lines: list[Line] = []
        if segments and self._buffer:
            lines += self._append_data(segments.pop(0)) + self.finish()
        lines += segments
        if partial_line:
            lines += self._append_data(partial_line)
        return lines

    def finish(self) -> list[Line]:
        """Terminate the buffered line and return it, unless it is empty or was already reported."""
        line, head, has_reported = self._buffer.take_bytes(), self._dropped_head, self._has_reported
        self._buffer, self._dropped_head, self._has_reported = bytearray(), None, False
        if head is None:
            return [line] if line else []
        return [] if has_reported else [DroppedMessage.from_edges(head, line)]

    def _append_data(self, data: bytes) -> list[Line]:
        """Buffer `data`. Report an oversized line immediately, unless its tail may still contain the id."""
        self._buffer += data
        reports: list[Line] = []
        if self._dropped_head is None:
            if len(self._buffer) <= self._max_bytes:
                return reports
            self._dropped_head = bytes(self._buffer[:_EDGE_BYTES])
            dropped = DroppedMessage.from_edges(self._dropped_head, b"")
            if dropped.id is not None or not _HEAD.match(self._dropped_head):
                reports, self._has_reported = [dropped], True
        self._buffer = self._buffer[-_EDGE_BYTES:]
        return reports
