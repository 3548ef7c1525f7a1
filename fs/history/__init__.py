"""Records each turn's changes to a workspace, and reverts them.

>>> history = History("project")
>>> turn = history.begin(agent="formatter", prompt="Tidy up")
>>> ...  # any process modifies the files
>>> history.end(turn).summary.files
>>> history.undo()

A snapshot is a Merkle tree of the workspace, stored in one SQLite file. Each entry of the journal has a
`before` and an `after` snapshot. An undo compares both with a current snapshot, plans the steps that revert
the entry, applies them, and is saved as an entry itself. A redo is the undo of that entry.

- `history`, `access`: the public operations, and the selection of the store.
- `snapshotter`, `walk`, `stat_cache`: taking a snapshot. `scope` selects the paths, and `watcher` and
  `mappings` find those that may have changed.
- `budget`, `stable_read`: how much a snapshot may add, and how it reads files that are being written.
- `store`, `objects`, `trees`, `pruning`: storage and garbage collection.
- `entries`, `timeline`, `turn_locks`: turns, external changes and turn locks.
- `changes`, `comparison`, `patch`: the difference between two snapshots.
- `request`, `undo_preparation`, `planner`, `restore`, `undo_result`: the phases of an undo, which
  `undo_runner` runs.
- `read_git_state`, `worktrees`: recorded git directories, and the changes that other worktrees make to them.
- `vcs`, `outside`: other version control systems, and writable paths that are not recorded.
- `editor_files`, `unsaved_text`: an editor's changes during a turn, which are not attributed to the turn.
"""

from acp_server.fs.history.changes import Change, RepositoryChange
from acp_server.fs.history.comparison import Comparison
from acp_server.fs.history.entries import ChangeSummary, HistoryEntry, TurnReport
from acp_server.fs.history.history import History, OpenTurn
from acp_server.fs.history.history_limits import HistoryLimits
from acp_server.fs.history.undo_result import UndoResult

__all__ = [
    "Change",
    "ChangeSummary",
    "Comparison",
    "History",
    "HistoryEntry",
    "HistoryLimits",
    "OpenTurn",
    "RepositoryChange",
    "TurnReport",
    "UndoResult",
]
