"""Encoding of server-sent events, truncated to the size that clients accept."""

import itertools
import time
from typing import Any

from acp_server.protocol.jsonrpc import dumps
from acp_server.protocol.large_json import RawJson

# Qwen's DaemonClient throws once it buffers 16 Mi characters, including the start of the next event.
MAX_EVENT_BYTES = 15 * 1024 * 1024

_TRUNCATION_MARKER = "[cut by acp-server]"
# (max_length, max_depth) arguments for `truncate_value`, tried in order until the event fits.
_TRUNCATION_LEVELS = ((4 * 1024 * 1024, 32), (256 * 1024, 32), (4096, 32), (128, 1))


def encode_event(
    event_type: str, data: Any, event_id: int | None = None, context: dict[str, str] | None = None
) -> bytes:
    """Encode one event. Its `data` field is a single line, since the JSON contains no line breaks."""
    meta = {"serverTimestamp": time.time_ns() // 1_000_000}
    event = {"v": 1, "type": event_type, "data": data, "_meta": meta}
    if event_id is None:
        return b"event: %b\ndata: %b\n\n" % (event_type.encode(), dumps(event))
    event = {"id": event_id, **event, **(context or {})}
    encoded = dumps(event)
    for max_length, max_depth in _TRUNCATION_LEVELS:
        if len(encoded) <= MAX_EVENT_BYTES:
            break
        truncated_fields = {
            "data": truncate_value(data, max_length, max_depth),
            "_meta": meta | {"truncated": True},
        }
        encoded = dumps(event | truncated_fields)
    return b"id: %d\nevent: %b\ndata: %b\n\n" % (event_id, event_type.encode(), encoded)


def truncate_value(value: Any, max_length: int = 4096, max_depth: int = 32) -> Any:
    if type(value) is str:
        return value if len(value) <= max_length else value[:max_length] + _TRUNCATION_MARKER
    if type(value) is RawJson:
        return value if len(value.data) <= max_length and value.depth <= max_depth else _TRUNCATION_MARKER
    if type(value) is list:
        return [
            truncate_value(item, max_length, max_depth - 1)
            for item in value[: max_length if max_depth else 0]
        ]
    if type(value) is dict:
        members = itertools.islice(value.items(), max_length if max_depth else 0)
        return {
            truncate_value(name, max_length): truncate_value(item, max_length, max_depth - 1)
            for name, item in members
        }
    return value
