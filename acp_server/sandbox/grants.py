"""The paths that the user has granted to the agent: workspaces and the --allow options."""

import os
from collections.abc import Sequence

from acp_server.directories import contains_home
from acp_server.fs.errors import quote
from acp_server.sandbox.errors import SandboxError
from acp_server.sandbox.plan import Mount, MountType, find_mount_point, get_mount_type, is_in_directory
from acp_server.settings import Settings


def get_initial_roots(settings: Settings, cwd: str) -> Sequence[str]:
    """Return the roots that are mounted before any session is open."""
    return settings.workspaces or ([] if contains_home(cwd) else [cwd])


class Grants:
    def __init__(self, settings: Settings, cwd: str, home: str) -> None:
        self._home = home
        self._root_mount_type = MountType.WRITE if settings.trusted else MountType.READ
        self.allowed = {
            _resolve_existing_path(path): Mount(MountType.READ, reason="--allow-read")
            for path in settings.allow_read
        }
        self.allowed |= {
            _resolve_existing_path(path): Mount(MountType.WRITE, reason="--allow-write")
            for path in settings.allow_write
        }
        self.given_paths = [root.given_path for root in (*settings.allow_read, *settings.allow_write)]
        self.given_paths += map(os.path.abspath, settings.workspaces)
        self.reads_home, self.reads_root_directory = settings.reads == "local", False
        self.initial_roots = list(map(_resolve_existing_path, get_initial_roots(settings, cwd)))
        self.mounts: dict[str, Mount] = {}
        self.roots: list[str] = []
        self.update_roots([])

    def update_roots(self, open_roots: Sequence[str]) -> None:
        """Set `roots` to the initial roots plus `open_roots`, which are validated real paths."""
        required_roots = dict.fromkeys([*self.initial_roots, *open_roots])
        # Retain a closed root while its mount contains an open one, which may be the agent's cwd.
        in_use = {find_mount_point(root, self.mounts) for root in required_roots}
        retained_roots = [root for root in self.roots if root in required_roots or root in in_use]
        self.roots = list(dict.fromkeys([*retained_roots, *required_roots]))
        mounts: dict[str, Mount] = {}
        for path, mount in sorted(self.allowed.items()):
            # --allow-read is redundant inside a directory that is already granted.
            if mount.kind is MountType.WRITE or get_mount_type(path, mounts) is None:
                self._add_mount(mounts, path, mount)
        for root in self.roots:
            # A redundant mount would make renames between the two directories fail.
            if get_mount_type(root, mounts) is not self._root_mount_type:
                self._add_mount(mounts, root, Mount(self._root_mount_type, reason="a workspace"))
            if self._root_mount_type is MountType.WRITE:
                mounts = {
                    mount_point: mount
                    for mount_point, mount in mounts.items()
                    if mount.kind is MountType.WRITE or not is_in_directory(mount_point, root)
                }
        self.mounts = mounts

    @property
    def writable_paths(self) -> Sequence[str]:
        return [path for path, mount in self.mounts.items() if mount.kind is MountType.WRITE]

    def can_write(self, path: str) -> bool:
        return any(is_in_directory(path, directory) for directory in self.writable_paths)

    def allows_socket(self, path: str) -> bool:
        """Return whether an --allow option names `path`, or an --allow-write directory contains it."""
        real_path = os.path.realpath(path)
        return real_path in self.allowed or get_mount_type(real_path, self.allowed) is MountType.WRITE

    def _add_mount(self, mounts: dict[str, Mount], path: str, mount: Mount) -> None:
        if mount.kind is MountType.READ and is_in_directory(self._home, path):
            self.reads_home = True  # mounted per entry, because the agent still needs a writable home
            self.reads_root_directory |= path == "/"
        elif path == "/":
            raise SandboxError("A sandbox that can write / would confine nothing", "Name a subdirectory")
        if path not in ("/", self._home) or mount.kind is MountType.WRITE:
            mounts[path] = mount


def _resolve_existing_path(path: str | os.PathLike[str]) -> str:
    if not os.path.exists(path):
        raise SandboxError(
            f"Cannot mount the missing path {quote(os.fspath(path))} in the sandbox", "Create it first"
        )
    return os.path.realpath(path)
