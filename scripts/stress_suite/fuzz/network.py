"""Fuzz targets for the proxy's request parser and for host patterns."""

import re
import socket

import h11

from acp_server.hosts import Destination, HostError, HostPattern
from acp_server.sandbox.network.addresses import get_static_addresses
from acp_server.sandbox.network.errors import ProxyError
from acp_server.sandbox.network.requests import RequestReader
from stress_suite.fuzz.inputs import generate_list, generate_text, mutate_bytes, pick_one

_HOST_TOKENS = [
    "a",
    "B",
    "test",
    ".",
    ".",
    "*.",
    ":",
    "::",
    "[",
    "]",
    "80",
    "443",
    "127",
    "0",
    "1",
    "0x",
    "f",
]
_HOST_TOKENS += ["ffff:", "-", "_", "%", "@", "é", "ß", "。", "１", "xn--", "localhost"]
_HEADERS = ["Host: b", "Connection: host, x", "X: y", "Content-Length: 1", "Transfer-Encoding: chunked", " z"]
_HEADERS += ["Connection: content-length", "Proxy-Authorization: p", "Upgrade: u", "Expect: 100-continue"]


def build_proxy_requests_check(_):
    """The result is independent of chunk boundaries. The forwarded request names only the checked host."""

    def check(provider):
        start = pick_one(provider, ["CONNECT ", "GET http://", "POST HTTP://", "GET "])
        target = generate_text(provider, _HOST_TOKENS, 6) + pick_one(
            provider, ["", ":443", "/", "/p?q", "?q", "#f", "\\@b/"]
        )
        lines = [f"{start}{target} HTTP/1.{pick_one(provider, '10')}"]
        lines += generate_list(provider, 4, lambda: pick_one(provider, _HEADERS))
        data = mutate_bytes(provider, "\r\n".join([*lines, "", ""]).encode())
        request = _parse_request([data])
        size = provider.ConsumeIntInRange(1, 20)
        assert (
            _parse_request(data[offset : offset + size] for offset in range(0, len(data), size)) == request
        ), data
        if isinstance(request, bytes):
            assert re.match(rb"HTTP/1\.1 (400|501) [ -~]+\r\nContent-Type", request), data
        elif request:
            _check_canonical_form(request.destination)
            if not request.is_tunnel:
                forwarded = _parse_request(
                    [h11.Connection(h11.CLIENT).send(request.build_forwarded_request([]))]
                )
                (host,) = [value.decode() for name, value in forwarded.head.headers if name == b"host"]
                assert forwarded.destination == Destination.parse(host, 80) == request.destination, data
                assert forwarded.path == request.path and _get_framing_headers(
                    forwarded
                ) == _get_framing_headers(request), data

    return check


def build_host_patterns_check(_):
    """A pattern matches by whole labels, and a wildcard never matches an IP address."""

    def check(provider):
        pattern_text = generate_text(provider, _HOST_TOKENS, 8)
        host_text = generate_text(provider, _HOST_TOKENS, 3) + mutate_bytes(
            provider, pattern_text.lstrip("*").encode()
        ).decode("latin-1")
        try:
            pattern = HostPattern.parse(pattern_text)
            assert HostPattern.parse(str(pattern)) == pattern, pattern_text
            destination = Destination.parse(host_text, pick_one(provider, [80, 443, 1]))
        except HostError as error:
            assert str(error).isascii() and str(error).isprintable(), pattern_text
            return
        _check_canonical_form(destination)
        pattern_labels, labels = pattern.host.split("."), destination.host.split(".")
        if pattern_labels[0] == "*":
            expected = (
                len(labels) >= len(pattern_labels) and labels[1 - len(pattern_labels) :] == pattern_labels[1:]
            )
            assert not (expected and _is_numeric_host(destination.host)), (pattern_text, host_text)
        else:
            expected = labels == pattern_labels
        expected &= destination.port == pattern.port if pattern.port else destination.port in (80, 443)
        assert pattern.matches(destination) == expected, (pattern_text, host_text)

    return check


def _parse_request(chunks):
    reader = RequestReader()
    try:
        return next(filter(None, map(reader.feed, chunks)), None)
    except ProxyError as error:
        return error.encode_response()


def _get_framing_headers(request):
    return [field for field in request.head.headers if field[0] in (b"content-length", b"transfer-encoding")]


def _check_canonical_form(destination):
    assert re.fullmatch(r"[a-z0-9_.:-]+", destination.host), destination
    assert Destination.parse(str(destination)) == destination
    # Every host that the system parses as an IP address must be parsed as one here too.
    assert _is_numeric_host(destination.host) == (
        get_static_addresses(destination.host) == [destination.host]
    )


def _is_numeric_host(host):
    """Return whether the system parses `host` as an IP address. AI_NUMERICHOST prevents a DNS lookup."""
    try:
        return bool(socket.getaddrinfo(host.encode(), None, flags=socket.AI_NUMERICHOST))
    except OSError:
        return False
