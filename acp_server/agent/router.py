"""Route each message between a client and its agent. `RouterState` holds the state.

`inspect_client_message` and `inspect_agent_message` return True if a message may be forwarded unchanged, and
False if they have handled it. The caller forwards it, so that a batch can be forwarded as a whole.
"""

import asyncio
import logging
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from acp_server.adapter import FileAdapter, convert_to_rpc_error, register_file_handlers
from acp_server.agent import negotiation
from acp_server.agent.client_requests import ClientRequestHandlers
from acp_server.agent.process import AgentExit
from acp_server.agent.profiles import Profile
from acp_server.agent.state import ClientRequest, ParsedMessage, RequestStage, RouterState, build_error
from acp_server.protocol import jsonrpc
from acp_server.protocol.channel import Channel
from acp_server.protocol.jsonrpc import Message, RequestId, filter_objects, get_object
from acp_server.session.approvals import PermissionRequest
from acp_server.session.buffers import BufferRequest
from acp_server.session.editor_notifier import EditorNotifier
from acp_server.session.files import SessionFiles
from acp_server.session.sessions import SessionRegistry

if TYPE_CHECKING:
    from acp_server.protocol.connection import Connection

_INSPECTED_UPDATES = ("subagent_update", "available_commands_update")
_MAX_EDITOR_REQUESTS = 1024
_MAX_EARLY_COMMAND_LISTS = 16

# Error codes, with their messages.
_ID_IN_USE = jsonrpc.INVALID_REQUEST, "The request id is already in use"
_CONNECTION_ENDED = jsonrpc.REQUEST_CANCELLED, "The connection ended"
_PROXY_UNSUPPORTED = (
    jsonrpc.METHOD_NOT_FOUND,
    "proxy/* methods are not supported: acp-server hosts an agent directly",
)
_TOO_MANY_EDITOR_REQUESTS = (
    jsonrpc.INTERNAL_ERROR,
    f"The editor has not answered {_MAX_EDITOR_REQUESTS} requests. Wait for those, then retry.",
)
_QUEUE_FULL = "Too many messages are queued for a session or turn that is starting. Retry after it starts."

log = logging.getLogger("acp_server")


def is_plain_update(value: Any) -> bool:
    """Whether `value` is an update that needs no inspection, as nearly all traffic is."""
    try:
        update = value["params"]["update"]
        return (
            value["method"] == "session/update"
            and value["jsonrpc"] == "2.0"
            and "id" not in value
            and "toolCallId" not in update
            and update["sessionUpdate"] not in _INSPECTED_UPDATES
        )
    except LookupError, TypeError:
        return False


class MessageRouter:
    def __init__(
        self, agent: Channel, sessions: SessionRegistry, profile: Profile, adapter: FileAdapter | None
    ) -> None:
        self.state = RouterState(agent, self.route_client_message)
        self._sessions = sessions
        is_sandboxed = sessions.settings.sandbox
        files = SessionFiles(sessions, profile, adapter, self._forward_to_editor, self.state.server_messages)
        # An embedder's adapter runs outside the sandbox, so with a sandbox each path is validated first.
        self._adapter = adapter if adapter and not is_sandboxed else files
        self._request_handlers = ClientRequestHandlers(self.state, sessions, files, profile)
        self._connection: Connection | None = None  # serves the agent's file requests
        self._tasks: set[asyncio.Task[None]] = set()
        # `proxy/*` could wrap any other method. The editor would run a `terminal/*` outside the sandbox.
        self._intercepted_prefixes = ("fs/", "proxy/", *(["terminal/"] if is_sandboxed else []))

    # From the client.

    def route_client_message(self, parsed: ParsedMessage) -> None:
        if self.inspect_client_message(parsed):
            self.state.send_to_agent(parsed)

    def inspect_client_message(self, parsed: ParsedMessage) -> bool:
        message, state = parsed.message, self.state
        if "method" not in message:
            return self._on_client_response(message)
        session_id = parsed.params.get("sessionId")
        self._apply_cancel(parsed)
        if type(session_id) is str and session_id in state.queued_messages:
            if not state.queue_message(session_id, parsed):
                log.warning("dropped a message: %s", _QUEUE_FULL)
                if "id" in message:
                    state.send_to_client(build_error(message["id"], jsonrpc.INTERNAL_ERROR, _QUEUE_FULL))
            return False
        if "id" not in message:  # omitting the id must not bypass a request's handler
            return not (
                message["method"] in self._request_handlers.handlers or message["method"].startswith("proxy/")
            )
        return self._on_client_request(parsed, session_id if type(session_id) is str else None)

    def _apply_cancel(self, parsed: ParsedMessage) -> None:
        """Cancel acp-server's work on a turn immediately, even if the message is queued for the agent."""
        method, params = parsed.message["method"], parsed.params
        if method == "session/cancel" and (session := self._sessions.find_session(params.get("sessionId"))):
            session.cancel()
        elif method == jsonrpc.CANCEL_REQUEST and type(params.get("requestId")) in jsonrpc.ID_TYPES:
            request = self.state.client_requests.get(params.get("requestId"))
            if request and request.turn and request.turn.pending_prompt_count == 1:
                request.turn.cancel()

    def _on_client_request(self, parsed: ParsedMessage, session_id: str | None) -> bool:
        state, request = self.state, ClientRequest(parsed.message["id"], parsed.message["method"])
        if state.agent_exit:
            state.send_to_client(state.build_exit_error(request, state.agent_exit))
        elif request.id in state.client_requests:
            state.send_to_client(build_error(request.id, *_ID_IN_USE))
        elif request.method.startswith("proxy/"):
            state.send_to_client(build_error(request.id, *_PROXY_UNSUPPORTED))
        else:
            state.client_requests[request.id] = request
            if request.method not in self._request_handlers.handlers:
                return True
            state.begin_preparing(request, session_id)
            self.start_task(self._request_handlers.handle(request, parsed))
            if state.client_reader:
                state.client_reader.yield_to_tasks()  # start the handler before dispatching the next line
        return False

    def _on_client_response(self, response: Message) -> bool:
        if self.state.server_messages.handle_response(response):
            return False
        agent_request = self.state.agent_requests.pop(response["id"], None)
        if agent_request:
            agent_request.handle_response(response)
        return not isinstance(agent_request, BufferRequest)  # the file handler responds to those itself

    # From the agent.

    def route_agent_message(self, parsed: ParsedMessage, size: int = 0) -> None:
        """`size` counts towards the byte limit on pending file requests."""
        if self.inspect_agent_message(parsed, size):
            self.state.deliver(parsed.encode(), self.state.agent.reader, parsed.message)

    def inspect_agent_message(self, parsed: ParsedMessage, size: int = 0) -> bool:
        method = parsed.message.get("method")
        if method is None:
            return self._on_agent_response(parsed)
        if "id" in parsed.message:
            return self._on_agent_request(parsed, parsed.message["id"], size)
        if method == "session/update":
            return self._on_update(parsed)
        if method == jsonrpc.CANCEL_REQUEST and self._connection and self._connection.cancel(parsed.params):
            # The id is that of a file request. Forward the cancel only if the editor is executing the
            # request.
            return parsed.params["requestId"] in self.state.agent_requests
        return not self.is_intercepted(method)

    def is_intercepted(self, method: str) -> bool:
        """Whether acp-server itself responds to the agent's `method`, possibly with error -32601."""
        return method.startswith(self._intercepted_prefixes)

    def _on_agent_request(self, parsed: ParsedMessage, request_id: RequestId, size: int) -> bool:
        state, method = self.state, parsed.message["method"]
        if request_id in state.agent_requests:  # a duplicate id could receive another request's approval
            state.agent.reply(build_error(request_id, *_ID_IN_USE).encode())
        elif self.is_intercepted(method):
            self._get_file_connection().dispatch(parsed.message, size)
        elif not state.accepts_responses:
            state.agent.reply(build_error(request_id, *_CONNECTION_ENDED).encode())
        elif len(state.agent_requests) >= _MAX_EDITOR_REQUESTS:
            state.agent.reply(build_error(request_id, *_TOO_MANY_EDITOR_REQUESTS).encode())
        else:
            is_permission_request = method == "session/request_permission"
            session = (
                self._sessions.find_session(parsed.params.get("sessionId")) if is_permission_request else None
            )
            state.agent_requests[request_id] = PermissionRequest(session, parsed.params) if session else None
            return True
        return False

    def _on_agent_response(self, parsed: ParsedMessage) -> bool:
        request = self.state.client_requests.get(parsed.message["id"])
        if request is None:
            return True
        if request.stage is not RequestStage.FORWARDED:  # not yet forwarded, or a duplicate response
            return False
        if request.response is None:
            del self.state.client_requests[request.id]
            return True
        request.stage = RequestStage.FINISHING
        hinted_response = negotiation.add_login_hint(parsed.message, self._sessions.settings)
        request.response.set_result(ParsedMessage(hinted_response) if hinted_response else parsed)
        self.state.agent.reader.yield_to_tasks()  # the next line may use the session that this response opens
        return False

    def _on_update(self, parsed: ParsedMessage) -> bool:
        session_id, update = parsed.params.get("sessionId"), get_object(parsed.params, "update")
        if update.get("sessionUpdate") == "available_commands_update":
            return self._on_command_list(parsed, update)
        if update.get("sessionUpdate") == "subagent_update":
            self._sessions.add_subagent(session_id, update.get("sessionId"))
        elif "toolCallId" in update and (session := self._sessions.find_session(session_id)):
            session.record_tool_call(update)
        return True

    def _on_command_list(self, parsed: ParsedMessage, update: Message) -> bool:
        """Add acp-server's commands to every list, because each list replaces the last in the editor."""
        session_id, agent_commands = (
            parsed.params.get("sessionId"),
            filter_objects(update.get("availableCommands")),
        )
        session, early_commands = self._sessions.find_session(session_id), self.state.early_commands
        if session is None:
            early_commands[str(session_id)] = agent_commands
            if len(early_commands) > _MAX_EARLY_COMMAND_LISTS:
                del early_commands[next(iter(early_commands))]
        elif session.id == session_id and isinstance(
            session.notifier, EditorNotifier
        ):  # not a subagent's list
            commands = session.notifier.commands
            commands.agent_commands = agent_commands
            if commands.builtin_commands:
                update = update | {"availableCommands": commands.list_available()}
                self.state.send_to_client(parsed.with_params(parsed.params | {"update": update}))
                return False
        return True

    # The agent's file requests.

    def _get_file_connection(self) -> Connection:
        """Created lazily: some agents respond to `initialize` faster than pygls can be imported."""
        if self._connection is None:
            from acp_server.protocol.connection import Connection

            self._connection = Connection(
                self._send_file_response, self.state.agent.reader, convert_to_rpc_error
            )
            register_file_handlers(self._connection, self._adapter)
        return self._connection

    def _send_file_response(self, line: bytes) -> None:
        """The response may originate from the editor, so a slow agent also pauses the editor's reader."""
        self.state.agent.reply(line)
        if self.state.client_reader:
            self.state.agent.writer.apply_backpressure(self.state.client_reader, line)

    def _forward_to_editor(self, agent_request: BufferRequest) -> None:
        """Reuse the agent's request id: it is unused on the editor's side, and a cancel refers to it."""
        state, request_id = self.state, self._get_file_connection().msg_id
        if not state.accepts_responses:
            agent_request.handle_response(build_error(request_id, *_CONNECTION_ENDED).message)
        elif len(state.agent_requests) >= _MAX_EDITOR_REQUESTS:
            agent_request.handle_response(build_error(request_id, *_TOO_MANY_EDITOR_REQUESTS).message)
        else:
            state.agent_requests[request_id] = agent_request
            request = {"jsonrpc": "2.0", "id": request_id, "method": agent_request.method}
            state.send_to_client(ParsedMessage(request).with_params(agent_request.pop_params()))

    # Shutdown.

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine` in a background task, which `handle_agent_exit` waits for."""
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)

    def stop_accepting_responses(self, *, notify_agent: bool = False) -> None:
        """Fail the agent's pending requests to the client, so that they are audited too."""
        self.state.accepts_responses = False
        for request_id in list(self.state.agent_requests):
            response = build_error(request_id, *_CONNECTION_ENDED)
            if self._on_client_response(response.message) and notify_agent:
                self.state.send_to_agent(response)

    async def finish_file_requests(self) -> None:
        if self._connection:
            await self._connection.wait_until_idle(cancel=True)

    async def handle_agent_exit(self, agent_exit: AgentExit) -> None:
        """End all turns and sessions, and fail pending and future client requests with `agent_exit`."""
        state = self.state
        state.agent_exit = agent_exit
        for request in [
            pending for pending in state.client_requests.values() if pending.stage is RequestStage.FORWARDED
        ]:
            response = state.build_exit_error(request, agent_exit)
            if self._on_agent_response(response):
                state.send_to_client(response)
        while self._tasks:
            await asyncio.wait(self._tasks)
        await self._sessions.aclose()
