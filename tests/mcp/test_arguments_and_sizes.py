"""Undeclared arguments, line endings in edits, and the official client's message limit."""

import base64
import json
import re

import pytest

MIB = 1024 * 1024
MAX_CLIENT_BYTES = 10 * MIB - 64 * 1024  # its buffer may also hold one read of the next message


def call_within_limit(client, tool, **arguments):
    client.send_call(tool, **arguments)
    line = client.server.receive_line()
    assert len(line) < MAX_CLIENT_BYTES
    return json.loads(line)["result"]


def test_undeclared_arguments_are_rejected_before_writing(connect, root):
    client, edit = connect(root), {"oldText": "old", "newText": "new"}
    (root / "a").write_text("old")
    for arguments, key in [
        ({"edits": [edit], "dry_run": True}, "dry_run"),
        ({"edits": [edit | {"replaceAll": True}]}, "replaceAll"),
    ]:
        result = client.call_tool("edit_file", path="a", **arguments)
        assert result["isError"] and f"unknown parameter '{key}'" in result["content"][0]["text"]
    assert client.call_for_error("write_file", path="a", content="new", append=True) == "parse_error"
    client.call_for_text("edit_file", path="a", edits=[edit], dryRun=True)
    assert (root / "a").read_text() == "old"
    client.call_for_text("edit_file", path="a", edits=[edit])
    assert (root / "a").read_text() == "new"


def test_schemas_forbid_additional_properties(connect, root):
    tools = connect(root).server.call("tools/list")["result"]["tools"]
    schemas = {tool["name"]: tool["inputSchema"] for tool in tools}
    nested = schemas["edit_file"]["properties"]["edits"]["items"]
    assert {schema["additionalProperties"] for schema in [*schemas.values(), nested]} == {False}


def test_edit_converts_new_text_to_the_line_ending_of_the_file(connect, root):
    client = connect(root)
    cases = [
        (b"a\nb\n", "x\r\ny", b"x\ny\nb\n"),
        (b"a\r\nb\r\n", "x\ny\r\nz", b"x\r\ny\r\nz\r\nb\r\n"),
        (b"a", "x\r\ny\n", b"x\ny\n"),
        (b"a", "x\r\ny", b"x\r\ny"),
        (b"a\nb\r\n", "x\r\ny", b"x\r\ny\nb\r\n"),
    ]
    for index, (before, new_text, expected) in enumerate(cases):
        (root / str(index)).write_bytes(before)
        client.call_for_text("edit_file", path=str(index), edits=[{"oldText": "a", "newText": new_text}])
        assert (root / str(index)).read_bytes() == expected


@pytest.mark.parametrize("name", ["a.png", "a.bin"])
def test_large_media_is_sent_once_or_rejected(connect, root, name):
    client, data = connect(root, "--max-read-bytes", 9 * MIB), b"\xff" * 4_500_000
    (root / name).write_bytes(data)
    [block] = call_within_limit(client, "read_media_file", path=name)["content"]
    assert base64.b64decode(block.get("data") or block["resource"]["blob"]) == data
    (root / name).write_bytes(bytes(8 * MIB))
    assert client.call_for_error("read_media_file", path=name) == "file_too_large"


def test_text_with_many_escapes_is_paged_without_loss(connect, root):
    client, content = connect(root, "--max-read-bytes", 9 * MIB), ('"' * 999 + "\n") * 3000
    (root / "a").write_text(content)
    first = call_within_limit(client, "read_text_file", path="a")["structuredContent"]
    cursor = re.search('cursor "(.+?)"', first["notice"])[1]
    assert first["content"] + client.call_for_text("read_text_file", path="a", cursor=cursor) == content
    multi_read = call_within_limit(client, "read_multiple_files", paths=["a"] * 4)["structuredContent"]
    assert multi_read["content"].count("a:\n") == 1 and "The last 3 files" in multi_read["notice"]


def test_listing_with_long_paths_is_truncated(connect, root):
    directory = root.joinpath(*["\x01" * 250] * 12)
    directory.mkdir(parents=True)
    for index in range(400):
        (directory / str(index)).touch()
    result = call_within_limit(connect(root), "search_files", path=".", pattern="**")["structuredContent"]
    assert result["truncated"] and "exceeds the limit" in result["notice"]


def test_batch_response_stays_within_the_limit(connect, root):
    (root / "a.png").write_bytes(bytes(3 * MIB))
    server, params = connect(root).server, {"name": "read_media_file", "arguments": {"path": "a.png"}}
    batch = [{"jsonrpc": "2.0", "id": index, "method": "tools/call", "params": params} for index in (8, 9)]
    server.send_bytes(json.dumps(batch).encode() + b"\n")
    line = server.receive_line()
    assert len(line) < MAX_CLIENT_BYTES
    assert ["result" in response for response in json.loads(line)] == [True, False]
