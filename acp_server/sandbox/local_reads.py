"""Mounts for `--reads local`, which exposes the user's files except at the agent's private paths."""

import os
from collections.abc import Collection

from acp_server.sandbox.plan import Mount, MountOrigin, MountType, is_in_directory, iter_ancestors
from acp_server.sandbox.read_only_binds import ReadOnlyBinds
from acp_server.sandbox.system import list_remote_mounts

_EXCLUDED_DIRECTORIES = ("/dev", "/proc", "/run", "/sys", "/tmp")
# Tools create entries in these directories, so the user's entries are mounted individually.
_MERGED_DIRECTORIES = (".config", ".local/share", ".local/state", "go")


def build_root_mounts() -> dict[str, Mount]:
    """Return the mounts for `--allow-read /`."""
    return dict(_build_entry_mounts("/", "", "--allow-read /", _EXCLUDED_DIRECTORIES))


def build_home_mounts(binds: ReadOnlyBinds, private_paths: Collection[str]) -> dict[str, Mount]:
    """Return a mount in the private home for each entry of the real home, except `private_paths`."""
    private_paths = {
        *private_paths,
        *(path for path in list_remote_mounts() if not is_in_directory(binds.home, path)),
    }
    merged = {f"{binds.home}/{name}" for name in _MERGED_DIRECTORIES}
    merged |= {
        directory for path in (*private_paths, *merged) for directory in iter_ancestors(path)
    } - private_paths
    mounts: dict[str, Mount] = {}
    pending = [binds.home]
    while pending:
        if chain := binds.links.resolve_path(directory := pending.pop()):
            for path, mount in _build_entry_mounts(chain.target, directory, "your home", ()):
                if path in merged:
                    pending.append(path)
                elif path not in private_paths:
                    mounts[path] = mount._replace(origin=MountOrigin.HOME)
    return mounts


def _build_entry_mounts(
    host_directory: str, sandbox_directory: str, reason: str, skipped_paths: Collection[str]
) -> list[tuple[str, Mount]]:
    try:
        with os.scandir(host_directory) as listing:
            entries = [entry for entry in listing if entry.path not in skipped_paths]
    except OSError:
        return []
    return [
        (
            f"{sandbox_directory}/{entry.name}",
            Mount(MountType.SYMLINK if entry.is_symlink() else MountType.READ, entry.path, reason),
        )
        for entry in entries
        if entry.is_symlink() or entry.is_dir() or entry.is_file()
    ]
