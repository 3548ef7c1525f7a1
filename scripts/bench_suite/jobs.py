"""Interface-independent workloads, each with a check of its result.

A job is a function that takes the `RunContext` and returns the steps to repeat. Steps use the HTTP API's
operation and parameter names.
"""

import base64
import hashlib
import itertools
from collections.abc import Callable
from typing import NamedTuple

from acp_server.fs import Workspace
from bench_suite import inputs
from bench_suite.inputs import CODE, LOG, LOG_LINE_BYTES, generate_text
from bench_suite.measure import check_equal, measure_median, time_call

LIST_PAGE_SIZE = 2000


class JobStep(NamedTuple):
    operation: str
    params: dict
    check: Callable


def measure_latency(context, client, job):
    """Return the median time from sending a request to its response's last byte. Checks every response."""
    steps = itertools.cycle([(client.prepare(step), step.check) for step in job(context)])

    def measure_once():
        call, check = next(steps)
        seconds, response = time_call(call)
        check(client.decode(response))
        return seconds

    return measure_median(context, measure_once)


def _make_job(operation, source, check, key="path", **params):
    return lambda context: [JobStep(operation, {key: str(source.materialize(context)), **params}, check)]


def make_read_job(size, line=CODE, name="code", encoding="utf-8"):
    def check(result):
        check_equal(result["content"], generate_text(size, line), "content")

    return _make_job("read", inputs.define_text_file(size, line, name, encoding), check)


def make_line_range_job(log_size, offset=0):
    first_index = offset // LOG_LINE_BYTES
    expected = [LOG.rstrip() % number for number in range(first_index, first_index + 10)]

    def check(result):
        check_equal(result["content"].splitlines(), expected, "lines")

    return _make_job("read", inputs.define_log_file(log_size), check, line=first_index + 1, limit=10)


def make_cursor_job(log_size, offset):
    """Return a job that reads ten lines at `offset`, using the cursor of the preceding page."""

    def build_steps(context):
        ((_, params, check),) = make_line_range_job(log_size, offset)(context)
        workspace = Workspace(context.workspace, trusted=False)
        cursor = workspace.read_text(params["path"], line=params["line"] - 1, limit=1).next_cursor
        return [JobStep("page", {"path": params["path"], "cursor": cursor, "limit": 10}, check)]

    return build_steps


def make_read_bytes_job(size):
    def check(result):
        data = result.get("data") or base64.b64decode(result["contentBase64"])
        check_equal(data, generate_text(size).encode(), "bytes")

    return _make_job("read_bytes", inputs.define_text_file(size), check, maxBytes=size)


def make_stat_job(size):
    return _make_job(
        "stat", inputs.define_text_file(size), lambda result: check_equal(result["sizeBytes"], size, "size")
    )


def make_list_job(count):
    expected = inputs.list_entry_names(min(count, LIST_PAGE_SIZE))

    def check(result):
        check_equal(sorted(entry["name"] for entry in result["entries"]), expected, "entries")

    return _make_job("list", inputs.define_directory(count), check)


def make_glob_job(count):
    def build_steps(context):
        root = inputs.define_repository(count).materialize(context)
        expected = sorted(name for name in inputs.list_tree_paths(count) if name.endswith(".py"))

        def check(result):
            matches = sorted(match.rpartition(f"{root.name}/")[2] for match in result["matches"])
            check_equal(matches, expected, "matches")

        return [JobStep("glob", {"pattern": "**/*.py", "cwd": str(root), "maxResults": 50_000}, check)]

    return build_steps


def make_modify_job(operation, size, line=CODE):
    """Return a job whose two steps replace a new file's first word and restore it, using `operation`."""

    def build_steps(context):
        path, suffix = context.make_temporary_path(context.workspace), generate_text(size - 4, line)
        path.write_text("tick" + suffix)

        def make_step(old_text, new_text):
            before, after = (old_text + suffix).encode(), (new_text + suffix).encode()
            params = {"path": str(path), "expectedHash": f"sha256:{hashlib.sha256(before).hexdigest()}"}
            if operation == "write":
                params |= {"content": new_text + suffix, "mode": "replace"}
            else:
                params |= {"oldText": old_text, "newText": new_text}
            return JobStep(operation, params, lambda _: check_equal(path.read_bytes(), after, "file content"))

        return [make_step("tick", "tock"), make_step("tock", "tick")]

    return build_steps
