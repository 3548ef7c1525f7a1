"""The network gateway of one agent: the interface for the launcher and the sessions.

This module imports quickly. `start` imports the modules that need the event loop, when the agent is already
running.
"""

import contextlib
import itertools
import socket
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from acp_server.hosts import Destination, HostError, HostPattern
from acp_server.sandbox.errors import SandboxError
from acp_server.sandbox.namespace import NetworkNamespace
from acp_server.sandbox.network.allowlist import Allowlist, Grant
from acp_server.sandbox.network.closed_ports import ClosedPortMonitor
from acp_server.sandbox.network.interceptor import Interceptor
from acp_server.sandbox.network.ports import (
    GatewayPort,
    is_bound_in_sandbox,
    open_listeners,
    select_forwarded_ports,
)
from acp_server.sandbox.network.resolver_files import RESOLVER, build_resolver_files
from acp_server.sandbox.network.variables import PROXY_ADDRESS, build_proxy_variables
from acp_server.session.commands import Command
from acp_server.session.plugin import SessionPlugin
from acp_server.settings import Settings

if TYPE_CHECKING:
    from acp_server.session.session import Session
    from acp_server.session.turn import Turn

_DEFAULT_PROXY_PORT = 23128  # not used by any well-known service
_RESOLVER_PORT = GatewayPort("resolver", RESOLVER)
_POLL_INTERVAL_SECONDS = 0.25


class AgentHosts(NamedTuple):
    """The network settings of an agent's profile."""

    hosts: Sequence[str]
    base_urls: Sequence[str]
    login_ports: Sequence[int]
    telemetry_hosts: Sequence[str]
    startup_hosts: Sequence[str]


class NetworkGateway(SessionPlugin):
    """Before the agent runs, add `build_environment` to its environment and call `attach_namespace`."""

    def __init__(
        self, settings: Settings, agent_hosts: AgentHosts, roots: Sequence[str], env: Mapping[str, str]
    ) -> None:
        """`env` is the user's environment, which configures any upstream proxy."""
        self.commands = [
            Command("allow", "Allow a host, or list the allowed hosts", self._handle_allow_command, "HOST")
        ]
        self._settings, self._agent_hosts, self._env = settings, agent_hosts, env
        self._allowlist = Allowlist(_build_static_grants(settings, agent_hosts), roots)
        self._allowlist.refresh()
        self._published_ports = [
            GatewayPort.from_published(number) for number in dict.fromkeys(settings.publish)
        ]
        self._login_ports = [
            GatewayPort.from_published(number)
            for number in set(agent_hosts.login_ports) - {*settings.publish}
        ]
        reserved_ports = {*settings.publish, *(grant.pattern.port for grant in self._allowlist.grants)}
        free_ports = (
            number for number in itertools.count(_DEFAULT_PROXY_PORT) if number not in reserved_ports
        )
        self._proxy_port = GatewayPort("proxy", Destination(PROXY_ADDRESS, next(free_ports)))
        self._redirect_port = next(free_ports)
        self._interceptor: Interceptor | None = None
        self._interception_error: OSError | None = None
        self._dns_socket: socket.socket | None = None
        self._listeners: dict[GatewayPort, list[socket.socket]] = {}
        self._applied_grants: list[Grant] | None = None
        self._closed_port_monitor: ClosedPortMonitor | None = None
        self._is_serving = False

    def build_environment(self, env: Mapping[str, str]) -> dict[str, str]:
        return build_proxy_variables(self._proxy_port.destination.port, env)

    def build_resolver_files(self) -> dict[str, bytes]:
        return build_resolver_files({grant.pattern.host for grant in self._allowlist.grants})

    def attach_namespace(self, namespace: NetworkNamespace) -> None:
        """Open the listeners and set up interception in `namespace`. Raises `SandboxError`."""
        self._sandbox_socket_factory = namespace.create_socket
        for port in (self._proxy_port, *self._published_ports, *self._get_forwarded_ports()):
            try:
                self._listeners[port] = open_listeners(port, self._sandbox_socket_factory)
            except OSError as error:
                self._close_listeners()
                reason = f"Port {port.destination.port} cannot be opened: {error.strerror}"
                remedy = (
                    "Stop the process using it, or publish another port"
                    if port in self._published_ports
                    else None
                )
                raise SandboxError(reason, remedy) from None
        with contextlib.suppress(OSError):  # an allowed localhost:53 takes precedence over DNS over TCP
            self._listeners[_RESOLVER_PORT] = open_listeners(_RESOLVER_PORT, self._sandbox_socket_factory)
        self._closed_port_monitor = ClosedPortMonitor(namespace)
        try:
            self._dns_socket = namespace.create_socket(socket.AF_INET, socket.SOCK_DGRAM)
            self._dns_socket.setblocking(False)
            self._dns_socket.bind(RESOLVER)
            self._interceptor = Interceptor(namespace, self._redirect_port)
        except OSError as error:  # the proxy still works, and the first lookup reports `error`
            self._interception_error = error

    async def start(self) -> None:
        import asyncio

        from acp_server.sandbox.network.policy import NetworkPolicy
        from acp_server.sandbox.network.server import GatewayServer

        audit, is_interactive = self._settings.audit_trail, self._settings.network == "ask"
        self._policy = NetworkPolicy(
            self._allowlist,
            audit,
            is_interactive,
            self._agent_hosts.telemetry_hosts,
            self._agent_hosts.startup_hosts,
        )
        self._server = GatewayServer(self._policy, self._env, self._sandbox_socket_factory)
        self._is_serving = True
        for port, listeners in self._listeners.items():
            self._server.start_accepting(listeners, port)
        self._server.dns.interception_error = self._interception_error
        if self._dns_socket:
            self._server.dns.serve_datagrams(self._dns_socket)
        if self._interceptor:
            self._server.serve_intercepted(self._interceptor)

        async def poll_state() -> None:
            while True:
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
                self._apply_allowlist()
                self._update_login_ports()
                self._policy.apply_allowlist()
                self._record_closed_ports()

        self._poll_task = asyncio.create_task(poll_state())

    async def open_session(self, session: Session) -> None:
        self._allowlist.open_session(session, session.workspace.roots)
        self._apply_allowlist()

    async def start_turn(self, turn: Turn) -> None:
        self._record_closed_ports()
        self._policy.start_turn(turn)
        self._apply_allowlist()

    async def end_turn(self, turn: Turn) -> None:
        self._record_closed_ports()
        await self._policy.end_turn(turn)

    def close_session(self, session: Session) -> None:
        self._allowlist.close_session(session)
        self._apply_allowlist()

    async def aclose(self) -> None:
        self._close_listeners()
        if self._closed_port_monitor:
            self._closed_port_monitor.close()
        receivers = [self._dns_socket] if self._dns_socket else []
        if self._interceptor:
            receivers += [self._interceptor.capture, *self._interceptor.listeners]
        if self._is_serving:
            self._is_serving = False
            self._poll_task.cancel()
            for receiver in receivers:
                self._server.stop_accepting(receiver)
            await self._server.aclose()
        self.close()

    def close(self) -> None:
        """Close the sockets. After `start`, call `aclose` first. Idempotent."""
        self._close_listeners()
        for resource in (self._closed_port_monitor, self._dns_socket, self._interceptor):
            if resource:
                resource.close()

    async def _handle_allow_command(self, session: Session, text: str) -> None:
        from acp_server.sandbox.network.allow_command import run_allow_command

        response = run_allow_command(self._allowlist, session, text)
        port_warnings = [
            f" Port {port.destination.port} is in use in the sandbox." for port in self._apply_allowlist()
        ]
        session.notifier.send_notice(response + "".join(port_warnings))

    def _get_forwarded_ports(self) -> list[GatewayPort]:
        """Exclude the reserved ports: one that is both forwarded and published would form a loop."""
        reserved_ports = [
            self._redirect_port,
            *(port.destination.port for port in (self._proxy_port, *self._published_ports)),
        ]
        return select_forwarded_ports((grant.pattern for grant in self._allowlist.grants), reserved_ports)

    def _apply_allowlist(self) -> list[GatewayPort]:
        """Update listeners and connections to match the allowlist. Return the ports that failed to open."""
        self._allowlist.refresh()
        if not self._is_serving or self._applied_grants is self._allowlist.grants:
            return []
        required_ports = self._get_forwarded_ports()
        for port in [
            port for port in self._listeners if port.kind == "forwarded" and port not in required_ports
        ]:
            self._close_port(port)
        self._server.abort_disallowed(self._allowlist.is_allowed_in_any_session)
        unavailable_ports = [port for port in required_ports if not self._open_port(port)]
        self._applied_grants = None if unavailable_ports else self._allowlist.grants
        return unavailable_ports

    def _update_login_ports(self) -> None:
        """Publish a login port only while the agent listens on it, since unsandboxed runs also need it."""
        forwarded_numbers = {port.destination.port for port in self._listeners if port.kind == "forwarded"}
        for port in self._login_ports:
            if port.destination.port not in forwarded_numbers and is_bound_in_sandbox(
                port, self._sandbox_socket_factory
            ):
                self._open_port(port)
            else:
                self._close_port(port)

    def _record_closed_ports(self) -> None:
        gateway_ports = {port.destination.port for port in (*self._listeners, *self._login_ports)}
        for number in self._closed_port_monitor.drain_host_ports() if self._closed_port_monitor else ():
            destination = Destination("localhost", number)
            if number not in gateway_ports and not self._allowlist.is_allowed_in_any_session(destination):
                self._policy.record_closed_port(destination)

    def _open_port(self, port: GatewayPort) -> bool:
        if port not in self._listeners:
            with contextlib.suppress(OSError):
                self._listeners[port] = open_listeners(port, self._sandbox_socket_factory)
                self._server.start_accepting(self._listeners[port], port)
        return port in self._listeners

    def _close_port(self, port: GatewayPort) -> None:
        for listener in self._listeners.pop(port, ()):
            if self._is_serving:
                self._server.stop_accepting(listener)
            listener.close()

    def _close_listeners(self) -> None:
        for port in list(self._listeners):
            self._close_port(port)


def _build_static_grants(settings: Settings, agent_hosts: AgentHosts) -> list[Grant]:
    grants = [Grant(HostPattern.parse(host), "--allow-host") for host in settings.allow_host]
    grants += [Grant(HostPattern.parse(host), "the agent's profile") for host in agent_hosts.hosts]
    for url in agent_hosts.base_urls:
        with contextlib.suppress(HostError):  # the agent reports an invalid URL itself
            grants.append(Grant(HostPattern.from_url(url), "the agent's base URL"))
    return grants
