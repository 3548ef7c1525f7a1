"""The agent's copy of an index in which tracked files are hidden.

Git cannot read a masked file, so it would fail on each of them. In the copy they are flagged as unchanged.
The real index never gets those flags, or the user's git would ignore the user's edits to those files.

A symlink to the copy is mounted over the real index. The copy is in the git directory, because `git stash`
renames the index's lock file into that directory, which fails across mounts.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from acp_server.fs.errors import FsError
from acp_server.fs.git.files import open_regular_file
from acp_server.fs.git.index import (
    ASSUME_UNCHANGED,
    MAX_INDEX_BYTES,
    SHADOW_DIRECTORY_PREFIX,
    SKIP_WORKTREE,
    SPARSE_EXTENSION,
    Entry,
    Index,
    parse_index_in,
    strip_stat_data,
)
from acp_server.fs.git.repository import Repository
from acp_server.sandbox.git import disk
from acp_server.session.notifier import format_code

# `git reset --hard` obeys only the second flag, and a sparse checkout clears that one.
_MASK_FLAGS = ASSUME_UNCHANGED | SKIP_WORKTREE
_LOCK_TIMEOUT_SECONDS = 1.0
_LOCK_RETRY_SECONDS = 0.02


class _IndexFile(NamedTuple):
    data: bytes
    mtime_ns: int  # git rereads files that are not older than the index, so each copy retains it


class ShadowIndex:
    def __init__(self, repository: Repository) -> None:
        self.git_directory, self._hash_bytes = repository.git_dir, repository.hash_bytes
        self._directory_name = f"{SHADOW_DIRECTORY_PREFIX}{os.urandom(6).hex()}"
        self._is_pending = False  # a lock has postponed the last synchronisation
        self._hidden_names: Collection[bytes] = ()
        self._base: Index | None = None  # the real index at the last synchronisation
        self._flagged_names: set[bytes] = set()  # all that the copy has ever had flagged
        self._signatures: object = None

    @property
    def real_path(self) -> str:
        return f"{self.git_directory}/index"

    @property
    def directory(self) -> str:
        return f"{self.git_directory}/{self._directory_name}"

    @property
    def shadow_path(self) -> str:
        return f"{self.directory}/index"

    def set_hidden_names(self, names: Collection[bytes]) -> None:
        """`names` are the hidden files and directories, relative to the work tree."""
        if names != self._hidden_names:
            self._hidden_names, self._signatures = names, None

    def synchronise(self, notify: Callable[[str], None]) -> bool:
        """Merge what the user and the agent have staged. Return whether the merge base was replaced."""
        previous_base, self._is_pending = self._base, False
        try:
            signatures = _get_signature(self.real_path), _get_signature(self.shadow_path)
            if signatures != self._signatures:
                self._merge_files()
                self._signatures = signatures
        except FileExistsError:  # git holds a lock; its release triggers another call
            self._is_pending = True
        except FileNotFoundError, NotADirectoryError:
            pass  # the git directory was removed
        except (OSError, FsError, ValueError) as error:
            notify(
                f"The agent's copy of {format_code(self.real_path)} could not be merged: "
                f"{format_code(str(error))}"
            )
        return self._base is not previous_base

    def flush(self, notify: Callable[[str], None]) -> None:
        """Synchronise, and wait for a brief lock such as that of an editor's `git status`."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        self.synchronise(notify)
        while self._is_pending and time.monotonic() < deadline:
            time.sleep(_LOCK_RETRY_SECONDS)
            self.synchronise(notify)
        if self._is_pending and os.path.lexists(lock := f"{self.real_path}.lock"):
            notify(
                f"The agent's staged changes are not in git's index, because {format_code(lock)} exists. "
                "If the agent ends before that lock is released, run `git reset` to match its commits."
            )

    def remove_copy(self) -> None:
        with contextlib.suppress(OSError), disk.open_parent(self.directory) as (parent_fd, name):
            shutil.rmtree(name, dir_fd=parent_fd)

    def _merge_files(self) -> None:
        if (real_file := _read_file(self.real_path)) is None:
            return
        merged = real = self._parse_file(real_file)
        copy_file, copy, mtime_ns = _read_file(self.shadow_path), None, real_file.mtime_ns
        if copy_file and self._base:
            copy = self._parse_file(copy_file)
            staged = _copy_flags(copy, self._base, self._flagged_names)
            # The user's git detaches the mount when it replaces the index. Until it is restored, a command
            # of the agent's that has already read the copy writes its flags to the real index.
            if leaked := self._find_flagged(real) - self._find_flagged(self._base, any_flag=True):
                merged = _copy_flags(real, self._base, leaked)
            if not _is_equivalent(staged, self._base):
                if _is_equivalent(merged, self._base):
                    merged, mtime_ns = staged, copy_file.mtime_ns
                else:
                    merged = _merge_indexes(self._base, staged, merged)
                    mtime_ns = min(mtime_ns, copy_file.mtime_ns)
            if merged is not real:
                content = merged.encode()
                with _lock_unchanged(self.real_path, real_file):
                    try:  # in place: a rename would detach the mount
                        disk.overwrite_file(self.real_path, content, exclusive=True)
                    except OSError:  # a full disk must not leave a partial index
                        disk.overwrite_file(self.real_path, real_file.data, exclusive=True)
                        disk.set_mtime(self.real_path, real_file.mtime_ns)
                        raise
                    disk.set_mtime(self.real_path, mtime_ns)
                self._base = staged  # the common ancestor, in case the copy is locked below

        is_hidden = make_matcher(self._hidden_names)
        self._flagged_names.update(name for name, _ in merged.entries if is_hidden(name))
        expected = add_flags(merged, is_hidden)
        if copy is None or not _is_equivalent(_restore_skip_flags(copy, is_hidden), expected):
            if not os.path.isdir(self.directory):
                with disk.open_parent(self.directory) as (parent_fd, name):
                    os.mkdir(name, 0o700, dir_fd=parent_fd)
            content = expected.encode()
            with _lock_unchanged(self.shadow_path, copy_file):
                disk.replace_file(self.shadow_path, content)
                disk.set_mtime(self.shadow_path, mtime_ns)
        self._base = merged

    def _find_flagged(self, index: Index, *, any_flag: bool = False) -> set[bytes]:
        """Return the names flagged in the copy that have both mask flags in `index`, or either of them."""
        entries = (entry for entry in index.entries if entry[0] in self._flagged_names)
        flags = {name: index.get_flags(fields) & _MASK_FLAGS for name, fields in entries}
        return {name for name, value in flags.items() if value == _MASK_FLAGS or (any_flag and value)}

    def _parse_file(self, file: _IndexFile) -> Index:
        return parse_index_in(self.git_directory, file.data, self._hash_bytes)


def make_matcher(paths: Collection[bytes]) -> Callable[[bytes], bool]:
    """Return a predicate for the entry names that are one of `paths`, or are below one."""
    names, prefixes = set(paths), tuple(path + b"/" for path in paths)
    return lambda name: name in names or name.startswith(prefixes)


def add_flags(index: Index, is_masked: Callable[[bytes], bool]) -> Index:
    """Flag the selected entries, so that git neither reads nor writes their files."""
    return index._replace(
        entries=[
            index.replace_flags(entry, index.get_flags(entry[1]) | _MASK_FLAGS)
            if is_masked(entry[0])
            else entry
            for entry in index.entries
        ]
    )


def _copy_flags(index: Index, source: Index, names: Collection[bytes]) -> Index:
    """Give the entries in `names` the mask flags that they have in `source`, which are the user's."""
    flags = {name: source.get_flags(fields) & _MASK_FLAGS for name, fields in source.entries if name in names}
    return index._replace(
        entries=[
            index.replace_flags((name, fields), index.get_flags(fields) & ~_MASK_FLAGS | flags.get(name, 0))
            if name in names
            else (name, fields)
            for name, fields in index.entries
        ]
    )


def _restore_skip_flags(copy: Index, is_hidden: Callable[[bytes], bool]) -> Index:
    """A sparse checkout clears SKIP_WORKTREE in each command, so that alone is no reason to rewrite."""
    names = {
        name for name, fields in copy.entries if is_hidden(name) and copy.get_flags(fields) & ASSUME_UNCHANGED
    }
    return add_flags(copy, names.__contains__)


def _is_equivalent(first: Index, second: Index) -> bool:
    return len(first.entries) == len(second.entries) and all(
        first_entry == second_entry or strip_stat_data(first_entry) == strip_stat_data(second_entry)
        for first_entry, second_entry in zip(first.entries, second.entries, strict=True)
    )


def _merge_indexes(base: Index, agent: Index, user: Index) -> Index:
    """Merge by path. Where both have changed a path, the user's entries win."""
    base_paths, agent_paths, user_paths = map(_group_by_path, (base, agent, user))
    entries: list[Entry] = []
    for name in sorted(agent_paths.keys() | user_paths.keys()):
        before, after = (
            list(map(strip_stat_data, paths.get(name, ()))) for paths in (base_paths, user_paths)
        )
        entries += (agent_paths if before == after else user_paths).get(name, ())
    is_sparse = SPARSE_EXTENSION in agent.extensions | user.extensions
    return user._replace(entries=entries, extensions={SPARSE_EXTENSION: b""} if is_sparse else {})


def _group_by_path(index: Index) -> dict[bytes, list[Entry]]:
    paths: dict[bytes, list[Entry]] = {}
    for entry in index.entries:
        paths.setdefault(entry[0], []).append(entry)
    return paths


@contextlib.contextmanager
def _lock_unchanged(path: str, expected: _IndexFile | None) -> Iterator[None]:
    """Take git's lock. Raise FileExistsError if git holds it, or has changed the file since it was read."""
    with disk.hold_git_lock(path):
        if _read_file(path) != expected:
            raise FileExistsError(path)
        yield


def _read_file(path: str) -> _IndexFile | None:
    with contextlib.suppress(FileNotFoundError), disk.open_parent(path) as (parent_fd, name):
        if (fd := open_regular_file(name, parent_fd)) is not None:
            with open(fd, "rb") as file:
                stat_result = os.fstat(fd)
                return _IndexFile(
                    file.read(min(stat_result.st_size, MAX_INDEX_BYTES)), stat_result.st_mtime_ns
                )
    return None


def _get_signature(path: str) -> tuple[int, ...] | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        stat_result = os.lstat(path)
        return stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns
    return None
