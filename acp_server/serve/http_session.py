"""An agent session shared by HTTP clients: its prompt queue, permission requests and event log.

As in host mode, the bridge owns the underlying ACP session, with its roots, approvals and turn.
"""

import asyncio
import collections
import datetime
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from acp_server.agent.process import AgentExit
from acp_server.fs import quote
from acp_server.protocol.jsonrpc import Message, RpcError, get_object
from acp_server.serve.agent_connection import AgentConnection, format_rpc_error
from acp_server.serve.daemon_limits import DaemonLimits
from acp_server.serve.events import EventLog
from acp_server.serve.frames import truncate_value
from acp_server.serve.modes import ApprovalModes
from acp_server.serve.permission_requests import PermissionRequests
from acp_server.serve.responses import ApiError
from acp_server.session.editor_notifier import SERVER_MESSAGE_META

_MAX_CLIENTS = 1024  # above this, the oldest client id is invalidated


class _QueuedPrompt(NamedTuple):
    blocks: list[Message]
    context: dict[str, str]  # promptId and originatorClientId, added to each event of the turn


class HttpSession:
    def __init__(
        self,
        public_id: str,
        agent: AgentConnection,
        session_result: Message,
        events: EventLog,
        limits: DaemonLimits,
        on_end: Callable[[HttpSession, bool], None],
    ) -> None:
        """`session_result` is the result of session/new. `on_end` receives the session and whether the agent
        died.
        """
        self.id = public_id  # the sessionId that HTTP clients use
        self.created_at = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        self.is_shared = False  # whether requests with the scope "single" attach to it
        self.events = events
        self.permission_requests = PermissionRequests(
            public_id, self._publish, limits.pending_permissions_per_session
        )
        self.clients: dict[str, None] = {}  # client ids, oldest first
        self.prompts: collections.deque[_QueuedPrompt] = collections.deque()  # the first is in progress
        self._agent = agent
        self._agent_session_id: str = session_result["sessionId"]
        self._modes = ApprovalModes.from_session_result(session_result)
        self._limits = limits
        self._on_end = on_end
        self._last_active_at = time.monotonic()
        self._idle_timer = asyncio.get_running_loop().call_soon(self._close_if_idle)

    def register_client(self) -> str:
        client_id = f"client_{uuid.uuid4()}"
        self.clients[client_id] = None
        if len(self.clients) > _MAX_CLIENTS:
            del self.clients[next(iter(self.clients))]
        self.touch()
        return client_id

    def touch(self) -> None:
        """Reset the idle timeout."""
        self._last_active_at = time.monotonic()

    async def set_mode(self, mode: str | None) -> None:
        """Set the approval mode. None selects `default` if available, since some agents start in a mode that
        never requests permission.
        """
        if mode is None and "default" not in self._modes.available:
            return
        mode = "default" if mode is None else mode
        if mode not in self._modes.available:
            reason = f"The agent has no mode {quote(mode)}"
            raise ApiError(400, "invalid_approval_mode", reason, allowed=self._modes.available)
        method, params = self._modes.build_set_mode_request(mode)
        await self._agent.call(method, {"sessionId": self._agent_session_id, **params})

    def queue_prompt(self, blocks: list[Message], client_id: str | None) -> str:
        if len(self.prompts) >= (limit := self._limits.pending_prompts_per_session):
            raise ApiError(503, "prompt_queue_full", f"The session has {limit} prompts pending", limit=limit)
        context = {"promptId": str(uuid.uuid4())} | ({"originatorClientId": client_id} if client_id else {})
        self.prompts.append(_QueuedPrompt(blocks, context))
        if len(self.prompts) == 1:
            self._send_prompt()
        return context["promptId"]

    def cancel_turn(self) -> None:
        """Request cancellation. The turn ends when the agent responds, and queued prompts are kept."""
        if self.prompts:
            if not self._is_turn_cancelled():
                self._publish("prompt_cancelled", {"sessionId": self.id})
            self._agent.connection.notify("session/cancel", {"sessionId": self._agent_session_id})
        self.permission_requests.cancel_all()

    def close(self, reason: str) -> None:
        if self.events.is_ended:
            return
        self.cancel_turn()
        while self.prompts:
            self._end_prompt("turn_complete", {"stopReason": "cancelled"})
        self._agent.close_session(self._agent_session_id)
        self._end("session_closed", {"reason": reason})

    def on_update(self, params: Message) -> None:
        self._publish("session_update", self._get_origin(params) | {"update": params.get("update")})

    def on_permission_request(self, params: Message) -> asyncio.Future[Message]:
        self.touch()
        return self.permission_requests.add_request(
            params, self._get_origin(params), cancelled=self._is_turn_cancelled()
        )

    def on_agent_exit(self, agent_exit: AgentExit) -> None:
        self.permission_requests.cancel_all()
        details = {
            "reason": "channel_closed",
            "exitCode": agent_exit.code,
            "signalCode": agent_exit.signal_name,
        }
        self._end("session_died", details)

    def _get_origin(self, params: Message) -> Message:
        """Return the event fields that identify the sender: the agent, a subagent, or acp-server."""
        origin: Message = {"sessionId": self.id}
        if params["sessionId"] != self._agent_session_id:
            origin["subagentSessionId"] = params["sessionId"]
        if params.get("_meta") is SERVER_MESSAGE_META:  # compare identity: an agent could send an equal value
            origin["_meta"] = SERVER_MESSAGE_META
        return origin

    def _is_turn_cancelled(self) -> bool:
        session = self._agent.sessions.find_session(self._agent_session_id)
        return bool(session and session.turn and session.turn.is_cancelled)

    def _send_prompt(self) -> None:
        blocks = self.prompts[0].blocks
        for block in blocks:
            update = {"sessionUpdate": "user_message_chunk", "content": block}
            self._publish("session_update", {"sessionId": self.id, "update": update})
        params = {"sessionId": self._agent_session_id, "prompt": blocks}
        self._agent.connection.request("session/prompt", params, self._on_prompt_response)

    def _on_prompt_response(self, response: Any) -> None:
        if self.events.is_ended:
            return
        self.permission_requests.cancel_all()
        if isinstance(response, RpcError):
            self._publish("prompt_cancelled", {"sessionId": self.id, "reason": "forward_failed"})
            self._end_prompt(
                "turn_error", {"message": format_rpc_error(response), "code": str(response.code)}
            )
        else:
            result = get_object(response)
            usage = {"usage": result["usage"]} if get_object(result, "usage") else {}
            # Clients wait for this event, so limit its nesting depth to what they can parse.
            self._end_prompt(
                "turn_complete", truncate_value({"stopReason": result.get("stopReason"), **usage})
            )
        if self.prompts:
            self._send_prompt()

    def _end_prompt(self, event_type: str, details: Message) -> None:
        prompt_id = self.prompts[0].context["promptId"]
        self._publish(event_type, {"sessionId": self.id, "promptId": prompt_id, **details})
        self.prompts.popleft()
        self.touch()

    def _end(self, event_type: str, details: Message) -> None:
        self._publish(event_type, {"sessionId": self.id, **details})
        self.events.end()
        self._idle_timer.cancel()
        del self._agent.http_sessions[self._agent_session_id]
        self._on_end(self, event_type == "session_died")

    def _publish(self, event_type: str, data: Message) -> None:
        self.events.publish(event_type, data, self.prompts[0].context if self.prompts else None)

    def _close_if_idle(self) -> None:
        # A turn counts as activity, unless it is cancelled or has a pending permission request.
        if self.events.subscribers or (
            self.prompts and not (self.permission_requests.pending or self._is_turn_cancelled())
        ):
            self.touch()
        last_active_at = max(self._last_active_at, self.events.last_unsubscribed_at)
        remaining_seconds = last_active_at + self._limits.session_idle_seconds - time.monotonic()
        if remaining_seconds <= 0:
            self.close("idle_timeout")
        else:
            self._idle_timer = asyncio.get_running_loop().call_later(remaining_seconds, self._close_if_idle)
