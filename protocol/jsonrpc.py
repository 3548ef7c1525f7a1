"""Parse, validate and encode JSON-RPC messages, which are represented as plain dicts."""

import json
import re
import resource
from typing import Any, NoReturn

import orjson

from acp_server.protocol.large_json import (
    MAX_VALUES,
    encode_incrementally,
    is_large,
    is_safe_for_orjson,
    parse_large,
)

Message = dict[str, Any]
RequestId = int | float | str | None

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REQUEST_CANCELLED = -32800
RESOURCE_NOT_FOUND = -32002

CANCEL_REQUEST = "$/cancel_request"

MAX_BATCH_MESSAGES = 1000
BATCH_TOO_LONG = f"A batch may contain at most {MAX_BATCH_MESSAGES} messages"

ID_TYPES = (int, str, float, type(None))

# orjson's allocations can fail only under such a limit, so `dumps` measures a value only then.
_IS_ADDRESS_SPACE_LIMITED = any(
    resource.getrlimit(limit)[0] != resource.RLIM_INFINITY
    for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
)


class RpcError(Exception):
    """The error of a JSON-RPC response."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code, self.message, self.data = code, message, data

    @classmethod
    def from_response(cls, response: Message) -> RpcError | None:
        """The error in `response`, or None. A malformed code or message is replaced with a default."""
        if response.get("error") is None:
            return None
        error = get_object(response, "error")
        code = error.get("code")
        code = code if type(code) is int and abs(code) < 2**31 else INTERNAL_ERROR
        message = error.get("message")
        return cls(code, message if type(message) is str else "Unknown error", error.get("data"))


def loads(line: bytes, *, allow_raw: bool = True) -> Any:
    """Parse JSON, or raise ValueError. With `allow_raw`, a large message may contain `RawJson`.

    orjson rejects the lone surrogates that JavaScript agents send when they truncate a string, and rounds
    integers over 64 bits. Both are valid JSON, so those rare lines use the standard parser.
    """
    is_long = len(line) > MAX_VALUES
    if is_long and is_large(line):
        return parse_large(line, allow_raw=allow_raw)
    try:
        value = orjson.loads(line)
        if type(value) is dict:
            if type(value.get("id")) is not float:
                return value
        elif type(value) is not list:
            return value
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg:  # the standard parser's own limit differs between versions of Python
            raise
        value = None
    if is_long:
        del value
        return parse_large(line)
    try:
        return json.loads(line.decode("utf-8-sig"), parse_constant=_reject_constant)
    except RecursionError:
        if value is None:
            raise ValueError("nested too deeply") from None
        return value  # orjson's depth limit is slightly higher


def dumps(value: Any) -> bytes:
    if _IS_ADDRESS_SPACE_LIMITED and not is_safe_for_orjson(value):
        data = encode_incrementally(value)
    else:
        try:
            data = orjson.dumps(value)
        except orjson.JSONEncodeError:
            data = encode_incrementally(value)
    # Some clients treat U+2028 and U+2029 as line ends. A one-byte search is much faster than a three-byte
    # one.
    if 0xE2 in data and (0xA8 in data or 0xA9 in data):
        return data.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    return data


def is_blank(line: bytes) -> bool:
    return not line.removeprefix(b"\xef\xbb\xbf").strip()


def is_batch(line: bytes) -> bool:
    return re.match(rb"(?:\xef\xbb\xbf)?\s*\[", line) is not None


def is_message(value: Any) -> bool:
    """Whether `value` is a well-formed request, notification or response."""
    if type(value) is not dict or value.get("jsonrpc") != "2.0" or type(value.get("id")) not in ID_TYPES:
        return False
    if "method" in value:
        return type(value["method"]) is str
    return "id" in value and ("result" in value or "error" in value)


def get_object(value: Any, *keys: str) -> dict[str, Any]:
    """The object nested under `keys`, or an empty dict if it is missing or has another type."""
    for key in keys:
        value = value.get(key) if type(value) is dict else None
    return value if type(value) is dict else {}


def filter_objects(value: Any) -> list[dict[str, Any]]:
    """The objects in the array `value`. Other items are skipped, as ACP's schema requires."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def build_error_response(request_id: RequestId, code: int, message: str, data: Any = None) -> Message:
    error = {"code": code, "message": message} | ({} if data is None else {"data": data})
    return {"jsonrpc": "2.0", "id": request_id, "error": error}


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
