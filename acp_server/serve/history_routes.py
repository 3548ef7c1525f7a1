"""The history routes: list turns, get their patches, undo and redo."""

import contextlib
import functools
from typing import Any

import attrs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from acp_server.fs import FsError, to_printable_name
from acp_server.fs.history import History
from acp_server.operations.scheduler import Scheduler
from acp_server.protocol.params import param
from acp_server.serve.http_session_manager import HttpSessionManager
from acp_server.serve.registry import WORKSPACE_PREFIXES, WorkspaceRegistry
from acp_server.serve.requests import parse_body, parse_params, parse_query
from acp_server.serve.responses import JsonResponse

_MAX_PATCH_BYTES = 64 * 1024 * 1024
_PATCH_HEADERS = {
    "Content-Type": "text/x-diff",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


@attrs.define
class _HistoryListParams:
    limit: int = param("limit", 100, low=1, high=10_000)


@attrs.define
class _TurnParams:
    turn: int | None = param("turn", None, low=1)


@attrs.define
class _RedoParams:
    force: bool = param("force", False)
    dry_run: bool = param("dryRun", False)


@attrs.define
class _UndoParams(_RedoParams):
    turn: int | None = param("turn", None, low=1)
    paths: list[Any] | None = param("paths", None)

    def __attrs_post_init__(self) -> None:
        if self.paths == [] or not all(type(path) is str and path for path in self.paths or ()):
            raise FsError(
                "parse_error", "paths must be an array of one or more paths", "Omit it to undo all paths."
            )


def _list_turns(history: History, params: _HistoryListParams) -> Response:
    turns = [entry.to_json(history.root) for entry in history.entries(params.limit)]
    return JsonResponse({"workspace": to_printable_name(history.root), "turns": turns})


def _get_turn(history: History, params: _TurnParams) -> Response:
    with history.comparing(params.turn) as comparison:
        return JsonResponse(comparison.to_json())


def _get_patch(history: History, params: _TurnParams) -> Response:
    patch = bytearray()
    for chunk in history.diff(params.turn):
        patch += chunk
        if len(patch) > _MAX_PATCH_BYTES:
            reason = f"This patch has more than {_MAX_PATCH_BYTES} bytes"
            raise FsError("file_too_large", reason, "`acp-server diff` prints one of any size.")
    return Response(memoryview(patch), headers=_PATCH_HEADERS)


def build_history_routes(registry: WorkspaceRegistry, session_manager: HttpSessionManager) -> list[Route]:
    scheduler = Scheduler()

    async def handle_read(build_response: Any, params_class: type, request: Request) -> Response:
        workspace_entry = registry.get_workspace(request.path_params.get("workspace"))
        turn = request.path_params.get("turn")
        params: Any = (
            parse_query(request, params_class) if turn is None else parse_params({"turn": turn}, params_class)
        )

        def read_history() -> Response:
            # Apply the daemon's path rules, so that a patch reveals nothing that GET /file would deny.
            history = History(
                workspace_entry.workspace.root, rules=workspace_entry.settings.path_rules, watch=False
            )
            with contextlib.closing(history):
                response: Response = build_response(history, params)
                return response

        return await scheduler.run_in_thread(read_history)

    async def handle_revert(params_class: type[_RedoParams], request: Request) -> JsonResponse:
        workspace = registry.get_workspace(request.path_params.get("workspace")).workspace
        session_id = session_manager.get_audit_session_id(request, writes=True)
        # A misspelled dryRun must not cause a real undo.
        params = await parse_body(request, params_class, strict=True)
        if not workspace.trusted:
            raise FsError("untrusted_workspace", "The workspace is not trusted, so its files are read-only")

        def apply_revert() -> JsonResponse:
            options: dict[str, Any] = {
                "force": params.force,
                "dry_run": params.dry_run,
                "session": session_id,
            }
            # No path rules, so that this snapshot covers the same files as the snapshots of the turns.
            with contextlib.closing(History(workspace.root, audit=workspace.audit, watch=False)) as history:
                if isinstance(params, _UndoParams):
                    result = history.undo(params.turn, paths=params.paths or (), **options)
                else:
                    result = history.redo(**options)
                return JsonResponse(result.to_json(history.root))

        return await scheduler.run_in_thread(apply_revert)

    routes: list[tuple[str, str, Any]] = [
        ("GET", "/history", functools.partial(handle_read, _list_turns, _HistoryListParams)),
        ("GET", "/history/{turn:int}", functools.partial(handle_read, _get_turn, _TurnParams)),
        ("GET", "/history/{turn:int}/diff", functools.partial(handle_read, _get_patch, _TurnParams)),
        ("GET", "/history/diff", functools.partial(handle_read, _get_patch, _TurnParams)),
        ("POST", "/history/undo", functools.partial(handle_revert, _UndoParams)),
        ("POST", "/history/redo", functools.partial(handle_revert, _RedoParams)),
    ]
    return [
        Route(prefix + path, handler, methods=[method])
        for prefix in WORKSPACE_PREFIXES
        for method, path, handler in routes
    ]
