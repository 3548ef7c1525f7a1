"""Path search, content search and tail reads."""

import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acp_server.fs import FsError, LineQuery, PathRules, PathSelection, Workspace
from acp_server.fs.discovery import content, finding


@pytest.fixture
def workspace(root, outside):
    files = {
        ".gitignore": "build/\n",
        "a.py": "import os\nx = 1\n",
        "src/.gitignore": "*.log\n",
        "src/b.py": "x = 2\r\n",
        "src/deep/c.py": "X = 3",
        "src/run.log": "x = 4\n",
        "src-2/d.txt": "",
        "build/e.py": "x = 5\n",
        "private/f.py": "x = 6\n",
        ".env": "x = 7\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    (outside / "g.py").write_text("x = 8\n")
    (root / "out").symlink_to(outside)
    (root / "out.py").symlink_to(outside / "g.py")
    os.mkfifo(root / "fifo.py")
    return Workspace(root, trusted=False, rules=PathRules(hide=["private/"], hide_secrets=True))


def format_paths(result):
    return " ".join(entry.path for entry in result.paths)


def format_lines(result):
    return [f"{os.path.basename(line.path)}:{line.number}:{line.text}" for line in result.lines]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (PathSelection("src*/**"), "src/.gitignore src/b.py src/deep src/deep/c.py src-2/d.txt"),
        (PathSelection("**/*.py"), "a.py fifo.py out.py src/b.py src/deep/c.py"),
        (PathSelection("**/*.py", ["**/deep/", "*.py"]), "src/b.py"),
        (PathSelection("*/*.{py,log}", include_ignored=True), "build/e.py src/b.py src/run.log"),
        (PathSelection("**/deep", [""]), "src/deep"),
        (PathSelection("**/"), "src src/deep src-2"),
        (PathSelection("src/*/"), "src/deep"),
    ],
)
def test_find_selects_paths_without_following_symlinks(workspace, selection, expected):
    assert format_paths(workspace.find(".", selection)) == expected


def test_ignored_directory_is_searched_when_requested(workspace):
    assert (workspace.find().skipped_ignored, format_paths(workspace.find("build"))) == (True, "e.py")


def test_skipped_ignored_is_set_only_if_pattern_reaches_ignored_path(workspace):
    assert workspace.find(".", PathSelection("**/e.py")).skipped_ignored
    assert not workspace.find(".", PathSelection("e.py")).skipped_ignored


def test_truncated_result_keeps_top_levels(workspace, monkeypatch):
    result = workspace.find("src", limit=3, with_sizes=True)
    assert (format_paths(result), result.is_truncated, result.paths[1].size_bytes) == (
        ".gitignore b.py deep",
        True,
        7,
    )
    assert not workspace.find("src", limit=4).is_truncated
    monkeypatch.setattr(finding, "MAX_SEARCH_SECONDS", -1)
    assert workspace.find("src").is_truncated and workspace.search("src", LineQuery("x")).is_truncated


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (LineQuery(r"^x = \d$"), ["a.py:2:x = 1", "b.py:1:x = 2"]),
        (LineQuery("x = [23]", ignore_case=True), ["b.py:1:x = 2", "c.py:1:X = 3"]),
        (LineQuery("*.", literal=True), [".gitignore:1:*.log"]),
        (LineQuery(r"os\s+x"), []),
    ],
)
def test_search_omits_hidden_ignored_and_outside_files(workspace, query, expected):
    assert format_lines(workspace.search(".", query)) == expected


def test_search_decodes_each_codec_within_limits(root, monkeypatch):
    monkeypatch.setattr(content, "MAX_SCAN_BYTES", 10_000)
    (root / "binary").write_bytes("é\0".encode())
    (root / "large").write_text("é\n" * 5000)
    (root / "long").write_text("a" * 4000 + "é" + "b" * 4000)
    for codec in ("cp1252", "utf-16", "utf-8-sig"):
        (root / codec).write_text("é", codec)
    workspace = Workspace(root, trusted=False, encoding="cp1252")
    result = workspace.search(".", LineQuery("^é|aé"))
    assert format_lines(result) == [
        "cp1252:1:é",
        f"long:1:…{'a' * 101}é{'b' * 297}…",
        "utf-16:1:é",
        "utf-8-sig:1:é",
    ]
    assert (result.is_truncated, result.skipped_large) == (False, 1)
    assert workspace.search(".", LineQuery("é"), limit=3).is_truncated
    with pytest.raises(FsError, match="RE2"):
        workspace.search(".", LineQuery("(?=a)"))


def test_search_covers_unknown_encoding_but_not_binary(root):
    (root / "latin").write_bytes(b"caf\xe9 = 1\nx = 2\n")
    (root / "binary").write_bytes(b"\xe9" * 5000 + b"\0\nx = 3\n")
    result = Workspace(root, trusted=False).search(".", LineQuery(" = "))
    assert format_lines(result) == ["latin:1:caf\ufffd = 1", "latin:2:x = 2"]


def test_search_agrees_with_python_re(root):
    workspace = Workspace(root, trusted=False)

    @given(st.text("ab\n", max_size=12), st.sampled_from(["^$", "$", "^", "a*", "ab?$", "^b", "a[^a]"]))
    def check_example(text, pattern):
        (root / "file").write_text(text)
        expected = [
            (index, line) for index, line in enumerate(text.splitlines(), 1) if re.search(pattern, line)
        ]
        assert [line[1:] for line in workspace.search("file", LineQuery(pattern)).lines] == expected

    check_example()


@pytest.mark.parametrize(("codec", "code_unit_bytes"), [("utf-8", 1), ("utf-8-sig", 1), ("utf-16", 2)])
def test_tail_returns_last_lines_within_max_bytes(root, get_outcome, codec, code_unit_bytes):
    workspace = Workspace(root, trusted=False)

    @given(st.text("a\n", max_size=12), st.integers(1, 5), st.integers(1, 14))
    def check_example(text, count, max_bytes):
        (root / "file").write_text(text, codec)
        last_lines = text.splitlines(keepends=True)[-count:]
        fitting = [
            "".join(last_lines[index:])
            for index in range(len(last_lines))
            if len("".join(last_lines[index:])) * code_unit_bytes <= max_bytes
        ]
        if fitting or not text:
            assert workspace.read_text("file", tail=count, max_bytes=max_bytes).content == [*fitting, ""][0]
        else:
            assert (
                get_outcome(workspace.read_text, "file", tail=count, max_bytes=max_bytes) == "file_too_large"
            )

    check_example()
