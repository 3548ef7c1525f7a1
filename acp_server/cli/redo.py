"""`acp-server redo`."""

from collections.abc import Sequence

from acp_server.cli.history import undo_command
from acp_server.session.history import arguments


def main(argv: Sequence[str]) -> int:
    parser = undo_command.create_parser("redo", "Reverses the last undo. Its turn then counts as not undone.")
    arguments.add_redo_arguments(parser)
    options = parser.parse_args(argv)
    return undo_command.run_undo_command(
        options, lambda history: history.redo(force=options.force, dry_run=options.dry_run)
    )
