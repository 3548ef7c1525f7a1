"""Read and write git's index (see gitformat-index)."""

import bisect
import contextlib
import functools
import hashlib
import io
import itertools
import os
import struct
from collections.abc import Callable, Collection, Iterator
from typing import BinaryIO, NamedTuple

from acp_server.fs.git.files import encode_offset, open_regular_file, read_file_prefix, read_offset

MAX_INDEX_BYTES = 128 * 1024 * 1024  # of a file, and of its entries after prefix decompression
# In the value of `get_flags`.
ASSUME_UNCHANGED = 0x8000_0000
SKIP_WORKTREE = 0x4000
STAGE_MASK = 0x3000_0000
SPARSE_EXTENSION = b"sdir"
SHADOW_DIRECTORY_PREFIX = "acp-server-index-"  # in a git directory; contains a sandbox's copy of the index

_HEADER = struct.Struct("!4sII")  # signature, version, number of entries
_STAT_BYTES = 40
_MODE_SLICE = slice(24, 28)  # within the stat data
_EXTENDED_FLAG = 0x4000
_NAME_LENGTH_MASK = 0x0FFF
_NAMES_PER_BLOCK = 64
_MAX_TRACKED_BYTES = 64 * 1024 * 1024  # memory limit for the names in a `TrackedPaths`
_MAX_EXTENSIONS = 64
_MAX_SEARCHED_PATHS = 50  # beyond that, parsing is faster
_SPLIT_EXTENSION = b"link"
# The other optional extensions are caches that depend on file offsets or on the work tree's state.
_RETAINED_EXTENSIONS = (b"TREE", b"REUC", SPARSE_EXTENSION)

Entry = tuple[bytes, bytes]  # the name, and the fields before it: stat data, object ID and flags


class Index(NamedTuple):
    """A whole index. A split index is merged with its shared index."""

    version: int
    hash_bytes: int
    entries: list[Entry]
    extensions: dict[bytes, bytes]

    def get_flags(self, fields: bytes) -> int:
        """Return the flags and the extended flags as 32 bits, without those that describe the encoding."""
        flags = int.from_bytes(fields[_STAT_BYTES + self.hash_bytes :].ljust(4, b"\0"))
        return flags & ~((_EXTENDED_FLAG | _NAME_LENGTH_MASK) << 16)

    def replace_flags(self, entry: Entry, flags: int) -> Entry:
        name, fields = entry
        is_extended = bool(flags & 0xFFFF)
        encoded = (flags | (_EXTENDED_FLAG * is_extended | len(name)) << 16).to_bytes(4)
        return name, fields[: _STAT_BYTES + self.hash_bytes] + encoded[: 4 if is_extended else 2]

    def get_sort_key(self, entry: Entry) -> tuple[bytes, int]:
        return entry[0], self.get_flags(entry[1]) & STAGE_MASK

    def encode(self) -> bytes:
        has_extended = any(len(fields) > _STAT_BYTES + self.hash_bytes + 2 for _, fields in self.entries)
        version = max(self.version, 3 if has_extended else 2)
        data, previous = bytearray(_HEADER.pack(b"DIRC", version, len(self.entries))), b""
        for name, fields in self.entries:
            if version == 4:
                data += fields + encode_offset(len(previous)) + name + b"\0"
            else:
                data += fields + name + bytes(8 - (len(fields) + len(name)) % 8)
            previous = name
        for signature, content in self.extensions.items():
            data += signature + len(content).to_bytes(4) + content
        return bytes(data + hashlib.new("sha1" if self.hash_bytes == 20 else "sha256", data).digest())


def strip_stat_data(entry: Entry) -> bytes:
    """Return what is staged by `entry`: its mode, object ID, flags and name."""
    name, fields = entry
    return b"".join((fields[_MODE_SLICE], fields[_STAT_BYTES:], name, b"\0"))


class TrackedPaths:
    """The index's sorted names, joined into blocks: one object per name would double the memory use."""

    def __init__(self, names: Iterator[bytes]) -> None:
        self._blocks: list[bytes] = []
        self._last_names: list[bytes] = []
        size = 0
        while size < _MAX_TRACKED_BYTES and (block := list(itertools.islice(names, _NAMES_PER_BLOCK))):
            self._blocks.append(b"\0".join([b"", *block, b""]))
            self._last_names.append(block[-1] + b"\0")
            size += len(self._blocks[-1]) + 16 * _NAMES_PER_BLOCK

    def contains_path(self, path: str, is_directory: bool) -> bool:
        """Whether `path` is tracked, or is a directory that contains a tracked path."""
        name = os.fsencode(path)
        return self._has_prefix(name + b"\0") or (is_directory and self._has_prefix(name + b"/"))

    def iter_descendants(self, directory: str) -> Iterator[str]:
        prefix = os.fsencode(directory) + b"/"
        for index in range(bisect.bisect_left(self._last_names, prefix), len(self._blocks)):
            yield from (
                os.fsdecode(name) for name in self._blocks[index].split(b"\0") if name.startswith(prefix)
            )
            if not self._last_names[index].startswith(prefix):
                return

    def _has_prefix(self, prefix: bytes) -> bool:
        index = bisect.bisect_left(self._last_names, prefix)
        return index < len(self._blocks) and b"\0" + prefix in self._blocks[index]


def load_tracked_paths(index_path: str, hash_bytes: int) -> TrackedPaths:
    try:
        stat_result = os.stat(index_path)
    except OSError:
        return TrackedPaths(iter(()))
    return _load_cached(
        index_path, hash_bytes, (stat_result.st_ino, stat_result.st_size, stat_result.st_ctime_ns)
    )


@functools.lru_cache(16)
def _load_cached(index_path: str, hash_bytes: int, _stat_signature: object) -> TrackedPaths:
    fd = open_regular_file(index_path)
    if fd is None:
        return TrackedPaths(iter(()))
    with open(fd, "rb") as file:
        tracked = TrackedPaths(name for name, _ in read_index_entries(file, hash_bytes))
        with contextlib.suppress(ValueError):  # use the entries that could be read
            if _SPLIT_EXTENSION in _read_extensions(file, hash_bytes):
                return TrackedPaths(name for name, _ in read_index(index_path, hash_bytes).entries)
        return tracked


def may_contain_paths(index_path: str, paths: Collection[bytes]) -> bool:
    """A prefilter, much faster than parsing. False means that nothing is tracked at or below `paths`."""
    if len(paths) > _MAX_SEARCHED_PATHS:
        return True
    data = read_file_prefix(index_path, MAX_INDEX_BYTES)
    has_whole_names = data[7:8] != b"\4" and _SPLIT_EXTENSION + b"\0" not in data
    return not has_whole_names or any(path + end in data for path in paths for end in (b"\0", b"/"))


def read_index(path: str, hash_bytes: int) -> Index:
    return parse_index_in(os.path.dirname(path), read_file_prefix(path, MAX_INDEX_BYTES), hash_bytes)


def parse_index_in(git_directory: str, data: bytes, hash_bytes: int) -> Index:
    return parse_index(
        data, hash_bytes, lambda name: read_file_prefix(f"{git_directory}/{name}", MAX_INDEX_BYTES)
    )


def parse_index(data: bytes, hash_bytes: int, read_file: Callable[[str], bytes]) -> Index:
    """`read_file` reads the shared index by its file name. Raise ValueError if either file is invalid."""
    index = _parse_file(data, hash_bytes)
    link = io.BytesIO(index.extensions.pop(_SPLIT_EXTENSION, b""))
    if not any(shared_id := link.read(hash_bytes)):
        return index
    shared = _parse_file(read_file(f"sharedindex.{shared_id.hex()}"), hash_bytes).entries
    deleted = set(_read_bitmap(link, len(shared)))
    replaced = list(_read_bitmap(link, len(shared)))
    for position, (_, fields) in zip(replaced, index.entries[: len(replaced)], strict=True):
        shared[position] = index.replace_flags((shared[position][0], fields), index.get_flags(fields))
    retained = (entry for position, entry in enumerate(shared) if position not in deleted)
    entries = {index.get_sort_key(entry): entry for entry in (*retained, *index.entries[len(replaced) :])}
    return index._replace(entries=[entries[key] for key in sorted(entries)])


def _parse_file(data: bytes, hash_bytes: int) -> Index:
    file, entries, size = io.BytesIO(data), [], 0
    for entry in read_index_entries(file, hash_bytes):
        entries.append(entry)
        if (size := size + len(entry[0]) + len(entry[1])) > MAX_INDEX_BYTES:
            raise ValueError(f"The index exceeds {MAX_INDEX_BYTES} bytes")
    signature, version, count = _HEADER.unpack_from(data[: _HEADER.size].ljust(_HEADER.size))
    if signature != b"DIRC" or version not in (2, 3, 4) or count != len(entries):
        raise ValueError("The index has an invalid header or entry")
    return Index(version, hash_bytes, entries, _read_extensions(file, hash_bytes))


def _read_extensions(file: BinaryIO, hash_bytes: int) -> dict[bytes, bytes]:
    """Read from the end of the entries to the checksum."""
    offset, end = file.tell(), file.seek(0, os.SEEK_END) - hash_bytes
    extensions: dict[bytes, bytes] = {}
    for _ in range(_MAX_EXTENSIONS):
        if offset == end:
            return extensions
        file.seek(offset)
        signature, size = file.read(4), int.from_bytes(file.read(4))
        if (offset := offset + 8 + size) > end or size > MAX_INDEX_BYTES:
            break
        if signature in (*_RETAINED_EXTENSIONS, _SPLIT_EXTENSION):
            extensions[signature] = file.read(size)
        elif not signature[:1].isupper():  # mandatory
            break
    raise ValueError("The index has an invalid or unsupported extension")


def _read_bitmap(file: BinaryIO, bit_count: int) -> Iterator[int]:
    """Yield the positions of the set bits in an EWAH bitmap (see technical/bitmap-format)."""
    size = 8 * int.from_bytes(file.read(8)[4:])
    if len(data := file.read(size + 4)[:-4]) != size:
        raise ValueError("The split index has a truncated bitmap")
    position = literal_count = 0
    for (word,) in struct.iter_unpack("!Q", data):
        if literal_count:
            literal_count -= 1
            length, offsets = 64, (bit for bit in range(word.bit_length()) if word >> bit & 1)
        else:
            literal_count, length = word >> 33, 64 * (word >> 1 & 0xFFFF_FFFF)
            offsets = (bit for bit in range(length * (word & 1)))
        for offset in offsets:
            if position + offset >= bit_count:
                raise ValueError("The split index refers to an entry that the shared index lacks")
            yield position + offset
        position += length


def read_index_entries(file: BinaryIO, hash_bytes: int) -> Iterator[Entry]:
    """Yield each entry's name and the fields before it. Stop at the first invalid or unsupported entry."""
    signature, version, count = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
    if signature != b"DIRC" or version not in (2, 3, 4):
        return
    fixed_bytes = _STAT_BYTES + hash_bytes + 2
    name = b""
    for _ in range(count):
        fields = file.read(fixed_bytes)
        flags = int.from_bytes(fields[-2:])
        length = flags & _NAME_LENGTH_MASK
        if len(fields) < fixed_bytes or length == _NAME_LENGTH_MASK:
            return
        if flags & _EXTENDED_FLAG:
            fields += file.read(2)
        if version == 4:
            prefix = name[: max(0, len(name) - read_offset(file))][:length]
            name = prefix + file.read(length - len(prefix) + 1)[:-1]
        else:
            name = file.read(length + 8 - (len(fields) + length) % 8)[:length]
        yield name, fields
