"""The tools that list and search directories."""

import os
from typing import Literal

import attrs
import orjson

from acp_server.fs import Caller, LineQuery, PathSelection, Workspace, to_printable_name
from acp_server.fs.limits import MAX_SCAN_BYTES
from acp_server.fs.listings import DEFAULT_LINE_LIMIT, DEFAULT_LIST_LIMIT, MAX_PAGE_LIMIT, EntryKind
from acp_server.mcp.tool import (
    Tool,
    argument,
    build_text_result,
    escape_control_characters,
    path_argument,
    string_array_argument,
)
from acp_server.operations import OperationResult

_MAX_LINES = 2000
_MAX_TREE_DEPTH = 100
_EXCLUDE_DESCRIPTION = "Globs, relative to path, for what to leave out"
_INCLUDE_IGNORED_DESCRIPTION = "Also look at what .gitignore leaves out"
_NO_MATCHES = "No matches found"
_IGNORED_FILES_NOTICE = "Ignored files were left out. Set includeIgnored to search them too."


@attrs.define
class ListDirectory(Tool):
    """List a directory by name, with [DIR] or [FILE] before each entry."""

    name = "list_directory"
    title = "List a directory"

    path: str = path_argument("path")
    cursor: str | None = argument("cursor", "Go on where a result was cut", None)

    def is_slow(self, workspace: Workspace) -> bool:
        return not workspace.is_small_directory(self.path)

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        listing = workspace.list_folder(
            self.path, include_ignored=True, cursor=self.cursor or None, caller=caller
        )
        text = "\n".join(
            f"{_format_kind(entry.kind)} {escape_control_characters(entry.name)}" for entry in listing.entries
        )
        truncation_notice = (
            listing.next_cursor and f'For what follows, call again with cursor "{listing.next_cursor}".'
        )
        return build_text_result(text, truncation_notice=truncation_notice)


class _SlowTool(Tool):
    def is_slow(self, workspace: Workspace) -> bool:
        return True


@attrs.define
class ListDirectoryWithSizes(_SlowTool):
    """List a directory with the size of each file, and their sum."""

    name = "list_directory_with_sizes"
    title = "List a directory with sizes"

    path: str = path_argument("path")
    sort_by: Literal["name", "size"] = argument("sortBy", "By size, the largest come first", "name")

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        selection = PathSelection("*", include_ignored=True)
        result = workspace.find(self.path, selection, limit=MAX_PAGE_LIMIT, with_sizes=True, caller=caller)
        entries = sorted(result.paths, key=lambda entry: entry.path.casefold())
        if self.sort_by == "size":
            entries.sort(key=lambda entry: entry.size_bytes or 0, reverse=True)
        lines = [
            f"{_format_kind(kind)} {escape_control_characters(name):30} "
            + ("" if kind == "directory" else f"{_format_size(size or 0):>10}")
            for name, kind, size in entries[:DEFAULT_LIST_LIMIT]
        ]
        sizes = [size or 0 for _, kind, size in entries if kind != "directory"]
        lines += ["", f"Total: {len(sizes)} files, {len(entries) - len(sizes)} directories"]
        lines.append(f"Combined size: {_format_size(sum(sizes))}")
        truncation_notice = None
        if result.is_truncated or len(entries) > DEFAULT_LIST_LIMIT:
            coverage = f"only {len(entries)} entries" if result.is_truncated else "every entry"
            truncation_notice = f"The totals count {coverage}. list_directory can page through all the names."
        return build_text_result("\n".join(lines), truncation_notice=truncation_notice)


@attrs.define
class DirectoryTree(_SlowTool):
    """Give the tree under a directory as JSON: entries with name, type and, for directories, children.
    Ignored files are left out."""

    name = "directory_tree"
    title = "Show a directory's tree"

    path: str = path_argument("path")
    exclude_patterns: list[str] | None = string_array_argument("excludePatterns", _EXCLUDE_DESCRIPTION, None)
    include_ignored: bool = argument("includeIgnored", _INCLUDE_IGNORED_DESCRIPTION, False)

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        # For this tool only, the official server matches a pattern without * at any depth.
        exclude = [pattern if "*" in pattern else f"**/{pattern}" for pattern in self.exclude_patterns or ()]
        result = workspace.find(self.path, PathSelection("**", exclude, self.include_ignored), caller=caller)
        children: dict[str, list[OperationResult]] = {"": []}
        visible_entries = [entry for entry in result.paths if entry.path.count("/") < _MAX_TREE_DEPTH]
        for path, kind, _ in visible_entries:
            parent, _, name = path.rpartition("/")
            entry: OperationResult = {"name": to_printable_name(name), "type": "file"}
            if kind == "directory":
                entry |= {"type": "directory", "children": children.setdefault(path, [])}
            children[parent].append(entry)
        truncation_notice = None
        if result.is_truncated or len(visible_entries) < len(result.paths):
            truncation_notice = (
                "The deepest directories may look emptier than they are. Ask for one, or exclude more."
            )
        return build_text_result(
            orjson.dumps(children[""], option=orjson.OPT_INDENT_2).decode(),
            truncation_notice=truncation_notice,
        )


@attrs.define
class SearchFiles(_SlowTool):
    """Find files and directories by a glob: *.py in the directory itself, **/*.py at any depth.
    Ignored files are left out."""

    name = "search_files"
    title = "Find files by name"

    path: str = path_argument("path")
    pattern: str = argument("pattern", "A glob, relative to path")
    exclude_patterns: list[str] | None = string_array_argument("excludePatterns", _EXCLUDE_DESCRIPTION, None)
    include_ignored: bool = argument("includeIgnored", _INCLUDE_IGNORED_DESCRIPTION, False)

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        selection = PathSelection(self.pattern, self.exclude_patterns or (), self.include_ignored)
        result = workspace.find(self.path, selection, caller=caller)
        prefix = os.path.join(result.directory, "")
        return build_text_result(
            "\n".join([escape_control_characters(prefix + entry.path) for entry in result.paths])
            or _NO_MATCHES,
            truncation_notice="Narrow the path or the pattern." if result.is_truncated else None,
            extra_notice=_IGNORED_FILES_NOTICE if result.skipped_ignored and not result.paths else None,
        )


@attrs.define
class SearchContent(_SlowTool):
    """Find the lines of text files that match a regular expression, each as path:line:text.
    Ignored files are left out."""

    name = "search_content"
    title = "Search in files"

    path: str = path_argument("path", "A directory, or one file")
    pattern: str = argument("pattern", "A regular expression in RE2's syntax. It matches within one line")
    glob: str = argument("glob", "Which files to search, relative to path, such as **/*.py", "**")
    exclude_patterns: list[str] | None = string_array_argument("excludePatterns", _EXCLUDE_DESCRIPTION, None)
    include_ignored: bool = argument("includeIgnored", _INCLUDE_IGNORED_DESCRIPTION, False)
    ignore_case: bool = argument("ignoreCase", "Take upper and lower case as the same", False)
    literal: bool = argument("literal", "Take the pattern as plain text", False)
    limit: int = argument("limit", f"At most so many lines, up to {_MAX_LINES}", DEFAULT_LINE_LIMIT, low=1)

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        query = LineQuery(self.pattern, self.ignore_case, self.literal)
        selection = PathSelection(self.glob or "**", self.exclude_patterns or (), self.include_ignored)
        result = workspace.search(
            self.path, query, selection, limit=min(self.limit, _MAX_LINES), caller=caller
        )
        notices = ["Narrow the path, the glob or the pattern."] if result.is_truncated else []
        if result.skipped_large:
            notices.append(
                f"Files of over {_format_size(MAX_SCAN_BYTES)} were not searched: {result.skipped_large}."
            )
        return build_text_result(
            "\n".join(
                f"{escape_control_characters(path)}:{number}:{text}" for path, number, text in result.lines
            )
            or _NO_MATCHES,
            truncation_notice=" ".join(notices),
            extra_notice=_IGNORED_FILES_NOTICE if result.skipped_ignored and not result.lines else None,
        )


@attrs.define
class ListAllowedDirectories(Tool):
    """List the directories that these tools can reach."""

    name = "list_allowed_directories"
    title = "List the allowed directories"
    path = ""

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        return build_text_result(
            "\n".join(["Allowed directories:", *map(escape_control_characters, workspace.all_roots)])
        )


def _format_kind(kind: EntryKind) -> str:
    return "[DIR]" if kind == "directory" else "[FILE]"


def _format_size(byte_count: int) -> str:
    power = min(max(byte_count.bit_length() - 1, 0) // 10, 4)
    return f"{byte_count / 1024**power:.2f} {' KMGT'[power]}B" if power else f"{byte_count} B"
