"""Directory listing and globbing."""

import errno
import os
import subprocess
import sys
import threading

import pytest

from acp_server.fs import FsError, PathRules, Workspace
from acp_server.fs.temporary import TEMPORARY_NAMES
from support.trees import create_files, isolate_git


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    isolate_git(tmp_path / "home", monkeypatch)


@pytest.fixture
def workspace(root):
    return Workspace(root, trusted=False)


def get_names(listing):
    return [entry.name for entry in listing.entries]


def iter_pages(operation, *args, **kwargs):
    page = operation(*args, **kwargs)
    yield page
    while page.next_cursor:
        page = operation(*args, **kwargs, cursor=page.next_cursor)
        yield page


def get_error_kind(operation, *args, **kwargs):
    with pytest.raises(FsError) as raised:
        operation(*args, **kwargs)
    return raised.value.kind


def test_listing_is_sorted_with_kinds_and_ignored_flags(root, workspace):
    create_files(root, "b/", "a", "c -> b", "d.log", ".git/", TEMPORARY_NAMES[0], {".gitignore": "*.log\nc/"})
    os.mkfifo(root / "e")
    assert get_names(workspace.list_folder()) == [".gitignore", "a", "b", "c", "e"]
    assert [
        (entry.name, entry.kind, entry.ignored)
        for entry in workspace.list_folder(include_ignored=True).entries
    ] == [
        (".git", "directory", True),
        (".gitignore", "file", False),
        ("a", "file", False),
        ("b", "directory", False),
        ("c", "symlink", False),
        ("d.log", "file", True),
        ("e", "other", False),
    ]


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("file", "parse_error"),
        ("absent", "path_not_found"),
        ("..", "path_outside_workspace"),
        ("out", "symlink_escape"),
    ],
)
def test_list_and_glob_require_directory_inside_root(root, outside, workspace, path, kind):
    create_files(root, "file", f"out -> {outside}")
    assert (
        get_error_kind(workspace.list_folder, path) == get_error_kind(workspace.glob, "*", cwd=path) == kind
    )


TREE = [".hid.py", "a.py", "b.js", "é.py", "src/c.py", "src/[id].ts", "src/lib/d.py", "src/lib/ab.ts", "e/"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.py", ".hid.py a.py é.py"),
        ("*.PY", ""),
        ("?.py", "a.py é.py"),
        ("**/?.py", "a.py src/c.py src/lib/d.py é.py"),
        ("**/", ". e src src/lib"),
        ("*/", "e src"),
        (".", "."),
        ("src/lib/**", "src/lib src/lib/ab.ts src/lib/d.py"),
        ("a.py/**", ""),
        ("./src//*/*.py", "src/lib/d.py"),
        ("**/**/lib/**/d.py", "src/lib/d.py"),
        ("s**.py", ""),
        ("[a-b].*", "a.py b.js"),
        ("[![:lower:]].py", "é.py"),
        ("{a.py,src/{c,lib/d}.py,?.js,a.*}", "a.py b.js src/c.py src/lib/d.py"),
        ("@(a|é|x*).@(py|js)", "a.py é.py"),
        ("**/+(a|b).?(t|j)s", "b.js src/lib/ab.ts"),
        ("**/*(a|b).ts", "src/lib/ab.ts"),
        ("src/\\[id\\].ts", "src/[id].ts"),
        ("src/[*", "src/[id].ts"),
    ],
)
def test_glob_syntax(root, workspace, pattern, expected):
    create_files(root, *TREE)
    assert workspace.glob(pattern).paths == expected.split()


@pytest.mark.parametrize(
    "pattern",
    ["", "/etc/*", "../*", "{a,..}/*", "{a,/b}", "{a,b}" * 30, "{1..99999999}", "a" * 2000, "@(a/b)", "!(a)"],
)
def test_invalid_pattern_is_rejected(workspace, pattern):
    assert get_error_kind(workspace.glob, pattern) == "parse_error"


def test_too_complex_pattern_is_rejected(workspace):
    assert get_error_kind(workspace.glob, "{a,b}" * 8 + "?" * 900) == "parse_error"


@pytest.mark.parametrize("pattern", ["*a" * 100 + "b", "+(+(a|aa))b", "**/*/" * 100 + "b", "[" * 1000])
def test_no_pattern_backtracks(root, workspace, pattern):
    create_files(root, "a/" * 50 + "a" * 200)
    assert workspace.glob(f"**/{pattern}").paths == []


def test_cwd_is_literal_and_paths_are_relative_to_first_root(root, outside):
    create_files(root, "[ab]*/x", "a/x")
    workspace = Workspace(root, outside, trusted=False)
    assert workspace.glob("**", cwd="[ab]*").paths == ["[ab]*", "[ab]*/x"]
    assert workspace.glob("*", cwd=outside).paths == [f"{outside}/secret.txt"]


def test_include_ignored_returns_ignored_paths(root, workspace):
    create_files(root, ".git/x", "node_modules/p/x", {".gitignore": "node_modules"})
    assert workspace.glob("**/x").paths == workspace.glob("**", cwd="node_modules").paths == []
    assert workspace.glob("**/x", include_ignored=True).paths == [".git/x", "node_modules/p/x"]


def test_ignored_and_unmatched_directories_are_not_scanned(root, workspace, monkeypatch):
    create_files(root, "src/in/a.py", "src/build/b.py", "docs/c.py", {".gitignore": "build/"})
    scanned, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda fd: scanned.append(os.fstat(fd).st_ino) or scandir(fd))
    assert workspace.glob("src/**/*.py").paths == ["src/in/a.py"]
    assert scanned == [(root / directory).stat().st_ino for directory in (".", "src", "src/in")]


def test_symlinks_inside_root_match_by_name(root, outside, workspace):
    create_files(
        root, "real/a.txt", "b.txt -> real/a.txt", "alias -> real", "gone.txt -> absent", "loop -> loop"
    )
    create_files(root, f"out -> {outside}", f"leak.txt -> {outside}/secret.txt")
    assert workspace.glob("**").paths == [".", "alias", "b.txt", "real", "real/a.txt"]
    assert workspace.glob("*/*.txt").paths == ["alias/a.txt", "real/a.txt"]
    assert workspace.glob("{alias,alias/,out/}").paths == ["alias"]


def test_ignore_rules_apply_to_symlink_target(root, workspace):
    create_files(root, "real/a", "real/b", "alias -> real", {".gitignore": "/real/a"})
    assert workspace.glob("alias/*").paths == ["alias/b"]


def test_symlink_loops_terminate(root, workspace):
    create_files(root, "x", *(f"{name} -> ." for name in "abcdefgh"))
    assert workspace.glob("*/" * 30 + "absent").paths == []
    assert workspace.glob("*/" * 30 + "x", limit=1).paths == ["a/" * 30 + "x"]


def test_directory_swapped_for_symlink_is_not_followed(root, outside, workspace):
    create_files(root, "swap/inside.txt", f"link -> {outside}")
    stop = threading.Event()

    def swap_paths():
        while not stop.is_set():
            for old, new in ("swap", "away"), ("link", "swap"), ("swap", "link"), ("away", "swap"):
                os.rename(root / old, root / new)

    thread = threading.Thread(target=swap_paths)
    thread.start()
    try:
        result = {path for _ in range(300) for path in workspace.glob("{**,*}/*.txt").paths}
    finally:
        stop.set()
        thread.join()
    assert result <= {"swap/inside.txt", "away/inside.txt"}


def test_hidden_paths_are_omitted(root):
    create_files(root, "a", "key", "vault/x", "to_key -> key", "to_vault -> vault", TEMPORARY_NAMES[0])
    workspace = Workspace(root, trusted=False, rules=PathRules(hide=["key", "vault/"]))
    assert workspace.glob("{*,*/*}", include_ignored=True).paths == ["a"]
    assert get_names(workspace.list_folder(include_ignored=True)) == ["a", "to_key", "to_vault"]


@pytest.mark.parametrize("code", [errno.EACCES, errno.EMFILE])
def test_glob_skips_unreadable_directory_but_raises_on_system_error(root, workspace, monkeypatch, code):
    create_files(root, "locked/a", "open/b")
    real_open = os.open

    def failing_open(path, *args, **kwargs):  # file permissions do not apply to root
        if path == "locked":
            raise OSError(code, os.strerror(code))
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", failing_open)
    if code == errno.EACCES:
        assert workspace.glob("**").paths == [".", "locked", "open", "open/b"]
    else:
        assert get_error_kind(workspace.glob, "**") == "io_error"


@pytest.mark.skipif(sys.platform == "darwin", reason="its file system takes only UTF-8 names")
def test_non_utf8_names_are_listed_and_matched(root, workspace):
    create_files(root, "a.py", "\udcff.py", "\udcfe/b.py", "\udcfd.log", {".gitignore": "*.log\n.*"})
    for pattern in "**/*.py", "**/@(*.py|*.log)":
        result = [page.paths for page in iter_pages(workspace.glob, pattern, limit=1)]
        assert result == [["a.py"], ["\udcfe/b.py"], ["\udcff.py"]]
    assert get_names(workspace.list_folder()) == ["a.py", "\udcfe", "\udcff.py"]


@pytest.mark.parametrize("limit", [1, 2, 3, 5, 11])
def test_pages_concatenate_in_string_order(root, workspace, limit):
    create_files(root, "#", "a/b/c", "a/b.c", "a-", "a.b/x", "a0", "l -> a/b")
    expected = ["#", ".", "a", "a-", "a.b", "a.b/x", "a/b", "a/b.c", "a/b/c", "a0", "l", "l/c"]
    result = [page.paths for page in iter_pages(workspace.glob, "{**,*/c}", limit=limit)]
    assert result == [expected[start : start + limit] for start in range(0, 12, limit)]


def test_directory_larger_than_one_batch_is_paginated(root, workspace):
    create_files(root, *(f"big/{n}" + "/" * (n % 10 == 1) for n in range(4500)), {"big/.gitignore": "*0\n.*"})
    expected = sorted(str(n) for n in range(4500) if n % 10)
    assert [
        path[4:] for page in iter_pages(workspace.glob, "*/*", limit=700) for path in page.paths
    ] == expected
    assert [name for page in iter_pages(workspace.list_folder, "big") for name in get_names(page)] == expected
    first = workspace.list_folder("big", include_ignored=True, limit=3).entries
    assert [(entry.name, entry.kind, entry.ignored) for entry in first[1:]] == [
        ("0", "file", True),
        ("1", "directory", False),
    ]


def test_cursor_survives_changes_and_is_bound_to_query(root, workspace):
    create_files(root, "a", "b", "c")
    cursor = workspace.glob("*", limit=2).next_cursor
    (root / "a").unlink()
    (root / "b").unlink()
    assert workspace.glob("*", cursor=cursor).paths == ["c"]
    assert get_error_kind(workspace.glob, "?", cursor=cursor) == "parse_error"
    for invalid_options in (
        {"cursor": cursor},
        {"cursor": ""},
        {"cursor": "é!"},
        {"limit": 0},
        {"limit": 50_001},
    ):
        assert get_error_kind(workspace.list_folder, **invalid_options) == "parse_error"


def test_deep_tree_needs_few_descriptors(root):
    deep_path = "d/" * 300
    create_files(root, f"{deep_path}a", f"{deep_path}b", {f"{deep_path}.gitignore": "b\n.*"})
    program = """
import resource, acp_server.fs
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
workspace = acp_server.fs.Workspace(".", trusted=False)
print(*{path for _ in range(5) for path in workspace.glob("**/[ab]", limit=1).paths})
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True) == f"{deep_path}a\n"


def test_pattern_libraries_are_imported_lazily():
    program = "import sys, acp_server.fs; print({'pathspec', 're2', 'bracex'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
