"""Preserves the user's unsaved text, which an editor saves together with the agent's edit.

An undo must not revert that text. So it is added to the turn's `before` snapshot, and the difference is saved
as an external-change entry.
"""

import contextlib
from collections.abc import Mapping

from acp_server.fs import text
from acp_server.fs.errors import FsError
from acp_server.fs.file_reader import compute_content_hash
from acp_server.fs.history import trees
from acp_server.fs.history.entries import HistoryEntry
from acp_server.fs.history.timeline import Timeline
from acp_server.fs.history.trees import Snapshot

# By resolved path: the editor's text and the file's hash on disk, both before the agent's first write.
EditorTexts = Mapping[str, tuple[str, str]]


def preserve_unsaved_text(
    timeline: Timeline, turn: HistoryEntry, after: Snapshot, texts: EditorTexts
) -> None:
    tree_store, nodes = timeline.trees, {}
    for path, (editor_text, disk_hash) in texts.items():
        before = tree_store.find_node(turn.before, path)
        if (
            not before
            or before.kind != trees.FILE
            or before.exclusion_reason
            or trees.is_same_node(before, tree_store.find_node(after, path))
        ):
            continue
        saved = tree_store.objects.read(before.digest)
        # If the hash differs, the agent had already changed the file, and the text may be the agent's.
        if (
            compute_content_hash(saved) == disk_hash
            and (data := _encode_editor_text(editor_text, saved, path)) is not None
        ):
            nodes[path] = before._replace(size=len(data), digest=tree_store.objects.put(data))
    if nodes:
        timeline.record_external_changes(turn, tree_store.replace_nodes(turn.before, nodes))


def _encode_editor_text(editor_text: str, before: bytes, path: str) -> bytes | None:
    """Return `editor_text` in the encoding and line endings of `before`, or None if it is unmodified."""
    with contextlib.suppress(FsError):  # only the editor knows the encoding
        saved, codec = text.Encodings().decode(before, path)
        normalized_text, text_format = (
            text.with_lf(editor_text.removeprefix("\ufeff")),
            codec.detect_format(saved),
        )
        # Editors differ in how they treat the final newline.
        if normalized_text.rstrip("\n") != text.with_lf(saved).rstrip("\n"):
            return text.encode(
                text.with_crlf(normalized_text) if text_format.line_ending == "crlf" else normalized_text,
                text_format,
            )
    return None
