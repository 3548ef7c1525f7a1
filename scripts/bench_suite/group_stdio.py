"""The stdio endpoint, compared with the TypeScript SDK."""

from functools import partial

import orjson

from bench_suite import jobs
from bench_suite.inputs import CRLF, KIB, MIB, PROSE
from bench_suite.measure import (
    BYTES,
    MB,
    PER_SECOND,
    SECONDS,
    BenchmarkCase,
    PerformanceTarget,
    Sampling,
    check_equal,
    time_call,
)
from bench_suite.pipes import encode_request, start_endpoint, start_sdk_endpoint
from bench_suite.run_context import get_or_start, read_peak_memory

REQUIRED_PEERS = ("acp-sdk",)
SDK_LABEL = "TypeScript SDK"
SMALL_READ_JOB, LARGE_READ_JOB = jobs.make_read_job(4 * KIB), jobs.make_read_job(200 * KIB)
PIPELINE_DEPTH = 3000

_PROTECTED = "*.lock /vendor/ dist/ **/generated/** *.min.js /LICENSE .github/ /docs/api/ *.snap Makefile"
_HIDDEN = ".env *.pem *.key secrets/ id_rsa* /private/** *.sqlite **/tokens/*.json .npmrc *.p12"
RULE_OPTIONS = [f"--protect={rule}" for rule in _PROTECTED.split()]
RULE_OPTIONS += [f"--hide={rule}" for rule in _HIDDEN.split()]


def measure_pipelined_rate(context, client):
    (step,) = SMALL_READ_JOB(context)
    requests = b"".join(encode_request(step, number) for number in range(PIPELINE_DEPTH))

    def exchange():
        client.send_in_background([requests])
        return client.receive_lines(PIPELINE_DEPTH)

    seconds, output = time_call(exchange)
    responses = [orjson.loads(response) for response in bytes(output).splitlines()]
    check_equal(sorted(response["id"] for response in responses), list(range(PIPELINE_DEPTH)), "ids")
    for response in responses:
        step.check(response["result"])
    return PIPELINE_DEPTH / seconds


def make_memory_sampler(launcher):
    def take_sample(context):
        with launcher(context) as client:
            jobs.measure_latency(context, client, SMALL_READ_JOB)
            jobs.measure_latency(context, client, LARGE_READ_JOB)
            measure_pipelined_rate(context, client)
            return read_peak_memory(client.process)

    return take_sample


def make_endpoint_sampler(job):
    return lambda context: jobs.measure_latency(context, get_or_start(context, start_endpoint), job)


def measure_with_rules(context):
    client = get_or_start(context, start_endpoint, *RULE_OPTIONS)
    response = client.exchange(
        encode_request(jobs.JobStep("read", {"path": str(context.workspace / "some.pem")}, None))
    )
    check_equal(b"permission_denied" in bytes(response), True, "hidden path is denied")
    return jobs.measure_latency(context, client, SMALL_READ_JOB)


def make_comparison(name, title, workload, min_speedup=None, unit=SECONDS):
    def make_sampler(launcher):
        return lambda context: workload(context, get_or_start(context, launcher))

    return BenchmarkCase(
        name,
        title,
        unit,
        make_sampler(start_endpoint),
        make_sampler(start_sdk_endpoint),
        SDK_LABEL,
        PerformanceTarget("speedup", min_speedup),
    )


def make_latency_workload(job):
    return partial(jobs.measure_latency, job=job)


CASES = [
    make_comparison("read-4k", "Read 4 KiB", make_latency_workload(SMALL_READ_JOB), 3),
    make_comparison("read-200k", "Read 200 KiB", make_latency_workload(LARGE_READ_JOB), 6),
    make_comparison("pipelined", "Pipelined 4 KiB reads", measure_pipelined_rate, 2, PER_SECOND),
    make_comparison(
        "read-non-ascii",
        "Read 200 KiB, not ASCII",
        make_latency_workload(jobs.make_read_job(200 * KIB, PROSE, "prose")),
    ),
    make_comparison(
        "write-4k",
        "Write 4 KiB (peer: no fsync)",
        make_latency_workload(jobs.make_modify_job("write", 4 * KIB)),
    ),
    make_comparison(
        "write-5m",
        "Write 5 MiB (peer: no fsync)",
        make_latency_workload(jobs.make_modify_job("write", 5 * MIB)),
    ),
    BenchmarkCase(
        "write-crlf",
        "Write 5 MiB with CRLF",
        SECONDS,
        make_endpoint_sampler(jobs.make_modify_job("write", 5 * MIB, CRLF)),
        make_endpoint_sampler(jobs.make_modify_job("write", 5 * MIB)),
        "with LF",
        PerformanceTarget("ratio", 1.3),
        Sampling(7, 2, 0.2),
    ),
    BenchmarkCase(
        "log-window",
        "Ten lines of a 500 MB log",
        SECONDS,
        make_endpoint_sampler(jobs.make_line_range_job(500 * MB)),
        make_endpoint_sampler(jobs.make_line_range_job(4 * KIB)),
        "a 4 KiB log",
        PerformanceTarget("ratio", 1.1),
    ),
    BenchmarkCase(
        "rules",
        "Read 4 KiB under twenty rules",
        SECONDS,
        measure_with_rules,
        make_endpoint_sampler(SMALL_READ_JOB),
        "no rules",
        PerformanceTarget("ratio", 1.1),
    ),
    BenchmarkCase(
        "memory",
        "Peak memory over the reads",
        BYTES,
        make_memory_sampler(start_endpoint),
        make_memory_sampler(start_sdk_endpoint),
        SDK_LABEL,
        PerformanceTarget("absolute", 64 * MB),
        Sampling(3, 1, 0.5, warmup_rounds=0),
    ),
]
