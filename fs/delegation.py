"""Reads and writes delegated to an editor. Access is checked here, and staleness against the disk."""

import contextlib
import hashlib

from acp_server.fs import atomic, writing
from acp_server.fs.access_control import AccessController, AuditedOperation, Caller
from acp_server.fs.errors import FsError
from acp_server.fs.file_reader import FileReader
from acp_server.fs.limits import MAX_READ_BYTES, MAX_SCAN_BYTES, MAX_WRITE_BYTES
from acp_server.fs.memory import FileVersion, Span, compute_text_digest
from acp_server.fs.paths import ResolvedPath
from acp_server.fs.text import UTF8, Codec, Encodings


class DelegatedRead(AuditedOperation):
    """On success, records that the session has read the version that was on disk at request time."""

    def __init__(
        self, access: AccessController, path: str, line: int | None, limit: int | None, caller: Caller
    ) -> None:
        super().__init__(access, "read", path, caller)
        self._requested: tuple[FileVersion, Span | None] | None = None
        self.hash_on_disk: str | None = None  # set only if all of a small file was requested
        with self as resolved:
            resolved.require_file_or_absent()
            if caller.memory and resolved.info is None:
                # Record the absence now: an editor may respond with either an error or empty content.
                caller.memory.record(resolved.path, FileVersion())
            elif caller.memory:
                with contextlib.suppress(OSError, FsError), FileReader(resolved) as reader:
                    self._requested = _read_version(reader), _get_line_span(reader, line or 1, limit)
                    # Empty span: nothing is read yet.
                    caller.memory.record(resolved.path, self._requested[0], (0, 0))
                    if reader.data is not None and self._requested[1] is None:
                        self.hash_on_disk = reader.compute_hash()
            self.event.delegated = True

    def succeed(self) -> None:
        super().succeed()
        memory, path = self.caller.memory, self.event.path
        # After an intervening write, the response may be older than the session's latest version.
        if memory and self._requested and memory.is_latest_version(path, self._requested[0]):
            memory.record(path, *self._requested)


class DelegatedWrite(AuditedOperation):
    """A write that the editor may save immediately, later or never, and may format first."""

    def __init__(
        self,
        access: AccessController,
        path: str,
        content: str,
        new_file_mode: atomic.NewFileMode,
        caller: Caller,
    ) -> None:
        super().__init__(access, "write", path, caller)
        with self as resolved:
            resolved.require_file_or_absent()
            data = content.encode(errors="surrogatepass")
            writing.require_writable_size(len(data))
            with _open_if_exists(resolved) as existing:
                writing.require_not_stale(self, existing)
                self.hash_on_disk = (
                    existing.compute_hash() if existing and existing.size <= MAX_WRITE_BYTES else None
                )
            self.digest = compute_text_digest(data)
            if caller.memory:
                # Record it now: before responding, the editor may save and the session may write again.
                caller.memory.record_unsaved(resolved.path, self.digest)
            atomic.make_parents(resolved, new_file_mode)  # several editors do not create parent directories
            self.event.bytes, self.event.sha256 = len(data), hashlib.sha256(data).hexdigest()
            self.event.delegated = True

    def succeed(self) -> None:
        if memory := self.caller.memory:
            with (
                contextlib.suppress(OSError, FsError),  # on failure, the next write requires a read first
                self._access.resolver.resolve(self.event.path, follow=False) as resolved,
                _open_if_exists(resolved) as saved,
            ):
                disk_version = _read_version(saved) if saved else FileVersion()
                is_saved = bool(saved and saved.data and compute_text_digest(saved.data) == self.digest)
                memory.record_editor_response(self.event.path, disk_version, self.digest, is_saved)
        super().succeed()


def _open_if_exists(resolved: ResolvedPath) -> contextlib.AbstractContextManager[FileReader | None]:
    return FileReader(resolved) if resolved.info else contextlib.nullcontext()


def _read_version(reader: FileReader) -> FileVersion:
    reader.read_snapshot(MAX_READ_BYTES)
    return FileVersion.from_reader(reader)


def _get_line_span(reader: FileReader, line: int, limit: int | None) -> Span | None:
    """Return the byte range of `limit` lines starting at `line`, or None for the whole file."""
    if line == 1 and limit is None:
        return None
    codec = next(iter(Encodings().get_candidates(reader.read_head())), Codec(UTF8))
    start = reader.skip_lines(codec, 0, line - 1, MAX_SCAN_BYTES) if line > 1 else 0
    if start is None or limit == 0:
        return 0, 0
    scan_end = min(reader.size, start + MAX_SCAN_BYTES)
    end = reader.size if limit is None else reader.skip_lines(codec, start, limit, scan_end)
    return start, scan_end if end is None else end
