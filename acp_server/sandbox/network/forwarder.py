"""Forward bytes between two sockets, with backpressure.

`splice` moves them through a pipe without copying them to user space. All connections share one pipe, which
is empty between callbacks: data that the sink does not accept is buffered in memory, and the source is not
read until that buffer is flushed. A callback moves at most one chunk, so a large download does not starve
other connections.
"""

import asyncio
import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Callable

from acp_server.sandbox.network import limits

_CHUNK_BYTES = 512 * 1024
_PIPE_BYTES = 1024 * 1024  # Linux's default maximum. Capacity is in buffers, and a socket's can be small


class SocketForwarder:
    def __init__(self) -> None:
        self._pipe = os.pipe()
        with contextlib.suppress(PermissionError):  # above the user's pipe quota, it stays small and slower
            fcntl.fcntl(self._pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._half_closed: dict[asyncio.Future[None], list[_SpliceFlow]] = {}

    async def forward_bidirectionally(self, first: socket.socket, second: socket.socket) -> None:
        """Forward until both sockets have reached EOF."""
        await self._run_flows([(first, second), (second, first)])

    async def forward_stream(self, source: socket.socket, sink: socket.socket) -> None:
        await self._run_flows([(source, sink)])

    def evict_half_closed(self) -> bool:
        """Close one idle, half-closed connection. Return False if there is none."""
        cutoff_time = asyncio.get_running_loop().time() - limits.HALF_CLOSED_TIMEOUT_SECONDS
        for finished, flows in self._half_closed.items():
            if not finished.done() and all(flow.is_idle_since(cutoff_time) for flow in flows):
                finished.set_result(None)
                return True
        return False

    def close(self) -> None:
        for fd in self._pipe:
            os.close(fd)

    async def _run_flows(self, pairs: list[tuple[socket.socket, socket.socket]]) -> None:
        loop = asyncio.get_running_loop()
        finished: asyncio.Future[None] = loop.create_future()

        def finish_if(condition: bool) -> None:
            if condition and not finished.done():
                finished.set_result(None)

        def on_end(has_failed: bool) -> None:
            self._half_closed[finished] = flows
            finish_if(has_failed or all(flow.is_complete for flow in flows))

        timer: asyncio.TimerHandle

        def check_idle_timeout() -> None:
            nonlocal timer
            remaining_seconds = (
                max(flow.last_active for flow in flows) + limits.IDLE_TIMEOUT_SECONDS - loop.time()
            )
            timer = loop.call_later(max(remaining_seconds, 0), check_idle_timeout)
            finish_if(remaining_seconds <= 0)

        flows = [_SpliceFlow(source, sink, self._pipe, on_end) for source, sink in pairs]
        timer = loop.call_later(limits.IDLE_TIMEOUT_SECONDS, check_idle_timeout)
        try:
            await finished
        finally:
            timer.cancel()
            self._half_closed.pop(finished, None)
            for flow in flows:
                flow.stop()


class _SpliceFlow:
    """One direction of a connection. It waits either to read the source or to write `_pending_data`."""

    def __init__(
        self,
        source: socket.socket,
        sink: socket.socket,
        pipe: tuple[int, int],
        on_end: Callable[[bool], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._source, self._sink, self._on_end = source, sink, on_end
        self._pipe_read_fd, self._pipe_write_fd = pipe
        self._pending_data = memoryview(b"")
        self.is_complete = False
        self.last_active = self._loop.time()
        self._loop.add_reader(source.fileno(), self._read_source)

    def is_idle_since(self, cutoff_time: float) -> bool:
        return self.last_active <= cutoff_time and (self.is_complete or not self._pending_data)

    def stop(self) -> None:
        if self.is_complete:
            return
        self._remove_callbacks()
        # Close with a reset, so that the peer does not mistake a truncated stream for a complete one.
        reset_on_close(self._sink)

    def _read_source(self) -> None:
        self.last_active = self._loop.time()
        try:
            if byte_count := _splice_bytes(self._source.fileno(), self._pipe_write_fd, _CHUNK_BYTES):
                data = self._drain_pipe(byte_count)
            # `splice` also returns 0 at the TCP urgent mark, which only `recv` skips.
            elif not (data := self._source.recv(_CHUNK_BYTES)):
                return self._complete_flow()
        except BlockingIOError:
            return None
        except OSError:
            self._remove_callbacks()
            return self._on_end(True)
        if data:
            self._pending_data = memoryview(data)
            self._loop.remove_reader(self._source.fileno())
            self._loop.add_writer(self._sink.fileno(), self._write_pending)
        return None

    def _drain_pipe(self, byte_count: int) -> bytes:
        """Splice as much as the sink accepts without blocking, and return the remaining bytes."""
        with contextlib.suppress(OSError):  # `_write_pending` will get the same error
            byte_count -= _splice_bytes(self._pipe_read_fd, self._sink.fileno(), byte_count)
        return os.read(self._pipe_read_fd, byte_count) if byte_count else b""

    def _write_pending(self) -> None:
        self.last_active = self._loop.time()
        try:
            self._pending_data = self._pending_data[self._sink.send(self._pending_data) :]
        except BlockingIOError:
            return
        except OSError:  # the sink stopped reading, but the opposite flow must still deliver its data
            self._complete_flow()
            return
        if not self._pending_data:
            self._pending_data = memoryview(b"")
            self._loop.remove_writer(self._sink.fileno())
            self._loop.add_reader(self._source.fileno(), self._read_source)

    def _complete_flow(self) -> None:
        self._remove_callbacks()
        self.is_complete = True
        with contextlib.suppress(OSError):
            self._sink.shutdown(socket.SHUT_WR)
        self._on_end(False)

    def _remove_callbacks(self) -> None:
        self._loop.remove_reader(self._source.fileno())
        self._loop.remove_writer(self._sink.fileno())


def reset_on_close(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _splice_bytes(source_fd: int, sink_fd: int, byte_count: int) -> int:
    try:
        return os.splice(source_fd, sink_fd, byte_count, flags=os.SPLICE_F_NONBLOCK)
    except BlockingIOError:
        return 0
