"""The stub agent of a host-mode replay.

It passes its stdin and stdout to the replay over the Unix socket SOCKET, and exits when that closes.

    stub_agent.py SOCKET
"""

import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(sys.argv[1])
        socket.send_fds(connection, [b"!"], [0, 1])
        connection.recv(1)
