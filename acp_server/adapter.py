"""The backend of ACP's two file methods: its interface, its default implementation, and error mapping."""

from typing import TYPE_CHECKING, Protocol

import attrs

from acp_server.fs import Caller, FsError, LineEnding, PathRules, Workspace, WriteResult
from acp_server.fs.memory import FileMemoryCache
from acp_server.fs.steps import Steps
from acp_server.fs.text import UTF8, Codec
from acp_server.operations.scheduler import MaybeAwaitable, Scheduler
from acp_server.protocol import jsonrpc
from acp_server.protocol.acp import (
    READ_TEXT_FILE,
    WRITE_TEXT_FILE,
    ReadTextFileRequest,
    ReadTextFileResponse,
    WriteTextFileRequest,
    WriteTextFileResponse,
)
from acp_server.protocol.params import param, structure

if TYPE_CHECKING:
    from acp_server.protocol.connection import Connection

READ_ROUTE = "ACP readTextFile"
WRITE_ROUTE = "ACP writeTextFile"

_NOT_FOUND = "Resource not found"
_PLAIN_UTF8 = Codec(UTF8)
_MAX_UNCONFINED_READ_BYTES = 100 * 1024 * 1024


class FileAdapter(Protocol):
    """Executes file requests. Each method must be either non-blocking or `async`.

    The `kind`, `hint` and `status` of an exception that has a `kind` are included in the error response.
    """

    def read_text(self, request: ReadTextFileRequest) -> MaybeAwaitable[ReadTextFileResponse]: ...

    def write_text(self, request: WriteTextFileRequest) -> MaybeAwaitable[WriteTextFileResponse]: ...


@attrs.define
class _RequestedFormat:
    bom: bool | None = param("bom", None, lenient=True)
    encoding: str | None = param("encoding", None, lenient=True)
    line_ending: LineEnding | None = param("lineEnding", None, lenient=True)


class WorkspaceAdapter:
    """Executes each request through a `Workspace`."""

    def __init__(self, workspace: Workspace, *, reads_are_local: bool = False) -> None:
        self.workspace = workspace
        self.scheduler = Scheduler()
        self._memories = FileMemoryCache(refuse_once=reads_are_local)

    def create_caller(self, route: str, session_id: str | None) -> Caller:
        """With a `session_id`, the caller shares that session's read state, for stale-write detection."""
        return Caller(
            route, session_id, None if session_id is None else self._memories.get_or_create(session_id)
        )

    def read_text(self, request: ReadTextFileRequest) -> MaybeAwaitable[ReadTextFileResponse]:
        workspace, caller = self.workspace, self.create_caller(READ_ROUTE, request.session_id)
        return self.scheduler.submit(
            lambda: read_from_disk(workspace, request, caller), workspace, request.path
        )

    def write_text(self, request: WriteTextFileRequest) -> MaybeAwaitable[WriteTextFileResponse]:
        steps = self._write_in_steps(request, self.create_caller(WRITE_ROUTE, request.session_id))
        return self.scheduler.submit(steps, self.workspace, request.path, is_slow=True, is_write=True)

    def _write_in_steps(self, request: WriteTextFileRequest, caller: Caller) -> Steps[WriteTextFileResponse]:
        yield from write_to_disk(self.workspace, request, caller)
        return WriteTextFileResponse()


def read_from_disk(
    workspace: Workspace, request: ReadTextFileRequest, caller: Caller, missing_as_empty: bool = False
) -> ReadTextFileResponse:
    try:
        text = workspace.read_text(
            request.path,
            line=request.line or None,
            limit=request.limit,
            shorten=False,  # ACP cannot report truncation, and agents write truncated text back
            caller=caller,
        )
    except FsError as error:
        if missing_as_empty and error.kind == "path_not_found":
            return ReadTextFileResponse("")
        raise
    if text.codec == _PLAIN_UTF8:
        return ReadTextFileResponse(text.content)
    return ReadTextFileResponse(text.content, {"bom": text.bom, "encoding": text.encoding})


def write_to_disk(workspace: Workspace, request: WriteTextFileRequest, caller: Caller) -> Steps[WriteResult]:
    text_format = structure(request.meta or {}, _RequestedFormat)
    return workspace.write_text_in_steps(
        request.path,
        request.content,
        encoding=text_format.encoding,
        bom=text_format.bom,
        line_ending=text_format.line_ending,
        parents=True,
        caller=caller,
    )


def unconfined_adapter() -> WorkspaceAdapter:
    """An adapter for any regular file that the process can access, with reads of up to 100 MiB."""
    rules = PathRules(protect_git=False, hide_secrets=False)
    return WorkspaceAdapter(
        Workspace("/", trusted=True, rules=rules, max_read_bytes=_MAX_UNCONFINED_READ_BYTES)
    )


def register_file_handlers(connection: Connection, adapter: FileAdapter) -> None:
    """Register the methods of `adapter` as the `fs/*` handlers of `connection`."""
    connection.register_handler(READ_TEXT_FILE, adapter.read_text, ReadTextFileRequest)
    connection.register_handler(WRITE_TEXT_FILE, adapter.write_text, WriteTextFileRequest)


def convert_to_rpc_error(error: Exception) -> Exception:
    """Convert an error that has a `kind` to an `RpcError`. Return any other error unchanged."""
    kind = getattr(error, "kind", None)
    if not isinstance(kind, str):
        return error
    details = {
        "errorKind": kind,
        "hint": getattr(error, "hint", None),
        "status": getattr(error, "status", None),
    }
    data = {name: value for name, value in details.items() if isinstance(value, str | int)}
    message = str(error)
    if kind != "path_not_found":
        return jsonrpc.RpcError(jsonrpc.INTERNAL_ERROR, message, data)
    # Agents match on this code and this message prefix to decide that they may create the file.
    message = message if message.startswith(_NOT_FOUND) else f"{_NOT_FOUND}: {message}"
    return jsonrpc.RpcError(jsonrpc.RESOURCE_NOT_FOUND, message, data)
