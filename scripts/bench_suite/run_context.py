"""The resources of a benchmark run: its temporary directory and its child processes."""

import contextlib
import functools
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import peers
from interop_suite.dialects import DIALECTS
from interop_suite.model import ScriptedModel

from bench_suite.measure import check_equal
from support import fake_agent

SUITE_DIRECTORY = Path(__file__).resolve().parent
ACP_SERVER = str(Path(sysconfig.get_path("scripts"), "acp-server"))
FAKE_AGENT_COMMAND = (sys.executable, "-I", "-S", fake_agent.__file__)


class RunContext(contextlib.ExitStack):
    """Owns child processes and temporary paths. `close` kills and removes them; the object is reusable."""

    def __init__(self, scratch, quick):
        super().__init__()
        self.temporary_directory = scratch
        self.workspace = scratch / "workspace"
        self.workspace.mkdir(parents=True, exist_ok=True)
        self.quick = quick
        self.sample_seconds = 0.0  # target duration of one sample of the current case
        self.resources = {}
        self._path_counter = itertools.count()
        self._stderr_path = scratch / "stderr"
        self._stderr_path.write_bytes(b"")

    def make_temporary_path(self, directory=None):
        """Return an unused path under `directory` (default: the run's directory), removed by `close`."""
        parent = (directory or self.temporary_directory) / "spare"
        if not parent.exists():
            self.callback(shutil.rmtree, parent, ignore_errors=True)
            parent.mkdir()
        return parent / f"{os.getpid()}-{next(self._path_counter)}"

    @contextlib.contextmanager
    def start_process(self, *command, env=None, cwd=None, stdout=subprocess.PIPE):
        with open(self._stderr_path, "ab") as stderr:
            process = subprocess.Popen(
                list(map(str, command)),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd or self.workspace,
                env=env or _get_base_environment(self.temporary_directory),
                start_new_session=True,
            )
        with process:
            try:
                yield process
            finally:
                for pid in sorted(list_process_tree(process.pid)) if process.returncode is None else ():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)

    def read_stderr_tail(self):
        """Return the tail of the child processes' stderr since the previous call."""
        text = self._stderr_path.read_text(errors="replace")
        self._stderr_path.write_bytes(b"")
        return text[-1500:]

    def build_node_command(self, script):
        """Copy `script` to the SDK's directory, where its imports resolve, and return its command."""
        return peers.find_node().path, shutil.copy(
            SUITE_DIRECTORY / script, peers.get_install_directory("acp-sdk")
        )


@functools.cache
def _get_base_environment(scratch):
    return peers.prepare_environment(scratch / "home")


@contextlib.contextmanager
def open_agent_environment(context, name):
    """Yield the environment for agent `name`: a temporary HOME and a loopback model with an empty script."""
    with ScriptedModel(DIALECTS[name]) as model:
        home = context.make_temporary_path()
        yield peers.prepare_environment(home, peers.AGENTS[name], model.url) | {"TMPDIR": str(home)}


def run_command(context, *command, cwd=None, **variables):
    """Run `command`, check that its exit status is 0, and return its stripped stdout."""
    with context.start_process(
        *command, cwd=cwd, env=_get_base_environment(context.temporary_directory) | variables
    ) as process:
        output = process.stdout.read()
        check_equal(process.wait(), 0, f"exit status of {command}")
    return output.decode().strip()


def get_or_start(context, launcher, *arguments):
    """Enter `launcher(context, *arguments)` once, and cache its value until `context` closes."""
    key = (launcher, *arguments)
    if key not in context.resources:
        context.resources[key] = context.enter_context(launcher(context, *arguments))
        context.callback(context.resources.pop, key)
    return context.resources[key]


def list_process_tree(leader):
    """Return the PIDs of `leader`, the members of its session, and all their descendants."""
    pids, parents = {leader}, {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            _, parent, _, session = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:4]
            parents[int(entry.name)] = int(parent)
            if int(session) == leader:
                pids.add(int(entry.name))
    while children := {pid for pid, parent in parents.items() if parent in pids} - pids:
        pids |= children
    return pids


def read_peak_memory(process):
    """Return the summed peak RSS, in bytes, of `process` and its helper processes, excluding agents."""
    total = 0
    for pid in list_process_tree(process.pid):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            command = tuple(Path(f"/proc/{pid}/cmdline").read_text().split("\0"))
            peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
            if peak and command[: len(FAKE_AGENT_COMMAND)] != FAKE_AGENT_COMMAND and "--acp" not in command:
                total += int(peak[1]) * 1024
    return total
