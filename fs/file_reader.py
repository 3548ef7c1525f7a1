"""Reading bytes, lines and text from an open file."""

import codecs
import contextlib
import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, Self

import xxhash

from acp_server.fs.errors import FsError, quote
from acp_server.fs.paths import ResolvedPath
from acp_server.fs.text import HEAD_BYTES, Codec

_FIRST_CHUNK_BYTES = 2 * 1024
_MAX_CHUNK_BYTES = 64 * 1024
_SNAPSHOT_ATTEMPTS = 3


class StatSignature(NamedTuple):
    """The stat fields that distinguish versions of a file without reading it."""

    device: int
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def from_stat(cls, info: os.stat_result) -> Self:
        return cls(info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns)


def compute_content_hash(data: bytes) -> str:
    """Return the content hash that callers receive and send back as `expected_hash`."""
    return "sha256:" + hashlib.sha256(data).hexdigest()


# For change detection within this process. Many times faster than SHA-256.
compute_checksum = xxhash.xxh3_128_digest


class FileReader:
    """Reads a regular file up to the size it had when opened. As a context manager, it closes the file."""

    __slots__ = ("_head", "data", "fd", "info", "resolved", "size")

    def __init__(self, resolved: ResolvedPath) -> None:
        self.resolved = resolved
        self.fd, self.info = resolved.open_file()
        self.size = self.info.st_size
        self.data: bytes | None = None  # the whole content, after `read_snapshot`
        self._head: bytes | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.fd >= 0:
            os.close(self.fd)

    def defer_close(self) -> Callable[[], None]:
        """Transfer ownership of the descriptor to the returned function, which closes it."""
        fd, self.fd = self.fd, -1

        def close() -> None:
            with contextlib.suppress(OSError):  # the descriptor is read-only, so no data is lost
                os.close(fd)

        return close

    def read_snapshot(self, limit: int) -> bytes | None:
        """Read a consistent copy of the file. Return None if it exceeds `limit` bytes or keeps changing."""
        for _ in range(_SNAPSHOT_ATTEMPTS):
            if self.size > limit:
                break
            data = os.pread(self.fd, self.size + 1, 0)
            current_info = os.fstat(self.fd)
            if current_info.st_size == self.size and current_info.st_mtime_ns == self.info.st_mtime_ns:
                if len(data) != self.size:  # files in /proc and /sys report a wrong size
                    with open(self.fd, "rb", closefd=False) as file:
                        data = file.read(limit + 1)
                    self.size = len(data)
                self.data = data if self.size <= limit else None
                return self.data
            self.info, self.size = current_info, current_info.st_size
        return None

    def read(self, start: int, end: int) -> bytes:
        if self.data is not None:
            return self.data[start:end]
        expected_size = min(end, self.size) - start
        data = os.pread(self.fd, expected_size, start) if expected_size > 0 else b""
        if len(data) < expected_size:
            raise self.make_changed_error()
        return data

    def read_head(self) -> bytes:
        """Return the first `HEAD_BYTES` bytes, which determine the encoding. The result is cached."""
        if self._head is None:
            self._head = self.read(0, HEAD_BYTES)
        return self._head

    def iter_chunks(self, start: int, end: int) -> Iterator[bytes]:
        """Yield the bytes from `start` to `end`. Chunks start small, because most scans end early."""
        end, chunk_size = min(end, self.size), _FIRST_CHUNK_BYTES
        while start < end:
            yield self.read(start, min(start + chunk_size, end))
            start, chunk_size = start + chunk_size, min(chunk_size * 2, _MAX_CHUNK_BYTES)

    def iter_text(self, codec: Codec, end: int, errors: str = "strict") -> Iterator[str]:
        """Decode the text before byte offset `end` incrementally."""
        decoder = codecs.getincrementaldecoder(codec.name)(errors)
        yield from map(decoder.decode, self.iter_chunks(len(codec.bom_bytes), end))
        yield decoder.decode(b"", final=end >= self.size)

    def find_valid_codec(self, candidates: list[Codec], end: int) -> Codec | None:
        for codec in candidates:
            try:
                for _ in self.iter_text(codec, end):
                    pass
            except UnicodeError:
                continue
            return codec
        return None

    def skip_lines(self, codec: Codec, start: int, count: int, end: int) -> int | None:
        """Return the offset after `count` newlines from `start`, or None if there are fewer before `end`."""
        newline = "\n".encode(codec.name)
        for chunk in self.iter_chunks(start, end):
            marks, mark = (chunk, newline) if len(newline) == 1 else (_mark_units(chunk, newline), b"\1")
            newline_count = marks.count(mark)
            if newline_count >= count:
                return start + (len(marks) - len(marks.split(mark, count)[-1])) * len(newline)
            count -= newline_count
            start += len(chunk)
        return None

    def count_lines(self, codec: Codec, start: int, end: int) -> int:
        """Count the newlines between the byte offsets `start` and `end`."""
        newline = "\n".encode(codec.name)
        if len(newline) == 1:
            return sum(chunk.count(newline) for chunk in self.iter_chunks(start, end))
        return sum(_mark_units(chunk, newline).count(1) for chunk in self.iter_chunks(start, end))

    def compute_hash(self) -> str:
        digest = hashlib.sha256()
        for chunk in self._iter_content():
            digest.update(chunk)
        return "sha256:" + digest.hexdigest()

    def compute_checksum(self) -> bytes:
        digest = xxhash.xxh3_128()
        for chunk in self._iter_content():
            digest.update(chunk)
        return digest.digest()

    def _iter_content(self) -> Iterable[bytes]:
        return self.iter_chunks(0, self.size) if self.data is None else (self.data,)

    def require_append_only(self) -> None:
        """Raise if the file was truncated or replaced during a streamed read. Appends are allowed."""
        current_info = self.resolved.refresh_stat()
        if (
            current_info is None
            or current_info.st_ino != self.info.st_ino
            or current_info.st_size < self.size
        ):
            raise self.make_changed_error()

    def make_changed_error(self) -> FsError:
        return FsError("hash_mismatch", f"{quote(self.resolved.path)} changed while it was being read")


def _mark_units(chunk: bytes, unit: bytes) -> bytes:
    """Return one byte per UTF-16 or UTF-32 code unit of `chunk`: 1 if it equals `unit`, otherwise 0.

    A byte search could match across two code units.
    """
    layout: Literal["H", "I"] = "H" if len(unit) == 2 else "I"
    units = memoryview(chunk)[: len(chunk) - len(chunk) % len(unit)].cast(layout)
    return bytes(map(int.from_bytes(unit, sys.byteorder).__eq__, units))
