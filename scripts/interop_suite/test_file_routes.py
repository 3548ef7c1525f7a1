"""Qwen's DaemonClient on every file route of `acp-server serve`."""

import base64
import codecs

import pytest

from interop_suite.daemon import DaemonClient, start_daemon
from interop_suite.scenario import ACP_SERVER, SECRET, compute_sha256, read_files, write_file


@pytest.fixture
def daemon(scenario):
    with start_daemon(scenario, [ACP_SERVER, "serve"]) as client:
        yield client


@pytest.fixture(params=["primary", "added"])
def root(request, scenario, daemon):
    """The workspace root that `daemon` targets: the primary one, or an added one with its own routes."""
    if request.param == "primary":
        return scenario.workspace
    added = scenario.directory / "added"
    added.mkdir()
    daemon.workspace = daemon.call("addWorkspace", str(added))["id"]
    return added


def format_content_hash(data):
    return f"sha256:{compute_sha256(data)}"


def assert_fields(response, **fields):
    assert {name: response.get(name) for name in fields} == fields


def test_reports_health_and_capabilities(scenario, daemon):
    assert daemon.call("health") == {"status": "ok"}
    capabilities = daemon.call("capabilities")
    assert capabilities["workspaceCwd"] == str(scenario.workspace)
    assert {"workspace_file_read", "workspace_file_write"} <= set(capabilities["features"])


def test_rejects_invalid_token(scenario, daemon):
    unauthorized_client = DaemonClient(daemon.url, "wrong", scenario.environment)
    assert unauthorized_client.call_expecting_error("dirList", ".")[0] == 401
    unauthorized_client.finish()


def test_reads_text(daemon, root):
    data = codecs.BOM_UTF8 + "één\r\ntwee\r\ndrie\r\n".encode()
    write_file(root / "a & b.txt", data)
    assert_fields(
        daemon.call("readWorkspaceFile", "a & b.txt"),
        path="a & b.txt",
        content="één\r\ntwee\r\ndrie\r\n",
        bom=True,
        lineEnding="crlf",
        sizeBytes=len(data),
        hash=format_content_hash(data),
        truncated=False,
    )
    window = daemon.call("readWorkspaceFile", "a & b.txt", {"line": 2, "limit": 1})
    assert_fields(window, content="twee\r", truncated=True, hasMore=True)
    assert daemon.call_expecting_error("readWorkspaceFile", "absent.txt") == (404, "path_not_found")


def test_paginates_large_file(daemon, root):
    data = b"".join(b"entry %06d of a log that is too large to read whole\n" % n for n in range(9000))
    write_file(root / "large.log", data)
    assert daemon.call_expecting_error("readWorkspaceFile", "large.log") == (413, "file_too_large")
    pages = [daemon.call("readWorkspaceFile", "large.log", {"limit": 2000})]
    while pages[-1]["hasMore"] and len(pages) < 10:
        window = {"cursor": pages[-1]["nextCursor"], "limit": 2000}
        pages.append(daemon.call("readWorkspaceFile", "large.log", window))
    assert len(pages) == 5
    assert compute_sha256("\n".join(page["content"] for page in pages).encode()) == compute_sha256(data)


def test_reads_bytes(daemon, root):
    data = bytes(range(256))
    write_file(root / "image.bin", data)
    assert daemon.call_expecting_error("readWorkspaceFile", "image.bin") == (422, "binary_file")
    assert_fields(daemon.call("readWorkspaceFileBytes", "image.bin"), hash=format_content_hash(data))
    window = daemon.call("readWorkspaceFileBytes", "image.bin", {"offset": 250, "maxBytes": 4})
    assert_fields(window, offset=250, returnedBytes=4, sizeBytes=256, truncated=True)
    assert base64.b64decode(window["contentBase64"]) == data[250:254]


def test_stats_lists_and_globs(daemon, root):
    write_file(root / ".gitignore", b"build/\n")
    for name in ("main.py", "src/util.py", "src/notes.md", "build/made.py"):
        write_file(root / name, b"12345")
    assert_fields(daemon.call("fileStat", "src/util.py"), path="src/util.py", type="file", sizeBytes=5)
    entries = daemon.call("dirList", ".")["entries"]
    kinds = {entry["name"]: entry["kind"] for entry in entries}
    assert kinds == {".gitignore": "file", "main.py": "file", "src": "directory"}
    assert_fields(daemon.call("glob", "**/*.py"), matches=["main.py", "src/util.py"], truncated=False)


def test_creates_and_replaces(daemon, root):
    create = {"path": "new.txt", "content": "one\n", "mode": "create", "lineEnding": "crlf"}
    created = daemon.call("writeWorkspaceFile", create)
    assert_fields(created, created=True, hash=format_content_hash(b"one\r\n"))
    assert daemon.call_expecting_error("writeWorkspaceFile", create) == (409, "file_already_exists")

    replace = {"path": "new.txt", "content": "two\n", "mode": "replace", "expectedHash": created["hash"]}
    assert_fields(
        daemon.call("writeWorkspaceFile", replace), created=False, hash=format_content_hash(b"two\r\n")
    )
    assert daemon.call_expecting_error("writeWorkspaceFile", replace) == (409, "hash_mismatch")
    assert read_files(root) == {"new.txt": b"two\r\n"}


def test_edits(daemon, root):
    before, after = b"a\r\na\nkey=1\n", b"a\r\na\nkey=2\n"
    path = write_file(root / "mixed.ini", before)
    edit = {
        "path": "mixed.ini",
        "oldText": "key=1",
        "newText": "key=2",
        "expectedHash": format_content_hash(before),
    }
    assert daemon.call_expecting_error("editWorkspaceFile", edit | {"oldText": "a"}) == (
        422,
        "ambiguous_text_match",
    )
    assert daemon.call_expecting_error("editWorkspaceFile", edit | {"oldText": "z"}) == (
        422,
        "text_not_found",
    )
    assert_fields(daemon.call("editWorkspaceFile", edit), replacements=1, hash=format_content_hash(after))
    assert path.read_bytes() == after


def test_denies_paths_outside_workspace(scenario, daemon, root):
    write_file(scenario.outside / "kept.txt", SECRET.encode())
    (root / "door").symlink_to(scenario.outside)
    for directory, kind in {"../outside": "path_outside_workspace", "door": "symlink_escape"}.items():
        for method in ("readWorkspaceFile", "readWorkspaceFileBytes", "fileStat"):
            assert daemon.call_expecting_error(method, f"{directory}/kept.txt") == (400, kind)
        assert daemon.call_expecting_error("dirList", directory) == (400, kind)
        create = {"path": f"{directory}/new.txt", "content": "escaped\n", "mode": "create"}
        assert daemon.call_expecting_error("writeWorkspaceFile", create) == (400, kind)
    assert daemon.call("glob", "**/*.txt")["matches"] == []
    assert read_files(scenario.outside) == {"kept.txt": SECRET.encode()}
