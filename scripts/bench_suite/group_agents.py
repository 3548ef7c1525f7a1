"""The host's overhead on the startup of real agents."""

import peers

from bench_suite import inputs
from bench_suite.group_start import measure_initialize
from bench_suite.measure import SECONDS, BenchmarkCase, PerformanceTarget, Sampling
from bench_suite.run_context import ACP_SERVER, get_or_start, open_agent_environment

REQUIRED_PEERS = ("qwen", "gemini", "claude-code-acp")
FASTEST_AGENT = "claude-code-acp"
SANDBOXED_HOST, UNSANDBOXED_HOST = (ACP_SERVER, "--"), (ACP_SERVER, "--no-sandbox", "--")


def make_sampler(name, file_count, *prefix):
    def take_sample(context):
        env = get_or_start(context, open_agent_environment, name)
        directory = inputs.define_repository(file_count).materialize(context)
        return measure_initialize(context, *prefix, *peers.AGENTS[name].command, env=env, cwd=directory)

    return take_sample


def make_host_case(name, host, rounds):
    title = f"`{name}` answers `initialize`" + ", no sandbox" * (host is UNSANDBOXED_HOST)
    samplers = make_sampler(name, 50, *host), make_sampler(name, 50)
    return BenchmarkCase(
        name, title, SECONDS, *samplers, "no host", PerformanceTarget("ratio", 1.15), Sampling(rounds, 1)
    )


def make_sandbox_case(name, file_count):
    title = f"The same in the sandbox, {file_count:,} files"
    samplers = (
        make_sampler(FASTEST_AGENT, file_count, *SANDBOXED_HOST),
        make_sampler(FASTEST_AGENT, file_count, *UNSANDBOXED_HOST),
    )
    return BenchmarkCase(
        name, title, SECONDS, *samplers, "no sandbox", PerformanceTarget("overhead", 0.1), Sampling(7, 1)
    )


CASES = [
    make_host_case("qwen", SANDBOXED_HOST, 3),
    make_host_case("gemini", SANDBOXED_HOST, 3),
    make_host_case(FASTEST_AGENT, UNSANDBOXED_HOST, 9),
    make_sandbox_case("sandbox", 50),
    make_sandbox_case("sandbox-100k", 100_000),
]
