"""The interface through which the network proxy accesses a running sandbox."""

import socket
from typing import Protocol


class NetworkNamespace(Protocol):
    """The sandbox's network namespace, which has only a loopback interface."""

    def create_socket(
        self, family: int = socket.AF_INET, socket_type: int = socket.SOCK_STREAM, protocol: int = 0
    ) -> socket.socket:
        """Create a socket in that namespace. Raises OSError.

        It can be called from any thread, and waits for one round trip to another process.
        """

    def set_sysctl(self, name: str, value: int) -> None:
        """Set the parameter `name`, a path relative to /proc/sys/net, in that namespace. Raises OSError."""
