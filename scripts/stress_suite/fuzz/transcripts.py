"""Fuzz target for transcript files and their builders and matchers."""

import contextlib
import json

from acp_server.conformance import patterns
from acp_server.conformance.transcript import MESSAGE_STEPS, TranscriptError, parse_transcript
from stress_suite.fuzz.inputs import generate_json, generate_list, generate_object, mutate_bytes, pick_one

_HEADER_KEYS = ["transcript", "title", "mode", "tags", "workspace", "options", "files", "recordedBy"]
_ACTIONS = [*MESSAGE_STEPS, "put", "expect", "end", "note"]
_WORDS = ["$repeat", "$join", "$load", "$any", "$absent", "$contains", "$save", "$oneOf", "$allOf", "$not"]
_WORDS += [
    "$exact",
    "$like",
    "${workspace}",
    "${$}",
    "$",
    "a",
    "string",
    "host",
    "text",
    "link",
    "mode",
    "644",
]


def build_transcripts_check(_):
    """Only the two documented errors are raised.

    A BOM and CRLF have no effect, and a recorded value matches itself.
    """
    patterns.MAX_BUILT_CHARACTERS = 100_000  # with the real limit, copying would dominate the run

    def check(provider):
        header = {"transcript": 1} | generate_object(provider, _HEADER_KEYS, _WORDS)
        steps = generate_list(
            provider, 3, lambda: {pick_one(provider, _ACTIONS): generate_object(provider, _WORDS, _WORDS, 3)}
        )
        data = mutate_bytes(provider, "".join(json.dumps(line) + "\n" for line in [header, *steps]).encode())
        transcript = _parse_transcript(data)
        if not data.startswith(b"\xef\xbb\xbf"):
            assert _parse_transcript(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")) == transcript, data

        actual, scope = (
            generate_json(provider, _WORDS),
            patterns.Bindings({"workspace": "/w", "outside": "/o"}),
        )
        for step in getattr(transcript, "steps", []):
            with contextlib.suppress(patterns.PatternError):
                if step.action in MESSAGE_STEPS and MESSAGE_STEPS[step.action][1]:
                    json.dumps(scope.build_value(step.value))
                elif step.action in MESSAGE_STEPS:
                    is_match = scope.matches(step.value, actual)
                    assert "$save" in str(step) or scope.matches({"$not": step.value}, actual) != is_match, (
                        step
                    )

        recorded = _escape_value(actual)
        patterns.validate_pattern(recorded, matching=False)
        assert scope.build_value(recorded) == actual and scope.matches({"$exact": recorded}, actual), actual

    return check


def _parse_transcript(data):
    """Return the parsed transcript, or the line number of the error."""
    *complete_lines, last = data.split(b"\n")
    try:
        return parse_transcript([line + b"\n" for line in complete_lines] + [last])
    except TranscriptError as error:
        assert 1 <= error.line <= len(complete_lines) + 1, data
        return error.line


def _escape_value(item):
    if type(item) is dict:
        return {patterns.escape_key(key): _escape_value(inner) for key, inner in item.items()}
    if type(item) is list:
        return list(map(_escape_value, item))
    return patterns.escape_placeholders(item) if type(item) is str else item
