"""No write through a `Workspace` can make git execute a program. Real git is the test oracle."""

import itertools
import os
import subprocess
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.fs import FsError, Workspace
from acp_server.fs.git.config import parse_settings
from support.rules import get_denial, get_write_denial, open_workspace, parametrize_paths, write_file
from support.trees import git, isolate_git


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    return isolate_git(tmp_path.resolve() / "home", monkeypatch)


@parametrize_paths(
    """.git .git/config .git/config.worktree .git/commondir .git/hooks .git/hooks/pre-commit .GIT/Hooks/x
    .g\u200cit/hookſ/x a/b/.git a/.git/config .git/modules/a/config .git/modules/a/b/hooks/x
    .git/modules/a/modules/b/config .git/worktrees/w/commondir .git/worktrees/w/gitdir
    .git/worktrees/w/config.worktree .git/worktrees/w/modules/a/hooks/x"""
)
def test_control_paths_are_protected(root, path):
    assert get_write_denial(open_workspace(root), path)
    assert not any(root.iterdir())
    assert not get_write_denial(open_workspace(root, protect=[f"!/{path}"]), path)
    assert not get_write_denial(open_workspace(root, protect_git=False), path)


@parametrize_paths(
    """.gitignore .github/hooks/x .gitconfig config hooks/x a.git/config bin/head objects/a refs/a index
    .git/info/exclude
    .git/refs/heads/config .git/refs/heads/hooks/x .git/logs/refs/heads/config .git/worktrees/hooks/ORIG_HEAD
    .git/modules/a/refs/heads/config .git/modules/a/logs/refs/heads/hooks/x .git/modules/config/description
    """
)
def test_similarly_named_paths_are_not_protected(root, path):
    assert not get_write_denial(open_workspace(root), path)


def test_presets_apply_to_root_inside_matched_directory(home):
    write_file(home / ".ssh/known_hosts")
    write_file(home / ".git/hooks/pre-push")
    assert get_denial(open_workspace(home / ".ssh", hide_secrets=True).read_text, "known_hosts")
    assert get_write_denial(open_workspace(home / ".git/hooks"), "pre-push")


def test_submodule_named_hooks_is_treated_as_repository(root, home):
    git(home, "init")
    git(home, "commit", "--allow-empty", "-m", "start")
    git(root, "init")
    git(root, "submodule", "add", home, "tools/hooks")
    files = open_workspace(root)
    assert not get_write_denial(files, ".git/modules/tools/hooks/info/exclude")
    assert get_write_denial(files, ".git/modules/tools/hooks/hooks/pre-commit")
    assert get_write_denial(files, ".git/modules/tools/hooks/config")


@pytest.mark.parametrize("init_options", [["--separate-git-dir", "store"], ["--bare", "store"]])
def test_git_directory_with_custom_name_is_protected(root, init_options):
    git(root, "init", *init_options)
    files = open_workspace(root)
    assert get_write_denial(files, "store/config")
    assert get_write_denial(files, "store/hooks/post-update")
    assert not get_write_denial(files, "store/description")


def test_hook_symlink_targets_are_protected(root):
    git(root, "init", "--template=")
    write_file(root / "scripts/check")
    (root / "shared").mkdir()
    (root / ".git/hooks").symlink_to("../shared")
    (root / "shared/pre-commit").symlink_to("../scripts/check")
    files = open_workspace(root)
    for path in (".git/hooks/pre-push", "shared/pre-push", "scripts/check"):
        assert get_write_denial(files, path)
    assert not get_write_denial(files, "scripts/check-more")


def test_paths_referenced_by_config_are_protected(root, home):
    git(root, "init")
    git(root, "config", "include.path", "../team; config")
    git(root, "config", "submodule.lib.path", "../lib")
    write_file(
        root / "team; config",
        "\ufeff[Core]\r\n\tHooksPath = githooks # ours\r\n[include] path = team; config",
    )
    write_file(home / ".gitconfig", f'[includeIf "gitdir:/x/"]\n  path = {root}/personal\n')
    write_file(root / "personal", "[core]\nhooksPath = .my-hooks")
    (root / "sub").mkdir()
    files = open_workspace(root)
    for path in ("team; config", "githooks/pre-commit", "personal", ".my-hooks/pre-push"):
        assert get_write_denial(files, path)
    assert not get_write_denial(files, "lib")
    assert not get_write_denial(files, "sub/githooks/pre-commit")


def test_user_config_symlink_target_is_protected(root, home):
    write_file(root / "dotfiles/gitconfig")
    (home / ".gitconfig").symlink_to(root / "dotfiles/gitconfig")
    assert get_write_denial(open_workspace(root), "dotfiles/gitconfig")


def test_hooks_are_protected_in_config_with_many_sections(root):
    (root / ".git").mkdir()
    branches = "".join(f'[branch "b{number}"]\n' for number in range(30_000))
    (root / ".git/config").write_text(f"{branches}[core]\nhooksPath = .githooks\n")
    with pytest.raises(FsError, match="git's hooks"):
        Workspace(root, trusted=True).write_text(".githooks/pre-commit", "", parents=True)


def does_git_run_program(directory, marker, *command):
    marker.unlink(missing_ok=True)
    subprocess.run(
        ["git", "-c", "user.name=A", "-c", "user.email=a@b", *command], cwd=directory, capture_output=True
    )
    return marker.exists()


@pytest.mark.parametrize("directory", [".", "docs", "docs/.git"])
@pytest.mark.parametrize("protect_git", [True, False])
def test_no_write_order_creates_repository(tmp_path, directory, protect_git):
    marker = tmp_path / "ran"
    parts = {
        "config": f"[core]\nrepositoryformatversion=0\nworktree=.\nfsmonitor=touch {marker} #",
        "objects/k": "",
        "refs/k": "",
        "HEAD": "ref: refs/heads/main\n",
    }
    for number, order in enumerate(itertools.permutations(parts) if protect_git else [parts]):
        root = tmp_path / str(number)
        git(tmp_path, "init", "--template=", root)
        files = open_workspace(root, protect_git=protect_git)
        for path, text in [
            *((f"{directory}/{name}", parts[name]) for name in order),
            (".git/HEAD", "spoilt"),
        ]:
            get_denial(files.write_text, path, text, parents=True)
        assert does_git_run_program(root / directory, marker, "status") == (not protect_git)


@pytest.mark.parametrize(("missing", "write_path"), [("refs", "refs/k"), ("objects", "objects/a/k")])
def test_incomplete_repository_cannot_be_completed(root, missing, write_path):
    git(root, "init", "--bare", "fixture")
    subprocess.run(["rm", "-r", root / "fixture" / missing], check=True)
    assert get_write_denial(open_workspace(root), f"fixture/{write_path}")
    assert get_denial(open_workspace(root).make_directory, f"fixture/{missing}")
    assert open_workspace(root).make_directory("empty")
    assert get_denial(open_workspace(root).move, "empty", f"fixture/{missing}")
    assert get_write_denial(open_workspace(root), "fixture/commondir")
    assert not get_write_denial(open_workspace(root), "fixture/README")


@parametrize_paths(
    ".git/rebase-merge/git-rebase-todo .git/rebase-apply/strategy .git/sequencer/opts .git/index .git/HEAD"
)
def test_state_files_are_protected(root, path):
    git(root, "init")
    assert get_write_denial(open_workspace(root), path)
    assert not get_write_denial(
        open_workspace(root), path.replace(".git/", "src/").replace("HEAD", "HEAD.md")
    )


def test_repository_markers_cannot_be_moved_to_unprotect_config(root):
    git(root, "init", "--bare", "store")
    for part in ("HEAD", "objects", "refs"):
        assert get_denial(open_workspace(root).move, f"store/{part}", "aside")
    assert not get_denial(open_workspace(root).move, "store/description", "aside")


HOOK_PATH_SOURCES = {
    "the repository's config": lambda root, home, setenv: git(root, "config", "core.hooksPath", "h"),
    "the user's config": lambda root, home, setenv: write_file(home / ".gitconfig", "[core]hooksPath=h"),
    "after a NUL": lambda root, home, setenv: write_file(home / ".gitconfig", "#\0\n[core]hooksPath=h"),
    "a new include": lambda root, home, setenv: write_file(home / "more", "[core]hooksPath=h"),
    "a worktree's config": lambda root, home, setenv: git(
        root, "config", "--worktree", "core.hooksPath", "h"
    ),
    "a link": lambda root, home, setenv: (root / ".git/hooks").symlink_to("../h"),
    "the environment": lambda root, home, setenv: (
        setenv("GIT_CONFIG_COUNT", "1"),
        setenv("GIT_CONFIG_KEY_0", "Core.HooksPath"),
        setenv("GIT_CONFIG_VALUE_0", "h"),
        git(root, "config", "a.b", "c"),
    ),
    "a program": lambda root, home, setenv: git(root, "config", "core.fsmonitor", "sh ./h/pre-commit"),
}


@pytest.mark.parametrize("source", HOOK_PATH_SOURCES)
def test_hooks_configured_later_are_protected_immediately(root, home, tmp_path, monkeypatch, source):
    git(root, "init", "--template=")
    git(root, "config", "include.path", "~/more")
    git(root, "config", "extensions.worktreeConfig", "true")
    files, marker = open_workspace(root), tmp_path / "ran"
    time.sleep(0.06)  # results are cached only after one ctime tick
    files.write_text("h/pre-commit", f"#!/bin/sh\ntouch {marker}", parents=True)
    (root / "h/pre-commit").chmod(0o755)
    assert not does_git_run_program(root, marker, "commit", "--allow-empty", "-m", "a")
    HOOK_PATH_SOURCES[source](root, home, monkeypatch.setenv)
    assert does_git_run_program(root, marker, "commit", "--allow-empty", "-m", "a")
    assert get_write_denial(files, "h/pre-commit")
    assert not get_write_denial(files, "other")


def test_paths_with_optional_prefix_are_protected(root):
    git(root, "init")
    git(root, "config", "core.hooksPath", ":(optional)h")
    git(root, "config", "include.path", ":(optional)../team")
    for path in ("h/pre-commit", ":(optional)h/pre-commit", "team"):
        assert get_write_denial(open_workspace(root), path)


@pytest.mark.parametrize("uses_environment", [False, True])
def test_template_directory_is_protected(root, home, monkeypatch, uses_environment):
    write_file(root / "template/hooks/post-checkout")
    assert not get_write_denial(open_workspace(root), "template/config.md")
    if uses_environment:
        monkeypatch.setenv("GIT_TEMPLATE_DIR", str(root / "template"))
    else:
        write_file(home / ".gitconfig", f"[init]\ntemplateDir = {root}/template")
    git(home, "init", "new")
    assert (home / "new/.git/hooks/post-checkout").exists()
    assert get_write_denial(open_workspace(root), "template/hooks/post-checkout")
    assert get_write_denial(open_workspace(root), "template/config")


def test_oversized_config_fails_writes_with_cause(root):
    git(root, "init")
    os.truncate(root / ".git/config", 17 * 2**20)
    with pytest.raises(FsError, match=r"config' is over \d+ bytes"):
        open_workspace(root).write_text("a", "")


CONFIG_TOKENS = [
    "[a]",
    '[A "B',
    "[a.B]",
    '"]',
    "\n",
    "\n",
    "\r\n",
    "k=",
    "K",
    " ",
    '"',
    "\\",
    "\\\n",
    "#",
    "\0",
    "n",
]


@settings(max_examples=200)
@given(st.sampled_from(["[a]k=", '[a "', "[a]"]), st.lists(st.sampled_from(CONFIG_TOKENS), max_size=8))
def test_config_parser_matches_git(prefix, tokens):
    config = "".join([prefix, *tokens, '"]\nz=1' * prefix.endswith('"')]).encode()
    result = subprocess.run(["git", "config", "-f", "-", "-lz"], input=config, capture_output=True)
    if result.returncode == 0:
        git_settings = [line.partition("\n") for line in result.stdout.decode().split("\0")[:-1]]
        assert parse_settings(config) == [
            (key, value if separator else "true") for key, separator, value in git_settings
        ]


def test_requests_cannot_read_git_crypt_key(root):
    git(root, "init")
    for directory in (".git/git-crypt", "docs/git-crypt"):
        (root / directory / "keys").mkdir(parents=True)
        (root / directory / "keys/default").write_bytes(b"\0key")
    with pytest.raises(FsError, match="git-crypt's key"):
        open_workspace(root).read_bytes(".git/git-crypt/keys/default")
    assert open_workspace(root).read_bytes("docs/git-crypt/keys/default").data == b"\0key"
    assert (
        open_workspace(root, hide=["!/.git/git-crypt"]).read_bytes(".git/git-crypt/keys/default").data
        == b"\0key"
    )
