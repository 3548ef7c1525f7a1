"""The tools that change files."""

import re
from typing import Any

import attrs

from acp_server.fs import Caller, Workspace, to_printable_name
from acp_server.fs.diffs import iter_hunks
from acp_server.fs.steps import Steps
from acp_server.fs.text import with_lf
from acp_server.fs.writing import EditResult
from acp_server.mcp.tool import (
    MAX_TEXT_BYTES,
    Tool,
    argument,
    build_text_result,
    escape_control_characters,
    path_argument,
)
from acp_server.operations import OperationResult
from acp_server.operations.base import SteppedOperation
from acp_server.protocol.params import structure


@attrs.define
class WriteFile(Tool, SteppedOperation):
    """Create a file, with any missing directories, or replace all of one, keeping its encoding and line ends.
    If the file has changed since you last read it, this is refused until you have read all of it again."""

    name = "write_file"
    title = "Write a file"
    destructive = idempotent = True

    path: str = path_argument("path")
    content: str = argument("content", "The whole text")

    def create_work(self, workspace: Workspace, caller: Caller) -> Steps[OperationResult]:
        yield from workspace.write_text_in_steps(self.path, self.content, parents=True, caller=caller)
        return build_text_result(f"Successfully wrote to {to_printable_name(self.path)}")


@attrs.define
class Replacement:
    old_text: str = argument("oldText", "Text that is in the file exactly once")
    new_text: str = argument("newText", "What takes its place")


def _parse_replacements(items: list[Any]) -> list[Replacement]:
    return [structure(item, Replacement, strict=True) for item in items]


@attrs.define
class EditFile(Tool, SteppedOperation):
    """Replace pieces of a text file, and get the diff. The edits apply in order, and all or none.
    Each oldText must match in exactly one place, so include enough of the lines around it."""

    name = "edit_file"
    title = "Edit a file"
    destructive = True

    path: str = path_argument("path")
    edits: list[Replacement] = argument("edits", "The replacements", converter=_parse_replacements)
    dry_run: bool = argument("dryRun", "Show the diff, and change nothing", False)

    def create_work(self, workspace: Workspace, caller: Caller) -> Steps[OperationResult]:
        pairs = [(edit.old_text, edit.new_text) for edit in self.edits]
        edit_result = yield from workspace.edit_many_in_steps(
            self.path, pairs, any_indentation=True, dry_run=self.dry_run, caller=caller
        )
        diff, truncation_notice = _format_diff(edit_result), None
        max_bytes = min(workspace.max_read_bytes, MAX_TEXT_BYTES // 8)  # with escapes and both fences
        if len(diff) > max_bytes:
            diff = diff[: diff.rfind(b"\n", 0, max_bytes) + 1]
            truncation_notice = "Only the start of the diff is shown" + (
                "." if self.dry_run else ", but every edit was made."
            )
        text = diff.decode()
        fence = "`" * max((len(run) + 1 for run in re.findall("```+", text)), default=3)
        return build_text_result(f"{fence}diff\n{text}{fence}\n\n", truncation_notice=truncation_notice)


@attrs.define
class CreateDirectory(Tool):
    """Create a directory, with any missing ones above it. One that exists already is no error."""

    name = "create_directory"
    title = "Create a directory"
    is_write = idempotent = True

    path: str = path_argument("path")

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        workspace.make_directory(self.path, caller=caller)
        return build_text_result(f"Successfully created directory {to_printable_name(self.path)}")


@attrs.define
class MoveFile(Tool):
    """Move or rename a file or directory. The destination must not exist."""

    name = "move_file"
    title = "Move a file"
    is_write = destructive = True
    path = "/"  # makes it run alone, so that no request changes a directory between check and move

    source: str = path_argument("source", "What to move")
    destination: str = path_argument("destination", "Its new path, not the directory to put it in")

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        workspace.move(self.source, self.destination, caller=caller)
        return build_text_result(to_printable_name(f"Successfully moved {self.source} to {self.destination}"))


def _format_diff(edit_result: EditResult) -> bytes:
    """Format a unified diff like the official server's, with the same header and LF line endings."""
    path = escape_control_characters(edit_result.path)
    heading = f"Index: {path}\n{'=' * 67}\n--- {path}\toriginal\n+++ {path}\tmodified\n"
    before, after = (with_lf(text).encode() for text in (edit_result.before, edit_result.after))
    return heading.encode() + b"".join(map(bytes, iter_hunks(before, after, context=4)))
