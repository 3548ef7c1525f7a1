"""Line-based I/O with one peer, over any type of file descriptor, with back-pressure.

It uses event loop callbacks, because a task switch per message would cost as much as handling the message.
asyncio's pipe transports do not support regular files.
"""

import asyncio
import collections
import contextlib
import errno
import fcntl
import itertools
import logging
import os
import select
import stat
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import anyio

from acp_server.protocol.framing import Line, LineSplitter

_CHUNK_BYTES = 64 * 1024
_MAX_BACKLOG_BYTES = 128 * 1024
_PIPE_BYTES = 512 * 1024
_CLOSE_POLL_SECONDS = 1.0
_PEER_CLOSED_ERRNOS = (errno.EPIPE, errno.ECONNRESET, errno.EIO)  # EIO: terminal hangup

log = logging.getLogger("acp_server")


class LineReader:
    """Dispatches each line to a callback. `pause` pauses dispatch until every reason has been released."""

    def __init__(self, fd: int) -> None:
        self.ended = anyio.Event()  # set once every line has been dispatched
        self.tap: Callable[[Line], None] | None = None  # called before dispatch, for recording
        self._fd = fd
        self._loop = asyncio.get_running_loop()
        self._splitter = LineSplitter()
        self._lines: collections.deque[Line] = collections.deque()
        self._callbacks: collections.deque[Callable[[], None]] = collections.deque()
        self._pause_reasons: set[Hashable] = set()
        self._after_dispatch: list[Callable[[], None]] | None = None  # None except during dispatch
        self._is_at_eof = self._is_polling = False
        self._never_blocks = not _can_poll(fd)

    def start(self, on_line: Callable[[Line], None]) -> None:
        self._on_line = on_line
        self._dispatch_lines()

    def call_after_dispatch(self, callback: Callable[[], None]) -> None:
        """Like `call_soon`, but during dispatch, `callback` runs in the same event loop iteration."""
        if self._after_dispatch is None:
            self._loop.call_soon(callback)
        else:
            self._after_dispatch.append(callback)

    def is_at_last_line(self) -> bool:
        """Whether a line is being dispatched and no further input is buffered."""
        return self._after_dispatch is not None and not self._lines and not self._callbacks

    def insert_callbacks(self, callbacks: Sequence[Callable[[], None]]) -> None:
        """During dispatch, queue `callbacks` ahead of the next line. A pause delays them like lines."""
        self._callbacks.extendleft(reversed(callbacks))

    def take_while(self, predicate: Callable[[Line], bool]) -> list[Any]:
        """During dispatch, remove and return the next lines that match `predicate`, unless `tap` is set."""
        lines = [] if self.tap else list(itertools.takewhile(predicate, self._lines))
        for _ in lines:
            self._lines.popleft()
        return lines

    def yield_to_tasks(self) -> None:
        """Pause dispatch until the tasks that are ready have run to their next suspension point."""
        self.pause(reason := object())
        self._loop.call_soon(self.resume, reason)

    def pause(self, reason: Hashable) -> None:
        self._pause_reasons.add(reason)

    def resume(self, reason: Hashable) -> None:
        if reason in self._pause_reasons:
            self._pause_reasons.remove(reason)
            self._loop.call_soon(self._dispatch_lines)

    @property
    def is_peer_closed(self) -> bool:
        """Whether the peer has closed its end, even if reading is paused before the EOF."""
        if self._is_at_eof or self._never_blocks:
            return self._is_at_eof
        return _has_poll_event(self._fd, select.POLLHUP | getattr(select, "POLLRDHUP", 0))

    def stop_after_drain(self) -> None:
        """Treat an empty pipe as EOF, because an orphaned process may keep its write end open."""
        self._set_polling(False)
        self._never_blocks = True
        self._loop.call_soon(self._dispatch_lines)

    def stop(self) -> None:
        self._lines.clear()
        self._callbacks.clear()
        self._is_at_eof = True
        self._set_polling(False)
        self.ended.set()

    def _read(self) -> None:
        if self._is_at_eof or self._lines or self._callbacks:
            return
        try:
            chunk = os.read(self._fd, _CHUNK_BYTES)
        except BlockingIOError:
            if not self._never_blocks:
                return
            chunk = b""
        except OSError:  # connection reset or terminal hangup
            chunk = b""
        self._lines += self._splitter.feed(chunk) if chunk else self._splitter.finish()
        self._is_at_eof = not chunk
        self._dispatch_lines()

    def _dispatch_lines(self) -> None:
        lines, callbacks, pause_reasons, tap, on_line = (
            self._lines,
            self._callbacks,
            self._pause_reasons,
            self.tap,
            self._on_line,
        )
        after_dispatch = self._after_dispatch = []
        try:
            while (lines or callbacks) and not pause_reasons:
                if callbacks:
                    callbacks.popleft()()
                    continue
                if tap:
                    tap(lines[0])
                on_line(lines.popleft())
        except Exception:
            self._loop.call_soon(self._dispatch_lines)  # a failed callback must not stall later lines
            raise
        finally:
            self._after_dispatch = None
            for callback in after_dispatch:
                callback()
        if self._is_at_eof and not (lines or callbacks):
            self.stop()
        elif not self._never_blocks:
            self._set_polling(not pause_reasons)
        elif not pause_reasons:
            self._loop.call_soon(self._read)

    def _set_polling(self, enabled: bool) -> None:
        if enabled != self._is_polling:
            self._is_polling = enabled
            if enabled:
                self._loop.add_reader(self._fd, self._read)
            else:
                self._loop.remove_reader(self._fd)


class LineWriter:
    """Coalesces the output for one input chunk into one write. A backlog pauses its source readers."""

    def __init__(self, fd: int) -> None:
        self.closed = anyio.Event()  # by either end; further lines are dropped
        self.failed = False  # a write failed other than by a peer close, such as with ENOSPC
        self.tap: Callable[[bytes], None] | None = None
        self._fd = fd
        self._loop = asyncio.get_running_loop()
        self._backlog = bytearray()
        self._partial_line: bytes | memoryview = b""  # precedes the backlog; a view, since it may be large
        self._paused_readers: set[LineReader] = set()
        self._drained: anyio.Event | None = None
        self._is_polling = False
        self._is_open = True
        if hasattr(fcntl, "F_SETPIPE_SZ"):
            with contextlib.suppress(OSError):  # lets a pipe accept a large response in one write
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def send(self, line: bytes, source: LineReader | None = None, _parsed: object = None) -> None:
        """Write `line`, pausing `source` if the peer is slow. `_parsed` is only for the `Deliver` type."""
        if not self._is_open:
            return
        if self.tap:
            self.tap(line)
        backlog = self._backlog
        if not backlog:
            # Write immediately if no further line can be coalesced, or if copying costs more than a write.
            if (source and source.is_at_last_line()) or len(line) > _MAX_BACKLOG_BYTES:
                written_bytes = self._write(line, b"\n")
                if written_bytes > len(line) or not self._is_open:
                    return
                self._partial_line, line = memoryview(line)[written_bytes:], b""
            (source.call_after_dispatch if source else self._loop.call_soon)(self.flush)
        backlog += line
        backlog += b"\n"
        if len(backlog) + len(self._partial_line) > _MAX_BACKLOG_BYTES:
            if not self._is_polling:
                self.flush()
            if source:
                self.apply_backpressure(source, line or self._partial_line)

    def apply_backpressure(self, reader: LineReader, last_line: bytes | memoryview) -> None:
        """Pause `reader` while the backlog exceeds `_MAX_BACKLOG_BYTES`.

        `last_line` is not counted, whatever its length, because the peer may need to write before it reads.
        """
        if len(self._backlog) + len(self._partial_line) - len(last_line) > _MAX_BACKLOG_BYTES:
            reader.pause(self)
            self._paused_readers.add(reader)

    def flush(self) -> None:
        """Write as much of the backlog as possible without blocking."""
        if self._backlog:
            written_bytes = self._write(self._partial_line, self._backlog)
            del self._backlog[: max(written_bytes - len(self._partial_line), 0)]
            self._partial_line = self._partial_line[written_bytes:] or b""
        if bool(self._backlog) != self._is_polling:
            self._is_polling = not self._is_polling
            if self._is_polling:
                self._loop.add_writer(self._fd, self.flush)
            else:
                self._loop.remove_writer(self._fd)
        while self._paused_readers and len(self._backlog) + len(self._partial_line) <= _MAX_BACKLOG_BYTES:
            self._paused_readers.pop().resume(self)
        if self._drained and not self._backlog:
            self._drained.set()

    async def wait_closed(self) -> None:
        """Return once either end has closed. This polls, since only a write would report the peer's close."""
        while self._is_open:
            with anyio.move_on_after(_CLOSE_POLL_SECONDS):
                await self.closed.wait()
            if self._is_open and _has_poll_event(self._fd, select.POLLERR | select.POLLHUP):
                self.stop()

    async def drain(self) -> None:
        while self._backlog:
            if self._drained is None or self._drained.is_set():
                self._drained = anyio.Event()
            await self._drained.wait()

    def stop(self) -> None:
        self._is_open = False
        self._backlog.clear()
        self._partial_line = b""
        self.flush()
        self.closed.set()

    def _write(self, *buffers: bytes | bytearray | memoryview) -> int:
        try:
            return os.writev(self._fd, buffers)
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno not in _PEER_CLOSED_ERRNOS:
                self.failed = True
                log.error("cannot write the output: %s", error.strerror)
            self.stop()
        return 0


class Channel:
    """The reader and the writer for one peer. It does not own the descriptors."""

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self._blocking_fds = [fd for fd in (read_fd, write_fd) if os.get_blocking(fd)]
        for fd in self._blocking_fds:
            os.set_blocking(fd, False)
        self.reader = LineReader(read_fd)
        self.writer = LineWriter(write_fd)

    def reply(self, line: bytes) -> None:
        self.writer.send(line, self.reader)

    def stop(self) -> None:
        self.reader.stop()
        self.writer.flush()
        self.writer.stop()
        for fd in self._blocking_fds:  # a terminal's mode is shared with the parent shell
            os.set_blocking(fd, True)


def _has_poll_event(fd: int, event_mask: int) -> bool:
    poll = select.poll()
    poll.register(fd, event_mask)
    return any(events & event_mask for _, events in poll.poll(0))


def _can_poll(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(fd)
