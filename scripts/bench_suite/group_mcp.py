"""`acp-server mcp`, compared with the official MCP filesystem server."""

import contextlib
import itertools

import orjson
import peers

from bench_suite import inputs
from bench_suite.inputs import KIB
from bench_suite.measure import (
    BYTES,
    COARSE_SAMPLING,
    FINE_SAMPLING,
    SECONDS,
    BenchmarkCase,
    PerformanceTarget,
    check_equal,
    measure_median,
    time_call,
)
from bench_suite.pipes import PipeClient
from bench_suite.run_context import ACP_SERVER, get_or_start, read_peak_memory
from support.fake_agent import line

REQUIRED_PEERS = ("server-filesystem",)
OFFICIAL_SERVER_LABEL = "official MCP server"
DIRECTORY_COUNT, FILES_PER_DIRECTORY = 100, 40
_INITIALIZE_PARAMS = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "bench", "version": "1"},
}


@contextlib.contextmanager
def start_server(context, is_acp_server):
    command = (ACP_SERVER, "mcp") if is_acp_server else (peers.get_executable("server-filesystem"),)
    with context.start_process(*command, context.workspace) as process:
        client = PipeClient(process)
        client.decode(client.exchange(line(id=0, method="initialize", params=_INITIALIZE_PARAMS)))
        yield client


def call_tool(client, tool, **arguments):
    """Call `tool`, and return the duration in seconds and the result's text."""
    request = orjson.dumps(
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    )
    seconds, response = time_call(lambda: client.exchange(request + b"\n"))
    result = client.decode(response)
    check_equal(
        (result.get("isError"), len(result["content"])),
        (None, 1),
        f"isError and content block count of {tool}",
    )
    return seconds, result["content"][0]["text"]


def make_read_workload(size):
    def take_sample(context, client):
        path, text = context.make_temporary_path(context.workspace), inputs.generate_text(size)
        path.write_text(text)

        def measure_once():
            seconds, actual = call_tool(client, "read_text_file", path=str(path))
            check_equal(actual, text, "text")
            return seconds

        return measure_median(context, measure_once)

    return take_sample


def make_edit_workload(size):
    def take_sample(context, client):
        path = context.make_temporary_path(context.workspace)
        half = inputs.generate_text(size // 2)
        versions = itertools.count()
        path.write_text(f"{half}\nversion 0;\n{half}")

        def measure_once():
            number = next(versions)
            edits = [{"oldText": f"version {number};", "newText": f"version {number + 1};"}]
            seconds, diff = call_tool(client, "edit_file", path=str(path), edits=edits)
            check_equal(f"\n+version {number + 1};\n" in diff, True, "diff contains the edit")
            return seconds

        seconds = measure_median(context, measure_once)
        check_equal(path.read_text(), f"{half}\nversion {next(versions)};\n{half}", "file content")
        return seconds

    return take_sample


@contextlib.contextmanager
def create_tree(context):
    root = context.make_temporary_path(context.workspace)
    for directory_index in range(DIRECTORY_COUNT):
        (root / f"package{directory_index}").mkdir(parents=True)
        for number in range(FILES_PER_DIRECTORY):
            (root / f"package{directory_index}/module{number}.{'py' if number % 4 else 'md'}").write_text(
                inputs.generate_text(2 * KIB)
            )
    yield str(root)


def make_search_workload(tool, substring, count, **arguments):
    def take_sample(context, client):
        def measure_once():
            seconds, text = call_tool(client, tool, path=get_or_start(context, create_tree), **arguments)
            check_equal(text.count(substring), count, f"occurrences of {substring} in the output of {tool}")
            return seconds

        return measure_median(context, measure_once)

    return take_sample


FILE_COUNT = DIRECTORY_COUNT * FILES_PER_DIRECTORY
NAME_SEARCH = make_search_workload("search_files", ".md", FILE_COUNT // 4, pattern="**/*.md")
TREE_LISTING = make_search_workload("directory_tree", '"file"', FILE_COUNT)
CONTENT_SEARCH = make_search_workload("search_content", "No matches", 1, pattern=r"subtract\(\w+")


def make_memory_sampler(is_acp_server):
    def take_sample(context):
        with start_server(context, is_acp_server) as client:
            for workload in (
                make_read_workload(4 * KIB),
                make_read_workload(200 * KIB),
                make_edit_workload(200 * KIB),
                NAME_SEARCH,
                TREE_LISTING,
            ):
                workload(context, client)
            return read_peak_memory(client.process)

    return take_sample


def make_comparison(name, title, workload, sampling=FINE_SAMPLING):
    def make_sampler(is_acp_server):
        return lambda context: workload(context, get_or_start(context, start_server, is_acp_server))

    return BenchmarkCase(
        name,
        title,
        SECONDS,
        make_sampler(True),
        make_sampler(False),
        OFFICIAL_SERVER_LABEL,
        PerformanceTarget("speedup", 2),
        sampling,
    )


CASES = [
    make_comparison("read-4k", "Read 4 KiB", make_read_workload(4 * KIB)),
    make_comparison("read-200k", "Read 200 KiB", make_read_workload(200 * KIB)),
    make_comparison("edit-4k", "Edit 4 KiB (only ours syncs it)", make_edit_workload(4 * KIB)),
    make_comparison("edit-200k", "Edit 200 KiB (only ours syncs it)", make_edit_workload(200 * KIB)),
    make_comparison("search-names", f"Find by name among {FILE_COUNT:,} files", NAME_SEARCH, COARSE_SAMPLING),
    make_comparison("tree", f"The tree of {FILE_COUNT:,} files", TREE_LISTING, COARSE_SAMPLING),
    BenchmarkCase(
        "search-content",
        f"Search the text of {FILE_COUNT:,} files, 8 MB",
        SECONDS,
        lambda context: CONTENT_SEARCH(context, get_or_start(context, start_server, True)),
        target=PerformanceTarget("absolute"),
        sampling=COARSE_SAMPLING,
    ),
    BenchmarkCase(
        "memory",
        "Peak memory",
        BYTES,
        make_memory_sampler(True),
        make_memory_sampler(False),
        OFFICIAL_SERVER_LABEL,
        PerformanceTarget("ratio", 1),
        COARSE_SAMPLING,
    ),
]
