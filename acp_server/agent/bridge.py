"""The bridge between a client and an agent: line I/O and the agent's lifecycle.

Every line is parsed to determine its type, but the original bytes are forwarded. `MessageRouter` decides how
each message is handled.
"""

import functools
import logging
import signal
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import anyio
import orjson

from acp_server.adapter import FileAdapter
from acp_server.agent.plugins import create_sessions
from acp_server.agent.process import AgentExit, AgentProcess
from acp_server.agent.router import MessageRouter, is_plain_update
from acp_server.agent.state import Deliver, ParsedMessage, build_error
from acp_server.fs import quote
from acp_server.lifetime import wait_for_first
from acp_server.protocol import jsonrpc
from acp_server.protocol.channel import Channel, LineReader
from acp_server.protocol.framing import DroppedMessage, Line
from acp_server.protocol.jsonrpc import Message, dumps, is_blank, is_message, loads
from acp_server.protocol.large_json import ParseLimitError
from acp_server.settings import Settings

_CR = ord("\r")
_NO_ACP_HINT = "It never spoke ACP. If it is not meant to, start it with `acp-server run -- COMMAND`"
_EXIT_GRACE_SECONDS = 0.5  # for an agent to exit voluntarily after its pipes close
_RESPONSE_GRACE_SECONDS = 2.0  # for an agent that closed its stdin to respond to earlier requests

log = logging.getLogger("acp_server")


class Bridge:
    """Connects one agent to one client. Call `connect`, then `run`."""

    def __init__(self, agent: AgentProcess, settings: Settings, adapter: FileAdapter | None = None) -> None:
        """Start `agent` with `settings`, unless it is already running with them."""
        self._agent = agent.start(settings)
        self.channel = Channel(agent.stdout, agent.stdin)
        self.sessions = create_sessions(agent, settings)
        self._router = MessageRouter(self.channel, self.sessions, agent.profile, adapter)
        self.state = self._router.state
        self.was_stopped = False  # `stop_agent` terminated the agent, so its exit status is meaningless
        self._closed_stream: str | None = None  # the pipe whose closing caused the agent's termination
        self._is_stopping = False
        self.has_sent_message = False  # whether the agent has sent valid JSON-RPC

    def connect(self, deliver: Deliver, client_reader: LineReader | None = None) -> None:
        """With a `client_reader`, the client is on a pipe, and `deliver` may receive multiple lines."""
        self.state.deliver, self.state.client_reader = deliver, client_reader
        self._router.start_task(self.sessions.start())
        self.channel.reader.start(self._on_agent_line)

    async def run(self) -> AgentExit:
        """Relay until the agent exits and every request has a response. Cancellation stops the agent."""
        try:
            await wait_for_first(
                self._agent.wait, self._stop_agent_after_stdout_closes, self._stop_agent_after_stdin_closes
            )
            self.channel.reader.stop_after_drain()
            self._router.stop_accepting_responses()
            await self.channel.reader.ended.wait()
        finally:
            with anyio.CancelScope(shield=True):
                agent_exit = await self._shut_down()
        return agent_exit

    async def stop_agent(self) -> None:
        """Stop the agent gracefully: close its stdin, and terminate it after a grace period."""
        self._is_stopping = True
        with anyio.move_on_after(_EXIT_GRACE_SECONDS):
            await self.channel.writer.drain()
        self.channel.writer.stop()
        self._agent.close_stdin()
        await anyio.sleep(_EXIT_GRACE_SECONDS)
        self.was_stopped = True
        self._agent.terminate()

    def fail_agent_requests(self) -> None:
        """The client can no longer respond, so fail the agent's pending and later requests to it."""
        self._router.stop_accepting_responses(notify_agent=True)

    def revoke_session(self, session_id: str) -> None:
        """Revoke a session's file access, whether or not the agent supports `session/close`."""
        if session := self.sessions.remove(session_id, permanently=True):
            self._router.start_task(session.close())

    def receive_client_line(self, line: Line, source: LineReader | None = None) -> None:
        """Route a client's `line`. A slow agent pauses `source`, by default the client's reader."""
        value = _parse_line(line)
        forwarded: Line | None = line
        if type(line) is bytes and is_message(value):
            forwarded = line if self._router.inspect_client_message(ParsedMessage(value, line)) else None
        elif type(value) is list:
            items = _filter_batch(value, self._reject_from_client)
            accepted = [
                item
                for item in items
                if not is_message(item) or self._router.inspect_client_message(ParsedMessage(item))
            ]
            forwarded = line if len(accepted) == len(value) else dumps(accepted) if accepted else None
        # Uninspected, so it must not be forwarded.
        elif type(value) is ParseLimitError and type(line) is bytes:
            _reject_over_limit(line, value, self._router.route_client_message, self.state.send_to_client)
            forwarded = None
        else:  # forward it for the agent to reject, unless it is a malformed message with an id
            for dropped in DroppedMessage.find_all(line):
                self._reject_from_client(dropped)
                forwarded = None
        if type(forwarded) is bytes:
            self.channel.writer.send(forwarded, source or self.state.client_reader)

    def _on_agent_line(self, line: Line) -> None:
        value, reader = _parse_line(line), self.channel.reader
        is_plain = is_plain_update(value)
        has_message = is_plain or any(map(is_message, value if type(value) is list else [value]))
        if not (has_message and isinstance(line, bytes)):
            self._drop_agent_line(line, value)
            return
        self.has_sent_message = True
        # Some clients also treat CR as a line end, and would parse messages that were never inspected. In
        # valid JSON, a CR can only be white space.
        if _CR in line and _CR in line[:-1]:
            line = line.replace(b"\r", b" ")
        if is_plain:
            if self.state.client_reader:  # forwarding consecutive updates in one write saves about 25%
                line = b"\n".join([line, *reader.take_while(_is_plain_line)])
            self.state.deliver(line, reader, value)
        elif type(value) is list:
            self._route_agent_batch(value, line)
        else:
            self._router.route_agent_message(ParsedMessage(value, line), len(line))

    def _route_agent_batch(self, batch: list[Any], line: bytes) -> None:
        """Forward the client's messages as a batch, and handle intercepted ones as individual lines."""
        forwarded: list[Message] = []
        callbacks: list[Callable[[], None]] = []
        for item in filter(is_message, _filter_batch(batch, self._reject_from_agent)):
            if self._router.is_intercepted(item.get("method", "")):
                callbacks.append(
                    functools.partial(
                        self._router.route_agent_message, ParsedMessage(item), len(line) // len(batch)
                    )
                )
            elif self._router.inspect_agent_message(ParsedMessage(item)):
                forwarded.append(item)
        if forwarded:
            self.state.deliver(
                line if len(forwarded) == len(batch) else dumps(forwarded), self.channel.reader, forwarded
            )
        self.channel.reader.insert_callbacks(callbacks)

    def _drop_agent_line(self, line: Line, value: Any) -> None:
        if type(value) is ParseLimitError and type(line) is bytes:
            _reject_over_limit(line, value, self._router.route_agent_message, self._reply_to_agent)
            return
        dropped_messages = DroppedMessage.find_all(line)
        for dropped in dropped_messages:
            self._reject_from_agent(dropped)
        if not dropped_messages and type(line) is bytes and not is_blank(line):
            log.warning("the agent printed %s", quote(line[:2000].decode(errors="replace")))

    def _reject_from_client(self, dropped: DroppedMessage) -> None:
        _reject_message(dropped, self._router.route_client_message, self.state.send_to_client)

    def _reject_from_agent(self, dropped: DroppedMessage) -> None:
        _reject_message(dropped, self._router.route_agent_message, self._reply_to_agent)

    def _reply_to_agent(self, response: ParsedMessage) -> None:
        self.channel.reply(response.encode())

    async def _stop_agent_after_stdout_closes(self) -> NoReturn:
        await self.channel.reader.ended.wait()
        await self._stop_unreachable_agent("stdout")

    async def _stop_agent_after_stdin_closes(self) -> NoReturn:
        await self.channel.writer.wait_closed()
        with anyio.move_on_after(_RESPONSE_GRACE_SECONDS):
            while self.state.client_requests:
                await anyio.sleep(_EXIT_GRACE_SECONDS / 10)
        await self._stop_unreachable_agent("stdin")

    async def _stop_unreachable_agent(self, closed_stream: str) -> NoReturn:
        """Terminate the agent, so that its exit fails the pending requests and ends its turns."""
        while True:
            await anyio.sleep(_EXIT_GRACE_SECONDS)
            if not self._is_stopping:
                self._closed_stream = self._closed_stream or closed_stream
            if closed_stream == "stdout" or not self._is_stopping:  # `stop_agent` closes stdin itself
                self._agent.terminate()

    async def _shut_down(self) -> AgentExit:
        self.channel.reader.stop()
        self._agent.terminate()
        self._router.stop_accepting_responses()
        await self._router.finish_file_requests()
        self.channel.writer.stop()
        agent_exit = await self._agent.wait()
        if self.was_stopped:
            agent_exit = agent_exit._replace(cause="The agent was stopped, because its client disconnected")
        elif self._closed_stream and agent_exit.shell_status in (0, 128 + signal.SIGTERM):  # else it crashed
            agent_exit = agent_exit._replace(
                cause=f"{agent_exit.cause}, after it closed its {self._closed_stream}"
            )
        if not self.has_sent_message and (agent_exit.code is not None or self.was_stopped):
            agent_exit = agent_exit._replace(cause=f"{agent_exit.cause}. {_NO_ACP_HINT}")
        try:
            await self._router.handle_agent_exit(agent_exit)
        finally:
            self._agent.close()
        return agent_exit


def _parse_line(line: Line) -> Any:
    """The parsed value, a `ParseLimitError`, or None if `line` is not JSON."""
    try:
        return loads(line) if type(line) is bytes else None
    except ParseLimitError as error:
        return ParseLimitError(*error.args)  # without the traceback, which references the parser's buffers
    except ValueError:
        return None


def _is_plain_line(line: Line) -> bool:
    """A false negative is safe: `_on_agent_line` then parses the line again."""
    try:
        return type(line) is bytes and _CR not in line and is_plain_update(orjson.loads(line))
    except ValueError:
        return False


def _filter_batch(batch: list[Any], reject: Callable[[DroppedMessage], None]) -> Iterator[Any]:
    """Reject malformed messages, and all requests if `batch` is too long. Yield the other items."""
    is_too_long = len(batch) > jsonrpc.MAX_BATCH_MESSAGES
    for item in batch:
        if not is_message(item) and (dropped := DroppedMessage.from_value(item)):
            reject(dropped)
        elif is_too_long and is_message(item) and "method" in item and "id" in item:
            reject(DroppedMessage(item["id"], cause=jsonrpc.BATCH_TOO_LONG))
        else:
            yield item


def _reject_over_limit(
    line: bytes,
    error: ParseLimitError,
    forward: Callable[[ParsedMessage], None],
    reply: Callable[[ParsedMessage], None],
) -> None:
    messages = DroppedMessage.from_limit_error(line, error)
    for message in messages:
        _reject_message(message, forward, reply)
    if jsonrpc.is_batch(line) and messages[0].id is None:
        reply(build_error(None, jsonrpc.INVALID_REQUEST, str(error)))


def _reject_message(
    dropped: DroppedMessage, forward: Callable[[ParsedMessage], None], reply: Callable[[ParsedMessage], None]
) -> None:
    """Send an error response to the peer that is waiting on the `dropped` message."""
    log.warning("dropped a message: %s", dropped.cause)
    error = build_error(dropped.id, jsonrpc.INVALID_REQUEST, dropped.cause)
    if dropped.is_response:
        forward(error)
    elif dropped.id is not None:
        reply(error)
