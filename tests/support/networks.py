"""A test network in a private namespace: a fake DNS resolver, and TCP and HTTP servers."""

import contextlib
import functools
import http.server
import os
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from ipaddress import ip_address
from pathlib import Path

PUBLIC_ADDRESS = "203.0.113.7"  # reserved for documentation
PRIVATE_ADDRESS = "10.1.2.3"
LOCAL_ADDRESS = "198.51.100.1"  # public, and one of this machine's
UNROUTED_ADDRESS = "192.0.2.9"
IP = shutil.which("ip", path=f"{os.defpath}:/usr/sbin:/sbin") or "ip"

# A separate routing table delivers these non-local addresses to the test servers.
_ROUTES = f"""link set lo up
address add {LOCAL_ADDRESS}/32 dev lo
rule add to {PUBLIC_ADDRESS} lookup 100
rule add to {PRIVATE_ADDRESS} lookup 100
route add local default dev lo src {LOCAL_ADDRESS} table 100
"""


class Network(contextlib.ExitStack):
    """`__enter__` permanently moves this process into a network namespace that has only loopback."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.names = {}  # name to addresses, or to a callable; the default is PUBLIC_ADDRESS
        self.silent_names = set()  # queries for these get no response
        self.lookups = []

    def __enter__(self):
        self.directory.mkdir(exist_ok=True)
        _unshare()
        subprocess.run([IP, "-batch", "-"], input=_ROUTES.encode(), check=True)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        for name, text in {"resolv.conf": "nameserver 127.0.0.1\n", "nsswitch.conf": "hosts: dns\n"}.items():
            (self.directory / name).write_text(text)
            subprocess.run(["mount", "--bind", self.directory / name, f"/etc/{name}"], check=True)
        self._serve(socketserver.UDPServer(("127.0.0.1", 53), self._respond_to_query))
        return self

    def replace_etc(self):
        """Replace /etc, for this process, with a directory of writable copies. Returns its path."""
        copy = self.directory / "etc"
        copy.mkdir()
        for name in ("passwd", "group", "ld.so.cache", "resolv.conf"):
            shutil.copy(f"/etc/{name}", copy)
        subprocess.run(["mount", "--bind", copy, "/etc"], check=True)
        return copy

    def serve_tcp(self, port, handle, address="0.0.0.0"):
        """Call `handle(connection)` in a thread, for each connection."""
        self._serve(_ThreadedServer((address, port), lambda connection, *_: handle(connection)))

    def serve_echo(self, port, address="0.0.0.0"):
        """Return a list that receives the local address of each connection."""
        local_addresses = []

        def handle(connection):
            local_addresses.append(connection.getsockname()[0])
            while data := connection.recv(65536):
                connection.sendall(data)

        self.serve_tcp(port, handle, address)
        return local_addresses

    def serve_http(self, port, files, tls=False, address="0.0.0.0"):
        """Serve `files`, a directory or a dict of texts by path."""
        if isinstance(files, dict):
            texts, files = files, self.directory / f"web-{port}"
            for name, text in texts.items():
                (files / name).parent.mkdir(parents=True, exist_ok=True)
                (files / name).write_bytes(text.encode() if isinstance(text, str) else text)
        server = _ThreadedServer((address, port), functools.partial(_FileHandler, directory=files))
        if tls:
            server.socket = self.tls.wrap_socket(server.socket, server_side=True)
        self._serve(server)

    @functools.cached_property
    def authority(self):
        """The CA certificate for every name under `example.test`."""
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"
        for arguments in (
            "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
            "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
            "-addext subjectAltName=DNS:*.example.test -addext basicConstraints=CA:FALSE",
        ):
            subprocess.run(
                f"{command} {arguments}".split(), cwd=self.directory, capture_output=True, check=True
            )
        return self.directory / "ca.pem"

    @functools.cached_property
    def tls(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.authority.with_name("server.pem"), self.directory / "server.key")
        return context

    def _serve(self, server):
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def _respond_to_query(self, request, client, _server):
        (query, sender), labels, offset = request, [], 12
        while length := query[offset]:
            labels.append(query[offset + 1 : offset + 1 + length].decode())
            offset += 1 + length
        name, kind = ".".join(labels), query[offset + 1 : offset + 3]
        version = 4 if kind == b"\0\1" else 6
        if version == 4:
            self.lookups.append(name)
        if name in self.silent_names:
            return
        configured = self.names.get(name, [PUBLIC_ADDRESS])
        addresses = map(
            ip_address, (configured() if version == 4 else []) if callable(configured) else configured
        )
        packed_addresses = [address.packed for address in addresses if address.version == version]
        answers = [
            b"\xc0\x0c" + kind + b"\0\1\0\0\0\0\0" + bytes([len(packed)]) + packed
            for packed in packed_addresses
        ]
        counts = b"\0\1\0" + bytes([len(answers)]) + b"\0\0\0\0"
        sender.sendto(query[:2] + b"\x81\x80" + counts + query[12 : offset + 5] + b"".join(answers), client)


class _ThreadedServer(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address, handler):
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, handler)

    def server_bind(self):
        self.socket.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)  # to answer from those addresses
        super().server_bind()


class _FileHandler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"


def _unshare():
    user, group = os.geteuid(), os.getegid()
    os.unshare(os.CLONE_NEWNS | os.CLONE_NEWNET | (os.CLONE_NEWUSER if user else 0))
    if user:
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
