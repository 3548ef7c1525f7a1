"""The files in /etc that direct name lookups in the sandbox to the stub resolver."""

import contextlib
import os
import re
from collections.abc import Container

from acp_server.hosts import Destination

RESOLVER = Destination("127.0.0.1", 53)  # also the default of a system that has no resolv.conf

_HOSTS_PATH, _NSSWITCH_PATH = "/etc/hosts", "/etc/nsswitch.conf"
_LOOPBACK_ENTRY = re.compile(r"(?m)^[ \t]*(127\.[0-9.]+|::1)[ \t]([^#\n]*)")


def build_resolver_files(allowed_hosts: Container[str]) -> dict[str, bytes]:
    """Return the content by path. The machine's own files apply outside, when an allowed name is resolved."""
    # Without ndots:0, a short name would get the domain of the machine's host name appended.
    files = {"/etc/resolv.conf": f"nameserver {RESOLVER.host}\noptions ndots:0\n".encode()}
    with contextlib.suppress(OSError), open(_HOSTS_PATH, "rb") as file:
        files[_HOSTS_PATH] = os.fsencode(_filter_hosts(os.fsdecode(file.read()), allowed_hosts))
    # Modules such as mdns4_minimal and resolve can end a lookup before it reaches DNS.
    with contextlib.suppress(OSError), open(_NSSWITCH_PATH, "rb") as file:
        files[_NSSWITCH_PATH] = re.sub(rb"(?m)^[ \t]*hosts[ \t]*:.*$", b"hosts: files dns", file.read())
    return files


def _filter_hosts(text: str, allowed_hosts: Container[str]) -> str:
    """Retain the aliases of loopback, which name the agent's own servers, unless they are `allowed_hosts`."""
    entries: list[tuple[str, str]] = _LOOPBACK_ENTRY.findall(text)
    # Programs bind to the machine's host name, which the replaced NSS modules may have resolved.
    if (host_name := os.uname().nodename) not in (name for _, names in entries for name in names.split()):
        entries.append(("127.0.0.1", host_name))
    lines = []
    for address, names in entries:
        if aliases := [
            name for name in names.split() if name == "localhost" or name.lower() not in allowed_hosts
        ]:
            lines.append(f"{address} {' '.join(aliases)}\n")
    return "".join(lines)
