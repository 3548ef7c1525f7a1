"""Logging to stderr. ACP lets a client ignore that pipe, so a full pipe must not block the server."""

import contextlib
import logging
import os
import select

_WRITE_TIMEOUT_MILLISECONDS = 1000
_PIPE_BUF_BYTES = 4096  # a writable pipe accepts this much without blocking


class StderrHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._dropped_count = 0

    def emit(self, record: logging.LogRecord) -> None:
        prefix = (
            f"acp-server: {self._dropped_count} lines were dropped while stderr was full\n"
            if self._dropped_count
            else ""
        )
        data = f"{prefix}acp-server: {self.format(record)}".encode(errors="backslashreplace")
        poller = select.poll()
        poller.register(2, select.POLLOUT)
        # Wait for a slow reader, but after one timeout, drop lines without waiting until the pipe is
        # writable.
        if not poller.poll(0 if self._dropped_count else _WRITE_TIMEOUT_MILLISECONDS):
            self._dropped_count += 1
            return
        self._dropped_count = 0
        with contextlib.suppress(OSError):
            os.write(2, data[: _PIPE_BUF_BYTES - 1] + b"\n")
