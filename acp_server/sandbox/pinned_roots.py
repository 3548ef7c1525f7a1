"""Detect that a directory mounted in the sandbox was moved or deleted.

Its bind mount follows a rename, but masks, the git guard and the history work by path, and do not.
"""

import contextlib
import threading
from collections.abc import Container, Set

from acp_server.fs.pinned_directory import PinnedDirectory
from acp_server.sandbox.failures import UnprotectedError


class PinnedRoots:
    """Thread-safe. A pin outlives its session, because the git guard's state for that path does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pins: dict[str, PinnedDirectory] = {}
        self._moves: dict[str, str] = {}  # permanent: changes in the interim were not checked

    def pin_roots(self, paths: Set[str]) -> None:
        """Files are skipped, since editors replace them on save."""
        with self._lock:
            for path in paths - self._pins.keys():
                with contextlib.suppress(NotADirectoryError, FileNotFoundError):
                    self._pins[path] = PinnedDirectory(path)

    def find_moves(self) -> dict[str, str]:
        """Return a description of each move, by the original path."""
        with self._lock:
            for path, pin in self._pins.items():
                if path not in self._moves and pin.is_moved():
                    self._moves[path] = pin.describe_move()
            return dict(self._moves)

    def require_unmoved(self, paths: Container[str]) -> None:
        for path, description in self.find_moves().items():
            if path in paths:
                raise UnprotectedError(description, "Restart the agent with the directory's current path")

    def close(self) -> None:
        with self._lock:
            while self._pins:
                self._pins.popitem()[1].close()
