"""Benchmark cases, their targets, and the interleaved sampling of subject and baseline."""

import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

SAMPLE_TIMEOUT = 180  # seconds; includes creating the input
MAX_CASE_SECONDS = 15  # no new round starts after this duration
MAX_CALLS = 20_000  # per sample

SECONDS, PER_SECOND, BYTES = "seconds", "per second", "bytes"
MB = 1_000_000


class UnexpectedResponseError(Exception):
    pass


def check_equal(actual, expected, description):
    if actual != expected:
        raise UnexpectedResponseError(f"{description}: expected {expected!r:.300}, got {actual!r:.300}")


class PerformanceTarget(NamedTuple):
    """The metric that a case reports, and an optional bound on it.

    `metric` is "absolute" (the subject's value), "speedup" (how many times faster than the baseline the
    subject is), "ratio" (subject / baseline) or "overhead" (subject - baseline).
    """

    metric: str = "speedup"
    bound: float | None = None


NO_TARGET = PerformanceTarget()


class Sampling(NamedTuple):
    rounds: int
    quick_rounds: int
    seconds: float = 0.0  # duration of one sample, for samplers that repeat an operation
    warmup_rounds: int = 1


FINE_SAMPLING = Sampling(9, 3, 0.2, warmup_rounds=5)  # Node's JIT needs about a second to warm up
COARSE_SAMPLING = Sampling(5, 1)
SINGLE_SAMPLE = Sampling(1, 1, warmup_rounds=0)


@dataclass(frozen=True)
class BenchmarkCase:
    """`subject` and `baseline` are samplers: each takes the `RunContext` and returns one sample in `unit`."""

    name: str
    title: str
    unit: str
    subject: Callable
    baseline: Callable | None = None
    baseline_label: str = ""
    target: PerformanceTarget = NO_TARGET
    sampling: Sampling = FINE_SAMPLING


@dataclass(frozen=True)
class CaseResult:
    case: BenchmarkCase
    subject_samples: list[float]
    baseline_samples: list[float]

    @property
    def metric(self):
        return self.case.target.metric

    @property
    def round_values(self):
        """The metric for each round. A round's two samples are paired because they ran under similar load."""
        if self.metric == "absolute":
            return self.subject_samples
        pairs = list(zip(self.subject_samples, self.baseline_samples, strict=True))
        if self.metric == "overhead":
            return [subject - baseline for subject, baseline in pairs]
        if self.metric == "speedup" and self.case.unit != PER_SECOND:
            return [baseline / subject for subject, baseline in pairs]
        return [subject / baseline for subject, baseline in pairs]

    @property
    def is_higher_better(self):
        return self.metric == "speedup" or (self.metric == "absolute" and self.case.unit == PER_SECOND)

    @property
    def meets_target(self):
        value, bound = statistics.median(self.round_values), self.case.target.bound
        return value >= bound if self.is_higher_better else value <= bound


def run_case(case, context):
    sampling, subject_samples, baseline_samples = case.sampling, [], []
    samplers = (
        [(case.subject, subject_samples), (case.baseline, baseline_samples)]
        if case.baseline
        else [(case.subject, subject_samples)]
    )
    context.sample_seconds = sampling.seconds / (3 if context.quick else 1)
    for _ in range(sampling.warmup_rounds):
        for sampler, _ in samplers:
            _take_sample(sampler, context)
    deadline = time.monotonic() + MAX_CASE_SECONDS
    for _ in range(sampling.quick_rounds if context.quick else sampling.rounds):
        for sampler, samples in samplers:
            samples.append(_take_sample(sampler, context))
        samplers.reverse()
        if time.monotonic() > deadline:
            break
    return CaseResult(case, subject_samples, baseline_samples)


def _take_sample(sampler, context):
    def raise_timeout(*_):
        raise TimeoutError(f"sample timed out after {SAMPLE_TIMEOUT} s")

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(SAMPLE_TIMEOUT)
    try:
        return sampler(context)
    finally:
        signal.alarm(0)


def time_call(call):
    started = time.perf_counter()
    response = call()
    return time.perf_counter() - started, response


def measure_median(context, measure_once):
    """Call `measure_once` at least once and for `context.sample_seconds`, and return the median."""
    deadline = time.monotonic() + context.sample_seconds
    values = [measure_once()]
    while time.monotonic() < deadline and len(values) < MAX_CALLS:
        values.append(measure_once())
    return statistics.median(values)
