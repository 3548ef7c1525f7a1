"""The memory limit that request bodies share, and the timeout for a stalled body."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from starlette.types import Message, Receive

from acp_server.serve.daemon_limits import DaemonLimits
from acp_server.serve.requests import SMALL_BODY_BYTES
from acp_server.serve.responses import ApiError

_POLL_INTERVAL_SECONDS = 1.0


class UploadLimiter:
    """While large bodies exceed `total_body_bytes`, only the oldest is read; the others wait."""

    def __init__(self, limits: DaemonLimits) -> None:
        self._limits = limits
        self._large_body_sizes: dict[Receive, int] = {}  # bytes received per request, oldest first
        self._waiter_count = 0
        self._upload_finished = asyncio.Event()

    @contextlib.contextmanager
    def meter_body(self, receive: Receive) -> Iterator[Receive]:
        """Wrap `receive` so that the body counts against the limit until the response has been sent."""
        size = 0

        async def metered_receive() -> Message:
            nonlocal size
            if size > SMALL_BODY_BYTES:
                self._large_body_sizes[receive] = size
                await self._wait_for_capacity(receive)
            message = await self._receive_with_timeout(receive)
            size += len(message.get("body", b""))
            return message

        try:
            yield metered_receive
        finally:
            if self._large_body_sizes.pop(receive, None):
                self._upload_finished.set()

    async def _wait_for_capacity(self, receive: Receive) -> None:
        sizes = self._large_body_sizes
        while sum(sizes.values()) > self._limits.total_body_bytes and next(iter(sizes)) is not receive:
            self._upload_finished.clear()
            self._waiter_count += 1
            try:
                await self._upload_finished.wait()
            finally:
                self._waiter_count -= 1

    async def _receive_with_timeout(self, receive: Receive) -> Message:
        """Time out after `body_stall_seconds`, or after one poll interval if others wait for this body's
        memory.
        """
        deadline = time.monotonic() + self._limits.body_stall_seconds
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_INTERVAL_SECONDS):
                    return await receive()
            if time.monotonic() > deadline or (self._waiter_count and receive in self._large_body_sizes):
                raise ApiError(408, "body_stalled", "The request's body stopped arriving. Send it again.")
