import errno
import os
import typing

import pytest

from acp_server.fs import MAX_READ_BYTES, MAX_WRITE_BYTES, ErrorKind, FsError, Workspace

WRONG_HASH = "sha256:" + "0" * 64
STATUSES = {
    400: ["path_outside_workspace", "symlink_escape", "parse_error"],
    403: ["untrusted_workspace", "permission_denied"],
    404: ["path_not_found"],
    409: ["hash_mismatch", "file_already_exists"],
    413: ["file_too_large"],
    422: ["binary_file", "text_not_found", "ambiguous_text_match"],
    500: ["internal_error"],
    503: ["io_error"],
}
# Agents interpret these phrases as permission to create the file.
NOT_FOUND_PHRASES = ["Resource not found", "ENOENT", "does not exist", "No such file"]

ERROR_CASES = {
    "read above the root": ("path_outside_workspace", lambda w: w.read_text("../outside/secret.txt")),
    "write above the root": ("path_outside_workspace", lambda w: w.write_text("../outside/new", "x")),
    "read through an escaping link": ("symlink_escape", lambda w: w.read_text("out/secret.txt")),
    "write through an escaping link": ("symlink_escape", lambda w: w.write_text("out/new", "x")),
    "stat of an escaping link": ("symlink_escape", lambda w: w.stat("out")),
    "write to a link": ("symlink_escape", lambda w: w.write_text("alias", "x")),
    "edit of a link": ("symlink_escape", lambda w: w.edit("alias", "once", "x")),
    "loop of links": ("symlink_escape", lambda w: w.read_text("loop")),
    "empty path": ("parse_error", lambda w: w.read_text("")),
    "NUL in a path": ("parse_error", lambda w: w.read_text("a\0b")),
    "name too long": ("parse_error", lambda w: w.write_text("n" * 300, "x")),
    "read of a directory": ("parse_error", lambda w: w.read_text(".")),
    "write to a directory": ("parse_error", lambda w: w.write_text(".", "x")),
    "file as a directory": ("parse_error", lambda w: w.write_text("text/new", "x", parents=True)),
    "read of a FIFO": ("parse_error", lambda w: w.read_text("fifo")),
    "bytes of a FIFO": ("parse_error", lambda w: w.read_bytes("fifo")),
    "write to a FIFO": ("parse_error", lambda w: w.write_text("fifo", "x")),
    "line 0": ("parse_error", lambda w: w.read_text("text", line=0)),
    "negative offset": ("parse_error", lambda w: w.read_bytes("text", offset=-1)),
    "invalid cursor": ("parse_error", lambda w: w.read_text("text", cursor="é")),
    "unknown codec": ("parse_error", lambda w: w.read_text("text", encoding="rot13")),
    "replace with no hash": ("parse_error", lambda w: w.write_text("text", "x", mode="replace")),
    "malformed hash": ("parse_error", lambda w: w.edit("text", "once", "x", expected_hash="")),
    "empty text to replace": ("parse_error", lambda w: w.edit("text", "", "x")),
    "lone surrogate": ("parse_error", lambda w: w.write_text("text", "PRIVATE \ud83d")),
    "unencodable character": ("parse_error", lambda w: w.write_text("text", "→", encoding="cp1252")),
    "lossy encoding": ("parse_error", lambda w: w.write_text("text", "¥", encoding="shift_jis")),
    "untrusted write": ("untrusted_workspace", lambda w: Workspace(w.root).write_text("new", "x")),
    "untrusted edit": ("untrusted_workspace", lambda w: Workspace(w.root).edit("text", "once", "x")),
    "no write bit": ("permission_denied", lambda w: w.write_text("read-only", "x")),
    "git hook": ("permission_denied", lambda w: w.write_text(".git/hooks/pre-commit", "x", parents=True)),
    "missing file": ("path_not_found", lambda w: w.read_text("missing")),
    "missing parent": ("path_not_found", lambda w: w.write_text("missing/new", "x")),
    "escape through a missing parent": (
        "path_not_found",
        lambda w: w.write_text("missing/../../outside/new", "x", parents=True),
    ),
    "edit of a missing file": ("path_not_found", lambda w: w.edit("missing", "a", "b")),
    "replace of a missing file": (
        "path_not_found",
        lambda w: w.write_text("missing", "x", mode="replace", expected_hash=WRONG_HASH),
    ),
    "stale replace": (
        "hash_mismatch",
        lambda w: w.write_text("text", "x", mode="replace", expected_hash=WRONG_HASH),
    ),
    "stale edit": ("hash_mismatch", lambda w: w.edit("text", "once", "x", expected_hash=WRONG_HASH)),
    "create over a file": ("file_already_exists", lambda w: w.write_text("text", "x", mode="create")),
    "large read": ("file_too_large", lambda w: w.read_text("large")),
    "large write": ("file_too_large", lambda w: w.write_text("text", "é" * (MAX_WRITE_BYTES // 2 + 1))),
    "large edit": ("file_too_large", lambda w: w.edit("text", "once", "x" * MAX_WRITE_BYTES)),
    "NUL bytes": ("binary_file", lambda w: w.read_text("binary")),
    "not UTF-8": ("binary_file", lambda w: w.read_text("latin")),
    "edit of a non-UTF-8 file": ("binary_file", lambda w: w.edit("latin", "caf", "x")),
    "no match": ("text_not_found", lambda w: w.edit("text", "PRIVATE never", "x")),
    "two matches": ("ambiguous_text_match", lambda w: w.edit("text", "PRIVATE", "x")),
}


@pytest.fixture(autouse=True)
def tree(root, outside):
    (root / "text").write_text("PRIVATE once PRIVATE\n")
    (root / "large").write_bytes(b"x" * (MAX_READ_BYTES + 1))
    (root / "binary").write_bytes(b"PRIVATE\0")
    (root / "latin").write_bytes(b"PRIVATE caf\xe9\n")
    (root / "read-only").touch(0o444)
    (root / "out").symlink_to(outside)
    (root / "alias").symlink_to("text")
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "fifo")


def read_contents(*directories):
    return {
        path: path.is_file() and path.read_bytes()
        for directory in directories
        for path in directory.iterdir()
    }


def test_error_kinds_and_statuses_are_closed_set():
    expected = {kind: status for status, kinds in STATUSES.items() for kind in kinds}
    assert {kind: FsError(kind, "Cause").status for kind in typing.get_args(ErrorKind)} == expected


@pytest.mark.parametrize(("kind", "call"), ERROR_CASES.values(), ids=ERROR_CASES)
def test_error_has_kind_and_hint_and_changes_nothing(workspace, root, outside, kind, call):
    before = read_contents(root, outside)
    with pytest.raises(FsError) as raised:
        call(workspace)
    message = str(raised.value)
    assert raised.value.kind == kind
    assert raised.value.hint and raised.value.hint in message
    assert "PRIVATE" not in message
    assert any(phrase in message for phrase in NOT_FOUND_PHRASES) == (kind == "path_not_found")
    assert read_contents(root, outside) == before


def test_no_operation_leaks_descriptor(workspace, get_outcome):
    calls = [call for _, call in ERROR_CASES.values()] + [
        lambda w: w.write_text("a/b/c", "one\ntwo\n", parents=True),
        lambda w: w.edit("a/b/../b/c", "one", "1"),
        lambda w: w.read_text("a/b/c", cursor=w.read_text("a/b/c", limit=1).next_cursor),
        lambda w: w.read_text("large", max_bytes=10),
        lambda w: w.read_bytes("alias", offset=1),
        lambda w: w.stat("a"),
    ]
    before = len(os.listdir("/dev/fd"))
    outcomes = [get_outcome(call, workspace) for call in calls]
    assert outcomes[len(ERROR_CASES) :] == ["ok"] * 6
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.parametrize("call", ["write", "fsync", "rename"])
@pytest.mark.parametrize(
    ("error", "kind"),
    [
        *((OSError(code, "fault"), "io_error") for code in (errno.ENOSPC, errno.EIO, errno.EROFS)),
        (OSError(errno.EPERM, "fault"), "permission_denied"),
        (RuntimeError("PRIVATE"), "internal_error"),
    ],
)
def test_disk_failure_keeps_old_content_and_removes_temporary_file(
    workspace, root, monkeypatch, call, error, kind
):
    def raise_error(*_, **__):
        raise error

    before = read_contents(root)
    with monkeypatch.context() as patch, pytest.raises(FsError) as raised:
        patch.setattr(os, call, raise_error)
        workspace.write_text("text", "new")
    assert raised.value.kind == kind
    assert "PRIVATE" not in str(raised.value)
    assert read_contents(root) == before


def test_descriptor_exhaustion_is_io_error_at_every_step(root, spawn_script):
    (root / "folder").mkdir()
    (root / "folder/file").write_text("old")
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        open_fds = []
        while not open_fds or open_fds[-1] < 31:
            open_fds.append(os.dup(0))
        while True:
            try:
                workspace.write_text("folder/file", "new")
                break
            except FsError as error:
                print(error.kind)
                os.close(open_fds.pop())
    """
    assert set(spawn_script(root, script).communicate()[0].split()) == {"io_error"}
    assert read_contents(root / "folder") == {root / "folder/file": b"new"}


def test_os_permission_error_is_permission_denied(public_root, run_unprivileged):
    (public_root / "unreadable").touch(0o000)
    (public_root / "closed").mkdir(0o000)
    (public_root / "frozen").mkdir(0o555)
    calls = ["read_text('unreadable')", "read_text('closed/missing')", "write_text('frozen/new', '')"]
    assert run_unprivileged(*(f"workspace.{call}" for call in calls)) == ["permission_denied"] * 3


def test_library_imports_neither_pygls_nor_http(root, spawn_script):
    script = """
        workspace.write_text("new", workspace.read_text("text").content)
        print(*{name.partition(".")[0] for name in sys.modules})
    """
    loaded = set(spawn_script(root, script).communicate()[0].split())
    assert "acp_server" in loaded
    assert not loaded & {"pygls", "lsprotocol", "starlette", "uvicorn", "httptools", "http"}


def test_workspace_is_untrusted_by_default_and_warns_once(root, spawn_script):
    script = """
        sys.stderr = sys.stdout
        print(Workspace(".", trusted=False).trusted, Workspace(".").trusted, Workspace(".").trusted)
    """
    warning, trust = spawn_script(root, script).communicate()[0].splitlines()
    assert "trusted=True" in warning
    assert trust == "False False False"
