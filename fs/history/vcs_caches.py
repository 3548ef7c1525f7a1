"""The parts of Mercurial's and Jujutsu's metadata that even read-only commands rewrite.

A difference in them is not a change. Otherwise `hg status` or `jj log` would make an undo require force.
"""

import io
import re
import struct
from collections.abc import Callable

from acp_server.fs.history.history_limits import MIB
from acp_server.fs.history.trees import FILE, TreeNode, TreeStore, is_directory

_CACHE_PATH = re.compile(r"/\.hg/(?:w?cache(?:/|\Z)|blackbox\.log\Z)")
_MAX_PARSED_BYTES = 64 * MIB

_DIRSTATE_PARENTS_BYTES = 40
_DIRSTATE_ENTRY = struct.Struct(">ciiiI")  # state, mode, size, mtime, length of the name
_FROM_SECOND_PARENT = -2  # as a size

_VARINT, _LENGTH_DELIMITED = 0, 2  # protobuf wire types
_FILE_STATES_FIELD = 2


def is_equivalent(tree_store: TreeStore, path: str, first: TreeNode | None, second: TreeNode | None) -> bool:
    """Whether two versions of the metadata at `path` differ at most in cached data."""
    return all(
        _is_cache_difference(tree_store, *difference)
        for difference in tree_store.iter_differences(path, first, second)
    )


def _is_cache_difference(
    tree_store: TreeStore, path: str, first: TreeNode | None, second: TreeNode | None
) -> bool:
    if _CACHE_PATH.search(path):
        return True
    if not (first and second and first.mode == second.mode):
        return False
    if is_directory(first) and is_directory(second):
        return True
    parse = next((parse for suffix, parse in _PARSERS.items() if path.endswith(suffix)), None)
    if parse is None or any(
        node.kind != FILE or node.exclusion_reason or node.size > _MAX_PARSED_BYTES
        for node in (first, second)
    ):
        return False
    try:
        return parse(tree_store.objects.read(first.digest)) == parse(tree_store.objects.read(second.digest))
    except ValueError:
        return False


def _parse_dirstate(data: bytes) -> object:
    """Return the parents and tracked paths of a Mercurial dirstate, without its stat cache."""
    if data.startswith(b"dirstate-v2"):
        raise ValueError("Unsupported dirstate version")
    stream, entries = io.BytesIO(data), set()
    parents = _read_exactly(stream, _DIRSTATE_PARENTS_BYTES)
    while stream.tell() < len(data):
        state, _, size, _, name_length = _DIRSTATE_ENTRY.unpack(_read_exactly(stream, _DIRSTATE_ENTRY.size))
        entries.add((state, size == _FROM_SECOND_PARENT, _read_exactly(stream, name_length)))
    return parents, entries


def _parse_tree_state(data: bytes) -> object:
    """Return the fields of Jujutsu's protobuf message `TreeState`, without its stat cache."""
    stream, fields = io.BytesIO(data), []
    while stream.tell() < len(data):
        field_number, wire_type = divmod(_read_varint(stream), 8)
        if wire_type not in (_VARINT, _LENGTH_DELIMITED):
            raise ValueError(f"Unexpected wire type {wire_type}")
        value = _read_varint(stream)
        payload = _read_exactly(stream, value) if wire_type == _LENGTH_DELIMITED else b""
        if field_number != _FILE_STATES_FIELD:
            fields.append((field_number, value, payload))
    return fields


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 63, 7):
        byte = _read_exactly(stream, 1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("Varint exceeds 63 bits")


def _read_exactly(stream: io.BytesIO, byte_count: int) -> bytes:
    data = stream.read(byte_count)
    if len(data) < byte_count:
        raise ValueError(f"Expected {byte_count} bytes, got {len(data)}")
    return data


_PARSERS: dict[str, Callable[[bytes], object]] = {
    "/.hg/dirstate": _parse_dirstate,
    "/.jj/working_copy/tree_state": _parse_tree_state,
}
