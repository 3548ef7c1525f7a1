"""Keep an agent's state directory removable with `rm -rf`.

Overlayfs creates work directories with mode 000, Go makes its module cache read only, and the agent can
chmod anything in its private home.
"""

import contextlib
import fcntl
import os
import select
import stat
import subprocess
import sys

from acp_server.fs.descriptors import closing

_WATCHDOG_PROGRAM = f"from {__name__} import run_watchdog; run_watchdog()"


def restore_directory_permissions(root: str) -> None:
    """Give the owner full access to each directory below `root`. Symlinks are not followed."""
    with contextlib.suppress(FileNotFoundError):
        for _, names, _, parent_fd in os.fwalk(root):
            names[:] = [name for name in names if _restore_directory(name, parent_fd)]


def _restore_directory(name: str, parent_fd: int) -> bool:
    """Return whether it may have subdirectories. Skipping the others avoids most of the traversal."""
    try:
        status = os.lstat(name, dir_fd=parent_fd)
        if ~status.st_mode & stat.S_IRWXU:
            with closing(os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)) as fd:
                os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
    except OSError:
        return False
    return status.st_nlink != 2  # a file system that does not count subdirectories reports 1


def restore_if_unused(agent_directory: str) -> None:
    """Do nothing while another run holds the lock on `agent_directory`: the last run restores them."""
    with (
        contextlib.suppress(BlockingIOError, FileNotFoundError),
        closing(os.open(agent_directory, os.O_RDONLY | os.O_DIRECTORY)) as fd,
    ):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_UN)  # a new run must not wait for the traversal
        restore_directory_permissions(agent_directory)


class PermissionWatchdog:
    """An idle shell that executes `run_watchdog` if this process exits without calling `cancel`."""

    def __init__(self, agent_directory: str, init_pidfd: int) -> None:
        arguments = [sys.executable, "-P", "-c", _WATCHDOG_PROGRAM, agent_directory, str(init_pidfd)]
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", 'read _; exec "$@"', "sh", *arguments],
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            pass_fds=[init_pidfd],
        )

    def cancel(self) -> None:
        with self._process:
            self._process.kill()


def run_watchdog() -> None:
    _, agent_directory, pidfd = sys.argv
    sandbox_exit = select.poll()
    sandbox_exit.register(int(pidfd), select.POLLIN)
    sandbox_exit.poll()
    restore_if_unused(agent_directory)
