"""A server and two clients that generate traffic through a sandbox's proxy.

traffic.py serve             print the listening port, and send each client the byte count that it requests
traffic.py fetch PORT        for each byte count on stdin, fetch it through a new tunnel; print the duration
traffic.py download PORT     download indefinitely, after printing a notification on stdout
"""

import base64
import os
import socket
import socketserver
import sys
import time
from urllib.parse import unquote, urlsplit

BUFFER = memoryview(bytearray(1024 * 1024))


def serve():
    def send(connection, *_):
        remaining_bytes = int(connection.recv(64))
        while remaining_bytes > 0:
            remaining_bytes -= connection.send(BUFFER[:remaining_bytes])

    with socketserver.TCPServer(("127.0.0.1", 0), send) as server:
        server.handle_error = lambda *_: None  # clients are killed when their case ends
        print(server.server_address[1], flush=True)
        server.serve_forever()


def make_fetcher(port):
    proxy = urlsplit(os.environ["HTTPS_PROXY"])
    credentials = base64.b64encode(unquote(f"{proxy.username}:{proxy.password}").encode()).decode()
    auth_header = f"Proxy-Authorization: Basic {credentials}\r\n" if proxy.username else ""
    request = f"CONNECT 127.0.0.1:{port} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n{auth_header}\r\n".encode()

    def fetch(size):
        started = time.perf_counter()
        with socket.socket() as tunnel:
            tunnel.connect(("127.0.0.1", proxy.port))
            tunnel.sendall(request)
            if b" 200 " not in (response := tunnel.recv(4096))[:13]:
                raise ConnectionError(response)
            tunnel.sendall(b"%d" % size)
            while size > 0:
                if not (received_bytes := tunnel.recv_into(BUFFER)):
                    raise ConnectionError(f"connection closed with {size} bytes remaining")
                size -= received_bytes
            return time.perf_counter() - started

    return fetch


def time_fetches(port):
    fetch = make_fetcher(port)
    for line in sys.stdin:
        print(fetch(int(line)), flush=True)


def download(port):
    fetch = make_fetcher(port)
    fetch(1)
    print('{"jsonrpc":"2.0","method":"_downloading"}', flush=True)
    fetch(2**60)


if __name__ == "__main__":
    {"serve": serve, "fetch": time_fetches, "download": download}[sys.argv[1]](*sys.argv[2:])
