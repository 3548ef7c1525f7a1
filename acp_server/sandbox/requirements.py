"""The sandbox requirements that an agent's profile declares."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple


class SandboxRequirements(NamedTuple):
    """The paths and variables that an agent needs beyond its workspace.

    Each agent has a persistent private home, with a shadow copy of its `state_directories`, so that no
    hook, plugin or setting that it changes affects a run outside the sandbox. Only `shared_directories` and
    `login_files` are written to the user's files, so they must contain nothing that is executed later. All
    paths are absolute, and may be missing.
    """

    name: str  # of its private home

    state_directories: tuple[str, ...] = ()  # directories such as ~/.claude; created if missing
    state_files: tuple[str, ...] = ()  # single files, such as ~/.claude.json
    shared_directories: tuple[
        str, ...
    ] = ()  # real directories that it writes, such as its sessions; created if missing
    login_files: tuple[str, ...] = ()  # files that are synchronized in both directions
    excluded_globs: tuple[str, ...] = ()  # globs for names in a state directory, such as a live database
    key_files: tuple[str, ...] = ()  # read-only, and exempt from the secrets preset
    # State files whose shadow copy is patched before each start. A missing file counts as empty.
    config_patches: Mapping[str, Callable[[str], str]] = MappingProxyType({})
    is_safe_login: Callable[[bytes], bool] = lambda content: True  # checked before write-back

    variables: tuple[str, ...] = ()  # inherited from the user's environment; a name may end in *
    env_overrides: Mapping[str, str] = MappingProxyType({})
    resolver_files: Mapping[str, bytes] = MappingProxyType({})  # replacement content, by path in /etc

    def map_paths(self, map_path: Callable[[str], str]) -> SandboxRequirements:
        """Return a copy with `map_path` applied to each state path."""
        return self._replace(
            state_directories=tuple(map(map_path, self.state_directories)),
            state_files=tuple(map(map_path, self.state_files)),
            shared_directories=tuple(map(map_path, self.shared_directories)),
            login_files=tuple(map(map_path, self.login_files)),
            config_patches={map_path(path): patch for path, patch in self.config_patches.items()},
        )
