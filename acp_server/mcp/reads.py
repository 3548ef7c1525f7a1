"""The tools that read files."""

import base64
import datetime
import os
import pathlib
from typing import Any, ClassVar

import attrs

from acp_server.fs import Caller, FsError, TextReadResult, Workspace, to_printable_name
from acp_server.fs.errors import quote
from acp_server.fs.text import get_utf8_size
from acp_server.mcp.tool import (
    MAX_CONTENT_BYTES,
    MAX_TEXT_BYTES,
    Tool,
    argument,
    build_text_result,
    expand_home,
    fits_in_json,
    path_argument,
    string_array_argument,
)
from acp_server.operations import OperationResult
from acp_server.protocol.jsonrpc import dumps

_MULTI_READ_LIMIT_FACTOR = 4  # read_multiple_files may return this multiple of `max_read_bytes`
_MAX_PAGE_BYTES = MAX_TEXT_BYTES - 64 * 1024  # as JSON; the rest is for a path and a notice
_NOTICE_BYTES = 1024
_FILE_SEPARATOR = "\n---\n"
_MEDIA_TYPES = {
    **{f".{name}": f"image/{name}" for name in ("png", "jpeg", "gif", "webp", "bmp")},
    **{f".{name}": f"audio/{name}" for name in ("wav", "ogg", "flac")},
    ".jpg": "image/jpeg",
    ".svg": "image/svg+xml",
    ".mp3": "audio/mpeg",
}


@attrs.define
class ReadTextFile(Tool):
    """Read a text file, or some of its lines. A long result is cut at a line end, and says how to go on."""

    name = "read_text_file"
    title = "Read a text file"

    path: str = path_argument("path")
    head: int | None = argument("head", "Only the first so many lines", None, low=0)
    tail: int | None = argument("tail", "Only the last so many lines", None, low=0)
    line: int | None = argument("line", "Start at this line, counting from 1", None, low=1)
    limit: int | None = argument("limit", "At most so many lines", None, low=1)
    cursor: str | None = argument("cursor", "Go on where a result was cut", None)

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        if sum(map(bool, (self.head, self.tail, self.line or self.limit or self.cursor))) > 1:
            raise FsError(
                "parse_error",
                "head and tail are mutually exclusive, and cannot be combined with line, limit or cursor",
            )
        limit, tail = self.head or self.limit, self.tail or None
        read, max_bytes = _read_page(
            workspace,
            self.path,
            line=self.line,
            limit=limit,
            cursor=self.cursor or None,  # some models send "" for unused arguments
            tail=tail,
            caller=caller,
        )
        text, truncation_notice = read.content, None
        if read.has_more and (limit is None or text.count("\n") < limit):
            truncation_notice = _format_continuation_notice(read)
        elif tail and read.span and read.span[0] and text.count("\n", 0, -1) + 1 < tail:
            truncation_notice = f"These are the last lines that fit in {max_bytes} bytes."
        if self.head and text.endswith("\n"):  # the official server omits the final line ending
            text = text[:-1].removesuffix("\r")
        return build_text_result(text, truncation_notice=truncation_notice)


@attrs.define
class ReadFile(ReadTextFile):
    """Deprecated: use read_text_file, which is the same."""

    name = "read_file"
    title = "Read a text file (deprecated)"


@attrs.define
class ReadMediaFile(Tool):
    """Read an image or a sound. Any other file comes as an embedded resource, in base64."""

    name = "read_media_file"
    title = "Read an image or a sound"
    returns_blocks = True
    block_types: ClassVar[tuple[str, ...]] = ("image", "audio")

    path: str = path_argument("path")

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        read = workspace.read_bytes(self.path, whole=True, caller=caller)
        if len(read.data) > (max_bytes := MAX_CONTENT_BYTES // 4 * 3):
            reason = (
                f"{quote(read.path)} exceeds {max_bytes} bytes, the most that MCP clients accept in base64"
            )
            raise FsError("file_too_large", reason, "Read a smaller version of the file.")
        data = base64.b64encode(read.data).decode()
        media_type = _MEDIA_TYPES.get(os.path.splitext(read.path)[1].lower(), "application/octet-stream")
        if media_type.startswith(self.block_types):
            metadata: OperationResult = {"type": media_type.partition("/")[0], "mimeType": media_type}
            block = metadata | {"data": data}
        else:
            uri = pathlib.Path(read.path).as_uri()
            metadata = {"type": "resource", "resource": {"uri": uri, "mimeType": media_type}}
            block = metadata | {"resource": metadata["resource"] | {"blob": data}}
        structured = block if len(data) <= MAX_TEXT_BYTES else metadata  # no space for a second copy
        return {"content": [block], "structuredContent": {"content": [structured]}}


@attrs.define
class ReadMediaFileWithoutAudio(ReadMediaFile):
    """For MCP 2024-11-05, which has no audio block, so audio is returned as an embedded resource."""

    block_types = ("image",)


@attrs.define
class ReadMultipleFiles(Tool):
    """Read several text files in one call. One that cannot be read does not stop the others."""

    name = "read_multiple_files"
    title = "Read several text files"
    path = "/"  # makes the scheduler run it after all earlier writes

    paths: list[str] = string_array_argument("paths", "The files to read")

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        if not self.paths:
            raise FsError("parse_error", "paths must name at least one file")
        parts: list[str] = []
        truncation_notices: list[str] = []
        remaining_bytes, remaining_json_bytes = (
            _MULTI_READ_LIMIT_FACTOR * workspace.max_read_bytes,
            MAX_TEXT_BYTES,
        )
        for path in self.paths:
            if remaining_bytes < workspace.max_read_bytes:
                break
            display_path, notices = to_printable_name(path), []
            try:
                read, _ = _read_page(workspace, expand_home(path), line=1, caller=caller)
            except FsError as error:
                part = f"{display_path}: Error - {error.message} ({error.kind})"
            else:
                part = f"{display_path}:\n{read.content}\n"
                remaining_bytes -= get_utf8_size(read.content)
                notices = [f"{display_path}: {_format_continuation_notice(read)}"] if read.has_more else []
            remaining_json_bytes -= len(dumps([part, _FILE_SEPARATOR, notices]))
            if parts and remaining_json_bytes < _NOTICE_BYTES:
                break
            parts.append(part)
            truncation_notices += notices
        if unread_count := len(self.paths) - len(parts):
            truncation_notices.append(f"The last {unread_count} files were not read: ask for them again.")
        return build_text_result(_FILE_SEPARATOR.join(parts), truncation_notice=" ".join(truncation_notices))


@attrs.define
class GetFileInfo(Tool):
    """Give the size, times, type and permissions of a file or directory."""

    name = "get_file_info"
    title = "Describe a file"

    path: str = path_argument("path")

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        info = workspace.stat(self.path, with_creation=True, caller=caller)
        metadata = {
            "size": info.size_bytes,
            "created": _format_local_time(info.created_ms),
            "modified": _format_local_time(info.modified_ms),
            "accessed": _format_local_time(info.accessed_ms),
            "isDirectory": str(info.type == "directory").lower(),
            "isFile": str(info.type == "file").lower(),
            "permissions": f"{info.permissions & 0o777:03o}",
        }
        return build_text_result("\n".join(f"{name}: {value}" for name, value in metadata.items()))


def _read_page(workspace: Workspace, path: str, **options: Any) -> tuple[TextReadResult, int]:
    """Read as much as fits in one result after JSON escaping. Also return the byte limit that was used."""
    max_bytes = min(workspace.max_read_bytes, _MAX_PAGE_BYTES)
    while True:
        read = workspace.read_text(path, max_bytes=max_bytes, **options)
        if fits_in_json(read.content, _MAX_PAGE_BYTES):
            return read, max_bytes
        max_bytes //= 2


def _format_continuation_notice(read: TextReadResult) -> str:
    return (
        f"The file has {read.size_bytes} bytes, so do not write this part back as if it were all. "
        f'For what follows, call read_text_file with cursor "{read.next_cursor}".'
    )


def _format_local_time(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "unknown"
    try:
        timestamp = datetime.datetime.fromtimestamp(milliseconds / 1000).astimezone()
    except ValueError, OverflowError:  # a file system can store years outside datetime's range
        return "unknown"
    return f"{timestamp:%a %b %d %Y %H:%M:%S GMT%z (%Z)}"
