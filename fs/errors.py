"""`FsError`, the only exception that the boundary raises, and its mapping from `OSError`."""

import errno
import os
from typing import Literal

ErrorKind = Literal[
    "path_outside_workspace",
    "symlink_escape",
    "parse_error",
    "untrusted_workspace",
    "permission_denied",
    "path_not_found",
    "hash_mismatch",
    "file_already_exists",
    "file_too_large",
    "binary_file",
    "text_not_found",
    "ambiguous_text_match",
    "internal_error",
    "io_error",
]

# The HTTP status and default hint of each error kind.
_STATUS_AND_HINT_BY_KIND: dict[ErrorKind, tuple[int, str]] = {
    "path_outside_workspace": (400, "Use a path inside the workspace."),
    "symlink_escape": (400, "Use the path of a real file inside the workspace."),
    "parse_error": (400, "Correct the request and send it again."),
    "untrusted_workspace": (403, "Ask the user to trust the workspace."),
    "permission_denied": (403, "Leave it alone, or ask the user to allow it."),
    "path_not_found": (404, "Check the path, or create the file."),
    "hash_mismatch": (409, "Read the file again, then retry."),
    "file_already_exists": (409, "Choose another name, or replace the file."),
    "file_too_large": (413, "Read it in smaller windows, with line and limit."),
    "binary_file": (422, "If it is text, name its codec with --encoding, or save it as UTF-8."),
    "text_not_found": (422, "Read the file again and copy the text exactly."),
    "ambiguous_text_match": (422, "Include more of the surrounding text."),
    "internal_error": (500, "Please report this as a bug in acp-server."),
    "io_error": (503, "Retry later, and tell the user if it persists."),
}

_KIND_BY_ERRNO: dict[int | None, ErrorKind] = {
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EEXIST: "file_already_exists",
    errno.ELOOP: "symlink_escape",
    errno.EFBIG: "file_too_large",
    errno.EILSEQ: "parse_error",
    errno.EISDIR: "parse_error",
    errno.ENAMETOOLONG: "parse_error",
    errno.ENOTDIR: "parse_error",
}

# Hints for an `io_error` that a retry cannot fix.
_HINT_BY_ERRNO: dict[int | None, str] = {
    errno.EROFS: "Ask the user to mount it for writing.",
    errno.ENOSPC: "Ask the user to free disk space, then retry.",
    errno.EDQUOT: "Ask the user to free disk space, then retry.",
}

_MAX_QUOTE_LENGTH = 300


class FsError(Exception):
    """A denied or failed operation. Branch on `kind`; `message` is `cause` followed by `hint`.

    `option` is for the user, not the agent: the shell-quoted command-line option that would allow it.
    """

    def __init__(
        self, kind: ErrorKind, cause: str, hint: str | None = None, *, option: str | None = None
    ) -> None:
        super().__init__(kind, cause, hint)
        self.kind = kind
        self.cause = cause
        self.option = option
        self.status, default_hint = _STATUS_AND_HINT_BY_KIND[kind]
        self.hint = hint or default_hint
        # Some agents pass only the message to their model, so it includes the hint.
        self.message = f"{cause}. {self.hint}"

    def __str__(self) -> str:
        return self.message


class CommandHintError(FsError):
    """An error whose `hint` starts with a command that the user must run in a terminal."""


class OutsideError(FsError):
    """A path resolves outside the roots, directly or through a symlink."""


def quote(text: str) -> str:
    """Quote untrusted `text` for a message: truncate it and escape control characters."""
    return repr(text if len(text) <= _MAX_QUOTE_LENGTH else text[:_MAX_QUOTE_LENGTH] + "...")


def as_fs_error(error: Exception, path: str) -> FsError:
    """Convert `error`, raised by an operation on `path`, to an `FsError`."""
    if isinstance(error, FsError):
        return error
    if not isinstance(error, OSError):
        # Report only the type: an exception's message can contain file content.
        return FsError("internal_error", f"Unexpected {type(error).__name__} on {quote(path)}")
    if error.errno == errno.ENOENT:
        return FsError("path_not_found", f"Resource not found: {quote(path)}")
    kind = _KIND_BY_ERRNO.get(error.errno, "io_error")
    cause = f"{os.strerror(error.errno or errno.EIO)}: {quote(path)}"
    return FsError(kind, cause, _HINT_BY_ERRNO.get(error.errno))


def make_os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
