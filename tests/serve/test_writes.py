"""Writes, edits, paths and the audit buffer: each test runs over HTTP and over the `_workspace/*` methods."""

import os

import pytest
from serve.clients import compute_hash

from support.trees import create_files

WRITE_LIMIT = 5 * 1024 * 1024
STALE_HASH = compute_hash(b"something else")


def edit_file(call_operation, file, old_text, new_text, **params):
    expected = compute_hash(file.read_bytes())
    return call_operation(
        "edit", path=file.name, oldText=old_text, newText=new_text, expectedHash=expected, **params
    )


def test_create_replace_and_edit_have_contract_fields(call_operation, shared_root):
    def assert_stored(data):
        assert (shared_root / "f").read_bytes() == data
        text_format = {"encoding": "utf-8", "bom": False, "lineEnding": "lf", "matchedIgnore": None}
        return {"path": "f", "sizeBytes": len(data), "hash": compute_hash(data), **text_format}

    created = call_operation("write", path="f", content="one\n", mode="create", expectedHash=STALE_HASH)
    assert created == {"kind": "file_write", "mode": "create", "created": True} | assert_stored(b"one\n")
    assert (shared_root / "f").stat().st_mode & 0o777 == 0o600
    (shared_root / "f").chmod(0o750)
    replaced = call_operation("write", path="f", content="two", mode="replace", expectedHash=created["hash"])
    assert replaced == {"kind": "file_write", "mode": "replace", "created": False} | assert_stored(b"two")
    assert edit_file(call_operation, shared_root / "f", "w", "") == {
        "kind": "file_edit",
        "replacements": 1,
    } | assert_stored(b"to")
    assert (shared_root / "f").stat().st_mode & 0o777 == 0o750


def test_overwrite_checks_optional_hash(call_operation, shared_root):
    assert call_operation("write", path="f", content="a", mode="overwrite")["created"]
    assert not call_operation("write", path="f", content="b", mode="overwrite")["created"]
    assert (
        call_operation("write", path="f", content="c", mode="overwrite", expectedHash=STALE_HASH)
        == "hash_mismatch"
    )
    assert (shared_root / "f").read_text() == "b"


def test_expected_sha256_is_alias_of_expected_hash(call_operation, shared_root):
    create_files(shared_root, {"f": "a"})
    assert (
        call_operation("write", path="f", content="b", mode="replace", expectedSha256=STALE_HASH)
        == "hash_mismatch"
    )
    written = call_operation(
        "write", path="f", content="b", mode="replace", expectedSha256=compute_hash(b"a")
    )
    call_operation(
        "edit", path="f", oldText="b", newText="c", expectedSha256=written["hash"].removeprefix("sha256:")
    )
    assert (shared_root / "f").read_text() == "c"


@pytest.mark.parametrize(
    ("name", "change", "kind"),
    [
        ("write", {"mode": "create"}, "file_already_exists"),
        ("write", {"expectedHash": STALE_HASH}, "hash_mismatch"),
        ("write", {"path": "absent"}, "path_not_found"),
        ("write", {"path": "absent/f", "mode": "create"}, "path_not_found"),
        ("write", {"path": ".git/hooks/pre-commit", "mode": "create"}, "permission_denied"),
        ("write", {"content": "é" * (WRITE_LIMIT // 2 + 1)}, "file_too_large"),
        ("write", {"expectedHash": ...}, "parse_error"),
        ("write", {"expectedHash": "abc"}, "parse_error"),
        ("write", {"expectedSha256": STALE_HASH}, "parse_error"),
        ("write", {"mode": ...}, "parse_error"),
        ("write", {"mode": "append"}, "parse_error"),
        ("write", {"content": ...}, "parse_error"),
        ("write", {"content": 5}, "parse_error"),
        ("write", {"content": "\ud800"}, "parse_error"),
        ("write", {"path": "\ud800"}, "parse_error"),
        ("write", {"path": "a\0"}, "parse_error"),
        ("write", {"path": ["f"]}, "parse_error"),
        ("write", {"bom": "yes"}, "parse_error"),
        ("write", {"lineEnding": "cr"}, "parse_error"),
        ("write", {"encoding": "klingon"}, "parse_error"),
        ("write", {"encoding": "\ud800"}, "parse_error"),
        ("write", {"encoding": "latin-1", "content": "€"}, "parse_error"),
        ("edit", {"expectedHash": STALE_HASH}, "hash_mismatch"),
        ("edit", {"oldText": "three"}, "text_not_found"),
        ("edit", {"oldText": "o"}, "ambiguous_text_match"),
        ("edit", {"path": "absent"}, "path_not_found"),
        ("edit", {"newText": "x" * WRITE_LIMIT}, "file_too_large"),
        ("edit", {"oldText": ""}, "parse_error"),
        ("edit", {"newText": ...}, "parse_error"),
        ("edit", {"expectedHash": ...}, "parse_error"),
        ("edit", {"encoding": "klingon"}, "parse_error"),
        ("edit", {"encoding": "latin-1", "newText": "€"}, "parse_error"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_rejected_write_or_edit_changes_nothing(call_operation, shared_root, name, change, kind):
    create_files(shared_root, {"f": "one two\n"}, ".git/hooks/")
    valid = {"content": "new", "mode": "replace"} if name == "write" else {"oldText": "one", "newText": "1"}
    params = {"path": "f", "expectedHash": compute_hash(b"one two\n"), **valid, **change}
    assert call_operation(name, **{key: value for key, value in params.items() if value is not ...}) == kind
    assert sorted(path.name for path in shared_root.rglob("*")) == [".git", "f", "hooks"]
    assert (shared_root / "f").read_text() == "one two\n"


@pytest.mark.parametrize(
    ("before", "content", "params", "expected"),
    [
        (b"\xef\xbb\xbfa\n", "b\n", {}, b"\xef\xbb\xbfb\n"),
        (b"\xef\xbb\xbfa\n", "b\n", {"bom": False}, b"b\n"),
        (b"a\r\n", "b\nc", {}, b"b\r\nc"),
        (b"a\r\n", "no line end", {}, b"no line end"),
        (b"a\r\n", "b\n", {"lineEnding": "lf"}, b"b\n"),
        (b"a\n", "b\r\n", {"lineEnding": "lf"}, b"b\r\n"),
        (b"a\n", "b\r\nc\n", {"lineEnding": "crlf", "bom": True}, b"\xef\xbb\xbfb\r\nc\r\n"),
        (b"a\r\nb\n", "a\r\nb\n", {"lineEnding": "lf"}, b"a\r\nb\n"),
        ("\ufeffa".encode("utf-16-be"), "é", {}, "\ufeffé".encode("utf-16-be")),
        (b"a", "é", {"encoding": "cp1252"}, b"\xe9"),
        (b"\0\1\2binary", "text\n", {}, b"text\n"),
    ],
)
def test_write_response_matches_file_on_disk(call_operation, shared_root, before, content, params, expected):
    (shared_root / "f").write_bytes(before)
    written = call_operation(
        "write", path="f", content=content, mode="replace", expectedHash=compute_hash(before), **params
    )
    assert (shared_root / "f").read_bytes() == expected
    read = call_operation("read", path="f", encoding=params.get("encoding", "utf-8"))
    for name in ("sizeBytes", "hash", "encoding", "bom", "lineEnding"):
        assert written[name] == read[name], name


@pytest.mark.parametrize(
    ("before", "old_text", "new_text", "params", "expected"),
    [
        (b"a\r\nb\nkey=1\n", "key=1", "key=2", {}, b"a\r\nb\nkey=2\n"),
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", {}, b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\n", "a\r\nb", "c", {}, b"c\r\n"),
        (b"aab", "aa", "$&\\1", {}, b"$&\\1b"),
        (b"\xef\xbb\xbfa", "a", "b", {}, b"\xef\xbb\xbfb"),
        (b"caf\xe9 1", "é 1", "é 2", {"encoding": "latin-1"}, b"caf\xe9 2"),
    ],
)
def test_edit_changes_only_matched_text(
    call_operation, shared_root, before, old_text, new_text, params, expected
):
    (shared_root / "f").write_bytes(before)
    assert edit_file(call_operation, shared_root / "f", old_text, new_text, **params)["hash"] == compute_hash(
        expected
    )
    assert (shared_root / "f").read_bytes() == expected


@pytest.mark.parametrize(("data", "kind"), [(b"", "text_not_found"), (b"a\0", "binary_file")])
def test_edit_rejects_empty_or_binary_file(call_operation, shared_root, data, kind):
    (shared_root / "f").write_bytes(data)
    assert edit_file(call_operation, shared_root / "f", "a", "b") == kind


def test_text_at_write_limit_can_be_written_replaced_and_edited(call_operation, shared_root):
    escaped = "\x01" * WRITE_LIMIT  # six times as long in JSON
    created = call_operation("write", path="f", content="x" * WRITE_LIMIT, mode="create")
    call_operation("write", path="f", content=escaped, mode="replace", expectedHash=created["hash"])
    edit_file(call_operation, shared_root / "f", escaped, "\x02" * WRITE_LIMIT)
    assert (shared_root / "f").read_bytes() == b"\x02" * WRITE_LIMIT


@pytest.mark.parametrize(
    "name", ["aux.c", "[...slug].ts", "10:30.log", "dot.", " a+b%20&c#? ", "a\\b", "..é\n"]
)
def test_unusual_file_names_are_preserved(call_operation, shared_root, name):
    assert call_operation("write", path=name, content="text", mode="create")["path"] == name
    assert os.listdir(shared_root) == [name]
    assert call_operation("read", path=name)["content"] == "text"


ESCAPE, INVALID, ABSENT, EXISTS = "symlink_escape", "parse_error", "path_not_found", "file_already_exists"


@pytest.mark.parametrize(
    ("path", "read", "stat", "listing", "create", "overwrite"),
    [
        ("to-file", None, None, INVALID, ESCAPE, ESCAPE),
        ("to-secret", *[ESCAPE] * 5),
        ("loop", *[ESCAPE] * 5),
        ("dangling", ABSENT, ABSENT, ABSENT, ESCAPE, ESCAPE),
        ("dangling-out", *[ESCAPE] * 5),
        ("to-dir/f", None, None, INVALID, EXISTS, None),
        ("to-outside/secret.txt", *[ESCAPE] * 5),
        ("to-outside/absent", *[ESCAPE] * 5),
        ("dir", INVALID, None, None, EXISTS, INVALID),
        ("pipe", INVALID, None, INVALID, EXISTS, INVALID),
        ("{outside}/secret.txt", *["path_outside_workspace"] * 5),
        ("{outside}/absent", *["path_outside_workspace"] * 5),
        ("dir/../../absent", *["path_outside_workspace"] * 5),
    ],
)
def test_symlinks_and_special_files(
    call_operation, shared_root, outside, path, read, stat, listing, create, overwrite
):
    create_files(
        shared_root, "dir/f", "to-file -> dir/f", "to-dir -> dir", "loop -> loop", "dangling -> absent"
    )
    create_files(shared_root, f"to-secret -> {outside}/secret.txt", f"to-outside -> {outside}")
    create_files(shared_root, f"dangling-out -> {outside}/absent")
    os.mkfifo(shared_root / "pipe")

    def get_error_kind(name, **params):
        result = call_operation(name, path=path.format(outside=outside), **params)
        return result if isinstance(result, str) else None

    assert list(map(get_error_kind, ["read", "read_bytes", "stat", "list"])) == [read, read, stat, listing]
    assert [get_error_kind("write", content="", mode=mode) for mode in ("create", "overwrite")] == [
        create,
        overwrite,
    ]
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [
        ("secret.txt", "outside secret\n")
    ]


def test_audit_has_one_event_per_operation_and_no_content(call_operation, shared_root):
    written = call_operation("write", path="f", content="private words", mode="create")
    edit_file(call_operation, shared_root / "f", "private words", "private")
    for name in ("read", "read_bytes", "stat", "list"):
        call_operation(name, path="f")
    call_operation("glob", pattern="*")
    events = call_operation("audit", limit=7)["events"]
    assert [event["intent"] for event in events] == ["write", "edit", "read", "read", "stat", "list", "glob"]
    assert [event["type"] == "fs.denied" for event in events] == [False] * 5 + [True, False]
    assert events[0]["route"] in ("POST /file/write", "_workspace/write")
    assert (events[0]["path"], "sha256:" + events[0]["sha256"]) == (str(shared_root / "f"), written["hash"])
    assert "private" not in str(events).replace(str(shared_root), "")


def test_audit_retains_512_events(call_operation, shared_root):
    for _ in range(513):
        call_operation("stat", path=".")
    assert len(call_operation("audit")["events"]) == 512
