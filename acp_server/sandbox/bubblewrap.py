"""Run bubblewrap, which creates the namespaces and mounts the system directories.

The mounter creates all other mounts while the agent waits at a `StartBarrier`, with the same code that
updates them later.
"""

import os
import shutil
import socket
import struct
import subprocess
from collections.abc import Callable, Sequence

from acp_server.fs.errors import quote
from acp_server.sandbox import seccomp
from acp_server.sandbox.errors import SandboxError
from acp_server.sandbox.mount_operations import STAGING_DIRECTORY
from acp_server.sandbox.plan import MountPlan, MountType

_TIMEOUT_SECONDS = 10
_UCRED = struct.Struct("iII")  # PID, UID and GID
_APPARMOR_SYSCTL = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"


def find_bwrap(is_unsafe: Callable[[str], bool]) -> str:
    """Return the first bwrap on PATH for which `is_unsafe` rejects neither directory nor real path."""
    for directory in filter(os.path.isabs, os.get_exec_path()):
        if candidate := shutil.which("bwrap", path=directory):
            program = os.path.realpath(candidate)
            if not any(map(is_unsafe, (os.path.normpath(directory), os.path.realpath(directory), program))):
                return program
    raise SandboxError(
        "The sandbox needs bubblewrap, and PATH has no bwrap outside the directories that agents can write",
        "Install it with the system's package manager, as in: apt install bubblewrap",
    )


def build_command_line(
    bwrap: str, system_mounts: MountPlan, has_private_network: bool, filter_fd: int, command: Sequence[str]
) -> list[str]:
    """The caller must start the command in a new session, or the agent could inject terminal input."""
    return [
        bwrap,
        *_build_arguments(system_mounts, has_private_network),
        "--seccomp",
        str(filter_fd),
        "--",
        *command,
    ]


class StartBarrier:
    """Delays the agent: a shell in the sandbox sends a line, and executes the agent after `release`."""

    def __init__(self) -> None:
        self._host_socket, self.sandbox_socket = socket.socketpair()
        self._host_socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._host_socket.settimeout(_TIMEOUT_SECONDS)

    def wrap_command(self, fd: int, cwd: str, command: Sequence[str]) -> list[str]:
        wait_script = f"echo >&{fd} && read -r _ <&{fd}"
        script = f'{wait_script} && cd -- "$1" && shift && unset OLDPWD && exec "$@" {fd}>&-'
        return ["/bin/sh", "-c", script, "acp-server", cwd, *command]

    def wait_for_shell(self) -> int | None:
        """Return the shell's PID, or None if bubblewrap failed."""
        self.sandbox_socket.close()
        try:
            line, ancillary_data, _, _ = self._host_socket.recvmsg(1, socket.CMSG_SPACE(_UCRED.size))
        except TimeoutError:
            return None
        return _UCRED.unpack(ancillary_data[0][2])[0] if line else None

    def release(self) -> None:
        self._host_socket.sendall(b"\n")

    def close(self) -> None:
        self.sandbox_socket.close()
        self._host_socket.close()


def diagnose_failure(bwrap: str, system_mounts: MountPlan, has_private_network: bool) -> SandboxError:
    """Start an empty sandbox to capture bubblewrap's error message."""
    try:
        with seccomp.open_filter() as seccomp_filter:
            result = subprocess.run(
                build_command_line(
                    bwrap, system_mounts, has_private_network, seccomp_filter.fileno(), ["/bin/sh", "-c", ":"]
                ),
                pass_fds=[seccomp_filter.fileno()],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                env={"LC_ALL": "C"},
                timeout=_TIMEOUT_SECONDS,
            )
    except subprocess.TimeoutExpired:
        return SandboxError(f"{quote(bwrap)} hangs", "Check for an unresponsive network mount")
    return parse_bwrap_error(
        result.stderr.strip() or f"exit status {result.returncode}", _is_sysctl_enabled(_APPARMOR_SYSCTL)
    )


def parse_bwrap_error(stderr: str, apparmor_restricts: bool) -> SandboxError:
    detail = f"(bwrap reported {quote(stderr)})"
    if "Unknown option" in stderr:
        return SandboxError(f"This bubblewrap is too old {detail}", "Install version 0.6.1 or newer")
    if "mount proc" in stderr:
        return SandboxError(
            f"This container masks parts of /proc, so the sandbox cannot have a /proc of its own {detail}",
            "Start it with --security-opt systempaths=unconfined (Docker) or unmask=ALL (Podman)",
        )
    is_namespace_denied = any(
        marker in stderr for marker in ("namespace", "uid map", "RTM_NEWADDR", "make / slave")
    )
    if is_namespace_denied and apparmor_restricts:
        return SandboxError(
            f"AppArmor denies bubblewrap user namespaces, which is the default since Ubuntu 24.04 {detail}",
            "As root, put 'abi <abi/4.0>, profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }' "
            "in /etc/apparmor.d/bwrap, and run: apparmor_parser -r /etc/apparmor.d/bwrap",
        )
    if is_namespace_denied:
        return SandboxError(
            f"This system does not let you create user namespaces, which the sandbox needs {detail}",
            "Raise the sysctls user.max_user_namespaces and kernel.unprivileged_userns_clone, or start the "
            "container with --security-opt seccomp=unconfined --security-opt apparmor=unconfined",
        )
    return SandboxError(f"Sandbox creation failed {detail}", "Fix the reported error")


def _is_sysctl_enabled(path: str) -> bool:
    try:
        with open(path) as file:
            return file.read().strip() == "1"
    except OSError:
        return False


def _build_arguments(system_mounts: MountPlan, has_private_network: bool) -> list[str]:
    """--die-with-parent is omitted, so that the agent can exit cleanly on SIGTERM to the group."""
    arguments = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL"]
    if has_private_network:
        arguments.append("--unshare-net")
    for path, mount in system_mounts.items():
        arguments += (
            ["--symlink", os.readlink(path), path]
            if mount.kind is MountType.SYMLINK
            else ["--ro-bind", path, path]
        )
    arguments += ["--dev", "/dev", "--perms", "0000", "--tmpfs", STAGING_DIRECTORY, "--proc", "/proc"]
    if os.geteuid() == 0:  # root owns /proc/sys, and needs no capability to write there
        arguments += ["--remount-ro", "/proc"]
    for directory in ("/tmp", "/var/tmp"):
        arguments += ["--perms", "1777", "--tmpfs", directory]
    return [*arguments, "--chdir", "/"]
