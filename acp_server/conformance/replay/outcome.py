"""The result of a replay."""

from pathlib import Path
from typing import Literal, NamedTuple

import attrs

from acp_server.printable import escape_unprintable

_MAX_REPORTED_PROBLEMS = 10


class Problem(NamedTuple):
    line: int  # line number in the transcript
    summary: str
    details: tuple[str, ...] = ()


@attrs.define
class Outcome:
    """`status` is "failed" if the program is at fault, and "error" if the transcript or the system is."""

    file: Path
    title: str = ""
    status: Literal["passed", "failed", "error"] = "passed"
    problems: list[Problem] = attrs.Factory(list)
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def explain(self) -> str:
        """Format the problems as text that is safe to print."""
        lines = []
        for problem in self.problems[:_MAX_REPORTED_PROBLEMS]:
            lines.append(f"{self.file}:{problem.line}: {problem.summary}")
            lines += (f"    {detail}" for detail in problem.details)
        if len(self.problems) > _MAX_REPORTED_PROBLEMS:
            lines.append(f"and {len(self.problems) - _MAX_REPORTED_PROBLEMS} more")
        return "\n".join(map(escape_unprintable, lines))

    def check(self) -> None:
        """Raise `AssertionError` unless the replay passed."""
        if not self.passed:
            raise AssertionError(self.explain())
