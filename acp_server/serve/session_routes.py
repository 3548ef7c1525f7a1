"""The /session routes: sessions, prompts, event streams and permission votes."""

import time
from typing import Any

import attrs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from acp_server.protocol.jsonrpc import filter_objects
from acp_server.protocol.large_json import RawJson
from acp_server.protocol.params import get_params, param
from acp_server.serve.daemon_limits import DaemonLimits
from acp_server.serve.http_session import HttpSession
from acp_server.serve.http_session_manager import HttpSessionManager
from acp_server.serve.permission_requests import build_not_pending_error, parse_outcome
from acp_server.serve.registry import WorkspaceRegistry
from acp_server.serve.requests import (
    build_unknown_client_error,
    get_client_id,
    is_decimal_integer,
    parse_body,
    parse_query,
)
from acp_server.serve.responses import ApiError, JsonResponse
from acp_server.serve.stream import EventStream

_MAX_PROMPT_DEPTH = 100  # a prompt becomes events, which every subscriber must be able to parse
_SUPPORTED_OPTIONS = ("cwd", "sessionScope", "approvalMode")


@attrs.define
class _OpenSessionParams:
    cwd: str | None = param("cwd", None)
    session_scope: str = param("sessionScope", "single")
    approval_mode: str | None = param("approvalMode", None)
    # Unsupported options of `qwen serve`. They are rejected, since ignoring one would open a different
    # session than the client requested.
    worktree: dict[str, Any] | None = param("worktree", None)
    branch: dict[str, Any] | None = param("branch", None)
    model_service_id: str | None = param("modelServiceId", None)
    session_id: str | None = param("sessionId", None)
    source_type: str | None = param("sourceType", None)
    source_id: str | None = param("sourceId", None)
    workspace_cwd: str | None = param("workspaceCwd", None)  # the SDK's name for `cwd`, which it never sends


@attrs.define
class _PromptParams:
    prompt: list[Any] = param("prompt")


@attrs.define
class _VoteParams:
    outcome: dict[str, Any] = param("outcome")


@attrs.define
class _SubscriptionParams:
    max_queued: int = param("maxQueued", 256, low=16, high=2048)


@attrs.frozen
class _SessionHandlers:
    registry: WorkspaceRegistry
    session_manager: HttpSessionManager
    limits: DaemonLimits

    async def open_session(self, request: Request) -> JsonResponse:
        body = await parse_body(request, _OpenSessionParams)
        for key, field in get_params(_OpenSessionParams).items():
            if key not in _SUPPORTED_OPTIONS and getattr(body, field.name) is not None:
                reason = f"acp-server does not support {key}; leave it out"
                raise ApiError(400, "unsupported_option", reason, option=key)
        if body.session_scope not in ("single", "thread"):
            raise ApiError(400, "invalid_session_scope", "sessionScope must be single or thread")
        get_client_id(request)  # rejects a malformed client id
        entry = self.registry.get_workspace(body.cwd)
        session, attached = await self.session_manager.open(
            entry.workspace.root, shared=body.session_scope == "single", mode=body.approval_mode
        )
        if session.events.is_ended:  # closed while its mode was being set
            raise _build_session_not_found_error(session.id)
        return JsonResponse(
            {
                "sessionId": session.id,
                "workspaceCwd": entry.to_json()["cwd"],
                "attached": attached,
                "clientId": session.register_client(),
                "createdAt": session.created_at,
            }
        )

    async def submit_prompt(self, request: Request) -> JsonResponse:
        self._resolve_session(request)  # reject an unknown session before reading the body
        body = await parse_body(request, _PromptParams, self.limits.prompt_bytes)
        session, client_id = self._resolve_session(request)  # it may have closed while the body was read
        _check_prompt(body.prompt, self.limits.prompt_blocks)
        position = {"lastEventId": session.events.last_id, "eventEpoch": session.events.epoch}
        return JsonResponse({"promptId": session.queue_prompt(body.prompt, client_id), **position}, 202)

    async def submit_vote(self, request: Request) -> JsonResponse:
        outcome = parse_outcome((await parse_body(request, _VoteParams)).outcome)
        request_id = request.path_params["request"]
        if "session" not in request.path_params:
            matching_sessions = [
                session
                for session in self.session_manager.by_id.values()
                if session.permission_requests.has_request(request_id)
            ]
            if not matching_sessions:
                raise build_not_pending_error()
            request.path_params["session"] = matching_sessions[0].id
        session, client_id = self._resolve_session(request)
        session.permission_requests.cast_vote(request_id, outcome, client_id)
        return JsonResponse({})

    async def cancel_turn(self, request: Request) -> Response:
        self._resolve_session(request)[0].cancel_turn()
        return Response(status_code=204)

    async def record_heartbeat(self, request: Request) -> JsonResponse:
        session, client_id = self._resolve_session(request)
        heartbeat = {"sessionId": session.id, "lastSeenAt": time.time_ns() // 1_000_000}
        return JsonResponse(heartbeat | ({"clientId": client_id} if client_id else {}))

    async def close_session(self, request: Request) -> Response:
        self._resolve_session(request)[0].close("client_close")
        return Response(status_code=204)

    async def stream_events(self, request: Request) -> Response:
        max_queued = parse_query(request, _SubscriptionParams).max_queued
        last_event_id = request.headers.get("last-event-id", "")
        after_id = int(last_event_id) if is_decimal_integer(last_event_id) else None
        crashed_log = self.session_manager.crashed_session_logs.get(request.path_params["session"])
        log = (
            crashed_log if crashed_log and after_id is not None else self._resolve_session(request)[0].events
        )
        if len(log.subscribers) >= (limit := self.limits.subscribers_per_session):
            raise ApiError(
                503, "subscriber_limit_exceeded", f"The session has {limit} subscribers", limit=limit
            )
        epoch = request.headers.get("x-qwen-event-epoch")
        return EventStream(log, after_id, epoch, max_queued, self.limits.subscriber_stall_seconds)

    def _resolve_session(self, request: Request) -> tuple[HttpSession, str | None]:
        session_id = request.path_params["session"]
        session = self.session_manager.by_id.get(session_id)
        if session is None:
            raise _build_session_not_found_error(session_id)
        client_id = get_client_id(request)
        if client_id and client_id not in session.clients:
            raise build_unknown_client_error(client_id)
        session.touch()
        return session, client_id


def _check_prompt(blocks: list[Any], limit: int) -> None:
    if not 0 < len(blocks) <= limit or len(filter_objects(blocks)) < len(blocks):
        raise ApiError(400, "invalid_prompt", f"prompt must be an array of 1 to {limit} ACP content blocks")
    level = blocks
    for remaining_depth in reversed(range(_MAX_PROMPT_DEPTH)):
        members = [member for item in level for member in (item.values() if type(item) is dict else item)]
        if any(type(member) is RawJson and member.depth > remaining_depth for member in members):
            break
        level = [member for member in members if type(member) in (dict, list)]
    if level:
        raise ApiError(400, "invalid_prompt", f"prompt exceeds the nesting limit of {_MAX_PROMPT_DEPTH}")


def _build_session_not_found_error(session_id: str) -> ApiError:
    return ApiError(404, "session_not_found", "No such session is open", sessionId=session_id)


async def _reject_without_agent(_: Request) -> Response:
    raise ApiError(
        404, "no_agent", "This daemon has no agent. Start it as: acp-server serve -- AGENT [ARG...]"
    )


def build_session_routes(
    registry: WorkspaceRegistry, session_manager: HttpSessionManager, limits: DaemonLimits
) -> list[Route]:
    handlers = _SessionHandlers(registry, session_manager, limits)
    routes = [
        ("POST", "/session", handlers.open_session),
        ("POST", "/session/{session}/prompt", handlers.submit_prompt),
        ("POST", "/session/{session}/permission/{request}", handlers.submit_vote),
        ("POST", "/permission/{request}", handlers.submit_vote),
        ("POST", "/session/{session}/cancel", handlers.cancel_turn),
        ("POST", "/session/{session}/heartbeat", handlers.record_heartbeat),
        ("GET", "/session/{session}/events", handlers.stream_events),
        ("DELETE", "/session/{session}", handlers.close_session),
    ]
    return [
        Route(path, handler if session_manager.has_agent else _reject_without_agent, methods=[method])
        for method, path, handler in routes
    ]
