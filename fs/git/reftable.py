"""Read and write the reftable format (see technical/reftable in git's documentation).

An agent may have written the tables, so their total size is limited, before and after decompression.
"""

import io
import os
import struct
import zlib
from collections.abc import Callable, Iterator

import attrs

from acp_server.fs.git.files import encode_offset, read_offset

TABLE_LIST = "reftable/tables.list"
MAX_STACK_BYTES = 128 * 1024 * 1024

_MAX_TABLES = 10_000
_RECORD_OVERHEAD_BYTES = 100  # charged per record, so that the limit also bounds the record count
_HEADER_BYTES = {b"REFT\1": 24, b"REFT\2": 28}
_FOOTER = struct.Struct("!5QI")  # follows a copy of the header: five section offsets and a CRC-32
_DELETION, _OBJECT_ID, _PEELED_TAG, _SYMBOLIC = range(4)
_LOG_UPDATE = 1
_LOG_KEY_SUFFIX_BYTES = 9  # NUL and the inverted update index
_MAX_UPDATE_INDEX = 2**64 - 1
_BLOCK_BYTES = 4096

Record = tuple[int, bytes]  # value type and encoded value, without a ref's update index


@attrs.define
class Stack:
    """The live records of a stack of tables."""

    hash_bytes: int = 20
    refs: dict[bytes, Record] = attrs.Factory(dict)
    logs: dict[bytes, Record] = attrs.Factory(dict)

    def get_refs(self) -> dict[str, str]:
        """Map each ref name to its hexadecimal object ID, or to the target of a symbolic ref."""
        return {
            os.fsdecode(name): os.fsdecode(_read_string(io.BytesIO(value)))
            if value_type == _SYMBOLIC
            else value[: self.hash_bytes].hex()
            for name, (value_type, value) in self.refs.items()
        }

    def get_reflog(self, ref_name: str) -> list[tuple[str, bytes]]:
        """Return each entry's new object ID and its encoded value, oldest first."""
        name, size = os.fsencode(ref_name), self.hash_bytes
        keys = sorted((key for key in self.logs if key[:-_LOG_KEY_SUFFIX_BYTES] == name), reverse=True)
        values = (self.logs[key][1] for key in keys)
        # An entry with two null IDs only marks the reflog as existing.
        return [(value[size : 2 * size].hex(), value) for value in values if any(value[: 2 * size])]

    def copy_refs(self, source: Stack, is_selected: Callable[[str], object]) -> Stack:
        """Return a stack in which the selected refs and their reflogs are as in `source`."""

        def merge_records(
            target_records: dict[bytes, Record], source_records: dict[bytes, Record], end: int | None
        ) -> dict[bytes, Record]:
            retained = {
                key: record
                for key, record in target_records.items()
                if not is_selected(os.fsdecode(key[:end]))
            }
            return retained | {
                key: record for key, record in source_records.items() if is_selected(os.fsdecode(key[:end]))
            }

        logs = merge_records(self.logs, source.logs, -_LOG_KEY_SUFFIX_BYTES)
        return Stack(self.hash_bytes, merge_records(self.refs, source.refs, None), logs)


def read_stack(
    read_file: Callable[[str], bytes], *, with_logs: bool, max_bytes: int = MAX_STACK_BYTES
) -> Stack:
    """`read_file` takes a path relative to the git directory. Raise ValueError if a table is invalid."""
    names = read_file(TABLE_LIST).split(maxsplit=_MAX_TABLES)
    if len(names) > _MAX_TABLES or any(b"/" in name or b"\0" in name for name in names):
        raise ValueError(f"{TABLE_LIST} must contain at most {_MAX_TABLES} file names")
    parser = _StackParser(with_logs, max_bytes)
    try:
        for name in names:
            parser.add_table(read_file(f"reftable/{os.fsdecode(name)}"))
    except (zlib.error, struct.error, OverflowError) as error:
        raise ValueError(f"Invalid reftable: {error}") from None
    return parser.stack


class _StackParser:
    def __init__(self, with_logs: bool, max_bytes: int) -> None:
        self.stack = Stack()
        self._with_logs, self._remaining_bytes = with_logs, max_bytes

    def add_table(self, table: bytes) -> None:
        self._consume_bytes(len(table))
        header_bytes = _HEADER_BYTES.get(table[:5], 0)
        end = len(table) - header_bytes - _FOOTER.size
        if not header_bytes or end < header_bytes or table[end : end + header_bytes] != table[:header_bytes]:
            raise ValueError("Invalid reftable header")
        *_, log_offset, _, checksum = _FOOTER.unpack(table[-_FOOTER.size :])
        if checksum != zlib.crc32(table[end:-4]):
            raise ValueError("Invalid reftable footer checksum")
        self.stack.hash_bytes = 32 if table[24:header_bytes] == b"s256" else 20
        block_size = int.from_bytes(table[5:8])

        # The first block's length includes the file header.
        start, offset = 0, header_bytes
        while offset < end and table[offset] == ord("r"):
            block_end = start + int.from_bytes(table[offset + 1 : offset + 4])
            self._add_block(table[offset + 4 : block_end], self.stack.refs, self._read_ref)
            is_padded = table[block_end : block_end + 1] == b"\0"
            start = offset = max(block_end, start + block_size * is_padded)

        start, offset = log_offset, log_offset or header_bytes
        while self._with_logs and offset < end and table[offset] == ord("g"):
            size = int.from_bytes(table[offset + 1 : offset + 4]) - (offset - start) - 4
            block, offset = self._inflate_block(table, offset + 4, size)
            self._add_block(block, self.stack.logs, self._read_log)
            start = offset

    def _inflate_block(self, table: bytes, offset: int, size: int) -> tuple[bytes, int]:
        """Return the block at `offset`, and the offset after it."""
        self._consume_bytes(max(size, 0))
        inflater, block = zlib.decompressobj(), bytearray()
        while not inflater.eof and len(block) <= size and (chunk := table[offset : offset + _BLOCK_BYTES]):
            block += inflater.decompress(chunk, size + 1 - len(block))
            offset += len(chunk)
        if not inflater.eof or len(block) != size:
            raise ValueError(f"Reftable log block does not inflate to {size} bytes")
        return bytes(block), offset - len(inflater.unused_data)

    def _add_block(
        self, block: bytes, records: dict[bytes, Record], read_value: Callable[[io.BytesIO, int], bytes]
    ) -> None:
        end = len(block) - 2 - 3 * int.from_bytes(block[-2:])  # before the restart offsets
        if end <= 0:
            raise ValueError("Reftable block has no records")
        file, key = io.BytesIO(block[:end]), b""
        while file.tell() < end:
            prefix = key[: read_offset(file)]
            suffix_length, value_type = divmod(read_offset(file), 8)
            key = prefix + _read_exactly(file, suffix_length)
            self._consume_bytes(len(key) + _RECORD_OVERHEAD_BYTES)
            records[key] = value_type, read_value(file, value_type)
            if value_type == _DELETION:
                del records[key]

    def _read_ref(self, file: io.BytesIO, value_type: int) -> bytes:
        read_offset(file)  # update index
        if value_type == _SYMBOLIC:
            target = _read_string(file)
            return encode_offset(len(target)) + target
        if value_type not in (_DELETION, _OBJECT_ID, _PEELED_TAG):
            raise ValueError(f"Unknown reftable ref type {value_type}")
        return _read_exactly(file, value_type * self.stack.hash_bytes)  # the type is the number of IDs

    def _read_log(self, file: io.BytesIO, value_type: int) -> bytes:
        if value_type == _DELETION:
            return b""
        if value_type != _LOG_UPDATE:
            raise ValueError(f"Unknown reftable log type {value_type}")
        start = file.tell()
        _read_exactly(file, 2 * self.stack.hash_bytes)
        _read_string(file)  # name
        _read_string(file)  # email
        read_offset(file)  # time
        _read_exactly(file, 2)  # time zone
        _read_string(file)  # message
        size = file.tell() - start
        file.seek(start)
        return file.read(size)

    def _consume_bytes(self, count: int) -> None:
        self._remaining_bytes -= count
        if self._remaining_bytes < 0:
            raise ValueError("Reftable stack exceeds the size limit")


def _read_exactly(file: io.BytesIO, size: int) -> bytes:
    if len(data := file.read(size)) != size:
        raise ValueError("Truncated reftable record")
    return data


def _read_string(file: io.BytesIO) -> bytes:
    return _read_exactly(file, read_offset(file))


def encode_table(stack: Stack) -> tuple[str, bytes]:
    """Return the file name and content of a single table with all of `stack`."""
    refs = [
        _encode_record(key, value_type, b"\0" + value)
        for key, (value_type, value) in sorted(stack.refs.items())
    ]
    logs = [_encode_record(key, *record) for key, record in sorted(stack.logs.items())]
    indexes = [1, *(_MAX_UPDATE_INDEX - int.from_bytes(key[-8:]) for key in stack.logs)]
    block_size = max(_BLOCK_BYTES, max(map(len, refs + logs), default=0) + 64)
    if block_size >= 2**24:
        raise ValueError("Reftable record exceeds the maximum block size")
    version, hash_id = (b"\2", b"s256") if stack.hash_bytes == 32 else (b"\1", b"")
    limits = struct.pack("!2Q", min(indexes), max(indexes))
    header = b"REFT" + version + block_size.to_bytes(3) + limits + hash_id

    table = bytearray(header)
    for number, (length, block) in enumerate(_encode_blocks(refs, len(header), block_size)):
        table += bytes(max(0, number * block_size - len(table))) + b"r" + length + block
    log_offset = len(table) if refs and logs else 0
    for length, block in _encode_blocks(logs, 0 if refs else len(header), block_size):
        table += b"g" + length + zlib.compress(block)
    footer = header + _FOOTER.pack(0, 0, 0, log_offset, 0, 0)[:-4]
    table += footer + zlib.crc32(footer).to_bytes(4)
    return f"0x{min(indexes):012x}-0x{max(indexes):012x}-{zlib.crc32(table):08x}.ref", bytes(table)


def _encode_record(key: bytes, value_type: int, value: bytes) -> bytes:
    return b"\0" + encode_offset(len(key) << 3 | value_type) + key + value


def _encode_blocks(records: list[bytes], header_bytes: int, block_size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield each block's length field and content. A block has one restart point, at its first record."""
    pending, start = records[::-1], header_bytes + 4
    while pending:
        block, restarts = bytearray(), start.to_bytes(3) + (1).to_bytes(2)
        while pending and start + len(block) + len(pending[-1]) + len(restarts) <= block_size:
            block += pending.pop()
        block += restarts
        yield (start + len(block)).to_bytes(3), bytes(block)
        start = 4
