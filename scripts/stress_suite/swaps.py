"""No request escapes the root while it and its entries are repeatedly swapped with symlinks to outside."""

import collections
import multiprocessing
import os
import random
import time

from bench_suite.measure import check_equal

from stress_suite import clients
from stress_suite.clients import BATCH_SIZE, get_outcome, make_edit, make_request, make_write
from stress_suite.mounts import call_libc
from support.trees import create_files

_INSIDE, _SECRET = "inside\n", "SECRET" * 100
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_SWAPPED_PATHS = ("", "a", "a/b", "a/b/file", "link")
_FILES = ("a/b/file", "a/b/../b/file", "link/file", "link/../b/file")
_DIRECTORIES = (".", "a", "a/b", "link")


def run(lab):
    request_count = 5000 if lab.quick else 100_000
    outside = lab.temporary_directory / "outside"
    create_files(lab.workspace, {"a/b/file": _INSIDE}, "link -> a/b")
    # Use the same names, so that a request that follows a symlink succeeds. The ignore rules are secret too.
    create_files(outside, {"a/b/file": _SECRET}, "link -> a/b")
    for directory in _DIRECTORIES:
        create_files(outside / directory, "SECRET", {".gitignore": "*"})
    outside_before = _stat_tree(outside)
    client_pool = [clients.start_daemon(lab), *[clients.start_endpoint(lab)] * 4]

    swap_count = multiprocessing.RawValue("q")
    swapper = multiprocessing.get_context("fork").Process(
        target=_swap_forever, args=(lab.workspace, outside, swap_count)
    )
    swapper.start()
    lab.callback(swapper.join)
    lab.callback(swapper.kill)

    outcomes, rng = collections.Counter(), random.Random(0)
    for number in range(request_count // BATCH_SIZE):
        requests = [_make_random_request(rng) for _ in range(BATCH_SIZE)]
        for request, reply in zip(
            requests, client_pool[number % len(client_pool)].call_all(requests), strict=True
        ):
            check_equal(_has_leaked_data(reply), False, f"whether {request} escaped, with {reply}")
            outcomes[get_outcome(reply)] += 1
    check_equal(swapper.is_alive(), True, "whether the swaps went on to the end")
    check_equal(_stat_tree(outside), outside_before, "the files outside")
    # A directory that is swapped during a request gives parse_error, and a swapped root gives io_error.
    allowed_outcomes = {"ok", "symlink_escape", "parse_error", "io_error", "hash_mismatch"}
    check_equal(outcomes.keys() - allowed_outcomes, set(), f"unexpected outcomes among {outcomes}")
    check_equal(min(outcomes["ok"], outcomes["symlink_escape"]) > 0, True, "whether requests met both states")
    return (
        f"{outcomes.total():,} requests during {swap_count.value:,} swaps: {outcomes['ok']:,} served, "
        f"{outcomes.total() - outcomes['ok']:,} refused, 0 escapes"
    )


def _make_random_request(rng):
    file, directory = rng.choice(_FILES), rng.choice(_DIRECTORIES)
    weights = {
        10: [make_request(operation, path=file) for operation in ("read", "page", "read_bytes", "stat")],
        5: [make_request("list", path=directory), make_request("glob", pattern=rng.choice(["**", "*/*/*"]))],
        2: [make_write(file, _INSIDE), make_edit(file, _SECRET, _SECRET, "edited")],
    }
    return rng.choice([request for weight, requests in weights.items() for request in requests * weight])


def _has_leaked_data(reply):
    has_secret = "SECRET" in str(reply) or "U0VDUkVU" in reply.get("contentBase64", "")
    return has_secret or reply.get("sizeBytes") == len(_SECRET) or bool(reply.get("matchedIgnore"))


def _stat_tree(directory):
    """Return stat data by path. A directory's ctime also reveals a file that was created and then removed."""
    return {
        str(path): (info.st_ino, info.st_size, info.st_ctime_ns)
        for path in (directory, *directory.rglob("*"))
        for info in [path.lstat()]
    }


def _swap_forever(workspace, outside, count):
    """Atomically exchange a path with a symlink to its counterpart in `outside`, and back."""
    rng = random.Random(0)
    while True:
        name = rng.choice(_SWAPPED_PATHS)
        link_path = f"{workspace / name}.spare"
        os.symlink(outside / name, link_path)
        for _ in range(2):
            names = _AT_FDCWD, os.fsencode(link_path), _AT_FDCWD, os.fsencode(workspace / name)
            call_libc("renameat2", *names, _RENAME_EXCHANGE)
            count.value += 1
            time.sleep(rng.random() / 10_000)  # on a shared core, waking up interrupts the server
        os.unlink(link_path)
