"""System failures under a running server: it must return the right error, preserve content and recover."""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import resource
import shutil

from bench_suite.measure import check_equal

from stress_suite import clients, mounts
from stress_suite.clients import get_outcome, make_edit, make_request, make_write
from support.sandboxes import wait_until

_OLD_CONTENT = "old\n" + "x" * 100_000
_NEW_CONTENT = _OLD_CONTENT.replace("old", "new")
_FILES = {"directory/file": _OLD_CONTENT, "directory/ignored": "", ".gitignore": "ignored\n"}

# Each case is a request with the expected response fields (reads) or the expected file changes (writes).
_READ_CASES = [
    (make_request("read", path="directory/file"), {"content": _OLD_CONTENT}),
    (make_request("page", path="directory/file", limit=1), {"content": "old"}),
    (make_request("read_bytes", path="directory/file", maxBytes=3), {"contentBase64": "b2xk"}),
    (make_request("stat", path="directory/file"), {"sizeBytes": len(_OLD_CONTENT)}),
    (
        make_request("list", path="directory"),
        {"entries": [{"name": "file", "kind": "file", "ignored": False}]},
    ),
    (make_request("glob", pattern="*/*"), {"matches": ["directory/file"]}),
]
_WRITE_CASES = [
    (make_write("directory/file", _NEW_CONTENT), {"directory/file": _NEW_CONTENT}),
    (make_write("directory/new", _NEW_CONTENT), {"directory/new": _NEW_CONTENT}),
    (make_edit("directory/file", _OLD_CONTENT, "old", "new"), {"directory/file": _NEW_CONTENT}),
]


def run_full_disk(lab):
    disk = mounts.mount_small_disk(lab, lab.workspace)
    partial_write_bytes = 64 * 1024
    outages = [
        lambda: mounts.exhaust_space(disk),
        lambda: mounts.exhaust_space(disk, free_bytes=partial_write_bytes),
    ]
    return _check_writes_fail(lab, [*outages, lambda: mounts.exhaust_inodes(disk)])


def run_read_only(lab):
    disk = mounts.mount_small_disk(lab, lab.workspace)
    return _check_writes_fail(lab, [lambda: mounts.remount_read_only(disk)])


def _check_writes_fail(lab, outages):
    _create_files(lab.workspace)
    error_count = 0
    for client, outage in itertools.product(_start_clients(lab), outages):
        with outage():
            error_count += _require_io_errors(client, _WRITE_CASES, lab.workspace)
            for read_case in _READ_CASES:
                check_equal(
                    _try_read(client, *read_case), "ok", f"{client.name}: {read_case[0]} during the outage"
                )
        _require_service(client, lab.workspace)
        _list_settled_fds(client)  # or closing a replaced file would free space in the next outage
    return (
        f"{error_count} writes got io_error; old bytes intact, reads served meanwhile, all served afterwards"
    )


def run_removed_workspace(lab):
    _create_files(lab.workspace)
    moved, error_count = lab.temporary_directory / "moved", 0
    for client in _start_clients(lab):
        _require_service(client, lab.workspace)
        lab.workspace.rename(moved)
        error_count += _require_io_errors(client, _READ_CASES + _WRITE_CASES, moved)
        moved.rename(lab.workspace)
        _require_service(client, lab.workspace)

        shutil.rmtree(lab.workspace)
        error_count += _require_io_errors(client, _READ_CASES + _WRITE_CASES, lab.workspace)
        check_equal(lab.workspace.exists(), False, "whether a write made the workspace again")
        _create_files(lab.workspace)
        _require_service(client, lab.workspace)
    return f"{error_count} requests got io_error while it was moved or deleted; all served once it was back"


def run_fd_exhaustion(lab):
    """Run each request with 0, 1, 2... spare fds, so that each of its open calls fails in turn."""
    _create_files(lab.workspace)
    outcomes = collections.Counter()
    # In the first round, the server has not yet imported its modules or started its threads.
    for client, spare_fd_count in itertools.product(_start_clients(lab), [*range(8)] * 2):
        for read_case in _READ_CASES:
            with _limit_fds(client, spare_fd_count):
                outcomes[_try_read(client, *read_case)] += 1
        for write_case in _WRITE_CASES:
            with _limit_fds(client, spare_fd_count):
                outcomes[_try_write(client, *write_case, lab.workspace)] += 1
        check_equal(
            outcomes.keys() - {"ok", "io_error"},
            set(),
            f"{client.name}: errors with {spare_fd_count} to spare",
        )
        if spare_fd_count == 7:
            _require_service(client, lab.workspace)
    check_equal(outcomes["io_error"] > 0, True, "whether descriptors ever ran out")
    return (
        f"with 0 to 7 to spare, {outcomes['io_error']} requests got io_error and {outcomes['ok']} the right "
        "answer; old bytes intact, none leaked, all served afterwards"
    )


@contextlib.contextmanager
def _limit_fds(client, spare_fd_count):
    client.call(make_request("stat", path="."))  # an HTTP connection is open from here on
    in_use = _list_settled_fds(client)
    free = (number for number in itertools.count() if number not in in_use)
    original_limits = resource.prlimit(client.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(
        client.pid,
        resource.RLIMIT_NOFILE,
        (next(itertools.islice(free, spare_fd_count, None)), original_limits[1]),
    )
    yield
    resource.prlimit(client.pid, resource.RLIMIT_NOFILE, original_limits)
    leaked = _list_settled_fds(client) - in_use
    check_equal(leaked, set(), f"{client.name}: descriptors leaked with {spare_fd_count} to spare")


def _list_settled_fds(client):
    """Return the server's fds once it has closed replaced files, which a write does after responding."""

    def has_replaced_file_open():
        paths = (f"/proc/{client.pid}/fd/{fd}" for fd in client.list_fds() if fd > 2)
        try:
            return any(os.readlink(path).endswith(" (deleted)") for path in paths)
        except FileNotFoundError:  # the fd was closed concurrently
            return True

    wait_until(lambda: not has_replaced_file_open())
    return client.list_fds()


def run_full_audit_log(lab):
    _create_files(lab.workspace)
    disk, error_count = mounts.mount_small_disk(lab, lab.temporary_directory / "logs"), 0
    for start in (clients.start_endpoint, clients.start_daemon):
        log = disk / start.__name__
        client = start(lab, "--audit-log", log)
        with mounts.exhaust_space(disk):
            written = _write_until_error(client, lab.workspace)
            stderr_tail = lab.read_stderr_tail()
            check_equal(
                stderr_tail.count("cannot write the audit log"),
                1,
                f"{client.name}: warnings in {stderr_tail!r}",
            )
            error_count += _require_io_errors(client, _READ_CASES + _WRITE_CASES, lab.workspace)
        _require_service(client, lab.workspace)
        logged = {event.get("sha256") for event in _read_events(log)}
        check_equal(written - logged, set(), f"{client.name}: writes that took effect and are not in the log")
    return (
        f"a line on stderr, then {error_count} requests got io_error; "
        "every write logged once space was available"
    )


def _write_until_error(client, workspace):
    """Return the hashes of the writes that succeeded while the log's last block still had space."""
    written = set()
    for content in map(str, range(1000)):
        if (result := _try_write(client, make_write("note", content), {"note": content}, workspace)) != "ok":
            break
        written.add(hashlib.sha256(content.encode()).hexdigest())
    check_equal(result, "io_error", f"{client.name}: a write while the log's disk is full")
    return written


def _read_events(log):
    for line in log.read_text().splitlines():
        with contextlib.suppress(ValueError):  # the line that the full disk truncated
            yield json.loads(line)


def _start_clients(lab):
    return [clients.start_endpoint(lab), clients.start_daemon(lab)]


def _create_files(workspace):
    (workspace / "directory").mkdir(parents=True, exist_ok=True)
    for name, content in _FILES.items():
        (workspace / name).write_text(content)


def _read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()
    }


def _try_read(client, request, fields):
    reply = client.call(request)
    if get_outcome(reply) == "ok":
        check_equal({name: reply[name] for name in fields}, fields, f"{client.name}: {request}")
    return get_outcome(reply)


def _try_write(client, request, expected_changes, directory):
    """Check that the files match the reply and that no temporary file remains, then restore them."""
    before = _read_files(directory)
    result = get_outcome(client.call(request))
    expected = before | expected_changes if result == "ok" else before
    differing = {name for name, _ in _read_files(directory).items() ^ expected.items()}
    check_equal(differing, set(), f"{client.name}: wrong files after {request.operation} gave {result}")
    if result == "ok":
        for name in expected_changes:
            (directory / name).unlink()
        _create_files(directory)
    return result


def _require_io_errors(client, cases, directory):
    for request, _ in cases:
        check_equal(
            _try_write(client, request, {}, directory), "io_error", f"{client.name}: {request.operation}"
        )
    return len(cases)


def _require_service(client, workspace):
    results = [_try_read(client, *read_case) for read_case in _READ_CASES]
    results += [_try_write(client, *write_case, workspace) for write_case in _WRITE_CASES]
    check_equal(set(results), {"ok"}, f"{client.name}: outcomes without an outage")
