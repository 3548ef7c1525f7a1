"""Detect connection attempts to closed loopback ports in the sandbox, to report them to the user.

Such a connection never reaches the proxy. The kernel responds with a TCP reset, and a raw socket receives a
copy of it.
"""

import contextlib
import itertools
import socket
import struct

from acp_server.sandbox.namespace import NetworkNamespace
from acp_server.sandbox.network.addresses import is_loopback
from acp_server.sandbox.network.socket_filter import (
    JUMP_IF_EQUAL,
    LOAD_BYTE,
    LOAD_WORD,
    RETURN,
    attach_filter,
)

_TCP_HEADER_OFFSETS = {socket.AF_INET: 20, socket.AF_INET6: 0}  # only IPv4 has the IP header
_CAPTURE_BYTES = 64
_MAX_BATCH_SIZE = 500
_TCP_LISTEN_STATE = "0A"


class ClosedPortMonitor:
    def __init__(self, namespace: NetworkNamespace) -> None:
        self._raw_sockets: list[socket.socket] = []
        for family, header_offset in _TCP_HEADER_OFFSETS.items():
            with contextlib.suppress(OSError):  # IPv6 and raw sockets are optional: only a notice is lost
                raw_socket = namespace.create_socket(family, socket.SOCK_RAW, socket.IPPROTO_TCP)
                _attach_reset_filter(raw_socket, header_offset)
                raw_socket.setblocking(False)
                self._raw_sockets.append(raw_socket)

    def drain_host_ports(self) -> list[int]:
        """Return the ports refused since the last call that have a listener outside the sandbox.

        On any other port, the agent is probably polling for a server that it started.
        """
        refused_ports = set()
        for raw_socket in self._raw_sockets:
            with contextlib.suppress(BlockingIOError):
                for _ in range(_MAX_BATCH_SIZE):
                    packet, (source_address, *_) = raw_socket.recvfrom(_CAPTURE_BYTES)
                    if is_loopback(source_address):  # the interceptor's resets have external addresses
                        refused_ports.add(
                            struct.unpack_from("!H", packet, _TCP_HEADER_OFFSETS[raw_socket.family])[0]
                        )
        return sorted(refused_ports & _read_host_listening_ports()) if refused_ports else []

    def close(self) -> None:
        while self._raw_sockets:
            self._raw_sockets.pop().close()


def _attach_reset_filter(raw_socket: socket.socket, header_offset: int) -> None:
    """Accept only a closed port's response: RST and ACK with sequence number 0 (RFC 9293, 3.10.7.1)."""
    instructions = [
        (LOAD_BYTE, 0, 0, header_offset + 13),
        (JUMP_IF_EQUAL, 0, 3, 0x14),
        (LOAD_WORD, 0, 0, header_offset + 4),
        (JUMP_IF_EQUAL, 0, 1, 0),
        (RETURN, 0, 0, _CAPTURE_BYTES),
        (RETURN, 0, 0, 0),
    ]
    attach_filter(raw_socket, instructions)


def _read_host_listening_ports() -> set[int]:
    ports: set[int] = set()
    for table_path in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table_path) as lines:
            rows = map(str.split, itertools.islice(lines, 1, None))
            listeners = itertools.takewhile(lambda row: row[3] == _TCP_LISTEN_STATE, rows)  # listed first
            ports.update(int(row[1].rpartition(":")[2], 16) for row in listeners)
    return ports
