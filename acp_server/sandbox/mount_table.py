"""Apply a mount plan to a running sandbox. Only the mounter process uses this module.

The staging directory is inside the sandbox, but inaccessible to the agent. The agent runs during an update,
so no intermediate step may expose a path that the plan hides:

- A new directory mount gets its masks in the staging directory, and is then moved into position atomically.
- Before a mount is removed, the paths under it that must stay hidden are masked.
- Mounts under a masked directory are maintained, because a process may have its cwd there.
- A directory is never unmounted, only moved to the staging directory. Unmounting would strip its masks for a
  process that still has it open.
"""

import contextlib
import errno
import os
from typing import NamedTuple

from acp_server.fs.descriptors import closing
from acp_server.sandbox import kernel
from acp_server.sandbox.fd_paths import create_path, is_directory, try_open
from acp_server.sandbox.mount_operations import MountOperations
from acp_server.sandbox.plan import (
    Mount,
    MountPlan,
    MountType,
    get_mount_type,
    iter_ancestors,
    list_directories_to_pin,
    needs_placeholder,
)


class _ActiveMount(NamedTuple):
    mount: Mount
    fd: int
    source_id: tuple[int, int] | None
    mount_point_fd: int
    on_placeholder: bool
    shadowed: _ActiveMount | None = None  # an earlier mount that is still attached under this one


class MountTable:
    def __init__(self, operations: MountOperations, base_plan: MountPlan) -> None:
        """`base_plan` has the mounts that bubblewrap created."""
        self._operations = operations
        self._base_plan = base_plan
        self._active_mounts: dict[str, _ActiveMount] = {}
        self._pins: dict[tuple[int, int], tuple[int, int]] = {}
        self._pending_read_only_fds: list[int] = []  # writable mounts that were removed
        # During `apply_plan`: the descriptor from which to resolve the descendants of each directory.
        self._lookup_fds: dict[str, int] = {}
        self._staged_mounts: dict[str, _ActiveMount] = {}
        self._pending_removals: list[_ActiveMount] = []  # removed after the new mounts exist

    def apply_plan(self, plan: MountPlan) -> None:
        """Missing paths are skipped. The `filename` of an `OSError` is the path that failed."""
        obsolete_paths = sorted(self._active_mounts.keys() - plan.keys())
        self._lookup_fds, self._staged_mounts, self._pending_removals = {}, {}, []
        for path in obsolete_paths:
            self._begin_removal(path, plan)
        for path in sorted(plan):
            if self._base_plan.get(path) != plan[path]:
                try:
                    self._ensure_mount(path, plan[path], needs_placeholder(path, plan))
                except OSError as error:
                    raise OSError(error.errno, error.strerror, path) from None
            if plan[path].kind is MountType.HIDDEN and path in self._active_mounts:
                self._lookup_fds[path] = self._active_mounts[path].mount_point_fd
        self._update_pins(list_directories_to_pin(self._active_mounts, plan))
        for active in self._staged_mounts.values():
            kernel.attach_mount(active.fd, active.mount_point_fd)
        for active in self._pending_removals:
            self._remove_mount(active)
        self._pending_read_only_fds = [fd for fd in self._pending_read_only_fds if not _try_set_read_only(fd)]

    def mask_path(self, path: str) -> None:
        """Mask `path` immediately, without a full plan. Its parent must be visible in the sandbox."""
        self._lookup_fds, self._staged_mounts, self._pending_removals = {}, {}, []
        self._ensure_mount(path, Mount(MountType.HIDDEN), False)

    def make_directory(self, path: str) -> None:
        """Create an empty directory at `path`, which must be outside all mounts of the user's files."""
        os.close(create_path(self._operations.root_fd, path, True))

    def _begin_removal(self, path: str, plan: MountPlan) -> None:
        active = self._active_mounts.pop(path)
        if active.mount.kind is MountType.WRITE and get_mount_type(path, plan) is not MountType.WRITE:
            self._pending_read_only_fds.append(os.dup(active.fd))
        if not self._is_topmost(path, active):
            _close_descriptors(active)
        elif active.on_placeholder:
            self._remove_mount(active)
            self._operations.remove_placeholder(path)  # or the real file would appear to be empty
        else:
            lowest = active
            while lowest.shadowed:
                lowest = lowest.shadowed
            self._lookup_fds[path] = lowest.mount_point_fd
            self._pending_removals.append(active)

    def _ensure_mount(self, path: str, mount: Mount, on_placeholder: bool) -> None:
        source_id = (
            None if mount.kind is MountType.HIDDEN else self._operations.get_source_id(mount.source or path)
        )
        previous = self._active_mounts.pop(path, None)
        if previous:
            # Overlays must not share an upper layer, so one stays even if its source is replaced.
            is_current = _has_same_content(previous.mount, mount) and (
                previous.source_id == source_id or mount.layer
            )
            if self._is_topmost(path, previous):
                if is_current or not (source_id or previous.on_placeholder or mount.kind is MountType.HIDDEN):
                    self._active_mounts[path] = previous
                    return
                if (
                    previous.mount.kind is MountType.HIDDEN
                    and previous.shadowed
                    and _has_same_content(previous.shadowed.mount, mount)
                ):
                    self._active_mounts[path], self._lookup_fds[path] = (
                        previous.shadowed,
                        previous.shadowed.fd,
                    )
                    self._pending_removals.append(previous._replace(shadowed=None))
                    return
                # Nothing can be mounted on a mount whose source has been deleted.
                if previous.on_placeholder or os.fstat(previous.fd).st_nlink == 0:
                    self._remove_mount(previous)
                    previous = None
            elif is_current and self._try_reattach(path, previous, on_placeholder):
                return
            else:
                _close_descriptors(previous)
                previous = None
        if source_id or mount.kind is MountType.HIDDEN:
            self._create_mount(path, mount, source_id, on_placeholder, previous)

    def _create_mount(
        self,
        path: str,
        mount: Mount,
        source_id: tuple[int, int] | None,
        on_placeholder: bool,
        previous: _ActiveMount | None,
    ) -> None:
        if mount.kind is MountType.HIDDEN:
            if (mount_point_fd := try_open(*self._get_lookup_start(path))) is None:
                return
            replacement_fd = None
            if mount.replacement and not is_directory(mount_point_fd):
                replacement_fd = self._operations.clone_host_path(mount.replacement, mount)
            mount_fd = (
                self._operations.create_mask(is_directory(mount_point_fd))
                if replacement_fd is None
                else replacement_fd
            )
        elif (clone_fd := self._operations.clone_host_path(mount.source or path, mount)) is None:
            return
        elif (mount_point_fd := self._open_mount_point(path, is_directory(clone_fd), on_placeholder)) is None:
            os.close(clone_fd)
            return
        elif mount.kind is MountType.WRITE and is_directory(mount_point_fd) != is_directory(clone_fd):
            # The user replaced the original of this shadow copy. The git guard watches the new entry.
            os.close(clone_fd)
            os.close(mount_point_fd)
            return
        else:
            mount_fd = clone_fd
        active = self._active_mounts[path] = _ActiveMount(
            mount, mount_fd, source_id, mount_point_fd, on_placeholder, previous
        )
        may_contain_masks = is_directory(mount_fd) and mount.kind is not MountType.HIDDEN
        if may_contain_masks and not any(
            directory in self._staged_mounts for directory in iter_ancestors(path)
        ):
            self._operations.move_to_staging(mount_fd)
            self._lookup_fds[path], self._staged_mounts[path] = mount_fd, active
        else:
            kernel.attach_mount(mount_fd, mount_point_fd)
            self._lookup_fds.pop(path, None)

    def _try_reattach(self, path: str, active: _ActiveMount, on_placeholder: bool) -> bool:
        """Move back a directory mount that a new mount or a rename displaced: a process may be using it."""
        if not (is_directory(active.fd) and (active.on_placeholder or active.mount.kind is MountType.WRITE)):
            return False
        if (mount_point_fd := self._open_mount_point(path, True, on_placeholder)) is None:
            return False
        try:
            kernel.attach_mount(active.fd, mount_point_fd)
        except OSError:  # its placeholder was deleted, which unmounted it
            os.close(mount_point_fd)
            return False
        os.close(active.mount_point_fd)
        self._active_mounts[path] = active._replace(
            mount_point_fd=mount_point_fd, on_placeholder=on_placeholder
        )
        return True

    def _open_mount_point(self, path: str, as_directory: bool, on_placeholder: bool) -> int | None:
        start_fd, relative_path = self._get_lookup_start(path)
        return (
            self._operations.lock_placeholder(create_path(start_fd, relative_path, as_directory))
            if on_placeholder
            else try_open(start_fd, relative_path)
        )

    def _get_lookup_start(self, path: str) -> tuple[int, str]:
        ancestor = next(
            (directory for directory in iter_ancestors(path) if directory in self._lookup_fds), ""
        )
        return self._lookup_fds.get(ancestor, self._operations.root_fd), path[len(ancestor) :]

    def _is_topmost(self, path: str, active: _ActiveMount) -> bool:
        if (path_fd := try_open(*self._get_lookup_start(path))) is None:
            return False
        with closing(path_fd):
            return kernel.get_mount_id(path_fd) == kernel.get_mount_id(active.fd)

    def _remove_mount(self, active: _ActiveMount) -> None:
        current: _ActiveMount | None = active
        while current:
            if is_directory(current.fd) and current.mount.kind is not MountType.HIDDEN:
                self._operations.move_to_staging(current.fd)
            else:
                self._operations.detach_mount(current.fd)
            current = current.shadowed
        _close_descriptors(active)

    def _update_pins(self, directories: set[str]) -> None:
        """Pin `directories`: Linux does not rename a directory that is a mount point in any bind mount.

        Each pin is mounted on a clone in the staging directory. At the agent's path, it would also make
        renames across that directory's boundary fail.
        """
        directories_by_id = {
            file_id: directory
            for directory in directories
            if (file_id := self._operations.get_source_id(directory))
        }
        for file_id in directories_by_id.keys() - self._pins.keys():
            if (
                clone_fd := self._operations.clone_host_path(
                    directories_by_id[file_id], Mount(MountType.READ)
                )
            ) is not None:
                self._operations.move_to_staging(clone_fd)
                self._pins[file_id] = clone_fd, self._operations.create_mask(True)
                kernel.attach_mount(self._pins[file_id][1], clone_fd)
        for file_id in self._pins.keys() - directories_by_id.keys():
            clone_fd, pin_fd = self._pins.pop(file_id)
            for fd in (pin_fd, clone_fd):
                with closing(fd), contextlib.suppress(OSError):  # deleting a directory detaches its pin
                    self._operations.detach_mount(fd)


def _has_same_content(first: Mount, second: Mount) -> bool:
    return first[:2] == second[:2] and first.replacement == second.replacement


def _try_set_read_only(mount_fd: int) -> bool:
    """Make a removed mount read-only for its remaining users. Return False while a file is open to write."""
    try:
        kernel.set_mount_flags(mount_fd, kernel.READ_ONLY, recursive=False)
    except OSError as error:
        if error.errno == errno.EBUSY:
            return False
    os.close(mount_fd)
    return True


def _close_descriptors(active: _ActiveMount | None) -> None:
    while active:
        os.close(active.fd)
        os.close(active.mount_point_fd)
        active = active.shadowed
