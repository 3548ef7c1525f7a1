"""The mounter: a helper process that changes a running sandbox on requests from `mounter_client.py`.

Only a single-threaded process can enter a user namespace, and it cannot return. The mounter enters the
sandbox's user namespace, where it may mount. It stays outside the PID namespace, so the agent cannot see or
signal it. It exits when its socket closes.
"""

import marshal
import os
import resource
import socket
import sys
from typing import Any

from acp_server.fs.descriptors import closing
from acp_server.sandbox.mount_operations import MountOperations
from acp_server.sandbox.mount_table import MountTable
from acp_server.sandbox.plan import Mount, MountOrigin, MountPlan, MountType

LENGTH_BYTES = 4


def encode_plan(plan: MountPlan) -> dict[str, Any]:
    """Replace the enums, the first and last fields of a `Mount`, with values that `marshal` supports."""
    return {path: (mount.kind.value, *mount[1:-1], mount.origin.value) for path, mount in plan.items()}


def _decode_plan(plan: dict[str, Any]) -> MountPlan:
    return {
        path: Mount(MountType(kind), *fields)._replace(origin=MountOrigin(origin))
        for path, (kind, *fields, origin) in plan.items()
    }


def main() -> None:
    """Respond to each request on stdin with None, or with the (errno, strerror, filename) of an error."""
    os.umask(0o022)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # each mount takes two descriptors
    # Inside the sandbox, an import could run the agent's code with this process's privileges, so this
    # import is the last.
    import array  # noqa: F401 (socket.send_fds imports it)

    sys.meta_path.clear()
    proc_fd = os.open("/proc", os.O_PATH)  # the sandbox's own /proc may be read-only
    channel = socket.socket(fileno=0)
    while length := int.from_bytes(channel.recv(LENGTH_BYTES, socket.MSG_WAITALL)):
        created_sockets: list[socket.socket] = []
        failure = None
        try:
            match marshal.loads(channel.recv(length, socket.MSG_WAITALL)):
                case "enter", pid, has_private_network, base_plan:
                    table = MountTable(MountOperations(pid, has_private_network), _decode_plan(base_plan))
                case "apply", plan:
                    table.apply_plan(_decode_plan(plan))
                case "cover", path:
                    table.mask_path(path)
                case "folder", path:
                    table.make_directory(path)
                case "socket", family, socket_type, protocol:
                    created_sockets.append(socket.socket(family, socket_type, protocol))
                case "sysctl", name, value:
                    with closing(os.open(f"sys/net/{name}", os.O_WRONLY, dir_fd=proc_fd)) as fd:
                        os.write(fd, b"%d" % value)
        except OSError as error:
            failure = error.errno, error.strerror, error.filename
        socket.send_fds(
            channel, [marshal.dumps(failure)], [created_socket.fileno() for created_socket in created_sockets]
        )
        for created_socket in created_sockets:
            created_socket.close()
    os._exit(0)
