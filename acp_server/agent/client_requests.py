"""Handlers for the client requests that acp-server intercepts, each from arrival to response."""

import logging
from collections.abc import Awaitable, Callable

from acp_server.adapter import convert_to_rpc_error
from acp_server.agent import negotiation
from acp_server.agent.profiles import Profile, find_profile_by_agent_info
from acp_server.agent.state import ClientRequest, ParsedMessage, RouterState, build_error
from acp_server.fs import FsError
from acp_server.protocol import jsonrpc
from acp_server.protocol.jsonrpc import Message, filter_objects, get_object
from acp_server.session.commands import CommandList
from acp_server.session.editor_notifier import EditorNotifier
from acp_server.session.files import SessionFiles
from acp_server.session.notifier import format_code
from acp_server.session.session import Session
from acp_server.session.sessions import ID_ASSIGNING_METHODS, OPENING_METHODS, SessionRegistry

_CLOSING_METHODS = ("session/close", "session/archive", "session/delete")

log = logging.getLogger("acp_server")


class ClientRequestHandlers:
    def __init__(
        self, state: RouterState, sessions: SessionRegistry, files: SessionFiles, profile: Profile
    ) -> None:
        self._state = state
        self._sessions = sessions
        self._files = files
        self._profile = profile
        self._last_opened_session: Session | None = None
        self.handlers: dict[str, Callable[[ClientRequest, ParsedMessage], Awaitable[None]]] = {
            "initialize": self._handle_initialize,
            **dict.fromkeys(OPENING_METHODS, self._handle_open),
            **dict.fromkeys(_CLOSING_METHODS, self._handle_close),
            "session/list": self._handle_list,
            "session/options": self._handle_options,
            "session/prompt": self._handle_prompt,
        }

    async def handle(self, request: ClientRequest, parsed: ParsedMessage) -> None:
        """Run the handler for `request`, which either sends the response or raises `FsError` to deny it."""
        try:
            await self.handlers[request.method](request, parsed)
            return
        except FsError as error:
            log.warning("%s", error)
            data = getattr(convert_to_rpc_error(error), "data", None)
            response = build_error(request.id, jsonrpc.INVALID_PARAMS, error.message, data)
        except Exception as error:
            log.error("%s failed with %s", request.method, type(error).__name__)
            response = build_error(request.id, jsonrpc.INTERNAL_ERROR, "Internal error in acp-server")
        # Otherwise the handler responded before it failed.
        if self._state.client_requests.get(request.id) is request:
            self._state.send_response(request, response)

    async def _handle_initialize(self, request: ClientRequest, parsed: ParsedMessage) -> None:
        params, settings = negotiation.convert_to_version_1(parsed.params), self._sessions.settings
        self._files.uses_buffers = negotiation.uses_editor_buffers(params, settings)
        agent_request = parsed.with_params(negotiation.build_agent_params(params, settings))
        response = await self._state.forward_request(request, agent_request)
        named_profile = find_profile_by_agent_info(get_object(response.result, "agentInfo").get("name"))
        self._files.missing_as_empty = (named_profile or self._profile).reads_missing_as_empty
        rewritten = negotiation.rewrite_initialize_response(response.message, settings)
        self._state.send_response(request, ParsedMessage(rewritten) if rewritten else response)

    async def _handle_open(self, request: ClientRequest, parsed: ParsedMessage) -> None:
        commands = CommandList(
            command for safeguard in self._sessions.plugins for command in safeguard.commands
        )
        notifier = EditorNotifier(self._state.server_messages, commands)
        session = self._sessions.create_session(
            parsed.params, notifier, is_fork=request.method == "session/fork"
        )
        await session.open(self._sessions.plugins)
        # `session_to_close` is the new session if the request fails, or else a previous one with the same id.
        if request.method in ID_ASSIGNING_METHODS:
            response = await self._state.forward_request(request, parsed)
            session_id = response.result.get("sessionId")
            session_to_close = self._sessions.add(session_id, session) if type(session_id) is str else session
        else:
            response, session_to_close = await self._reopen_session(request, parsed, session)
        self._state.send_response(request, response)
        if session_to_close is not session:
            commands.agent_commands = self._state.early_commands.pop(session.id, commands.agent_commands)
            notifier.start_sending(session.id)
            self._last_opened_session = session
        if session_to_close:
            await session_to_close.close()

    async def _reopen_session(
        self, request: ClientRequest, parsed: ParsedMessage, session: Session
    ) -> tuple[ParsedMessage, Session | None]:
        """Load or resume `session`. Return the response and the session to close.

        The session is registered first, because the agent may send file requests before it responds.
        """
        session_id = str(parsed.params.get("sessionId"))
        previous_session = self._sessions.add(session_id, session)
        response = await self._state.forward_request(request, parsed)
        if response.message.get("error") is None:
            return response, previous_session
        if self._sessions.find_session(session_id) is session:  # restore the session that it replaced
            self._sessions.remove(session_id)
            if previous_session and not previous_session.is_closed:  # its request may also have failed
                self._sessions.add(session_id, previous_session)
        elif previous_session:
            await previous_session.close()
        return response, session

    async def _handle_close(self, request: ClientRequest, parsed: ParsedMessage) -> None:
        response, session = await self._state.forward_request(request, parsed), None
        if "result" in response.message:
            is_permanent = request.method == "session/delete"
            session = self._sessions.remove(str(parsed.params.get("sessionId")), permanently=is_permanent)
        if session:
            await session.close()
        self._state.send_response(request, response)

    async def _handle_list(self, request: ClientRequest, parsed: ParsedMessage) -> None:
        """Resend the commands. Zed sends `session/list` after rendering a chat, and drops earlier lists."""
        session, self._last_opened_session = self._last_opened_session, None
        if session and not session.is_closed and isinstance(session.notifier, EditorNotifier):
            session.notifier.advertise_commands()
        self._state.send_response(request, await self._state.forward_request(request, parsed))

    async def _handle_options(self, request: ClientRequest, parsed: ParsedMessage) -> None:
        """Validate the roots: no session is opened, but the agent reads settings from those directories."""
        self._sessions.validate_roots(parsed.params)
        self._state.send_response(request, await self._state.forward_request(request, parsed))

    async def _handle_prompt(self, request: ClientRequest, parsed: ParsedMessage) -> None:
        session = self._sessions.find_session(parsed.params.get("sessionId"))
        text = _get_prompt_text(parsed.params)
        if session is None:
            if self._sessions.plugins:  # they cannot be applied to a turn without a session
                raise FsError("permission_denied", "No such session is open", "Open a new session.")
            self._state.send_response(request, await self._state.forward_request(request, parsed))
        elif isinstance(session.notifier, EditorNotifier) and (
            invocation := session.notifier.commands.parse_invocation(text)
        ):
            command, arguments = invocation
            try:
                await command.run(session, arguments)
            except FsError as error:
                session.notifier.send_notice(format_code(error.message))
            session.flush_notices()
            self._state.send_response(request, _build_stop_response(request, "end_turn"))
        else:
            await self._run_turn(request, parsed, session, text)

    async def _run_turn(
        self, request: ClientRequest, parsed: ParsedMessage, session: Session, text: str
    ) -> None:
        turn = request.turn = session.accept_prompt(text)
        if self._state.has_queued_cancel(request):  # the cancel arrived before the turn existed
            session.cancel()
        response, stop_reason = None, None
        try:
            if await turn.start():
                if extra_blocks := turn.pop_prompt_blocks():
                    blocks = [*filter_objects(parsed.params.get("prompt")), *extra_blocks]
                    parsed = parsed.with_params(parsed.params | {"prompt": blocks})
                response = await self._state.forward_request(request, parsed)
                stop_reason = response.result.get("stopReason")
            else:  # the prompt was never forwarded, so no response will arrive
                stop_reason = "cancelled"
                self._state.send_response(request, _build_stop_response(request, stop_reason))
        finally:
            await turn.end(stop_reason if type(stop_reason) is str else None)
        if response:
            self._state.send_response(request, response)


def _get_prompt_text(params: Message) -> str:
    """The first text block of a prompt. Editors add their own context in later blocks."""
    texts = (
        block.get("text") for block in filter_objects(params.get("prompt")) if block.get("type") == "text"
    )
    return next((text for text in texts if type(text) is str), "")


def _build_stop_response(request: ClientRequest, reason: str) -> ParsedMessage:
    return ParsedMessage({"jsonrpc": "2.0", "id": request.id, "result": {"stopReason": reason}})
