"""The daemon-level routes: health, capabilities, and adding or removing workspaces."""

import attrs
from starlette.requests import Request
from starlette.routing import Route

from acp_server import IDENTITY
from acp_server.protocol.params import param
from acp_server.serve.daemon_limits import DaemonLimits
from acp_server.serve.http_session_manager import HttpSessionManager
from acp_server.serve.registry import WorkspaceRegistry
from acp_server.serve.requests import parse_body, parse_query
from acp_server.serve.responses import ApiError, JsonResponse

_FILE_FEATURES = [
    "health",
    "capabilities",
    "workspace_file_read",
    "workspace_file_bytes",
    "workspace_file_read_cursor",
    "workspace_file_write",
    "workspace_qualified_rest_core",
    "dynamic_workspace_registration",
    "workspace_runtime_removal",
    "workspace_history",
    "workspace_history_undo",
]
_SESSION_FEATURES = [
    "session_create",
    "session_scope_override",
    "session_prompt",
    "session_cancel",
    "session_events",
    "session_close",
    "session_permission_vote",
    "permission_vote",
    "non_blocking_prompt",
    "client_identity",
    "client_heartbeat",
]


@attrs.define
class _HealthParams:
    deep: bool = param("deep", False)


@attrs.define
class _AddWorkspaceParams:
    cwd: str = param("cwd", "")
    display_name: str | None = param("displayName", None)
    persist: bool = param("persist", False)


@attrs.define
class _RemoveWorkspaceParams:
    force: bool = param("force", False)


def build_workspace_routes(
    registry: WorkspaceRegistry, session_manager: HttpSessionManager, limits: DaemonLimits
) -> list[Route]:
    async def get_health(request: Request) -> JsonResponse:
        if not parse_query(request, _HealthParams).deep:
            return JsonResponse({"status": "ok"})
        sessions = session_manager.by_id.values()
        return JsonResponse(
            {
                "status": "ok",
                "workspaceCount": len(registry.by_id),
                "sessions": len(sessions),
                "pendingPermissions": sum(len(session.permission_requests.pending) for session in sessions),
                "activePrompts": sum(bool(session.prompts) for session in sessions),
            }
        )

    async def get_capabilities(_: Request) -> JsonResponse:
        multi_workspace_features = ["multi_workspace_sessions"] if len(registry.by_id) > 1 else []
        return JsonResponse(
            {
                "v": 1,
                "protocolVersions": {"current": "v1", "supported": ["v1"]},
                "mode": "http-bridge",
                "server": IDENTITY,
                "features": _FILE_FEATURES
                + (_SESSION_FEATURES + multi_workspace_features if session_manager.has_agent else []),
                "modelServices": [],
                "workspaceCwd": registry.primary.to_json()["cwd"],
                "transports": ["rest"],
                "policy": {"permission": "first-responder"},
                "limits": {
                    "maxPendingPromptsPerSession": limits.pending_prompts_per_session,
                    "maxSessionsPerWorkspace": limits.sessions_per_workspace,
                    "maxSubscribersPerSession": limits.subscribers_per_session,
                },
                "workspaces": [entry.to_json() for entry in registry.by_id.values()],
            }
        )

    async def add_workspace(request: Request) -> JsonResponse:
        body = await parse_body(request, _AddWorkspaceParams)
        if body.persist:
            raise ApiError(400, "persistence_not_available", "To keep a workspace, start with --workspace")
        return JsonResponse(registry.add(body.cwd, display_name=body.display_name).to_json(), 201)

    async def remove_workspace(request: Request) -> JsonResponse:
        body = await parse_body(request, _RemoveWorkspaceParams)
        entry = registry.get_workspace(request.path_params["workspace"])
        if not entry.removable:
            code = f"{'primary' if entry.primary else 'static'}_workspace_removal_forbidden"
            raise ApiError(409, code, "A workspace specified at startup cannot be removed")
        activity = session_manager.get_activity(entry.workspace.root)
        if any(activity.values()) and not body.force:
            reason = "The workspace has sessions: close them, or send force"
            raise ApiError(409, "workspace_busy", reason, activity=activity)
        del registry.by_id[entry.id]
        await session_manager.close_workspace(entry.workspace.root, "workspace_removed")
        return JsonResponse(
            {
                "removed": True,
                "workspaceId": entry.id,
                "workspaceCwd": entry.to_json()["cwd"],
                "forced": body.force,
                "persistedRegistrationRemoved": False,
                "activity": activity,
            }
        )

    return [
        Route("/health", get_health),
        Route("/capabilities", get_capabilities),
        Route("/workspaces", add_workspace, methods=["POST"]),
        Route("/workspaces/{workspace:path}", remove_workspace, methods=["DELETE"]),
    ]
