"""The HTTP file routes, compared with `qwen serve`. The glob is also compared with ripgrep."""

from functools import partial

from bench_suite import inputs, jobs
from bench_suite.inputs import KIB
from bench_suite.measure import (
    BYTES,
    COARSE_SAMPLING,
    MB,
    PER_SECOND,
    SECONDS,
    SINGLE_SAMPLE,
    BenchmarkCase,
    PerformanceTarget,
    Sampling,
    time_call,
)
from bench_suite.run_context import get_or_start, read_peak_memory, run_command
from bench_suite.web import measure_request_rate, start_daemon, start_qwen_serve

REQUIRED_PEERS = ("qwen",)
LOAD_SAMPLING = Sampling(5, 1, 1)
LARGE_READ_JOB = jobs.make_read_job(200 * KIB)


def make_comparison(name, title, unit, workload, target, sampling):
    def make_sampler(launcher):
        return lambda context: workload(context, get_or_start(context, launcher))

    return BenchmarkCase(
        name,
        title,
        unit,
        make_sampler(start_daemon),
        make_sampler(start_qwen_serve),
        "`qwen serve`",
        target,
        sampling,
    )


def make_load_case(name, title, job, min_speedup):
    return make_comparison(
        name,
        title,
        PER_SECOND,
        partial(measure_request_rate, job=job),
        PerformanceTarget("speedup", min_speedup),
        LOAD_SAMPLING,
    )


def measure_memory(context, server):
    measure_request_rate(context, server, LARGE_READ_JOB)  # apply load in case no other case has run
    return read_peak_memory(server.process)


GLOB_FILE_COUNT = 48_000
measure_glob = partial(jobs.measure_latency, job=jobs.make_glob_job(GLOB_FILE_COUNT))


def measure_ripgrep(context):
    (step,) = jobs.make_glob_job(GLOB_FILE_COUNT)(context)
    directory = inputs.define_repository(GLOB_FILE_COUNT).materialize(context)
    seconds, output = time_call(
        lambda: run_command(context, "rg", "--files", "-g", step.params["pattern"], cwd=directory)
    )
    step.check({"matches": output.splitlines()})
    return seconds


CASES = [
    make_load_case("file-4k", "`GET /file`, 4 KiB", jobs.make_read_job(4 * KIB), 4),
    make_load_case("file-200k", "`GET /file`, 200 KiB", LARGE_READ_JOB, 4),
    make_load_case("list", "`GET /list`, 100 entries", jobs.make_list_job(100), 5),
    make_load_case("write-4k", "`POST /file/write`, 4 KiB", jobs.make_modify_job("write", 4 * KIB), 2),
    make_load_case("edit-4k", "`POST /file/edit`, 4 KiB", jobs.make_modify_job("edit", 4 * KIB), 2),
    make_comparison(
        "glob",
        "`**/*.py` in 48,000 files",
        SECONDS,
        measure_glob,
        PerformanceTarget("speedup", 5),
        COARSE_SAMPLING,
    ),
    BenchmarkCase(
        "glob-rg",
        "`**/*.py` in 48,000 files",
        SECONDS,
        lambda context: measure_glob(context, get_or_start(context, start_daemon)),
        measure_ripgrep,
        "`rg --files -g`",
        PerformanceTarget("ratio", 1.2),
        Sampling(11, 3),
    ),
    make_comparison(
        "memory",
        "Peak memory over the cases above",
        BYTES,
        measure_memory,
        PerformanceTarget("absolute", 100 * MB),
        SINGLE_SAMPLE._replace(seconds=1),
    ),
]
