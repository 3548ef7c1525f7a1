"""The system paths that every agent can read, and the substitutes that they need in the sandbox."""

import glob
import os
import pwd
import re
from collections.abc import Iterator, Mapping

from acp_server.sandbox.plan import Mount, MountType
from acp_server.sandbox.read_only_binds import ReadOnlyBinds

_BASE_PATHS = "/bin /etc /gnu/store /lib /lib32 /lib64 /libx32 /nix/store /sbin /sys /usr"
_EXTRA_PATHS = """
    /etc/resolv.conf /etc/localtime /opt /snap /nix/var/nix/profiles /run/current-system /run/opengl-driver
    /var/cache/fontconfig /var/lib/ca-certificates /var/lib/dpkg /var/lib/gems
"""
# Only root could open these anyway.
_ROOT_ONLY_SECRETS = ("/etc/shadow*", "/etc/gshadow*", "/etc/ssh/ssh_host_*_key", "/etc/ssl/private")
_SSH_CONFIG = "/etc/ssh/ssh_config"


def build_system_plan() -> dict[str, Mount]:
    """Return the minimum mounts needed to start a shell."""
    return {
        path: Mount(MountType.SYMLINK if os.path.islink(path) else MountType.READ, reason="the system")
        for path in _BASE_PATHS.split()
        if os.path.exists(path)
    }


def expose_system_paths(binds: ReadOnlyBinds) -> None:
    for path in _EXTRA_PATHS.split():
        binds.expose(path, "the system")


def list_system_secrets() -> list[str]:
    return (
        [path for pattern in _ROOT_ONLY_SECRETS for path in glob.glob(pattern)] if os.geteuid() == 0 else []
    )


def list_opt_env_files() -> list[str]:
    """Projects are often deployed in /opt. The other system directories are too large to scan."""
    return glob.glob("/opt/*/.env*")


def create_system_copies(
    output_directory: str, resolver_files: Mapping[str, bytes] | None = None
) -> dict[str, Mount]:
    """Write substitutes for system files to `output_directory`, and return their mounts."""
    copies = {}
    files = [*_iter_ssh_includes(_SSH_CONFIG, set()), *_iter_passwd_replacement()]
    for path, content in (resolver_files or {}).items():
        if os.path.isfile(path):
            files.append((os.path.realpath(path), content, "selects the sandbox's resolver"))
    for index, (path, content, reason) in enumerate(files):
        with open(copy_path := f"{output_directory}/system-{index}", "wb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(content)
        copies[path] = Mount(MountType.READ, copy_path, reason)
    return copies


def read_socket_names(pid: int | str) -> set[str]:
    """Return the addresses of the Unix sockets in the network namespace of `pid`."""
    with open(f"/proc/{pid}/net/unix", "rb") as file:
        return set(map(os.fsdecode, re.findall(rb"(?m)^\S+(?: +\S+){6} (.+)$", file.read())))


def list_host_sockets() -> set[str]:
    """Return the paths on which host processes listen. A read-only mount does not block a connection."""
    return {
        os.path.realpath(name)
        for name in read_socket_names("self")
        if name[0] == "/" and os.path.exists(name)
    }


def list_remote_mounts() -> list[str]:
    """Return the mount points of network and FUSE file systems, which are too slow to scan."""
    with open("/proc/self/mounts", "rb") as file:
        mount_points = re.findall(
            rb"(?m)^\S+ (\S+) (?:fuse\.\S+|fuse|nfs4?|cifs|smb3|9p|ceph|autofs) ", file.read()
        )
    return [
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), path))
        for path in mount_points
    ]


def _iter_ssh_includes(config: str, seen: set[str]) -> Iterator[tuple[str, bytes, str]]:
    """ssh rejects an included file unless root or the user owns it, and root is nobody in the sandbox."""
    for patterns in re.findall(rb"(?im)^\s*include[\s=]+(.*)$", _read_file(config)):
        for pattern in os.fsdecode(patterns).replace('"', "").split():
            for path in map(os.path.realpath, glob.glob(os.path.join(os.path.dirname(_SSH_CONFIG), pattern))):
                if path not in seen and os.path.isfile(path) and os.stat(path).st_uid != os.geteuid():
                    seen.add(path)
                    yield path, _read_file(path), "a copy that ssh accepts"
                    yield from _iter_ssh_includes(path, seen)


def _iter_passwd_replacement() -> Iterator[tuple[str, bytes, str]]:
    """Add the user to /etc/passwd if the account is from a directory service.

    That service's socket is absent in the sandbox, and ssh and Node need the entry.
    """
    accounts = _read_file("/etc/passwd")
    if f":{os.geteuid()}:".encode() not in re.findall(rb"(?m)^[^:]*:[^:]*(:\d+:)", accounts):
        try:
            entry = ":".join(map(str, pwd.getpwuid(os.geteuid())))
        except KeyError:
            return
        yield os.path.realpath("/etc/passwd"), accounts + os.fsencode(f"{entry}\n"), "with your account"


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
