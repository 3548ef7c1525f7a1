"""The uvicorn server, with a timeout on every wait for a client."""

import asyncio
import socket
import time
from collections.abc import Callable
from typing import cast

import uvicorn

from acp_server.serve.app import App
from acp_server.serve.connections import HttpConnection

_REQUEST_HEAD_TIMEOUT_SECONDS = 20.0  # for a new or idle connection to send a request head
# Grace periods at shutdown:
_UPLOAD_GRACE_SECONDS = 5
_REQUEST_GRACE_SECONDS = 15  # long enough for a write's lock wait to time out


class HttpServer(uvicorn.Server):
    def __init__(self, app: App, on_start: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        super().__init__(config)
        self._app = app
        self._on_start = on_start
        self._connections = cast(set[HttpConnection], self.server_state.connections)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_start()

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second."""
        if counter % 10 == 0:
            idle_cutoff = time.monotonic() - _REQUEST_HEAD_TIMEOUT_SECONDS
            self._abort_connections(
                lambda connection: not connection.pending_requests and connection.idle_since < idle_cutoff
            )
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        abort_task = asyncio.create_task(self._abort_slow_clients())
        # Run concurrently: uvicorn waits for the event streams, which end only when their sessions close.
        await asyncio.gather(self._app.aclose(), super().shutdown(sockets))
        abort_task.cancel()

    async def _abort_slow_clients(self) -> None:
        """Replaces uvicorn's shutdown timeout, which cancels requests and logs a traceback for each."""
        for elapsed_seconds in range(1, _REQUEST_GRACE_SECONDS):
            await asyncio.sleep(1)
            self._abort_connections(lambda connection: connection.transport.get_write_buffer_size() > 0)
            if elapsed_seconds >= _UPLOAD_GRACE_SECONDS:
                self._abort_connections(
                    lambda connection: any(request.more_body for request in connection.pending_requests)
                )
        self._abort_connections(lambda _: True)

    def _abort_connections(self, predicate: Callable[[HttpConnection], bool]) -> None:
        for connection in list(filter(predicate, self._connections)):
            connection.abort()
