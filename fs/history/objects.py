"""Compressed objects, addressed by SHA-256. A large object is a list of chunks, each itself an object."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd

from acp_server.fs.history.history_limits import MIB
from acp_server.fs.history.store import Database, build_corruption_error

CHUNK_BYTES = MIB
DIGEST_BYTES = 32

_BATCH_BYTES = 12 * MIB


class BlobStore:
    def __init__(self, database: Database) -> None:
        self._sql = database.sql
        self._commit = database.commit
        self._compressor = zstd.ZstdCompressor(level=-1)
        self._uncommitted_bytes = 0
        self.added_bytes = 0
        self.after_batch: Callable[[], None] = lambda: None

    def put(self, data: bytes) -> bytes:
        if len(data) > CHUNK_BYTES:
            return self.put_chunks(
                data[offset : offset + CHUNK_BYTES] for offset in range(0, len(data), CHUNK_BYTES)
            )
        digest = hashlib.sha256(data).digest()
        if not self.has(digest):
            self._insert_row(digest, False, self._compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME))
        return digest

    def put_chunks(self, chunks: Iterable[bytes]) -> bytes:
        hasher, digests = hashlib.sha256(), []
        for chunk in chunks:
            hasher.update(chunk)
            digests.append(self.put(chunk))
        if not self.has(digest := hasher.digest()):
            self._insert_row(digest, True, b"".join(digests))
        return digest

    def read(self, digest: bytes) -> bytes:
        return b"".join(self.stream(digest))

    def stream(self, digest: bytes) -> Iterator[bytes]:
        """Yield the content in chunks. `digest` is verified after the last chunk."""
        is_chunked, data = self._read_row(digest)
        hasher = hashlib.sha256()
        for compressed in (
            (self._read_row(chunk)[1] for chunk in _split_digests(data)) if is_chunked else [data]
        ):
            try:
                # `max_length` bounds the memory that a corrupt frame can take.
                chunk = zstd.ZstdDecompressor().decompress(compressed, max_length=CHUNK_BYTES)
            except zstd.ZstdError, TypeError:
                break
            hasher.update(chunk)
            yield chunk
        if hasher.digest() != digest:
            raise build_corruption_error("a stored file does not match its hash")

    def iter_chunked_objects(self) -> Iterator[tuple[bytes, list[bytes]]]:
        for digest, chunks in self._sql.execute("SELECT digest, data FROM objects WHERE in_parts"):
            yield digest, _split_digests(chunks)

    def _read_row(self, digest: bytes) -> tuple[int, bytes]:
        rows = self._sql.execute("SELECT in_parts, data FROM objects WHERE digest = ?", (digest,)).fetchall()
        if not rows:
            raise build_corruption_error("a stored file is missing")
        return rows[0][0], rows[0][1]

    def has(self, digest: bytes) -> bool:
        return bool(self._sql.execute("SELECT 1 FROM objects WHERE digest = ?", (digest,)).fetchall())

    def _insert_row(self, digest: bytes, is_chunked: bool, data: bytes) -> None:
        self._sql.execute("INSERT INTO objects VALUES (?, ?, ?)", (digest, is_chunked, data))
        self.added_bytes += len(data)
        self._uncommitted_bytes += len(data) + 4 * DIGEST_BYTES
        if self._uncommitted_bytes >= _BATCH_BYTES:
            # An object is stored after those that it refers to, so a commit is safe at any point.
            self._commit()
            self._uncommitted_bytes = 0
            self.after_batch()


def _split_digests(digests: bytes) -> list[bytes]:
    return [digests[offset : offset + DIGEST_BYTES] for offset in range(0, len(digests), DIGEST_BYTES)]
