"""Accept connections on the gateway's ports, and enforce the connection limit."""

import asyncio
import contextlib
import functools
import resource
import socket
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING

from acp_server.hosts import Destination
from acp_server.sandbox.network import limits
from acp_server.sandbox.network.connector import (
    ConnectionPolicy,
    configure_socket,
    open_connection,
    record_outcome,
    resolve_and_authorize,
)
from acp_server.sandbox.network.dns_server import DnsServer
from acp_server.sandbox.network.errors import ProxyError
from acp_server.sandbox.network.forwarder import SocketForwarder, reset_on_close
from acp_server.sandbox.network.interceptor import Interceptor, get_original_destination
from acp_server.sandbox.network.packets import Syn
from acp_server.sandbox.network.ports import GatewayPort, SocketFactory
from acp_server.sandbox.network.resolver import NameTable

if TYPE_CHECKING:
    from acp_server.sandbox.network.proxy import HttpProxy

type _ConnectionKey = socket.socket | bytes  # an accepted client, or the `connection_id` of a SYN

_ACCEPT_RETRY_SECONDS = 0.1
_FD_LIMIT = 16384  # at the default 1,024, connections could exhaust the descriptors that history needs
_CONNECTION_LIMIT_ERROR = ProxyError(
    503, f"The sandbox already has {limits.MAX_CONNECTIONS} connections open"
)


class GatewayServer:
    def __init__(
        self, policy: ConnectionPolicy, env: Mapping[str, str], sandbox_socket_factory: SocketFactory
    ) -> None:
        """`env` configures the user's upstream proxies."""
        self._loop = asyncio.get_running_loop()
        self._policy, self._env, self._sandbox_socket_factory = policy, env, sandbox_socket_factory
        self._forwarder = SocketForwarder()
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, _FD_LIMIT)), hard_limit))
        self._connections: dict[_ConnectionKey, asyncio.Task[None]] = {}
        self._destinations: dict[_ConnectionKey, Destination] = {}
        self._names = NameTable()
        self.dns = DnsServer(self._names, policy.notify_user)
        self._handshakes: dict[asyncio.Future[socket.socket], Destination] = {}  # oldest first

    def start_accepting(self, listeners: list[socket.socket], port: GatewayPort) -> None:
        for listener in listeners:
            if listener.fileno() >= 0:
                self._loop.add_reader(listener.fileno(), self._accept_connection, listener, port)

    def stop_accepting(self, listener: socket.socket) -> None:
        self._loop.remove_reader(listener.fileno())

    def serve_intercepted(self, interceptor: Interceptor) -> None:
        self.start_accepting(interceptor.listeners, interceptor.port)
        self._loop.add_reader(interceptor.capture.fileno(), self._handle_syns, interceptor)

    def abort_disallowed(self, is_allowed: Callable[[Destination], object]) -> None:
        for key, destination in self._destinations.items():
            if not is_allowed(destination):
                self._connections[key].cancel()

    async def aclose(self) -> None:
        """Cancel all connections. Call `stop_accepting` for every listener first."""
        for task in self._connections.values():
            task.cancel()
        await asyncio.gather(*self._connections.values(), return_exceptions=True)
        self._forwarder.close()

    @functools.cached_property
    def _proxy(self) -> HttpProxy:
        """Imported on the first connection, since many commands make none."""
        from acp_server.sandbox.network.proxy import HttpProxy
        from acp_server.sandbox.network.upstream import UpstreamConnector

        return HttpProxy(self._policy, UpstreamConnector(self._env), self._forwarder, self._names)

    def _accept_connection(self, listener: socket.socket, port: GatewayPort) -> None:
        try:
            client = configure_socket(listener.accept()[0])
        except BlockingIOError, ConnectionError:
            return
        except OSError:  # descriptors are exhausted, and the listener stays readable
            self.stop_accepting(listener)
            self._loop.call_later(_ACCEPT_RETRY_SECONDS, self.start_accepting, [listener], port)
            return
        if port.kind == "redirect":
            self._complete_handshake(client)
        elif self._reserve_capacity():
            self._start_task(client, self._serve_connection(client, port)).add_done_callback(
                lambda _: client.close()
            )
        else:
            with client, contextlib.suppress(OSError):
                client.send(_CONNECTION_LIMIT_ERROR.encode_response() if port.kind == "proxy" else b"")

    def _reserve_capacity(self) -> bool:
        """Return whether another connection fits in `MAX_CONNECTIONS`. If not, notify the user."""
        if len(self._connections) < limits.MAX_CONNECTIONS or self._forwarder.evict_half_closed():
            return True
        self._policy.notify_user(f"Refused a connection: the agent had {limits.MAX_CONNECTIONS} open.")
        return False

    def _start_task(self, key: _ConnectionKey, handler: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = self._connections[key] = self._loop.create_task(handler)
        task.add_done_callback(lambda _: self._remove_connection(key))
        return task

    async def _serve_connection(self, client: socket.socket, port: GatewayPort) -> None:
        with contextlib.suppress(OSError, ProxyError):
            if port.kind == "proxy":
                await self._proxy.serve(client, functools.partial(self._destinations.__setitem__, client))
                return
            if port.kind == "resolver":
                await self.dns.serve_stream(client)
                return
            if port.kind == "published":
                server = await open_connection(port.destination, port.addresses, self._sandbox_socket_factory)
            else:
                with record_outcome(port.destination, self._policy):
                    addresses = await resolve_and_authorize(port.destination, self._policy)
                    server = await open_connection(port.destination, addresses)
                self._destinations[client] = port.destination
            with server:
                await self._forwarder.forward_bidirectionally(client, server)

    def _handle_syns(self, interceptor: Interceptor) -> None:
        for syn in interceptor.read_syns():
            if syn.connection_id in self._connections:  # a retransmission
                continue
            if self._reserve_capacity():
                self._start_task(syn.connection_id, self._serve_syn(interceptor, syn))
            else:
                interceptor.reject(syn)

    async def _serve_syn(self, interceptor: Interceptor, syn: Syn) -> None:
        async def accept_client() -> socket.socket:
            handshake: asyncio.Future[socket.socket] = self._loop.create_future()
            self._handshakes[handshake] = syn.destination
            try:
                interceptor.release(syn)
                return await asyncio.wait_for(handshake, limits.HANDSHAKE_TIMEOUT_SECONDS)
            finally:
                del self._handshakes[handshake]

        on_allowed = functools.partial(self._destinations.__setitem__, syn.connection_id)
        try:
            await self._proxy.serve_intercepted(syn.destination, accept_client, on_allowed)
        except ProxyError:
            interceptor.reject(syn)
        except OSError:  # a client that is still connecting retransmits its SYN
            pass

    def _complete_handshake(self, client: socket.socket) -> None:
        """Match `client` by its destination alone, since NAT may have changed its source port."""
        with contextlib.suppress(OSError):
            destination = get_original_destination(client)
            for handshake, expected_destination in self._handshakes.items():
                if expected_destination == destination and not handshake.done():
                    handshake.set_result(client)
                    return
        reset_on_close(client)
        client.close()

    def _remove_connection(self, key: _ConnectionKey) -> None:
        del self._connections[key]
        self._destinations.pop(key, None)
