"""Three-way merge that reverts a turn's change (`before` to `after`) in a file modified since (`current`)."""

from acp_server.fs import diffs
from acp_server.fs.history.history_limits import MIB
from acp_server.fs.history.objects import BlobStore
from acp_server.fs.history.trees import FILE, TreeNode

_MAX_MERGE_BYTES = 8 * MIB


def merge_file(
    objects: BlobStore, before: TreeNode | None, after: TreeNode | None, current: TreeNode | None
) -> TreeNode | None:
    """Return the merged node, or None if a node is not a recorded file or the two changes conflict."""
    if not (before and after and current) or any(
        node.kind != FILE or node.exclusion_reason for node in (before, after, current)
    ):
        return None
    content = _merge_content(objects, before, after, current)
    return content and content._replace(
        mode=merge_mode(before, after, current), hidden=before.hidden or current.hidden
    )


def merge_mode(before: TreeNode, after: TreeNode, current: TreeNode) -> int:
    """Return the mode of `current`, with only the bits that the turn changed reverted."""
    changed = before.mode ^ after.mode
    return current.mode & ~changed | before.mode & changed


def _merge_content(
    objects: BlobStore, before: TreeNode, after: TreeNode, current: TreeNode
) -> TreeNode | None:
    if current.digest in (after.digest, before.digest):
        return before
    if before.digest == after.digest:
        return current
    if max(before.size, after.size, current.size) > _MAX_MERGE_BYTES:
        return None
    data = diffs.merge_texts(*(objects.read(node.digest) for node in (after, current, before)))
    return None if data is None else current._replace(size=len(data), digest=objects.put(data))
