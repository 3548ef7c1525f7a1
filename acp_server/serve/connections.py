"""uvicorn's HTTP protocol, with limits on the resources that an unauthenticated client can consume.

Unmodified, uvicorn parses all pipelined requests at once, buffers headers without limit, never closes a
connection that sends nothing, and discards the body of a request with an Upgrade header.
"""

import asyncio
import collections
import resource
import time
from collections.abc import Sequence
from typing import Any, ClassVar

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_MAX_CONNECTIONS = 4096
_MAX_HEAD_BYTES = 64 * 1024
_MAX_HEADERS = 100
_SLICE_BYTES = 1024  # input per parser call, since the parser cannot pause after one request
_LARGE_HEAD_BYTES = 4096  # a connection that buffers more of an incomplete request head counts as large
_MAX_LARGE_CONNECTIONS = 64


class _ParsingFlowControl(FlowControl):
    """uvicorn resumes reading after each response. This defers that until buffered input is parsed."""

    has_unparsed = False

    def resume_reading(self) -> None:
        if self.read_paused and not self.has_unparsed:
            super().resume_reading()


class _CoalescingTransport:
    """Combines uvicorn's separate writes of a response's head and body, since one packet is cheaper."""

    def __init__(
        self, transport: asyncio.Transport, pending_requests: Sequence[RequestResponseCycle]
    ) -> None:
        self.close, self.is_closing = transport.close, transport.is_closing
        self._transport = transport
        self._pending_requests = pending_requests
        self._head = b""

    def write(self, data: bytes) -> None:
        request = self._pending_requests[0]
        if self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        elif request.expected_content_length and request.scope["method"] != "HEAD":
            self._head = data
        else:
            self._transport.write(data)


class HttpConnection(HttpToolsProtocol):
    flow: _ParsingFlowControl

    # Connections that buffer a long request head or pipelined requests, oldest first.
    _large_connections: ClassVar[dict[HttpConnection, None]] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _ParsingFlowControl(transport)
        self.pending_requests: collections.deque[RequestResponseCycle] = collections.deque()
        self.idle_since = time.monotonic()
        self._coalescing_transport: Any = _CoalescingTransport(transport, self.pending_requests)
        self._unparsed = memoryview(b"")
        self._head_bytes = 0  # bytes parsed since the last body byte or the end of a request
        self._body_bytes = 0  # body bytes received for the current request
        # Reserve a quarter of the file descriptors for files and agents.
        max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63  # unlimited is -1
        if len(self.connections) > min(_MAX_CONNECTIONS, max_descriptors * 3 // 4):
            connections: set[Any] = self.connections
            min(
                (other for other in connections if not other.pending_requests),
                key=lambda other: other.idle_since,
            ).abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon_requests()
        super().connection_lost(exc)

    def abort(self) -> None:
        self.connections.discard(self)
        self._abandon_requests()
        self.transport.abort()

    def data_received(self, data: bytes | memoryview) -> None:
        self._unparsed = memoryview(bytes(self._unparsed) + data if self._unparsed else data)
        self._parse_buffer()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.cycle.transport = self._coalescing_transport
            self.pending_requests.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = self._body_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self.pending_requests.popleft()
        self.idle_since = time.monotonic()
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():  # no keep-alive timer: `server.py` closes idle connections
            self.flow.resume_reading()
        if self._unparsed and not self.pipeline:
            self._parse_buffer()

    def _parse_buffer(self) -> None:
        """Parse `_unparsed` until a pipelined request has to wait for an earlier response."""
        while self._unparsed and not self.pipeline and not self.transport.is_closing():
            size = max(_SLICE_BYTES, self._get_remaining_body_bytes())
            chunk, self._unparsed = self._unparsed[:size], self._unparsed[size:] or memoryview(b"")
            self._head_bytes += len(chunk)
            try:
                self.parser.feed_data(chunk)
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(bytes(chunk[upgrade.args[0] :]))
            except httptools.HttpParserError:
                self._reject_request("This is not a valid HTTP request.")
            if self._head_bytes > _MAX_HEAD_BYTES or len(self.headers or ()) > _MAX_HEADERS:
                self._reject_request("The request's headers are too long, or too many.")
        self.flow.has_unparsed = bool(self._unparsed)
        if self._unparsed:
            self.flow.pause_reading()
        elif not self._body_bytes and not self.pipeline:  # the app controls the flow of a body
            self.flow.resume_reading()
        if self._unparsed or len(self.pipeline) > 1 or self._head_bytes > _LARGE_HEAD_BYTES:
            self._large_connections[self] = None
            if len(self._large_connections) > _MAX_LARGE_CONNECTIONS:
                next(iter(self._large_connections)).abort()
        else:
            self._large_connections.pop(self, None)

    def _get_remaining_body_bytes(self) -> int:
        if not self._body_bytes:
            return 0
        return int(dict(self.headers).get(b"content-length", 0)) - self._body_bytes

    def _decline_upgrade(self, remaining_data: bytes) -> None:
        """Parse the request again without its Upgrade header, at which the parser stops before the body."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self._reject_request("The CONNECT method is not supported.")
            return
        headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, headers)
        self.parser = httptools.HttpRequestParser(self)
        self._unparsed = memoryview(head + remaining_data + self._unparsed)

    def _reject_request(self, reason: str) -> None:
        self._abandon_requests()
        if not self.transport.is_closing():
            self.send_400_response(reason)

    def _abandon_requests(self) -> None:
        """Mark all pending requests as disconnected. uvicorn marks only the last, so others keep writing."""
        for request in self.pending_requests:
            request.disconnected = True
            request.message_event.set()
        # Free the buffers immediately: hundreds of connections may be aborted before the event loop calls
        # `connection_lost` for the first.
        self._unparsed, self.url, self.headers = memoryview(b""), b"", []
        self.parser = self.scope = None  # type: ignore[assignment]
        self._large_connections.pop(self, None)
