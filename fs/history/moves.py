"""Detects moves of unrecorded paths. Their content cannot be restored, but they can be moved back."""

from acp_server.fs.history import trees
from acp_server.fs.history.trees import TreeNode

IDENTITY_BYTES = 16  # the length of the prefix of an excluded node's digest that survives a rename


def get_identity(node: TreeNode) -> tuple[int, int, int, bytes]:
    return node.kind, node.mode, node.size, node.digest[:IDENTITY_BYTES]


class MoveDetector:
    """Collects removed and added unrecorded paths, and matches those that are the same file."""

    def __init__(self) -> None:
        self._removed: dict[str, TreeNode] = {}
        self._added: dict[str, TreeNode] = {}
        self.source_by_destination: dict[str, str] = {}  # original path -> current path
        self.source_paths: set[str] = set()
        self.hidden_is_lost = False

    def add_candidate(self, path: str, before: TreeNode | None, current: TreeNode | None) -> None:
        if path.endswith(f"/{trees.OVERFLOW_NAME}"):
            return
        if before and not current:
            self._removed[path] = before
        elif current and not before:
            self._added[path] = current

    def match_candidates(self) -> bool:
        """Match removed paths with added paths. Return whether the plan must be rebuilt."""
        added_paths = {get_identity(node): path for path, node in self._added.items() if any(node.digest)}
        for path, node in self._removed.items():
            if source := added_paths.pop(get_identity(node), None):
                self.source_by_destination[path] = source
            elif node.exclusion_reason == trees.HIDDEN:
                self.hidden_is_lost = True
        self.source_paths = set(self.source_by_destination.values())
        return bool(self.source_by_destination) or self.hidden_is_lost
