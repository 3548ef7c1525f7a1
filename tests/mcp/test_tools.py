"""Behaviour that the tools add to the workspace operations. scripts/interop compares them with the official
server.
"""

import base64
import json
import os
import re
import subprocess

import pytest


@pytest.fixture
def client(connect, root):
    return connect(root)


def create_named_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{name}\n")


def extract_cursor(notice):
    return re.search('cursor "(.+?)"', notice)[1]


def test_file_is_read_fully_or_in_windows(client, root):
    content = "1\n2\n3\n4\n"
    (root / "a").write_text(content)
    windows = [{}, {"head": 2}, {"head": 9}, {"tail": 2}, {"tail": 9}, {"line": 2, "limit": 2}, {"head": 0}]
    texts = [client.call_for_text("read_text_file", path="a", **window) for window in windows]
    assert texts == [content, "1\n2", "1\n2\n3\n4", "3\n4\n", content, "2\n3\n", content]
    assert client.call_for_error("read_file", path="a", head=1, tail=1) == "parse_error"


def test_long_read_is_truncated_with_cursor(connect, root):
    (root / "a").write_text("123\n456\n789\n")
    client = connect(root, "--max-read-bytes", "9")
    text, notice = client.call_for_truncated("read_text_file", path="a")
    assert (
        text + client.call_for_text("read_text_file", path="a", cursor=extract_cursor(notice))
        == "123\n456\n789\n"
    )
    assert client.call_for_truncated("read_text_file", path="a", head=3)[0] == "123\n456"
    assert client.call_for_truncated("read_text_file", path="a", tail=3)[0] == "456\n789\n"
    assert client.call_for_text("read_text_file", path="a", tail=2) == "456\n789\n"
    text, notice = client.call_for_truncated("read_multiple_files", paths=["missing", *["a"] * 6])
    assert (text.count("456"), "path_not_found" in text, "The last 2 files" in notice) == (4, True, True)


def test_media_is_returned_complete_or_rejected(client, root):
    data = os.urandom(300_000)
    for name in ("a.PNG", "a b.bin"):
        (root / name).write_bytes(data)
    [image] = client.call_tool("read_media_file", path="a.PNG")["content"]
    assert (image["type"], image["mimeType"], base64.b64decode(image["data"])) == ("image", "image/png", data)
    [other] = client.call_tool("read_media_file", path="a b.bin")["content"]
    assert other["resource"]["uri"].endswith("/a%20b.bin")
    os.truncate(root / "a.PNG", 6_000_000)
    assert client.call_for_error("read_media_file", path="a.PNG") == "file_too_large"


def test_edits_are_atomic_and_preserve_line_endings_encoding_and_mode(client, root):
    file, before = root / "a", "é\r\nb\r\nb\r\n".encode("utf-16")
    file.write_bytes(before)
    file.chmod(0o751)
    valid, ambiguous = {"oldText": "é\n", "newText": "x\ny\n"}, {"oldText": "b", "newText": "c"}
    assert client.call_for_error("edit_file", path="a", edits=[valid, ambiguous]) == "ambiguous_text_match"
    preview = client.call_for_text("edit_file", path="a", edits=[valid], dryRun=True)
    assert file.read_bytes() == before
    assert client.call_for_text("edit_file", path="a", edits=[valid]) == preview
    assert file.read_bytes() == "x\r\ny\r\nb\r\nb\r\n".encode("utf-16")
    assert file.stat().st_mode & 0o777 == 0o751


def test_edit_diff_applies_and_stays_inside_code_fence(client, root, outside):
    before = "```\n" + "".join(f"line {number}\n" for number in range(40)) + "end"
    for directory in (root, outside):
        (directory / "a").write_text(before)
    edits = [{"oldText": old, "newText": "new\n"} for old in ("line 1\n", "line 20\n", "end")]
    diff = client.call_for_text("edit_file", path="a", edits=edits)
    assert diff.startswith("````diff\n") and diff.endswith("\n````\n\n")
    patch = "--- a/a\n+++ b/a\n" + diff[diff.index("@@") : -len("````\n\n")]
    subprocess.run(["git", "apply"], input=patch, text=True, cwd=outside, check=True)
    assert (outside / "a").read_text() == (root / "a").read_text() != before


def test_stale_write_is_rejected_until_file_is_read(client, root):
    client.call_for_text("write_file", path="new/a", content="mine\n")
    (root / "new/a").write_text("theirs\nmore\n")
    client.call_for_text("read_text_file", path="new/a", head=1)
    edits = [{"oldText": "more", "newText": ""}]
    assert client.call_for_error("write_file", path="new/a", content="") == "hash_mismatch"
    assert client.call_for_error("edit_file", path="new/a", edits=edits) == "hash_mismatch"
    client.call_for_text("read_multiple_files", paths=["new/a"])
    client.call_for_text("write_file", path="new/a", content="ours")
    assert (root / "new/a").read_text() == "ours"


def test_every_tool_is_confined_and_audited(connect, root, outside):
    client, secret = connect(root, "--audit-log", outside / "log"), str(outside / "secret.txt")
    arguments = {"content": "", "edits": [], "pattern": "x*", "source": secret, "destination": "a"}
    schemas = {
        tool["name"]: tool["inputSchema"] for tool in client.server.call("tools/list")["result"]["tools"]
    }
    tools = [name for name in schemas if name not in ("read_multiple_files", "list_allowed_directories")]
    for name in tools:
        required = {key: arguments.get(key, secret) for key in schemas[name]["required"]}
        assert client.call_for_error(name, **required) == "path_outside_workspace"
    assert "path_outside_workspace" in client.call_for_text("read_multiple_files", paths=[secret])
    routes = [json.loads(line)["route"] for line in (outside / "log").read_text().splitlines()]
    assert routes == [f"MCP {name}" for name in (*tools, "read_multiple_files")]


def test_access_options_are_enforced(connect, root, outside):
    create_named_files(root, "app/key", "a")
    client = connect("--hide", "/app/key", "--allow-read", outside, root)
    assert client.call_for_text("list_allowed_directories") == f"Allowed directories:\n{root}\n{outside}"
    assert client.call_for_text("read_text_file", path=str(outside / "secret.txt")) == "outside secret\n"
    assert client.call_for_text("list_directory", path="app") == ""
    assert client.call_for_error("move_file", source="app", destination="web") == "permission_denied"
    assert connect("--untrusted", root).call_for_error("create_directory", path="b") == "untrusted_workspace"


def test_tilde_expands_to_home(connect, scratch_home):
    create_named_files(scratch_home, "notes/a")
    client = connect("~/notes")
    assert client.call_for_text("read_text_file", path="~/notes/a") == "notes/a\n"
    assert client.call_for_error("write_file", path="~/a", content="") == "path_outside_workspace"


def test_trees_and_searches_skip_ignored_files(client, root):
    create_named_files(root, "src/a.py", "src/cache/b.py", "build/c.py")
    (root / ".gitignore").write_text("build/\n")
    tree = json.loads(client.call_for_text("directory_tree", path=".", excludePatterns=["cache", ".git*"]))
    assert tree == [{"name": "src", "type": "directory", "children": [{"name": "a.py", "type": "file"}]}]
    matches = client.call_for_text("search_files", path=".", pattern="**/*.py")
    assert matches == f"{root}/src/a.py\n{root}/src/cache/b.py"
    empty_result = client.call_tool("search_content", path=".", pattern=r"c\.py")
    assert "includeIgnored" in empty_result["content"][1]["text"]
    matches = client.call_for_text("search_content", path=".", pattern=r"c\.py", includeIgnored=True)
    assert matches == f"{root}/build/c.py:1:build/c.py"
    assert "[DIR] build" in client.call_for_text("list_directory", path=".")


def test_long_listings_are_flagged_as_truncated(client, root):
    create_named_files(root, "a")
    for number in range(5100):
        os.link(root / "a", root / f"{number:04}")
    text, notice = client.call_for_truncated("list_directory", path=".")
    assert text.endswith("[FILE] 1999")
    assert client.call_for_truncated("list_directory", path=".", cursor=extract_cursor(notice))[0].startswith(
        "[FILE] 2000"
    )
    assert (
        "Total: 5101 files, 0 directories"
        in client.call_for_truncated("list_directory_with_sizes", path=".")[0]
    )
    assert len(json.loads(client.call_for_truncated("directory_tree", path=".")[0])) == 5000
    assert client.call_for_truncated("search_files", path=".", pattern="*")[0].count("\n") == 4999
    assert (
        client.call_for_truncated("search_content", path=".", pattern="a", limit=10**6)[0].count("\n") == 1999
    )


def test_deep_tree_is_truncated(client, root):
    (root / ("a/" * 150)).mkdir(parents=True)
    assert client.call_for_truncated("directory_tree", path=".")[0].count("children") == 100


def test_control_characters_in_names_are_escaped(client, root):
    (root / "a\n[DIR] b\udcff").write_text("x")
    assert client.call_for_text("list_directory", path=".") == r"[FILE] a\n[DIR] b\udcff"
    assert client.call_for_text("search_content", path=".", pattern="x") == rf"{root}/a\n[DIR] b\udcff:1:x"


@pytest.mark.parametrize("name", ["Shot 1.00\u202fPM", "会議\u3000メモ", "a\u200cb", "a\xa0b"])
def test_unusual_whitespace_in_names_is_not_escaped(client, root, name):
    (root / name).write_text("x")
    assert client.call_for_text("list_directory", path=".") == f"[FILE] {name}"
    assert client.call_for_text("search_content", path=".", pattern="x") == f"{root}/{name}:1:x"
    assert (
        client.call_for_text(
            "read_text_file", path=client.call_for_text("search_files", path=".", pattern="*")
        )
        == "x"
    )


def test_get_file_info_returns_metadata(client, root):
    (root / "a").write_text("12345")
    (root / "a").chmod(0o640)
    os.utime(root / "a", (0, 86400 * 400))
    info = dict(line.split(": ") for line in client.call_for_text("get_file_info", path="a").splitlines())
    assert (info["size"], info["isFile"], info["permissions"]) == ("5", "true", "640")
    assert "1971" in info["modified"] and "1971" not in info["created"]


def test_pipelined_calls_run_in_order(client, root):
    client.send_call("create_directory", path="a")
    client.send_call("write_file", path="a/file", content="one")
    client.send_call("move_file", source="a", destination="b")
    client.send_call("edit_file", path="b/file", edits=[{"oldText": "one", "newText": "two"}])
    client.send_call("read_text_file", path="b/file")
    results = [client.server.receive()["result"] for _ in range(5)]
    assert not any(result.get("isError") for result in results)
    assert results[-1]["structuredContent"] == {"content": "two"}


def test_invalid_argument_returns_error_result(client):
    for tool, arguments in [
        ("read_text_file", {}),
        ("read_text_file", {"path": 1}),
        ("read_text_file", {"path": "a", "tail": -1}),
        ("read_multiple_files", {"paths": []}),
        ("read_multiple_files", {"paths": [1]}),
        ("edit_file", {"path": "a", "edits": [{"oldText": "a"}]}),
        ("edit_file", {"path": "a", "edits": ["a"]}),
        ("list_directory_with_sizes", {"path": ".", "sortBy": "age"}),
        ("search_files", {"path": ".", "pattern": "../*"}),
        ("search_content", {"path": ".", "pattern": "("}),
        ("write_file", {"path": "a", "content": "\ud800"}),
    ]:
        assert client.call_for_error(tool, **arguments) == "parse_error"


def test_head_strips_entire_crlf(client, root):
    (root / "a").write_bytes(b"one\r\ntwo\r\nthree\r\n")
    assert client.call_for_text("read_text_file", path="a", head=2) == "one\r\ntwo"


def test_empty_optional_string_is_treated_as_absent(client, root):
    (root / "a").write_text("one")
    assert client.call_for_text("read_text_file", path="a", cursor="") == "one"
    assert client.call_for_text("list_directory", path=".", cursor="") == "[FILE] a"
    assert client.call_for_text("search_content", path=".", pattern="one", glob="").endswith("a:1:one")


def test_move_rejects_trailing_slash_and_symlink_source(client, root):
    (root / "a").touch()
    (root / "link").symlink_to("a")
    assert client.call_for_error("move_file", source="a", destination="folder/") == "parse_error"
    error = client.call_tool("move_file", source="link", destination="b")["structuredContent"]
    assert (error["errorKind"], error["hint"]) == ("symlink_escape", "Ask the user to move it.")
    client.call_for_text("move_file", source="a", destination="folder/a")
    client.call_for_text("move_file", source="folder/", destination="other/")
    assert (root / "other/a").exists()
