"""Open an outbound connection: authorize the name, resolve it, authorize its addresses, then connect.

The order is a security requirement. A DNS query can exfiltrate data, so a denied name is never resolved. A
second query could return other addresses, so the connection uses the addresses that were authorized.
"""

import asyncio
import contextlib
import errno
import functools
import os
import socket
from asyncio.staggered import staggered_race
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from acp_server.hosts import Destination
from acp_server.sandbox.network import limits
from acp_server.sandbox.network.addresses import (
    PrivateAddress,
    find_private_address,
    get_address_family,
    get_static_addresses,
)
from acp_server.sandbox.network.errors import ConnectionDeniedError, ProxyError, UpstreamProxyError
from acp_server.sandbox.network.ports import SocketFactory
from acp_server.session.notifier import format_code

if TYPE_CHECKING:
    import anyio

_ATTEMPT_DELAY_SECONDS = 0.25  # RFC 8305
_OPTIONAL_LOOKUP_TIMEOUT_SECONDS = 2.0


class ConnectionPolicy(Protocol):
    async def authorize(self, destination: Destination, private_address: PrivateAddress | None) -> bool:
        """Raise `ConnectionDeniedError` unless `destination` is allowed, at `private_address` if given.

        Return True if it is allowed at any address, including private ones.
        """

    def record_success(self, destination: Destination) -> None: ...

    def record_failure(self, destination: Destination, reason: str) -> None: ...

    def notify_user(self, markdown: str) -> None:
        """Show `markdown` to the user as a notice."""


@contextlib.contextmanager
def record_outcome(destination: Destination, policy: ConnectionPolicy) -> Iterator[None]:
    """Report the result of a connection attempt to `policy`, which records its denials itself."""
    try:
        yield
    except ProxyError as error:
        if not isinstance(error, ConnectionDeniedError):
            policy.record_failure(destination, str(error))
        if isinstance(error, UpstreamProxyError):
            remedy = "Fix the proxy configuration, or start acp-server with `--network open`"
            policy.notify_user(
                f"The agent could not connect through your proxy: {format_code(str(error))}. {remedy}"
            )
        raise
    policy.record_success(destination)


async def resolve_and_authorize(destination: Destination, policy: ConnectionPolicy) -> list[str]:
    addresses = get_static_addresses(destination.host)
    allows_any_address = await policy.authorize(destination, find_private_address(addresses))
    if not addresses:
        addresses = await resolve_host(destination.host)
        if not allows_any_address and (private_address := find_private_address(addresses)):
            await policy.authorize(destination, private_address)
    return addresses


async def authorize_for_upstream(destination: Destination, policy: ConnectionPolicy) -> None:
    """Authorize `destination` for an upstream proxy, which resolves the name itself.

    A failed local lookup is ignored, since a machine behind a proxy often cannot resolve external names.
    """
    addresses = get_static_addresses(destination.host)
    if await policy.authorize(destination, find_private_address(addresses)) or addresses:
        return
    try:
        addresses = await resolve_host(destination.host, _OPTIONAL_LOOKUP_TIMEOUT_SECONDS)
    except ProxyError:
        return
    if private_address := find_private_address(addresses):
        await policy.authorize(destination, private_address)


async def resolve_host(host: str, timeout_seconds: float = limits.CONNECT_TIMEOUT_SECONDS) -> list[str]:
    if addresses := get_static_addresses(host):
        return addresses
    import anyio.to_thread  # slow to import, and many runs resolve no name

    # `loop.getaddrinfo` has two threads, so two stalled lookups would block that of the model's host.
    get_address_info = functools.partial(socket.getaddrinfo, host.encode(), None, type=socket.SOCK_STREAM)
    try:
        async with asyncio.timeout(timeout_seconds):
            address_info = await anyio.to_thread.run_sync(
                get_address_info, abandon_on_cancel=True, limiter=_get_lookup_limiter()
            )
    except OSError as error:
        raise ProxyError(502, f"{host} could not be resolved: {error.strerror or 'timed out'}") from None
    return list(dict.fromkeys(str(entry[4][0]) for entry in address_info))


@functools.cache
def _get_lookup_limiter() -> anyio.CapacityLimiter:
    import anyio

    return anyio.CapacityLimiter(limits.MAX_LOOKUPS)


async def open_connection(
    destination: Destination, addresses: list[str], socket_factory: SocketFactory = socket.socket
) -> socket.socket:
    """Connect to the first of `addresses` that accepts. Raises ProxyError."""
    attempts = [
        functools.partial(_connect_address, address, destination.port, socket_factory)
        for address in addresses
    ]
    try:
        async with asyncio.timeout(limits.CONNECT_TIMEOUT_SECONDS):
            if len(attempts) == 1:
                return await attempts[0]()
            connection, _, errors = await staggered_race(attempts, _ATTEMPT_DELAY_SECONDS)
            if isinstance(connection, socket.socket):
                return connection
            raise errors[0] or OSError()
    except TimeoutError:
        raise ProxyError(504, f"{destination} timed out") from None
    except OSError as error:
        raise ProxyError(
            502, f"{destination} could not be reached: {os.strerror(error.errno or 0)}"
        ) from None


def configure_socket(connection: socket.socket) -> socket.socket:
    connection.setblocking(False)
    # Disable Nagle's algorithm: the original sender has already segmented the data.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


async def _connect_address(address: str, port: int, socket_factory: SocketFactory) -> socket.socket:
    """Avoids `loop.sock_connect`, in which uvloop resolves even an IP literal in a worker thread."""
    connection = socket_factory(get_address_family(address))
    try:
        if (error_number := configure_socket(connection).connect_ex((address, port))) == errno.EINPROGRESS:
            await _wait_until_writable(connection)
            error_number = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if error_number:
            raise OSError(error_number, os.strerror(error_number))
    except BaseException:
        connection.close()
        raise
    return connection


async def _wait_until_writable(connection: socket.socket) -> None:
    loop, is_writable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_writer(connection.fileno(), is_writable.set)
    try:
        await is_writable.wait()
    finally:
        loop.remove_writer(connection.fileno())
