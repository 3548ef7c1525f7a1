"""Writes and edits: computes the new content, and checks that it may replace the existing file."""

import contextlib
import errno
import os
import re
from collections.abc import Sequence
from typing import Literal

import attrs

from acp_server.fs import atomic
from acp_server.fs.access_control import AuditedOperation
from acp_server.fs.errors import FsError, make_os_error, quote
from acp_server.fs.file_reader import FileReader, compute_checksum, compute_content_hash
from acp_server.fs.limits import MAX_EDITS, MAX_READ_BYTES, MAX_WRITE_BYTES
from acp_server.fs.locks import get_thread_lock
from acp_server.fs.matching import replace_once
from acp_server.fs.memory import FileVersion
from acp_server.fs.paths import ResolvedPath
from acp_server.fs.steps import StepMode, Steps
from acp_server.fs.text import (
    BOM,
    Encodings,
    LineEnding,
    TextFormat,
    choose_format,
    detect_line_ending,
    encode,
    has_bare_lf,
    with_crlf,
)

WriteMode = Literal["create", "replace", "overwrite"]

_HASH_PATTERN = re.compile("sha256:[0-9a-f]{64}")
_MAX_ATTEMPTS = 200  # an attempt fails only if another writer changed the file concurrently
_MAX_BATCHED_BYTES = 256 * 1024  # a larger write would delay the rest of its batch


@attrs.frozen
class WriteResult:
    """The state of the file after a write or an edit."""

    path: str
    created: bool
    size_bytes: int
    hash: str
    format: TextFormat
    split_hard_link: bool
    allowed_by: str | None = None  # the grant returned by `Caller.permit`, if the write needed one


@attrs.frozen
class EditResult:
    """A file's text before and after a set of edits. `written` is None after a dry run."""

    path: str
    before: str
    after: str
    written: WriteResult | None


@attrs.define
class FullWrite:
    """A change that replaces the whole content of a file."""

    content: str
    mode: WriteMode
    expected_hash: str | None
    encodings: Encodings
    bom: bool | None
    line_ending: LineEnding | None

    def get_size(self) -> int:
        return len(self.content)

    def compose(self, existing: FileReader | None) -> tuple[bytes, TextFormat]:
        require_writable_size(len(self.content))
        _require_hash(existing, self.expected_hash)
        old_format, leading_bom_count = self._detect_format(existing) if existing else (TextFormat(), 0)
        # A leading U+FEFF in `content` is treated as a BOM. If the existing text itself starts with U+FEFF
        # characters, `content` has a BOM only if it starts with one more.
        content_has_bom = self.content.startswith(BOM * (leading_bom_count + 1))
        text_format = choose_format(
            old_format, self.encodings.explicit, self.bom, self.line_ending, content_has_bom
        )
        text = self.content[content_has_bom:]
        if text_format.line_ending == "crlf" and "\n" in text:
            return _encode_within_limit(with_crlf(text), text_format), text_format
        return _encode_within_limit(text, text_format), text_format._replace(
            line_ending=detect_line_ending([text])
        )

    def _detect_format(self, existing: FileReader) -> tuple[TextFormat, int]:
        """Return the format of `existing`, and the number of leading U+FEFF characters in its text."""
        head = existing.read_head()
        candidates = self.encodings.get_candidates(head)
        if self.encodings.explicit:  # it applies to the new text, so try it last on the existing file
            default_candidates = Encodings(fallback=self.encodings.fallback).get_candidates(head)
            candidates = list(dict.fromkeys(default_candidates + candidates))
        if not candidates:
            return TextFormat(), 0
        codec = candidates[0]
        if len(candidates) > 1:
            codec = existing.find_valid_codec(candidates, existing.size) or codec
        head_text = head[len(codec.bom_bytes) :].decode(codec.name, "replace")
        line_ending = (
            "lf"
            if has_bare_lf(head_text)
            else detect_line_ending(existing.iter_text(codec, existing.size, "replace"))
        )
        return TextFormat(codec.name, bool(codec.bom_bytes), line_ending), len(head_text) - len(
            head_text.lstrip(BOM)
        )


@attrs.define
class TextEdit:
    """A change that applies the (old, new) `replacements` in sequence, either all or none."""

    replacements: Sequence[tuple[str, str]]
    expected_hash: str | None
    encodings: Encodings
    any_indentation: bool = False
    mode: WriteMode = "replace"
    before: str = ""  # the file's text at the last `compose` call
    after: str = ""

    def get_size(self) -> int:
        return sum(len(new_text) for _, new_text in self.replacements)

    def compose(self, existing: FileReader | None) -> tuple[bytes, TextFormat]:
        assert existing is not None
        path, count = existing.resolved.path, len(self.replacements)
        if count > MAX_EDITS:
            raise FsError(
                "parse_error", f"At most {MAX_EDITS} edits are allowed per request", "Send fewer at a time."
            )
        require_writable_size(existing.size)
        data = existing.data or existing.read_snapshot(MAX_WRITE_BYTES)
        if data is None:
            raise existing.make_changed_error()
        _require_hash(existing, self.expected_hash)
        self.before, codec = self.encodings.decode(data, path)
        text = self.before
        for edit_number, (old_text, new_text) in enumerate(self.replacements, 1):
            require_writable_size(max(len(text), len(new_text)))
            try:
                text = replace_once(text, old_text, new_text, path, any_indentation=self.any_indentation)
            except FsError as error:
                detail = f" (edit {edit_number} of {count}, so none was made)" if count > 1 else ""
                raise FsError(error.kind, error.cause + detail, error.hint) from None
        self.after = text
        text_format = codec.detect_format(text)
        return _encode_within_limit(text, text_format), text_format


def _encode_within_limit(text: str, text_format: TextFormat) -> bytes:
    data = encode(text, text_format)
    require_writable_size(len(data))
    return data


def require_writable_size(size: int) -> None:
    if size > MAX_WRITE_BYTES:
        raise FsError(
            "file_too_large",
            f"A written or edited file is limited to {MAX_WRITE_BYTES} bytes",
            "Split it into smaller files.",
        )


def require_not_stale(operation: AuditedOperation, existing: FileReader | None) -> None:
    """Raise if replacing `existing` would overwrite content that the caller has not read."""
    path, caller = operation.resolved.path, operation.caller
    must_have_read = caller.must_have_read_outside and operation.event.allowed_by
    if existing and must_have_read and not (caller.memory and caller.memory.has_read(path, existing)):
        raise FsError(
            "file_already_exists",
            f"{quote(path)} exists outside the workspace, and this session has not read its current content",
            "Read all of it, then redo the change.",
        )
    if caller.memory:
        caller.memory.require_unchanged(path, existing)


def apply_change(
    operation: AuditedOperation,
    change: FullWrite | TextEdit,
    *,
    parents: bool,
    new_file_mode: atomic.NewFileMode,
) -> Steps[WriteResult]:
    """Apply `change`. If another writer modifies the file first, retry against the new content."""
    resolved, event, memory = operation.resolved, operation.event, operation.caller.memory
    if change.expected_hash is not None and not _HASH_PATTERN.fullmatch(change.expected_hash):
        raise FsError("parse_error", "The hash must be sha256: followed by 64 lower-case hex digits")
    if resolved.missing_parents and not parents and change.mode != "replace":
        cause = f"Resource not found: the parent directory of {quote(resolved.path)}"
        raise FsError("path_not_found", cause, "Check the path, or create that directory first.")
    # Serialize this process's writes to a file. In a race, all but one would write and fsync for nothing.
    lock = get_thread_lock(resolved.path)
    if not lock.acquire(blocking=False):
        yield StepMode.DEDICATED_THREAD
        lock.acquire()
    try:
        for _ in range(_MAX_ATTEMPTS):
            with _open_existing(resolved, change) as existing:
                if max(existing.size if existing else 0, change.get_size()) > _MAX_BATCHED_BYTES:
                    yield StepMode.DEDICATED_THREAD
                if existing:
                    # Read a small file once for all the following checks.
                    existing.read_snapshot(MAX_READ_BYTES)
                # A write with `expected_hash` or mode "create" cannot overwrite unread content.
                if not change.expected_hash and change.mode != "create":
                    require_not_stale(operation, existing)
                # An edit with `expected_hash` preserves unread changes, so the result must still be read.
                is_by_hash = isinstance(change, TextEdit) and change.expected_hash
                is_unread = is_by_hash and memory and memory.has_missed_change(resolved.path, existing)
                data, text_format = change.compose(existing)
                atomic.make_parents(resolved, new_file_mode)
                signature = yield from atomic.commit(resolved, data, existing, new_file_mode)
                if signature and existing:
                    # Closing frees its blocks, which can take as long as an fsync.
                    yield existing.defer_close()
            if signature:
                new_hash, splits_hard_link = (
                    compute_content_hash(data),
                    existing is not None and existing.info.st_nlink > 1,
                )
                if memory:
                    memory.record(
                        resolved.path,
                        FileVersion(signature, compute_checksum(data)),
                        (0, 0) if is_unread else None,
                    )
                event.bytes, event.sha256 = len(data), new_hash.removeprefix("sha256:")
                event.split_hard_link = splits_hard_link
                return WriteResult(
                    resolved.path,
                    existing is None,
                    len(data),
                    new_hash,
                    text_format,
                    splits_hard_link,
                    event.allowed_by,
                )
            resolved.refresh_stat()
    finally:
        lock.release()
    raise FsError("io_error", f"Other programs keep changing {quote(resolved.path)}")


def _open_existing(
    resolved: ResolvedPath, change: FullWrite | TextEdit
) -> contextlib.AbstractContextManager[FileReader | None]:
    if change.mode == "create" and resolved.info is not None:
        raise FsError("file_already_exists", f"{quote(resolved.path)} already exists")
    resolved.require_file_or_absent()
    must_exist = change.mode == "replace" or (change.mode == "overwrite" and change.expected_hash)
    if resolved.info is None and not must_exist:
        return contextlib.nullcontext()
    _require_write_access(resolved)
    return FileReader(resolved)


def _require_write_access(resolved: ResolvedPath) -> None:
    """Check the file's write permission, because rename(2) checks only the directory's."""
    has_write_bit = resolved.stat().st_mode & 0o222
    if has_write_bit and os.access(resolved.name, os.W_OK, dir_fd=resolved.directory_fd):
        return
    if os.fstatvfs(resolved.directory_fd).f_flag & os.ST_RDONLY:
        raise make_os_error(errno.EROFS)
    raise FsError("permission_denied", f"{quote(resolved.path)} is read-only")


def _require_hash(existing: FileReader | None, expected_hash: str | None) -> None:
    if existing and expected_hash and existing.compute_hash() != expected_hash:
        raise FsError(
            "hash_mismatch", f"{quote(existing.resolved.path)} has changed since that hash was taken"
        )
