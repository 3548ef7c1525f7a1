"""Reports replay outcomes on a terminal and as JUnit XML."""

import sys
import textwrap
from typing import Self
from xml.etree import ElementTree

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from acp_server.conformance.replay.outcome import Outcome
from acp_server.printable import escape_unprintable

_LABELS = {"passed": ("ok   ", "green"), "failed": ("FAIL ", "bold red"), "error": ("ERROR", "bold yellow")}


class ReplayReport:
    """Prints each outcome when it is added, above a progress bar if stdout is a terminal."""

    def __init__(self, total: int) -> None:
        self.outcomes: list[Outcome] = []
        self._console = Console(soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        self._progress = Progress(*columns, console=self._console, transient=True)
        self._task = self._progress.add_task("", total=total)

    def __enter__(self) -> Self:
        if sys.stdout.isatty():
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def add_outcome(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        text = Text.assemble(_LABELS[outcome.status], " ", escape_unprintable(outcome.file.stem))
        text.append(escape_unprintable(f"  {outcome.title}".rstrip()), "dim")
        if outcome.problems:
            text.append("\n" + textwrap.indent(outcome.explain(), "      "))
        if self._progress.live.is_started:
            self._console.print(text)
        else:
            print(text.plain, flush=True)
        self._progress.advance(self._task)


def write_junit(file: str, outcomes: list[Outcome]) -> None:
    statuses = [outcome.status for outcome in outcomes]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name="acp-server replay",
        tests=str(len(outcomes)),
        failures=str(statuses.count("failed")),
        errors=str(statuses.count("error")),
        time=f"{sum(outcome.seconds for outcome in outcomes):.3f}",
    )
    for outcome in outcomes:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname=escape_unprintable(outcome.file.absolute().parent.name),
            name=escape_unprintable(outcome.file.stem),
            file=escape_unprintable(str(outcome.file)),
            time=f"{outcome.seconds:.3f}",
        )
        if not outcome.passed:
            tag = "failure" if outcome.status == "failed" else "error"
            message = escape_unprintable(outcome.problems[0].summary)
            ElementTree.SubElement(case, tag, message=message).text = outcome.explain()
    ElementTree.ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)
