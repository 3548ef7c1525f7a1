"""Read cursors: a byte offset, with a stat signature and a checksum that identify the file."""

import base64
import struct
import zlib

from acp_server.fs.errors import FsError, quote
from acp_server.fs.file_reader import FileReader, StatSignature

_VERSION = 1
_LAYOUT = struct.Struct("!BQIQQQq")  # version, offset, checksum, stat signature
_CHECKSUM_BYTES = 512


def make_cursor(reader: FileReader, offset: int) -> str:
    packed = _LAYOUT.pack(
        _VERSION, offset, _compute_checksum(reader, offset), *StatSignature.from_stat(reader.info)
    )
    return base64.urlsafe_b64encode(packed).decode()


def resolve_cursor(reader: FileReader, cursor: str) -> int:
    """Return the offset in `cursor`. Raise `hash_mismatch` unless the file is unchanged or appended to."""
    offset, checksum, saved = _parse_cursor(cursor)
    current = StatSignature.from_stat(reader.info)
    has_grown = (current.device, current.inode) == (saved.device, saved.inode) and current.size > saved.size
    if (current == saved or has_grown) and checksum == _compute_checksum(reader, offset):
        return offset
    raise FsError(
        "hash_mismatch",
        f"{quote(reader.resolved.path)} was replaced or truncated since this cursor was created",
        "Read it again from the start.",
    )


def _parse_cursor(cursor: str) -> tuple[int, int, StatSignature]:
    try:
        version, offset, checksum, *fields = _LAYOUT.unpack(base64.b64decode(cursor, b"-_", validate=True))
        signature = StatSignature(*fields)
        if version == _VERSION and offset <= signature.size:
            return offset, checksum, signature
    except ValueError, struct.error:
        pass
    raise FsError("parse_error", "Invalid cursor", "Pass the last page's cursor unchanged.")


def _compute_checksum(reader: FileReader, offset: int) -> int:
    """Checksum the first bytes of the file and the bytes before `offset`.

    The stat signature alone is insufficient: inode numbers are reused, and files are rewritten in place.
    """
    head = reader.read_head()[: min(offset, _CHECKSUM_BYTES)]
    return zlib.crc32(head + reader.read(max(0, offset - _CHECKSUM_BYTES), offset))
