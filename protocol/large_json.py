"""Parse and encode large JSON messages in memory proportional to their size.

A parsed value takes up to 100 bytes however short its text. orjson also reserves about 12 times its input
to parse and 8 times a string to encode, and crashes if the latter reservation fails. So a large message is
first scanned through a mask: a copy with NUL in place of each byte inside a string. If it has too many
values, the containers that we only forward stay unparsed, as `RawJson`.
"""

import codecs
import io
import itertools
import json
import operator
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import orjson

MAX_VALUES = 500_000  # parsed from one message; keys count too
MAX_DEPTH = 1024  # as in orjson
_MAX_ORJSON_BYTES = 8 * 1024 * 1024
_MIN_RAW_VALUES = 1000
_CHUNK_BYTES = 128 * 1024
_MAX_ENVELOPE_VALUE_BYTES = 1024

# Containers that are always parsed, by opening bracket and key. An unparsed container appears absent to the
# code that reads it, so this must list every container that is validated or rewritten.
_INSPECTED_KEYS = {
    b"{": {"params", "result", "error", "_meta", "update", "toolCall", "arguments"}
    | {"capabilities", "clientCapabilities"},
    b"[": {"prompt", "additionalDirectories", "availableCommands", "authMethods", "options"}
    | {"edits", "paths"},
}
_ENVELOPE_KEYS = {"jsonrpc", "id", "method", "params", "result", "error"}

_NON_SEPARATORS = bytes(set(range(256)) - set(b"[{,:"))  # one separator precedes each value or key
_NON_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_DELTAS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
_CLOSING_BRACKETS = bytes.maketrans(b"[{", b"]}")

# Compiled on first use. The first three apply to a mask.
_STRING = rb'("\0*+")([ \t\r\n]*+:)?'  # the match is replaced, so it must take only JSON's white space
_CONTAINER = rb'(?:("\0*+")\s*+:\s*+)?([\[{])'
_MEMBER = rb'([{,])\s*+("\0*+")\s*+:\s*+("\0*+"|[-+.\w]*+)'
_VALID_STRINGS = rb'(?:[^"]*+"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+")*+[^"]*+'
# Splits no escape, surrogate pair or UTF-8 sequence.
_STRING_CHUNK = (
    rb"(?s)(?:[^\\]{1,512}+[\x80-\xbf]{0,3}+|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u\w{4}|\\.){1,512}+"
)

type Span = tuple[int, int]


class ParseLimitError(ValueError):
    """The message may be valid JSON, but takes too much memory to parse."""


class RawJson:
    """A valid array or object that was left unparsed."""

    def __init__(self, data: memoryview, depth: int) -> None:
        self.data, self.depth = data, depth


def is_large(data: bytes) -> bool:
    """Whether `data` needs `parse_large`. This also counts separators inside strings, which is faster."""
    if len(data) <= MAX_VALUES:
        return False
    return len(data) > _MAX_ORJSON_BYTES or len(data.translate(None, _NON_SEPARATORS)) > MAX_VALUES


def has_too_many_values(data: bytes) -> bool:
    return is_large(data) and _count_values(_mask_strings(data), 0, len(data)) > MAX_VALUES


def parse_large(data: bytes, *, allow_raw: bool = True) -> Any:
    """Raises `ValueError` for invalid JSON, which is a `ParseLimitError` if a limit was exceeded."""
    try:
        skeleton, parts = _build_skeleton(data, allow_raw)
        values = [part if isinstance(part, RawJson) else _parse_string(data, *part) for part in parts]
        # In the skeleton, the placeholder of a value is NaN, and that of a key is its index in `parts`.
        keys = {index: values[index] for index in map(int, re.findall(r'"(\d+)"', skeleton))}
        remaining = (value for index, value in enumerate(values) if index not in keys)
        return json.loads(
            skeleton,
            parse_constant=lambda _: next(remaining),
            object_pairs_hook=lambda pairs: {keys[int(index)]: value for index, value in pairs},
        )
    except RecursionError:
        raise ValueError("nested too deeply") from None
    except MemoryError:
        raise ParseLimitError(f"Not enough memory to parse a message of {len(data)} bytes") from None


def iter_envelopes(data: bytes) -> Iterator[dict[str, Any]]:
    """The JSON-RPC members of each message in `data`, which may be invalid. A long value becomes None."""
    mask = _mask_strings(data)
    deltas, search = mask.translate(_DEPTH_DELTAS), re.compile(_MEMBER).search
    envelope: dict[str, Any] = {}
    position = 0
    for _ in range(MAX_VALUES if re.match(rb"[\s\[]*+\{", mask) else 0):
        if not (member := search(mask, position)):
            break
        if member[1] == b"{" and envelope:
            yield envelope
            envelope = {}
        if (key := _parse_short_value(data, *member.span(2))) in _ENVELOPE_KEYS:
            envelope[key] = _parse_short_value(data, *member.span(3))
        position = member.end()
        if mask.startswith((b"[", b"{"), position):
            position = _find_container_end(deltas, position)
    if envelope:
        yield envelope


def is_safe_for_orjson(value: Any) -> bool:
    """Whether the strings of `value` are short enough for orjson to encode under an address space limit."""
    pending, length = [value], 0
    for item in pending:
        if type(item) is str:
            length += len(item)
        elif type(item) is dict:
            pending += item
            pending += item.values()
        elif type(item) is list:
            pending += item
    return length <= _MAX_ORJSON_BYTES // 4  # a character takes up to four bytes


def encode_incrementally(value: Any) -> bytes:
    """Also encodes what orjson rejects: `RawJson`, lone surrogates, long integers and deep nesting."""
    output, stack = io.BytesIO(), [value]  # the stack holds values, and punctuation as bytes
    while stack:
        item = stack.pop()
        if type(item) is dict:
            parts = [part for key, member in item.items() for part in (b",", key, b":", member)]
            stack += reversed([b"{", *parts[1:], b"}"])
        elif type(item) in (list, tuple):
            parts = [part for element in item for part in (b",", element)]
            stack += reversed([b"[", *parts[1:], b"]"])
        elif type(item) is str and len(item) > _CHUNK_BYTES:
            output.write(b'"')
            for start in range(0, len(item), _CHUNK_BYTES):
                output.write(_encode_scalar(item[start : start + _CHUNK_BYTES])[1:-1])
            output.write(b'"')
        elif type(item) is RawJson:  # a CR or LF in it is white space, but would end the line
            output.write(bytes(item.data).replace(b"\n", b" ").replace(b"\r", b" "))
        else:
            output.write(item if type(item) is bytes else _encode_scalar(item))
    return output.getvalue()


def _encode_scalar(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def _mask_strings(data: bytes) -> bytes:
    mask, is_in_string = io.BytesIO(), False
    if data.startswith(codecs.BOM_UTF8):
        mask.write(b"   ")
    while (start := mask.tell()) < len(data):
        chunk = data[start : start + _CHUNK_BYTES]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            chunk = chunk.removesuffix(b"\\") or chunk  # the next chunk gets the whole escape
        parts = chunk.split(b'"')
        strings = slice(not is_in_string, None, 2)
        parts[strings] = map(bytes, map(len, parts[strings]))
        is_in_string ^= len(parts) % 2 == 0
        mask.write(b'"'.join(parts))
    return mask.getvalue()


def _count_values(mask: bytes, start: int, end: int) -> int:
    return sum(mask.count(separator, start, end) for separator in b"[{,:")


def _iter_depths(mask: bytes) -> Iterator[int]:
    """The nesting depth after each bracket."""
    return itertools.accumulate(memoryview(mask.translate(_DEPTH_DELTAS, _NON_BRACKETS)).cast("b"))


def _find_container_end(deltas: bytes, start: int) -> int:
    """The offset after the bracket that closes the one at `start`, or else the end of the message."""
    try:
        return start + operator.indexOf(itertools.accumulate(memoryview(deltas).cast("b")[start:]), 0) + 1
    except ValueError:
        return len(deltas)


def _build_skeleton(data: bytes, allow_raw: bool) -> tuple[str, list[Span | RawJson]]:
    """The message with placeholders for its strings and unparsed containers, and those parts in order."""
    mask = _mask_strings(data)
    if MAX_DEPTH + 1 in _iter_depths(mask):
        raise ValueError("nested too deeply")
    raw_spans = []
    if (value_count := _count_values(mask, 0, len(mask))) > MAX_VALUES:
        raw_spans = list(_find_raw_spans(data, mask)) if allow_raw else []
        if value_count - sum(_count_values(mask, *span) for span in raw_spans) > MAX_VALUES:
            _raise_value_limit()
    if b"N" in mask or b"I" in mask or mask.count(b'"') % 2:
        raise ValueError("NaN, Infinity or an unterminated string")
    skeleton, position = bytearray(), 0
    parts: list[Span | RawJson] = []
    for raw_start, raw_end in [*raw_spans, (len(mask), len(mask))]:
        for string in re.compile(_STRING).finditer(mask, position, raw_start):
            skeleton += mask[position : string.start()]
            skeleton += b'"%d":' % len(parts) if string[2] else b" NaN "
            parts.append(string.span(1))
            position = string.end()
            if len(parts) > MAX_VALUES:
                raise ValueError("strings without separators")
        skeleton += mask[position:raw_start]
        if raw_start < raw_end:
            skeleton += b" NaN "
            parts.append(_validate_container(data, mask, raw_start, raw_end))
        position = raw_end
    return skeleton.decode("ascii"), parts


def _find_raw_spans(data: bytes, mask: bytes) -> Iterator[Span]:
    deltas, search, position = mask.translate(_DEPTH_DELTAS), re.compile(_CONTAINER).search, 0
    for _ in range(MAX_VALUES):
        if not (container := search(mask, position)):
            return
        start, position = container.span(2)
        has_key = container.start(1) >= 0
        if has_key and _parse_short_value(data, *container.span(1)) not in _INSPECTED_KEYS[container[2]]:
            position = _find_container_end(deltas, start)
            if _count_values(mask, start, position) >= _MIN_RAW_VALUES:
                yield start, position
    _raise_value_limit()


def _raise_value_limit() -> NoReturn:
    raise ParseLimitError(f"The message exceeds the limit of {MAX_VALUES} parsed JSON values")


def _validate_container(data: bytes, mask: bytes, start: int, end: int) -> RawJson:
    """Parse the mask in chunks that end at commas, each completed with the brackets that are open there."""
    if not re.compile(_VALID_STRINGS).fullmatch(data, start, end):
        raise ValueError("invalid escape or control character in a string")
    decoder, view = codecs.getincrementaldecoder("utf-8")(), memoryview(data)[start:end]
    for offset in range(0, len(view), _CHUNK_BYTES):
        decoder.decode(bytes(view[offset : offset + _CHUNK_BYTES]))
    stack, depth = bytearray(), 0
    while start < end:
        comma = mask.find(b",", start + _CHUNK_BYTES, end)
        chunk = mask[start : end if comma < 0 else comma]
        prefix = stack.replace(b"{", b'{"":') + b"0" if stack else b""
        depth = max(depth, len(stack) + max(_iter_depths(chunk), default=0))
        for bracket in chunk.translate(None, _NON_BRACKETS).replace(b"[]", b"").replace(b"{}", b""):
            if bracket in b"[{":
                stack.append(bracket)
            else:
                del stack[-1:]
        suffix = b""
        if comma >= 0:
            suffix = (b",0" if stack.endswith(b"[") else b',"":0') + stack[::-1].translate(_CLOSING_BRACKETS)
        start += len(chunk)
        json.loads(b"".join([prefix, chunk, suffix]).decode("ascii"), strict=False)
    return RawJson(view, depth)


def _parse_string(data: bytes, start: int, end: int) -> str:
    """`start` and `end` include the quotes."""
    if end - start <= _CHUNK_BYTES:
        return str(json.loads(data[start:end].decode()))
    text = ""
    for chunk in re.compile(_STRING_CHUNK).finditer(data, start + 1, end - 1):
        text += json.loads(f'"{chunk[0].decode()}"')  # resizes in place, where a join would hold two copies
    return text


def _parse_short_value(data: bytes, start: int, end: int) -> Any:
    try:
        return json.loads(data[start:end]) if 0 < end - start <= _MAX_ENVELOPE_VALUE_BYTES else None
    except ValueError:
        return None
