"""Atomic, durable file replacement. A write has four steps:

    1. write a temporary file and start its writeback
    2. fsync it
    3. lock the directory, check that the target is unchanged, and rename
    4. fsync the directory

When a batch of writes runs each step in lockstep (see `Steps`), their writeback overlaps, and one fsync of a
directory covers all renames in it.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable
from typing import Literal

from acp_server.fs import temporary
from acp_server.fs.descriptors import closing
from acp_server.fs.durability import sync_directory, sync_directory_batched, sync_file_batched, write_all
from acp_server.fs.errors import FsError, make_os_error, quote
from acp_server.fs.file_reader import FileReader, StatSignature
from acp_server.fs.locks import get_thread_lock, iter_lock_attempts, try_lock
from acp_server.fs.metadata import inherit_metadata
from acp_server.fs.paths import ResolvedPath, open_subdirectory
from acp_server.fs.steps import StepMode, Steps, run_steps

NewFileMode = Literal["owner", "system"]

_CREATION_MODES: dict[NewFileMode, tuple[int, int]] = {"owner": (0o600, 0o700), "system": (0o666, 0o777)}


def make_parents(resolved: ResolvedPath, new_file_mode: NewFileMode) -> None:
    while resolved.missing_parents:
        name = resolved.missing_parents.pop(0)
        with closing(_reopen_directory(resolved)) as parent_fd:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, _CREATION_MODES[new_file_mode][1], dir_fd=parent_fd)
            sync_directory(parent_fd)
            resolved.set_directory_fd(open_subdirectory(name, parent_fd))


def commit(
    resolved: ResolvedPath, data: bytes, existing: FileReader | None, new_file_mode: NewFileMode
) -> Steps[StatSignature | None]:
    """Replace `existing` with `data`. Return None if the file was changed or created concurrently."""
    is_renamed = False

    def install_file() -> bool:
        nonlocal is_renamed
        if not _is_unchanged(resolved, existing) or not temporary_file.is_at_original_path():
            return False
        if existing or not _try_link(directory_fd, temporary_file.name, resolved.name):
            _replace_file(directory_fd, temporary_file.name, resolved)
            is_renamed = True
        return True

    with closing(_reopen_directory(resolved)) as directory_fd:
        temporary_file = temporary.create_temporary_file(
            directory_fd, resolved.path, 0o600 if existing else _CREATION_MODES[new_file_mode][0]
        )
        try:
            write_all(temporary_file.fd, data)
            if existing:
                inherit_metadata(temporary_file.fd, existing)
            yield from sync_file_batched(temporary_file.fd)
            temporary_file.info = os.fstat(temporary_file.fd)
            yield StepMode.BATCHED
            if not (yield from _run_locked(directory_fd, resolved, install_file)):
                return None
        except FileExistsError:
            return None
        finally:
            if is_renamed:
                os.close(temporary_file.fd)
            else:
                temporary_file.discard()
        yield from sync_directory_batched(directory_fd)
        return StatSignature.from_stat(temporary_file.info)


def rename(source: ResolvedPath, destination: ResolvedPath) -> None:
    """Rename `source`. Raise if it was replaced since it was checked, or if `destination` now exists."""

    def move() -> None:
        checked_info, current_info = source.stat(), source.refresh_stat()
        if current_info is None or not os.path.samestat(checked_info, current_info):
            raise FsError("hash_mismatch", f"{quote(source.path)} was replaced concurrently", "Retry.")
        if destination.refresh_stat() is not None:
            raise make_os_error(errno.EEXIST)
        os.rename(source.name, destination.name, src_dir_fd=source_fd, dst_dir_fd=destination_fd)

    with (
        closing(_reopen_directory(source)) as source_fd,
        closing(_reopen_directory(destination)) as destination_fd,
    ):
        run_steps(_run_locked(destination_fd, destination, move))
        sync_directory(destination_fd)
        sync_directory(source_fd)


def _run_locked[T](directory_fd: int, resolved: ResolvedPath, action: Callable[[], T]) -> Steps[T]:
    lock_attempts = iter_lock_attempts()
    while True:
        next(lock_attempts)
        # Threads of this process block here, so we poll only while another process holds the lock.
        with get_thread_lock(resolved.path.rpartition("/")[0] + "/"):
            is_locked = try_lock(directory_fd)
            if is_locked is None:
                with temporary.lock_directory(directory_fd):
                    return action()
            if is_locked:
                try:
                    return action()
                finally:
                    fcntl.flock(directory_fd, fcntl.LOCK_UN)
        yield StepMode.DEDICATED_THREAD


def _is_unchanged(resolved: ResolvedPath, existing: FileReader | None) -> bool:
    # `existing` is still open, so its inode number cannot have been reused.
    current_info = resolved.refresh_stat()
    return (current_info and StatSignature.from_stat(current_info)) == (
        existing and StatSignature.from_stat(existing.info)
    )


def _replace_file(directory_fd: int, temporary_name: str, resolved: ResolvedPath) -> None:
    try:
        os.rename(temporary_name, resolved.name, src_dir_fd=directory_fd, dst_dir_fd=directory_fd)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        # Writing in place instead would leave a partial file after a kill or on a full disk.
        raise FsError(
            "permission_denied",
            f"{quote(resolved.path)} is a mount point, so it cannot be replaced atomically",
            "Ask the user to mount its directory instead, or to change the file themselves.",
        ) from None


def _try_link(directory_fd: int, temporary_name: str, name: str) -> bool:
    """Create `name` as a hard link, which, unlike rename, never overwrites. Return False if unsupported."""
    try:
        os.link(temporary_name, name, src_dir_fd=directory_fd, dst_dir_fd=directory_fd, follow_symlinks=False)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):  # FAT and some network shares
            return False
        raise
    return True


def _reopen_directory(resolved: ResolvedPath) -> int:
    """Open a readable descriptor: the O_PATH descriptor of `resolved` supports neither flock nor fsync."""
    return open_subdirectory(".", resolved.directory_fd)
