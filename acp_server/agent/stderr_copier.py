"""Forward an agent's stderr, and retain its tail for the exit report."""

import contextlib
import os
import re
import threading

from acp_server.printable import escape_unprintable

_TAIL_BYTES = 2000
_TAIL_LINES = 10
_COLOR_ESCAPES = re.compile(r"\x1b\[[0-9;]*m")


class StderrCopier(threading.Thread):
    """Owns the pipe `source_fd`. As a thread, it lets an unread stderr block only the agent."""

    def __init__(self, source_fd: int, should_forward: bool = True) -> None:
        super().__init__(daemon=True)
        self._source_fd = source_fd
        self._should_forward = should_forward
        self._tail = b""

    def run(self) -> None:
        with open(self._source_fd, "rb", buffering=0) as source:
            while chunk := source.read(65536):
                self._tail = (self._tail + chunk)[-_TAIL_BYTES:]
                with contextlib.suppress(OSError):
                    while chunk and self._should_forward:
                        chunk = chunk[os.write(2, chunk) :]

    def get_last_lines(self) -> tuple[str, ...]:
        lines = _COLOR_ESCAPES.sub("", self._tail.decode(errors="replace")).splitlines()
        return tuple(escape_unprintable(line.expandtabs(4)) for line in lines if line.strip())[-_TAIL_LINES:]
