"""A watchdog that continues monitoring repositories if acp-server is killed, until the agent exits.

A shell blocks on a pipe from acp-server, at negligible cost. If acp-server dies, the pipe closes and the
shell executes `main`, which loads the state written by `save_state`. Its notices are shown at the next start.
"""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable

from acp_server import directories
from acp_server.sandbox import kernel
from acp_server.sandbox.git import disk
from acp_server.sandbox.git.inspector import RepositoryInspector
from acp_server.sandbox.git.shadow_index import ShadowIndex
from acp_server.sandbox.git.watcher import RepositoryWatcher
from acp_server.sandbox.shared_inotify import SharedInotify

_ENTRY_SCRIPT = f"from {__name__} import main; main()"


class GitWatchdog:
    def __init__(self, state_path: str, agent_pid: int) -> None:
        sandbox_fd = kernel.open_sandbox_init(agent_pid)
        command = [sys.executable, "-P", "-c", _ENTRY_SCRIPT, state_path, str(sandbox_fd)]
        try:
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", 'read word || exec "$@"', "sh", *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[sandbox_fd],
                cwd="/",
                start_new_session=True,
            )
        finally:
            os.close(sandbox_fd)

    def cancel(self) -> None:
        self._shell.communicate(b"done\n")


def save_state(
    state_path: str,
    inspector: RepositoryInspector,
    created_directories: list[str],
    shadows: list[ShadowIndex],
) -> None:
    disk.replace_file(state_path, pickle.dumps((inspector, created_directories, shadows)))


def remove_empty_directories(created_directories: Iterable[str]) -> None:
    for path in sorted(created_directories, reverse=True):
        with contextlib.suppress(OSError), disk.open_parent(path) as (parent_fd, name):
            os.rmdir(name, dir_fd=parent_fd)


def save_notice(text: str) -> None:
    with open(f"{directories.create_state_directory()}/git-notices", "a", encoding="utf-8") as file:
        file.write(f"{text}\n")


def deliver_saved_notices(notify: Callable[[str], None]) -> None:
    path = f"{directories.get_state_directory()}/git-notices"
    with contextlib.suppress(FileNotFoundError), open(path, encoding="utf-8") as file:
        os.unlink(path)
        for line in file:
            notify(f"From an earlier run: {line.rstrip()}")


def main() -> None:
    with open(sys.argv[1], "rb") as file:  # in the private directory, which the agent cannot access
        inspector, created_directories, shadows = pickle.load(file)
    inspector.notify = save_notice
    inspector.reset_rules()
    inspector.check_all()
    notify_once = functools.cache(save_notice)

    def synchronise_indexes() -> None:
        for shadow in shadows:
            shadow.synchronise(notify_once)

    watcher = RepositoryWatcher(SharedInotify(stop_fd=int(sys.argv[2])), inspector, synchronise_indexes)
    for watch_root in inspector.watch_roots:
        inspector.check_repositories(watcher.add_watch_root(watch_root))
    watcher.run(contextlib.nullcontext())
    for shadow in shadows:
        shadow.flush(notify_once)
    watcher.check_when_idle()  # after the last merge, so that it checks the resulting index
    for shadow in shadows:
        shadow.remove_copy()
    remove_empty_directories(created_directories)
