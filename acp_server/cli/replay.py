"""`acp-server replay`."""

import argparse
import collections
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import anyio

from acp_server.cli.arguments import CommandParser, UsageError, split_command
from acp_server.conformance.replay.outcome import Outcome
from acp_server.conformance.replay.suite import DEFAULT_TIMEOUT, find_transcripts, replay_async
from acp_server.lifetime import run_until_signalled
from acp_server.printable import escape_unencodable_output

_USAGE = "acp-server replay [OPTION...] [PATH...] [-- COMMAND [ARG...]]"
_DESCRIPTION = """\
Builds each transcript's workspace in a temporary directory, starts COMMAND there (by default, acp-server),
simulates its peer, and compares messages and files. With no file, replays the built-in suite."""
_EXAMPLES = """\
examples:
  Record a session, and replay it:
    acp-server --record bug.jsonl -- gemini --acp
    acp-server replay bug.jsonl

  Test another program only against what ACP requires of a client:
    acp-server replay --tag acp --tag endpoint -- ./my-client

The exit status is 0 if every transcript passes, and 1 if not."""
_MAX_JOBS = 8


def main(arguments: Sequence[str]) -> int:
    server_arguments, command = split_command(arguments)
    options = _parse_arguments(server_arguments)
    for path in options.paths:
        if not os.path.exists(path):
            raise UsageError(f"there is no file or directory {path!r}")
    if command and not shutil.which(command[0]):
        raise UsageError(f"{command[0]!r} is not a program that can be run")
    files = find_transcripts(*options.paths, tags=options.tag, without=options.skip_tag)
    if not files:
        raise UsageError("no transcript was found" + (" with those tags" if options.tag else ""))

    from acp_server.conformance.replay.report import ReplayReport, write_junit

    escape_unencodable_output()
    start_time = time.monotonic()
    with ReplayReport(len(files)) as report:
        status = run_until_signalled(lambda: _replay_all(files, command, options, report.add_outcome))
    if len(report.outcomes) < len(files):
        return status or 1
    print(_format_summary(report.outcomes, time.monotonic() - start_time))
    if options.junit:
        try:
            write_junit(options.junit, report.outcomes)
        except OSError as error:
            raise UsageError(f"cannot write {options.junit!r}: {error.strerror}") from None
    return 0 if all(outcome.passed for outcome in report.outcomes) else 1


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = CommandParser("acp-server replay", usage=_USAGE, description=_DESCRIPTION, epilog=_EXAMPLES)
    add_argument = parser.add_argument
    add_argument("paths", metavar="PATH", nargs="*", help="a transcript, or a directory of *.jsonl")
    add_argument(
        "--tag",
        action="append",
        default=[],
        help="only transcripts with each given tag: acp, boundary, host...",
    )
    add_argument(
        "--skip-tag", metavar="TAG", action="append", default=[], help="skip transcripts with this tag"
    )
    add_argument("--junit", metavar="FILE", help="also write the results as JUnit XML")
    add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=DEFAULT_TIMEOUT,
        help="the timeout for each message (default: %(default)g)",
    )
    add_argument(
        "--jobs",
        metavar="N",
        type=int,
        default=min(os.cpu_count() or 1, _MAX_JOBS),
        help="the number of concurrent replays (default: %(default)s)",
    )
    options = parser.parse_intermixed_args(arguments)
    if not 0 < options.timeout < math.inf or options.jobs < 1:
        parser.error("--timeout and --jobs take positive numbers")
    return options


async def _replay_all(
    files: list[Path], command: Sequence[str], options: argparse.Namespace, report: Callable[[Outcome], None]
) -> int:
    """Replay `files` concurrently, and call `report` with their results in order."""
    pending = iter(enumerate(files))
    finished: dict[int, Outcome] = {}
    unreported = collections.deque(range(len(files)))

    async def run_worker() -> None:
        for index, file in pending:
            finished[index] = await replay_async(file, command, timeout=options.timeout)
            while unreported and unreported[0] in finished:
                report(finished.pop(unreported.popleft()))

    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(min(options.jobs, len(files))):
                tasks.start_soon(run_worker)
    except* BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _format_summary(outcomes: list[Outcome], seconds: float) -> str:
    counts = collections.Counter(outcome.status for outcome in outcomes)
    errors = f", {counts['error']} could not be replayed" if counts["error"] else ""
    return f"{counts['passed']} passed, {counts['failed']} failed{errors} in {seconds:.1f} s"
