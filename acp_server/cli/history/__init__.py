"""`acp-server history`, and the code that `diff`, `undo` and `redo` share with it.

`workspace` finds the workspace and opens its history. `listing` prints entries, `undo_command` runs an undo
or a redo, and `terminal` formats and escapes the output.
"""

from acp_server.cli.history.listing import main

__all__ = ["main"]
