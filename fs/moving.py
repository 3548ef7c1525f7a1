"""Directory creation and moves, subject to the same rules as writes.

Rules match paths, so moving a directory could take its files out of a rule's scope, or put files at protected
paths. Each descendant is therefore checked at both its source and its destination path.
"""

import errno
import os
import stat
from collections.abc import Iterator

from acp_server.fs import atomic
from acp_server.fs.access_control import AccessController, AuditedOperation, Caller
from acp_server.fs.errors import FsError, make_os_error, quote
from acp_server.fs.limits import MAX_MOVED_PATHS
from acp_server.fs.paths import is_within
from acp_server.fs.resolved_path import ResolvedPath
from acp_server.fs.rules.path_rules import AnchoredRules


def make_directory(
    access: AccessController, path: str, new_file_mode: atomic.NewFileMode, caller: Caller
) -> bool:
    with _create_write_operation(access, path, caller) as resolved:
        if resolved.is_directory():
            return False
        _require_absent(resolved)
        access.require_no_root_within(resolved.path)
        access.rules.check_access(
            _make_hypothetical_path(resolved.path, os.fstat(resolved.directory_fd)), writes=True
        )
        resolved.missing_parents.append(resolved.name)
        atomic.make_parents(resolved, new_file_mode)
        return True


def move(
    access: AccessController, source: str, destination: str, new_file_mode: atomic.NewFileMode, caller: Caller
) -> None:
    source_operation = _create_write_operation(access, source, caller)
    try:
        with source_operation as resolved_source:
            resolved_source.stat()  # raise here, so that the error names the source
            with _create_write_operation(access, destination, caller) as resolved_destination:
                if destination.endswith("/") and not resolved_source.is_directory():
                    cause = (
                        f"{quote(destination)} names a directory, but {quote(resolved_source.path)} is a file"
                    )
                    raise FsError("parse_error", cause, "Give the file's whole new path.")
                _move_resolved(access, resolved_source, resolved_destination, new_file_mode)
            source_operation.event.moved_to = resolved_destination.path
    except FsError as error:
        if error.kind != "symlink_escape":
            raise
        # The default hint, to use the symlink's target, would move the wrong file.
        raise FsError(error.kind, error.cause, "Ask the user to move it.") from None
    if caller.memory:
        caller.memory.record_move(resolved_source.path, resolved_destination.path)


def _create_write_operation(access: AccessController, path: str, caller: Caller) -> AuditedOperation:
    """Create a write operation on `path` without trailing slashes, which `AccessController` rejects."""
    return AuditedOperation(access, "write", path.rstrip("/") or path, caller)


def _move_resolved(
    access: AccessController,
    source: ResolvedPath,
    destination: ResolvedPath,
    new_file_mode: atomic.NewFileMode,
) -> None:
    info = source.stat()
    if destination.is_directory():  # `mv` would move the source into it
        hint = "Give the whole new path, not the directory to move it into."
        raise FsError("file_already_exists", f"{quote(destination.path)} is an existing directory", hint)
    _require_absent(destination)
    if is_within(destination.path, source.path):
        raise FsError("parse_error", f"{quote(source.path)} cannot be moved into itself")
    for endpoint in (source, destination):
        access.require_no_root_within(endpoint.path)
    access.rules.check_access(_make_hypothetical_path(destination.path, info), writes=True)
    try:
        if source.is_directory():
            _require_content_movable(access.rules, source, destination.path)
        else:
            source.require_file_or_absent()
        if info.st_dev != os.fstat(destination.directory_fd).st_dev:
            raise make_os_error(errno.EXDEV)  # before any parent directory is created
        atomic.make_parents(destination, new_file_mode)
        atomic.rename(source, destination)
    except PermissionError:  # either path may be the cause, but the default message names the destination
        cause = f"File permissions forbid moving {quote(source.path)} to {quote(destination.path)}"
        raise FsError("permission_denied", cause, "Ask the user to move it.") from None
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EBUSY):
            raise
        raise FsError(
            "permission_denied",
            f"{quote(source.path)} cannot be moved atomically to another mount",
            "Write a copy instead, or ask the user to move it.",
        ) from None


def _require_absent(resolved: ResolvedPath) -> None:
    if resolved.walk_errno:
        raise make_os_error(resolved.walk_errno)
    if resolved.info is not None:
        raise FsError("file_already_exists", f"{quote(resolved.path)} already exists", "Choose another name.")


def _require_content_movable(rules: AnchoredRules, source: ResolvedPath, destination: str) -> None:
    # The message omits the offending path, which may be hidden.
    rule_error = FsError(
        "permission_denied",
        f"Moving {quote(source.path)} there would change which paths in it are hidden or protected",
        "Move the files that you can see one by one, or ask the user to move the directory.",
    )
    if any(is_within(path, source.path) for path in rules.private_paths):
        raise rule_error
    for count, (relative_path, info) in enumerate(_iter_descendants(source), 1):
        if count > MAX_MOVED_PATHS:
            cause = f"{quote(source.path)} contains over {MAX_MOVED_PATHS} paths, too many to check"
            raise FsError("file_too_large", cause, "Ask the user to move it.")
        endpoints = source.path + relative_path, destination + relative_path
        # A symlink is checked both as a file and as a directory.
        for is_directory in (False, True) if stat.S_ISLNK(info.st_mode) else (stat.S_ISDIR(info.st_mode),):
            was_hidden, will_be_hidden = (rules.is_hidden(endpoint, is_directory) for endpoint in endpoints)
            if was_hidden != will_be_hidden or any(
                rules.is_protected(endpoint, is_directory) for endpoint in endpoints
            ):
                raise rule_error
            if not was_hidden and not is_directory:
                # Git's internal state is denied to requests, although no rule protects it.
                for endpoint in endpoints:
                    rules.check_access(_make_hypothetical_path(endpoint, info), writes=True)


def _iter_descendants(directory: ResolvedPath) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each descendant as ("/a/b", lstat). Raise if a subdirectory cannot be listed for checking."""

    def raise_error(error: OSError) -> None:
        raise error

    try:
        for current_path, directories, files, fd in os.fwalk(
            directory.name, onerror=raise_error, dir_fd=directory.directory_fd
        ):
            for name in directories + files:
                yield f"{current_path.removeprefix(directory.name)}/{name}", os.lstat(name, dir_fd=fd)
    except RecursionError:
        raise make_os_error(errno.ENAMETOOLONG) from None


def _make_hypothetical_path(path: str, info: os.stat_result) -> ResolvedPath:
    """Build a `ResolvedPath` for checking the rules as if a file with `info` existed at `path`."""
    resolved = ResolvedPath()
    resolved.path, resolved.info = path, info
    return resolved
