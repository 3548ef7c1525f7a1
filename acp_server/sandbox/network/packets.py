"""Parse a captured TCP SYN, and encode the packets that release or reject it. No I/O."""

import socket
import struct
from ipaddress import ip_address
from typing import NamedTuple

from acp_server.hosts import Destination

MAX_SYN_BYTES = 120  # IPv4 and TCP headers, each with all options

_TCP_HEADER = struct.Struct("!HHIIBBHHH")
_SYN, _RST, _ACK = 0x02, 0x04, 0x10
_IPV4_HEADER_BYTES, _IPV6_HEADER_BYTES = 20, 40
_HOP_LIMIT = 64


class Syn(NamedTuple):
    source_address: bytes
    destination_address: bytes
    header: bytes  # of TCP, with its options

    @classmethod
    def parse(cls, packet: bytes) -> Syn | None:
        """Return None unless the IP packet starts a TCP connection."""
        if len(packet) < _IPV4_HEADER_BYTES:
            return None
        if packet[0] >> 4 == 4:
            protocol, addresses, offset = packet[9], (packet[12:16], packet[16:20]), (packet[0] & 0xF) * 4
        else:
            protocol, addresses, offset = packet[6], (packet[8:24], packet[24:40]), _IPV6_HEADER_BYTES
        segment = packet[offset:]
        if protocol != socket.IPPROTO_TCP or len(segment) < _TCP_HEADER.size:
            return None
        header_length, flags = (segment[12] >> 4) * 4, segment[13] & (_SYN | _RST | _ACK)
        if flags != _SYN or not _TCP_HEADER.size <= header_length <= len(segment):
            return None
        # Data sent with TCP Fast Open is omitted. The client retransmits it after the handshake.
        return cls(*addresses, segment[:header_length])

    @property
    def source(self) -> Destination:
        return Destination(str(ip_address(self.source_address)), int.from_bytes(self.header[:2]))

    @property
    def destination(self) -> Destination:
        return Destination(str(ip_address(self.destination_address)), int.from_bytes(self.header[2:4]))

    @property
    def connection_id(self) -> bytes:
        """The addresses, ports and initial sequence number, which a retransmission repeats."""
        return self.source_address + self.destination_address + self.header[:8]

    def encode(self) -> bytes:
        return _encode_packet(self.source_address, self.destination_address, self.header)

    def encode_reset(self) -> bytes:
        """The response of a closed port (RFC 9293, 3.10.7.1)."""
        source_port, destination_port, sequence_number, *_ = _TCP_HEADER.unpack_from(self.header)
        acknowledgment, data_offset = (sequence_number + 1) % 2**32, _TCP_HEADER.size // 4 << 4
        header = _TCP_HEADER.pack(
            destination_port, source_port, 0, acknowledgment, data_offset, _RST | _ACK, 0, 0, 0
        )
        return _encode_packet(self.destination_address, self.source_address, header)


def _encode_packet(source: bytes, destination: bytes, tcp_header: bytes) -> bytes:
    """The TCP checksum is always computed, since a packet captured on loopback has an incomplete one."""
    length, before, after = len(tcp_header), tcp_header[:16], tcp_header[18:]
    # The ones' complement sum of 16-bit words is their concatenation modulo 0xFFFF (RFC 1071).
    total = int.from_bytes(source + destination + before + after) + socket.IPPROTO_TCP + length
    if len(source) == 4:  # the kernel fills in the total length and the header checksum
        ip_header = struct.pack("!B7xBB2x", 0x45, _HOP_LIMIT, socket.IPPROTO_TCP)
    else:
        ip_header = struct.pack("!B3xHBB", 0x60, length, socket.IPPROTO_TCP, _HOP_LIMIT)
    return ip_header + source + destination + before + (-total % 0xFFFF).to_bytes(2) + after
