"""The routes and nftables rules that intercept TCP connections to external addresses.

External addresses are routed to the loopback interface, where a SYN is tagged with `HELD_MARK` and dropped.
A SYN that is sent again with `RELEASED_MARK` is redirected to the gateway. The namespace has no other
interface, so these rules only add a path to the proxy: isolation does not depend on them.

Constants are from linux/rtnetlink.h, linux/netfilter.h and linux/netfilter/nf_tables.h.
"""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from acp_server.sandbox.namespace import NetworkNamespace
from acp_server.sandbox.network.netlink import (
    NLM_F_APPEND,
    NLM_F_CREATE,
    encode_attribute,
    encode_message,
    encode_nested,
    send_messages,
)

HELD_MARK, RELEASED_MARK = 1, 2


class _FamilyConfig(NamedTuple):
    destination_offset: int  # in the IP header
    local_prefix: bytes  # of the sandbox's own addresses
    # With AI_ADDRCONFIG, glibc resolves no name for a family whose only address is 127.0.0.1 or ::1.
    extra_address: str
    scope: int
    route_type: int


_LOOPBACK_INDEX = 1
_RTM_NEWADDR, _RTM_NEWROUTE = 20, 24
_IFA_LOCAL, _IFA_F_NODAD, _RTA_OIF = 2, 0x2, 4
_RT_TABLE_MAIN, _RTPROT_BOOT, _RTN_UNICAST, _RTN_LOCAL = 254, 3, 1, 2
_RT_SCOPE_UNIVERSE, _RT_SCOPE_HOST = 0, 254

_FAMILIES = {
    # A local route would let programs bind any IPv4 address. In IPv6, a unicast route to loopback rejects.
    socket.AF_INET: _FamilyConfig(16, b"\x7f", "127.0.0.2", _RT_SCOPE_HOST, _RTN_UNICAST),
    socket.AF_INET6: _FamilyConfig(24, bytes(15), "::2", _RT_SCOPE_UNIVERSE, _RTN_LOCAL),
}

_NETLINK_NETFILTER, _NFNL_SUBSYS_NFTABLES = 12, 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE = 0, 3, 6
_HOOK_PREROUTING, _HOOK_OUTPUT = 0, 3
_PRIORITY_RAW, _PRIORITY_DNAT = -300, -100  # before and after connection tracking
_VERDICT_REGISTER, _REGISTER = 0, 1
_DROP, _ACCEPT = 0, 1
_EQUAL, _NOT_EQUAL = 0, 1
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_META_MARK, _META_L4PROTO = 3, 16
_TCP_FLAGS_OFFSET, _TCP_SYN = 13, 0x02


def install_redirect(namespace: NetworkNamespace, family: socket.AddressFamily, listener_port: int) -> None:
    """Raises OSError. The routes come last, so after a failure external addresses stay unreachable."""
    batch_header = struct.pack("!BBH", socket.AF_UNSPEC, 0, _NFNL_SUBSYS_NFTABLES)
    batch = [
        encode_message(_BATCH_BEGIN, 0, batch_header),
        *_encode_table(family, listener_port),
        encode_message(_BATCH_END, 0, batch_header),
    ]
    send_messages(namespace, _NETLINK_NETFILTER, batch)
    send_messages(namespace, socket.NETLINK_ROUTE, _encode_routes(family))


def _encode_routes(family: socket.AddressFamily) -> Iterator[bytes]:
    config = _FAMILIES[family]
    address = socket.inet_pton(family, config.extra_address)
    header = struct.pack("=BBBBI", family, 8 * len(address), _IFA_F_NODAD, config.scope, _LOOPBACK_INDEX)
    yield encode_message(_RTM_NEWADDR, NLM_F_CREATE, header, encode_attribute(_IFA_LOCAL, address))
    header = struct.pack("=B3xBBBB4x", family, _RT_TABLE_MAIN, _RTPROT_BOOT, config.scope, config.route_type)
    interface = encode_attribute(_RTA_OIF, struct.pack("=I", _LOOPBACK_INDEX))
    yield encode_message(_RTM_NEWROUTE, NLM_F_CREATE, header, interface)


def _encode_table(family: socket.AddressFamily, listener_port: int) -> Iterator[bytes]:
    config, port = _FAMILIES[family], listener_port.to_bytes(2)
    is_external = _match_payload(_NETWORK_HEADER, config.destination_offset, config.local_prefix, _NOT_EQUAL)
    is_tcp = _match_meta(_META_L4PROTO, bytes([socket.IPPROTO_TCP]))
    is_released = _match_meta(_META_MARK, struct.pack("=I", RELEASED_MARK))
    is_from_listener = _match_payload(_TRANSPORT_HEADER, 0, port)
    has_syn_flag = _match_tcp_flag(_TCP_SYN)
    accept, drop, skip_tracking = _set_verdict(_ACCEPT), _set_verdict(_DROP), _encode_expression("notrack")
    set_held_mark = _load_value(struct.pack("=I", HELD_MARK)) + _encode_expression(
        "meta", _encode_integer(2, _META_MARK), _encode_integer(3, _REGISTER)
    )
    redirect = _load_value(port) + _encode_expression("redir", _encode_integer(1, _REGISTER))
    chains = {
        ("classify", "filter", _HOOK_OUTPUT, _PRIORITY_RAW): [
            is_released + accept,
            is_external + is_tcp + has_syn_flag + set_held_mark + skip_tracking + accept,
            is_external + is_tcp + accept,
            is_external + drop,  # so that sending a datagram fails at once
            is_tcp + is_from_listener + accept,
            skip_tracking,  # traffic between the agent's own processes must not fill the conntrack table
        ],
        ("redirect", "nat", _HOOK_OUTPUT, _PRIORITY_DNAT): [is_released + is_tcp + redirect],
        # A packet that was not redirected would reach the agent's own server on 0.0.0.0.
        ("hold", "filter", _HOOK_PREROUTING, _PRIORITY_RAW): [is_external + drop],
    }

    def encode_command(command: int, *attributes: bytes) -> bytes:
        message_type, header = _NFNL_SUBSYS_NFTABLES << 8 | command, struct.pack("B3x", family)
        table = _encode_string(1, "acp-server")
        return encode_message(message_type, NLM_F_CREATE | NLM_F_APPEND, header, table, *attributes)

    yield encode_command(_NEW_TABLE)
    for (name, chain_type, hook_number, priority), rules in chains.items():
        hook = encode_nested(4, _encode_integer(1, hook_number), _encode_integer(2, priority))
        yield encode_command(_NEW_CHAIN, _encode_string(3, name), hook, _encode_string(7, chain_type))
        for expressions in rules:
            yield encode_command(_NEW_RULE, _encode_string(2, name), encode_nested(4, expressions))


def _match_meta(key: int, value: bytes) -> bytes:
    load = _encode_expression("meta", _encode_integer(1, _REGISTER), _encode_integer(2, key))
    return load + _compare_register(_EQUAL, value)


def _match_payload(header: int, offset: int, value: bytes, operator: int = _EQUAL) -> bytes:
    return _load_payload(header, offset, len(value)) + _compare_register(operator, value)


def _match_tcp_flag(flag: int) -> bytes:
    registers_and_length = _encode_integers(_REGISTER, _REGISTER, 1)
    mask = _encode_expression(
        "bitwise", registers_and_length, _encode_value(4, bytes([flag])), _encode_value(5, b"\0")
    )
    return (
        _load_payload(_TRANSPORT_HEADER, _TCP_FLAGS_OFFSET, 1) + mask + _compare_register(_NOT_EQUAL, b"\0")
    )


def _load_payload(header: int, offset: int, length: int) -> bytes:
    return _encode_expression("payload", _encode_integers(_REGISTER, header, offset, length))


def _load_value(value: bytes) -> bytes:
    return _encode_expression("immediate", _encode_integer(1, _REGISTER), _encode_value(2, value))


def _compare_register(operator: int, value: bytes) -> bytes:
    return _encode_expression("cmp", _encode_integers(_REGISTER, operator), _encode_value(3, value))


def _set_verdict(code: int) -> bytes:
    verdict = encode_nested(2, encode_nested(2, _encode_integer(1, code)))
    return _encode_expression("immediate", _encode_integer(1, _VERDICT_REGISTER), verdict)


def _encode_expression(name: str, *attributes: bytes) -> bytes:
    return encode_nested(1, _encode_string(1, name), encode_nested(2, *attributes))


def _encode_value(attribute_type: int, value: bytes) -> bytes:
    return encode_nested(attribute_type, encode_attribute(1, value))


def _encode_integers(*values: int) -> bytes:
    """Attributes of the types 1, 2, 3 and so on."""
    return b"".join(_encode_integer(*attribute) for attribute in enumerate(values, start=1))


def _encode_integer(attribute_type: int, value: int) -> bytes:
    return encode_attribute(attribute_type, value.to_bytes(4, signed=True))


def _encode_string(attribute_type: int, value: str) -> bytes:
    return encode_attribute(attribute_type, value.encode() + b"\0")
