"""Detect new and modified repositories in the directories that the agent can write, using inotify."""

import errno
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

from inotify_simple import flags

from acp_server.fs.errors import FsError
from acp_server.fs.git.files import UNAVAILABLE_ERRNOS
from acp_server.fs.git.repository import is_git_directory
from acp_server.fs.rules.rule_list import fold_path
from acp_server.sandbox.git import disk
from acp_server.sandbox.git.inspector import RepositoryInspector
from acp_server.sandbox.plan import is_in_directory, iter_ancestors
from acp_server.sandbox.shared_inotify import InotifyReader, SharedInotify
from acp_server.session.notifier import format_code

_CREATE_EVENTS = int(flags.CREATE | flags.MOVED_TO | flags.ATTRIB)
_WRITE_EVENTS = int(flags.MODIFY | flags.CLOSE_WRITE | flags.DELETE)
_GIT_NAMES = frozenset(
    (".git", "head", "objects", "commondir", "config", "config.worktree", "hooks", "index")
)
_MAX_INITIAL_DIRECTORIES = 500
_WALK_BATCH_SIZE = 100
_MIN_POLL_INTERVAL_SECONDS = 1.0
_MASKED_WALK_DELAY_SECONDS = 1.0  # an earlier walk of masked directories would slow the agent's start


class _DeferredWalk(NamedTuple):
    """A directory walk that continues while the agent runs."""

    due_time: float  # in time.monotonic() seconds
    pending: deque[str]
    start_ns: int  # later changes may be the agent's


class RepositoryWatcher:
    """Passes changed repositories to `inspector`. Callers of any method but `run` must hold `run`'s lock."""

    def __init__(
        self,
        tree: SharedInotify,
        inspector: RepositoryInspector,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._inspector, self._on_change = inspector, on_change
        self._listings = tree.listings
        self._watches = InotifyReader(tree)
        self._pinned_roots = tree.pinned_roots
        self._hook_watches: set[int] = set()  # watch descriptors for which every event is relevant
        self._deferred_walks: list[_DeferredWalk] = []  # a stack: the last item runs next
        self._watched_control_paths: set[str] = set()  # without trailing slashes
        self._chmodded_directories: set[str] = set()  # may have been temporarily inaccessible
        self._is_polling_directories = False
        self._next_poll_time = 0.0

    def add_watch_root(self, watch_root: str, work_trees: Iterable[str] = ()) -> list[str]:
        """Watch a directory that is about to become writable, and return the repository paths found in it.

        The walk of a large directory continues while the agent runs.
        """
        start_ns, masked_directories = time.time_ns(), self._inspector.masked_directories
        repository_paths = self._walk_batch(subdirectories := deque([watch_root]), 1)
        masked = deque(directory for directory in subdirectories if directory in masked_directories)
        pending = deque(directory for directory in subdirectories if directory not in masked_directories)
        repository_paths += self._walk_batch(pending, _MAX_INITIAL_DIRECTORIES)
        for work_tree in work_trees if pending else ():
            repository_paths += [work_tree, *self._walk_tree(f"{work_tree}/.git")]
        if masked:
            self._deferred_walks.insert(
                0, _DeferredWalk(time.monotonic() + _MASKED_WALK_DELAY_SECONDS, masked, start_ns)
            )
        if pending:
            self._deferred_walks.append(_DeferredWalk(0, pending, start_ns))
        self._next_poll_time = 0
        os.eventfd_write(self._watches.wakeup_fd, 1)
        return list(dict.fromkeys(repository_paths))

    def watch_all_changes(self, directory: str) -> None:
        descendants = (
            entry.path for entry in disk.walk_entries(directory) if entry.is_dir(follow_symlinks=False)
        )
        for path in (directory, *descendants):
            self._hook_watches.add(self._add_watch(path, _CREATE_EVENTS | _WRITE_EVENTS))

    def run(self, lock: AbstractContextManager[object]) -> None:
        """Process events, deferred walks and polls until the tree's readers are stopped."""
        due_time = 0.0
        while self._watches.wait(max(0, due_time - time.monotonic())):
            with lock:
                self._remove_moved_watch_roots()
                self._process_events()
                if time.monotonic() >= self._get_next_walk_time():
                    self._continue_walk()
                # inotify reports neither a write through a hard link nor a change to a symlink's target.
                if time.monotonic() >= self._next_poll_time:
                    start_cpu_time = time.thread_time()
                    self._poll_repositories(is_idle=False)
                    interval = 100 * (time.thread_time() - start_cpu_time)  # limits polling to 1% of a core
                    self._next_poll_time = time.monotonic() + max(_MIN_POLL_INTERVAL_SECONDS, interval)
                due_time = min(self._next_poll_time, self._get_next_walk_time())

    def check_when_idle(self) -> None:
        """Check all repositories. The agent must not be running a git command."""
        self._remove_moved_watch_roots()
        self.finish_walks()
        self._process_events()
        self._poll_repositories(is_idle=True)

    def finish_walks(self) -> None:
        while self._deferred_walks:
            self._continue_walk()

    def rescan_watch_roots(self, translate: Callable[[str], str]) -> None:
        """Walk all watch roots after a rename. `translate` maps the paths of the unfinished walks."""
        self._deferred_walks = [
            walk._replace(pending=deque(map(translate, walk.pending))) for walk in self._deferred_walks
        ]
        self._rescan_all()

    def _remove_moved_watch_roots(self) -> None:
        """A directory that replaced a watch root was never mounted, so its files are the user's."""
        for path in self._pinned_roots.find_moves():
            self._inspector.watch_roots[:] = [
                watch_root
                for watch_root in self._inspector.watch_roots
                if not is_in_directory(watch_root, path)
            ]

    def _poll_repositories(self, is_idle: bool) -> None:
        if self._is_polling_directories:
            self._rescan_all()
        if not self._deferred_walks:  # else the user's repositories could appear to be new
            directories, self._chmodded_directories = self._chmodded_directories, set()
            for directory in directories:
                if directories.isdisjoint(iter_ancestors(directory)):
                    self._inspector.check_repositories(self._walk_tree(directory))
        self._inspector.check_all(is_idle=is_idle)
        self._watch_new_control_paths()

    def _get_next_walk_time(self) -> float:
        if not self._deferred_walks:
            return math.inf
        # Directories with a changed mode are checked only after all walks finish, so do not delay those.
        return 0 if self._chmodded_directories else self._deferred_walks[-1].due_time

    def _continue_walk(self) -> None:
        walk = self._deferred_walks[-1]
        repository_paths = self._walk_batch(walk.pending, _WALK_BATCH_SIZE)
        for repository_path in set(repository_paths) - self._inspector.repository_paths:
            self._inspector.trust_if_older(repository_path, walk.start_ns)
        self._inspector.check_repositories(repository_paths)
        if repository_paths:
            self._watch_new_control_paths()
        if not walk.pending:
            self._deferred_walks.pop()

    def _process_events(self) -> None:
        repository_paths, has_changes = set(), False
        for directory, event in self._watches.pop_events():
            if directory is None:
                self._rescan_all()
                has_changes = True
            else:
                path = f"{directory}/{event.name}"
                if event.name.lower() in _GIT_NAMES and _is_repository_path(directory):
                    self._add_watch(directory, _WRITE_EVENTS)
                    repository_paths.add(directory)
                if event.mask & flags.ISDIR and event.mask & flags.ATTRIB:
                    self._chmodded_directories.add(path.rstrip("/"))
                elif event.mask & flags.ISDIR and event.mask & _CREATE_EVENTS:
                    self._inspector.check_repositories(discovered := self._walk_tree(path))
                    has_changes |= bool(discovered)
                if event.wd in self._hook_watches or path in self._watched_control_paths:
                    has_changes = True
                    if event.mask & flags.ISDIR:
                        self.watch_all_changes(path)
        self._inspector.check_repositories(repository_paths)
        if has_changes:
            self._inspector.check_all()
        if has_changes or repository_paths:
            self._watch_new_control_paths()

    def _watch_new_control_paths(self) -> None:
        """Watch the control paths that the inspector has discovered, then call `on_change`."""
        while new_paths := [
            path
            for path in self._inspector.control_paths
            if path.rstrip("/") not in self._watched_control_paths
        ]:
            for path in new_paths:
                self._watched_control_paths.add(path.rstrip("/"))
                if path.endswith("/"):
                    self.watch_all_changes(path[:-1])
                else:
                    self._add_watch(os.path.dirname(path), _CREATE_EVENTS | _WRITE_EVENTS)
            self._inspector.check_all()  # detects changes made before the watch was added
        self._on_change()

    def _rescan_all(self) -> None:
        self.finish_walks()
        for watch_root in self._inspector.watch_roots:
            self._inspector.check_repositories(self._walk_tree(watch_root))

    def _walk_tree(self, root: str) -> list[str]:
        return self._walk_batch(deque([root]), sys.maxsize)

    def _walk_batch(self, pending: deque[str], remaining_count: int) -> list[str]:
        """Visit at most `remaining_count` directories from `pending`, and return the repository paths found.

        Each directory is watched before it is listed, so that no new entry is missed.
        """
        repository_paths = []
        while pending and (remaining_count := remaining_count - 1) >= 0:
            directory = pending.popleft()
            self._add_watch(directory, _CREATE_EVENTS)
            subdirectories, is_candidate = self._list_directory(directory)
            pending += subdirectories
            if is_candidate and _is_repository_path(directory):
                self._add_watch(directory, _CREATE_EVENTS | _WRITE_EVENTS)
                repository_paths.append(directory)
        return repository_paths

    def _list_directory(self, directory: str) -> tuple[list[str], bool]:
        """Return the subdirectories of `directory`, and whether it may be a repository path.

        The scan for secrets has already cached most listings.
        """
        try:
            listing = self._listings.get_listing(directory, should_cache=False)
        except OSError as error:
            if error.errno not in UNAVAILABLE_ERRNOS:
                raise
            return [], True
        names = fold_path(f"{listing.joined_names}/")
        return listing.list_subdirectories(
            directory
        ), "/.git/" in names or "/head/" in names or directory.endswith("/.git")

    def _add_watch(self, directory: str, event_mask: int) -> int:
        """Return the watch descriptor, or -1 if the watch could not be added."""
        try:
            return self._watches.add_watch(
                directory, event_mask, is_required=bool(event_mask & _WRITE_EVENTS)
            )
        except OSError as error:
            if error.errno == errno.ENOSPC:
                self._enable_directory_polling(directory)
                _try_make_listable(directory)
            elif error.errno == errno.EACCES and _try_make_listable(directory):
                return self._add_watch(directory, event_mask)
            return -1

    def _enable_directory_polling(self, directory: str) -> None:
        """Make each later poll walk all directories, because `directory` could not be watched."""
        if not self._is_polling_directories:
            self._is_polling_directories = True
            self._inspector.notify(
                f"No inotify watch is available for {format_code(directory)}, so directories are polled, "
                "and new "
                "secrets and git hooks are detected with a delay. To avoid it, raise the sysctls "
                "fs.inotify.max_user_watches and fs.inotify.max_user_instances."
            )


def _is_repository_path(directory: str) -> bool:
    return (
        os.access(f"{directory}/.git", os.F_OK, follow_symlinks=False)
        or directory.endswith("/.git")
        or (os.access(f"{directory}/HEAD", os.F_OK, follow_symlinks=False) and is_git_directory(directory))
    )


def _try_make_listable(directory: str) -> bool:
    try:
        if os.access(directory, os.X_OK) and not os.access(directory, os.R_OK):
            disk.make_listable(directory)
            return True
    except OSError, FsError:
        pass  # another user owns it
    return False
