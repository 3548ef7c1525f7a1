"""Endpoint mode: serve the client side of ACP on stdin and stdout."""

import functools
from typing import Any

from acp_server import IDENTITY
from acp_server.adapter import FileAdapter, WorkspaceAdapter, convert_to_rpc_error, register_file_handlers
from acp_server.lifetime import serve_until_closed
from acp_server.operations import OPERATIONS, Operation, OperationResult
from acp_server.operations.scheduler import MaybeAwaitable
from acp_server.protocol.acp import PROTOCOL_VERSION
from acp_server.protocol.channel import Channel
from acp_server.protocol.connection import Connection
from acp_server.protocol.params import structure
from acp_server.settings import Settings


async def serve_endpoint(
    settings: Settings, *, adapter: FileAdapter | None = None, channel: Channel | None = None
) -> None:
    """Serve requests until the input ends or the output closes. Requires an asyncio event loop.

    The `_workspace/*` methods are offered only with a `WorkspaceAdapter`, which is the default.
    """
    adapter = adapter or WorkspaceAdapter(
        settings.open_workspace(*settings.workspaces or ["."]), reads_are_local=settings.reads == "local"
    )
    channel = channel or Channel(0, 1)
    connection = Connection(channel.reply, channel.reader, convert_to_rpc_error)
    register_file_handlers(connection, adapter)
    initialize_result: dict[str, Any] = {
        "protocolVersion": PROTOCOL_VERSION,
        "clientInfo": IDENTITY,
        "clientCapabilities": {"fs": settings.get_fs_capabilities()},
    }
    connection.register_handler("initialize", lambda _: initialize_result)
    if isinstance(adapter, WorkspaceAdapter):
        methods = {f"_workspace/{name}": operation for name, operation in OPERATIONS.items()}
        initialize_result["_meta"] = {"acp-server": {"methods": list(methods)}}
        for method, operation in methods.items():
            connection.register_handler(
                method, functools.partial(_submit_operation, adapter, method, operation)
            )
    await serve_until_closed(connection, channel)


def _submit_operation(
    adapter: WorkspaceAdapter, method: str, operation_type: type[Operation], params: Any
) -> MaybeAwaitable[OperationResult]:
    params = {} if params is None else params
    operation, workspace = structure(params, operation_type), adapter.workspace
    session_id = params.get("sessionId")
    caller = adapter.create_caller(method, session_id if isinstance(session_id, str) else None)
    return adapter.scheduler.submit(
        operation.create_work(workspace, caller),
        workspace,
        operation.path,
        is_slow=operation.is_slow(workspace),
        is_write=operation.is_write,
    )
