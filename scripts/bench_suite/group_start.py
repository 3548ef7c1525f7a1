"""Startup time of the endpoint, the command line and the sandbox."""

import sys
import time

from bench_suite import inputs, jobs
from bench_suite.measure import SECONDS, BenchmarkCase, PerformanceTarget, Sampling, check_equal, time_call
from bench_suite.pipes import INITIALIZE_REQUEST, PipeClient, encode_request
from bench_suite.run_context import ACP_SERVER, FAKE_AGENT_COMMAND, run_command

REQUIRED_PEERS = ()
STARTUP_SAMPLING = Sampling(9, 3)
PYGLS = "`import pygls.protocol`"


def measure_first_response(context, command, message=INITIALIZE_REQUEST, **process_options):
    """Return the time from starting `command` to its first response, and that response's result."""
    started = time.perf_counter()
    with context.start_process(*command, **process_options) as process:
        response = PipeClient(process).exchange(message)
        return time.perf_counter() - started, PipeClient.decode(response)


def measure_initialize(context, *command, **process_options):
    seconds, result = measure_first_response(context, command, **process_options)
    check_equal(result["protocolVersion"], 1, "version")
    return seconds


def measure_first_read(context):
    (step,) = jobs.make_read_job(4 * inputs.KIB)(context)
    seconds, result = measure_first_response(context, [ACP_SERVER], encode_request(step))
    step.check(result)
    return seconds


def make_command_sampler(*command, expected_output=""):
    def take_sample(context):
        seconds, output = time_call(lambda: run_command(context, *command))
        check_equal(expected_output in output, True, f"output contains {expected_output!r}")
        return seconds

    return take_sample


def make_pygls_comparison(name, title, subject, max_ratio):
    pygls = make_command_sampler(sys.executable, "-c", "import pygls.protocol")
    return BenchmarkCase(
        name, title, SECONDS, subject, pygls, PYGLS, PerformanceTarget("ratio", max_ratio), STARTUP_SAMPLING
    )


def measure_request(context, directory, options, last_method, prompt_count=1):
    """Return the duration of the final `last_method` request. For `initialize`, it includes startup."""
    prompt = {"sessionId": "session-1", "prompt": [{"type": "text", "text": "0"}]}
    requests = [
        ("initialize", {"protocolVersion": 1}),
        ("session/new", {"cwd": str(directory), "mcpServers": []}),
        *[("session/prompt", prompt)] * prompt_count,
    ]
    durations, started = {}, time.perf_counter()
    with context.start_process(ACP_SERVER, *options, "--", *FAKE_AGENT_COMMAND, cwd=directory) as process:
        editor = PipeClient(process)
        for method, params in requests:
            if last_method in durations and method != last_method:
                break
            request_id = editor.send_request(method, **params)
            while (response := editor.receive()).get("id") != request_id:
                pass
            check_equal("result" in response, True, f"{method} response has a result")
            durations[method], started = time.perf_counter() - started, time.perf_counter()
    return durations[last_method]


def make_sandbox_case(name, file_count, last_method, max_overhead):
    def make_sampler(*options):
        return lambda context: measure_request(
            context, inputs.define_repository(file_count).materialize(context), options, last_method
        )

    title = f"`{last_method}` in the sandbox, {file_count:,} files"
    samplers = make_sampler("--no-history"), make_sampler("--no-history", "--no-sandbox")
    return BenchmarkCase(
        name,
        title,
        SECONDS,
        *samplers,
        "no sandbox",
        PerformanceTarget("overhead", max_overhead),
        Sampling(5, 2),
    )


CASES = [
    make_pygls_comparison("first-reply", "The endpoint's first read", measure_first_read, 1.2),
    make_pygls_comparison(
        "help", "`--help`", make_command_sampler(ACP_SERVER, "--help", expected_output="--workspace"), 1
    ),
    make_sandbox_case("sandbox", 4800, "initialize", 0.1),
    make_sandbox_case("sandbox-100k", 100_000, "initialize", 0.1),
    make_sandbox_case("sandbox-session", 100_000, "session/new", 1),
    make_sandbox_case("sandbox-prompt", 100_000, "session/prompt", 0.1),
]
