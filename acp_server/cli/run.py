"""`acp-server run [OPTION...] -- COMMAND`."""

import gc
import os
from collections.abc import Sequence
from typing import NoReturn

from acp_server.cli.arguments import CommandParser, UsageError, parse_invocation
from acp_server.cli.startup import finish_startup, open_logs
from acp_server.run.job import ShellJob
from acp_server.settings import Settings

_DESCRIPTION = """\
Run any command, such as a terminal agent or a shell, with the sandbox, the network gate and the history.
A host that is not listed is refused; `acp-server allow HOST`, in another terminal, lets it through."""


def main(arguments: Sequence[str]) -> int:
    gc.disable()  # until `finish_startup`
    parser = CommandParser(
        "acp-server run", usage="%(prog)s [OPTION...] -- COMMAND [ARG...]", description=_DESCRIPTION
    )
    settings, command, *_ = parse_invocation(parser, arguments, "run")
    if not command:
        parser.error("give a command, after --")
    if settings.sandbox:
        _require_cwd_exposed(settings)
    return run_command(command, settings)


def _require_cwd_exposed(settings: Settings) -> None:
    """Require the sandbox to expose the working directory.

    Otherwise the command would start in an empty directory of the same name.
    """
    cwd = os.getcwd()
    exposed_paths = [*settings.workspaces, *map(os.fspath, [*settings.allow_read, *settings.allow_write])]
    if not any(
        os.path.commonpath([cwd, path]) in (cwd, path) for path in map(os.path.realpath, exposed_paths)
    ):
        raise UsageError(f"the command would start in {cwd!r}, which is in no workspace; go to one first")


def run_command(command: Sequence[str], settings: Settings) -> NoReturn:
    open_logs(settings)
    job = ShellJob(command, settings)

    import asyncio

    import uvloop

    from acp_server.run.turns import run_in_turns
    from acp_server.sandbox.grants import get_initial_roots

    finish_startup()
    roots = get_initial_roots(settings, os.getcwd())
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        status = runner.run(run_in_turns(job, command, roots, settings))
    os._exit(status)  # everything is closed; interpreter shutdown would only delay the shell prompt
