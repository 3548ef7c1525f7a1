"""`Workspace`, the library's main class. Every acp-server interface accesses files through it."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from acp_server.fs import moving, reading, writing
from acp_server.fs.access_control import AccessController, AuditedOperation, Caller
from acp_server.fs.atomic import NewFileMode
from acp_server.fs.audit import Audit, log
from acp_server.fs.delegation import DelegatedRead, DelegatedWrite
from acp_server.fs.errors import FsError
from acp_server.fs.file_reader import FileReader
from acp_server.fs.file_stat import FileStat, get_file_stat
from acp_server.fs.limits import MAX_READ_BYTES, MAX_WRITE_BYTES
from acp_server.fs.listings import (
    DEFAULT_GLOB_LIMIT,
    DEFAULT_LINE_LIMIT,
    DEFAULT_LIST_LIMIT,
    DirectoryListing,
    FindResult,
    GlobResult,
    IgnoreMatch,
    LineQuery,
    PathSelection,
    SearchResult,
)
from acp_server.fs.observation import PathTrace
from acp_server.fs.paths import Root, StrPath, is_within, relative_to
from acp_server.fs.reading import BytesReadResult, TextReadResult
from acp_server.fs.rules.path_rules import PathRules
from acp_server.fs.steps import Steps, make_blocking
from acp_server.fs.text import Encodings, LineEnding, get_utf8_size, normalize_codec_name
from acp_server.fs.writing import EditResult, WriteMode, WriteResult

if TYPE_CHECKING:
    from acp_server.fs.discovery.search import Discovery

_DEFAULT_CALLER = Caller()
_SELECT_ALL = PathSelection()
_SMALL_DIRECTORY_BYTES = 16 * 1024


class Workspace:
    """File access under a set of root directories: confined, size-limited, atomic and audited.

    Paths are absolute or relative to the first root; paths in results are absolute and resolved. Every
    operation emits one audit event, raises only `FsError`, and is thread-safe.
    """

    def __init__(
        self,
        root: StrPath,
        *more_roots: StrPath,
        trusted: bool | None = None,
        allow_read: Iterable[StrPath] = (),
        allow_write: Iterable[StrPath] = (),
        rules: PathRules | None = None,
        encoding: str | None = None,
        max_read_bytes: int = MAX_READ_BYTES,
        new_file_mode: NewFileMode = "owner",
        audit: Audit | None = None,
    ) -> None:
        """Writes require `trusted=True`. `encoding` applies to files that have no BOM and are not UTF-8."""
        if trusted is None:
            _warn_untrusted()
        self._roots = [Root(directory) for directory in (root, *more_roots)]
        self.roots = [root.path for root in self._roots]
        self.root = self.roots[0]
        self._root_prefix = self.root.rstrip("/") + "/"
        self.trusted = bool(trusted)
        self.max_read_bytes = max_read_bytes
        self.audit = audit or Audit()
        self._encodings = Encodings(fallback=None if encoding is None else normalize_codec_name(encoding))
        self._new_file_mode = new_file_mode
        self._apply_change = functools.partial(writing.apply_change, new_file_mode=new_file_mode)
        rules = rules or PathRules()
        if self.audit.path:
            rules = attrs.evolve(rules, own_files=(*rules.own_files, self.audit.path))
        writable, readable = list(map(Root.from_path, allow_write)), list(map(Root.from_path, allow_read))
        self.all_roots = list(dict.fromkeys(root.path for root in (*self._roots, *writable, *readable)))
        self._access = AccessController(self._roots, writable, readable, rules, self.trusted, self.audit)

    def read_text(
        self,
        path: StrPath,
        *,
        line: int | None = None,
        limit: int | None = None,
        max_bytes: int | None = None,
        cursor: str | None = None,
        encoding: str | None = None,
        shorten: bool = True,
        tail: int | None = None,
        caller: Caller = _DEFAULT_CALLER,
    ) -> TextReadResult:
        """Read a whole file, or a window if `line` (1-based), `limit`, `max_bytes`, `cursor` or `tail` is
        set.

        A window over the byte limit is truncated and has a cursor, or raises `file_too_large` if `shorten` is
        false. A whole file over the limit always raises.
        """
        operation = AuditedOperation(self._access, "read", os.fspath(path), caller)
        with operation:
            window = None
            if (line, limit, max_bytes, cursor, tail) != (None,) * 5:
                window = reading.ReadWindow(
                    line, limit, cursor, self._get_byte_limit(max_bytes), shorten, tail
                )
            return reading.read_text(operation, self._get_encodings(encoding), window, self.max_read_bytes)

    def read_bytes(
        self,
        path: StrPath,
        *,
        offset: int = 0,
        max_bytes: int | None = None,
        whole: bool = False,
        caller: Caller = _DEFAULT_CALLER,
    ) -> BytesReadResult:
        """Read raw bytes from `offset`, up to the read limit. Past the end of the file, `data` is empty.

        With `whole`, read the entire file, such as an image. It may then be as large as the write limit.
        """
        operation = AuditedOperation(self._access, "read", os.fspath(path), caller)
        with operation:
            byte_limit = (
                max(self.max_read_bytes, MAX_WRITE_BYTES) if whole else self._get_byte_limit(max_bytes)
            )
            return reading.read_bytes(operation, offset, byte_limit, whole=whole)

    def stat(
        self, path: StrPath, *, with_creation: bool = False, caller: Caller = _DEFAULT_CALLER
    ) -> FileStat:
        """Return the metadata of `path`, following symlinks."""
        with AuditedOperation(self._access, "stat", os.fspath(path), caller) as resolved:
            return get_file_stat(resolved, with_creation)

    def list_folder(
        self,
        path: StrPath = ".",
        *,
        include_ignored: bool = False,
        limit: int = DEFAULT_LIST_LIMIT,
        cursor: str | None = None,
        caller: Caller = _DEFAULT_CALLER,
    ) -> DirectoryListing:
        """Return one page of the entries of the directory `path`, sorted by name."""
        with AuditedOperation(self._access, "list", os.fspath(path), caller) as resolved:
            return self._discovery.list_directory(
                resolved, include_ignored=include_ignored, limit=limit, cursor=cursor
            )

    def glob(
        self,
        pattern: str,
        *,
        cwd: StrPath = ".",
        include_ignored: bool = False,
        limit: int = DEFAULT_GLOB_LIMIT,
        cursor: str | None = None,
        caller: Caller = _DEFAULT_CALLER,
    ) -> GlobResult:
        """Return one page of the sorted paths under `cwd` that match `pattern`."""
        with AuditedOperation(self._access, "glob", os.fspath(cwd), caller) as resolved:
            return self._discovery.glob(
                resolved, pattern, include_ignored=include_ignored, limit=limit, cursor=cursor
            )

    def find(
        self,
        path: StrPath = ".",
        selection: PathSelection = _SELECT_ALL,
        *,
        limit: int = DEFAULT_GLOB_LIMIT,
        with_sizes: bool = False,
        caller: Caller = _DEFAULT_CALLER,
    ) -> FindResult:
        """Return the paths under `path` that match `selection`, with their kinds. Follows no symlinks."""
        with AuditedOperation(self._access, "glob", os.fspath(path), caller) as resolved:
            return self._discovery.create_finder(selection).find(resolved, limit, with_sizes=with_sizes)

    def search(
        self,
        path: StrPath,
        query: LineQuery,
        selection: PathSelection = _SELECT_ALL,
        *,
        limit: int = DEFAULT_LINE_LIMIT,
        caller: Caller = _DEFAULT_CALLER,
    ) -> SearchResult:
        """Return the lines that match `query` in the file `path`, or in the selected files under it."""
        from acp_server.fs.discovery.content import LineSearch  # slow to import

        operation = AuditedOperation(self._access, "read", os.fspath(path), caller)
        with operation as resolved:
            result = LineSearch(query, self._encodings, limit).run(
                resolved, self._discovery.create_finder(selection)
            )
            operation.event.bytes = sum(get_utf8_size(line.text) for line in result.lines)
        return result

    def matched_ignore(self, path: str, *, is_directory: bool = False) -> IgnoreMatch | None:
        """Return the kind of ignore rule that matches `path`, a path from a result, or None."""
        path = path if path.startswith("/") else os.path.join(self.root, path)
        return self._discovery.matched_ignore(path, is_directory)

    def write_text_in_steps(
        self,
        path: StrPath,
        content: str,
        *,
        mode: WriteMode = "overwrite",
        expected_hash: str | None = None,
        encoding: str | None = None,
        bom: bool | None = None,
        line_ending: LineEnding | None = None,
        parents: bool = False,
        caller: Caller = _DEFAULT_CALLER,
    ) -> Steps[WriteResult]:
        """Write a whole file. `encoding`, `bom` and `line_ending` default to those of the existing file.

        Mode `create` requires the file to be absent, and `replace` requires `expected_hash`. `parents`
        creates missing directories.
        """
        operation = AuditedOperation(self._access, "write", os.fspath(path), caller)
        with operation:
            if mode not in ("create", "replace", "overwrite"):
                raise FsError("parse_error", "mode must be create, replace or overwrite")
            if mode == "replace" and expected_hash is None:
                raise FsError(
                    "parse_error",
                    "Mode replace requires the file's expected hash",
                    "Read the file to get it.",
                )
            encodings = self._get_encodings(encoding)
            change = writing.FullWrite(content, mode, expected_hash, encodings, bom, line_ending)
            return (yield from self._apply_change(operation, change, parents=parents))

    write_text = make_blocking(write_text_in_steps)

    def edit_in_steps(
        self,
        path: StrPath,
        old_text: str,
        new_text: str,
        *,
        expected_hash: str | None = None,
        encoding: str | None = None,
        caller: Caller = _DEFAULT_CALLER,
    ) -> Steps[WriteResult]:
        """Replace the only occurrence of `old_text`, and change no other byte. LF matches CRLF."""
        operation = AuditedOperation(self._access, "edit", os.fspath(path), caller)
        with operation:
            change = writing.TextEdit([(old_text, new_text)], expected_hash, self._get_encodings(encoding))
            return (yield from self._apply_change(operation, change, parents=False))

    edit = make_blocking(edit_in_steps)

    def edit_many_in_steps(
        self,
        path: StrPath,
        replacements: Sequence[tuple[str, str]],
        *,
        any_indentation: bool = False,
        dry_run: bool = False,
        caller: Caller = _DEFAULT_CALLER,
    ) -> Steps[EditResult]:
        """Apply the (old, new) `replacements` in one write. A `dry_run` is audited as a read."""
        change, write_result = writing.TextEdit(replacements, None, self._encodings, any_indentation), None
        operation = AuditedOperation(self._access, "read" if dry_run else "edit", os.fspath(path), caller)
        with operation as resolved:
            if dry_run:
                with FileReader(resolved) as reader:
                    change.compose(reader)
            else:
                write_result = yield from self._apply_change(operation, change, parents=False)
        return EditResult(resolved.path, change.before, change.after, write_result)

    edit_many = make_blocking(edit_many_in_steps)

    def make_directory(self, path: StrPath, *, caller: Caller = _DEFAULT_CALLER) -> bool:
        """Create the directory `path` and its missing parents. Return False if it already exists."""
        return moving.make_directory(self._access, os.fspath(path), self._new_file_mode, caller)

    def move(self, source: StrPath, destination: StrPath, *, caller: Caller = _DEFAULT_CALLER) -> None:
        """Move a file or directory to the unused path `destination`. Emits one audit event per path."""
        moving.move(self._access, os.fspath(source), os.fspath(destination), self._new_file_mode, caller)

    def delegate_read(
        self, path: str, caller: Caller, *, line: int | None = None, limit: int | None = None
    ) -> DelegatedRead:
        """Authorize a read that an editor will perform. Complete it with `succeed` or `fail`."""
        return DelegatedRead(self._access, path, line, limit, caller)

    def delegate_write(self, path: str, content: str, caller: Caller) -> DelegatedWrite:
        """Authorize a write that an editor will perform, and create its missing parent directories."""
        return DelegatedWrite(self._access, path, content, self._new_file_mode, caller)

    def require_allowed(self, path: str, caller: Caller, *, writes: bool) -> str:
        """Authorize and resolve `path` for a request that an adapter will perform. Audits only a denial."""
        operation = AuditedOperation(self._access, "write" if writes else "read", path, caller)
        with operation as resolved:
            operation.event.delegated = True
            return resolved.path

    def trace_path(self, path: str) -> PathTrace:
        """Return the components of `path` that a caller may see, for recording. Emits no audit event."""
        return self._access.trace_path(path)

    def resolve_path(self, path: str) -> str | None:
        """Return the canonical form of `path`, or None if it is outside the roots."""
        try:
            with self._access.resolver.resolve(path) as resolved:
                return resolved.path
        except FsError, OSError:
            return None

    def is_small_directory(self, path: str) -> bool:
        """Estimate from the directory's `st_size` whether listing `path` will be fast."""
        try:
            with self._access.resolver.resolve(path) as resolved:
                return resolved.stat().st_size <= _SMALL_DIRECTORY_BYTES
        except FsError, OSError:
            return True

    def to_given_path(self, path: str) -> str | None:
        """Rewrite the resolved `path` with its root as configured. Return None outside the main roots."""
        for root in self._roots:
            if is_within(path, root.path):
                # A symlink that pointed to the root may have been retargeted.
                prefix = root.given_path if os.path.realpath(root.given_path) == root.path else root.path
                return os.path.normpath(os.path.join(prefix, relative_to(path, root.path)))
        return None

    def to_relative_path(self, path: str) -> str:
        """Return the resolved `path` relative to the first root, or unchanged if it is outside that root."""
        return relative_to(path, self.root) if f"{path}/".startswith(self._root_prefix) else path

    @functools.cached_property
    def _discovery(self) -> Discovery:
        from acp_server.fs.discovery.search import Discovery  # slow to import, and ACP never needs it

        return Discovery(self._access.resolver, self._access.rules, self.roots)

    def _get_encodings(self, explicit_encoding: str | None) -> Encodings:
        return (
            self._encodings
            if explicit_encoding is None
            else self._encodings._replace(explicit=normalize_codec_name(explicit_encoding))
        )

    def _get_byte_limit(self, max_bytes: int | None) -> int:
        return self.max_read_bytes if max_bytes is None else min(max_bytes, self.max_read_bytes)


@functools.cache
def _warn_untrusted() -> None:
    log.warning("a Workspace denies every write unless it is created with trusted=True")
