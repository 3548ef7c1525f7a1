"""The on-disk state along an operation's path, for recording. Used only if `Audit.observer` is set."""

import contextlib
import os
import stat
from collections.abc import Callable

import attrs

from acp_server.fs.errors import FsError
from acp_server.fs.events import AuditEvent
from acp_server.fs.resolved_path import PathStep, ResolvedPath

MAX_OBSERVED_BYTES = 16 * 1024 * 1024  # more than a line scan plus its window can cover


@attrs.define
class PathTrace:
    """The components of a path that the caller may see, in resolution order."""

    steps: list[PathStep] = attrs.Factory(list)
    data: bytes | None = None  # content of the final regular file, if access was authorized

    def read_content(self, resolved: ResolvedPath) -> None:
        with contextlib.suppress(FsError, OSError), open(resolved.open_file()[0], "rb") as file:
            self.data = file.read(MAX_OBSERVED_BYTES)

    def remove_hidden_steps(
        self,
        contains_path: Callable[[str], bool],
        is_hidden: Callable[[str, bool], bool],
        *,
        is_authorized: bool,
    ) -> None:
        """Remove hidden steps. Unless `is_authorized`, also remove their successors and outside steps."""
        steps, self.steps = {step.path: step for step in self.steps}.values(), []
        for step in steps:
            if not _is_hidden(step.path, step.info, is_hidden):
                if is_authorized or contains_path(step.path):
                    self.steps.append(step)
            elif not is_authorized:
                break


@attrs.frozen
class Observation:
    """A completed operation. Unlike an audit event, it contains file content."""

    event: AuditEvent
    requested_path: str  # the unresolved path from the request
    before: PathTrace
    after: PathTrace | None  # set after a successful, non-delegated write


def _is_hidden(path: str, info: os.stat_result | None, is_hidden: Callable[[str, bool], bool]) -> bool:
    if info and (stat.S_ISREG(info.st_mode) or stat.S_ISDIR(info.st_mode)):
        return is_hidden(path, stat.S_ISDIR(info.st_mode))
    return is_hidden(path, False) or is_hidden(path, True)
