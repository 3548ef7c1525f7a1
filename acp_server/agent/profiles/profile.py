"""The `Profile` type, and the sandbox and network requirements derived from it."""

import glob
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from acp_server.agent.profiles.agent_config import AgentConfigFile, read_config
from acp_server.agent.profiles.path_templates import FilePattern, PathTemplate

if TYPE_CHECKING:
    from acp_server.sandbox.requirements import SandboxRequirements


class Profile(NamedTuple):
    """The configuration that is specific to one agent."""

    name: str

    # Identification.
    programs: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()  # package names, as passed to npx or uvx
    agent_info_names: tuple[str, ...] = ()  # values of `agentInfo.name` in the `initialize` response

    # Workarounds that apply with or without the sandbox.
    env_overrides: Mapping[str, str] = MappingProxyType({})  # environment overrides
    reads_missing_as_empty: bool = False
    has_write_marker: Callable[[Any], bool] = lambda meta: False  # takes the `_meta` of a write request
    # The agent reads these files from disk if its request is denied, so the denial needs no notice.
    fallback_reads: tuple[FilePattern, ...] = ()

    # Paths. `SandboxRequirements` documents how the sandbox treats each kind.
    state_directories: tuple[PathTemplate, ...] = ()
    optional_state_directories: tuple[PathTemplate, ...] = ()
    state_files: tuple[PathTemplate, ...] = ()
    copy_exclusions: tuple[str, ...] = ()
    # Also excluded from the copy: in an overlay on the user's directory, one run's conversations would not be
    # visible to another.
    conversation_patterns: tuple[str, ...] = ()
    # Files among the conversations that are copied nonetheless, as (directory, glob) pairs.
    memory_patterns: tuple[tuple[PathTemplate, str], ...] = ()
    config_patches: Mapping[PathTemplate, Callable[[str], str]] = MappingProxyType({})
    shared_directories: tuple[PathTemplate, ...] = ()
    get_shared_workspace_directory: Callable[[str], PathTemplate] | None = None
    # Files that the agent may write through `fs/*`, although their directory is private.
    note_files: tuple[FilePattern, ...] = ()
    credential_files: tuple[PathTemplate, ...] = ()
    is_safe_credential: Callable[[bytes], bool] = lambda content: True
    workspace_key_files: tuple[str, ...] = ()

    # Environment and network access.
    inherited_variables: tuple[str, ...] = ()  # a name may end in *
    sandbox_env_defaults: Mapping[str, str] = MappingProxyType({})  # the user's environment takes precedence
    # The entries of `programs` and `packages` that fail if HTTP_PROXY or HTTPS_PROXY is set.
    proxy_incompatible_programs: tuple[str, ...] = ()
    url_variables: tuple[str, ...] = ()
    config_files: tuple[AgentConfigFile, ...] = ()
    hosts: tuple[str, ...] = ()  # in the syntax of `--allow-host`
    telemetry_hosts: tuple[str, ...] = ()  # denied without a prompt, unless the user allows them
    start_up_hosts: tuple[str, ...] = ()  # contacted automatically at startup, but not required
    login_ports: tuple[int, ...] = ()  # loopback ports for the browser's login callback

    def is_note_file(self, resolved_path: str) -> bool:
        return any(pattern.contains_path(resolved_path) for pattern in self.note_files)

    def has_read_fallback(self, path: str) -> bool:
        return any(pattern.contains_path(os.path.realpath(path)) for pattern in self.fallback_reads)

    def get_sandbox_requirements(
        self, env: Mapping[str, str], home: str, writable_paths: Sequence[str]
    ) -> SandboxRequirements:
        """Return the agent's sandbox requirements.

        `writable_paths` lists the workspaces and all other paths that the agent may write.
        """
        from acp_server.sandbox.requirements import SandboxRequirements

        def resolve_paths(templates: Iterable[PathTemplate]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(template.resolve(env, home) for template in templates))

        workspace_directories = list(filter(os.path.isdir, writable_paths))
        shared = [
            *self.shared_directories,
            *(
                map(self.get_shared_workspace_directory, workspace_directories)
                if self.get_shared_workspace_directory
                else ()
            ),
        ]
        variables = {*self.inherited_variables, *self.url_variables}
        for template in (
            *self.state_directories,
            *self.optional_state_directories,
            *self.state_files,
            *shared,
        ):
            variables |= template.variables
        for file, content in self._read_configs(env, home, writable_paths):
            variables.update(file.extract_variable_names(content))
        defaults = {name: env.get(name, value) for name, value in self.sandbox_env_defaults.items()}
        patterns = (
            f"{glob.escape(template.resolve(env, home))}/{suffix}"
            for template, suffix in self.memory_patterns
        )
        memory_files = [path for pattern in patterns for path in glob.glob(pattern, recursive=True)]
        return SandboxRequirements(
            self.name,
            state_directories=(
                *resolve_paths(self.state_directories),
                *filter(os.path.isdir, resolve_paths(self.optional_state_directories)),
            ),
            state_files=(*resolve_paths(self.state_files), *memory_files),
            excluded_globs=(*self.copy_exclusions, *self.conversation_patterns),
            config_patches={
                template.resolve(env, home): patch for template, patch in self.config_patches.items()
            },
            shared_directories=resolve_paths(shared),
            login_files=resolve_paths(self.credential_files),
            is_safe_login=self.is_safe_credential,
            key_files=tuple(
                f"{directory}/{name}"
                for directory in workspace_directories
                for name in self.workspace_key_files
            ),
            variables=tuple(sorted(variables)),
            env_overrides={**defaults, **self.env_overrides},
        )

    def get_base_urls(self, env: Mapping[str, str], home: str, writable_paths: Sequence[str]) -> list[str]:
        """Return the server URLs set in `env`, or in config files outside `writable_paths`."""
        urls = [env.get(name, "") for name in self.url_variables]
        for file, content in self._read_configs(env, home, writable_paths):
            urls += file.extract_urls(content, env)
        return [url for url in dict.fromkeys(urls) if url.startswith(("http://", "https://"))]

    def _read_configs(
        self, env: Mapping[str, str], home: str, writable_paths: Sequence[str]
    ) -> list[tuple[AgentConfigFile, Any]]:
        return [
            (file, read_config(file.template.resolve(env, home), writable_paths))
            for file in self.config_files
        ]
