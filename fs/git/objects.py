"""Read small loose or packed objects from a repository's object store (see gitformat-pack).

An agent may have written any of these files. Therefore symlinks and alternates are not followed, sizes and
delta chains are limited, and an object is returned only if its hash matches the requested ID.
"""

import bisect
import contextlib
import hashlib
import io
import os
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from acp_server.fs.git.files import open_regular_file, read_offset
from acp_server.fs.git.repository import Repository

MAX_OBJECT_BYTES = 1024 * 1024

_MAX_DELTAS = 300  # git's default chain depth is 50
_TYPES = {1: b"commit", 2: b"tree", 3: b"blob", 4: b"tag"}
_DELTA_BY_OFFSET, _DELTA_BY_ID = 6, 7
_ID_TABLE_OFFSET = 8 + 256 * 4  # in a pack index, after the header and the fan-out table
_CORRUPTION_ERRORS = (ValueError, LookupError, OverflowError, zlib.error, OSError)


class ObjectStore:
    def __init__(self, repository: Repository) -> None:
        self._directory = f"{repository.common_dir}/objects"
        self._hash = hashlib.sha256 if repository.hash_bytes == 32 else hashlib.sha1

    def compute_object_id(self, content: bytes, object_type: bytes = b"blob") -> bytes:
        return self._hash(b"%b %d\0%b" % (object_type, len(content), content)).digest()

    def read(self, object_id: bytes) -> bytes | None:
        """Return the object's content, or None if it is missing, corrupt or over MAX_OBJECT_BYTES."""
        packs = []
        with contextlib.suppress(OSError):
            packs = [name[:-4] for name in os.listdir(f"{self._directory}/pack") if name.endswith(".idx")]
        for pack in (None, *packs):
            with contextlib.suppress(*_CORRUPTION_ERRORS):
                object_type, content = (
                    self._read_packed(pack, object_id) if pack else self._read_loose(object_id)
                )
                if self.compute_object_id(content, object_type) == object_id:
                    return content
        return None

    def _read_loose(self, object_id: bytes) -> tuple[bytes, bytes]:
        with self._open_file(f"{object_id[:1].hex()}/{object_id[1:].hex()}") as file:
            header, _, content = _inflate_object(file).partition(b"\0")
        return header.partition(b" ")[0], content

    def _read_packed(self, name: str, object_id: bytes) -> tuple[bytes, bytes]:
        with self._open_file(f"pack/{name}.idx") as index, self._open_file(f"pack/{name}.pack") as pack:
            offset = _find_pack_offset(index, object_id)
            deltas: list[bytes] = []
            while len(deltas) <= _MAX_DELTAS:
                pack.seek(offset)
                first_byte = pack.read(1)[0]
                if first_byte & 0x80:
                    _skip_size(pack)
                object_type = first_byte >> 4 & 7
                if object_type == _DELTA_BY_OFFSET:
                    offset -= read_offset(pack)
                elif object_type == _DELTA_BY_ID:
                    offset = _find_pack_offset(index, pack.read(len(object_id)))
                else:
                    content = _inflate_object(pack)
                    for delta in reversed(deltas):
                        content = _apply_delta(delta, content)
                    return _TYPES[object_type], content
                deltas.append(_inflate_object(pack))
                if sum(map(len, deltas)) > MAX_OBJECT_BYTES:
                    break
        raise ValueError("Delta chain exceeds the depth or size limit")

    def _open_file(self, name: str) -> BinaryIO:
        path = f"{self._directory}/{name}"
        fd = open_regular_file(path)
        if fd is None:
            raise LookupError(path)
        file = open(fd, "rb")  # noqa: SIM115 (the caller closes it)
        if os.path.realpath(path) != path:
            file.close()
            raise LookupError(path)
        return file


def _find_pack_offset(index: BinaryIO, object_id: bytes) -> int:
    """Return the pack offset of `object_id`. The `index` has tables of sorted IDs, checksums and offsets."""

    def read_field(start: int, position: int, size: int) -> bytes:
        return os.pread(index.fileno(), size, start + position * size)

    size = len(object_id)
    count = int.from_bytes(read_field(8, 255, 4))
    position = bisect.bisect_left(
        range(count), object_id, key=lambda candidate: read_field(_ID_TABLE_OFFSET, candidate, size)
    )
    if read_field(_ID_TABLE_OFFSET, position, size) != object_id:
        raise LookupError(object_id)
    offsets_start = _ID_TABLE_OFFSET + count * (size + 4)
    offset = int.from_bytes(read_field(offsets_start, position, 4))
    if offset & 0x8000_0000:  # an index into the table of 64-bit offsets
        return int.from_bytes(read_field(offsets_start + count * 4, offset & 0x7FFF_FFFF, 8))
    return offset


def _inflate_object(file: BinaryIO) -> bytes:
    inflater, content = zlib.decompressobj(), b""
    for _ in range(2 * MAX_OBJECT_BYTES // io.DEFAULT_BUFFER_SIZE):
        content += inflater.decompress(file.read(io.DEFAULT_BUFFER_SIZE), MAX_OBJECT_BYTES + 1)
        if len(content) > MAX_OBJECT_BYTES:
            break
        if inflater.eof:
            return content
    raise ValueError(f"Object is truncated or exceeds {MAX_OBJECT_BYTES} bytes")


def _apply_delta(delta: bytes, base: bytes) -> bytes:
    content = bytearray()
    for chunk in _iter_delta_chunks(io.BytesIO(delta), base):
        content += chunk
        if len(content) > MAX_OBJECT_BYTES:
            raise ValueError(f"Object exceeds {MAX_OBJECT_BYTES} bytes")
    return bytes(content)


def _iter_delta_chunks(delta: BinaryIO, base: bytes) -> Iterator[bytes]:
    """Yield the output of each insert or copy instruction. They follow the two sizes that start `delta`."""
    _skip_size(delta)
    _skip_size(delta)
    while opcode := delta.read(1):
        if opcode[0] & 0x80:
            fields = bytes(delta.read(1)[0] if opcode[0] >> bit & 1 else 0 for bit in range(7))
            start, size = int.from_bytes(fields[:4], "little"), int.from_bytes(fields[4:], "little")
            yield base[start : start + (size or 0x10000)]
        else:
            yield delta.read(opcode[0])


def _skip_size(file: BinaryIO) -> None:
    """Skip a size varint, which ends at the first byte below 0x80. The hash check makes it redundant."""
    if not any(file.read(1)[0] < 0x80 for _ in range(10)):
        raise ValueError("Unterminated size varint")
