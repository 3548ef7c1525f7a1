"""Manages the HTTP sessions of all workspaces, and one agent per workspace."""

import asyncio
import re
import uuid

import attrs
from starlette.requests import Request

from acp_server.protocol.jsonrpc import Message
from acp_server.serve.agent_connection import AgentConnection, BridgeFactory
from acp_server.serve.daemon_limits import DaemonLimits
from acp_server.serve.events import EventBudget, EventLog
from acp_server.serve.http_session import HttpSession
from acp_server.serve.requests import build_unknown_client_error, get_client_id
from acp_server.serve.responses import ApiError

_URL_SAFE = re.compile(r"[\w-]{1,128}", re.ASCII)
_REPLAY_AFTER_DEATH_SECONDS = 60.0


@attrs.define
class _WorkspaceRuntime:
    """The agent and sessions of one workspace."""

    creation_lock: asyncio.Lock = attrs.Factory(asyncio.Lock)
    agent: AgentConnection | None = None
    is_closing: bool = False

    @property
    def sessions(self) -> list[HttpSession]:
        return list(self.agent.http_sessions.values()) if self.agent else []

    @property
    def shared_session(self) -> HttpSession | None:
        return next((session for session in self.sessions if session.is_shared), None)

    def require_open(self) -> None:
        if self.is_closing:
            raise ApiError(503, "workspace_closing", "The workspace is being closed")


class HttpSessionManager:
    def __init__(self, start_bridge: BridgeFactory | None, limits: DaemonLimits) -> None:
        self.by_id: dict[str, HttpSession] = {}
        self.crashed_session_logs: dict[str, EventLog] = {}  # kept briefly for replay after an agent dies
        self.has_agent = start_bridge is not None
        self._start_bridge = start_bridge
        self._limits = limits
        self._budget = EventBudget(limits.total_event_bytes)
        self._runtimes: dict[str, _WorkspaceRuntime] = {}
        self._is_closing = False

    def get_activity(self, cwd: str) -> dict[str, int]:
        runtime = self._runtimes.get(cwd, _WorkspaceRuntime())
        return {
            "sessions": len(runtime.sessions),
            "activePrompts": sum(bool(session.prompts) for session in runtime.sessions),
            "pendingSessionStarts": int(runtime.creation_lock.locked()),
        }

    def get_audit_session_id(self, request: Request, *, writes: bool) -> str | None:
        """Return the id of the session that issued the request's client id, or None.

        If `writes` is true, an unknown client id raises `ApiError`.
        """
        if (client_id := get_client_id(request)) is None:
            return None
        session_id = next(
            (session.id for session in self.by_id.values() if client_id in session.clients), None
        )
        if writes and not session_id:
            raise build_unknown_client_error(client_id)
        return session_id

    async def open(self, cwd: str, *, shared: bool, mode: str | None) -> tuple[HttpSession, bool]:
        """Return a session in the workspace `cwd`, and whether it already existed."""
        runtime = self._runtimes.setdefault(cwd, _WorkspaceRuntime(is_closing=self._is_closing))
        if not (shared and (session := runtime.shared_session)):
            async with runtime.creation_lock:
                # The previous holder of the lock may have created the shared session.
                if not (shared and (session := runtime.shared_session)):
                    session = await self._create_session(runtime, cwd, mode)
                    session.is_shared = shared
                    return session, False
        if mode is not None:
            await session.set_mode(mode)
        return session, True

    async def close_workspace(self, cwd: str, reason: str) -> None:
        """Close the sessions of the workspace `cwd`, and stop its agent."""
        if runtime := self._runtimes.pop(cwd, None):
            runtime.is_closing = True
            for session in runtime.sessions:
                session.close(reason)
            if runtime.agent:
                await runtime.agent.stop()
            # Wait for a request that is starting an agent to see `is_closing` and stop it.
            async with runtime.creation_lock:
                pass

    async def close(self) -> None:
        self._is_closing = True
        await asyncio.gather(*(self.close_workspace(cwd, "daemon_shutdown") for cwd in list(self._runtimes)))

    async def _create_session(self, runtime: _WorkspaceRuntime, cwd: str, mode: str | None) -> HttpSession:
        if len(runtime.sessions) >= (limit := self._limits.sessions_per_workspace):
            raise ApiError(503, "session_limit_exceeded", f"The workspace has {limit} sessions", limit=limit)
        agent = await self._ensure_agent(runtime, cwd)
        session = await agent.new_session(
            cwd, lambda session_result: self._register_session(agent, session_result)
        )
        runtime.require_open()
        if session is None:
            raise ApiError(
                502, "agent_failed", "The agent returned no id, or a duplicate id, for the session"
            )
        try:
            await session.set_mode(mode)
        except BaseException:
            session.close("setup_failed")
            raise
        return session

    async def _ensure_agent(self, runtime: _WorkspaceRuntime, cwd: str) -> AgentConnection:
        assert self._start_bridge is not None
        runtime.require_open()
        if runtime.agent is None or not runtime.agent.is_alive:
            if runtime.agent:  # its sessions and its sandbox may still be closing
                await runtime.agent.stop()
            runtime.agent = AgentConnection(await self._start_bridge(cwd), self._limits)
            try:
                runtime.require_open()
                await runtime.agent.initialize()
            except BaseException:
                await runtime.agent.stop()
                raise
        return runtime.agent

    def _register_session(self, agent: AgentConnection, session_result: Message) -> HttpSession:
        # Expose the agent's session id where possible, since the audit log uses it.
        public_id = session_result["sessionId"]
        if not _URL_SAFE.fullmatch(public_id) or public_id in self.by_id | self.crashed_session_logs:
            public_id = str(uuid.uuid4())
        events = EventLog(self._limits, self._budget)
        self.by_id[public_id] = HttpSession(
            public_id, agent, session_result, events, self._limits, self._unregister_session
        )
        return self.by_id[public_id]

    def _unregister_session(self, session: HttpSession, has_agent_died: bool) -> None:
        del self.by_id[session.id]
        if not has_agent_died:
            session.events.release()
            return
        # A client may subscribe after its prompt was accepted, and must still receive the final events.
        self.crashed_session_logs[session.id] = session.events
        asyncio.get_running_loop().call_later(
            _REPLAY_AFTER_DEATH_SECONDS, lambda: self.crashed_session_logs.pop(session.id).release()
        )
