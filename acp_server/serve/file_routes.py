"""The file routes, which map HTTP requests to workspace operations."""

import attrs
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from acp_server import operations
from acp_server.fs import Caller
from acp_server.operations.scheduler import Scheduler
from acp_server.protocol.framing import MAX_MESSAGE_BYTES
from acp_server.serve.http_session_manager import HttpSessionManager
from acp_server.serve.registry import WORKSPACE_PREFIXES, WorkspaceRegistry
from acp_server.serve.requests import parse_body, parse_query
from acp_server.serve.responses import JsonResponse

# The router matches routes in order, so the fastest operations come first.
_OPERATIONS: dict[str, type[operations.Operation]] = {
    "/file": operations.ReadOperation,
    "/stat": operations.StatOperation,
    "/file/bytes": operations.ReadBytesOperation,
    "/list": operations.ListOperation,
    "/file/write": operations.WriteOperation,
    "/file/edit": operations.EditOperation,
    "/glob": operations.GlobOperation,
}
_OUTSIDE_HINT = "Use a path inside the workspace, or add the other directory with POST /workspaces."


@attrs.frozen
class _FileRoute:
    """A plain ASGI app, since Starlette's function wrapper adds 5% to the cost of a small read."""

    registry: WorkspaceRegistry
    session_manager: HttpSessionManager
    scheduler: Scheduler
    operation_class: type[operations.Operation]
    name: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, operation_class = Request(scope, receive), self.operation_class
        workspace = self.registry.get_workspace(scope["path_params"].get("workspace")).workspace
        session_id = self.session_manager.get_audit_session_id(request, writes=operation_class.is_write)
        caller = Caller(self.name, session_id, outside_hint=_OUTSIDE_HINT)
        operation = (
            await parse_body(request, operation_class, MAX_MESSAGE_BYTES)
            if operation_class.is_write
            else parse_query(request, operation_class)
        )
        if operation.is_slow(workspace):  # requests on different connections need no ordering
            result = await self.scheduler.run_in_thread(
                operation.create_work(workspace, caller), operation.path
            )
        else:
            result = operation.run(workspace, caller)
        await JsonResponse(result, 201 if result.get("created") else 200)(scope, receive, send)


def build_file_routes(registry: WorkspaceRegistry, session_manager: HttpSessionManager) -> list[Route]:
    scheduler = Scheduler()

    def build_route(prefix: str, path: str, operation_class: type[operations.Operation]) -> Route:
        method = "POST" if operation_class.is_write else "GET"
        app = _FileRoute(registry, session_manager, scheduler, operation_class, f"{method} {path}")
        return Route(prefix + path, app, methods=[method])

    return [
        *(build_route(prefix, *entry) for prefix in WORKSPACE_PREFIXES for entry in _OPERATIONS.items()),
        build_route("", "/audit", operations.RecentAuditOperation),
    ]
