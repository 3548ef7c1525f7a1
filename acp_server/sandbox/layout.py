"""The sandbox's base mounts, before any rule hides or protects a path.

The file system starts empty. The first layer has the system directories, a private home with the agent's
state and package caches, and the readable paths. Workspaces and allowed paths override those.
"""

import os
from collections.abc import Callable, Mapping

from acp_server.sandbox import local_reads, system, toolchains
from acp_server.sandbox.grants import Grants
from acp_server.sandbox.home import PrivateHome
from acp_server.sandbox.plan import Mount, MountPlan, MountType, get_mount_type, is_in_directory
from acp_server.sandbox.read_only_binds import ReadOnlyBinds
from acp_server.sandbox.requirements import SandboxRequirements
from acp_server.sandbox.state import AgentState


class BaseLayout:
    def __init__(
        self,
        grants: Grants,
        requirements: SandboxRequirements,
        home: PrivateHome,
        binds: ReadOnlyBinds,
        env: Mapping[str, str],
        is_excluded: Callable[[str], bool],
    ) -> None:
        """Populate the private home, omitting paths for which `is_excluded` is true. `env` is the agent's."""
        self._grants, self._home, self._binds, self._is_excluded = grants, home, binds, is_excluded
        system.expose_system_paths(binds)
        self.toolchains = toolchains.expose_toolchains(binds, env)
        self.state = AgentState(requirements, home, binds, is_excluded)
        caches, output_directories = (
            toolchains.list_cache_directories(binds, env),
            toolchains.list_tool_output_directories(binds, env),
        )
        real_caches = map(os.path.realpath, caches)
        self.toolchain_roots = {*self.toolchains, *toolchains.get_manager_roots(env), *real_caches}
        self._private_mounts = {binds.home: home.create_private_mount(binds.home, "its private home")}
        self._private_mounts |= self._build_tool_mounts(caches, output_directories) | self.state.mounts
        self.private_paths = {
            *self._private_mounts,
            *requirements.shared_directories,
            *self.state.files,
            *caches,
            *output_directories,
        }
        self._system_copies = system.create_system_copies(home.scratch, requirements.resolver_files)

    def build_mounts(self, base_plan: MountPlan, requirements: SandboxRequirements) -> dict[str, Mount]:
        """`base_plan` has bubblewrap's mounts. `requirements` change with the workspaces."""
        grants = self._grants
        plan = (
            (local_reads.build_root_mounts() if grants.reads_root_directory else {})
            | dict(base_plan)
            | self._system_copies
        )
        if grants.reads_home:
            plan |= local_reads.build_home_mounts(
                self._binds, {*self.private_paths, *requirements.shared_directories}
            )
        plan |= self._private_mounts | self.state.build_shared_mounts(requirements.shared_directories)
        for path in requirements.key_files:
            self._binds.expose(path, "its key")
        # A granted directory exposes the real files, so drop the private mounts inside it.
        plan = {path: mount for path, mount in plan.items() if not self._is_overridden(path, mount)}
        plan |= grants.mounts
        self._binds.add_to_plan(plan)
        return plan

    def _build_tool_mounts(self, caches: list[str], output_directories: list[str]) -> dict[str, Mount]:
        home = self._binds.home
        mounts: dict[str, Mount] = {}
        for path in (*output_directories, *caches):
            if not is_in_directory(home, path) and not any(
                is_in_directory(path, private_path) for private_path in (home, *mounts)
            ):
                mounts[path] = self._home.create_private_mount(path, "replaces a directory that tools write")
        for path in caches:
            if (chain := self._binds.links.resolve_path(path)) and not self._is_excluded(path):
                reason = "your package cache; changes stay private"
                is_optional = chain.target not in self.toolchains
                mounts[path] = self._home.build_overlay_mount(
                    path, chain.target, reason, optional=is_optional
                )
        return mounts

    def _is_overridden(self, path: str, mount: Mount) -> bool:
        is_read_only = mount.kind in (MountType.READ, MountType.SYMLINK) and path not in self._system_copies
        is_granted = get_mount_type(path, self._grants.mounts) is not None
        return self._grants.can_write(path) or (is_read_only and is_granted)
