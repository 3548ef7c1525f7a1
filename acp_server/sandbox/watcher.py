"""Detect lost mounts, and new paths that may need a mount.

A mount is attached to one directory entry. If the user's editor saves by renaming over a file, or git
deletes and recreates a directory, the mount is detached and must be restored immediately.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable

from inotify_simple import flags

from acp_server.sandbox.path_scanner import SKIPPED_DIRECTORIES
from acp_server.sandbox.plan import MountPlan, MountType, get_mount_type, iter_ancestors
from acp_server.sandbox.polling import DirectoryPoller, PathPoller
from acp_server.sandbox.shared_inotify import InotifyReader, SharedInotify

_EVENT_MASK = int(flags.CREATE | flags.MOVED_TO | flags.CLOSE_WRITE | flags.MOVE_SELF | flags.DELETE_SELF)
_ROOT_CHECK_SECONDS = 1.0  # a move has no event on a network file system, or in an unreadable parent


class MountWatcher:
    """Watches the ancestors of all mounts and the workspace directories, in a dedicated thread."""

    def __init__(
        self,
        tree: SharedInotify,
        on_replaced: Callable[[set[str]], None],
        on_written: Callable[[set[str] | None], None],
        check_roots: Callable[[], None],
        has_hidden_name: Callable[[str], bool],
    ) -> None:
        """`on_replaced` receives the paths at or below which a mount may be lost.

        `on_written` receives the new or changed paths, or None if events were lost. `check_roots` is called
        before either, and periodically.
        """
        self._tree, self._on_replaced, self._on_written = tree, on_replaced, on_written
        self._watches = InotifyReader(tree)
        self._check_roots, self._has_hidden_name = check_roots, has_hidden_name
        # Separate pollers, so that a large workspace does not delay the restoring of a lost mask.
        self._path_poller, self._directory_poller = PathPoller(), DirectoryPoller(tree.listings)
        self._mount_parents: set[str] = set()
        self._plan: MountPlan = {}
        self._mount_paths: set[str] = set()
        self._is_outdated = threading.Event()
        self._thread = threading.Thread(target=self._process_events, name="sandbox watcher", daemon=True)
        self._thread.start()

    def watch_mounts(self, plan: MountPlan, files: set[str]) -> None:
        """Call this before `plan` is applied, so that no change is missed in between."""
        paths = {*plan, *(mount.source for mount in plan.values() if mount.source)}
        parent_directories = {os.path.dirname(path) for path in paths | files} - {"/"}
        directories = parent_directories.union(*map(iter_ancestors, parent_directories))
        self._plan, self._mount_paths = plan, paths | directories
        self._mount_parents = directories
        unwatched = {
            directory
            for directory in sorted(directories)
            if not self._watch_or_poll(directory, is_required=True)
        }
        polled_paths = {path for path in self._mount_paths | files if os.path.dirname(path) in unwatched}
        self._path_poller.retain_paths(polled_paths)
        for path in polled_paths:
            self._path_poller.add_path(path)
        if unwatched:
            os.eventfd_write(self._watches.wakeup_fd, 1)

    def watch_directories(self, directories: Iterable[str]) -> None:
        unwatched = set(directories) - self._watches.get_directories()
        polled = {directory for directory in sorted(unwatched) if not self._watch_or_poll(directory)}
        self._directory_poller.retain_paths(polled | (self._mount_parents - self._watches.get_directories()))
        if polled:
            os.eventfd_write(self._watches.wakeup_fd, 1)

    def request_rescan(self) -> None:
        """Make the watcher thread call `on_written` with None."""
        self._is_outdated.set()
        os.eventfd_write(self._watches.wakeup_fd, 1)

    def close(self) -> None:
        self._tree.stop_readers()
        self._thread.join()

    def _watch_or_poll(self, directory: str, *, is_required: bool = False) -> bool:
        """Return False if `directory` is polled. An absent one is detected in its parent."""
        try:
            self._watches.add_watch(directory, _EVENT_MASK, is_required=is_required)
        except FileNotFoundError, NotADirectoryError, PermissionError:
            pass
        except OSError:
            self._directory_poller.add_path(directory)
            return False
        return True

    def _get_timeout(self) -> float:
        return self._path_poller.get_timeout(self._directory_poller.get_timeout(_ROOT_CHECK_SECONDS))

    def _poll_hidden_names(self, paths: set[str]) -> None:
        """A new secret may still be empty, and a later write does not change its directory."""
        for path in paths:
            if os.path.dirname(path) in self._directory_poller and self._has_hidden_name(path):
                self._path_poller.add_path(path)

    def _process_events(self) -> None:
        while self._watches.wait(self._get_timeout()):
            lost_events = False
            replaced: set[str] = set()
            written: set[str] = set()
            new_directories = []
            for directory, event in self._watches.pop_events():
                if directory is None:
                    lost_events = True
                    continue
                if not event.name:  # the directory itself was moved or deleted
                    if os.path.dirname(directory) in self._directory_poller:
                        self._directory_poller.add_path(directory, assume_absent=True)
                    continue
                written.add(path := f"{directory}/{event.name}")
                if path in self._mount_paths and not event.mask & flags.CLOSE_WRITE:
                    replaced.add(path)
                if event.mask & flags.ISDIR:
                    new_directories.append(path)
            self._check_roots()
            for path in (*self._path_poller.poll_changes(), *self._directory_poller.poll_changes()):
                written.add(path)
                if path in self._mount_paths:
                    replaced.add(path)
                if os.path.isdir(path) and not os.path.islink(path):
                    new_directories.append(path)
            if self._is_outdated.is_set():
                self._is_outdated.clear()
                lost_events = True
            if replaced or lost_events:
                self._on_replaced(replaced)
            written.update(self._watch_new_directories(new_directories))
            self._poll_hidden_names(written)
            if written or lost_events:
                self._on_written(None if lost_events else written)

    def _watch_new_directories(self, directories: list[str]) -> list[str]:
        """Watch `directories` recursively, and return the paths that they already contain."""
        entry_paths = []
        while directories:
            directory = directories.pop()
            if (
                os.path.basename(directory) not in SKIPPED_DIRECTORIES
                and get_mount_type(directory, self._plan) is MountType.WRITE
            ):
                self._watch_or_poll(directory)
                with contextlib.suppress(OSError):
                    listing = self._tree.listings.get_listing(directory, should_cache=False)
                    entry_paths += [f"{directory}/{name}" for name in listing.names]
                    directories += listing.list_subdirectories(directory)
        return entry_paths
