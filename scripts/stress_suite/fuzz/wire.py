"""Fuzz targets for line framing and JSON-RPC dispatch."""

import functools
import json
import logging

from acp_server.adapter import convert_to_rpc_error
from acp_server.fs import Caller, Workspace
from acp_server.operations import OPERATIONS
from acp_server.protocol.connection import Connection
from acp_server.protocol.framing import DroppedMessage, LineSplitter
from stress_suite.fuzz.inputs import (
    generate_json,
    generate_list,
    generate_object,
    generate_text,
    mutate_bytes,
    pick_one,
)

_MAX_LINE_BYTES = 48
_TOKENS = [
    "\n",
    "\r",
    " ",
    "{",
    '"jsonrpc":"2.0",',
    '"id":',
    "7",
    "0",
    "-",
    '"a"',
    ",",
    '"method"',
    '"result"',
]
_PARAMS = [
    "path",
    "line",
    "limit",
    "maxBytes",
    "cursor",
    "encoding",
    "offset",
    "pattern",
    "cwd",
    "maxResults",
]
_PARAMS += ["includeIgnored", "content", "mode", "bom", "lineEnding", "expectedHash", "oldText", "newText"]
_WORDS = ["file", ".", "/", "*", "2.0", "utf-16", "cp1252", "shift_jis", "create", "overwrite", "crlf"]


def build_framing_check(_):
    """The lines equal those of `bytes.split`, regardless of chunk boundaries."""

    def check(provider):
        stream = generate_text(provider, [*_TOKENS, "x" * 20], 60).encode()
        splitter, lines, rest = LineSplitter(_MAX_LINE_BYTES), [], stream
        while rest:
            size = provider.ConsumeIntInRange(1, _MAX_LINE_BYTES)
            lines += splitter.feed(rest[:size])
            rest = rest[size:]
        lines += splitter.finish()
        expected = stream.removesuffix(b"\n").split(b"\n") if stream else []
        assert len(lines) == len(expected), (stream, lines)
        for line, expected_line in zip(lines, expected, strict=True):
            assert (
                line == expected_line
                if len(expected_line) <= _MAX_LINE_BYTES
                else isinstance(line, DroppedMessage)
            ), (stream, lines)

    return check


def build_dispatch_check(scratch):
    """Each request gets one strict-JSON response with its id. No params cause an internal error."""
    logging.disable()
    workspace, sent = Workspace(scratch, trusted=True), []
    (scratch / "file").write_text("one\ntwo é\n")
    connection = Connection(sent.append, translate_error=convert_to_rpc_error)

    def run_operation(operation):
        if operation.is_write:
            operation.path = "written"  # the fuzzer must not control write paths
        return operation.run(workspace, Caller())

    for name, kind in OPERATIONS.items():
        connection.register_handler(name, run_operation, kind)

    def check(provider):
        generate_message = functools.partial(_generate_message, provider)
        message = (
            generate_list(provider, 3, generate_message)
            if provider.ConsumeIntInRange(0, 3) == 3
            else generate_message()
        )
        line = mutate_bytes(provider, json.dumps(message).encode()).replace(b"\n", b"")
        sent.clear()
        connection.receive(line)
        assert len(sent) <= 1 and b"\n" not in b"".join(sent), (line, sent)
        responses = _parse_strict_json(sent[0]) if sent else []
        responses = responses if type(responses) is list else [responses]
        assert [response["id"] for response in responses] == _get_expected_ids(line), (line, sent)
        for response in responses:
            assert response["jsonrpc"] == "2.0" and ("result" in response) != ("error" in response), (
                line,
                sent,
            )
            if (error := response.get("error")) and error["code"] == -32603:
                assert error.get("data", {}).get("status", 500) < 500, (line, sent)

    return check


def _generate_message(provider):
    params = {"path": "file", "pattern": "*", "content": "", "mode": "overwrite"}
    params |= generate_object(provider, _PARAMS, _WORDS, 1)
    method = pick_one(provider, [*OPERATIONS, "$/cancel_request", "unknown"])
    message = {"jsonrpc": "2.0", "id": generate_json(provider, _WORDS, 0), "method": method, "params": params}
    if provider.ConsumeIntInRange(0, 3) == 3:
        message |= generate_object(provider, [*message, "result", "error"], _WORDS)
        message.pop(pick_one(provider, [None, *message]), None)
    return message


def _parse_strict_json(line):
    def reject_constant(constant):
        raise ValueError(constant)

    return json.loads(line.decode("utf-8-sig"), parse_constant=reject_constant)


def _get_expected_ids(line):
    """Return the response ids that JSON-RPC 2.0 requires for `line`.

    Notifications and responses get no response, and an id that cannot be determined is null.
    """
    try:
        parsed = _parse_strict_json(line)
    except ValueError:
        return [None] if line.removeprefix(b"\xef\xbb\xbf").strip() else []
    expected_ids = []
    for message in parsed if type(parsed) is list and parsed else [parsed]:
        message = message if type(message) is dict else {}
        has_valid_id = type(message.get("id")) not in (bool, list, dict)
        is_notification = "id" not in message and type(message.get("method")) is str
        is_response = "id" in message and "method" not in message and message.keys() & {"result", "error"}
        if not (message.get("jsonrpc") == "2.0" and has_valid_id and (is_notification or is_response)):
            # An id that overflows a float cannot be determined either.
            is_id_known = has_valid_id and message.get("id") not in (float("inf"), float("-inf"))
            expected_ids.append(message.get("id") if is_id_known else None)
    return expected_ids
