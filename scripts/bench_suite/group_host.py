"""The host, compared with a minimal relay on the TypeScript SDK."""

import itertools
import os
import time
import zlib

from bench_suite.inputs import MIB
from bench_suite.measure import (
    BYTES,
    MB,
    NO_TARGET,
    PER_SECOND,
    SECONDS,
    SINGLE_SAMPLE,
    BenchmarkCase,
    PerformanceTarget,
    check_equal,
    measure_median,
    time_call,
)
from bench_suite.pipes import SESSION_ID, start_host, start_sdk_relay
from bench_suite.run_context import get_or_start, read_peak_memory
from support.fake_agent import updates

REQUIRED_PEERS = ("acp-sdk",)
RELAY_LABEL = "TypeScript SDK relay"
BURST_SIZE = 20_000
SLOW_READ_RATE = 150 * MB  # bytes per second


def make_relay_workload(count, padding=0):
    """Return a workload that times a burst of `count` updates from agent to editor, and checks its bytes."""

    def workload(context, editor, agent):
        sent = updates(SESSION_ID, count, padding)

        def exchange():
            agent.send_bytes(sent) if len(sent) < 4096 else agent.send_in_background([sent])
            return editor.receive_lines(count)

        def measure_once():
            seconds, received = time_call(exchange)
            check_equal(bytes(received), sent, "updates")
            return seconds

        return measure_median(context, measure_once)

    return workload


def measure_update_rate(context, editor, agent):
    return BURST_SIZE / make_relay_workload(BURST_SIZE)(context, editor, agent)


def measure_relay_memory(context, editor, agent):
    measure_update_rate(context, editor, agent)
    return read_peak_memory(editor.process)


def make_slow_reader_sampler(megabytes):
    def take_sample(context):
        block = updates(SESSION_ID, 256, 4096)
        block_count = megabytes * MB // len(block) // (5 if context.quick else 1)
        with start_host(context) as (editor, agent):
            agent.send_in_background(itertools.repeat(block, block_count))
            time.sleep(0.5)
            remaining_bytes, checksum, expected_checksum = block_count * len(block), 0, 0
            while remaining_bytes > 0 and (data := os.read(editor.read_fd, 65536)):
                remaining_bytes, checksum = remaining_bytes - len(data), zlib.crc32(data, checksum)
                time.sleep(len(data) / SLOW_READ_RATE)
            for _ in range(block_count):
                expected_checksum = zlib.crc32(block, expected_checksum)
            check_equal((remaining_bytes, checksum), (0, expected_checksum), "remaining bytes and checksum")
            return read_peak_memory(editor.process)

    return take_sample


def make_comparison(name, title, unit, workload, target=NO_TARGET, **case_options):
    def make_sampler(launcher):
        return lambda context: workload(context, *get_or_start(context, launcher))

    return BenchmarkCase(
        name,
        title,
        unit,
        make_sampler(start_host),
        make_sampler(start_sdk_relay),
        RELAY_LABEL,
        target,
        **case_options,
    )


CASES = [
    make_comparison(
        "relay", "Relay small updates", PER_SECOND, measure_update_rate, PerformanceTarget("speedup", 8)
    ),
    make_comparison(
        "memory",
        "Peak memory over small updates",
        BYTES,
        measure_relay_memory,
        PerformanceTarget("ratio"),
        sampling=SINGLE_SAMPLE,
    ),
    make_comparison("relay-one", "Relay one update", SECONDS, make_relay_workload(1)),
    make_comparison("relay-10m", "Relay a 10 MiB message", SECONDS, make_relay_workload(1, 10 * MIB)),
    BenchmarkCase(
        "slow-reader",
        "Peak memory, 1 GB to a slow reader",
        BYTES,
        make_slow_reader_sampler(1000),
        make_slow_reader_sampler(20),
        "20 MB",
        PerformanceTarget("overhead", 2 * MB),
        SINGLE_SAMPLE,
    ),
]
