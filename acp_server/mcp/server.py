"""The MCP server on stdin and stdout, for both the handshake and the stateless protocol versions.

In versions up to 2025, the client starts with `initialize`, and the server may send it requests. Since
2026-07-28 there is no handshake: each request has its version in `_meta`, and the server requests input by
returning an `input_required` result.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from acp_server import IDENTITY
from acp_server.fs import Audit, Caller, FileMemory, FsError, quote
from acp_server.fs.events import Intent
from acp_server.fs.steps import Steps, run_steps
from acp_server.lifetime import serve_until_closed
from acp_server.mcp import listings, reads, writes
from acp_server.mcp.roots import McpRoots
from acp_server.mcp.tool import MAX_RESPONSE_BYTES, Tool
from acp_server.operations import OperationResult
from acp_server.operations.scheduler import MaybeAwaitable, Scheduler, Work
from acp_server.protocol.channel import Channel
from acp_server.protocol.connection import Connection
from acp_server.protocol.jsonrpc import INVALID_PARAMS, METHOD_NOT_FOUND, Message, RpcError, get_object
from acp_server.protocol.params import ParamsError, structure
from acp_server.settings import Settings

HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
STATELESS_VERSIONS = ("2026-07-28",)

TOOLS: dict[str, type[Tool]] = {
    tool.name: tool
    for tool in (
        reads.ReadFile,
        reads.ReadTextFile,
        reads.ReadMediaFile,
        reads.ReadMultipleFiles,
        writes.WriteFile,
        writes.EditFile,
        writes.CreateDirectory,
        listings.ListDirectory,
        listings.ListDirectoryWithSizes,
        listings.DirectoryTree,
        writes.MoveFile,
        listings.SearchFiles,
        listings.SearchContent,
        reads.GetFileInfo,
        listings.ListAllowedDirectories,
    )
}

_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_CLIENT_CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
_VERSION_WITHOUT_AUDIO = "2024-11-05"
_UNSUPPORTED_VERSION = -32022
_COMPLETE = {"resultType": "complete", "_meta": {"io.modelcontextprotocol/serverInfo": IDENTITY}}
_CACHEABLE = {"ttlMs": 3_600_000, "cacheScope": "public"}  # the tool list is constant
_CAPABILITIES: OperationResult = {"tools": {}}
_ROOTS_TIMEOUT_SECONDS = 10.0


async def serve_mcp(settings: Settings, *, channel: Channel | None = None) -> None:
    """Serve a client until end of input. If `settings.workspaces` is empty, use the client's roots."""
    roots = McpRoots(settings)
    channel = channel or Channel(0, 1)
    connection = Connection(
        channel.reply,
        channel.reader,
        notification_prefix="notifications/",
        max_batch_bytes=MAX_RESPONSE_BYTES,
    )
    _McpServer(connection, roots, settings.audit_trail)
    await serve_until_closed(connection, channel)


class _McpServer:
    def __init__(self, connection: Connection, roots: McpRoots, audit: Audit) -> None:
        self._audit = audit
        self._connection = connection
        self._roots = roots
        self._scheduler = Scheduler()
        self._memory = FileMemory()
        self._negotiated_version: str | None = None  # set by `initialize`
        self._uses_client_roots = False
        self._roots_request_count = 0  # only the response to the latest `roots/list` is used
        self._roots_received = asyncio.Event()
        self._roots_received.set()
        self._queued_calls: set[asyncio.Task[OperationResult]] = (
            set()
        )  # while not empty, later calls queue too
        self._queue_lock = asyncio.Lock()  # starts queued calls in arrival order
        handlers: dict[str, Callable[[Any], Any]] = {
            "initialize": self._initialize,
            "notifications/initialized": self._request_roots,
            "notifications/roots/list_changed": self._request_roots,
            "notifications/cancelled": lambda params: connection.cancel(
                get_object(params), send_response=False
            ),
            "ping": self._ping,
            "server/discover": self._discover,
            "tools/list": self._list_tools,
            "tools/call": self._call_tool,
        }
        for method, handler in handlers.items():
            connection.register_handler(method, handler)

    def _initialize(self, params: Any) -> OperationResult:
        requested_version = get_object(params).get("protocolVersion")
        self._uses_client_roots = self._should_request_roots(get_object(params, "capabilities"))
        version = self._negotiated_version = (
            requested_version if requested_version in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[0]
        )
        return {"protocolVersion": version, "capabilities": _CAPABILITIES, "serverInfo": IDENTITY}

    def _ping(self, params: Any) -> OperationResult:
        if get_object(params, "_meta").get(_VERSION_KEY) in STATELESS_VERSIONS:
            raise RpcError(METHOD_NOT_FOUND, "This version of MCP has no ping")
        return {}

    def _discover(self, params: Any) -> OperationResult:
        _require_version(get_object(params, "_meta"))
        versions = [*STATELESS_VERSIONS, *HANDSHAKE_VERSIONS]
        return {"supportedVersions": versions, "capabilities": _CAPABILITIES} | _CACHEABLE | _COMPLETE

    def _list_tools(self, params: Any) -> OperationResult:
        return {"tools": _describe_tools()} | (_CACHEABLE | _COMPLETE if self._is_stateless(params) else {})

    def _call_tool(self, params: Any) -> MaybeAwaitable[OperationResult]:
        is_stateless, params = self._is_stateless(params), get_object(params)
        name, arguments = params.get("name"), params.get("arguments")
        if type(name) is not str or name not in TOOLS:
            raise RpcError(INVALID_PARAMS, f"Unknown tool {quote(str(name))}: see tools/list")
        if arguments is not None and type(arguments) is not dict:
            raise RpcError(INVALID_PARAMS, "A tool's arguments must be an object")
        if is_stateless and self._should_request_roots(get_object(params, "_meta", _CLIENT_CAPABILITIES_KEY)):
            # Request the roots on every call, since the stateless protocol has no change notification.
            if "roots" not in get_object(params, "inputResponses"):
                input_requests = {"roots": {"method": "roots/list"}}
                return _COMPLETE | {"resultType": "input_required", "inputRequests": input_requests}
            self._roots.update(params["inputResponses"]["roots"])
        tool_class = TOOLS[name]
        if (
            tool_class is reads.ReadMediaFile
            and not is_stateless
            and self._negotiated_version == _VERSION_WITHOUT_AUDIO
        ):
            tool_class = reads.ReadMediaFileWithoutAudio
        start = functools.partial(
            self._start_tool, tool_class, arguments or {}, _COMPLETE if is_stateless else {}
        )
        if self._roots_received.is_set() and not self._queued_calls:
            return start()
        task = asyncio.ensure_future(self._start_when_roots_are_known(start))
        self._queued_calls.add(task)
        task.add_done_callback(self._queued_calls.discard)
        return task

    def _start_tool(
        self, tool_class: type[Tool], arguments: Message, envelope: OperationResult
    ) -> MaybeAwaitable[OperationResult]:
        route = f"MCP {tool_class.name}"
        try:
            tool = structure(arguments, tool_class, strict=True)
        except ParamsError as error:
            return (
                tool_class.build_error_result(FsError("parse_error", f"Invalid arguments: {error}"))
                | envelope
            )
        try:
            if not self._roots_received.is_set():
                reason = "The client has not responded to roots/list with the allowed directories"
                raise FsError("io_error", reason, "Retry, or ask the user to name them: acp-server mcp DIR.")
            workspace = self._roots.get_workspace()
        except FsError as error:
            intent: Intent = "write" if tool.is_write else "read"
            self._audit.record_denial(error, route=route, session=None, intent=intent, path=tool.path)
            return tool_class.build_error_result(error) | envelope

        work = tool.create_work(workspace, Caller(route, memory=self._memory))
        steps = _run_tool_steps(tool_class, work, envelope)
        work = functools.partial(run_steps, steps) if callable(work) else steps
        return self._scheduler.submit(
            work, workspace, tool.path, is_slow=tool.is_slow(workspace), is_write=tool.is_write
        )

    async def _start_when_roots_are_known(
        self, start: Callable[[], MaybeAwaitable[OperationResult]]
    ) -> OperationResult:
        deadline = asyncio.get_running_loop().time() + _ROOTS_TIMEOUT_SECONDS
        async with self._queue_lock:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    while not self._roots_received.is_set():
                        await self._roots_received.wait()
            result = start()
        return await result if isinstance(result, Awaitable) else result

    def _should_request_roots(self, capabilities: Message) -> bool:
        return not self._roots.are_explicit and capabilities.get("roots") is not None

    def _request_roots(self, _: Any) -> None:
        def on_response(request_number: int, response: Any) -> None:
            if request_number == self._roots_request_count:
                self._roots.update(response)
                self._roots_received.set()

        if self._uses_client_roots:
            self._roots_request_count += 1
            self._roots_received.clear()
            self._connection.request(
                "roots/list", {}, functools.partial(on_response, self._roots_request_count)
            )

    def _is_stateless(self, params: Any) -> bool:
        meta = get_object(params, "_meta")
        if (
            self._negotiated_version
            and meta.get(_VERSION_KEY, self._negotiated_version) == self._negotiated_version
        ):
            return False
        _require_version(meta)
        return True


def _run_tool_steps(
    tool_class: type[Tool], work: Work[OperationResult], envelope: OperationResult
) -> Steps[OperationResult]:
    try:
        return (work() if callable(work) else (yield from work)) | envelope
    except FsError as error:
        return tool_class.build_error_result(error) | envelope


def _require_version(meta: Message) -> None:
    version = meta.get(_VERSION_KEY)
    if type(version) is not str or type(meta.get(_CLIENT_CAPABILITIES_KEY)) is not dict:
        reason = f"Begin with initialize, or give {_VERSION_KEY} and {_CLIENT_CAPABILITIES_KEY} in _meta"
        raise RpcError(INVALID_PARAMS, reason)
    if version not in STATELESS_VERSIONS:
        data = {"supported": [*STATELESS_VERSIONS, *HANDSHAKE_VERSIONS], "requested": version}
        raise RpcError(_UNSUPPORTED_VERSION, "Unsupported protocol version", data)


@functools.cache
def _describe_tools() -> list[OperationResult]:
    return [tool.describe() for tool in TOOLS.values()]
