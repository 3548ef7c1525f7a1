"""The ASGI app: authorizes and routes each request, and converts errors to JSON responses."""

import functools
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from acp_server.fs import FsError
from acp_server.serve.access import HttpAccess, RequestAuthorizer
from acp_server.serve.agent_connection import BridgeFactory, start_default_bridge
from acp_server.serve.daemon_limits import DaemonLimits
from acp_server.serve.file_routes import build_file_routes
from acp_server.serve.history_routes import build_history_routes
from acp_server.serve.http_session_manager import HttpSessionManager
from acp_server.serve.registry import WorkspaceRegistry
from acp_server.serve.responses import ApiError, build_error_response
from acp_server.serve.session_routes import build_session_routes
from acp_server.serve.uploads import UploadLimiter
from acp_server.serve.workspace_routes import build_workspace_routes
from acp_server.settings import Settings


class App:
    """Serves `settings.workspaces`. If you mount it in another app, call `aclose` at shutdown.

    `agent` is a command, or an async function that takes a workspace directory and returns a `Bridge`, which
    is used unmodified.
    """

    def __init__(
        self,
        settings: Settings,
        access: HttpAccess,
        *,
        agent: Sequence[str] | BridgeFactory | None = None,
        limits: DaemonLimits | None = None,
    ) -> None:
        limits = limits or DaemonLimits()
        registry = WorkspaceRegistry(settings, limits.workspaces)
        if isinstance(agent, Sequence):
            agent = functools.partial(start_default_bridge, agent, registry, access.token)
        self._session_manager = HttpSessionManager(agent, limits)
        routes = [
            *build_file_routes(registry, self._session_manager),
            *build_session_routes(registry, self._session_manager, limits),
            *build_history_routes(registry, self._session_manager),
            *build_workspace_routes(registry, self._session_manager, limits),
        ]
        self._router = Router(routes, redirect_slashes=False)
        self._upload_limiter = UploadLimiter(limits)
        self._authorizer = RequestAuthorizer(self._dispatch_request, access)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._authorizer.select_app(scope)(scope, receive, send)
        elif scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await self.aclose()
            await send({"type": "lifespan.shutdown.complete"})

    async def aclose(self) -> None:
        """Close all sessions and event streams, and stop all agents."""
        await self._session_manager.close()

    async def _dispatch_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Discard the path parameters and exception handlers that a parent app left in `scope`.
        scope["path_params"] = {}
        scope.pop("starlette.exception_handlers", None)
        scope.setdefault("app", self)  # makes the router raise HTTPException for 404 and 405
        try:
            if scope["method"] in ("GET", "HEAD"):
                await self._router(scope, receive, send)
            else:
                with self._upload_limiter.meter_body(receive) as metered_receive:
                    await self._router(scope, metered_receive, send)
        except (FsError, ApiError) as error:
            await build_error_response(error)(scope, receive, send)
        except HTTPException as error:
            response = build_error_response(ApiError(error.status_code, "no_such_route", error.detail))
            response.headers.update(error.headers or {})
            await response(scope, receive, send)
        except ClientDisconnect:
            pass
