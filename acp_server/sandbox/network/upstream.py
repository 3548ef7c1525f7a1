"""Route outbound connections through the user's upstream proxy, as the user's other programs do."""

import asyncio
import base64
import contextlib
import socket
import ssl
from collections.abc import Mapping
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

import anyio
from anyio.abc import ByteStream, SocketStream, UNIXSocketStream
from anyio.streams.tls import TLSStream

from acp_server.hosts import WEB_PORTS, Destination, HostPattern
from acp_server.sandbox.network import limits
from acp_server.sandbox.network.addresses import get_static_addresses, is_loopback
from acp_server.sandbox.network.connector import open_connection, resolve_host
from acp_server.sandbox.network.errors import ProxyError, UpstreamProxyError

_CA_FILE_VARIABLES = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


class UpstreamProxy(NamedTuple):
    address: Destination
    uses_tls: bool
    auth_headers: list[tuple[bytes, bytes]]  # the proxy credentials, never exposed to the agent


class UpstreamConnector:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._no_proxy_entries = self._get_variable("no_proxy").lower().replace(",", " ").split()

    def select_proxy(self, destination: Destination, is_tunnel: bool) -> UpstreamProxy | None:
        if any(map(is_loopback, get_static_addresses(destination.host))):
            return None
        if any(_matches_no_proxy(destination, entry) for entry in self._no_proxy_entries):
            return None
        # Node tunnels plain HTTP too.
        is_plain_http = not is_tunnel or destination.port == WEB_PORTS["http"]
        for name in ("http_proxy" if is_plain_http else "https_proxy", "all_proxy"):
            if url := self._get_variable(name):
                return _parse_proxy_url(name.upper(), url)
        return None

    async def connect_proxy(self, upstream: UpstreamProxy, stack: contextlib.AsyncExitStack) -> socket.socket:
        """Return a plaintext socket to `upstream`, which stays open until `stack` closes."""
        try:
            connection = await open_connection(upstream.address, await resolve_host(upstream.address.host))
            if not upstream.uses_tls:
                return stack.enter_context(connection)
            return await self._wrap_tls(connection, upstream.address.host, stack)
        except ProxyError as error:
            raise UpstreamProxyError(f"The user's proxy {error}") from None
        except (OSError, anyio.BrokenResourceError, anyio.EndOfStream) as error:
            raise UpstreamProxyError(f"TLS to the proxy {upstream.address} failed: {error}") from None

    def _get_variable(self, name: str) -> str:
        return self._env.get(name) or self._env.get(name.upper(), "")

    async def _wrap_tls(
        self, connection: socket.socket, hostname: str, stack: contextlib.AsyncExitStack
    ) -> socket.socket:
        stream = await stack.enter_async_context(await SocketStream.from_socket(connection))
        context = ssl.create_default_context()
        for path in filter(None, map(self._env.get, _CA_FILE_VARIABLES)):
            context.load_verify_locations(path)
        # asyncio's TLS transport discards buffered data when a server closes without close_notify.
        async with asyncio.timeout(limits.CONNECT_TIMEOUT_SECONDS):
            tls_stream = await TLSStream.wrap(
                stream, hostname=hostname, ssl_context=context, standard_compatible=False
            )
        plaintext_socket, peer_socket = socket.socketpair()
        stack.enter_context(plaintext_socket).setblocking(False)
        peer_stream = await stack.enter_async_context(await UNIXSocketStream.from_socket(peer_socket))
        stack.callback(asyncio.create_task(_copy_stream(peer_stream, tls_stream)).cancel)
        stack.callback(asyncio.create_task(_copy_stream(tls_stream, peer_stream)).cancel)
        return plaintext_socket


async def _copy_stream(source: ByteStream, sink: ByteStream) -> None:
    with contextlib.suppress(OSError, anyio.BrokenResourceError, anyio.ClosedResourceError):
        async with sink:
            async for data in source:
                await sink.send(data)


def _parse_proxy_url(variable: str, url: str) -> UpstreamProxy:
    """Raise `UpstreamProxyError` for an unsupported `url`, since bypassing the proxy could leak traffic."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        address = Destination.parse(parts.netloc.rpartition("@")[2], WEB_PORTS[parts.scheme])
    except KeyError, ValueError:
        raise UpstreamProxyError(f"The user's {variable} is not an http:// or https:// proxy") from None
    credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    auth_headers = (
        [(b"Proxy-Authorization", b"Basic " + base64.b64encode(credentials))] if parts.username else []
    )
    return UpstreamProxy(address, parts.scheme == "https", auth_headers)


def _matches_no_proxy(destination: Destination, entry: str) -> bool:
    """A NO_PROXY `entry` is `*`, a CIDR range, or a host that also matches its subdomains."""
    try:
        if "/" in entry:
            return ip_address(destination.host) in ip_network(entry, strict=False)
        host, port = HostPattern.parse(entry.lstrip("*."))
    except ValueError:
        return entry == "*"
    return f".{destination.host}".endswith(f".{host}") and port in (None, destination.port)
