"""Classify local and private addresses, where servers often trust any client that can connect."""

import contextlib
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple

from acp_server.hosts import is_address

_LOCAL_SCOPE = "this machine"
_PRIVATE_SCOPE = "a private network"

# From IANA's special-purpose registries. `ipaddress`'s `is_private` varies between Python releases.
_RANGES_BY_SCOPE = {
    _LOCAL_SCOPE: "0.0.0.0/8 127.0.0.0/8 ::/127",
    "the local link, where clouds keep credentials": "169.254.0.0/16 168.63.129.16/32 fe80::/10",
    _PRIVATE_SCOPE: "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.0.0.0/24 192.168.0.0/16 198.18.0.0/15 "
    "224.0.0.0/3 64:ff9b:1::/48 100::/63 2001:2::/48 5f00::/16 fc00::/7 fec0::/10 ff00::/8",
}
_NETWORK_SCOPES = [
    (ip_network(cidr), scope) for scope, ranges in _RANGES_BY_SCOPE.items() for cidr in ranges.split()
]
# IPv4-compatible, IPv4-mapped, IPv4-translated and NAT64 addresses embed IPv4 in their last 32 bits.
_IPV4_EMBEDDING_NETWORKS = [
    ip_network(f"{prefix}/96") for prefix in ("::", "::ffff:0:0", "::ffff:0:0:0", "64:ff9b::")
]


class PrivateAddress(NamedTuple):
    address: str
    scope: str

    def __str__(self) -> str:
        return f"{self.address}, on {self.scope}"


def get_address_family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def get_static_addresses(host: str) -> list[str]:
    """Return the addresses of an IP literal or of `localhost` (RFC 6761), and [] for any other `host`."""
    if host.rpartition(".")[2] == "localhost":
        return ["127.0.0.1", "::1"]
    return [host] if is_address(host) else []


def is_loopback(address: str) -> bool:
    parsed = ip_address(address)
    return parsed.is_loopback or parsed.is_unspecified


def find_private_address(addresses: list[str]) -> PrivateAddress | None:
    for address in addresses:
        if scope := get_address_scope(ip_address(address)) or _probe_address_scope(address):
            return PrivateAddress(address, scope)
    return None


def get_address_scope(address: IPv4Address | IPv6Address) -> str | None:
    """Return the scope of the private range that contains `address` or an IPv4 address embedded in it."""
    candidates = [address]
    if isinstance(address, IPv6Address):
        candidates += filter(None, [address.sixtofour, *(address.teredo or ())])
        if any(address in network for network in _IPV4_EMBEDDING_NETWORKS):
            candidates.append(IPv4Address(address.packed[-4:]))
    return next(
        (scope for candidate in candidates for network, scope in _NETWORK_SCOPES if candidate in network),
        None,
    )


def _probe_address_scope(address: str) -> str | None:
    """Detect a public `address` that is on this machine or its IPv6 subnet. No packet is sent."""
    with contextlib.suppress(OSError), socket.socket(get_address_family(address), socket.SOCK_DGRAM) as probe:
        with contextlib.suppress(OSError):
            probe.bind((address, 0))
            return _LOCAL_SCOPE
        if probe.family == socket.AF_INET6:  # devices on a home LAN have public addresses in one /64
            probe.connect((address, 1))
            if ip_address(address) in ip_network((probe.getsockname()[0], 64), strict=False):
                return _PRIVATE_SCOPE
    return None
