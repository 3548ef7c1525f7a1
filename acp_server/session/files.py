"""Routes each file request of an agent to its session's workspace, on disk or through the editor."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import attrs

from acp_server.adapter import READ_ROUTE, WRITE_ROUTE, FileAdapter, read_from_disk, write_to_disk
from acp_server.fs import Caller, FsError, is_within, quote
from acp_server.fs.events import Intent
from acp_server.fs.steps import Steps
from acp_server.operations.scheduler import MaybeAwaitable, Scheduler
from acp_server.protocol.acp import (
    ReadTextFileRequest,
    ReadTextFileResponse,
    WriteTextFileRequest,
    WriteTextFileResponse,
)
from acp_server.session.buffers import BufferRead, BufferRequest, BufferWrite, resolve_editor_path
from acp_server.session.editor_notifier import ServerMessageSender
from acp_server.session.editor_texts import EditorTexts
from acp_server.session.notices import Denial
from acp_server.session.session import Session
from acp_server.session.sessions import SessionRegistry

FileRequest = ReadTextFileRequest | WriteTextFileRequest


class AgentFilePolicy(Protocol):
    """The part of an agent's profile that describes its file requests."""

    @property
    def has_write_marker(self) -> Callable[[Any], bool]: ...

    def is_note_file(self, resolved_path: str, /) -> bool: ...

    def has_read_fallback(self, path: str) -> bool: ...


class SessionFiles:
    """The `FileAdapter` of a bridge. If `adapter` is given, it authorizes each path and delegates to it."""

    def __init__(
        self,
        sessions: SessionRegistry,
        file_policy: AgentFilePolicy,
        adapter: FileAdapter | None,
        send_to_editor: Callable[[BufferRequest], None],
        local_messages: ServerMessageSender,
    ) -> None:
        self.uses_buffers = self.missing_as_empty = False  # both are set during `initialize`
        self._sessions = sessions
        self._settings = sessions.settings
        self._file_policy = file_policy
        self._adapter = adapter
        self._send_to_editor = send_to_editor
        self._local_messages = local_messages
        self._scheduler = Scheduler()

    def read_text(self, request: ReadTextFileRequest) -> MaybeAwaitable[ReadTextFileResponse]:
        session, caller = self._resolve_caller(request, READ_ROUTE, "read")
        on_done = functools.partial(self._update_notices, session, "reading", request.path)
        return _run_with_callback(lambda: self._read(session, request, caller), on_done)

    def write_text(self, request: WriteTextFileRequest) -> MaybeAwaitable[WriteTextFileResponse]:
        session, caller = self._resolve_caller(request, WRITE_ROUTE, "write")
        on_done = functools.partial(self._update_notices, session, "writing", request.path)
        return _run_with_callback(lambda: self._write(session, request, caller), on_done)

    def _read(
        self, session: Session, request: ReadTextFileRequest, caller: Caller
    ) -> MaybeAwaitable[ReadTextFileResponse]:
        workspace = session.workspace
        if self._adapter:
            checked_path = workspace.require_allowed(request.path, caller, writes=False)
            return self._adapter.read_text(attrs.evolve(request, path=checked_path))
        if self.uses_buffers and resolve_editor_path(workspace, request.path):
            buffer_request = BufferRead(
                workspace, request, caller, self._get_editor_texts(session), self.missing_as_empty
            )
            self._send_to_editor(buffer_request)
            return buffer_request.agent_response
        read = functools.partial(read_from_disk, workspace, request, caller, self.missing_as_empty)
        return self._scheduler.submit(read, workspace, request.path)

    def _write(
        self, session: Session, request: WriteTextFileRequest, caller: Caller
    ) -> MaybeAwaitable[WriteTextFileResponse]:
        workspace, approvals = session.workspace, session.approvals
        if self._adapter:
            checked_path = workspace.require_allowed(request.path, caller, writes=True)
            write = functools.partial(self._adapter.write_text, attrs.evolve(request, path=checked_path))
            # An adapter's writes may overlap, so consume the approval first, and restore it if the write
            # fails.
            if not approvals.consume_write(checked_path):
                return write()
            return _run_with_callback(
                write, lambda error: approvals.writes.append(checked_path) if error else None
            )
        if self.uses_buffers and (path := resolve_editor_path(workspace, request.path)):
            buffer_request = BufferWrite(
                workspace, request, caller, self._get_editor_texts(session), self._local_messages
            )
            self._send_to_editor(buffer_request)
            for memory in self._sessions.list_memories():  # the change may not reach the disk
                if memory is not caller.memory:
                    memory.record_write_by_other_session(path)
            if turn := session.turn:
                turn.shown_files.add(path)
            return buffer_request.agent_response
        steps = _write_and_consume_approval(session, request, caller)
        return self._scheduler.submit(steps, workspace, request.path, is_slow=True, is_write=True)

    def _get_editor_texts(self, session: Session) -> EditorTexts | None:
        return session.turn.editor_texts if session.turn and self._settings.history else None

    def _resolve_caller(self, request: FileRequest, route: str, intent: Intent) -> tuple[Session, Caller]:
        session = self._sessions.find_session(request.session_id)
        if session is None:
            cause = f"No session {quote(request.session_id)} is open"
            error = FsError("permission_denied", cause, "Use an open session's id.")
            raise self._settings.audit_trail.record_denial(
                error, route=route, session=request.session_id, intent=intent, path=request.path
            )
        authorize = functools.partial(self._authorize_outside_path, session, request.meta)
        caller = Caller(route, request.session_id, self._sessions.get_memory(request.session_id), authorize)
        # A file that the sandbox hides appears new to the agent, which would overwrite it without reading it.
        caller.must_have_read_outside = self._settings.sandbox and (
            self._settings.reads != "local" or _is_hidden_from_agent(session, request.path)
        )
        return session, caller

    def _authorize_outside_path(self, session: Session, meta: Any, path: str, is_write: bool) -> str | None:
        """Return the kind of grant that permits access to `path` outside the roots, or None to deny it."""
        settings, approvals = self._settings, session.approvals
        if path in (approvals.writes if is_write else approvals.reads):
            return "approval"
        # Under an approved directory, a request may read the files that the sandbox exposes.
        is_in_approved_directory = not is_write and any(
            is_within(path, directory) for directory in approvals.reads
        )
        if is_in_approved_directory and settings.sandbox and not _is_hidden_from_agent(session, path):
            return "approval"
        if settings.sandbox and self._file_policy.is_note_file(path):
            return "profile"
        is_marked = (
            is_write and settings.outside_writes == "marked" and self._file_policy.has_write_marker(meta)
        )
        for plugin in session.plugins if is_marked else ():
            plugin.record_approval(session, (), [path])
        return "marker" if is_marked else None

    def _update_notices(self, session: Session, verb: str, path: str, error: BaseException | None) -> None:
        """Queue a denial notice for the end of the turn, or remove it if the agent gets access after all."""
        is_outside = isinstance(error, FsError) and error.kind == "path_outside_workspace"
        if error is None or (is_outside and verb == "reading" and self._file_policy.has_read_fallback(path)):
            session.notices.remove_denial((verb, path))
        elif isinstance(error, FsError) and error.kind != "path_not_found":
            display_path = session.workspace.to_relative_path(path) if path.startswith("/") else path
            session.notices.add_denial(Denial.from_error(verb, display_path, error), (verb, path))


def _write_and_consume_approval(
    session: Session, request: WriteTextFileRequest, caller: Caller
) -> Steps[WriteTextFileResponse]:
    """The scheduler serializes the writes to one file, so two writes cannot use the same approval."""
    result = yield from write_to_disk(session.workspace, request, caller)
    session.approvals.consume_write(result.path)
    return WriteTextFileResponse()


def _is_hidden_from_agent(session: Session, path: str) -> bool:
    return any(plugin.is_hidden_from_agent(path) for plugin in session.plugins)


def _run_with_callback[T](
    operation: Callable[[], MaybeAwaitable[T]], on_done: Callable[[BaseException | None], None]
) -> MaybeAwaitable[T]:
    """Start `operation`, and call `on_done` with its error or None, unless it is cancelled."""
    try:
        result = operation()
    except Exception as error:
        on_done(error)
        raise
    if not isinstance(result, Awaitable):
        on_done(None)
        return result
    future = asyncio.ensure_future(result)
    future.add_done_callback(lambda _: None if future.cancelled() else on_done(future.exception()))
    return future
