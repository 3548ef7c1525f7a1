"""Unsaved editor text that the agent overwrote through the editor, retained so that undo can restore it."""

from acp_server.fs.file_reader import compute_content_hash

_MAX_READS = 64


class EditorTexts:
    """The texts of one turn, as (text, hash of the file on disk) by resolved path."""

    def __init__(self) -> None:
        self.overwritten_texts: dict[str, tuple[str, str]] = {}
        self._reads: dict[str, tuple[str, str] | None] = {}  # None if the buffer matched the disk
        self._written_paths: set[str] = set()

    def record_read(self, path: str, text: str, hash_on_disk: str) -> None:
        """Record `text` as the result of a whole-file read of `path`."""
        self._reads.pop(path, None)
        self._reads[path] = _get_unsaved_text(text, hash_on_disk)
        if len(self._reads) > _MAX_READS:
            del self._reads[next(iter(self._reads))]

    def record_write(self, path: str) -> bool:
        """Record a write to `path`. Return whether the replaced text must be requested from the editor."""
        if path in self._written_paths:
            return False
        self._written_paths.add(path)
        if unsaved := self._reads.get(path):
            self.overwritten_texts[path] = unsaved
        return path not in self._reads

    def record_replaced_text(self, path: str, text: str, hash_on_disk: str) -> None:
        """Record `text`, which the editor reported as the content of `path` before a write."""
        if unsaved := _get_unsaved_text(text, hash_on_disk):
            self.overwritten_texts[path] = unsaved


def _get_unsaved_text(text: str, hash_on_disk: str) -> tuple[str, str] | None:
    return (
        None
        if compute_content_hash(text.encode(errors="surrogatepass")) == hash_on_disk
        else (text, hash_on_disk)
    )
