"""The write and edit operations."""

import attrs

from acp_server.fs import Caller, FsError, LineEnding, Workspace, WriteMode, WriteResult
from acp_server.fs.steps import Steps
from acp_server.operations.base import OperationResult, SteppedOperation, describe_format, format_path
from acp_server.protocol.params import param


@attrs.define(kw_only=True)
class _ModifyOperation(SteppedOperation):
    path: str = param("path")
    expected_hash: str | None = param("expectedHash", None)
    expected_sha256: str | None = param("expectedSha256", None)
    encoding: str | None = param("encoding", None)

    def _resolve_expected_hash(self) -> str | None:
        """The hash from `expectedHash` or `expectedSha256`. The latter may omit the `sha256:` prefix."""
        if self.expected_sha256 is None:
            return self.expected_hash
        prefixed = "sha256:" + self.expected_sha256.removeprefix("sha256:")
        if self.expected_hash not in (None, prefixed):
            raise FsError("parse_error", "expectedHash and expectedSha256 differ", "Send only one.")
        return prefixed

    def _format_result(self, write_result: WriteResult, workspace: Workspace) -> OperationResult:
        return {
            "path": format_path(write_result.path, workspace),
            "sizeBytes": write_result.size_bytes,
            "hash": write_result.hash,
            **describe_format(write_result.format),
            "matchedIgnore": workspace.matched_ignore(write_result.path),
        }


@attrs.define(kw_only=True)
class WriteOperation(_ModifyOperation):
    content: str = param("content")
    mode: WriteMode = param("mode")
    bom: bool | None = param("bom", None)
    line_ending: LineEnding | None = param("lineEnding", None)

    def create_work(self, workspace: Workspace, caller: Caller) -> Steps[OperationResult]:
        write_result = yield from workspace.write_text_in_steps(
            self.path,
            self.content,
            mode=self.mode,
            expected_hash=self._resolve_expected_hash(),
            encoding=self.encoding,
            bom=self.bom,
            line_ending=self.line_ending,
            caller=caller,
        )
        result = {"kind": "file_write", "mode": self.mode, "created": write_result.created}
        return result | self._format_result(write_result, workspace)


@attrs.define(kw_only=True)
class EditOperation(_ModifyOperation):
    old_text: str = param("oldText")
    new_text: str = param("newText")

    def create_work(self, workspace: Workspace, caller: Caller) -> Steps[OperationResult]:
        expected_hash = self._resolve_expected_hash()
        if expected_hash is None:
            raise FsError("parse_error", "An edit requires expectedHash", "Read the file to get it.")
        write_result = yield from workspace.edit_in_steps(
            self.path,
            self.old_text,
            self.new_text,
            expected_hash=expected_hash,
            encoding=self.encoding,
            caller=caller,
        )
        return {"kind": "file_edit", "replacements": 1} | self._format_result(write_result, workspace)
