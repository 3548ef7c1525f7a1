"""File requests that acp-server authorizes and audits, and the editor executes in its buffers."""

from typing import Any

import attrs

from acp_server.fs import Caller, ErrorKind, FsError, Workspace, quote
from acp_server.fs.access_control import AuditedOperation
from acp_server.fs.memory import compute_text_digest
from acp_server.protocol.acp import (
    READ_TEXT_FILE,
    WRITE_TEXT_FILE,
    ReadTextFileRequest,
    ReadTextFileResponse,
    WriteTextFileRequest,
    WriteTextFileResponse,
)
from acp_server.protocol.forwarded import ForwardedFuture
from acp_server.protocol.jsonrpc import INTERNAL_ERROR, RESOURCE_NOT_FOUND, Message, RpcError, get_object
from acp_server.protocol.params import ParamsError, structure, unstructure
from acp_server.session.editor_notifier import SERVER_MESSAGE_META, ServerMessageSender
from acp_server.session.editor_texts import EditorTexts

_MAX_EDITOR_ERROR_LENGTH = 500


def resolve_editor_path(workspace: Workspace, path: str) -> str | None:
    """Return the resolved `path` if it is in the session's roots. The editor is unaware of extra roots."""
    resolved = workspace.resolve_path(path)
    return resolved if resolved and workspace.to_given_path(resolved) else None


class BufferRequest:
    """An authorized request.

    Send `method` and its params to the editor, then pass the response to `handle_response`.
    """

    method: str

    def __init__(
        self,
        workspace: Workspace,
        request: ReadTextFileRequest | WriteTextFileRequest,
        operation: AuditedOperation,
    ) -> None:
        self.agent_response: ForwardedFuture[Any] = ForwardedFuture()  # for the agent
        self._operation = operation
        # Send the validated path, since the editor might resolve symlinks and ".." differently.
        self._path = workspace.to_given_path(operation.event.path) or operation.event.path
        self._params: Message = unstructure(attrs.evolve(request, path=self._path))

    def pop_params(self) -> Message:
        """Return and release the params: a write's text may be large, and the editor may never respond."""
        params, self._params = self._params, {}
        return params

    def handle_response(self, response: Message) -> None:
        try:
            self.agent_response.set_result(self._finish(response))
        except (RpcError, FsError) as error:
            self.agent_response.set_exception(error)

    def _finish(self, response: Message) -> object:
        """Audit the editor's response, and return the result for the agent."""
        raise NotImplementedError

    def _parse_result[T](self, response: Message, result_type: type[T]) -> T:
        """Return the result of `response` as `result_type`. On failure, audit it and raise `RpcError`."""
        error, result = RpcError.from_response(response), response.get("result")
        if error is None and type(result) is str:  # how avante and agentic.nvim report a failure
            error = RpcError(INTERNAL_ERROR, f"The editor failed: {result[:_MAX_EDITOR_ERROR_LENGTH]}")
        if error is None:
            try:
                return structure({} if result is None else result, result_type)
            except ParamsError as params_error:
                error = RpcError(INTERNAL_ERROR, f"The editor's response is malformed: {params_error}")
        kind: ErrorKind = "path_not_found" if error.code == RESOURCE_NOT_FOUND else "io_error"
        # Omit the editor's error message from the audit log, since it could contain file content.
        cause = f"The request to the editor for {quote(self._path)} ended with error {error.code}"
        self._operation.fail(FsError(kind, cause))
        raise error


class BufferRead(BufferRequest):
    method = READ_TEXT_FILE

    def __init__(
        self,
        workspace: Workspace,
        request: ReadTextFileRequest,
        caller: Caller,
        editor_texts: EditorTexts | None,
        missing_as_empty: bool,
    ) -> None:
        self._read_operation = workspace.delegate_read(
            request.path, caller, line=request.line or None, limit=request.limit
        )
        super().__init__(workspace, request, self._read_operation)
        self._editor_texts, self._missing_as_empty = editor_texts, missing_as_empty

    def _finish(self, response: Message) -> ReadTextFileResponse:
        try:
            result, read = self._parse_result(response, ReadTextFileResponse), self._read_operation
        except RpcError as error:
            if error.code == RESOURCE_NOT_FOUND and self._missing_as_empty:
                return ReadTextFileResponse("")
            raise
        read.event.bytes = len(result.content.encode(errors="surrogatepass"))
        if self._editor_texts and read.hash_on_disk:
            self._editor_texts.record_read(read.event.path, result.content, read.hash_on_disk)
        read.succeed()
        return result


class BufferWrite(BufferRequest):
    """A write, preceded by a read of the editor's buffer if undo may need the replaced text."""

    method = WRITE_TEXT_FILE

    def __init__(
        self,
        workspace: Workspace,
        request: WriteTextFileRequest,
        caller: Caller,
        editor_texts: EditorTexts | None,
        local_messages: ServerMessageSender,
    ) -> None:
        write = workspace.delegate_write(request.path, request.content, caller)
        super().__init__(workspace, request, write)
        self._editor_texts, self._previous_text_response, self._new_digest = editor_texts, None, write.digest
        if (
            editor_texts
            and editor_texts.record_write(write.event.path)
            and (hash_on_disk := write.hash_on_disk)
        ):
            params = {"sessionId": request.session_id, "path": self._path, "_meta": SERVER_MESSAGE_META}
            self._previous_text_response, self._hash_on_disk = (
                local_messages.send_request(READ_TEXT_FILE, params),
                hash_on_disk,
            )

    def _finish(self, response: Message) -> WriteTextFileResponse:
        # The write was sent without awaiting the read, to preserve the order of the agent's requests. The
        # editor may therefore have written first: ignore a text that is still pending or equals the new text.
        if self._editor_texts and self._previous_text_response and self._previous_text_response.done():
            text = get_object(self._previous_text_response.result(), "result").get("content")
            if (
                type(text) is str
                and compute_text_digest(text.encode(errors="surrogatepass")) != self._new_digest
            ):
                self._editor_texts.record_replaced_text(self._operation.event.path, text, self._hash_on_disk)
        result = self._parse_result(response, WriteTextFileResponse)
        self._operation.succeed()
        return result
