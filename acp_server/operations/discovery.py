"""The directory listing and glob operations."""

import time

import attrs

from acp_server.fs import Caller, Workspace, to_printable_name
from acp_server.fs.events import to_printable_names
from acp_server.fs.listings import DEFAULT_GLOB_LIMIT, DEFAULT_LIST_LIMIT, MAX_PAGE_LIMIT
from acp_server.operations.base import Operation, OperationResult, format_path
from acp_server.protocol.params import param


@attrs.define
class ListOperation(Operation):
    path: str = param("path")
    include_ignored: bool = param("includeIgnored", False)
    limit: int = param("limit", DEFAULT_LIST_LIMIT, low=1, high=MAX_PAGE_LIMIT)
    cursor: str | None = param("cursor", None)

    def is_slow(self, workspace: Workspace) -> bool:
        return not workspace.is_small_directory(self.path)

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        listing = workspace.list_folder(
            self.path,
            include_ignored=self.include_ignored,
            limit=self.limit,
            cursor=self.cursor,
            caller=caller,
        )
        names, kinds, ignored = listing.names, listing.kinds, listing.ignored
        return {
            "kind": "list",
            "path": format_path(listing.path, workspace),
            "entries": [
                {"name": display_name, "kind": kinds.get(name, "file"), "ignored": name in ignored}
                for name, display_name in zip(names, to_printable_names(names), strict=True)
            ],
            "truncated": listing.next_cursor is not None,
            "nextCursor": listing.next_cursor,
            "matchedIgnore": listing.matched_ignore,
        }


@attrs.define
class GlobOperation(Operation):
    pattern: str = param("pattern")
    cwd: str = param("cwd", "")
    include_ignored: bool = param("includeIgnored", False)
    max_results: int = param("maxResults", DEFAULT_GLOB_LIMIT, low=1, high=MAX_PAGE_LIMIT)
    cursor: str | None = param("cursor", None)

    def __attrs_post_init__(self) -> None:
        self.path = self.cwd or "."

    def is_slow(self, workspace: Workspace) -> bool:
        return True

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        start_time = time.perf_counter()
        matches = workspace.glob(
            self.pattern,
            cwd=self.path,
            include_ignored=self.include_ignored,
            limit=self.max_results,
            cursor=self.cursor,
            caller=caller,
        )
        return {
            "kind": "glob",
            "pattern": to_printable_name(self.pattern),
            "cwd": to_printable_name(self.cwd),
            "matches": to_printable_names(matches.paths),
            "count": len(matches.paths),
            "truncated": matches.next_cursor is not None,
            "nextCursor": matches.next_cursor,
            "durationMs": round((time.perf_counter() - start_time) * 1000),
        }
