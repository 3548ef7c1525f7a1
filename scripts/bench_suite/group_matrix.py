"""Each feature through each interface, on inputs of several sizes, with and without the audit log."""

import contextlib
import functools

import attrs

from acp_server.fs import Audit, Workspace
from bench_suite import jobs, pipes, web
from bench_suite.inputs import CRLF, KIB, MIB, PROSE
from bench_suite.measure import MB, SECONDS, BenchmarkCase, PerformanceTarget, Sampling
from bench_suite.run_context import get_or_start

REQUIRED_PEERS = ()
BRIEF_SAMPLING = Sampling(3, 1, 0.03)
MAX_READ_BYTES = 5 * MIB

_ONE_LINE = "%07d,"
_DEEP_PATH = "nested/" * 40 + "code"

# Through the host, an agent can call only fs/read_text_file and fs/write_text_file.
ACP_JOBS = {
    "read-4k": ("Read 4 KiB", jobs.make_read_job(4 * KIB)),
    "read-200k": ("Read 200 KiB", jobs.make_read_job(200 * KIB)),
    "read-2m": ("Read 2,000 KiB", jobs.make_read_job(2000 * KIB)),
    "non-ascii-4k": ("Read 4 KiB, not ASCII", jobs.make_read_job(4 * KIB, PROSE, "prose")),
    "non-ascii-200k": ("Read 200 KiB, not ASCII", jobs.make_read_job(200 * KIB, PROSE, "prose")),
    "non-ascii-2m": ("Read 2,000 KiB, not ASCII", jobs.make_read_job(2000 * KIB, PROSE, "prose")),
    "utf16-200k": (
        "Read 200 KiB of text kept as UTF-16",
        jobs.make_read_job(200 * KIB, PROSE, "utf16", "utf-16"),
    ),
    "crlf-200k": ("Read 200 KiB with CRLF", jobs.make_read_job(200 * KIB, CRLF, "crlf")),
    "deep": ("Read 4 KiB, 40 folders down", jobs.make_read_job(4 * KIB, name=_DEEP_PATH)),
    "long-line": ("Read one 5 MiB line", jobs.make_read_job(5 * MIB, _ONE_LINE, "line")),
    "window-200k": ("Ten lines, 100 KiB into 200 KiB", jobs.make_line_range_job(200 * KIB, 100 * KIB)),
    "window-800k": ("Ten lines, 800 KiB into a log", jobs.make_line_range_job(20 * MB, 800 * KIB)),
    "window-8m": ("Ten lines, 8 MiB into a log", jobs.make_line_range_job(20 * MB, 8 * MIB)),
    "write-4k": ("Write 4 KiB", jobs.make_modify_job("write", 4 * KIB)),
    "write-500k": ("Write 500 KiB", jobs.make_modify_job("write", 500 * KIB)),
    "write-5m": ("Write 5 MiB", jobs.make_modify_job("write", 5 * MIB)),
    "write-non-ascii": ("Write 5 MiB, not ASCII", jobs.make_modify_job("write", 5 * MIB, PROSE)),
    "write-crlf": ("Write 5 MiB with CRLF", jobs.make_modify_job("write", 5 * MIB, CRLF)),
}
EXTENSION_JOBS = {
    "cursor-8m": ("Ten lines by cursor, 8 MiB into a log", jobs.make_cursor_job(20 * MB, 8 * MIB)),
    "edit-4k": ("Edit 4 KiB", jobs.make_modify_job("edit", 4 * KIB)),
    "edit-500k": ("Edit 500 KiB", jobs.make_modify_job("edit", 500 * KIB)),
    "edit-5m": ("Edit 5 MiB", jobs.make_modify_job("edit", 5 * MIB)),
    "edit-non-ascii": ("Edit 5 MiB, not ASCII", jobs.make_modify_job("edit", 5 * MIB, PROSE)),
    "bytes-4k": ("Read 4 KiB of bytes", jobs.make_read_bytes_job(4 * KIB)),
    "bytes-200k": ("Read 200 KiB of bytes", jobs.make_read_bytes_job(200 * KIB)),
    "bytes-2m": ("Read 2,000 KiB of bytes", jobs.make_read_bytes_job(2000 * KIB)),
    "stat": ("Stat", jobs.make_stat_job(4 * KIB)),
    "list-100": ("List 100 entries", jobs.make_list_job(100)),
    "list-10k": ("First page of 10,000 entries", jobs.make_list_job(10_000)),
    "list-100k": ("First page of 100,000 entries", jobs.make_list_job(100_000)),
    "glob-480": ("`**/*.py` in 480 files", jobs.make_glob_job(480)),
    "glob-4800": ("`**/*.py` in 4,800 files", jobs.make_glob_job(4800)),
    "glob-48k": ("`**/*.py` in 48,000 files", jobs.make_glob_job(48_000)),
}


_LIBRARY_NAMES = {
    "read": "read_text",
    "page": "read_text",
    "write": "write_text",
    "list": "list_folder",
    "expectedHash": "expected_hash",
    "oldText": "old_text",
    "newText": "new_text",
    "maxBytes": "max_bytes",
    "maxResults": "limit",
}


class LibraryClient:
    """Adapts an in-process `Workspace` to the clients' `prepare` and `decode` interface."""

    def __init__(self, workspace):
        self._workspace = workspace

    def prepare(self, step):
        method = getattr(self._workspace, _LIBRARY_NAMES.get(step.operation, step.operation))
        params = {_LIBRARY_NAMES.get(name, name): value for name, value in step.params.items()}
        return functools.partial(method, **params)

    @staticmethod
    def decode(result):
        fields = attrs.asdict(result)
        fields["entries"] = [{"name": name} for name in fields.get("names", ())]
        return {**fields, "sizeBytes": fields.get("size_bytes"), "matches": fields.get("paths")}


def _build_options(context, is_audited):
    return f"--max-read-bytes={MAX_READ_BYTES}", *(
        ["--audit-log", context.make_temporary_path()] if is_audited else []
    )


def _start_endpoint(context, is_audited):
    return pipes.start_endpoint(context, *_build_options(context, is_audited))


@contextlib.contextmanager
def _start_host(context, is_audited):
    with pipes.start_host(context, *_build_options(context, is_audited)) as (_, agent):
        yield agent


def _start_daemon(context, is_audited):
    return web.start_daemon(context, *_build_options(context, is_audited))


@contextlib.contextmanager
def _open_library(context, is_audited):
    audit = Audit(context.make_temporary_path()) if is_audited else None
    yield LibraryClient(
        Workspace(context.workspace, trusted=True, max_read_bytes=MAX_READ_BYTES, audit=audit)
    )


INTERFACES = {"pipes": _start_endpoint, "host": _start_host, "http": _start_daemon, "library": _open_library}


def make_case(name, title, job, interface):
    def make_sampler(is_audited):
        return lambda context: jobs.measure_latency(
            context, get_or_start(context, INTERFACES[interface], is_audited), job
        )

    return BenchmarkCase(
        f"{name}/{interface}",
        title,
        SECONDS,
        make_sampler(True),
        make_sampler(False),
        "no log",
        PerformanceTarget("ratio"),
        BRIEF_SAMPLING,
    )


CASES = [
    make_case(name, title, job, interface)
    for name, (title, job) in (ACP_JOBS | EXTENSION_JOBS).items()
    for interface in INTERFACES
    if interface != "host" or name in ACP_JOBS
]
