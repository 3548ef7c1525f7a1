import os
import sys
from pathlib import Path

import pytest

from acp_server.fs import Workspace

KIB, MIB = 1024, 1024 * 1024
LOG = b"".join(b"%015d\n" % number for number in range(20_000))  # too large to be read whole
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


def replace_file(path, data):
    path.with_name("next").write_bytes(data)
    path.with_name("next").rename(path)


CHANGES = {
    "append": (lambda path: append_bytes(path, b"more\n"), "ok"),
    "truncation": (lambda path: os.truncate(path, 1000), "hash_mismatch"),
    "replacement": (lambda path: replace_file(path, LOG + b"more\n"), "hash_mismatch"),
}


@pytest.mark.parametrize(("size", "expected"), [(256 * KIB, "ok"), (256 * KIB + 1, "file_too_large")])
@pytest.mark.parametrize(
    "window", [{}, {"limit": 1, "shorten": False}, {"line": 1, "shorten": False}], ids=str
)
def test_read_without_shorten_fits_or_fails(workspace, root, get_outcome, size, expected, window):
    (root / "file").write_bytes(b"x" * size)
    assert get_outcome(workspace.read_text, "file", **window) == expected


def test_window_cannot_raise_read_limit(root):
    (root / "log").write_bytes(LOG)
    workspace = Workspace(root, trusted=False, max_read_bytes=40)
    page = workspace.read_text("log", max_bytes=MIB)
    assert (page.content.encode(), page.has_more) == (LOG[:32], True)
    assert workspace.read_bytes("log", max_bytes=MIB).data == LOG[:40]


def test_line_search_scans_8_mib(workspace, root, get_outcome):
    (root / "file").write_bytes((b"x" * (MIB - 1) + b"\n") * 8 + b"ninth\ntenth\n")
    ninth = workspace.read_text("file", line=9, limit=1)
    assert ninth.content == "ninth\n"
    assert get_outcome(workspace.read_text, "file", line=10) == "file_too_large"
    assert workspace.read_text("file", cursor=ninth.next_cursor).content == "tenth\n"


@pytest.mark.parametrize(
    ("offset", "expected"), [(0, b"\xff\0"), (2**32, b"\0e"), (2**32 + 3, b"d"), (2**70, b"")]
)
def test_bytes_are_read_at_any_offset(workspace, root, offset, expected):
    with (root / "sparse").open("wb") as file:
        file.write(b"\xff")
        file.seek(2**32 + 1)
        file.write(b"end")
    assert workspace.read_bytes("sparse", offset=offset, max_bytes=2).data == expected


def test_stat_follows_symlinks(workspace, root):
    (root / "file").write_bytes(b"\0\0\0")
    os.utime(root / "file", (1, 2))
    (root / "link").symlink_to("file")
    info = workspace.stat("link")
    assert (info.path, info.type, info.size_bytes, info.modified_ms) == (str(root / "file"), "file", 3, 2000)
    assert workspace.stat(".").type == "directory"


def test_cursor_continues_into_appended_data(workspace, root):
    (root / "log").write_bytes(b"1\n2\n")
    cursor = workspace.read_text("log", limit=1).next_cursor
    append_bytes(root / "log", b"3\n")
    assert Workspace(root, trusted=False).read_text("log", cursor=cursor).content == "2\n3\n"


@pytest.mark.parametrize(
    "change",
    [
        lambda path: os.truncate(path, len(LOG) - 1),
        lambda path: replace_file(path, LOG),
        lambda path: path.write_bytes(b"new first line\n" + LOG),
        lambda path: (path.unlink(), path.write_bytes(b"new first line\n" + LOG)),
    ],
    ids=["shrunk", "replaced", "rewritten in place", "made anew"],
)
def test_cursor_is_rejected_after_truncation_or_replacement(workspace, root, get_outcome, change):
    (root / "log").write_bytes(LOG)
    cursor = workspace.read_text("log", limit=10).next_cursor
    change(root / "log")
    assert get_outcome(workspace.read_text, "log", cursor=cursor) == "hash_mismatch"


@pytest.fixture
def after_first_read(monkeypatch):
    """Return a function that schedules `change` after the first pread, to make a race deterministic."""

    def install_hook(change):
        def pread(*args):
            monkeypatch.undo()
            data = os.pread(*args)
            change()
            return data

        monkeypatch.setattr(os, "pread", pread)

    return install_hook


@pytest.mark.parametrize(("change", "expected"), CHANGES.values(), ids=CHANGES)
def test_streamed_window_tolerates_only_appends(
    workspace, root, get_outcome, after_first_read, change, expected
):
    (root / "log").write_bytes(LOG)
    after_first_read(lambda: change(root / "log"))
    assert get_outcome(workspace.read_text, "log", line=15_000, limit=2) == expected


def test_whole_read_is_consistent_snapshot(workspace, root, after_first_read):
    (root / "file").write_text("half")
    after_first_read(lambda: append_bytes(root / "file", b" and the rest"))
    result = workspace.read_text("file")
    assert (result.content, result.size_bytes) in (("half", 4), ("half and the rest", 17))


@linux_only
@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_small_window_of_large_file_reads_few_bytes(root, encoding):
    def get_bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    (root / "log").write_bytes(LOG * 30)
    workspace = Workspace(root, trusted=False, encoding=encoding)
    far_cursor = workspace.read_text("log", line=400_000, limit=1).next_cursor
    for cursor in (None, far_cursor):
        before = get_bytes_read()
        assert len(workspace.read_text("log", cursor=cursor, limit=10).content) == 160
        assert get_bytes_read() - before < 512 * KIB


@linux_only
@pytest.mark.parametrize("window", [{}, {"line": 1, "limit": 10}], ids=["whole", "window"])
def test_file_with_zero_st_size_is_read_completely(window):
    result = Workspace("/proc", trusted=False).read_text("version", **window)
    assert result.content == Path("/proc/version").read_text()
