"""Memory and fd usage stay constant over a long run of mixed requests with unique paths."""

import itertools
import random

from bench_suite.measure import MB, check_equal

from stress_suite import clients
from stress_suite.clients import BATCH_SIZE, get_outcome, make_edit, make_request, make_write
from support.trees import create_files

_TEXT = "a line of text\n" * 100
_WARM_UP_FRACTION = 0.3  # the fraction of a run in which the caches fill
_NOISE_BYTES = 2 * MB


def run(lab):
    create_files(lab.workspace, {f"src/{number}.txt": _TEXT for number in range(20)}, "out/", "away -> ..")
    create_files(
        lab.workspace, {"large": _TEXT * 4000, "binary": "\0", "edited": _TEXT + "end", ".gitignore": "out"}
    )
    runs = [
        (clients.start_endpoint, 20_000, 1_000_000),
        (clients.start_host, 20_000, 200_000),
        (clients.start_daemon, 5000, 100_000),
    ]
    return "; ".join(_run_soak(start(lab), short if lab.quick else full, lab) for start, short, full in runs)


def _run_soak(client, request_count, lab):
    cases = _generate_cases(lab.workspace)
    if client.name == "host":
        cases = (case for case in cases if case[0].operation in ("read", "write"))
    samples = []
    for number in range(request_count // BATCH_SIZE):
        requests, outcomes = zip(*itertools.islice(cases, BATCH_SIZE), strict=True)
        for request, expected, reply in zip(requests, outcomes, client.call_all(requests), strict=True):
            if get_outcome(reply) != expected:
                check_equal(get_outcome(reply), expected, f"{client.name}: {request}")
        if number >= request_count // BATCH_SIZE * _WARM_UP_FRACTION:
            samples.append((client.get_resident_bytes(), len(client.list_fds())))
    # Compare the minimums of the first and last samples, since the allocator retains memory temporarily.
    (memory, fds), (last_memory, last_fds) = (
        map(min, zip(*window, strict=True)) for window in (samples[:10], samples[-10:])
    )
    summary = f"{memory / MB:.1f} to {last_memory / MB:.1f} MB, {fds} to {last_fds} descriptors"
    check_equal(
        last_memory - memory < _NOISE_BYTES and last_fds <= fds, True, f"{client.name} is flat ({summary})"
    )
    return f"{client.name}: {request_count:,} requests, {summary}"


def _generate_cases(workspace):
    """Yield (request, expected outcome) pairs indefinitely."""
    rng = random.Random(0)
    for number in itertools.count():
        file = f"{workspace}/src/{number % 20}.txt"
        cases = [
            (make_request("read", path=file), "ok"),
            (make_request("read", path=file, line=number % 100 + 1, limit=5), "ok"),
            (make_request("read", path=f"{workspace}/absent-{number}/file"), "path_not_found"),
            (make_request("page", path="large", line=number % 1000 + 1, limit=3), "ok"),
            (make_request("read_bytes", path="large", offset=number % 1000, maxBytes=100), "ok"),
            (make_request("stat", path=file), "ok"),
        ] * 15 + [
            (make_request("list", path="src", limit=number % 20 + 1), "ok"),
            (make_request("glob", pattern=f"**/{{1,{number}}}.txt"), "ok"),
            (make_request("page", path=file, cursor=str(number)), "parse_error"),
            (make_request("read", path=f"{workspace}/large"), "file_too_large"),
            (make_request("read", path=f"{workspace}/binary"), "binary_file"),
            (make_request("read", path=f"{workspace}/../{number}"), "path_outside_workspace"),
            (make_request("read", path=f"{workspace}/away/{number}"), "symlink_escape"),
            (make_write(f"{workspace}/out/{number % 50}", str(number)), "ok"),
            (make_edit("edited", _TEXT + "end", "end", "end"), "ok"),
            (make_edit("edited", str(number), "end", "end"), "hash_mismatch"),
        ]
        rng.shuffle(cases)
        yield from cases
