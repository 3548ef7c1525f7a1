"""Parsing and validation of a request's query, body and client id."""

import functools
import re
import urllib.parse
from typing import Any

from starlette.requests import Request

from acp_server.fs import FsError, quote
from acp_server.protocol.jsonrpc import get_object, loads
from acp_server.protocol.large_json import ParseLimitError
from acp_server.protocol.params import ParamsError, get_params, get_value_type, structure
from acp_server.serve.responses import ApiError

SMALL_BODY_BYTES = 64 * 1024
_CLIENT_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


def parse_query[T](request: Request, cls: type[T]) -> T:
    types = _get_field_types(cls)  # type: ignore[arg-type]
    # Decode %2F first: it is the most common escape in a path, and `parse_qsl` is slow on escapes.
    query = request.scope["query_string"].replace(b"%2F", b"/").decode(errors="surrogateescape")
    values: dict[str, Any] = {}
    for name, text in urllib.parse.parse_qsl(query, keep_blank_values=True, errors="surrogateescape"):
        if name in values and name in types:
            raise FsError("parse_error", f"{name} is given twice")
        if types.get(name) is bool:
            values[name] = text in ("1", "true")
        else:
            values[name] = int(text) if types.get(name) is int and is_decimal_integer(text) else text
    return parse_params(values, cls)


async def parse_body[T](
    request: Request, cls: type[T], limit: int = SMALL_BODY_BYTES, *, strict: bool = False
) -> T:
    """Parse a JSON body of at most `limit` bytes as `cls`. `strict` rejects unknown fields and any query."""
    if strict and request.scope["query_string"]:
        raise FsError("parse_error", "This route takes its parameters as a JSON body, not in the query")
    if (content_length := int(request.headers.get("content-length", 0))) > limit:
        raise _build_too_large_error(limit)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise _build_too_large_error(limit)
    if (
        not body
        and "upgrade" in request.headers
        and (content_length or "transfer-encoding" in request.headers)
    ):
        # An embedder's uvicorn discards such a body, so the request would proceed with default values.
        raise ApiError(400, "body_lost", "This server loses the body of a request with an Upgrade header")
    try:
        value = loads(body.take_bytes()) if body else {}
    except ParseLimitError as error:
        raise ApiError(413, "body_too_large", str(error)) from None
    except ValueError:
        raise FsError("parse_error", "The body is not JSON in UTF-8") from None
    field_types = _get_field_types(cls)  # type: ignore[arg-type]
    for name, field_value in get_object(value).items():
        if field_value is None and name in field_types:
            raise FsError("parse_error", f"{name} is null", "Give it a value, or leave it out.")
        if strict and name not in field_types:
            raise FsError(
                "parse_error", f"{quote(name)} is not a parameter", f"Use {', '.join(field_types)}."
            )
    return parse_params(value, cls)


def _build_too_large_error(limit: int) -> ApiError:
    return ApiError(413, "body_too_large", f"The request body exceeds the limit of {limit} bytes")


def parse_params[T](value: Any, cls: type[T]) -> T:
    try:
        return structure(value, cls)
    except ParamsError as error:
        raise FsError("parse_error", str(error)) from None


def get_client_id(request: Request) -> str | None:
    for name, value in request.scope["headers"]:
        if name == b"x-qwen-client-id":
            if not _CLIENT_ID.fullmatch(text := str(value, "latin-1")):
                raise ApiError(400, "invalid_client_id", "X-Qwen-Client-Id is malformed")
            return text
    return None


def build_unknown_client_error(client_id: str) -> ApiError:
    return ApiError(
        400, "invalid_client_id", "POST /session did not issue this client id", clientId=client_id
    )


def is_decimal_integer(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20


@functools.cache
def _get_field_types(cls: type) -> dict[str, Any]:
    return {key: get_value_type(field) for key, field in get_params(cls).items()}
