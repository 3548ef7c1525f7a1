"""JSON responses, and the single error format that clients dispatch on."""

from typing import Any

from starlette.responses import Response

from acp_server.fs import ErrorKind, FsError
from acp_server.protocol.jsonrpc import dumps

_HEADERS = [
    (b"content-type", b"application/json; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
]
_ERROR_KIND_BY_STATUS: dict[int, ErrorKind] = {
    401: "permission_denied",
    403: "permission_denied",
    408: "io_error",
    413: "file_too_large",
    502: "io_error",
    503: "io_error",
}


class JsonResponse(Response):
    def __init__(self, value: Any, status: int = 200) -> None:
        # Skip Response.__init__, which would recompute the same headers for every response.
        self.status_code = status
        self.background = None
        self.body = dumps(value)
        self.raw_headers = [*_HEADERS, (b"content-length", b"%d" % len(self.body))]


class ApiError(Exception):
    """An error raised by the daemon itself. File operations raise `FsError` instead."""

    def __init__(self, status: int, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status, self.code, self.details = status, code, details


def build_error_response(error: ApiError | FsError) -> JsonResponse:
    if isinstance(error, ApiError):
        kind = _ERROR_KIND_BY_STATUS.get(error.status, "parse_error")
        details = {"errorKind": kind, "code": error.code, **error.details}
    else:
        details = {"errorKind": error.kind, "hint": error.hint}
        if error.kind == "untrusted_workspace":  # Qwen's clients check both keys for this kind
            details["code"] = error.kind
    response = JsonResponse({"error": str(error), "status": error.status, **details}, error.status)
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if error.status == 408:
        response.headers["Connection"] = "close"
    if error.status == 503:
        response.headers["Retry-After"] = "5"
    return response
