"""An agent's persistent private home, and the current run's part of the state directory.

    sandbox/written-v1.jsonl       see `symlinks.py`
    sandbox/agents/NAME/
        home/                      mounted at the path of the real home
        elsewhere/                 likewise, for directories that a variable relocates outside the home
        copied-v1.json             see `state.py`
        placeholders               the mount points created in those two; the last run removes them
        runs/N/                    locked by one run at a time
            layers/                persistent upper layers of overlay mounts
            scratch/               emptied at each start

All runs of one agent share its home, as they would share the real one.
"""

import contextlib
import fcntl
import itertools
import os
import shutil
import stat
import time
from collections.abc import Container, Iterable
from urllib.parse import quote_from_bytes

from acp_server.fs.descriptors import closing
from acp_server.sandbox.fd_paths import create_path, remove_if_empty
from acp_server.sandbox.permissions import (
    PermissionWatchdog,
    restore_directory_permissions,
    restore_if_unused,
)
from acp_server.sandbox.plan import (
    Mount,
    MountPlan,
    MountType,
    find_mount_point,
    is_in_directory,
    iter_ancestors,
)

_MAX_SCANNED_FILES = 2000
_MAX_LAYER_NAME_LENGTH = 200


class PrivateHome:
    def __init__(self, directory: str, real_home: str) -> None:
        self.directory = directory
        self.real_home = real_home
        os.makedirs(f"{directory}/home", 0o700, exist_ok=True)
        os.chmod(f"{directory}/home", 0o700)  # the previous agent may have changed the mode
        self.fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        self._recorded_paths: set[str] = set()
        self._watchdog: PermissionWatchdog | None = None
        self._last_scan_time_ns = time.time_ns()
        self._remove_placeholders_if_unused()
        fcntl.flock(self.fd, fcntl.LOCK_SH)
        self._run_directory, self._run_lock_fd = _lock_run_directory(directory)
        self.scratch = f"{self._run_directory}/scratch"
        _remove_tree(self.scratch)
        os.makedirs(self.scratch, 0o700, exist_ok=True)

    def get_private_path(self, path: str) -> str:
        """Return the location of the agent's private version of `path`, relative to `directory`."""
        in_home = is_in_directory(path, self.real_home)
        return f"home{path.removeprefix(self.real_home)}" if in_home else f"elsewhere{path}"

    def create_private_mount(self, path: str, reason: str) -> Mount:
        os.close(create_path(self.fd, self.get_private_path(path), True))
        return Mount(MountType.PRIVATE, f"{self.directory}/{self.get_private_path(path)}", reason)

    def build_overlay_mount(self, path: str, source: str, reason: str, *, optional: bool = False) -> Mount:
        name = quote_from_bytes(os.fsencode(path), safe="")[-_MAX_LAYER_NAME_LENGTH:]
        return Mount(MountType.OVERLAY, source, reason, f"{self._run_directory}/layers/{name}", optional)

    def record_placeholders(self, plan: MountPlan) -> None:
        """Record the mount points that `plan` will create. Call this before `plan` is applied."""
        placeholders: set[str] = set()
        for path in plan.keys() - self._recorded_paths:
            mount_point = find_mount_point(os.path.dirname(path), plan)
            if mount_point and plan[mount_point].kind is MountType.PRIVATE:
                private_paths = (
                    self.get_private_path(ancestor)
                    for ancestor in (path, *iter_ancestors(path))
                    if len(ancestor) > len(mount_point)
                )
                placeholders.update(
                    itertools.takewhile(
                        lambda private_path: not os.path.lexists(f"{self.directory}/{private_path}"),
                        private_paths,
                    )
                )
        self._recorded_paths.update(plan)
        if placeholders:
            with open(f"{self.directory}/placeholders", "ab") as file:
                file.write(b"".join(os.fsencode(path) + b"\0" for path in placeholders))

    def find_stray_files(self, expected_paths: Container[str]) -> list[str]:
        """Return the files written here since the last call, possibly intended for the real home."""
        since_ns, self._last_scan_time_ns = self._last_scan_time_ns, time.time_ns()
        root = f"{self.directory}/home"
        stray_paths = []
        for path in itertools.islice(self._iter_stray_candidates(root, expected_paths), _MAX_SCANNED_FILES):
            with contextlib.suppress(OSError):
                info = os.lstat(path)
                if stat.S_ISREG(info.st_mode) and info.st_size and info.st_ctime_ns >= since_ns:
                    stray_paths.append(self.real_home + path.removeprefix(root))
        return sorted(stray_paths)

    def start_watchdog(self, init_pidfd: int) -> None:
        """Keep `directory` removable even if this process is killed before `close`."""
        self._watchdog = PermissionWatchdog(self.directory, init_pidfd)

    def close(self) -> None:
        """Call this after the agent has exited."""
        _remove_tree(self.scratch)
        os.close(self._run_lock_fd)
        with closing(self.fd):
            self._remove_placeholders_if_unused()
        restore_if_unused(self.directory)
        if self._watchdog:
            self._watchdog.cancel()

    def _iter_stray_candidates(self, root: str, expected_paths: Container[str]) -> Iterable[str]:
        """A dotfile is usually program state, so it counts only if the real home has one of that name."""
        for name in os.listdir(root):
            if (real_path := f"{self.real_home}/{name}") in expected_paths:
                continue
            if not name.startswith(".") or (
                os.path.isfile(real_path) and not name.endswith(("history", "hst"))
            ):
                yield f"{root}/{name}"
                for directory, _, files in (
                    () if os.path.islink(f"{root}/{name}") else os.walk(f"{root}/{name}")
                ):
                    yield from (f"{directory}/{file}" for file in files)

    def _remove_placeholders_if_unused(self) -> None:
        """Removing a mount point that another run uses would detach that run's mount."""
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with open(f"{self.directory}/placeholders", "rb") as file:
                for path in sorted(set(os.fsdecode(file.read()).split("\0")) - {""}, reverse=True):
                    remove_if_empty(self.fd, path)
            os.unlink(file.name)


def _remove_tree(root: str) -> None:
    restore_directory_permissions(root)
    shutil.rmtree(root, ignore_errors=True)


def _lock_run_directory(directory: str) -> tuple[str, int]:
    """Lock the first free run directory, because two overlays must not share an upper layer."""
    index = 0
    while True:
        os.makedirs(run_directory := f"{directory}/runs/{index}", 0o700, exist_ok=True)
        lock_fd = os.open(run_directory, os.O_RDONLY | os.O_DIRECTORY)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return run_directory, lock_fd
        os.close(lock_fd)
        index += 1
