"""Request authorization: checks the Host header, then the Origin header, then the bearer token."""

import functools
import hmac
import ipaddress
from collections.abc import Sequence

import attrs
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Scope

from acp_server.serve.responses import ApiError, build_error_response

_LOCAL_NAMES = ("localhost", "127.0.0.1", "[::1]", "host.docker.internal")
_EXPOSED_HEADERS = ["Retry-After", "X-Qwen-Event-Epoch", "X-Qwen-SSE-Stream-Id"]
_PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST, PATCH, DELETE, OPTIONS",
    "Access-Control-Allow-Headers": (
        "Authorization, Content-Type, X-Qwen-Client-Id, Last-Event-ID, X-Qwen-Event-Epoch"
    ),
    "Access-Control-Expose-Headers": ", ".join(_EXPOSED_HEADERS),
    "Access-Control-Max-Age": "86400",
    "Vary": "Origin",
}


@attrs.frozen
class HttpAccess:
    """`address` is the listening address. `token=None` disables authentication, on loopback only."""

    token: str | None = attrs.field(repr=False)
    address: str = "127.0.0.1"
    origins: Sequence[str] = ()

    def __attrs_post_init__(self) -> None:
        if self.token is None and not self.is_loopback:
            raise ValueError(f"a token is required on {self.address}, which is not loopback")
        if self.token is not None and not (
            self.token and all("!" <= character <= "~" for character in self.token)
        ):
            raise ValueError("a token is one or more ASCII characters, with no spaces")
        for origin in self.origins:
            scheme, _, host = origin.partition("://")
            if not (scheme and host) or "/" in host or "*" in host:
                raise ValueError(f"{origin!r} is not an origin, such as https://example.com:8443")

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.address).is_loopback


class RequestAuthorizer:
    """Enforces an `HttpAccess` policy for an ASGI app."""

    def __init__(self, app: ASGIApp, access: HttpAccess) -> None:
        self._app = app
        self._token = access.token.encode() if access.token else None
        self._address = access.address
        self._is_loopback = access.is_loopback
        self._origins = {origin.lower().encode() for origin in access.origins}

    def select_app(self, scope: Scope) -> ASGIApp:
        """Return the ASGI app that handles this request: the wrapped app, or an error response."""
        headers = dict(scope["headers"])
        hosts = _get_local_hosts(self._address, (scope.get("server") or (None, None))[1])
        # With DNS rebinding, a web page can resolve its hostname to loopback and make same-origin requests.
        if self._is_loopback and headers.get(b"host", b"").lower() not in hosts:
            return build_error_response(
                ApiError(403, "host_not_allowed", "The Host header does not name this machine")
            )
        origin = headers.get(b"origin")
        if origin is None:
            return self._authenticate(scope, headers)
        if not self._is_origin_allowed(origin.lower(), hosts):
            return build_error_response(
                ApiError(403, "origin_not_allowed", "That Origin is not allowed; see --allow-origin")
            )
        if scope["method"] == "OPTIONS":
            return Response(None, 204, {"Access-Control-Allow-Origin": origin.decode(), **_PREFLIGHT_HEADERS})
        app = self._authenticate(scope, headers)
        return CORSMiddleware(app, allow_origins=[origin.decode()], expose_headers=_EXPOSED_HEADERS)

    def _is_origin_allowed(self, origin: bytes, hosts: frozenset[bytes]) -> bool:
        scheme, _, host = origin.partition(b"://")
        return origin in self._origins or (scheme in (b"http", b"https") and host in hosts)

    def _authenticate(self, scope: Scope, headers: dict[bytes, bytes]) -> ASGIApp:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if not self._token or (
            hmac.compare_digest(token.strip(), self._token) and scheme.lower() == b"bearer"
        ):
            return self._app
        if self._is_loopback and scope["path"] == scope.get("root_path", "") + "/health":
            return self._app
        return build_error_response(
            ApiError(401, "unauthorized", "Send the token as Authorization: Bearer TOKEN")
        )


@functools.lru_cache(maxsize=8)
def _get_local_hosts(address: str, port: int | None) -> frozenset[bytes]:
    names = [*_LOCAL_NAMES, address]
    names_without_port = names if port in (None, 80, 443) else []
    return frozenset(host.encode() for host in [*names_without_port, *(f"{name}:{port}" for name in names)])
