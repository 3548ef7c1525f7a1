"""Collect the read-only bind mounts outside the workspace, and the symlinks that lead to them."""

import os

from acp_server.sandbox.plan import Mount, MountType, is_in_directory, is_visible, iter_ancestors
from acp_server.sandbox.symlinks import SymlinkChain, SymlinkResolver

# The sandbox mounts its own instances of these.
_EXCLUDED_TREES = ("/proc", "/dev")
_EXCLUDED_DIRECTORIES = ("/tmp", "/var/tmp", "/run", "/var")


class ReadOnlyBinds:
    def __init__(self, home: str, links: SymlinkResolver) -> None:
        self.home = home
        self.links = links
        self.scan_depths: dict[str, int | None] = {}  # paths to scan for secrets, with the maximum depth
        self._reasons_by_target: dict[str, str] = {}
        # The label is None if only the symlinks are exposed, and not their target.
        self._chains: dict[str, tuple[SymlinkChain, str | None]] = {}

    def expose(self, path: str, reason: str) -> str | None:
        """Make `path` readable. Return its real path, or None if it cannot be exposed."""
        chain = self.links.resolve_path(path)
        if chain is None or self._is_excluded(chain.target):
            return None
        self._reasons_by_target.setdefault(chain.target, reason)
        self._chains[path] = chain, reason
        return chain.target

    def expose_symlinks(self, path: str) -> bool:
        """Reproduce the symlinks in `path` without exposing its target.

        Return False if it does not resolve.
        """
        if chain := self.links.resolve_path(path):
            self._chains.setdefault(path, (chain, None))
        return chain is not None

    def to_sandbox_path(self, path: str) -> str:
        """Return the sandbox path for a directory that a variable names, and expose the symlinks to it."""
        for home_path in (self.home, os.path.expanduser("~")):
            if is_in_directory(path, home_path):
                return self.home + path.removeprefix(home_path)
        existing_path = next(
            (ancestor for ancestor in (path, *iter_ancestors(path)) if os.path.exists(ancestor)), None
        )
        return os.path.realpath(path) if existing_path and self.expose_symlinks(existing_path) else path

    def add_to_plan(self, plan: dict[str, Mount]) -> None:
        for target, reason in sorted(self._reasons_by_target.items()):
            if target not in plan and not is_visible(target, plan):
                plan[target] = Mount(MountType.READ, reason=reason)
        directories = {directory for path in plan for directory in iter_ancestors(path)}
        for chain, label in self._chains.values():
            for link, partial_path in chain.links:
                if is_visible(link, plan):
                    continue
                if (
                    label is not None
                    and is_in_directory(link, self.home)
                    and link.startswith(".", len(self.home) + 1)
                ):
                    # The private home has its own ~/.config or ~/.cargo, which a symlink must not replace.
                    plan.setdefault(partial_path, Mount(MountType.READ, chain.target, label))
                    break
                if link not in directories:
                    plan.setdefault(link, Mount(MountType.SYMLINK, reason=label or ""))

    def _is_excluded(self, target: str) -> bool:
        return (
            is_in_directory(self.home, target)
            or target in _EXCLUDED_DIRECTORIES
            or any(is_in_directory(target, directory) for directory in _EXCLUDED_TREES)
            or not (os.path.isfile(target) or os.path.isdir(target))
        )
