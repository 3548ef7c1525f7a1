"""Regular expression search over the lines of text files. RE2 runs in linear time for any pattern."""

import contextlib
import os
import stat

import re2

from acp_server.fs.discovery.finding import PathFinder
from acp_server.fs.errors import FsError, quote
from acp_server.fs.git.files import UNAVAILABLE_ERRNOS
from acp_server.fs.limits import MAX_SCAN_BYTES
from acp_server.fs.listings import LineMatch, LineQuery, SearchResult
from acp_server.fs.resolved_path import READ_FLAGS, ResolvedPath
from acp_server.fs.text import HEAD_BYTES, UTF8, Encodings

_MAX_PATTERN_LENGTH = 1024
_MAX_EXCERPT_BYTES = 400  # a longer line is truncated to about this size around its match


class LineSearch:
    def __init__(self, query: LineQuery, encodings: Encodings, limit: int) -> None:
        self._regex = _compile_query(query)
        self._encodings = encodings
        self._limit = limit
        self._matches: list[LineMatch] = []
        self._skipped_large_count = 0

    def run(self, start: ResolvedPath, finder: PathFinder) -> SearchResult:
        if start.is_directory():
            self._search_directory(start, finder)
        else:
            self._search_file(start.open_file()[0], start.path)
        lines = sorted(self._matches[: self._limit])
        is_truncated = finder.is_truncated or len(self._matches) > self._limit
        return SearchResult(lines, is_truncated, finder.skipped_ignored, self._skipped_large_count)

    def _search_directory(self, start: ResolvedPath, finder: PathFinder) -> None:
        root_path = start.path.rstrip("/")
        with contextlib.closing(finder.iter_batches(start)) as batches:
            for directory_fd, directory, names, kinds in batches:
                for name in names:
                    if len(self._matches) > self._limit or finder.check_deadline():
                        return
                    try:
                        if name not in kinds and finder.can_read(path := f"{root_path}/{directory}{name}"):
                            self._search_file(os.open(name, READ_FLAGS, dir_fd=directory_fd), path)
                    except OSError as error:
                        if error.errno not in UNAVAILABLE_ERRNOS:
                            raise

    def _search_file(self, fd: int, path: str) -> None:
        """Collect the matching lines of the file `fd`, and close `fd`."""
        try:
            info = os.fstat(fd)
            if not stat.S_ISREG(info.st_mode):
                return
            if info.st_size > MAX_SCAN_BYTES:
                self._skipped_large_count += bool(self._encodings.get_candidates(os.read(fd, HEAD_BYTES)))
                return
            data = self._to_utf8(os.read(fd, info.st_size), path)
        finally:
            os.close(fd)
        start, line_number, counted_offset = 0, 1, 0
        while start < len(data) and len(self._matches) <= self._limit:
            match = self._regex.search(data, start)
            if match is None or (match.start() == len(data) and data.endswith(b"\n")):
                return
            match_offset = match.start()
            start, end = data.rfind(b"\n", 0, match_offset) + 1, data.find(b"\n", match_offset)
            end = len(data) if end < 0 else end
            line_number, counted_offset = line_number + data.count(b"\n", counted_offset, start), start
            self._matches.append(LineMatch(path, line_number, _make_excerpt(data, start, end, match_offset)))
            start = end + 1

    def _to_utf8(self, data: bytes, path: str) -> bytes:
        """Convert `data` to UTF-8 with LF line endings. Return b"" for a binary file."""
        if not data.isascii() or data.find(0, 0, HEAD_BYTES) >= 0:
            try:
                text, codec = self._encodings.decode(data, path)
                data = data[len(codec.bom_bytes) :] if codec.name == UTF8 else text.encode()
            except FsError:
                # A read rejects a source file with one Latin-1 character, but a search must cover it.
                data = b"" if b"\0" in data else data.decode(errors="replace").encode()
        return data.replace(b"\r\n", b"\n") if b"\r" in data else data


def _compile_query(query: LineQuery) -> re2._Regexp:
    if not 0 < len(query.pattern) <= _MAX_PATTERN_LENGTH:
        raise FsError("parse_error", f"The pattern must have 1 to {_MAX_PATTERN_LENGTH} characters")
    options = re2.Options()
    options.log_errors, options.never_nl, options.never_capture = False, True, True
    options.case_sensitive, options.literal = not query.ignore_case, query.literal
    pattern = query.pattern.encode(errors="surrogatepass")
    try:
        return re2.compile(pattern if query.literal else b"(?m)" + pattern, options)
    except re2.error:
        raise FsError(
            "parse_error",
            f"The pattern {quote(query.pattern)} is not valid, or too complex",
            "Use RE2 syntax, which has no lookaround and no backreferences, or set literal.",
        ) from None


def _make_excerpt(data: bytes, start: int, end: int, match_offset: int) -> str:
    excerpt_start = max(start, min(match_offset - _MAX_EXCERPT_BYTES // 4, end - _MAX_EXCERPT_BYTES))
    excerpt_end = min(end, excerpt_start + _MAX_EXCERPT_BYTES)
    return (
        "…" * (excerpt_start > start)
        + data[excerpt_start:excerpt_end].decode(errors="ignore")
        + "…" * (excerpt_end < end)
    )
