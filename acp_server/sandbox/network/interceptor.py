"""Intercept the TCP connections that programs in the sandbox open without a proxy.

The client's SYN is held while the policy is checked and the server is dialled. So `connect` succeeds only if
the server was reached, and fails with ECONNREFUSED otherwise. No event loop is needed to set this up.
"""

import contextlib
import socket
from collections.abc import Iterator
from ipaddress import ip_address

from acp_server.hosts import Destination
from acp_server.sandbox.namespace import NetworkNamespace
from acp_server.sandbox.network import routing
from acp_server.sandbox.network.addresses import get_address_family
from acp_server.sandbox.network.packets import MAX_SYN_BYTES, Syn
from acp_server.sandbox.network.ports import GatewayPort, open_listeners
from acp_server.sandbox.network.socket_filter import JUMP_IF_EQUAL, LOAD_WORD, RETURN, attach_filter

_SOL_PACKET, _PACKET_IGNORE_OUTGOING = 263, 23
_SKF_AD_MARK = -0x1000 + 20
_SO_ORIGINAL_DST = 80
_SOCKADDR_BYTES = 28
_CAPTURE_BUFFER_BYTES = 1024 * 1024
_MAX_BATCH_SIZE = 64
_SYN_RETRY_COUNT = 40  # about an hour. By default, `connect` would wait only two minutes for the user


class Interceptor:
    def __init__(self, namespace: NetworkNamespace, listener_port: int) -> None:
        """Raises OSError if the kernel lacks a required feature."""
        self._injectors: dict[socket.AddressFamily, socket.socket] = {}
        with contextlib.ExitStack() as stack:
            self.port = GatewayPort("redirect", Destination("localhost", listener_port))
            self.listeners = [
                stack.enter_context(listener)
                for listener in open_listeners(self.port, namespace.create_socket)
            ]
            self.capture = stack.enter_context(
                namespace.create_socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(socket.ETH_P_ALL))
            )
            _configure_capture(self.capture)
            namespace.set_sysctl("ipv4/tcp_syn_retries", _SYN_RETRY_COUNT)  # applies to IPv6 too
            for family in (listener.family for listener in self.listeners):
                injector = namespace.create_socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW)
                self._injectors[family] = stack.enter_context(injector)
                injector.setblocking(False)
                # Names resolve to IPv4 addresses, so IPv6 is needed only for address literals.
                with contextlib.suppress(OSError) if family == socket.AF_INET6 else contextlib.nullcontext():
                    routing.install_redirect(namespace, family, listener_port)
            self._sockets = stack.pop_all()

    def read_syns(self) -> Iterator[Syn]:
        with contextlib.suppress(BlockingIOError):
            for _ in range(_MAX_BATCH_SIZE):
                if syn := Syn.parse(self.capture.recv(MAX_SYN_BYTES)):
                    yield syn

    def release(self, syn: Syn) -> None:
        """Let the handshake complete. The connection then arrives at one of `listeners`."""
        self._inject(syn.encode(), syn.destination.host, routing.RELEASED_MARK)

    def reject(self, syn: Syn) -> None:
        self._inject(syn.encode_reset(), syn.source.host, 0)

    def close(self) -> None:
        self._sockets.close()

    def _inject(self, packet: bytes, address: str, mark: int) -> None:
        injector = self._injectors[get_address_family(address)]
        with contextlib.suppress(OSError):  # equivalent to packet loss: the client retransmits its SYN
            injector.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            injector.sendto(packet, (address, 0))


def get_original_destination(client: socket.socket) -> Destination:
    """Return the address and port that `client` connected to before the redirect. Raises OSError."""
    is_ipv4 = client.family == socket.AF_INET
    level = socket.IPPROTO_IP if is_ipv4 else socket.IPPROTO_IPV6
    sockaddr = client.getsockopt(level, _SO_ORIGINAL_DST, _SOCKADDR_BYTES)
    address = ip_address(sockaddr[4:8] if is_ipv4 else sockaddr[8:24])
    return Destination(str(address), int.from_bytes(sockaddr[2:4]))


def _configure_capture(capture: socket.socket) -> None:
    attach_filter(
        capture,
        [
            (LOAD_WORD, 0, 0, _SKF_AD_MARK),
            (JUMP_IF_EQUAL, 0, 1, routing.HELD_MARK),
            (RETURN, 0, 0, MAX_SYN_BYTES),
            (RETURN, 0, 0, 0),
        ],
    )
    capture.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)  # loopback shows each packet twice
    capture.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _CAPTURE_BUFFER_BYTES)
    capture.setblocking(False)
