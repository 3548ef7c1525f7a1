"""Serve the stub resolver over UDP and TCP."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from acp_server.sandbox.network import limits
from acp_server.sandbox.network.resolver import NameTable, build_response

_MAX_QUERY_BYTES = 4096
_LENGTH_BYTES = 2  # the prefix of each message over TCP (RFC 1035, 4.2.2)


class DnsServer:
    def __init__(self, names: NameTable, notify_user: Callable[[str], None]) -> None:
        self.interception_error: OSError | None = None  # if set, synthetic addresses are unreachable
        self._names, self._notify_user = names, notify_user

    def serve_datagrams(self, receiver: socket.socket) -> None:
        asyncio.get_running_loop().add_reader(receiver.fileno(), self._handle_datagram, receiver)

    async def serve_stream(self, client: socket.socket) -> None:
        """Raises OSError, which includes TimeoutError for an idle client."""
        loop, buffer = asyncio.get_running_loop(), b""
        while True:
            async with asyncio.timeout(limits.HEAD_TIMEOUT_SECONDS):
                while len(buffer) < (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
                    if not (data := await loop.sock_recv(client, _MAX_QUERY_BYTES)):
                        return
                    buffer += data
                query, buffer = buffer[_LENGTH_BYTES:end], buffer[end:]
                if not (response := self._handle_query(query)):
                    return
                await loop.sock_sendall(client, len(response).to_bytes(_LENGTH_BYTES) + response)
            await asyncio.sleep(0)  # pipelined queries must not starve other tasks

    def _handle_datagram(self, receiver: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the client retries
            query, client_address = receiver.recvfrom(_MAX_QUERY_BYTES)
            if response := self._handle_query(query):
                receiver.sendto(response, client_address)

    def _handle_query(self, query: bytes) -> bytes | None:
        if not self.interception_error:
            return build_response(query, self._names)
        self._notify_user(
            "A program that ignores proxy variables could not resolve a host name: redirecting connections "
            f"in the sandbox failed ({self.interception_error.strerror}). Load the kernel modules with "
            "`sudo modprobe -a af_packet nft_chain_nat nft_ct nft_redir` and restart the agent, "
            "or start acp-server with `--network open`."
        )
        return build_response(query, None)
