"""The base classes of operations, and the formatting that their results share."""

from typing import Any, ClassVar

from acp_server.fs import Caller, TextFormat, Workspace, to_printable_name
from acp_server.fs.steps import Steps, run_steps
from acp_server.operations.scheduler import Work

OperationResult = dict[str, Any]


class Operation:
    """A request, with its parameters as fields."""

    is_write: ClassVar[bool] = False
    path: str  # the target, by which requests are ordered

    def is_slow(self, workspace: Workspace) -> bool:
        """Whether the operation must run in a worker thread."""
        return self.is_write

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        raise NotImplementedError

    def create_work(self, workspace: Workspace, caller: Caller) -> Work[OperationResult]:
        """The equivalent of `run`, in the form that `Scheduler.submit` accepts."""
        return lambda: self.run(workspace, caller)


class SteppedOperation(Operation):
    """A write that is implemented as a generator, so that it can share fsync calls with other writes."""

    is_write: ClassVar[bool] = True

    def run(self, workspace: Workspace, caller: Caller) -> OperationResult:
        return run_steps(self.create_work(workspace, caller))

    def create_work(self, workspace: Workspace, caller: Caller) -> Steps[OperationResult]:
        raise NotImplementedError


def format_path(path: str, workspace: Workspace) -> str:
    return to_printable_name(workspace.to_relative_path(path))


def describe_format(text_format: TextFormat) -> OperationResult:
    return {"encoding": text_format.encoding, "bom": text_format.bom, "lineEnding": text_format.line_ending}
