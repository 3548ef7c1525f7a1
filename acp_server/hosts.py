"""Connection destinations, and the host patterns that match them.

Each host has one canonical form, in ASCII letters, digits and `-_.:`. So matching, display, logging and
connecting all use the same host, and it cannot inject a terminal escape sequence or an HTTP header.
"""

import ipaddress
import re
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

WEB_PORTS = {"http": 80, "https": 443}

_MAX_NAME_LENGTH = 253
_NAME_PATTERN = re.compile(r"[a-z0-9_][a-z0-9_-]{0,62}(\.[a-z0-9_][a-z0-9_-]{0,62})*")
_NUMERIC_LABEL_PATTERN = re.compile(r"[0-9]+|0x[0-9a-f]*")
_HOST_PORT_PATTERN = re.compile(r"(\[[^\]]*:[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?")


class HostError(ValueError):
    """An invalid host, port or host pattern."""


class Destination(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int | None = None) -> Destination:
        host, port = _split_host_port(text)
        if (port := port or default_port) is None:
            raise HostError("the port is missing")
        return cls(_canonicalize_host(host), port)

    def __str__(self) -> str:
        return f"{_bracket_ipv6(self.host)}:{self.port}"


class HostPattern(NamedTuple):
    """A host name, `*.name` or an IP address. If `port` is None, it matches ports 80 and 443."""

    host: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> HostPattern:
        try:
            if "://" in text:
                raise HostError("it is a URL, so omit its scheme and path")
            if text.isdigit():  # the resolver would parse 5432 as the address 0.0.21.56
                raise HostError("expected HOST or HOST:PORT, such as localhost:5432")
            is_bare_ipv6 = text.count(":") > 1 and not text.startswith("[")
            host, port = _split_host_port(f"[{text}]" if is_bare_ipv6 else text)
            if not host.startswith("*."):
                return cls(_canonicalize_host(host), port)
            if is_address(suffix := _canonicalize_host(host[2:])):
                raise HostError("`*.` must be followed by a host name")
            return cls(f"*.{suffix}", port)
        except HostError as error:
            raise HostError(
                f"{text[:300]!a} is not a host: {error}. "
                "Specify a name, *.name or an IP address, with an optional port, such as example.com:8080"
            ) from None

    @classmethod
    def from_url(cls, url: str) -> HostPattern:
        """Return the host and port of a base URL. Errors never quote `url`, which may contain an API key."""
        try:
            parts = urlsplit(url if "://" in url else f"//{url}")
        except ValueError:
            raise HostError("malformed URL") from None
        host, port = _split_host_port(parts.netloc.rpartition("@")[2])
        return cls(_canonicalize_host(host), port or WEB_PORTS.get(parts.scheme))

    @classmethod
    def from_destination(cls, destination: Destination) -> HostPattern:
        """Return the shortest pattern that a user would enter to allow `destination`."""
        return cls(destination.host, None if destination.port in WEB_PORTS.values() else destination.port)

    @property
    def is_exact(self) -> bool:
        return not self.host.startswith("*")

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else tuple(WEB_PORTS.values())

    def matches(self, destination: Destination) -> bool:
        # A host name never ends in a numeric label, so a wildcard never matches an IP address.
        is_host_match = (
            destination.host == self.host if self.is_exact else destination.host.endswith(self.host[1:])
        )
        return is_host_match and destination.port in self.ports

    def includes(self, other: HostPattern) -> bool:
        """Whether `other` has the same host and a subset of this pattern's ports."""
        return self.host == other.host and set(other.ports) <= set(self.ports)

    def overlaps(self, other: HostPattern) -> bool:
        """Whether both patterns match a common destination, or `other` is this host without a port."""
        if other == HostPattern(self.host):
            return True
        pairs = ((self, other), (other, self))
        return any(
            first.matches(Destination(second.host, port)) for first, second in pairs for port in second.ports
        )

    def __str__(self) -> str:
        return _bracket_ipv6(self.host) + (f":{self.port}" if self.port else "")


def is_address(host: str) -> bool:
    """Whether `host`, which must be in canonical form, is an IP address."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def _bracket_ipv6(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _split_host_port(text: str) -> tuple[str, int | None]:
    if not (match := _HOST_PORT_PATTERN.fullmatch(text)):
        raise HostError("expected a port number after the colon")
    if match[2] and not 0 < int(match[2]) < 65536:
        raise HostError("the port must be between 1 and 65535")
    return match[1], int(match[2]) if match[2] else None


def _canonicalize_host(host: str) -> str:
    if host.startswith("[") and host.endswith("]"):
        return _canonicalize_ipv6(host[1:-1])
    name = (host if host.isascii() else _encode_idna(host)).lower().removesuffix(".")
    if len(name) > _MAX_NAME_LENGTH or not _NAME_PATTERN.fullmatch(name):
        raise HostError("malformed host name")
    if not _NUMERIC_LABEL_PATTERN.fullmatch(name.rpartition(".")[2]):
        return name
    try:
        # Match the system resolver, which parses 127.1, 0x7f.0.0.1 and 2130706433 as addresses.
        return socket.inet_ntoa(socket.inet_aton(name))
    except OSError:
        raise HostError("malformed IP address") from None


def _canonicalize_ipv6(text: str) -> str:
    try:
        address = ipaddress.IPv6Address(text)
    except ValueError:
        raise HostError("malformed IP address") from None
    if address.scope_id:
        raise HostError("IPv6 zone IDs are not supported")
    return str(address.ipv4_mapped or address)


def _encode_idna(name: str) -> str:
    import idna  # the standard library's codec implements IDNA 2003, which maps ß to a different host

    try:
        return idna.encode(name, uts46=True).decode()
    except ValueError:
        raise HostError("malformed host name") from None
