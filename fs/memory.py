"""The stale-write guard: tracks the file versions a session has read, so it never overwrites unread changes.

Each file has a version that the session may replace: initially the first one it read, and later the last one
it wrote or read completely. Partial reads of the same version accumulate to a complete read.
"""

import hashlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

from acp_server.fs.errors import FsError, quote
from acp_server.fs.file_reader import FileReader, StatSignature, compute_checksum
from acp_server.fs.limits import MAX_WRITE_BYTES
from acp_server.fs.text import BOM

_MAX_FILES = 10_000
_MAX_GAPS = 256
_MAX_UNSAVED = 8
_EVICTION_SLOTS = 256 * 1024
_CLOCK_TICK_NS = 50_000_000  # changes within this interval may have the same timestamp
_MAX_SESSIONS = 256
_MAX_EVICTED_SESSIONS = 100_000

Span = tuple[int, int]  # byte offsets: start, exclusive end
_ChangeKey = tuple[int, int]  # inode number, ctime in nanoseconds


class FileVersion(NamedTuple):
    """One version of a file. `signature` is None for a missing file, and `checksum` for a large one."""

    signature: StatSignature | None = None
    checksum: bytes | None = None

    @classmethod
    def from_reader(cls, reader: FileReader) -> Self:
        return cls(
            StatSignature.from_stat(reader.info),
            None if reader.data is None else compute_checksum(reader.data),
        )

    @property
    def size(self) -> int:
        return self.signature.size if self.signature else 0

    def is_same(self, other: FileVersion) -> bool:
        if self.checksum and other.checksum:
            return self.checksum == other.checksum
        return self.signature == other.signature

    def matches_file(self, current: FileReader | None) -> bool:
        if self.signature is None:
            # Some editors create an empty file when asked to read a missing one. Replacing it is safe.
            return current is None or current.size == 0
        if current is None:
            return False
        if self.checksum is None:
            return StatSignature.from_stat(current.info) == self.signature
        return current.size == self.size and current.compute_checksum() == self.checksum


# Sentinel for content that another session has sent to an editor. It matches no file on disk.
_UNSAVED_IN_EDITOR = FileVersion(StatSignature(-1, -1, -1, -1))


class _FileRecord(NamedTuple):
    replaceable: FileVersion | None  # the version that the session may overwrite; None after eviction
    latest: FileVersion  # the last version that the session read any part of
    gaps: tuple[Span, ...] = ()  # unread byte ranges of `latest`
    unsaved: tuple[bytes, ...] = ()  # digests of content sent to an editor, which may save it later
    change_key: _ChangeKey | None = None  # while the file has this key, it is still `latest`


class FileMemory:
    """Set as `Caller.memory`, it denies the caller's writes until it has read external changes.

    `refuse_once` is for an agent that reads the disk directly, so that its reads are never recorded. Its
    first write after a change is denied, and the next one is allowed.
    """

    def __init__(self, refuse_once: bool = False, *, is_all_evicted: bool = False) -> None:
        self._deny_once = refuse_once
        self._records: dict[str, _FileRecord] = {}
        # One flag per hash slot, set for each path evicted from `_records`. A hash collision costs at most an
        # unnecessary read.
        self._evicted = bytearray([1] if is_all_evicted else [])
        self._lock = threading.Lock()

    def copy(self) -> Self:
        """Return an independent copy, for a forked session."""
        clone = type(self)(self._deny_once)
        with self._lock:
            clone._records, clone._evicted = self._records.copy(), self._evicted.copy()
        return clone

    def record(
        self, path: str, version: FileVersion, span: Span | None = None, change_key: _ChangeKey | None = None
    ) -> None:
        """Record that the session wrote or read `version`: all of it, or only the byte range `span`."""
        with self._lock:
            record = self._records.get(path)
            matching_record = record if record and record.latest.is_same(version) else None
            gaps = (
                ()
                if span is None
                else _subtract_span(matching_record.gaps if matching_record else ((0, version.size),), span)
            )
            if not gaps:
                replaceable: FileVersion | None = version
            elif record:
                replaceable = record.replaceable
            else:
                replaceable = None if self._was_evicted(path) else version
            unsaved = record.unsaved if record and (matching_record or gaps) else ()
            self._store(path, _FileRecord(replaceable, version, gaps, unsaved, change_key))

    def record_read(self, path: str, reader: FileReader, span: Span | None) -> None:
        """Record that the session read from `reader`: the whole file, or only the byte range `span`."""
        info, record = reader.info, self._records.get(path)
        change_key = info.st_ino, info.st_ctime_ns
        # If `change_key` is the same as at the last read, the checksum need not be recomputed.
        if not (
            record and record.change_key == change_key and (record.latest.checksum or reader.data is None)
        ):
            is_settled = time.time_ns() - info.st_ctime_ns > _CLOCK_TICK_NS
            self.record(path, FileVersion.from_reader(reader), span, change_key if is_settled else None)
        elif record.gaps:
            self.record(path, record.latest, span, change_key)

    def record_unsaved(self, path: str, digest: bytes) -> None:
        """Record the `digest` of content sent to an editor, so that a later save is not a change."""
        with self._lock:
            if record := self._records.get(path):
                self._store(path, record._replace(unsaved=(*record.unsaved, digest)[-_MAX_UNSAVED:]))

    def record_editor_response(
        self, path: str, disk_version: FileVersion, digest: bytes, is_saved: bool
    ) -> None:
        """Record that the editor accepted `digest`. It may still save content that was sent after it."""
        with self._lock:
            record = self._records.get(path)
            unsaved = record.unsaved if record and digest in record.unsaved else (digest,)
            # Once the editor has saved this content, formatted or not, it will not save earlier content.
            if is_saved:
                unsaved = unsaved[unsaved.index(digest) + 1 :]
            elif not (record and record.latest.is_same(disk_version)):
                unsaved = unsaved[unsaved.index(digest) :]
            self._store(path, _FileRecord(disk_version, disk_version, (), unsaved))

    def record_write_by_other_session(self, path: str) -> None:
        """Record that another session sent an editor new content for `path`, which may be unsaved."""
        with self._lock:
            if path in self._records:
                self._records[path] = _FileRecord(_UNSAVED_IN_EDITOR, _UNSAVED_IN_EDITOR)

    def record_move(self, source: str, destination: str) -> None:
        """Move the records at or under `source` to `destination`."""
        with self._lock:
            for path in [path for path in self._records if f"{path}/".startswith(f"{destination}/")]:
                del self._records[path]
            for path in [path for path in self._records if f"{path}/".startswith(f"{source}/")]:
                self._records[destination + path.removeprefix(source)] = self._records.pop(path)

    def is_latest_version(self, path: str, version: FileVersion) -> bool:
        record = self._records.get(path)
        return record is not None and record.latest.is_same(version)

    def has_read(self, path: str, current: FileReader) -> bool:
        """Return whether the session has read every byte of the file's `current` content."""
        record = self._records.get(path)
        return record is not None and not record.gaps and record.latest.matches_file(current)

    def has_missed_change(self, path: str, current: FileReader | None) -> bool:
        record = self._records.get(path)
        return record is not None and not (record.replaceable and record.replaceable.matches_file(current))

    def require_unchanged(self, path: str, current: FileReader | None) -> None:
        with self._lock:
            record, was_evicted = self._records.get(path), self._was_evicted(path)
        hint = "Read all of it again, then redo the change."
        if record and record.replaceable is _UNSAVED_IN_EDITOR:
            cause = "has been changed by another session since this one last read or wrote it"
        elif record and record.replaceable:
            if record.replaceable.matches_file(current) or _has_any_digest(current, record.unsaved):
                return
            cause = "has changed on disk since this session last read or wrote it"
            if current is None:
                hint = "It is gone. If it should come back, try to read it once, then write it again."
        elif current and was_evicted:
            cause = "may have changed on disk: this session's record of it was evicted"
        else:
            return
        with self._lock:
            if self._deny_once:
                version = FileVersion(StatSignature.from_stat(current.info)) if current else FileVersion()
                self._store(path, _FileRecord(version, version, ((0, version.size),)))
            # Make the next read count, even if the ctime did not change.
            elif record := self._records.get(path):
                self._store(path, record._replace(change_key=None))
        raise FsError("hash_mismatch", f"{quote(path)} {cause}", hint)

    def _store(self, path: str, record: _FileRecord) -> None:
        self._records.pop(path, None)  # reinsert, to keep the dict in LRU order
        self._records[path] = record
        if len(self._records) > _MAX_FILES:
            oldest = next(iter(self._records))
            del self._records[oldest]
            self._evicted = self._evicted or bytearray(_EVICTION_SLOTS)
            self._evicted[hash(oldest) % len(self._evicted)] = 1

    def _was_evicted(self, path: str) -> bool:
        return bool(self._evicted and self._evicted[hash(path) % len(self._evicted)])


class FileMemoryCache:
    """An LRU cache of `FileMemory` by session id. An evicted session must reread a file to replace it."""

    def __init__(self, refuse_once: bool = False) -> None:
        self._deny_once = refuse_once
        self._memories: dict[str, FileMemory] = {}  # most recently used last
        self._evicted: dict[int, None] = {}  # hashes of the evicted session ids

    def __iter__(self) -> Iterator[FileMemory]:
        return iter(self._memories.values())

    def get_or_create(self, session_id: str) -> FileMemory:
        memory = self._memories.get(session_id) or FileMemory(
            self._deny_once, is_all_evicted=hash(session_id) in self._evicted
        )
        self.put(session_id, memory)
        return memory

    def put(self, session_id: str, memory: FileMemory) -> None:
        self._memories.pop(session_id, None)
        self._memories[session_id] = memory
        if len(self._memories) > _MAX_SESSIONS:
            oldest = next(iter(self._memories))
            del self._memories[oldest]
            self._evicted[hash(oldest)] = None
            if len(self._evicted) > _MAX_EVICTED_SESSIONS:
                del self._evicted[next(iter(self._evicted))]

    def remove(self, session_id: str) -> None:
        self._memories.pop(session_id, None)


def compute_text_digest(data: bytes) -> bytes:
    """Hash UTF-8 `data`, ignoring what editors normalize: the BOM, CRLF and the final newline."""
    normalized = data.removeprefix(BOM.encode()).replace(b"\r\n", b"\n").removesuffix(b"\n")
    return hashlib.sha256(normalized).digest()


def _has_any_digest(current: FileReader | None, digests: tuple[bytes, ...]) -> bool:
    if current is None or not digests or current.size > 2 * MAX_WRITE_BYTES:
        return False
    return compute_text_digest(current.read(0, current.size)) in digests


def _subtract_span(gaps: tuple[Span, ...], span: Span) -> tuple[Span, ...]:
    remaining, (read_start, read_end) = [], span
    for start, end in gaps:
        if start < read_end and read_start < end:
            if start < read_start:
                remaining.append((start, read_start))
            if read_end < end:
                remaining.append((read_end, end))
        elif start < end:
            remaining.append((start, end))
    if len(remaining) > _MAX_GAPS:  # merge the last gaps, treating the bytes between them as unread
        remaining[_MAX_GAPS - 1 :] = [(remaining[_MAX_GAPS - 1][0], remaining[-1][1])]
    return tuple(remaining)
