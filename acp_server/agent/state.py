"""The state of `MessageRouter`, and its methods for sending messages.

Three parties assign request ids, so there are three tables, each keyed by id:

    client_requests            client to agent        PREPARING → FORWARDED → FINISHING
    agent_requests             agent to client        until the client responds
    server_messages.requests   acp-server to client   until the client responds, or it is cancelled

Most client requests are FORWARDED throughout. One that opens a session or starts a turn is PREPARING while
the session plugins start, and FINISHING while they end and its response is withheld. While a request is
PREPARING, later messages for its session wait in `queued_messages`, which preserves their order.

An entry is removed only with a response. After the agent exits, acp-server generates the responses.
"""

import asyncio
import collections
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from acp_server.agent.process import AgentExit
from acp_server.protocol import jsonrpc
from acp_server.protocol.acp import STARTUP_ERROR
from acp_server.protocol.channel import Channel, LineReader
from acp_server.protocol.jsonrpc import Message, RequestId, build_error_response, dumps, get_object
from acp_server.session.approvals import PermissionRequest
from acp_server.session.buffers import BufferRequest
from acp_server.session.editor_notifier import ServerMessageSender
from acp_server.session.turn import Turn

# Sends to the client. Its arguments are the bytes, the reader to pause if the client is slow, and the parsed
# value.
Deliver = Callable[[bytes, LineReader | None, Any], None]

# Hard limits, not back-pressure: the client's next line may be the cancel or response that unblocks the
# queue.
_MAX_QUEUED_BYTES = 64 * 1024 * 1024
_MAX_QUEUED_MESSAGES = 1024


class ParsedMessage(NamedTuple):
    """A message and its original `line`, which is None if acp-server created or modified the message."""

    message: Message
    line: bytes | None = None

    @property
    def params(self) -> Message:
        return get_object(self.message, "params")

    @property
    def result(self) -> Message:
        return get_object(self.message, "result")

    def with_params(self, params: Message) -> ParsedMessage:
        return ParsedMessage(self.message | {"params": params})

    def encode(self) -> bytes:
        return self.line or dumps(self.message)


def build_error(request_id: RequestId, code: int, cause: str, data: Any = None) -> ParsedMessage:
    return ParsedMessage(build_error_response(request_id, code, cause, data))


class RequestStage(enum.Enum):
    PREPARING = enum.auto()
    FORWARDED = enum.auto()
    FINISHING = enum.auto()


@attrs.define
class ClientRequest:
    id: RequestId
    method: str
    stage: RequestStage = RequestStage.FORWARDED
    # None if the response is forwarded without a handler.
    response: asyncio.Future[ParsedMessage] | None = None
    turn: Turn | None = None
    blocked_session_id: str | None = None  # the session whose messages are queued behind this request


class RouterState:
    deliver: Deliver  # set when the client connects

    def __init__(self, agent: Channel, route_message: Callable[[ParsedMessage], None]) -> None:
        """`route_message` receives each message of `queued_messages` when its session is unblocked."""
        self.client_requests: dict[RequestId, ClientRequest] = {}
        self.agent_requests: dict[RequestId, PermissionRequest | BufferRequest | None] = {}
        self.server_messages = ServerMessageSender(
            lambda message: self.send_to_client(ParsedMessage(message))
        )
        self.queued_messages: dict[str, collections.deque[ParsedMessage]] = {}  # by session id
        self.early_commands: dict[str, list[Message]] = {}  # the agent's lists, for sessions not yet open
        self.accepts_responses = True  # from the client; False once they can no longer arrive or be used
        self.agent_exit: AgentExit | None = None
        self.failed_request_count = 0  # client requests that failed because the agent had exited
        self.agent = agent
        self.client_reader: LineReader | None = None  # None for the daemon, which uses no pipe
        self._route_message = route_message
        self._queued_bytes = 0

    def send_to_agent(self, parsed: ParsedMessage) -> None:
        self.agent.writer.send(parsed.encode(), self.client_reader)

    def send_to_client(self, parsed: ParsedMessage) -> None:
        """Send a generated or withheld message. A slow client pauses the reader that caused it."""
        source = self.agent.reader if "method" in parsed.message else self.client_reader
        self.deliver(parsed.encode(), source, parsed.message)

    def begin_preparing(self, request: ClientRequest, session_id: str | None) -> None:
        """Withhold `request` and its session's later messages until `forward_request` or `send_response`."""
        request.stage, request.blocked_session_id = RequestStage.PREPARING, session_id
        if session_id is not None:
            self.queued_messages[session_id] = collections.deque()

    async def forward_request(self, request: ClientRequest, parsed: ParsedMessage) -> ParsedMessage:
        """Send a request that is PREPARING, and wait for its response."""
        if self.agent_exit:
            return self.build_exit_error(request, self.agent_exit)
        self.send_to_agent(parsed)
        request.stage, request.response = RequestStage.FORWARDED, asyncio.Future()
        self._unblock_session(request)
        return await request.response

    def send_response(self, request: ClientRequest, response: ParsedMessage) -> None:
        del self.client_requests[request.id]
        self.send_to_client(response)
        self._unblock_session(request)

    def build_exit_error(self, request: ClientRequest, agent_exit: AgentExit) -> ParsedMessage:
        self.failed_request_count += 1
        code = STARTUP_ERROR if request.method == "initialize" else jsonrpc.INTERNAL_ERROR
        data = {"exitCode": agent_exit.code, "signal": agent_exit.signal_name}
        return build_error(request.id, code, agent_exit.explanation, data)

    def queue_message(self, session_id: str, parsed: ParsedMessage) -> bool:
        """Queue `parsed` for its session. Return False if the queue is full; one cancel always fits."""
        queue = self.queued_messages[session_id]
        is_new_cancel = _is_cancel(parsed) and not (queue and _is_cancel(queue[-1]))
        if self._queued_bytes >= _MAX_QUEUED_BYTES and not is_new_cancel:
            return False
        # Store only the bytes, because a parsed message can be 30 times as large.
        queue.append(ParsedMessage({"method": parsed.message["method"]}, parsed.encode()))
        self._queued_bytes += _get_queued_size(queue[-1])
        return True

    def has_queued_cancel(self, request: ClientRequest) -> bool:
        session_id = request.blocked_session_id
        return session_id is not None and any(map(_is_cancel, self.queued_messages[session_id]))

    def _unblock_session(self, request: ClientRequest) -> None:
        session_id, request.blocked_session_id = request.blocked_session_id, None
        if session_id is None:
            return
        queue = self.queued_messages.pop(session_id)
        while queue and session_id not in self.queued_messages:
            self._queued_bytes -= _get_queued_size(queue[0])
            line = queue.popleft().encode()
            self._route_message(ParsedMessage(jsonrpc.loads(line), line))
        if queue:  # a dequeued request is now PREPARING, and blocks the rest
            self.queued_messages[session_id] = queue


def _is_cancel(parsed: ParsedMessage) -> bool:
    return bool(parsed.message["method"] == "session/cancel")


def _get_queued_size(parsed: ParsedMessage) -> int:
    """The message's size, with a minimum that makes the byte limit enforce the count limit too."""
    return max(len(parsed.encode()), _MAX_QUEUED_BYTES // _MAX_QUEUED_MESSAGES)
