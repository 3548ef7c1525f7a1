"""The daemon's connection to an agent's bridge. It is the ACP client, as an editor is in host mode."""

import asyncio
import logging
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

import anyio
import anyio.to_thread

from acp_server import IDENTITY
from acp_server.agent.bridge import Bridge
from acp_server.agent.process import AgentProcess
from acp_server.protocol.acp import PROTOCOL_VERSION
from acp_server.protocol.channel import LineReader
from acp_server.protocol.connection import Connection
from acp_server.protocol.jsonrpc import INVALID_PARAMS, Message, RpcError, dumps, get_object
from acp_server.serve.daemon_limits import DaemonLimits
from acp_server.serve.registry import WorkspaceRegistry
from acp_server.serve.responses import ApiError

if TYPE_CHECKING:
    from acp_server.serve.http_session import HttpSession

# Takes a workspace directory and starts an agent for it.
BridgeFactory = Callable[[str], Awaitable[Bridge]]

log = logging.getLogger("acp_server")


async def start_default_bridge(
    command: Sequence[str], registry: WorkspaceRegistry, token: str | None, cwd: str
) -> Bridge:
    """The `BridgeFactory` for an agent that is specified as a command."""
    settings = registry.get_workspace(cwd).settings.apply_mode_defaults("serve").copy_with(workspaces=[cwd])
    # Remove every variable that contains the token, or the agent could approve its own permission requests.
    env = {name: value for name, value in os.environ.items() if not (token and _contains_token(value, token))}
    agent = await anyio.to_thread.run_sync(AgentProcess(command, cwd=cwd, env=env).start, settings)
    return Bridge(agent, settings)


def _contains_token(value: str, token: str) -> bool:
    """A short token matches only as a whole word, since it could be a substring of PATH by chance."""
    return token in (value if len(token) >= 12 else re.split(r"[\s=,;\"']", value))


def format_rpc_error(error: RpcError) -> str:
    """Append `data.details`, where the official SDKs put the cause of an "Internal error"."""
    details = get_object(error.data).get("details")
    return f"{error.message}: {details}" if isinstance(details, str) else error.message


class AgentConnection:
    """The ACP client connection to one running agent."""

    def __init__(self, bridge: Bridge, limits: DaemonLimits) -> None:
        self.http_sessions: dict[str, HttpSession] = {}  # keyed by the agent's session id
        self.sessions = bridge.sessions
        self._bridge = bridge
        self._limits = limits
        self._can_close_sessions = self._is_stopping = False
        self._early_updates: list[Message] = []  # received before the response to session/new
        self._remaining_early_bytes = 0  # capacity left in `_early_updates`
        self.connection = Connection(bridge.receive_client_line)
        self.connection.register_handler("session/update", self._on_update)
        self.connection.register_handler("session/request_permission", self._on_permission_request)
        bridge.connect(self._receive)
        self._run_task = asyncio.create_task(self._run())

    @property
    def is_alive(self) -> bool:
        return not self._run_task.done() and self._bridge.state.agent_exit is None

    async def initialize(self) -> None:
        params = {"protocolVersion": PROTOCOL_VERSION, "clientInfo": IDENTITY, "clientCapabilities": {}}
        capabilities = get_object(await self.call("initialize", params), "agentCapabilities")
        self._can_close_sessions = get_object(capabilities, "sessionCapabilities").get("close") is not None

    async def new_session(
        self, cwd: str, create_session: Callable[[Message], HttpSession]
    ) -> HttpSession | None:
        """Send session/new, and pass its result to `create_session`.

        Return None if the result has no new session id, or the agent is stopping.
        """
        http_session, is_awaited = None, True

        def on_result(result: Message) -> None:
            nonlocal http_session
            session_id = result.get("sessionId")
            if not isinstance(session_id, str) or session_id in self.http_sessions:
                return
            if self._is_stopping or not is_awaited:
                self.close_session(session_id)
                return
            http_session = self.http_sessions[session_id] = create_session(result)
            self._remaining_early_bytes = 0
            for params in self._early_updates:
                self._on_update(params)

        self._remaining_early_bytes = self._limits.early_update_bytes
        try:
            await self.call("session/new", {"cwd": cwd, "mcpServers": []}, on_result)
        finally:
            self._early_updates, self._remaining_early_bytes, is_awaited = [], 0, False
        return http_session

    async def call(
        self, method: str, params: Message, on_result: Callable[[Message], None] = lambda _: None
    ) -> Message:
        """Send a request and return its result. Raise `ApiError` on an error response or a timeout.

        `on_result` runs before the agent's next message is handled, even if the result arrives after the
        timeout.
        """
        response_future: asyncio.Future[Any] = asyncio.Future()

        def on_response(response: Any) -> None:
            response_future.set_result(response)
            if not isinstance(response, RpcError):
                on_result(get_object(response))

        self.connection.request(method, params, on_response)
        await asyncio.wait([response_future], timeout=self._limits.agent_response_timeout_seconds)
        if not response_future.done():
            if not self.http_sessions:  # no session is lost, and the next request starts a new agent
                await self.stop()
            raise ApiError(502, "agent_failed", f"The {method} request to the agent timed out")
        if isinstance(response := response_future.result(), RpcError):
            raise ApiError(502, "agent_failed", f"{method} failed: {format_rpc_error(response)}")
        return get_object(response)

    def close_session(self, session_id: str) -> None:
        self._bridge.revoke_session(session_id)
        if self._can_close_sessions:
            self.connection.request("session/close", {"sessionId": session_id}, lambda _: None)

    async def stop(self) -> None:
        self._is_stopping = True
        if not self._run_task.done():
            stop_task = asyncio.create_task(self._bridge.stop_agent())
            await asyncio.wait([self._run_task])
            stop_task.cancel()

    async def _run(self) -> None:
        agent_exit = await self._bridge.run()
        if self.http_sessions:
            log.warning("%s", agent_exit.cause)
        for http_session in list(self.http_sessions.values()):
            http_session.on_agent_exit(agent_exit)

    def _receive(self, line: bytes, _: LineReader | None, value: Any) -> None:
        self.connection.dispatch(value, len(line), self._send_response)

    def _send_response(self, line: bytes) -> None:
        """Send with backpressure: if the agent does not read responses, stop reading its requests.

        The daemon's requests apply no backpressure, since the agent may write output for one session before
        it reads the prompt of another.
        """
        self._bridge.receive_client_line(line, self._bridge.channel.reader)

    def _on_update(self, params: Any) -> None:
        if http_session := self._find_http_session(params):
            http_session.on_update(params)
        elif self._remaining_early_bytes > 0:
            self._remaining_early_bytes -= len(dumps(params))
            self._early_updates.append(params)

    def _on_permission_request(self, params: Any) -> asyncio.Future[Message]:
        if http_session := self._find_http_session(params):
            return http_session.on_permission_request(params)
        raise RpcError(INVALID_PARAMS, "No such session is open")

    def _find_http_session(self, params: Any) -> HttpSession | None:
        """Look up `params["sessionId"]`. A subagent's id resolves to its parent's session."""
        session = self.sessions.find_session(get_object(params).get("sessionId"))
        return self.http_sessions.get(session.id) if session else None
