"""Host mode: act as the agent for the editor on stdin and stdout, and as the editor for the agent."""

import contextlib
import importlib
import logging

import anyio
import anyio.to_thread

from acp_server.agent.bridge import Bridge
from acp_server.lifetime import wait_for_first
from acp_server.protocol.acp import STARTUP_ERROR
from acp_server.protocol.channel import Channel
from acp_server.protocol.framing import Line
from acp_server.protocol.jsonrpc import build_error_response, dumps, is_message, loads

_DRAIN_TIMEOUT_SECONDS = 3.0  # for responses to the requests pending at the editor's EOF
_FIRST_REQUEST_TIMEOUT_SECONDS = 5.0  # without an agent, for a request whose response can report the failure
_CLOSE_POLL_SECONDS = 1.0
_POLL_SECONDS = 0.02

log = logging.getLogger("acp_server")


async def serve_host(bridge: Bridge, editor: Channel) -> int:
    """Relay messages until either side closes, and return the process exit status."""
    state = bridge.state
    input_received = anyio.Event()

    def on_editor_line(line: Line) -> None:
        input_received.set()
        bridge.receive_client_line(line)

    async def wait_for_responses() -> None:
        while state.client_requests:
            await anyio.sleep(_POLL_SECONDS)

    async def preload_pygls() -> None:
        """Import pygls after the `initialize` response, so that the first file request is not delayed."""
        await input_received.wait()
        await wait_for_responses()
        await anyio.to_thread.run_sync(importlib.import_module, "acp_server.protocol.connection")

    async def stop_agent_after_editor_eof() -> None:
        """Polls, because a paused reader does not reach the editor's EOF."""
        while not editor.reader.is_peer_closed:
            with anyio.move_on_after(_CLOSE_POLL_SECONDS):
                await editor.reader.ended.wait()
        with anyio.move_on_after(_DRAIN_TIMEOUT_SECONDS):
            await editor.reader.ended.wait()
            bridge.fail_agent_requests()
            await wait_for_responses()
        await bridge.stop_agent()

    async def run_bridge() -> int:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(preload_pygls)
            tasks.start_soon(stop_agent_after_editor_eof)
            agent_exit = await bridge.run()
            tasks.cancel_scope.cancel()
        is_clean_exit = bridge.has_sent_message and (agent_exit.code == 0 or bridge.was_stopped)
        status = 0 if is_clean_exit and not state.failed_request_count else agent_exit.shell_status or 1
        if status:
            log.error("%s", agent_exit.cause)
        # If the agent exited at startup, only the response to the editor's first request can report the
        # cause.
        with anyio.move_on_after(_FIRST_REQUEST_TIMEOUT_SECONDS):
            await wait_for_first(input_received.wait, editor.reader.ended.wait)
        await editor.writer.drain()
        return status or int(state.failed_request_count > 0)

    async def wait_for_stdout_close() -> int:
        await editor.writer.wait_closed()
        return int(editor.writer.failed)

    bridge.connect(editor.writer.send, editor.reader)
    editor.reader.start(on_editor_line)
    try:
        return await wait_for_first(run_bridge, wait_for_stdout_close)
    finally:
        editor.stop()


async def reject_first_request(cause: str) -> int:
    """Fail the editor's first request, `initialize`, with `cause` when no agent could be started."""
    editor, responded = Channel(0, 1), anyio.Event()

    def reject_request(line: Line) -> None:
        with contextlib.suppress(ValueError):
            if type(line) is bytes and is_message(request := loads(line)) and "id" in request:
                editor.reply(dumps(build_error_response(request["id"], STARTUP_ERROR, cause)))
                responded.set()

    editor.reader.start(reject_request)
    with anyio.move_on_after(_FIRST_REQUEST_TIMEOUT_SECONDS):
        await wait_for_first(responded.wait, editor.reader.ended.wait)
        await editor.writer.drain()
    editor.stop()
    return 0
