"""Reading a whole file, a window of lines, or a byte range."""

import attrs

from acp_server.fs.access_control import AuditedOperation
from acp_server.fs.cursor import make_cursor, resolve_cursor
from acp_server.fs.errors import FsError, quote
from acp_server.fs.file_reader import FileReader, compute_content_hash
from acp_server.fs.limits import MAX_READ_BYTES, MAX_SCAN_BYTES
from acp_server.fs.memory import FileVersion, Span
from acp_server.fs.text import UTF8, Codec, Encodings, TextFormat, get_utf8_size, make_decode_error


@attrs.define
class TextReadResult:
    """Text from a file, with its original line endings. Concatenated pages reproduce the file."""

    path: str
    content: str
    size_bytes: int  # size of the whole file
    codec: Codec
    _snapshot: tuple[bytes, str] | None = attrs.field(default=None, repr=False)
    next_cursor: str | None = None
    span: Span | None = None  # byte range of the window; the first window includes the BOM

    @property
    def format(self) -> TextFormat:
        """The file's format. For a streamed window, `line_ending` describes only the window."""
        return self.codec.detect_format(self._snapshot[1] if self._snapshot else self.content)

    @property
    def encoding(self) -> str:
        return self.codec.name

    @property
    def bom(self) -> bool:
        return bool(self.codec.bom_bytes)

    @property
    def has_more(self) -> bool:
        return self.next_cursor is not None

    @property
    def ends_mid_line(self) -> bool:
        return self.has_more and not self.content.endswith("\n")

    @property
    def hash(self) -> str | None:
        """The hash of the whole file, or None if it was streamed."""
        return compute_content_hash(self._snapshot[0]) if self._snapshot else None

    @property
    def line_count(self) -> int | None:
        """The file's newline count plus one, or None if it was streamed."""
        return self._snapshot[1].count("\n") + 1 if self._snapshot else None


@attrs.define
class BytesReadResult:
    path: str
    data: bytes
    offset: int
    size_bytes: int  # size of the whole file

    @property
    def hash(self) -> str | None:
        """The hash of the file, or None if `data` is only part of it."""
        return (
            compute_content_hash(self.data)
            if self.offset == 0 and len(self.data) == self.size_bytes
            else None
        )


@attrs.define
class ReadWindow:
    """The part of a file to read. `max_bytes` limits the size of the result in UTF-8."""

    line: int | None
    limit: int | None
    cursor: str | None
    max_bytes: int
    shorten: bool
    tail: int | None = None  # number of lines from the end, reduced to fit `max_bytes`

    def __attrs_post_init__(self) -> None:
        if self.max_bytes < 1 or (self.line is not None and self.line < 1) or (self.limit or 0) < 0:
            raise FsError("parse_error", "line and maxBytes must be at least 1, and limit at least 0")
        if self.cursor is not None and self.line is not None:
            raise FsError("parse_error", "line and cursor are mutually exclusive")
        if self.tail is not None and (self.tail < 1 or (self.line, self.limit, self.cursor) != (None,) * 3):
            raise FsError("parse_error", "tail must be at least 1, and excludes line, limit and cursor")

    def covers_text(self, text: str) -> bool:
        if self.line not in (None, 1) or self.tail or get_utf8_size(text) > self.max_bytes:
            return False
        return self.limit is None or text.count("\n") < self.limit


def read_text(
    operation: AuditedOperation, encodings: Encodings, window: ReadWindow | None, max_file_bytes: int
) -> TextReadResult:
    resolved, memory = operation.resolved, operation.caller.memory
    if memory and resolved.info is None:
        memory.record(resolved.path, FileVersion())
    with FileReader(resolved) as reader:
        result = (
            _read_window(reader, encodings, window)
            if window
            else _read_whole(reader, encodings, max_file_bytes)
        )
    operation.event.bytes = get_utf8_size(result.content) if window else reader.size
    if memory:
        memory.record_read(resolved.path, reader, result.span)
    return result


def read_bytes(operation: AuditedOperation, offset: int, max_bytes: int, *, whole: bool) -> BytesReadResult:
    if offset < 0 or max_bytes < 1:
        raise FsError("parse_error", "offset must be at least 0, and maxBytes at least 1")
    with FileReader(operation.resolved) as reader:
        if whole and reader.size > max_bytes:
            cause = f"{quote(reader.resolved.path)} is larger than the limit of {max_bytes} bytes"
            raise FsError("file_too_large", cause, "Ask the user to raise --max-read-bytes.")
        is_streamed = offset > 0 or reader.read_snapshot(max_bytes) is None
        result = BytesReadResult(
            reader.resolved.path, reader.read(offset, offset + max_bytes), offset, reader.size
        )
        if is_streamed:
            reader.require_append_only()
    operation.event.bytes = len(result.data)
    if memory := operation.caller.memory:
        memory.record_read(result.path, reader, (offset, offset + len(result.data)))
    return result


def _read_whole(reader: FileReader, encodings: Encodings, max_bytes: int) -> TextReadResult:
    path = reader.resolved.path
    data = reader.read_snapshot(max_bytes)
    if data is None:
        raise (
            _make_too_large_error(reader, max_bytes)
            if reader.size > max_bytes
            else reader.make_changed_error()
        )
    text, codec = encodings.decode(data, path)
    if codec.name != UTF8 and get_utf8_size(text) > max_bytes:
        raise _make_too_large_error(reader, max_bytes)
    return TextReadResult(path, text, reader.size, codec, (data, text))


def _read_window(reader: FileReader, encodings: Encodings, window: ReadWindow) -> TextReadResult:
    path = reader.resolved.path
    # Read and decode a small file completely, except with a cursor, which would repeat that for every page.
    data = reader.read_snapshot(MAX_READ_BYTES) if window.cursor is None else None
    if data is not None:
        text, codec = encodings.decode(data, path)
        # Agents request "up to 2,000 lines" of every file, which usually covers all of it.
        if window.covers_text(text):
            return TextReadResult(path, text, reader.size, codec, (data, text))
        return _read_page(reader, codec, window, (data, text))
    candidates = encodings.get_candidates(reader.read_head())
    usable_codecs, decode_error = candidates, None
    # A window of a legacy-encoded file can be valid UTF-8 by chance, so also check the start of the file.
    if len(candidates) > 1 and not reader.find_valid_codec(candidates[:1], MAX_READ_BYTES):
        usable_codecs = candidates[1:]
    for codec in usable_codecs:
        try:
            page = _read_page(reader, codec, window, None)
        except UnicodeError as error:
            decode_error = error
        else:
            reader.require_append_only()
            return page
    raise make_decode_error(path, candidates, decode_error)


def _read_page(
    reader: FileReader, codec: Codec, window: ReadWindow, snapshot: tuple[bytes, str] | None
) -> TextReadResult:
    """Read the text of `window`, with a cursor if more of the file follows."""
    start = _find_start(reader, codec, window)
    # No codec uses more than four bytes per UTF-8 byte.
    max_end = min(reader.size, start + window.max_bytes * (1 if codec.name == UTF8 else 4))
    last_line_end = None if window.limit is None else reader.skip_lines(codec, start, window.limit, max_end)
    requested_end = reader.size if last_line_end is None else last_line_end
    end = min(requested_end, max_end)
    text = codec.decode(reader.read(start, end), final=end == requested_end)
    if end < requested_end or (codec.name != UTF8 and get_utf8_size(text) > window.max_bytes):
        if not window.shorten:
            raise _make_too_large_error(reader, window.max_bytes)
        text = _truncate_text(text, window.max_bytes)
        end = start + len(text.encode(codec.name))
    cursor = make_cursor(reader, end) if end < reader.size else None
    span = 0 if start == len(codec.bom_bytes) else start, end
    return TextReadResult(reader.resolved.path, text, reader.size, codec, snapshot, cursor, span)


def _find_start(reader: FileReader, codec: Codec, window: ReadWindow) -> int:
    if window.cursor is not None:
        return resolve_cursor(reader, window.cursor)
    if window.tail:
        return _find_tail_start(reader, codec, window.tail, window.max_bytes)
    start = len(codec.bom_bytes)
    if window.line is None or window.line == 1:
        return start
    offset = reader.skip_lines(codec, start, window.line - 1, start + MAX_SCAN_BYTES)
    if offset is None and reader.size > start + MAX_SCAN_BYTES:
        raise FsError(
            "file_too_large",
            f"That line of {quote(reader.resolved.path)} lies beyond the {MAX_SCAN_BYTES} bytes searched",
            "Continue with a cursor, or read bytes at an offset.",
        )
    return reader.size if offset is None else offset


def _find_tail_start(reader: FileReader, codec: Codec, line_count: int, max_bytes: int) -> int:
    newline = "\n".encode(codec.name)
    text_start, end = len(codec.bom_bytes), reader.size - len(newline)  # a final newline starts no line
    min_start = reader.size - max_bytes + max_bytes % len(newline)
    is_whole = min_start <= text_start
    # One code unit earlier, to detect a line that starts exactly at `min_start`.
    start = text_start if is_whole else min_start - len(newline)
    # Always skip the first line if it starts before `min_start`.
    skip_count = max(reader.count_lines(codec, start, end) + 1 - line_count, 0 if is_whole else 1)
    offset = reader.skip_lines(codec, start, skip_count, end) if skip_count else start
    if offset is None:
        raise _make_too_large_error(reader, max_bytes)
    return offset


def _truncate_text(text: str, max_bytes: int) -> str:
    """Truncate `text` to `max_bytes` at a line boundary or, if no line fits, at a character boundary."""
    text = Codec(UTF8).decode(text.encode()[:max_bytes], final=False)
    if not text:
        raise FsError("parse_error", "The next character is longer than maxBytes", "Allow at least 4.")
    return text[: text.rfind("\n") + 1] or text


def _make_too_large_error(reader: FileReader, max_bytes: int) -> FsError:
    return FsError(
        "file_too_large",
        f"This read of {quote(reader.resolved.path)} would return more than the limit of {max_bytes} bytes",
        "Read fewer lines at a time, with line and limit, or ask the user to raise --max-read-bytes.",
        option=f"--max-read-bytes {max(2 * max_bytes, reader.size)}",
    )
