"""User-visible latency with the history enabled, through the host, `run`, the command line and HTTP."""

import contextlib
import itertools

from bench_suite import inputs, web
from bench_suite.group_start import measure_request
from bench_suite.measure import (
    SECONDS,
    BenchmarkCase,
    PerformanceTarget,
    Sampling,
    check_equal,
    measure_median,
    time_call,
)
from bench_suite.run_context import ACP_SERVER, get_or_start, run_command

REQUIRED_PEERS = ()
SMALL_FILE_COUNT, LARGE_FILE_COUNT = 50, 50_000
_FILE = inputs.list_tree_paths(1)[0]
_edit_counter = itertools.count()


def edit_under_run(context, directory):
    """Rewrite one file in a turn under `acp-server run`, and return its new text."""
    text = f"edit {next(_edit_counter)}"
    run_command(context, ACP_SERVER, "run", "--", "sh", "-c", f"echo {text} > {_FILE}", cwd=directory)
    return text


@contextlib.contextmanager
def prepare_repository(context, file_count):
    """Yield a repository of `file_count` files whose initial snapshot has been taken."""
    edit_under_run(context, directory := inputs.define_repository(file_count).materialize(context))
    yield directory


def measure_host_turn(context, directory):
    return measure_request(context, directory, (), "session/prompt", prompt_count=2)


def measure_run(context, directory):
    seconds, text = time_call(lambda: edit_under_run(context, directory))
    check_equal((directory / _FILE).read_text(), f"{text}\n", "file content")
    return seconds


def measure_undo(context, directory):
    before = (directory / _FILE).read_text()
    edit_under_run(context, directory)
    seconds, _ = time_call(lambda: run_command(context, ACP_SERVER, "undo", cwd=directory))
    check_equal((directory / _FILE).read_text(), before, "file content")
    return seconds


def measure_http_diff(context, directory):
    text, server = edit_under_run(context, directory), get_or_start(context, web.start_daemon_in, directory)
    request = server.build_request("GET /history/diff")

    def measure_once():
        seconds, (status, patch) = time_call(lambda: server.exchange(request))
        check_equal(
            (status, f"\n+{text}\n".encode() in bytes(patch)),
            (200, True),
            "status, and whether the diff has the edit",
        )
        return seconds

    return measure_median(context, measure_once)


def make_case(name, title, workload):
    def make_sampler(file_count):
        return lambda context: workload(context, get_or_start(context, prepare_repository, file_count))

    title, sampling = f"{title}, {LARGE_FILE_COUNT:,} files", Sampling(3, 1, 0.1, warmup_rounds=0)
    return BenchmarkCase(
        name,
        title,
        SECONDS,
        make_sampler(LARGE_FILE_COUNT),
        make_sampler(SMALL_FILE_COUNT),
        f"{SMALL_FILE_COUNT} files",
        PerformanceTarget("overhead"),
        sampling,
    )


CASES = [
    make_case("host", "An empty turn through the host", measure_host_turn),
    make_case("run", "`run` of a command that edits one file", measure_run),
    make_case("undo", "`acp-server undo` of that", measure_undo),
    make_case("http", "`GET /history/diff` of that", measure_http_diff),
]
