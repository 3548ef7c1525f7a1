"""The changes of one entry, with access to the content before and after."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from acp_server.fs.diffs import is_text
from acp_server.fs.errors import CommandHintError, FsError
from acp_server.fs.history.changes import Change, RepositoryChange
from acp_server.fs.history.entries import HistoryEntry
from acp_server.fs.history.history_limits import MIB
from acp_server.fs.history.scope import SnapshotScope
from acp_server.fs.history.trees import DIRECTORY, FILE, TreeNode, TreeStore
from acp_server.fs.history.undo_result import MAX_LISTED

MAX_TEXT_BYTES = 8 * MIB  # a larger file is not compared line by line


class Comparison:
    def __init__(self, entry: HistoryEntry, root: str, tree_store: TreeStore, scope: SnapshotScope) -> None:
        self.entry = entry
        self.root = root
        self._trees = tree_store
        self._scope = scope

    def require_recorded(self) -> None:
        """Raise `FsError` if the entry's changes are unknown, since an empty diff would imply none."""
        number = self.entry.number
        if self.entry.state == "not_recorded":
            raise CommandHintError(
                "path_not_found",
                f"Turn {number} was not recorded",
                f"`acp-server history {number}` shows the reason.",
            )
        if self.entry.state == "running":
            hint = self.entry.failure or "Wait for it to end."
            raise FsError("hash_mismatch", f"The end of turn {number} is not recorded yet", hint)

    def iter_file_changes(self) -> Iterator[Change]:
        for change in self._iter_changes():
            if isinstance(change, Change):
                yield self._apply_hiding(change)

    def list_repository_changes(self) -> list[RepositoryChange]:
        return [change for change in self._iter_changes() if isinstance(change, RepositoryChange)]

    def read_texts(self, change: Change) -> tuple[bytes, bytes] | None:
        """Return the content before and after `change`, with empty bytes for a missing side.

        Return None if the content is binary, too large, hidden or not recorded.
        """
        nodes = [node if node and node.kind != DIRECTORY else None for node in (change.before, change.after)]
        if (
            change.hidden
            or change.exclusion_reason
            or any(node and node.size > MAX_TEXT_BYTES for node in nodes)
        ):
            return None
        before, after = (b"".join(self.stream_content(node)) for node in nodes)
        return (before, after) if is_text(before) and is_text(after) else None

    def stream_content(self, node: TreeNode | None) -> Iterator[bytes]:
        """Yield a file's content or a symlink's target, in chunks."""
        if node and not node.hidden:
            yield from self._trees.objects.stream(node.digest)

    def to_json(self) -> dict[str, Any]:
        files = list(itertools.islice(self.iter_file_changes(), MAX_LISTED + 1))
        return self.entry.to_json(self.root) | {
            "changes": [change.to_json(self.root) for change in files[:MAX_LISTED]],
            "repositories": [change.to_json(self.root) for change in self.list_repository_changes()],
            "truncated": len(files) > MAX_LISTED,
        }

    def _iter_changes(self) -> Iterator[Change | RepositoryChange]:
        return self.entry.iter_changes(self._trees)

    def _apply_hiding(self, change: Change) -> Change:
        """Mark `change` as hidden if the current rules hide its path, or if it moves a hidden file."""
        sides = change.before, change.after
        moved = any(node and node.kind == FILE and node.digest in self._hidden_digests for node in sides)
        if moved or change.hidden or self._scope.is_redacted(change.path, change.node.kind == DIRECTORY):
            before, after = (node and node._replace(hidden=True) for node in sides)
            return change._replace(before=before, after=after)
        return change

    @functools.cached_property
    def _hidden_digests(self) -> set[bytes]:
        changes = (change for change in self._iter_changes() if isinstance(change, Change))
        return {
            node.digest
            for change in changes
            for node in (change.before, change.after)
            if node and node.hidden and node.size
        }
