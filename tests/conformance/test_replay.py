"""The replay engine: mismatch detection, transcript validation and reporting."""

import json
import os
import pty
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from acp_server.conformance import replay
from support.peers import COMMAND, TIMEOUT_SECONDS

HEADER = {"transcript": 1}
MCP = HEADER | {"mode": "mcp"}
ECHO = ["cat"]
PING = {"method": "ping"}
END = {"end": {}}


def build_printing_command(*messages, then="cat >/dev/null"):
    lines = [
        message if type(message) is str else json.dumps({"jsonrpc": "2.0", **message}) for message in messages
    ]
    return ["sh", "-c", f'printf "%s\\n" "$@"; {then}', "sh", *lines]


def build_write_step(path):
    return {"fromAgent": {"id": 1, "method": "fs/write_text_file", "params": {"path": path, "content": "x"}}}


@pytest.fixture
def transcript(tmp_path):
    def write_transcript(*lines, name="t"):
        file = tmp_path / f"{name}.jsonl"
        file.write_text("".join((line if type(line) is str else json.dumps(line)) + "\n" for line in lines))
        return file

    return write_transcript


def run_replay_cli(*arguments, **options):
    return subprocess.run([*COMMAND, "replay", *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("expected", "actual", "difference"),
    [
        ({"a": 1}, {"a": 1.0, "more": 2}, None),
        ({"a": 1}, {"a": True}, "params.a: expected 1, got true"),
        ({"a": None}, {}, "params.a: expected null, got nothing"),
        ([1], [1, 2], "params: expected [1], got [1, 2]"),
        ({"$exact": {"a": {}}}, {"a": {"b": 1}}, "params.a.b: "),
        ({"a": {"$any": True}}, {}, "params.a: "),
        ({"$any": "string"}, 1, "params: "),
        ({"$like": "words"}, "others", None),
        ({"$like": "words"}, None, "params: "),
        ({"a": {"$absent": True}}, {"a": None}, "params.a: "),
        ({"$oneOf": [1, 2]}, 3, "params: "),
        ({"$allOf": [{"$contains": "a"}, {"$not": {"$contains": "b"}}]}, "ac", None),
        ({"$allOf": [{"$contains": "a"}, {"$not": {"$contains": "b"}}]}, "ab", "params: "),
        ([{"$save": "n"}, {"$load": "n"}], [5, 6], "params[1]: expected 5, got 6"),
        ({"${$}ref": "${$}{workspace} ${other}"}, {"$ref": "${workspace} ${other}"}, None),
        ({"$repeat": ["x", 900]}, "x" * 500 + "y", "from character 480 of 900; got 501"),
    ],
)
def test_matchers(transcript, expected, actual, difference):
    file = transcript(HEADER, {"toAgent": PING | {"params": expected}})
    outcome = replay(file, build_printing_command(PING | {"params": actual}))
    assert outcome.passed == (difference is None)
    assert (difference or "") in outcome.explain()


def test_responses_are_unordered_and_calls_are_ordered(transcript):
    one, two, a, b = {"id": 1, "result": 1}, {"id": 2, "result": 2}, {"method": "a"}, {"method": "b"}
    file = transcript(HEADER, *({"toAgent": message} for message in (one, a, two, b)), END)
    replay(file, build_printing_command(two, a, b, one)).check()
    assert 'method: expected "a", got "b"' in replay(file, build_printing_command(one, b, two, a)).explain()
    assert not replay(transcript(HEADER, {"toAgent": a, "next": True}), build_printing_command(one, a)).passed


def test_program_chooses_request_ids(transcript):
    file = transcript(
        HEADER,
        {"toAgent": PING | {"id": 0}},
        {"fromAgent": {"id": 0, "result": {}}},
        {"toAgent": {"id": "mine", "result": {}}},
    )
    replay(file, build_printing_command(PING | {"id": "mine"}, then="cat")).check()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (build_printing_command(PING, PING), "sent unexpected messages"),
        (build_printing_command("Welcome!", PING), 'got "Welcome!"'),
        (build_printing_command(PING, then="exit 4"), "exited with status 4"),
        (build_printing_command(then="echo out of luck >&2; exit 3"), "stderr: out of luck"),
        (build_printing_command(then="kill -9 $$"), "killed by signal 9"),
        (build_printing_command(PING, then="touch .tmp"), ".tmp: appeared"),
        (build_printing_command(PING, then="chmod 600 a"), "a: changed"),
        (build_printing_command(PING, then="rm a"), "a: disappeared"),
        (build_printing_command(PING, then="echo >../b"), "../b: appeared"),
    ],
)
def test_nonconforming_program_fails(transcript, command, cause):
    outcome = replay(transcript(HEADER | {"files": {"a": "text"}}, {"toAgent": PING}, END), command)
    assert outcome.status == "failed"
    assert cause in outcome.explain()


@pytest.mark.parametrize(
    "expected",
    [
        None,
        "other",
        {"text": "text", "mode": "600"},
        {"base64": ""},
        {"sha256": "0"},
        {"folder": True},
        {"link": "b"},
    ],
)
def test_file_mismatch_fails(transcript, expected):
    file = transcript(HEADER | {"files": {"a": "text"}}, {"expect": {"a": expected, "b": {"any": True}}})
    (problem,) = replay(file, ECHO).problems
    assert [detail[0] for detail in problem.details] == ["a"]


@pytest.mark.parametrize(
    ("header", "step", "script"),
    [
        (HEADER, {"toAgent": PING}, "sleep 600"),
        (HEADER, {"fromAgent": {"$repeat": ["x", 5_000_000]}}, "sleep 600"),
        (HEADER, {"toAgent": PING}, """yes '{"id": 1}'"""),
        (HEADER | {"mode": "host"}, {"toAgent": PING}, "sleep 600"),
    ],
)
def test_hanging_program_times_out_and_is_terminated(transcript, tmp_path, header, step, script):
    pid_file = tmp_path / "pid"
    outcome = replay(transcript(header, step), ["sh", "-c", f"echo $$ >{pid_file}; exec {script}"], timeout=1)
    assert ":2: timed out waiting for the program after 1 s" in outcome.explain()
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


@pytest.mark.parametrize(
    ("lines", "line", "cause"),
    [
        ([], 1, "empty"),
        ([{"id": 1}], 1, "not a transcript"),
        ([{"transcript": 3}], 1, "version 3"),
        ([HEADER | {"mode": "daemon"}], 1, "mode must be one of"),
        ([HEADER | {"command": "x"}], 1, 'unknown field "command"'),
        ([HEADER | {"files": {"a": 7}}], 1, "text takes a string"),
        ([HEADER | {"files": {"a": {"base64": "!"}}}], 1, "base64"),
        ([HEADER | {"files": {"a": {"text": "", "encoding": "klingon"}}}], 1, "klingon"),
        ([HEADER | {"files": {"a": {"text": "", "mode": "4755"}}}], 1, "three octal digits"),
        ([HEADER | {"options": {"hide": "x"}}], 1, "takes a list"),
        ([HEADER, "", '{"toAgent": {'], 3, "not one JSON value"),
        ([HEADER, "[" * 100_000], 2, "while decoding a JSON array"),
        ([HEADER, {"toEditor": PING}], 2, '"mode": "host"'),
        ([HEADER, {"toAgent": PING, "fromAgent": PING}], 2, "a step must have exactly one of"),
        ([HEADER, {"toAgent": {"id": {"$anything": True}}}], 2, "not an operator"),
        ([HEADER, {"fromAgent": {"id": {"$any": True}}}], 2, "is a matcher"),
        ([HEADER, {"fromAgent": {"id": {"$load": "n"}}}], 2, "nothing has been saved"),
        ([HEADER, {"fromAgent": {"$repeat": ["x", 10**12]}}], 2, "builds at most"),
        ([HEADER, {"options": {"encoding": "ascii"}}], 2, "only add to lists"),
        ([HEADER, END, {"put": {}}], 3, "follow the end"),
    ],
)
def test_malformed_transcript_reports_line_number(transcript, lines, line, cause):
    file = transcript(*lines)
    outcome = replay(file, ECHO)
    assert outcome.status == "error"
    assert outcome.explain().startswith(f"{file}:{line}: ") and cause in outcome.explain()


def test_bom_and_crlf_are_accepted(transcript):
    file = transcript(
        HEADER | {"files": {"a": "x\n"}}, {"fromAgent": PING}, {"toAgent": PING}, {"end": {"a": "x\n"}}
    )
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    replay(file, ECHO).check()


ESCAPES = {
    "an absolute file": lambda outside: [HEADER | {"files": {f"{outside}/new": "x"}}],
    "a parent traversal": lambda outside: [HEADER, {"put": {f"{'../' * 30}{outside}/secret.txt": None}}],
    "an expected file": lambda outside: [HEADER, {"expect": {f"{outside}/secret.txt": ""}}],
    "the workspace": lambda outside: [HEADER | {"workspace": f"{outside}/new"}],
    "a link": lambda outside: [HEADER | {"files": {"a": {"link": outside}}}],
    "chained links": lambda _: [HEADER | {"files": {"a": {"link": "b/.."}, "b": {"link": ".."}}}],
    "an option's directory": lambda outside: [HEADER | {"options": {"allow-write": [outside]}}],
    "an option's file": lambda outside: [HEADER | {"options": {"audit-log": f"{outside}/new"}}],
    "a path": lambda outside: [HEADER, build_write_step(f"{outside}/new")],
    "a relative path": lambda _: [HEADER, build_write_step("../../new")],
    "a home path": lambda _: [HEADER, build_write_step("~/new")],
    "a path through a link": lambda _: [
        HEADER | {"files": {"up": {"link": ".."}}},
        build_write_step("up/../new"),
    ],
    "a joined path": lambda outside: [HEADER, build_write_step({"$join": [outside, "/new"]})],
    "a path in text": lambda outside: [HEADER, {"fromAgent": f'{{"path": "{outside}/new", "path": "a"}}'}],
    "a path in invalid JSON": lambda outside: [HEADER, {"fromAgent": f'{{"path": "{outside}/new",}}'}],
    "a session": lambda outside: [
        HEADER,
        {"fromAgent": [PING | {"params": {"additionalDirectories": [outside]}}]},
    ],
    "a path from a session": lambda _: [
        HEADER,
        {"fromAgent": {"cwd": "${outside}"}},
        build_write_step("../new"),
    ],
    "an MCP root": lambda outside: [
        MCP,
        {"fromAgent": {"result": {"roots": [{"uri": f"file://{outside}"}]}}},
    ],
    "a percent-encoded MCP root": lambda _: [MCP, {"fromAgent": {"uri": "file://${outside}/%2e%2e"}}],
    "an MCP move": lambda outside: [MCP, {"fromAgent": {"source": "a", "destination": f"{outside}/new"}}],
    "a terminal": lambda _: [HEADER, {"fromAgent": {"method": "terminal/create"}}],
    "an MCP server": lambda _: [HEADER, {"fromAgent": {"params": {"mcpServers": [{"command": "true"}]}}}],
}


@pytest.mark.parametrize("scenario", ESCAPES)
def test_transcript_cannot_escape_scratch_directory(transcript, outside, scenario):
    lines = ESCAPES[scenario](str(outside))
    outcome = replay(transcript(*lines), ECHO)
    assert (outcome.status, outcome.problems[0].line) == ("error", len(lines))
    assert os.listdir(outside) == ["secret.txt"] and "outside secret" not in outcome.explain()


def test_option_values_and_files_are_not_executed(transcript, tmp_path):
    payload = f"open({str(tmp_path / 'ran')!r}, 'w')"
    files = {"acp_server.py": payload, "json.py": payload}
    header = HEADER | {"files": files, "options": {"hide": [f"--record={tmp_path}/ran"]}}
    for command in ([], [sys.executable, "-m", "acp_server"]):
        replay(
            transcript(header, {"fromAgent": "{"}, {"toAgent": {"id": None}}),
            command,
            timeout=TIMEOUT_SECONDS,
        ).check()
    assert not (tmp_path / "ran").exists()


def test_cli_reports_each_transcript_and_writes_junit(transcript, tmp_path):
    unprintable = "\x1b[2J\0<&[bold]\ud800é"
    transcript(HEADER | {"title": unprintable}, name="a")
    transcript(HEADER, {"fromAgent": {"method": unprintable}}, {"toAgent": PING}, name="b\x1b")
    transcript("nonsense", name="c")
    (tmp_path / "program").write_text("#!/bin/sh\nexec cat\n")
    (tmp_path / "program").chmod(0o755)
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = run_replay_cli(".", "--junit", "junit.xml", "--", "./program", cwd=tmp_path, env=ascii_only)
    lines = result.stdout.splitlines()
    assert result.returncode == 1 and all(line.isprintable() for line in lines)
    assert [line.split()[:2] for line in lines if line[0] != " "][:3] == [
        ["ok", "a"],
        ["FAIL", r"b\x1b"],
        ["ERROR", "c"],
    ]
    assert lines[-1].startswith("1 passed, 1 failed, 1 could not be replayed")
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert "<&[bold]" in suite.find("testcase/failure").text


def test_cli_filters_by_tag_and_mode(transcript, tmp_path):
    for name, tags, mode in [
        ("a", ["x"], "host"),
        ("b", ["x"], "endpoint"),
        ("c", ["x", "y"], "host"),
        ("d", [], "host"),
    ]:
        transcript(HEADER | {"tags": tags, "mode": mode}, name=name)
    result = run_replay_cli(tmp_path, "--tag", "x", "--tag", "host", "--skip-tag", "y", "--", *ECHO)
    assert result.returncode == 0 and result.stdout.startswith("ok    a\n1 passed")


@pytest.mark.parametrize(
    "arguments", [["missing"], ["--tag", "none"], ["--timeout", "0"], ["--", "no-such-program"]]
)
def test_usage_error_prints_one_line(arguments):
    result = run_replay_cli(*arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_progress_is_shown_on_terminal(transcript, cleanup):
    master_fd, slave_fd = pty.openpty()
    cleanup.callback(os.close, master_fd)
    cleanup.callback(os.close, slave_fd)
    command = [*COMMAND, "replay", transcript(HEADER), "--", *ECHO]
    with subprocess.Popen(command, stdout=slave_fd, env=os.environ | {"TERM": "xterm"}):
        output = b""
        while b"passed" not in output:
            output += os.read(master_fd, 65536)
    assert b"0/1" in output
