import json
import os
import subprocess
import sys

import pytest

from support.peers import COMMAND, TIMEOUT_SECONDS, Server


def format_event(path, session="s", time="2026-03-01T12:00:00.000+00:00", **fields):
    defaults = {"v": 1, "time": time, "session": session, "intent": "read", "path": path, "outcome": "ok"}
    return json.dumps(defaults | fields) + "\n"


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def run_log(log_path):
    def run(*options, status=0):
        environment = os.environ | {"TZ": "XXX-2"}
        result = subprocess.run(
            [*COMMAND, "log", log_path, *options], capture_output=True, text=True, env=environment
        )
        assert result.returncode == status, result.stderr
        return result

    return run


def parse_paths(result):
    return [json.loads(line)["path"] for line in result.stdout.splitlines()]


def test_summary_groups_changes_denials_and_reads_by_session(start, root, outside, log_path, run_log):
    server = start("--audit-log", log_path)
    server.write("a", "text", session="zeta")
    for path in ("a", root / "a", outside / "secret.txt", "missing"):
        server.read(path, session="zeta")
    server.read("a", session="alpha")
    server.call("_workspace/list", path=".")
    server.finish()
    lines = [line.split() for line in run_log().stdout.splitlines() if line and "ACTION" not in line]
    assert [[*words[:2], *words[4:]] if words[1].isdigit() else words[:2] for words in lines] == [
        ["Session", "zeta"],
        ["changed", "1", f"{root}/a"],
        ["refused", "1", f"{outside}/secret.txt"],
        ["read:", "path_outside_workspace:"],
        ["failed", "1", f"{root}/missing"],
        ["read:", "path_not_found:"],
        ["read", "2", f"{root}/a"],
        ["Session", "alpha"],
        ["read", "1", f"{root}/a"],
        ["No", "session"],
        ["listed", "1", str(root)],
    ]
    assert run_log("--json").stdout == log_path.read_text()


def test_changes_to_one_file_are_sorted_by_time(log_path, run_log):
    defaults = {"v": 1, "type": "fs.changed", "path": "/a", "by": "turn"}
    events = [
        defaults | {"time": f"2026-03-01T12:00:0{turn}Z", "change": change, "turn": turn}
        for turn, change in enumerate(["modified", "deleted", "added"], 1)
    ]
    log_path.write_text("".join(json.dumps(event) + "\n" for event in events))
    reasons = [line.strip() for line in run_log().stdout.splitlines() if "in turn" in line]
    assert reasons == ["modified in turn 1", "deleted in turn 2", "added in turn 3"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--session", "t", "--session", "u"], ["/late", "/future"]),
        (["--refused"], ["/late"]),
        (["--since", "2026-03-01T13:00Z", "--until", "2026-03-02"], ["/late"]),
        (["--until", "2026-03-01T15:00"], ["/early"]),  # two hours east of UTC
        (["--since", "15m"], ["/future"]),
    ],
)
def test_filters_select_matching_events(log_path, run_log, options, expected):
    log_path.write_text(
        format_event("/early", outcome="failed", errorKind="path_not_found")
        + format_event(
            "/late", "t", "2026-03-01T13:00:00.000+00:00", outcome="refused", errorKind="binary_file"
        )
        + format_event("/future", "u", "2999-01-01T00:00:00.000+00:00")
    )
    assert parse_paths(run_log("--json", *options)) == expected


def test_valid_events_survive_bom_crlf_and_truncated_lines(log_path, run_log):
    lines = [
        "\ufeff",
        format_event("/a"),
        "\n",
        format_event("/torn")[:30],
        "\n[]\n",
        format_event("/b"),
        format_event("/cut")[:-9],
    ]
    log_path.write_text("".join(lines), "utf-8", newline="\r\n")
    result = run_log("--json")
    assert parse_paths(result) == ["/a", "/b"]
    assert result.stderr == "acp-server: skipped 3 malformed line(s), from line 3\n"


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_control_characters_are_escaped(log_path, run_log, options):
    control_characters = "\x1b[2J\r\n\x9b\u202e"
    log_path.write_text(
        format_event(
            f"/a{control_characters}",
            control_characters,
            outcome="refused",
            errorKind="parse_error",
            message=control_characters,
        )
    )
    lines = run_log(*options).stdout.split("\n")
    assert all(line.isprintable() for line in lines)
    assert "".join(lines).count(r"\u202e") == 3


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (None, [], "No such file"),
        ("a shopping list\n", [], "is not an audit log"),
        (format_event("/a") + format_event("/b", v=2), [], "line 2"),
        ("", ["--since", "yesterday"], "'yesterday' is not a time"),
    ],
)
def test_invalid_input_prints_one_line_error(log_path, run_log, content, options, cause):
    if content is not None:
        log_path.write_text(content)
    result = run_log(*options, status=2)
    assert cause in result.stderr and result.stderr.count("\n") == 1
    assert not result.stdout


def test_empty_log_prints_no_events(log_path, run_log):
    log_path.touch()
    assert run_log().stdout == "No events.\n"


def test_follow_handles_partial_lines_and_rotation(log_path, cleanup):
    log_path.write_text(format_event("/first") + format_event("/second")[:20])
    follower = Server("log", "--follow", log_path)
    cleanup.callback(follower.close)
    assert follower.receive_line().endswith(b"  s  read     /first")
    with log_path.open("a") as file:
        file.write(format_event("/second")[20:])
    assert follower.receive_line().endswith(b"/second")
    log_path.unlink()
    log_path.write_text(format_event("/replaced") * 3)
    assert [follower.receive_line().split()[-1] for _ in range(3)] == [b"/replaced"] * 3
    log_path.write_text(format_event("/cut\x1b"))
    assert follower.receive_line().endswith(rb"/cut\x1b")


def test_memory_does_not_grow_with_the_number_of_files(log_path):
    script = "import sys, tracemalloc; from acp_server.cli.log import main; tracemalloc.start()\n"
    script += "main(sys.argv[1:]); print(tracemalloc.get_traced_memory()[1])"
    paths = [f"/{number:05}/{'x' * 1000}" for number in range(20_000)]
    log_path.write_text("".join(map(format_event, [*paths, paths[0]])))
    output = subprocess.check_output(
        [sys.executable, "-c", script, log_path], text=True, timeout=TIMEOUT_SECONDS
    )
    _, _, *rows, peak = output.splitlines()
    assert [row.split()[-1] for row in rows] == paths
    assert [row.split()[1] for row in rows[:2]] == ["2", "1"]
    assert int(peak) < log_path.stat().st_size / 2
