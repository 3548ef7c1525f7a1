"""The ACP v1 messages that acp-server handles itself. All others are forwarded as bytes."""

from typing import Any

import attrs

from acp_server.protocol.params import param

PROTOCOL_VERSION = 1

READ_TEXT_FILE = "fs/read_text_file"
WRITE_TEXT_FILE = "fs/write_text_file"

# The error code of a failed `initialize`. Some editors hide the message of -32603.
STARTUP_ERROR = -32001

_UINT32_MAX = 2**32 - 1


@attrs.define
class ReadTextFileRequest:
    session_id: str = param("sessionId")
    path: str = param("path")
    line: int | None = param("line", None, low=0, high=_UINT32_MAX, lenient=True)
    limit: int | None = param("limit", None, low=0, high=_UINT32_MAX, lenient=True)
    meta: dict[str, Any] | None = param("_meta", None, lenient=True)


@attrs.define
class ReadTextFileResponse:
    content: str = param("content")
    meta: dict[str, Any] | None = param("_meta", None, lenient=True)


@attrs.define
class WriteTextFileRequest:
    session_id: str = param("sessionId")
    path: str = param("path")
    content: str = param("content")
    meta: dict[str, Any] | None = param("_meta", None, lenient=True)


@attrs.define
class WriteTextFileResponse:
    meta: dict[str, Any] | None = param("_meta", None, lenient=True)
