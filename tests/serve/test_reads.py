"""Reads, stat, list and glob: each test runs over HTTP and over the `_workspace/*` methods."""

import base64
import os

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from serve.clients import compute_hash

from support.trees import create_files

READ_LIMIT = 256 * 1024


def get_fields(response, *names):
    return tuple(response[name] for name in names)


def test_full_read_has_contract_fields(call_operation, shared_root):
    create_files(shared_root, {"src/a.txt": "né\nb\n"})
    assert call_operation("read", path=f"{shared_root}/src/../src/a.txt") == {
        "kind": "file",
        "path": "src/a.txt",
        "content": "né\nb\n",
        "encoding": "utf-8",
        "bom": False,
        "lineEnding": "lf",
        "sizeBytes": 6,
        "returnedBytes": 6,
        "truncated": False,
        "hash": compute_hash("né\nb\n".encode()),
        "matchedIgnore": None,
        "originalLineCount": 3,
        "nextCursor": None,
        "hasMore": False,
        "endsMidLine": False,
    }


@pytest.mark.parametrize(
    ("window", "content", "truncated", "has_more"),
    [
        ({"line": 2}, "b\nc\n", False, False),
        ({"line": 9}, "", False, False),
        ({"limit": 3}, "a\nb\nc", True, False),
        ({"limit": 4}, "a\nb\nc\n", False, False),
        ({"line": 2, "limit": 1}, "b", True, True),
        ({"maxBytes": 5}, "a\nb", True, True),
        ({"maxBytes": 6}, "a\nb\nc\n", False, False),
        ({"line": 3, "maxBytes": 5}, "c\n", True, False),
    ],
)
def test_window_of_small_file(call_operation, shared_root, window, content, truncated, has_more):
    create_files(shared_root, {"f": "a\nb\nc\n"})
    page = call_operation("read", path="f", **window)
    assert get_fields(page, "content", "truncated", "hasMore") == (content, truncated, has_more)
    assert get_fields(page, "returnedBytes", "sizeBytes", "originalLineCount") == (len(content), 6, 4)
    assert page["hash"] == compute_hash(b"a\nb\nc\n")
    assert bool(page["nextCursor"]) == has_more


@pytest.mark.parametrize(
    ("data", "params", "expected"),
    [
        (b"", {}, ("", "utf-8", False, "lf")),
        (b"\xef\xbb\xbfa\n", {}, ("a\n", "utf-8", True, "lf")),
        (b"a\r\nb\r\n", {}, ("a\r\nb\r\n", "utf-8", False, "crlf")),
        (b"a\r\nb\r\n", {"limit": 1}, ("a\r", "utf-8", False, "crlf")),
        (b"a\r\nb\n", {}, ("a\r\nb\n", "utf-8", False, "lf")),
        (b"a\rb", {"limit": 1}, ("a\rb", "utf-8", False, "lf")),
        ("\ufeffé\n".encode("utf-16-le"), {}, ("é\n", "utf-16le", True, "lf")),
        ("\ufeffé\n".encode("utf-16-be"), {}, ("é\n", "utf-16be", True, "lf")),
        ("\ufeffé\n".encode("utf-32-le"), {}, ("é\n", "utf-32le", True, "lf")),
        ("中文\n".encode("gbk"), {"encoding": "gbk"}, ("中文\n", "gbk", False, "lf")),
    ],
)
def test_read_reports_text_format(call_operation, shared_root, data, params, expected):
    (shared_root / "f").write_bytes(data)
    page = call_operation("read", path="f", **params)
    assert get_fields(page, "content", "encoding", "bom", "lineEnding") == expected
    assert get_fields(page, "sizeBytes", "hash") == (len(data), compute_hash(data))


@pytest.mark.parametrize("data", [b"a\0b", b"caf\xe9\n", "ab".encode("utf-16-le")])
def test_encoding_is_not_guessed(call_operation, shared_root, data):
    (shared_root / "f").write_bytes(data)
    assert call_operation("read", path="f") == "binary_file"


def test_large_file_requires_window(call_operation, shared_root):
    (shared_root / "fits").write_bytes(b"x" * READ_LIMIT)
    (shared_root / "large").write_bytes(b"1234567\n" * (1024 * 1024 + 8))
    assert call_operation("read", path="fits")["returnedBytes"] == READ_LIMIT
    assert call_operation("read", path="large") == "file_too_large"
    assert call_operation("read", path="large", line=1024 * 1024 + 4) == "file_too_large"
    page = call_operation("read", path="large", line=50_000, limit=2)
    assert get_fields(page, "content", "truncated", "originalLineCount") == ("1234567\n1234567", True, None)
    assert "hash" not in page


def join_pages(call_operation, **window):
    """Join pages as a client does: with an LF after each page that does not end mid-line."""
    page = first = call_operation("read", path="f", **window)
    joined = page["content"]
    while page["hasMore"]:
        assert page["returnedBytes"] == len(page["content"].encode()) <= window.get("maxBytes", READ_LIMIT)
        joined += "" if page["endsMidLine"] else "\n"
        page = call_operation("read", path="f", cursor=page["nextCursor"], **window)
        joined += page["content"]
        assert page["truncated"] and "hash" not in page and page["originalLineCount"] is None
    assert page["nextCursor"] is None and not page["endsMidLine"]
    # By contract, `limit` drops the final LF of a single-page file. `originalLineCount` reveals that.
    return joined + "\n" * (page is first and page["originalLineCount"] > joined.count("\n") + 1)


@settings(max_examples=50)
@given(
    content=st.text("a\n\ré€😀\u2028", max_size=30),
    codec=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    window=st.fixed_dictionaries({}, optional={"limit": st.integers(1, 4), "maxBytes": st.integers(4, 12)}),
)
@example(content="a\nb\n", codec="utf-8", window={"limit": 1})
@example(content="\n\n\n", codec="utf-8", window={"limit": 3})
def test_joined_pages_equal_file(call_operation, shared_root, content, codec, window):
    (shared_root / "f").write_bytes(content.encode(codec))
    assert join_pages(call_operation, **window) == content


def test_paging_preserves_very_long_line(call_operation, shared_root):
    content = "first\n" + "€" * 300_000 + "\nlast\n"
    create_files(shared_root, {"f": content})
    assert call_operation("read", path="f", line=2, limit=1)["endsMidLine"]
    assert join_pages(call_operation, limit=2000) == content


def test_cursor_survives_only_appends(call_operation, shared_root):
    create_files(shared_root, {"f": "a\nb\n", "other": "a\nb\nc\nd\n"})
    cursor = call_operation("read", path="f", limit=1)["nextCursor"]
    (shared_root / "f").write_text("a\nb\nc\n")
    assert call_operation("read", path="f", cursor=cursor)["content"] == "b\nc\n"
    assert call_operation("read", path="f", cursor=cursor, line=1) == "parse_error"
    os.truncate(shared_root / "f", 3)
    assert call_operation("read", path="f", cursor=cursor) == "hash_mismatch"
    os.replace(shared_root / "other", shared_root / "f")
    assert call_operation("read", path="f", cursor=cursor) == "hash_mismatch"


@pytest.mark.parametrize(
    ("params", "start", "end"),
    [
        ({}, 0, 65536),
        ({"maxBytes": READ_LIMIT}, 0, 76800),
        ({"offset": 76000}, 76000, 76800),
        ({"offset": 5, "maxBytes": 2}, 5, 7),
        ({"offset": 2**63 - 1}, 2**63 - 1, 0),
    ],
)
def test_byte_read_has_hash_only_when_complete(call_operation, shared_root, params, start, end):
    data = bytes(range(256)) * 300
    (shared_root / "f").write_bytes(data)
    is_complete = data[start:end] == data
    assert call_operation("read_bytes", path="f", **params) == {
        "kind": "file_bytes",
        "path": "f",
        "offset": start,
        "sizeBytes": len(data),
        "returnedBytes": len(data[start:end]),
        "truncated": not is_complete,
        "contentBase64": base64.b64encode(data[start:end]).decode(),
    } | ({"hash": compute_hash(data)} if is_complete else {})


def test_stat_follows_symlinks(call_operation, shared_root):
    create_files(shared_root, {"f": "abc"}, "link -> f")
    os.utime(shared_root / "f", ns=(0, 1_500_000))
    expected = {"kind": "stat", "path": "f", "type": "file", "sizeBytes": 3, "modifiedMs": 1.5}
    assert call_operation("stat", path="link") == expected
    assert get_fields(call_operation("stat", path=str(shared_root)), "path", "type") == (".", "directory")


def test_list_is_sorted_paged_and_omits_ignored(call_operation, shared_root):
    create_files(shared_root, {".gitignore": "*.log\n"}, "b/", "a.log", "link -> b")
    os.mkfifo(shared_root / "pipe")
    kinds = {".gitignore": "file", "b": "directory", "link": "symlink", "pipe": "other"}
    entries = [{"name": name, "kind": kind, "ignored": False} for name, kind in kinds.items()]
    last_page_fields = {"truncated": False, "nextCursor": None, "matchedIgnore": None}
    assert call_operation("list", path=".") == {
        "kind": "list",
        "path": ".",
        "entries": entries,
        **last_page_fields,
    }
    ignored = {"name": "a.log", "kind": "file", "ignored": True}
    assert call_operation("list", path=".", includeIgnored=True)["entries"][1] == ignored
    first = call_operation("list", path=".", limit=3)
    assert get_fields(first, "entries", "truncated") == (entries[:3], True)
    assert call_operation("list", path=".", cursor=first["nextCursor"])["entries"] == entries[3:]


def test_listing_is_truncated_at_2000_entries(call_operation, shared_root):
    create_files(shared_root, *(f"{number:04}" for number in range(2001)))
    listing = call_operation("list", path=".")
    assert (len(listing["entries"]), listing["truncated"]) == (2000, True)


def test_glob_is_sorted_paged_and_relative_to_root(call_operation, shared_root):
    create_files(
        shared_root, {".gitignore": "built.py\n"}, "top.py", "[x]/b.py", "[x]/.a.py", "[x]/built.py", "x/c.py"
    )
    result = call_operation("glob", pattern="**/*.py", cwd="[x]")
    assert result.pop("durationMs") >= 0
    assert result == {
        "kind": "glob",
        "pattern": "**/*.py",
        "cwd": "[x]",
        "matches": ["[x]/.a.py", "[x]/b.py"],
        "count": 2,
        "truncated": False,
        "nextCursor": None,
    }
    assert call_operation("glob", pattern="**/built.py", includeIgnored=True)["matches"] == ["[x]/built.py"]
    first = call_operation("glob", pattern="**/*.py", maxResults=3)
    assert get_fields(first, "cwd", "count", "truncated") == ("", 3, True)
    assert call_operation("glob", pattern="**/*.py", cursor=first["nextCursor"])["matches"] == ["x/c.py"]


def test_ignored_file_is_read_and_flagged(call_operation, shared_root):
    create_files(shared_root, {".gitignore": "*.log\nout/\n"}, "a.log", "out/b", "c")
    matched = [call_operation("read", path=path)["matchedIgnore"] for path in ("a.log", "out/b", "c")]
    assert matched == ["file", "directory", None]


def test_non_utf8_name_is_escaped(call_operation, shared_root):
    try:
        create_files(shared_root, "a.txt", os.fsdecode(b"b\xff.txt"))
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    assert [entry["name"] for entry in call_operation("list", path=".")["entries"]] == [
        "a.txt",
        "b\\udcff.txt",
    ]
    assert call_operation("glob", pattern="*.txt")["matches"] == ["a.txt", "b\\udcff.txt"]
    assert call_operation("read", path=os.fsdecode(b"b\xff.txt"))["path"] == "b\\udcff.txt"


@pytest.mark.parametrize(
    ("name", "params"),
    [
        *((name, {}) for name in ("read", "read_bytes", "stat", "list", "glob")),
        *((name, {"path": ""}) for name in ("read", "stat", "list")),
        ("read", {"path": "f\0"}),
        ("read", {"path": "n" * 300}),
        ("read", {"path": "f/below"}),
        *(("read", {"path": "f", "line": invalid}) for invalid in (0, -1, 1.5, "", "+1", "١", "1e1", 10**30)),
        ("read", {"path": "f", "limit": 0}),
        ("read", {"path": "f", "limit": 2001}),
        ("read", {"path": "f", "maxBytes": 0}),
        ("read", {"path": "f", "maxBytes": READ_LIMIT + 1}),
        *(("read", {"path": "f", "cursor": invalid}) for invalid in ("", "garbage", "é", "A" * 2000)),
        *(("read", {"path": "f", "encoding": invalid}) for invalid in ("", "klingon", "rot13", "hex", "a\0")),
        ("read_bytes", {"path": "f", "offset": -1}),
        ("read_bytes", {"path": "f", "maxBytes": READ_LIMIT + 1}),
        ("list", {"path": ".", "cursor": "é"}),
        *(("glob", {"pattern": invalid}) for invalid in ("", "/etc/*", "../*", "a/../*")),
        ("glob", {"pattern": "*", "maxResults": 0}),
        ("glob", {"pattern": "*", "maxResults": 50_001}),
        ("glob", {"pattern": "*", "cwd": "f"}),
        ("audit", {"limit": 0}),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_invalid_parameter_is_parse_error(call_operation, shared_root, name, params):
    create_files(shared_root, {"f": "text\n"})
    assert call_operation(name, **params) == "parse_error"


def test_both_transports_return_same_results(call_http, call_stdio, shared_root):
    create_files(shared_root, {"d/f": "\ufeffa\r\nb\r\n", ".gitignore": "d/\n"})
    for name, params in [
        ("read", {"path": "d/f", "limit": 1}),
        ("read_bytes", {"path": "d/f", "offset": 1}),
        ("stat", {"path": "d/f"}),
        ("list", {"path": "d", "includeIgnored": True}),
        ("glob", {"pattern": "**", "maxResults": 1}),
        ("write", {"path": "d/f", "content": "a\n", "mode": "overwrite"}),
        (
            "edit",
            {
                "path": "d/f",
                "oldText": "a",
                "newText": "a",
                "expectedHash": compute_hash(b"\xef\xbb\xbfa\r\n"),
            },
        ),
    ]:
        assert call_http(name, **params) | {"durationMs": 0} == call_stdio(name, **params) | {"durationMs": 0}


def test_endpoint_advertises_methods(endpoint):
    names = ["read", "read_bytes", "stat", "list", "glob", "write", "edit", "audit"]
    meta = endpoint.call("initialize", protocolVersion=1)["result"]["_meta"]
    assert meta["acp-server"]["methods"] == [f"_workspace/{name}" for name in names]
