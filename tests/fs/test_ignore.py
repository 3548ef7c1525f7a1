"""Ignore rules, with git as the oracle."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.fs import PathRules, Workspace
from acp_server.fs.git import versions
from support.trees import create_files, git, isolate_git, list_git_files


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    return isolate_git(tmp_path / "home", monkeypatch)


@pytest.fixture
def repo(root):
    git(root, "init", "--template=")
    git(root, "config", "core.ignoreCase", "false")
    return root


def glob_files(root, **kwargs):
    paths = Workspace(root, trusted=False, **kwargs).glob("**").paths
    return [path for path in paths if not (root / path).is_dir()]


def iter_listed_files(workspace, directory="."):
    for entry in workspace.list_folder(directory).entries:
        path = os.path.normpath(f"{directory}/{entry.name}")
        yield from iter_listed_files(workspace, path) if entry.kind == "directory" else [path]


DIRECTORIES = ["a", "b", "Dir", "a.d", "x y"]
FILES = ["f", "g.log", "H.LOG", "ab", "é", "t ", "#c", "!n", "[x]", "n\nl", "7"]
WILDCARDS = [
    "*",
    "**",
    "?",
    "??",
    "a*",
    "*.log",
    "*.*",
    "[a-f]",
    "[!a]",
    "[^b]*",
    "[[:digit:]]",
    "dir",
    "h.log",
]
EDGE_CASES = ["t\\ ", "\\#c", "\\!n", "\\[x]", "[", "n?l", "***", "[]f]", "[Dd]ir", "", "f\\"]

directories = st.lists(st.sampled_from(DIRECTORIES), max_size=3).map(
    lambda names: "".join(f"{n}/" for n in names)
)
paths = st.builds(str.__add__, directories, st.sampled_from(FILES))
segments = st.sampled_from(DIRECTORIES * 2 + FILES + WILDCARDS * 2 + EDGE_CASES)
rules = st.tuples(
    st.sampled_from(["", "", "!"]),
    st.sampled_from(["", "", "", "/", "**/"]),
    st.one_of(segments, st.lists(segments, min_size=1, max_size=3).map("/".join)),
    st.sampled_from(["", "", "", "/", "/**", "/*", " ", "\r"]),
).map("".join)
rule_files = st.dictionaries(
    st.sampled_from(
        [".git/info/exclude", *(f"{prefix}.gitignore" for prefix in ["", "", "a/", "Dir/", "a/b/"])]
    ),
    st.lists(rules, min_size=1, max_size=6).map("\n".join),
    min_size=1,
)


@settings(max_examples=80)
@given(st.lists(paths, min_size=12, max_size=30, unique=True), rule_files, st.booleans(), st.integers(0, 2))
def test_glob_list_and_reads_agree_with_git(tmp_path, tree, ignore_files, fold_case, tracked):
    root = Path(tempfile.mkdtemp(dir=tmp_path)).resolve()
    git(root, "init", "--template=")
    create_files(root, *tree, "a/f", ignore_files, {".git/config": f"[core]\n\tignoreCase = {fold_case}\n"})
    if tracked:
        git(root, "update-index", "--add", "--", *tree[:tracked])
    expected = list_git_files(root)
    workspace = Workspace(root, trusted=False)
    assert glob_files(root) == expected
    assert sorted(iter_listed_files(workspace)) == expected
    assert {path for path in tree if workspace.matched_ignore(path)} == set(tree) - set(expected)
    assert glob_files(root / "a") == list_git_files(root / "a")
    shutil.rmtree(root)


def test_file_in_ignored_directory_cannot_be_reincluded(repo):
    create_files(
        repo, "out/keep", "gen/keep", "gen/x", {".gitignore": "out/\n!out/keep\ngen/**\n!gen/keep\n"}
    )
    assert glob_files(repo) == list_git_files(repo) == [".gitignore", "gen/keep"]


def test_matched_ignore_reports_rule_kind_and_read_succeeds(root):
    create_files(root, {".gitignore": "\ufeffbuild/\r\n*.log\r\n", "build/x/out": "built"})
    workspace = Workspace(root, trusted=False)
    queried_paths = ["build/x/out", "a.log", "absent/a.log", "build", "a.txt", ".git/config"]
    expected = ["directory", "file", "file", None, None, "directory"]
    assert [workspace.matched_ignore(path) for path in queried_paths] == expected
    assert workspace.matched_ignore("build", is_directory=True) == "directory"
    assert workspace.read_text("build/x/out").content == "built"


@pytest.mark.parametrize("name", [".qwenignore", ".agentignore", ".aiignore"])
def test_agent_ignore_files_override_git(repo, name):
    create_files(
        repo, "tracked", "sub/x", "a.log", "sub/b.log", {name: "tracked\n!a.log", f"sub/{name}": "x"}
    )
    create_files(repo, {".gitignore": "*.log\n.*"})
    git(repo, "add", "tracked")
    assert glob_files(repo) == ["a.log"]


@pytest.mark.parametrize("version", ["2", "3", "4"])
@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_tracked_files_are_not_ignored(root, version, object_format):
    git(root, "init", f"--object-format={object_format}")
    tracked_paths = [f"out/{'long' * 40}/{n}" for n in range(100)] + [f"out/k{'e' * n}" for n in range(9)]
    create_files(root, *tracked_paths, "later", "out/junk", "out/l/junk", {".gitignore": "*"})
    git(root, "add", "--force", *tracked_paths)
    git(root, "add", "--force", *["--intent-to-add"] * (version != "2"), "later")
    git(root, "update-index", "--index-version", version)
    assert glob_files(root) == list_git_files(root) == sorted(["later", *tracked_paths])


@pytest.mark.parametrize("index", ["", "DIRC", "DIRC\0\0\0\4\x7f\0\0\0" + "\x01" * 500])
def test_corrupt_index_tracks_nothing(repo, index):
    create_files(repo, "a", "b", {".gitignore": "a", ".git/index": index})
    assert glob_files(repo) == [".gitignore", "b"]


def test_rules_above_root_apply_only_within_repository(root):
    create_files(root, "app/a.log", "app/b", "app/c", {".gitignore": "*.log\n/app/b"})
    assert glob_files(root / "app") == ["a.log", "b", "c"]
    git(root, "init")
    assert glob_files(root / "app") == list_git_files(root / "app") == ["c"]


def test_nested_repository_resets_git_rules(repo):
    create_files(repo, "inner/a.log", "inner/b", "inner/c", "skipped/x", "fake/.git/", "fake/a.log")
    git(repo / "inner", "init")
    git(repo / "skipped", "init")
    create_files(repo, {".gitignore": "*.log\nskipped\n.*", ".aiignore": "c", "inner/.git/info/exclude": "b"})
    assert glob_files(repo) == ["inner/a.log"]
    assert glob_files(repo / "skipped") == ["x"]


def test_linked_work_trees_and_submodules(repo, outside):
    git(outside, "init")
    git(outside, "add", ".")
    git(outside, "commit", "-m", "first")
    git(repo, "submodule", "add", outside, "vendor/lib")
    create_files(repo, "vendor/junk", "vendor/lib/a.log", "vendor/lib/b", {".gitignore": "vendor\n*.log\n.*"})
    create_files(repo, {".git/modules/vendor/lib/info/exclude": "b"})
    assert glob_files(repo) == [".gitmodules", "vendor/lib/a.log", "vendor/lib/secret.txt"]

    linked = outside.parent / "linked"
    git(outside, "worktree", "add", linked)
    create_files(outside, {".git/info/exclude": "*.txt"})
    create_files(linked, "a.txt", "b")
    assert glob_files(linked) == list_git_files(linked) == ["b", "secret.txt"]


def test_user_excludes_file_applies(repo, home):
    create_files(repo, "a", "b", "c")
    create_files(home, {".config/git/ignore": "a"})
    assert glob_files(repo) == list_git_files(repo) == ["b", "c"]
    create_files(home, {"my rules": "b", "dotfiles/git": '[Core]\n excludesFile = "~/my rules" ; mine\n'})
    create_files(home, {"dotfiles/main": "[include]\npath = dotfiles/git"}, ".gitconfig -> dotfiles/main")
    assert glob_files(repo) == list_git_files(repo) == ["a", "c"]


def test_repository_excludes_file_must_be_readable_by_caller(repo, outside):
    create_files(repo, "outside secret", {"mine": "outside secret"})
    git(repo, "config", "core.excludesFile", "mine")
    assert glob_files(repo) == list_git_files(repo) == ["mine"]
    assert glob_files(repo, rules=PathRules(hide=["mine"])) == ["outside secret"]
    git(repo, "config", "core.excludesFile", outside / "secret.txt")
    assert glob_files(repo) == ["mine", "outside secret"]


def test_irregular_ignore_files_count_as_empty(root, outside, caplog):
    create_files(root, f"link/.gitignore -> {outside}/secret.txt", "folder/.gitignore/", "fifo/")
    create_files(root, {"huge/.gitignore": "outside secret\n" + "#" * 2**20, "wild/.gitignore": "*" * 5000})
    os.mkfifo(root / "fifo/.gitignore")
    names = [f"{directory}/outside secret" for directory in ("fifo", "folder", "huge", "link", "wild")]
    create_files(root, *names)
    workspace = Workspace(root, trusted=False)
    assert workspace.glob("*/outside*").paths == names
    assert not any(map(workspace.matched_ignore, names))
    assert "huge/.gitignore' is skipped" in caplog.text


@pytest.mark.parametrize("delay", [0, 0.06], ids=["within a clock tick", "once the rules are cached"])
def test_rule_changes_apply_immediately(root, home, delay):
    create_files(root, "app/src/a.x")
    workspace = Workspace(root / "app", trusted=False)
    changes = [
        lambda: create_files(root, {"app/src/.gitignore": "a.x"}),
        lambda: create_files(root, {"app/src/.gitignore": "b.x"}),
        lambda: (create_files(root, {".gitignore": "*.x"}), git(root, "init")),
        lambda: git(root, "add", "--force", "app/src/a.x"),
        lambda: create_files(root, {"app/.aiignore": "src"}),
        lambda: (root / "app/.aiignore").unlink(),
        lambda: git(root, "rm", "--cached", "app/src/a.x"),
        lambda: (root / ".gitignore").unlink(),
        lambda: create_files(home, {".config/git/ignore": "a.*"}),
        lambda: (
            git(root, "config", "core.ignoreCase", "no"),
            create_files(root, {".git/info/exclude": "!a.x"}),
        ),
        lambda: (create_files(root, {".gitignore": "A.X"}), git(root, "config", "core.ignoreCase", "yes")),
        lambda: git(root, "config", "core.ignoreCase", "no"),
    ]
    for number, change in enumerate(changes):
        time.sleep(delay)
        assert bool(workspace.matched_ignore("src/a.x")) == (number % 2 == 1)
        change()
        assert bool(workspace.matched_ignore("src/a.x")) == (number % 2 == 0), number
        assert workspace.glob("**/a.x").paths == ["src/a.x"] * (number % 2)


@pytest.mark.parametrize("depth", [3, 40])
def test_ancestor_change_invalidates_cached_rules(root, monkeypatch, depth):
    monkeypatch.setattr(versions, "_is_ctime_stable", lambda *_: True)
    path = "d/" * depth + "a.x"
    create_files(root, path)
    workspace = Workspace(root, trusted=False)
    for level in range(depth + 1):
        assert bool(workspace.matched_ignore(path)) == (level % 2 == 1)
        directory = root / ("d/" * level)
        before = directory.stat().st_ctime_ns
        (directory / ".gitignore").write_text("!a.x" if level % 2 else "a.x")
        while directory.stat().st_ctime_ns == before:  # ctime is unchanged within one clock tick
            directory.touch()
        assert bool(workspace.matched_ignore(path)) == (level % 2 == 0)
