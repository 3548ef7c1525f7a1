"""Serve one connection to the proxy: a tunnel, one plain HTTP request, or an intercepted connection."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import h11

from acp_server.hosts import Destination
from acp_server.sandbox.network import limits
from acp_server.sandbox.network.connector import (
    ConnectionPolicy,
    authorize_for_upstream,
    open_connection,
    record_outcome,
    resolve_and_authorize,
)
from acp_server.sandbox.network.errors import ProxyError, UpstreamProxyError
from acp_server.sandbox.network.forwarder import SocketForwarder
from acp_server.sandbox.network.requests import ProxyRequest, RequestReader, build_forwarded_headers
from acp_server.sandbox.network.resolver import NameTable
from acp_server.sandbox.network.upstream import UpstreamConnector, UpstreamProxy

_ESTABLISHED_RESPONSE = b"HTTP/1.1 200 Connection established\r\n\r\n"
_READ_BYTES = 64 * 1024
_LINGER_SECONDS = 2.0


class HttpProxy:
    def __init__(
        self,
        policy: ConnectionPolicy,
        upstream_connector: UpstreamConnector,
        forwarder: SocketForwarder,
        names: NameTable,
    ) -> None:
        self._policy, self._upstream_connector, self._forwarder, self._names = (
            policy,
            upstream_connector,
            forwarder,
            names,
        )

    async def serve(self, client: socket.socket, on_allowed: Callable[[Destination], None]) -> None:
        reader = RequestReader()
        try:
            if not (request := await _read_request(client, reader)):
                return
            # Some clients resolve the name first, and send the synthetic address to the proxy.
            request = request._replace(destination=self._names.restore_name(request.destination))
            async with contextlib.AsyncExitStack() as stack:
                server, initial_data, upstream = await self._connect_destination(
                    request.destination, request.is_tunnel, stack
                )
                on_allowed(request.destination)
                if request.is_tunnel:
                    await _send_bytes(client, _ESTABLISHED_RESPONSE + initial_data)
                    await _send_bytes(server, reader.connection.trailing_data[0])
                    await self._forwarder.forward_bidirectionally(client, server)
                    return
                await self._forward_request(client, reader.connection, server, request, upstream)
        except ProxyError as error:
            await _send_bytes(client, error.encode_response())
            client.shutdown(socket.SHUT_WR)
        await _drain_input(client)

    async def serve_intercepted(
        self,
        address: Destination,
        accept_client: Callable[[], Awaitable[socket.socket]],
        on_allowed: Callable[[Destination], None],
    ) -> None:
        """Connect to `address` as for CONNECT, and only then call `accept_client`. Raises ProxyError."""
        destination = self._names.restore_name(address)
        async with contextlib.AsyncExitStack() as stack:
            server, initial_data, _ = await self._connect_destination(destination, True, stack)
            on_allowed(destination)
            client = stack.enter_context(await accept_client())
            await _send_bytes(client, initial_data)
            await self._forwarder.forward_bidirectionally(client, server)

    async def _connect_destination(
        self, destination: Destination, is_tunnel: bool, stack: contextlib.AsyncExitStack
    ) -> tuple[socket.socket, bytes, UpstreamProxy | None]:
        """Return the connection, the bytes already received on it, and the upstream proxy that it uses."""
        with record_outcome(destination, self._policy):
            if not (upstream := self._upstream_connector.select_proxy(destination, is_tunnel)):
                addresses = await resolve_and_authorize(destination, self._policy)
                return stack.enter_context(await open_connection(destination, addresses)), b"", None
            await authorize_for_upstream(destination, self._policy)
            server = await self._upstream_connector.connect_proxy(upstream, stack)
            return server, await _open_tunnel(server, destination, upstream) if is_tunnel else b"", upstream

    async def _forward_request(
        self,
        client: socket.socket,
        client_parser: h11.Connection,
        server: socket.socket,
        request: ProxyRequest,
        upstream: UpstreamProxy | None,
    ) -> None:
        """Forward one request. Data after its body is discarded, since an upstream proxy would parse it as a
        second, unauthorized request.
        """
        server_parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=limits.MAX_HEAD_BYTES)
        head = server_parser.send(
            request.build_forwarded_request(upstream.auth_headers if upstream else None)
        )
        if request.head.http_version == b"1.0":  # h11 writes only 1.1, which permits a chunked response
            head = head.replace(b" HTTP/1.1\r\n", b" HTTP/1.0\r\n", 1)
        await _send_bytes(server, head)
        # A server may respond before the body is complete, or request the body with "100 Continue".
        body_task = asyncio.create_task(_send_body(client, client_parser, server, server_parser))
        try:
            response = None
            while not isinstance(response, h11.Response):
                response = await _read_response(
                    server, server_parser, request.destination, limits.IDLE_TIMEOUT_SECONDS
                )
                await _send_bytes(client, _encode_response_head(response))
            await _send_bytes(client, server_parser.trailing_data[0])
            await self._forwarder.forward_stream(server, client)
        finally:
            body_task.cancel()
            await asyncio.wait([body_task])


async def _send_bytes(connection: socket.socket, data: bytes) -> None:
    with contextlib.suppress(BlockingIOError):  # the data usually fits the buffer, so no timer is needed
        data = data and data[connection.send(data) :]
    if data:
        async with asyncio.timeout(limits.IDLE_TIMEOUT_SECONDS):
            await asyncio.get_running_loop().sock_sendall(connection, data)


async def _receive_bytes(connection: socket.socket) -> bytes:
    return await asyncio.get_running_loop().sock_recv(connection, _READ_BYTES)


async def _read_event(connection: socket.socket, parser: h11.Connection) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await _receive_bytes(connection))
    return event


async def _read_request(client: socket.socket, reader: RequestReader) -> ProxyRequest | None:
    try:
        async with asyncio.timeout(limits.HEAD_TIMEOUT_SECONDS):
            while data := await _receive_bytes(client):
                if request := reader.feed(data):
                    return request
    except TimeoutError:
        raise ProxyError(
            408, f"No complete request was received within {limits.HEAD_TIMEOUT_SECONDS:g} seconds"
        ) from None
    return None


async def _read_response(
    server: socket.socket, parser: h11.Connection, sender: Destination, timeout_seconds: float
) -> h11.Response | h11.InformationalResponse:
    with contextlib.suppress(h11.ProtocolError, OSError):
        async with asyncio.timeout(timeout_seconds):
            if isinstance(
                event := await _read_event(server, parser), h11.Response | h11.InformationalResponse
            ):
                return event
    raise ProxyError(502, f"{sender} sent no valid HTTP response")


def _encode_response_head(response: h11.Response | h11.InformationalResponse) -> bytes:
    """Encode the head without h11, because the body is forwarded with its original framing."""
    headers = response.headers.raw_items()
    lines = [
        b"%s: %s" % header
        for header in (build_forwarded_headers(headers) if response.status_code >= 200 else headers)
    ]
    return b"\r\n".join([b"HTTP/1.1 %d %s" % (response.status_code, response.reason), *lines, b"", b""])


async def _send_body(
    client: socket.socket, client_parser: h11.Connection, server: socket.socket, server_parser: h11.Connection
) -> None:
    with contextlib.suppress(OSError):  # a server that has stopped reading may still respond
        try:
            while isinstance(event := await _read_event(client, client_parser), h11.Data):
                await _send_bytes(server, server_parser.send(event))
            await _send_bytes(server, server_parser.send(h11.EndOfMessage()))
            while await _receive_bytes(client):
                pass
        except h11.ProtocolError, ConnectionResetError:
            pass
        server.shutdown(socket.SHUT_WR)  # propagate the client's EOF to the server


async def _open_tunnel(server: socket.socket, destination: Destination, upstream: UpstreamProxy) -> bytes:
    """Send CONNECT to `upstream`, and return the tunnel data that was received with its response."""
    parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=limits.MAX_HEAD_BYTES)
    target = str(destination).encode()
    request = h11.Request(
        method="CONNECT", target=target, headers=[(b"Host", target), *upstream.auth_headers]
    )
    await _send_bytes(server, parser.send(request) + parser.send(h11.EndOfMessage()))
    response = None
    while not isinstance(response, h11.Response):  # after any number of 1xx (RFC 9110, 15.2)
        response = await _read_response(server, parser, upstream.address, limits.CONNECT_TIMEOUT_SECONDS)
    if response.status_code // 100 != 2:
        status_text = f"{response.status_code} {response.reason.decode('latin-1')}"
        reason = f"The user's proxy {upstream.address} answered {status_text}"
        requires_authentication = response.status_code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED
        raise UpstreamProxyError(reason) if requires_authentication else ProxyError(502, reason)
    return parser.trailing_data[0]


async def _drain_input(client: socket.socket) -> None:
    """Read until EOF. Closing with unread input sends a reset, which could discard the response."""
    async with asyncio.timeout(_LINGER_SECONDS):
        while await _receive_bytes(client):
            pass
