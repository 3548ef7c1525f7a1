"""The operations that read a file, its metadata, or the audit log."""

import base64

import attrs

from acp_server.fs import Caller, FsError, Workspace
from acp_server.fs.text import get_utf8_size
from acp_server.operations.base import Operation, OperationResult, describe_format, format_path
from acp_server.protocol.params import param

_MAX_PAGE_LINES = 2000
_DEFAULT_MAX_BYTES = 64 * 1024


@attrs.define
class ReadOperation(Operation):
    path: str = param("path")
    line: int | None = param("line", None, low=1)
    limit: int | None = param("limit", None, low=1, high=_MAX_PAGE_LINES)
    max_bytes: int | None = param("maxBytes", None, low=1)
    cursor: str | None = param("cursor", None)
    encoding: str | None = param("encoding", None)

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        text = workspace.read_text(
            self.path,
            line=self.line,
            limit=self.limit,
            max_bytes=_validate_max_bytes(self.max_bytes, workspace),
            cursor=self.cursor,
            encoding=self.encoding,
            caller=caller,
        )
        # Clients join pages with LF, so a page that ends at a line boundary omits its final LF.
        content, has_more = text.content, text.has_more
        is_page_full = has_more or (
            self.limit is not None and self.cursor is None and content.count("\n") == self.limit
        )
        if is_page_full:
            content = content.removesuffix("\n")
        content_hash = text.hash
        exceeds_max_bytes = self.max_bytes is not None and text.size_bytes > self.max_bytes
        return {
            "kind": "file",
            "path": format_path(text.path, workspace),
            "content": content,
            **describe_format(text.format),
            "sizeBytes": text.size_bytes,
            "returnedBytes": get_utf8_size(content),
            "truncated": is_page_full or exceeds_max_bytes or content_hash is None,
            **({"hash": content_hash} if content_hash else {}),
            "matchedIgnore": workspace.matched_ignore(text.path),
            "originalLineCount": text.line_count,
            "nextCursor": text.next_cursor,
            "hasMore": has_more,
            "endsMidLine": text.ends_mid_line,
        }


@attrs.define
class ReadBytesOperation(Operation):
    path: str = param("path")
    offset: int = param("offset", 0, low=0)
    max_bytes: int | None = param("maxBytes", None, low=1)

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        max_bytes = _validate_max_bytes(self.max_bytes, workspace) or _DEFAULT_MAX_BYTES
        result = workspace.read_bytes(self.path, offset=self.offset, max_bytes=max_bytes, caller=caller)
        content_hash = result.hash
        return {
            "kind": "file_bytes",
            "path": format_path(result.path, workspace),
            "offset": result.offset,
            "sizeBytes": result.size_bytes,
            "returnedBytes": len(result.data),
            "truncated": content_hash is None,
            "contentBase64": base64.b64encode(result.data).decode(),
            **({"hash": content_hash} if content_hash else {}),
        }


@attrs.define
class StatOperation(Operation):
    path: str = param("path")

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        info = workspace.stat(self.path, caller=caller)
        return {
            "kind": "stat",
            "path": format_path(info.path, workspace),
            "type": info.type,
            "sizeBytes": info.size_bytes,
            "modifiedMs": info.modified_ms,
        }


@attrs.define
class RecentAuditOperation(Operation):
    limit: int | None = param("limit", None, low=1)

    def __attrs_post_init__(self) -> None:
        self.path = "/"  # orders this request after all earlier writes

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        events = workspace.audit.get_recent_events()[-(self.limit or 0) :]
        return {"kind": "audit", "events": [event.to_json() for event in events]}


def _validate_max_bytes(max_bytes: int | None, workspace: Workspace) -> int | None:
    if max_bytes is not None and max_bytes > workspace.max_read_bytes:
        raise FsError("parse_error", f"maxBytes must be at most {workspace.max_read_bytes}")
    return max_bytes
