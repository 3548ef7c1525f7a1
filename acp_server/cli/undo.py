"""`acp-server undo`."""

import os
from collections.abc import Sequence

from acp_server.cli.history import undo_command, workspace
from acp_server.fs.history import History, UndoResult
from acp_server.session.history import arguments

_DESCRIPTION = """\
Reverts a turn's changes, and nothing else. It takes a snapshot first, so no data is lost.
Later edits are merged unless they conflict."""


def main(argv: Sequence[str]) -> int:
    parser = undo_command.create_parser("undo", _DESCRIPTION)
    arguments.add_undo_arguments(parser)
    options = parser.parse_args(argv)

    def run_undo(history: History) -> UndoResult:
        base_directory = os.path.realpath(options.workspace or workspace.get_current_directory())
        paths = [os.path.join(base_directory, path) for path in options.path]
        return history.undo(options.turn, paths=paths, force=options.force, dry_run=options.dry_run)

    return undo_command.run_undo_command(options, run_undo)
