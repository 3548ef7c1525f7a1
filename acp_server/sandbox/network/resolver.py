"""A stub resolver (RFC 1035) that assigns each name a synthetic IPv4 address. No I/O.

It never forwards a query, since a lookup can exfiltrate data. The policy applies when a program connects to
the address, and only an allowed name is then resolved outside.
"""

import itertools
import struct
from collections import OrderedDict
from ipaddress import IPv4Network, ip_address

from acp_server.hosts import Destination, HostError, is_address
from acp_server.sandbox.network import limits
from acp_server.sandbox.network.addresses import get_static_addresses

_SYNTHETIC_NETWORK = IPv4Network("198.18.0.0/15")  # reserved for benchmarks (RFC 2544)
_HEADER = struct.Struct("!HHHHHH")  # ID, flags, and the record count of each section
_RESPONSE, _OPCODE_MASK, _RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x8000, 0x7800, 0x0100, 0x0080
_NO_ERROR, _FORMAT_ERROR, _NAME_ERROR, _NOT_IMPLEMENTED, _REFUSED = 0, 1, 3, 4, 5
_ADDRESS_BYTES_BY_TYPE = {b"\0\x01\0\x01": 4, b"\0\x1c\0\x01": 16}  # A and AAAA, in class IN
_QUESTION_NAME_POINTER = b"\xc0\x0c"
_MAX_LABEL_BYTES, _MAX_NAME_BYTES = 63, 255
_TTL_SECONDS = 60


class NameTable:
    """Retains the `max_size` most recently used names. An evicted name's address is reused last."""

    def __init__(self, max_size: int = limits.MAX_NAMES) -> None:
        self._max_size = max_size
        self._addresses: OrderedDict[str, str] = OrderedDict()
        self._names: dict[str, str] = {}
        host_count = _SYNTHETIC_NETWORK.num_addresses - 2
        self._candidates = (str(_SYNTHETIC_NETWORK[1 + index % host_count]) for index in itertools.count())

    def assign_address(self, name: str) -> str:
        if name not in self._addresses:
            if len(self._addresses) >= self._max_size:
                del self._names[self._addresses.popitem(last=False)[1]]
            address = next(candidate for candidate in self._candidates if candidate not in self._names)
            self._addresses[name], self._names[address] = address, name
        self._addresses.move_to_end(name)
        return self._addresses[name]

    def restore_name(self, destination: Destination) -> Destination:
        """Replace a synthetic address with its name. Any other `destination` is returned unchanged."""
        if not (name := self._names.get(destination.host)):
            return destination
        self._addresses.move_to_end(name)
        return Destination(name, destination.port)


def build_response(query: bytes, names: NameTable | None) -> bytes | None:
    """Return None for a message that gets no response. If `names` is None, only localhost resolves."""
    if len(query) < _HEADER.size:
        return None
    query_id, flags, question_count, *_ = _HEADER.unpack_from(query)
    if flags & _RESPONSE:
        return None
    question, records = b"", list[bytes]()
    if flags & _OPCODE_MASK:
        code = _NOT_IMPLEMENTED
    elif question_count != 1 or not (parsed := _parse_question(query[_HEADER.size :])):
        code = _FORMAT_ERROR
    else:
        labels, question = parsed
        code, addresses = _resolve_labels(labels, names)
        type_and_class = question[-4:]
        records = [
            _QUESTION_NAME_POINTER + type_and_class + struct.pack("!IH", _TTL_SECONDS, len(packed)) + packed
            for packed in (ip_address(address).packed for address in addresses)
            if len(packed) == _ADDRESS_BYTES_BY_TYPE.get(type_and_class)
        ]
    flags = _RESPONSE | _RECURSION_AVAILABLE | flags & (_OPCODE_MASK | _RECURSION_DESIRED) | code
    return _HEADER.pack(query_id, flags, bool(question), len(records), 0, 0) + question + b"".join(records)


def _parse_question(section: bytes) -> tuple[list[bytes], bytes] | None:
    """Return the name's labels and the encoded question, or None if it is malformed."""
    labels, offset = list[bytes](), 0
    while offset < min(len(section), _MAX_NAME_BYTES) and (length := section[offset]) <= _MAX_LABEL_BYTES:
        if not length:
            end = offset + 5  # the root label, the type and the class
            return (labels, section[:end]) if end <= len(section) else None
        labels.append(section[offset + 1 : offset + 1 + length])
        offset += 1 + length
    return None


def _resolve_labels(labels: list[bytes], names: NameTable | None) -> tuple[int, list[str]]:
    """Return the response code and the addresses."""
    if any(b"." in label or b":" in label or not label.isascii() for label in labels):
        return _NAME_ERROR, []
    try:
        name = Destination.parse(b".".join(labels).decode(), default_port=1).host
    except HostError:
        return _NAME_ERROR, []
    # Test suites expect a lookup under .invalid to fail (RFC 6761, 6.4).
    if is_address(name) or f".{name}".endswith((".in-addr.arpa", ".ip6.arpa", ".invalid")):
        return _NAME_ERROR, []
    if addresses := get_static_addresses(name):
        return _NO_ERROR, addresses
    return (_NO_ERROR, [names.assign_address(name)]) if names else (_REFUSED, [])
