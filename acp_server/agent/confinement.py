"""Assemble an agent's confinement from its profile's requirements, the sandbox and the network proxy."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from acp_server.agent.profiles import Profile
from acp_server.agent.profiles.command import get_program_name
from acp_server.fs.errors import FsError
from acp_server.fs.rules.path_rules import PathRules
from acp_server.sandbox.errors import SandboxError
from acp_server.sandbox.grants import get_initial_roots
from acp_server.sandbox.lifecycle import Sandbox
from acp_server.sandbox.mounter_client import MounterClient
from acp_server.sandbox.network.gateway import AgentHosts, NetworkGateway
from acp_server.sandbox.network.variables import HTTP_PROXY_VARIABLES
from acp_server.sandbox.requirements import SandboxRequirements
from acp_server.settings import Settings

if TYPE_CHECKING:
    from acp_server.session.plugin import SessionPlugin


class Confinement:
    def __init__(
        self,
        command: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        settings: Settings,
        profile: Profile,
        mounter: MounterClient,
        stop_agent: Callable[[SandboxError], None],
    ) -> None:
        """Raises `SandboxError`."""
        home = os.path.realpath(os.path.expanduser("~"))
        roots = list(map(os.path.realpath, get_initial_roots(settings, cwd)))
        writable_roots = [*roots, *(root.path for root in settings.allow_write)]
        self._gate = None
        if settings.network != "open":
            urls = profile.get_base_urls(env, home, writable_roots)
            hosts = AgentHosts(
                profile.hosts, urls, profile.login_ports, profile.telemetry_hosts, profile.start_up_hosts
            )
            self._gate = NetworkGateway(settings, hosts, roots, env)
        resolver_files = self._gate.build_resolver_files() if self._gate else {}

        def build_requirements(writable_paths: Sequence[str]) -> SandboxRequirements:
            return profile.get_sandbox_requirements(env, home, writable_paths)._replace(
                resolver_files=resolver_files
            )

        self.sandbox = Sandbox(
            command, cwd, env, settings, build_requirements, mounter, has_private_network=bool(self._gate)
        )
        self.sandbox.on_failure = stop_agent
        if self._gate:
            self.sandbox.environment |= self._gate.build_environment(self.sandbox.environment)
            if get_program_name(command) in profile.proxy_incompatible_programs:
                for name in HTTP_PROXY_VARIABLES:  # its connections are intercepted instead
                    del self.sandbox.environment[name]

    def release_agent(self) -> list[SessionPlugin]:
        """Set up the sandbox after bubblewrap has started, and let the agent run. Raises `SandboxError`."""
        self.sandbox.prepare()
        if self._gate:
            self._gate.attach_namespace(self.sandbox.namespace)
        self.sandbox.release()
        # Slow to import, so deferred until the agent runs.
        from acp_server.sandbox.plugin import SandboxPlugin

        return [SandboxPlugin(self.sandbox), *filter(None, [self._gate])]

    def close(self) -> None:
        try:
            self.sandbox.close()
        finally:
            if self._gate:
                self._gate.close()

    def build_session_settings(self, settings: Settings, roots: Sequence[str]) -> Settings:
        """Return settings that give a session's file requests the same access as the sandboxed agent."""
        try:
            shared_roots, key_files = self.sandbox.get_request_paths(roots)
        except SandboxError as error:
            raise FsError("io_error", error.cause, f"{error.remedy}.") from None
        rules = settings.rules or PathRules(hide_secrets=False)
        rules = attrs.evolve(
            rules,
            anchors=(*rules.anchors, *self.sandbox.grants.initial_roots),
            not_secret=(*rules.not_secret, *key_files),
        )
        return settings.copy_with(allow_write=[*settings.allow_write, *shared_roots], rules=rules)
