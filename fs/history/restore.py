"""Applies a plan. Each file is replaced atomically, and only if it still matches the snapshot.

All new files are first staged under temporary names and synced together, and then renamed.
"""

import collections
import concurrent.futures
import contextlib
import hashlib
import itertools
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from acp_server.fs.descriptors import closing
from acp_server.fs.durability import CAN_SYNC_FILE_SYSTEMS, sync_file_batched, write_all
from acp_server.fs.errors import FsError, as_fs_error
from acp_server.fs.file_reader import FileReader
from acp_server.fs.history import disk
from acp_server.fs.history.directory_stack import DirectoryStack
from acp_server.fs.history.objects import BlobStore
from acp_server.fs.history.plan import RestoreStep
from acp_server.fs.history.stat_cache import build_excluded_node, get_stat_signature
from acp_server.fs.history.trees import FILE, LINK, TreeNode, include_ancestors, is_directory
from acp_server.fs.metadata import inherit_metadata
from acp_server.fs.resolved_path import ResolvedPath
from acp_server.fs.steps import Steps, run_steps

_MAX_INDIVIDUAL_SYNCS = 64  # up to this many steps, syncing each file is faster than syncing the file system
_BACKGROUND_SYNC_FILE_COUNT = 512  # unsynced files that trigger a background sync


class Restorer:
    def __init__(self, roots: Sequence[str], objects: BlobStore, staging_prefix: str) -> None:
        self.failures: dict[str, FsError] = {}
        self.moved: dict[str, TreeNode] = {}  # the new nodes of moved files, whose ctime has changed
        self._directories = DirectoryStack(roots)
        self._roots = roots
        self._objects = objects
        self._prefix = staging_prefix
        self._uses_bulk_sync = False
        self._is_root = os.geteuid() == 0

    def apply_steps(self, steps: Collection[RestoreStep], stale_temporary_files: Iterable[str]) -> None:
        self._uses_bulk_sync = CAN_SYNC_FILE_SYSTEMS and len(steps) > _MAX_INDIVIDUAL_SYNCS
        parents = sorted({step.path.rpartition("/")[0] for step in steps if step.path not in self._roots})
        moves = [step for step in steps if step.moved_from and not step.is_displacement]
        sources = {step.moved_from for step in moves if step.moved_from}
        source_ancestors = include_ancestors(sources)
        # In a group that writes files, removals are deferred until all of its files are staged.
        writing_groups = {step.group for step in _filter_file_steps(steps) if step.group}

        def is_deferred(step: RestoreStep) -> bool:
            return step.group in writing_groups and not is_directory(step.target)

        try:
            self._unlink_paths(stale_temporary_files)
            self._apply_action((step for step in steps if step.is_displacement), self._move_entry)
            # Removals come first: they free disk space, and on a case-insensitive file system `a` must be
            # removed before `A` is created.
            removals = (step for step in steps if _needs_removal(step) and step.path not in source_ancestors)
            self._apply_action(itertools.filterfalse(is_deferred, removals), self._remove_entry)
            self._apply_action((step for step in steps if is_directory(step.target)), self._make_directory)
            if moves:
                self._apply_action(moves, self._move_entry)
                emptied = source_ancestors - sources
                self._apply_action(
                    (step for step in steps if step.path in emptied and _needs_removal(step)),
                    self._remove_entry,
                )
            self._stage_all(_filter_file_steps(steps))
            if self._uses_bulk_sync:
                self._directories.sync_file_systems(parents)
            # Objects come before refs, so that no ref points to a missing object.
            self._apply_action(
                (step for step in _filter_file_steps(steps) if step.role == "object"),
                self._rename_staged_file,
            )
            if writing_groups:
                self._apply_action(filter(is_deferred, steps), self._check_replaceable)
            self._fail_dependent_steps(steps)
            if writing_groups:
                self._apply_action(
                    (step for step in steps if is_deferred(step) and _needs_removal(step)), self._remove_entry
                )
            self._apply_action(
                (step for step in _filter_file_steps(steps) if step.role != "object"),
                self._rename_staged_file,
            )
            (
                self._directories.sync_file_systems
                if self._uses_bulk_sync
                else self._directories.sync_directories
            )(parents)
        except BaseException:
            self._remove_staged_files(steps)
            raise
        finally:
            self._set_directory_modes()
            self._directories.close()

    def _apply_action(
        self, steps: Iterable[RestoreStep], action: Callable[[RestoreStep, int, str], None]
    ) -> None:
        for step in steps:
            if step.path not in self.failures:
                try:
                    action(step, *self._directories.open_writable_parent(step.path))
                except (OSError, FsError) as error:
                    self._record_failure(step, as_fs_error(error, step.path))

    def _record_failure(self, step: RestoreStep, error: FsError) -> None:
        self.failures.setdefault(step.path, error.with_traceback(None))
        if step.moved_from:
            self.failures.setdefault(step.moved_from, error)
        self._remove_staged_files([step])  # on a full disk, a smaller file may still fit

    def _remove_entry(self, step: RestoreStep, directory_fd: int, name: str) -> None:
        if is_directory(step.current):
            os.rmdir(name, dir_fd=directory_fd)
            self._directories.final_modes.pop(step.path, None)
        else:
            self._require_recoverable(directory_fd, name, step.current)
            os.unlink(name, dir_fd=directory_fd)

    def _make_directory(self, step: RestoreStep, directory_fd: int, name: str) -> None:
        assert step.target is not None
        if not is_directory(step.current):
            os.mkdir(name, step.target.mode | 0o700, dir_fd=directory_fd)
            self._inherit_directory_owner(directory_fd, name)
        self._directories.final_modes[step.path] = step.target.mode

    def _move_entry(self, step: RestoreStep, directory_fd: int, name: str) -> None:
        assert step.moved_from is not None and step.target is not None
        with closing(os.dup(directory_fd)) as destination_fd:
            source_fd, source_name = self._directories.open_writable_parent(step.moved_from)
            self._require_recoverable(destination_fd, name, step.current)
            os.rename(source_name, name, src_dir_fd=source_fd, dst_dir_fd=destination_fd)
            self.moved.pop(step.moved_from, None)
            if step.target.kind == FILE:
                self.moved[step.path] = build_excluded_node(
                    os.lstat(name, dir_fd=destination_fd), step.target.exclusion_reason
                )

    def _stage_all(self, files: Iterator[RestoreStep]) -> None:
        """Stage `files`. For many files, a thread syncs in the background to shorten the final sync."""
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            sync_future, unsynced_count = None, 0
            while batch := list(itertools.islice(files, _MAX_INDIVIDUAL_SYNCS)):
                self._stage_batch(batch)
                unsynced_count += len(batch)
                if (
                    self._uses_bulk_sync
                    and unsynced_count >= _BACKGROUND_SYNC_FILE_COUNT
                    and (sync_future is None or sync_future.done())
                ):
                    if sync_future:
                        sync_future.result()  # the kernel reports a failure only once
                    sync_future, unsynced_count = (
                        executor.submit(self._sync_file_system_of, batch[-1].path),
                        0,
                    )
            if sync_future:
                sync_future.result()

    def _sync_file_system_of(self, path: str) -> None:
        # Descriptors are not shared between threads.
        with contextlib.closing(DirectoryStack(self._roots)) as directories:
            directories.sync_file_systems([os.path.dirname(path)])

    def _stage_batch(self, steps: Sequence[RestoreStep]) -> None:
        """Write all files of `steps` before syncing any, so that the disk can batch the writes."""
        pending_syncs: dict[str, Steps[None]] = {}

        def start_staging(step: RestoreStep, directory_fd: int, _: str) -> None:
            if next(staging := self._stage_file(step, directory_fd), None):
                pending_syncs[step.path] = staging

        self._apply_action(steps, start_staging)
        self._apply_action(
            (step for step in steps if step.path in pending_syncs),
            lambda step, *_: run_steps(pending_syncs[step.path]),
        )

    def _stage_file(self, step: RestoreStep, directory_fd: int) -> Steps[None]:
        assert step.target is not None
        name = self._get_staged_name(step)
        if step.target.kind == LINK:
            os.symlink(self._objects.read(step.target.digest), name, dir_fd=directory_fd)
            self._inherit_directory_owner(directory_fd, name)
            return
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory_fd)
        try:
            for chunk in self._objects.stream(step.target.digest):
                write_all(fd, chunk)
            if step.current and step.current.kind == FILE:
                _copy_metadata(fd, directory_fd, step.path)
            else:
                self._inherit_directory_owner(directory_fd, name)
            os.fchmod(fd, step.target.mode)
            if not self._uses_bulk_sync:
                yield from sync_file_batched(fd)
        finally:
            os.close(fd)

    def _rename_staged_file(self, step: RestoreStep, directory_fd: int, name: str) -> None:
        self._require_recoverable(directory_fd, name, None if is_directory(step.current) else step.current)
        os.rename(self._get_staged_name(step), name, src_dir_fd=directory_fd, dst_dir_fd=directory_fd)

    def _check_replaceable(self, step: RestoreStep, directory_fd: int, name: str) -> None:
        if not is_directory(step.current):
            self._require_recoverable(directory_fd, name, step.current)

    def _get_staged_name(self, step: RestoreStep) -> str:
        return f"{self._prefix}{hashlib.sha256(os.fsencode(step.path)).hexdigest()[:16]}.tmp"

    def _require_recoverable(self, directory_fd: int, name: str, recorded: TreeNode | None) -> None:
        """Raise unless `recorded` is intact in the store and matches `name` on disk."""
        if recorded:
            collections.deque(self._objects.stream(recorded.digest), maxlen=0)  # verifies the digest
        _require_unchanged(directory_fd, name, recorded)

    def _fail_dependent_steps(self, steps: Collection[RestoreStep]) -> None:
        if not self.failures:
            return
        failed_repositories = {
            step.git_directory for step in steps if step.path in self.failures and step.role != "plain"
        }
        error = FsError("io_error", "Another part of the repository could not be restored", "Undo again.")
        # The group of version control metadata is named after its directory, which `.git` may share.
        groups = {step.group for step in steps if step.group and step.path in self.failures}
        groups |= {os.path.dirname(git) for git in failed_repositories if git}
        failed_repositories |= {f"{group}/.git" for group in groups}
        group_error = FsError("io_error", "A file that it depends on could not be restored", "Undo again.")
        for step in steps:
            if step.group in groups:
                self._record_failure(step, group_error)
            elif step.git_directory in failed_repositories and step.role == "state" and _is_file_step(step):
                self._record_failure(step, error)

    def _inherit_directory_owner(self, directory_fd: int, name: str) -> None:
        """When running as root, give `name` the owner of its directory."""
        if self._is_root and (stat_result := os.fstat(directory_fd)).st_uid:
            with contextlib.suppress(PermissionError):
                os.chown(
                    name, stat_result.st_uid, stat_result.st_gid, dir_fd=directory_fd, follow_symlinks=False
                )

    def _set_directory_modes(self) -> None:
        for path, mode in sorted(self._directories.final_modes.items(), reverse=True):
            try:
                fd = self._directories.open_directory(path)
                if stat.S_IMODE(os.fstat(fd).st_mode) != mode:
                    os.fchmod(fd, mode)
            except OSError as error:
                self.failures.setdefault(path, as_fs_error(error, path))

    def _remove_staged_files(self, steps: Iterable[RestoreStep]) -> None:
        self._unlink_paths(
            f"{os.path.dirname(step.path)}/{self._get_staged_name(step)}"
            for step in _filter_file_steps(steps)
        )

    def _unlink_paths(self, paths: Iterable[str]) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                directory, name = self._directories.open_writable_parent(path)
                os.unlink(name, dir_fd=directory)


def _filter_file_steps(steps: Iterable[RestoreStep]) -> Iterator[RestoreStep]:
    return filter(_is_file_step, steps)


def _is_file_step(step: RestoreStep) -> bool:
    """Whether `step` writes a file or a symlink."""
    return step.target is not None and not (is_directory(step.target) or step.moved_from)


def _needs_removal(step: RestoreStep) -> bool:
    """Whether `step.current` must be removed first. A rename can replace only a file or a symlink."""
    return step.current is not None and (
        step.target is None or is_directory(step.current) != is_directory(step.target)
    )


def _copy_metadata(fd: int, directory_fd: int, path: str) -> None:
    location = ResolvedPath()
    location.path, location.directory_fd, location.name = path, directory_fd, os.path.basename(path)
    location.refresh_stat()
    with FileReader(location) as source:
        inherit_metadata(fd, source)


def _require_unchanged(directory_fd: int, name: str, recorded: TreeNode | None) -> None:
    try:
        stat_result = os.lstat(name, dir_fd=directory_fd)
    except FileNotFoundError:
        if recorded is None:
            return
        raise
    if recorded and recorded.kind == LINK and stat.S_ISLNK(stat_result.st_mode):
        if hashlib.sha256(os.readlink(os.fsencode(name), dir_fd=directory_fd)).digest() == recorded.digest:
            return
    elif (
        recorded
        and recorded.kind == FILE
        and stat.S_ISREG(stat_result.st_mode)
        and stat_result.st_size == recorded.size
    ):
        with closing(disk.open_file(name, directory_fd)[0]) as fd:
            digest = disk.compute_digest(fd, recorded.size)
        if digest == recorded.digest and get_stat_signature(
            os.lstat(name, dir_fd=directory_fd)
        ) == get_stat_signature(stat_result):
            return
    raise FsError("hash_mismatch", "It changed while the undo ran", "Undo again.")
