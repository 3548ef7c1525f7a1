"""The supervisor: the agent's parent, which ensures that no agent process outlives acp-server.

It runs as a script in its own session, so that it survives a SIGKILL to acp-server's process group. Its stdin
is a socket, on which `SupervisorClient` sends the agent's command, environment and descriptors. When the
other end closes, for any reason, it terminates the agent. Before exiting, it writes a report to the socket:
"exit STATUS", or "error CAUSE" if the agent never started.
"""

import fcntl
import marshal
import os
import select
import signal
import socket
import sys
import time

_GRACE_SECONDS = 1.0  # between SIGTERM and SIGKILL
_PR_SET_CHILD_SUBREAPER = 36
_LENGTH_BYTES = 4
_MAX_DESCRIPTORS = 200


def main(channel: socket.socket) -> str:
    _become_subreaper()
    length, received_fds, _, _ = socket.recv_fds(channel, _LENGTH_BYTES, _MAX_DESCRIPTORS)
    command, env, target_fds = marshal.loads(channel.recv(int.from_bytes(length), socket.MSG_WAITALL))
    signal_fd = _open_signal_pipe()
    try:
        agent_pid = _spawn_agent(command, env, dict(zip(target_fds, received_fds, strict=True)))
    except (OSError, ValueError) as error:
        return f"error {os.fsdecode(command[0])!r} could not be run: {getattr(error, 'strerror', error)}"
    os.dup2(1, 2)  # close acp-server's stderr, whose reader waits for all writers to close it

    statuses: dict[int, int] = {}
    while agent_pid not in statuses:
        if channel.fileno() in select.select([channel.fileno(), signal_fd], [], [])[0]:
            break
        if set(os.read(signal_fd, 4096)) != {signal.SIGCHLD}:
            break
        _reap_children(agent_pid, statuses)

    deadline = time.monotonic() + _GRACE_SECONDS
    # On Linux, no child means no descendant.
    if sys.platform != "linux" or _reap_children(agent_pid, statuses):
        _signal_descendants(agent_pid, signal.SIGTERM)
    # Bound the wait, because a process such as sudo cannot be signalled.
    while _reap_children(agent_pid, statuses) and time.monotonic() < deadline + 5:
        if time.monotonic() > deadline:
            _signal_descendants(agent_pid, signal.SIGKILL)
        if select.select([signal_fd], [], [], 0.005)[0]:
            os.read(signal_fd, 4096)
    if sys.platform != "linux":  # without a subreaper, orphans cannot be waited for
        _signal_descendants(agent_pid, signal.SIGKILL)
    return f"exit {statuses.get(agent_pid, -signal.SIGKILL)}"


def _spawn_agent(command: list[bytes], env: dict[bytes, bytes], descriptors: dict[int, int]) -> int:
    """`descriptors` maps the agent's descriptor numbers to the supervisor's, which are closed."""
    actions = []
    for target_fd, fd in descriptors.items():
        # Duplicate above all target numbers, so that no dup2 overwrites the source of a later one.
        duplicate_fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(descriptors) + 1)
        actions.append((os.POSIX_SPAWN_DUP2, duplicate_fd, target_fd))
        os.close(fd)
    os.environb.clear()  # posix_spawnp searches this process's PATH, not that of `env`
    os.environb.update(env)
    default_signals = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these, and a child would inherit that
    agent_pid = os.posix_spawnp(
        command[0], command, env, file_actions=actions, setpgroup=0, setsigdef=default_signals
    )
    for _, duplicate_fd, _ in actions:
        os.close(duplicate_fd)
    return agent_pid


def _become_subreaper() -> None:
    """On Linux, adopt orphaned descendants, so that detached processes can still be found."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _open_signal_pipe() -> int:
    """Return a descriptor that yields one byte, the signal number, per received signal."""
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
    for signal_number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: None)
    return read_fd


def _reap_children(agent_pid: int, statuses: dict[int, int]) -> bool:
    """Reap exited children, storing the agent's status in `statuses`. Return whether any child remains."""
    try:
        while (wait_result := os.waitpid(-1, os.WNOHANG))[0]:
            if wait_result[0] == agent_pid:
                statuses[agent_pid] = os.waitstatus_to_exitcode(wait_result[1])
    except ChildProcessError:
        return False
    return True


def _signal_descendants(agent_pid: int, signal_number: int) -> None:
    for pid in (-agent_pid, *_list_detached_children(agent_pid)):
        try:
            os.kill(pid, signal_number)
        except OSError:
            continue


def _list_detached_children(agent_pid: int) -> list[int]:
    """The PIDs of the supervisor's children outside the agent's process group."""
    pids = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                _, parent_pid, process_group = file.read().rpartition(b")")[2].split()[:3]
        except OSError, ValueError:
            continue
        if int(parent_pid) == os.getpid() and int(process_group) != agent_pid:
            pids.append(int(name))
    return pids


if __name__ == "__main__":
    try:
        channel = socket.socket(fileno=0)
        channel.sendall(main(channel).encode(errors="backslashreplace"))
    except EOFError, ConnectionError:
        pass  # acp-server has exited
    os._exit(0)
