"""Encode netlink messages, and send them to the kernel. See netlink(7)."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterable

from acp_server.sandbox.namespace import NetworkNamespace

NLM_F_CREATE, NLM_F_APPEND = 0x400, 0x800

_NLM_F_REQUEST, _NLA_F_NESTED = 0x1, 0x8000
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence number, port ID
_MAX_RESPONSE_BYTES = 8192


def encode_attribute(attribute_type: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), attribute_type) + value + bytes(-len(value) % 4)


def encode_nested(attribute_type: int, *attributes: bytes) -> bytes:
    return encode_attribute(attribute_type | _NLA_F_NESTED, b"".join(attributes))


def encode_message(message_type: int, flags: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _HEADER.pack(_HEADER.size + len(body), message_type, _NLM_F_REQUEST | flags, 0, 0) + body


def send_messages(namespace: NetworkNamespace, protocol: int, messages: Iterable[bytes]) -> None:
    """Raise OSError for the first message that the kernel rejects."""
    with namespace.create_socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as channel:
        channel.send(b"".join(messages))
        # The kernel processes the messages within `send`. Without NLM_F_ACK, it responds only with errors.
        with contextlib.suppress(BlockingIOError):
            response = channel.recv(_MAX_RESPONSE_BYTES, socket.MSG_DONTWAIT)
            error_number = -struct.unpack_from("=i", response, _HEADER.size)[0]
            raise OSError(error_number, os.strerror(error_number))
