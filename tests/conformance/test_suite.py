"""The built-in suite passes against acp-server, and fails against faulty programs."""

import json
import sys
import typing
from pathlib import Path

import pytest

from acp_server.conformance import find_transcripts, replay
from acp_server.conformance.transcript import FORMAT_VERSION
from acp_server.fs import ErrorKind
from support.peers import TIMEOUT_SECONDS

SUITE = {file.stem: file for file in find_transcripts()}
FAULTY_COMMAND = [sys.executable, str(Path(__file__).with_name("faulty.py"))]
UNCHECKED_HOST_COMMAND = [sys.executable, str(Path(__file__).parents[2] / "scripts/unchecked_host.py")]


@pytest.mark.parametrize("name", SUITE)
def test_builtin_transcript_passes(name):
    replay(SUITE[name], timeout=TIMEOUT_SECONDS).check()


def test_each_transcript_is_tagged_acp_or_boundary():
    acp, boundary = find_transcripts(tags=["acp"]), find_transcripts(tags=["boundary"])
    assert acp and sorted(acp + boundary) == sorted(SUITE.values())
    for file in acp:
        assert "errorKind" not in file.read_text("utf-8") and '"options": {' not in file.read_text("utf-8")


def test_each_transcript_has_current_version_and_correct_sandbox_tag():
    for name, file in SUITE.items():
        header = json.loads(file.read_bytes().splitlines()[0])
        uses_sandbox = header.get("mode") == "host" and "no-sandbox" not in header.get("options", {})
        assert (header["transcript"], "sandbox" in header["tags"]) == (FORMAT_VERSION, uses_sandbox), name


def test_suite_covers_all_error_kinds_except_internal():
    text = SUITE["errors-kinds"].read_text("utf-8") + SUITE["endpoint-untrusted"].read_text("utf-8")
    assert [kind for kind in typing.get_args(ErrorKind) if kind not in text] == ["internal_error"]


@pytest.mark.parametrize(
    ("fault", "name", "reason"),
    [
        ("reads escape the workspace", "paths-outside", "not for the agent"),
        ("writes follow links", "links-inside", "src/real.txt: changed"),
        ("long reads are truncated", "reads-limits", "file_too_large"),
        ("trust is ignored", "endpoint-untrusted", "new/b.txt: appeared"),
        ("CRLF is lost", "formats-inherited", r'crlf.txt.text: expected "c\r\nd\r\n", got "c\nd\n"'),
        ("stale writes pass", "host-stale-writes", 'a.txt.text: expected "two", got "mine"'),
    ],
)
def test_injected_fault_is_detected(fault, name, reason):
    outcome = replay(SUITE[name], [*FAULTY_COMMAND, fault], timeout=TIMEOUT_SECONDS)
    assert outcome.status == "failed"
    assert reason in outcome.explain()


@pytest.mark.parametrize("name", ["acp-write", "acp-host-turn"])
def test_unchecked_host_passes_acp_transcripts(name):
    replay(SUITE[name], UNCHECKED_HOST_COMMAND, timeout=TIMEOUT_SECONDS).check()


def test_unchecked_host_fails_on_outside_access():
    problems = replay(SUITE["links-outside"], UNCHECKED_HOST_COMMAND, timeout=TIMEOUT_SECONDS).problems
    assert "not for the agent" in problems[0].details[-1]
    assert "../secret.txt: changed" in problems[-1].details
