"""Recognizes files that an editor writes during a turn, which are not attributed to the turn."""

import os

from acp_server.fs.history import trees
from acp_server.fs.history.trees import TreeNode

# Neovim's CodeCompanion stores its workspace snapshots under these refs, and updates them at each prompt.
REF_PREFIX = "refs/worktree/codecompanion/"


def is_lock(path: str, node: TreeNode | None) -> bool:
    """Whether `node` is an Emacs lock, a symlink that exists while a buffer has unsaved text."""
    return node is not None and node.kind == trees.LINK and os.path.basename(path).startswith(".#")


def is_growing_transcript(path: str, before: TreeNode | None, after: TreeNode | None) -> bool:
    """Whether the change extends a transcript to which Emacs's agent-shell appends each chat message."""
    if not (path.endswith(".md") and os.path.dirname(path).endswith("/.agent-shell/transcripts")):
        return False
    return (
        before is not None
        and after is not None
        and before.kind == after.kind == trees.FILE
        and after.size > before.size
    )
