"""Eight processes concurrently append lines to one file with hash-checked edits. No line may be lost."""

import concurrent.futures

from bench_suite.measure import check_equal

from stress_suite import clients
from stress_suite.clients import get_outcome, make_edit, make_request

_PROCESS_COUNT = 8
_END_MARKER = "END\n"


def run(lab):
    lines_per_process = 15 if lab.quick else 250
    file = lab.workspace / "file"
    file.write_text(_END_MARKER)
    editors = [clients.start_daemon(lab), *(clients.start_endpoint(lab) for _ in range(_PROCESS_COUNT - 1))]
    lines = [[f"{editor.pid} {number}\n" for number in range(lines_per_process)] for editor in editors]
    threads = concurrent.futures.ThreadPoolExecutor(_PROCESS_COUNT)
    lab.callback(threads.shutdown, wait=False)
    conflict_count = sum(threads.map(_add_lines, editors, lines))

    actual_lines = file.read_text().removesuffix(_END_MARKER).splitlines(keepends=True)
    check_equal(len(actual_lines), lines_per_process * _PROCESS_COUNT, "lines in the file")
    for editor, expected_lines in zip(editors, lines, strict=True):
        check_equal(
            [line for line in actual_lines if line.startswith(f"{editor.pid} ")],
            expected_lines,
            "the lines of one process",
        )
    check_equal(conflict_count > 0, True, "whether the processes ever collided")
    check_equal(list(lab.workspace.iterdir()), [file], "the files left")
    return (
        f"{_PROCESS_COUNT} processes, {len(actual_lines):,} edits, "
        f"{conflict_count:,} hash_mismatch retries, 0 lost"
    )


def _add_lines(client, lines):
    conflict_count = 0
    for line in lines:
        while (result := _try_add_line(client, line)) == "hash_mismatch":
            conflict_count += 1
        check_equal(result, "ok", "an edit")
    return conflict_count


def _try_add_line(client, line):
    reply = client.call(make_request("read", path="file"))
    check_equal(
        reply.get("content", "").endswith(_END_MARKER),
        True,
        f"whether a read was whole ({get_outcome(reply)})",
    )
    return get_outcome(client.call(make_edit("file", reply["content"], _END_MARKER, line + _END_MARKER)))
