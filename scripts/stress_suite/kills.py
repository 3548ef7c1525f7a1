"""SIGKILL during a write leaves the old or the new content, and temporary files do not accumulate."""

import collections
import contextlib
import importlib
import os
import random
import select
import signal
import sys
import time

from bench_suite.measure import check_equal

from acp_server import cli
from stress_suite.clients import PipeClient, get_outcome, make_edit, make_write

_LINE_COUNT = 40_000  # half a megabyte
_MAX_ATTEMPTS_PER_KILL = 20  # a kill after the response is not counted
_PRELOADED_MODULES = (
    "acp_server.endpoint",
    "acp_server.fs.discovery.search",
    "anyio._backends._asyncio",
    "uvloop",
)


def run(lab):
    target_kill_count = 60 if lab.quick else 1000
    for module in _PRELOADED_MODULES:
        importlib.import_module(module)
    outcomes, max_temp_file_count, rng = collections.Counter(), 0, random.Random(0)
    for attempt in range(target_kill_count * _MAX_ATTEMPTS_PER_KILL):
        outcomes[_kill_during_write(lab, attempt, rng)] += 1
        max_temp_file_count = max(max_temp_file_count, len(os.listdir(lab.workspace)))
        if outcomes["old"] + outcomes["new"] == target_kill_count:
            break
    check_equal(outcomes["old"] + outcomes["new"], target_kill_count, "kills that landed inside a write")
    check_equal(outcomes["old"] > 0, True, "whether any kill came before the new bytes were in place")
    check_equal(max_temp_file_count, 1, "the maximum number of temporary files")
    with _fork_endpoint(lab) as client:
        _time_complete_write(client, lab.workspace / "last", "")
    return (
        f"{target_kill_count:,} kills inside writes: "
        f"{outcomes['old']} left the old bytes, {outcomes['new']} the new, 0 torn; "
        f"at most {max_temp_file_count} temporary file, 0 after the next write"
    )


def _kill_during_write(lab, attempt, rng):
    """Kill an overwrite, an edit or a creation.

    Return "old" or "new" for the surviving content, or "late" if the server had responded.
    """
    file = lab.workspace / f"file-{attempt}"
    old, new = (
        f"{version} {attempt}\n" + f"{version} {attempt:08}\n" * _LINE_COUNT for version in ("old", "new")
    )
    change = make_write(file.name, new)
    with _fork_endpoint(lab) as client:
        seconds = _time_complete_write(client, file, old)
        if attempt % 3 == 1:
            first_line = old[: old.index("\n") + 1]
            change, new = (
                make_edit(file.name, old, first_line, "edited\n"),
                old.replace(first_line, "edited\n"),
            )
        elif attempt % 3 == 2:
            file.unlink()
            old = None
        before = _stat_directory(file)
        client.send([change])
        while (
            _stat_directory(file) == before and not select.select([client.peer.read_fd], [], [], 0.00005)[0]
        ):
            pass  # until the write has touched the disk
        time.sleep(seconds * rng.random() ** 3 / 4)  # bias early: `seconds` includes startup
        os.kill(client.pid, signal.SIGKILL)
        has_response = client.peer.receive_line() is not None
    surviving_version = {old: "old", new: "new"}.get(file.read_text() if file.exists() else None)
    check_equal(surviving_version is None, False, f"whether kill {attempt} left a torn file")
    check_equal(
        has_response and surviving_version == "old",
        False,
        f"whether kill {attempt} lost a write that was acknowledged",
    )
    file.unlink(missing_ok=True)
    return "late" if has_response else surviving_version


def _time_complete_write(client, file, content):
    """Complete a write, which removes the previous kill's temporary file. Return its duration in seconds."""
    client.peer.call("initialize", protocolVersion=1)
    start_time = time.perf_counter()
    check_equal(get_outcome(client.call(make_write(file.name, content))), "ok", "a write after a kill")
    check_equal(os.listdir(file.parent), [file.name], "the directory after the next write in it")
    return time.perf_counter() - start_time


def _stat_directory(file):
    names = os.listdir(file.parent)
    return names, file.name in names and file.stat().st_mtime_ns


@contextlib.contextmanager
def _fork_endpoint(lab):
    """Run `acp-server` in a fork of this process, which saves 0.5 s of imports per start."""
    (child_stdin, write_fd), (read_fd, child_stdout) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.dup2(child_stdin, 0)
            os.dup2(child_stdout, 1)
            os.close(write_fd)
            os.environ.clear()
            os.environ["HOME"] = str(lab.temporary_directory / "home")
            sys.argv = ["acp-server", "--workspace", str(lab.workspace)]
            cli.main()
        finally:
            os._exit(1)
    os.close(child_stdin)
    os.close(child_stdout)
    try:
        yield PipeClient("endpoint", pid, read_fd, write_fd)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(read_fd)
        os.close(write_fd)
