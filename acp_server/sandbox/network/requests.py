"""Parse a proxy request, and build the request to forward. No I/O."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import h11

from acp_server.hosts import WEB_PORTS, Destination, HostError
from acp_server.sandbox.network import limits
from acp_server.sandbox.network.errors import ProxyError

Header = tuple[bytes, bytes]

# wget, apt and Java leave userinfo or a fragment in the URL. Neither is forwarded.
_HTTP_URL = re.compile(rb"http://(?:[^/?#]*@)?(?P<host>[^/?#]*)(?P<path>[^#]*)(?:#.*)?", re.IGNORECASE)
_HOP_BY_HOP_HEADERS = {
    b"connection",
    b"keep-alive",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"upgrade",
}
_FRAMING_HEADERS = {b"content-length", b"transfer-encoding"}


class ProxyRequest(NamedTuple):
    destination: Destination
    head: h11.Request
    path: bytes = b""  # includes the query string. Empty for a tunnel

    @property
    def is_tunnel(self) -> bool:
        return self.head.method == b"CONNECT"

    def build_forwarded_request(self, proxy_headers: list[Header] | None = None) -> h11.Request:
        """Build the request for the origin server, or for an upstream proxy if `proxy_headers` is given.

        Its target and Host header name only the authorized `destination`.
        """
        authority = str(self.destination).removesuffix(f":{WEB_PORTS['http']}").encode()
        headers = [
            header
            for header in build_forwarded_headers(self.head.headers.raw_items())
            if header[0].lower() != b"host"
        ]
        return h11.Request(
            method=self.head.method,
            target=self.path if proxy_headers is None else b"http://" + authority + self.path,
            headers=[(b"Host", authority), *headers, *(proxy_headers or ())],
        )


class RequestReader:
    """Parses a request head. `connection` then buffers the body, or a tunnel's first bytes."""

    def __init__(self) -> None:
        self.connection = h11.Connection(h11.SERVER, max_incomplete_event_size=limits.MAX_HEAD_BYTES)
        self._received_bytes = 0

    def feed(self, data: bytes) -> ProxyRequest | None:
        """Return the request once its head is complete, and None until then. Raises ProxyError."""
        self._received_bytes += len(data)
        self.connection.receive_data(data)
        try:
            head = self.connection.next_event()
        except h11.RemoteProtocolError as error:
            head, status = None, error.error_status_hint
            if status != 431:  # h11's error message would quote the request
                raise ProxyError(status, "Malformed HTTP request") from None
        is_complete = isinstance(head, h11.Request)
        head_size = self._received_bytes - (len(self.connection.trailing_data[0]) if is_complete else 0)
        if head_size > limits.MAX_HEAD_BYTES:
            raise ProxyError(431, f"The request head exceeds {limits.MAX_HEAD_BYTES // 1024} KiB")
        try:
            return _parse_request(head) if isinstance(head, h11.Request) else None
        except HostError as error:
            raise ProxyError(400, f"Invalid request target: {error}") from None


def build_forwarded_headers(headers: Iterable[Header]) -> list[Header]:
    """Remove the hop-by-hop `headers` (RFC 9110, 7.6.1), and add `Connection: close`."""
    headers = list(headers)
    options = b",".join(value.lower() for name, value in headers if name.lower() == b"connection")
    excluded_names = (
        _HOP_BY_HOP_HEADERS | {option.strip() for option in options.split(b",")}
    ) - _FRAMING_HEADERS
    return [
        *(header for header in headers if header[0].lower() not in excluded_names),
        (b"Connection", b"close"),
    ]


def _parse_request(head: h11.Request) -> ProxyRequest:
    if head.method == b"CONNECT":
        return ProxyRequest(Destination.parse(head.target.decode()), head)
    if not (url := _HTTP_URL.fullmatch(head.target)):
        raise ProxyError(400, "Expected CONNECT or an absolute http:// URL. Use CONNECT for TLS")
    if head.method.upper() == b"TRACE":  # the response would echo the upstream proxy's credentials
        raise ProxyError(501, "TRACE is not supported")
    # Prevent request smuggling: an upstream proxy could parse such a body as a request (RFC 9112, 6.1).
    names = {name for name, _ in head.headers}
    if b"transfer-encoding" in names and (b"content-length" in names or head.http_version < b"1.1"):
        raise ProxyError(400, "Ambiguous body length: Transfer-Encoding with Content-Length or HTTP/1.0")
    path = b"/" + url["path"].removeprefix(b"/")
    return ProxyRequest(Destination.parse(url["host"].decode(), WEB_PORTS["http"]), head, path)
