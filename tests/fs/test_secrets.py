"""The paths that the secrets preset hides, and those that it does not."""

import os
import time
import zlib

import pytest

from acp_server.fs import LineQuery
from acp_server.fs.git.objects import ObjectStore
from acp_server.fs.git.repository import find_repository_at
from support.rules import get_denial, open_workspace, parametrize_paths, write_file
from support.trees import git, isolate_git


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    return isolate_git(tmp_path.resolve() / "home", monkeypatch)


@parametrize_paths(
    """.env a/.ENV .env.local .env.production.local .env-prod .env~ .envrc prod.env id_rsa id_ed25519_sk
    tls/server.key key.pem a.p12 .netrc .npmrc credentials.json .aws/config .ssh/deep/any
    .config/gh/hosts.yml .docker/config.json .codex/auth.json .claude/.credentials.json
    .mozilla/firefox/a/logins.json .config/BraveSoftware/a .zsh_history .ssh/node_modules/a
    a/#.env# ..env.un~ .env.swp .id_rsa.swp server.key~ server.key.~1~ prod.env.bak .npmrc~ .netrc.old
    a/#credentials.json# .docker/config.json.orig .docker/.config.json.swo"""
)
def test_secrets_are_hidden(root, path):
    write_file(root / path)
    assert is_hidden(open_workspace(root, hide_secrets=True), path)
    assert not get_denial(open_workspace(root, hide_secrets=True, hide=[f"!{path}"]).read_text, path)
    assert not get_denial(open_workspace(root, hide_secrets=False).read_text, path)


@parametrize_paths(
    """.env.example .env.local.sample example.env environment.ts .environment env.py .env/bin/python
    id_rsa.pub certifi/cacert.pem keys.py credentials.ts .sshrc .docker/Dockerfile .config/ghostty/config
    node_modules/a/test/key.pem node_modules/a/.npmrc .venv/lib/python3.11/site-packages/a/.env
    .codex/config.toml a/#notes.md# main.py~ .main.py.swp config.json.bak key.swift
    """
)
def test_similar_public_names_are_not_hidden(root, path):
    write_file(root / path)
    assert not get_denial(open_workspace(root, hide_secrets=True).read_text, path)


def test_file_manager_copy_of_env_file_is_hidden(root):
    for name in (".env copy", ".env (1)", ".envoy notes"):
        write_file(root / name)
        assert is_hidden(open_workspace(root), name) == (name != ".envoy notes")


def is_hidden(files, path):
    """Reads and listings must agree."""
    hidden = bool(get_denial(files.read_text, path))
    assert (path in files.glob("**", include_ignored=True).paths) != hidden
    return hidden


def commit_paths(root, *paths):
    git(root, "add", "--force", *paths)
    git(root, "commit", "-m", "more")


@pytest.fixture
def files(root):
    git(root, "init", "--template=")
    return open_workspace(root, hide_secrets=True)


@pytest.mark.parametrize(
    ("line", "is_secret"),
    [
        ("url = https://me:password@example.com/a", True),
        ("url = https://0123456789abcdef0123456789abcdef@example.com/a", True),
        ("# url = https://me:password@example.com/a", True),
        ("extraHeader = X-Key: 1", True),
        ("helper = !MY_TOKEN_FOR_THE_COMPANYS_OWN_SERVER=1 ask", True),
        ("helper = !MY_TOKEN=$OTHER ask", False),
        ("url = https://me@example.com:8443/a", False),
        ("url = ssh://git@example.com:22/a", False),
        ("url = git@example.com:a", False),
    ],
)
def test_git_config_with_credentials_is_unreadable(root, files, line, is_secret):
    for path in (".git/config", "app/config"):
        write_file(root / path, f'[remote "origin"]\n{line}\n')
    assert bool(get_denial(files.read_text, ".git/config")) == is_secret
    assert bool(files.search(".git", LineQuery("origin")).lines) != is_secret
    assert not get_denial(files.read_text, "app/config")
    assert not get_denial(open_workspace(root, hide=["!/.git/config"]).read_text, ".git/config")
    assert not get_denial(open_workspace(root, hide_secrets=False).read_text, ".git/config")


@pytest.mark.parametrize("path", [".npmrc", "test/key.pem", "test/.ssh/known_hosts"])
def test_committed_file_is_hidden_only_while_modified(root, files, path):
    write_file(root / path, "public")
    assert is_hidden(files, path)
    commit_paths(root, path)
    time.sleep(0.06)  # until then nothing is cached
    assert not is_hidden(files, path)
    assert is_hidden(open_workspace(root, hide_secrets=True, hide=[path]), path)
    write_file(root / path, "secret")
    assert is_hidden(files, path)
    git(root, "checkout", path)
    git(root, "gc")
    assert not is_hidden(files, path)


def test_committed_file_does_not_expose_siblings(root, files):
    for name in ("config", "credentials"):
        write_file(root / ".aws" / name, name)
    commit_paths(root, ".aws/config")
    assert [is_hidden(files, f".aws/{name}") for name in ("config", "credentials")] == [False, True]


def test_copy_of_committed_example_is_hidden(root, files):
    write_file(root / ".env.example", "KEY=")
    write_file(root / ".env", "KEY=")
    commit_paths(root, ".env.example")
    assert is_hidden(files, ".env")


def test_committed_file_with_converted_line_endings_is_visible(root, files):
    write_file(root / ".gitattributes", "* text eol=crlf")
    (root / ".npmrc").write_bytes(b"a=1\r\n")
    commit_paths(root, ".")
    assert not is_hidden(files, ".npmrc")


@pytest.mark.parametrize(
    "forgery", ["index", "forged object", "alternates", "linked store", "commondir", "pointer"]
)
def test_forged_repository_state_does_not_expose_secret(root, outside, files, forgery):
    """Another repository, which the agent cannot read, has the same bytes, and their hash is known."""
    for directory in (root, outside):
        write_file(directory / ".env", "secret")
    git(outside, "init")
    commit_paths(outside, ".env")
    blob = git(outside, "rev-parse", ":.env").strip()
    git(root, "update-index", "--add", "--info-only", "--cacheinfo", f"100644,{blob},.env")
    loose_directory = root / ".git/objects" / blob[:2]
    if forgery == "forged object":
        loose_directory.mkdir()
        (loose_directory / blob[2:]).write_bytes(zlib.compress(b"blob 6\0forged"))
    elif forgery == "alternates":
        write_file(root / ".git/objects/info/alternates", f"{outside}/.git/objects")
    elif forgery == "linked store":
        loose_directory.symlink_to(outside / ".git/objects" / blob[:2])
    elif forgery == "commondir":
        write_file(root / ".git/commondir", f"{outside}/.git")
    elif forgery == "pointer":
        (root / ".git").rename(root / "old")
        write_file(root / ".git", f"gitdir: {outside}/.git")
    assert is_hidden(files, ".env")
    assert not is_hidden(open_workspace(outside, hide_secrets=True), ".env")


def test_committed_files_are_visible_in_linked_worktree_and_subdirectory(root, files, tmp_path):
    write_file(root / "app/.npmrc")
    commit_paths(root, "app")
    git(root, "worktree", "add", tmp_path / "linked")
    for directory in (root / "app", tmp_path / "linked/app"):
        assert not is_hidden(open_workspace(directory, hide_secrets=True), ".npmrc")


def test_secrets_of_workspace_inside_node_modules_are_hidden(root):
    write_file(root / "node_modules/mine/.env")
    assert is_hidden(open_workspace(root / "node_modules/mine", hide_secrets=True), ".env")


def test_not_secret_exempts_agent_key(home):
    for path in ("dotfiles/qwen.env", ".gemini/.env"):
        write_file(home / path)
    (home / ".qwen").mkdir()
    (home / ".qwen/.env").symlink_to("../dotfiles/qwen.env")
    files = open_workspace(home, hide_secrets=True, not_secret=[key := home / ".qwen/.env", key.resolve()])
    assert [is_hidden(files, path) for path in (".qwen/.env", ".gemini/.env")] == [False, True]


def test_login_relocated_by_variable_is_hidden(root, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(root / "codex"))
    for name in ("auth.json", "config.toml"):
        write_file(root / "codex" / name)
    files = open_workspace(root, hide_secrets=True)
    assert [is_hidden(files, f"codex/{name}") for name in ("auth.json", "config.toml")] == [True, False]


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
@pytest.mark.parametrize("by_offset", ["true", "false"])
def test_objects_are_read_as_git_reads_them(root, object_format, by_offset):
    git(root, "init", f"--object-format={object_format}")
    for version in range(6):
        write_file(
            root / "file",
            "".join(f"line {index * (version if index % 999 == 0 else 1)}\n" for index in range(20_000)),
        )
        commit_paths(root, "file")
    store = ObjectStore(find_repository_at(str(root)))
    expected = {
        git(root, "rev-parse", f"HEAD~{index}:file"): git(root, "show", f"HEAD~{index}:file")
        for index in range(6)
    }
    for _ in ("loose", "packed"):
        assert {name: store.read(bytes.fromhex(name)).decode() for name in expected} == expected
        git(root, "-c", f"repack.useDeltaBaseOffset={by_offset}", "gc")
    (pack,) = (root / ".git/objects/pack").glob("*.pack")
    assert "chain length" in git(root, "verify-pack", "-s", pack)
    pack.chmod(0o600)
    os.truncate(pack, 2000)
    assert {store.read(bytes.fromhex(name)) for name in expected} == {None}
