"""The network proxy and `run`, compared with sandbox-runtime (requires socat and ripgrep) and Codex."""

import contextlib
import json
import shlex
import shutil
import statistics
import sys
import time

import peers

from bench_suite import inputs
from bench_suite.measure import (
    SECONDS,
    BenchmarkCase,
    PerformanceTarget,
    Sampling,
    check_equal,
    measure_median,
    time_call,
)
from bench_suite.pipes import PipeClient
from bench_suite.run_context import ACP_SERVER, SUITE_DIRECTORY, get_or_start, run_command
from support.fake_agent import line

REQUIRED_PEERS = ("srt", "codex-acp")
SRT_LABEL, CODEX_LABEL = "sandbox-runtime", "Codex"

_CODEX_CONFIG = """default_permissions = "bench"
[analytics]
enabled = false
[features]
network_proxy = true
[permissions.bench]
extends = ":workspace"
# Codex creates an empty .git mount point in each writable directory, and does not remove it if killed.
filesystem = { ":slash_tmp" = "read" }
[permissions.bench.network]
enabled = true
[permissions.bench.network.domains]
"127.0.0.1" = "allow"
"""


def build_acp_server_prefix(context, port):
    return [ACP_SERVER, "run", "--no-history", "--allow-host", f"127.0.0.1:{port}", "--"]


def build_srt_prefix(context, port):
    network = {"allowedDomains": [f"127.0.0.1:{port}"], "deniedDomains": []}
    filesystem = {"denyRead": ["**/.env"], "allowWrite": ["."], "denyWrite": []}
    (settings := context.make_temporary_path()).write_text(
        json.dumps({"network": network, "filesystem": filesystem})
    )
    return [peers.get_executable("srt"), "--settings", settings, "--"]


def build_codex_prefix(context, port):
    (home := context.make_temporary_path()).mkdir()
    (home / "config.toml").write_text(_CODEX_CONFIG)
    (program,) = peers.get_install_directory("codex-acp").glob(
        "node_modules/@openai/codex-linux-*/vendor/*/bin/codex"
    )
    return ["env", f"CODEX_HOME={home}", program, "sandbox", "-P", "bench", "--"]


def build_traffic_command(context, *arguments):
    script = shutil.copy(SUITE_DIRECTORY / "traffic.py", context.workspace)  # readable in every sandbox
    return [sys.executable, "-I", "-S", str(script), *map(str, arguments)]


@contextlib.contextmanager
def start_server(context):
    with context.start_process(*build_traffic_command(context, "serve")) as process:
        yield int(process.stdout.readline())


@contextlib.contextmanager
def start_client(context, build_prefix):
    port = get_or_start(context, start_server)
    with context.start_process(
        *build_prefix(context, port), *build_traffic_command(context, "fetch", port)
    ) as process:
        yield PipeClient(process)


def make_fetch_case(name, title, size, build_baseline_prefix, baseline_label, min_speedup):
    def make_sampler(build_prefix):
        return lambda context: measure_median(
            context, lambda: float(get_or_start(context, start_client, build_prefix).exchange(b"%d\n" % size))
        )

    return BenchmarkCase(
        name,
        title,
        SECONDS,
        make_sampler(build_acp_server_prefix),
        make_sampler(build_baseline_prefix),
        baseline_label,
        PerformanceTarget("speedup", min_speedup),
        Sampling(5, 3, 0.2),
    )


def make_round_trip_sampler(is_downloading):
    """Return a sampler of the 99th-percentile round-trip time through the host to `cat`."""

    def take_sample(context):
        port, message = get_or_start(context, start_server), line(method="_ping")
        agent = (
            f"{shlex.join(build_traffic_command(context, 'download', port))} & " * is_downloading + "exec cat"
        )
        with context.start_process(
            ACP_SERVER, *build_acp_server_prefix(context, port)[2:], "sh", "-c", agent
        ) as process:
            editor, durations = PipeClient(process), []
            if is_downloading:
                editor.receive_lines(1)
            for _ in range(1000):
                seconds, echo = time_call(lambda: editor.exchange(message))
                check_equal(bytes(echo), message, "echoed message")
                durations.append(seconds)
                time.sleep(0.0005)
        return statistics.quantiles(durations, n=100)[-1]

    return take_sample


def make_startup_case(name, file_count):
    def make_sampler(build_prefix):
        def take_sample(context):
            command = build_prefix(context, 1)
            directory = inputs.define_repository(file_count).materialize(context)
            return time_call(lambda: run_command(context, *command, "true", cwd=directory))[0]

        return take_sample

    title = f"`run --no-history -- true`, {file_count:,} files"
    return BenchmarkCase(
        name,
        title,
        SECONDS,
        make_sampler(build_acp_server_prefix),
        make_sampler(build_srt_prefix),
        SRT_LABEL,
        PerformanceTarget("speedup", 3),
        Sampling(7, 2),
    )


CASES = [
    make_fetch_case("download", "Download 256 MiB", 256 * inputs.MIB, build_codex_prefix, CODEX_LABEL, 2),
    make_fetch_case("download-srt", "Download 256 MiB", 256 * inputs.MIB, build_srt_prefix, SRT_LABEL, 2),
    make_fetch_case("tunnel", "A new tunnel, and one byte", 1, build_codex_prefix, CODEX_LABEL, 1),
    make_fetch_case("tunnel-srt", "A new tunnel, and one byte", 1, build_srt_prefix, SRT_LABEL, 1),
    BenchmarkCase(
        "relay",
        "A message there and back during a download, 99th percentile",
        SECONDS,
        make_round_trip_sampler(True),
        make_round_trip_sampler(False),
        "no download",
        PerformanceTarget("overhead", 0.005),
        Sampling(3, 1, warmup_rounds=0),
    ),
    make_startup_case("run", 50),
    make_startup_case("run-50k", 50_000),
]
