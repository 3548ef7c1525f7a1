"""Tracks the running turns of all workspaces and processes.

Each turn locks its own file, and the kernel releases the lock however the process exits. The first line of
the file identifies the turn. Each further line identifies a concurrent turn with overlapping roots, or
contains an agent report that must survive if the process is killed.
"""

import contextlib
import fcntl
import json
import os
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from acp_server.fs.descriptors import closing
from acp_server.fs.errors import FsError, quote
from acp_server.fs.history.store import make_private_directory
from acp_server.fs.paths import is_within


class RunningTurn(NamedTuple):
    roots: Sequence[str]
    number: int | None
    agent: str | None


class TurnLock:
    """Marks a turn as running until `release` is called."""

    def __init__(self, lock_directory: str, running_turn: RunningTurn) -> None:
        make_private_directory(lock_directory)
        self.name = secrets.token_hex(8)
        self._path = os.path.join(lock_directory, self.name)
        line = json.dumps(running_turn).encode() + b"\n"
        with _lock_directory(lock_directory):
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX)
                os.write(self._fd, line)
                for name, other in _iter_running_turns(lock_directory, running_turn.roots):
                    if name != self.name:
                        os.write(self._fd, json.dumps(other).encode() + b"\n")
                        with open(os.path.join(lock_directory, name), "ab") as file:
                            file.write(line)
            except BaseException:
                self.release()
                raise

    def append_report(self, kind: Literal["commands", "files", "outside"], key: str, text: str) -> None:
        """Append `text` to the lock file. It supersedes an earlier report with the same `kind` and `key`."""
        with contextlib.suppress(OSError):
            os.write(self._fd, json.dumps({"kind": kind, "key": key, "text": text}).encode() + b"\n")

    def release(self) -> None:
        """Release the lock. The file remains until the end of the turn is recorded."""
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def require_no_turn(
    lock_directory: str, roots: Sequence[str], *, ignored_locks: Collection[str | None] = ()
) -> None:
    """Raise `FsError` if a turn is running in `roots`, unless its lock is in `ignored_locks`."""
    make_private_directory(lock_directory)
    with _lock_directory(lock_directory):
        for name, running_turn in _iter_running_turns(lock_directory, roots):
            if name not in ignored_locks:
                agent = f" of {quote(running_turn.agent)}" if running_turn.agent else ""
                cause = f"A turn{agent} is running in this workspace"
                raise FsError("hash_mismatch", cause, "Wait for it to end, or stop it.")


def is_running(lock_directory: str, name: str) -> bool:
    try:
        with open(os.path.join(lock_directory, name), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def read_overlapping_turns(lock_directory: str, name: str) -> list[RunningTurn]:
    return _read_turns(lock_directory, name)[1:]


def read_reports(lock_directory: str, name: str) -> dict[str, Any]:
    """Return the report texts in the lock file `name`, by kind."""
    reports: dict[str, dict[str, str]] = {}
    for line in _read_json_lines(lock_directory, name):
        if isinstance(line, dict):
            reports.setdefault(line["kind"], {})[line["key"]] = line["text"]
    return {kind: list(texts.values()) for kind, texts in reports.items()}


def remove_lock_file(lock_directory: str, name: str) -> None:
    with _lock_directory(lock_directory), contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(lock_directory, name))


def remove_abandoned(lock_directory: str, age_seconds: float) -> None:
    make_private_directory(lock_directory)
    for name in os.listdir(lock_directory):
        with contextlib.suppress(FileNotFoundError):
            is_old = os.stat(os.path.join(lock_directory, name)).st_mtime < time.time() - age_seconds
            if is_old and not is_running(lock_directory, name):
                remove_lock_file(lock_directory, name)


def _iter_running_turns(lock_directory: str, roots: Sequence[str]) -> Iterator[tuple[str, RunningTurn]]:
    for name in os.listdir(lock_directory):
        for running_turn in _read_turns(lock_directory, name)[:1] if is_running(lock_directory, name) else ():
            if any(
                is_within(root, other) or is_within(other, root)
                for root in roots
                for other in running_turn.roots
            ):
                yield name, running_turn


def _read_turns(lock_directory: str, name: str) -> list[RunningTurn]:
    return [RunningTurn(*line) for line in _read_json_lines(lock_directory, name) if isinstance(line, list)]


def _read_json_lines(lock_directory: str, name: str) -> Iterator[object]:
    # A full disk or a power failure can truncate the last line.
    with (
        contextlib.suppress(FileNotFoundError, ValueError),
        open(os.path.join(lock_directory, name), "rb") as file,
    ):
        yield from map(json.loads, file)


@contextlib.contextmanager
def _lock_directory(lock_directory: str) -> Iterator[None]:
    with closing(os.open(lock_directory, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
