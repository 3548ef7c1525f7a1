"""Listening sockets: the proxy and forwarded ports inside the sandbox, and published ports outside.

No event loop is needed, so all of them can be open before the agent starts.
"""

import errno
import socket
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from acp_server.hosts import Destination, HostPattern
from acp_server.sandbox.network.addresses import get_address_family, get_static_addresses, is_loopback

SocketFactory = Callable[[socket.AddressFamily], socket.socket]

_NO_IPV6_ERRNOS = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


class GatewayPort(NamedTuple):
    """A `forwarded` port connects to the same loopback port outside, and a `published` one inside."""

    kind: Literal["proxy", "forwarded", "published", "resolver", "redirect"]
    destination: Destination

    @classmethod
    def from_published(cls, port_number: int) -> GatewayPort:
        return cls("published", Destination("localhost", port_number))

    @property
    def addresses(self) -> list[str]:
        return get_static_addresses(self.destination.host)


def select_forwarded_ports(
    patterns: Iterable[HostPattern], reserved_ports: Iterable[int]
) -> list[GatewayPort]:
    """Return a port for each loopback destination in `patterns`, except `reserved_ports`.

    If several patterns cover one address and port, the first takes precedence.
    """
    ports, used_endpoints, reserved_ports = [], set[tuple[str, int]](), set(reserved_ports)
    for pattern in sorted(patterns, key=lambda pattern: pattern.host != "localhost"):
        addresses = get_static_addresses(pattern.host)
        if pattern.is_exact and addresses and all(map(is_loopback, addresses)):
            for port_number in set(pattern.ports) - reserved_ports:
                if used_endpoints.isdisjoint(
                    endpoints := {(_replace_unspecified(address), port_number) for address in addresses}
                ):
                    used_endpoints |= endpoints
                    ports.append(GatewayPort("forwarded", Destination(pattern.host, port_number)))
    return ports


def open_listeners(port: GatewayPort, sandbox_socket_factory: SocketFactory) -> list[socket.socket]:
    """Return a listener for each address of `port`. Raises OSError if the port is in use."""
    listeners = _bind_port(port, socket.socket if port.kind == "published" else sandbox_socket_factory)
    for listener in listeners:
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
    return listeners


def is_bound_in_sandbox(port: GatewayPort, sandbox_socket_factory: SocketFactory) -> bool:
    """Probe with `bind`, which unlike `connect` is invisible to the server."""
    try:
        for probe in _bind_port(port, sandbox_socket_factory):
            probe.close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def _bind_port(port: GatewayPort, socket_factory: SocketFactory) -> list[socket.socket]:
    bound_sockets: list[socket.socket] = []
    for address in port.addresses:
        try:
            bound_sockets.append(
                _create_bound_socket(_replace_unspecified(address), port.destination.port, socket_factory)
            )
        except OSError as error:
            if not (bound_sockets and error.errno in _NO_IPV6_ERRNOS):
                for bound_socket in bound_sockets:
                    bound_socket.close()
                raise
    return bound_sockets


def _create_bound_socket(address: str, port_number: int, socket_factory: SocketFactory) -> socket.socket:
    bound_socket = socket_factory(get_address_family(address))
    try:
        bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound_socket.bind((address, port_number))
    except OSError:
        bound_socket.close()
        raise
    return bound_socket


def _replace_unspecified(address: str) -> str:
    """Map an unspecified `address` to loopback, as `connect` does. Ollama is often set to 0.0.0.0."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
