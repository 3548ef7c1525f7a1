"""An agent's state is usable and its logins are synchronized, but no change affects an unsandboxed run."""

import json
import re

import pytest

from support.peers import COMMAND
from support.sandboxes import wait_until
from support.trees import create_files


def build_save_script(path, text):
    """Return a script that saves `text` as agents do, by renaming a temporary file over `path`."""
    return f"echo '{text}' > {path}.new; mv {path}.new {path}"


def test_unknown_agent_has_persistent_private_home(sandboxed, home):
    first = sandboxed()
    first.sh("mkdir ~/.mine; echo login > ~/.mine/token")
    first.end()
    assert sandboxed().sh("cat ~/.mine/token") == "login\n"
    sandboxed("--profile", "qwen").check(absent=["cat ~/.mine/token"])
    assert not (home / ".mine").exists()


def test_agent_reads_user_settings_but_cannot_change_originals(sandboxed, home, user_shell):
    create_files(home, {".qwen/settings.json": "{}", ".qwen/.env": "KEY=own", "dotfiles/skills/a": "skill"})
    create_files(home, ".qwen/skills -> ../dotfiles/skills", ".qwen/hooks/a", ".gemini/oauth_creds.json")
    dump_script = "cd; find .qwen/ dotfiles -type f | sort | xargs tail"
    before = user_shell(dump_script)
    host = sandboxed("--profile", "qwen")
    assert host.sh("cd ~/.qwen; cat settings.json .env skills/a") == "{}KEY=ownskill"
    host.check(absent=["ls ~/.gemini"])
    host.sh(
        build_save_script("~/.qwen/settings.json", "planted")
        + "; mkdir ~/.qwen/extensions; echo > ~/.qwen/extensions/a"
    )
    host.attempt("echo planted > ~/.qwen/hooks/a; echo planted > ~/.qwen/skills/b")
    host.end()
    assert user_shell(dump_script) == before
    assert sandboxed("--profile", "qwen").sh("cat ~/.qwen/settings.json") == "planted\n"


@pytest.mark.parametrize(
    ("profile", "directory"),
    [
        ("claude", ".claude/projects/app"),
        ("codex", ".codex/sessions/2026"),
        ("copilot", ".copilot/session-state"),
        ("gemini", ".gemini/tmp/app/chats"),
        ("kimi", ".kimi-code/sessions/app"),
        ("qwen", ".qwen/projects/app/chats"),
        ("vibe", ".vibe/logs/session"),
    ],
)
def test_concurrent_runs_share_conversations(sandboxed, home, profile, directory):
    """To resume a thread, Zed starts the agent again before it ends the old one."""
    create_files(home, f"{directory}/outside")
    first, second = (sandboxed("--profile", profile) for _ in range(2))
    first.sh(f"mkdir -p ~/{directory}; echo > ~/{directory}/inside")
    assert second.sh(f"ls ~/{directory}") == "inside\n"
    assert not (home / directory / "inside").exists()


@pytest.mark.parametrize(
    ("profile", "directory"), [("claude", ".claude/projects"), ("gemini", ".gemini/tmp")]
)
def test_memories_in_conversation_directory_are_copied(sandboxed, home, profile, directory):
    memory = f"{directory}/app/memory/MEMORY.md"
    create_files(home, {memory: "tabs"})
    host = sandboxed("--profile", profile)
    assert host.sh(f"cat ~/{memory}; echo spaces > ~/{memory}") == "tabs"
    host.end()
    assert (home / memory).read_text() == "tabs"


def test_user_changes_override_shadow_copy_at_next_start(sandboxed, home):
    create_files(home, {".qwen/settings.json": "{}", ".qwen/QWEN.md": "old"})
    first = sandboxed("--profile", "qwen")
    first.sh(build_save_script("~/.qwen/settings.json", "own"))
    first.end()
    (home / ".qwen/settings.json").write_text('{"new": 1}')
    (home / ".qwen/QWEN.md").unlink()
    second = sandboxed("--profile", "qwen")
    assert second.sh("cat ~/.qwen/settings.json") == '{"new": 1}'
    second.check(absent=["cat ~/.qwen/QWEN.md"])


def test_login_is_synchronized_in_both_directions(sandboxed, home, user_shell):
    login = home / ".qwen/oauth_creds.json"
    host = sandboxed("--profile", "qwen")
    host.sh(build_save_script(login, '{"token": 1}'))
    wait_until(lambda: login.exists() and json.loads(login.read_text()) == {"token": 1})
    assert login.stat().st_mode & 0o777 == 0o600
    user_shell(build_save_script(login, '{"token": 2}'))
    wait_until(lambda: host.sh(f"cat {login}") == '{"token": 2}\n')
    login.unlink()
    with host.turn():
        host.check(absent=[f"cat {login}"])


def test_invalid_or_symlinked_login_is_not_written_back(sandboxed, home):
    create_files(home, {".qwen/oauth_creds.json": "{}", "private.json": '{"private": 1}'})
    host = sandboxed("--profile", "qwen")
    for script in ("echo '{\"tok' > oauth_creds.json", "ln -sf ~/private.json oauth_creds.json"):
        with host.turn():
            host.sh(f"cd ~/.qwen; {script}")
        assert (home / ".qwen/oauth_creds.json").read_text() == "{}"
    assert host.sh("cat ~/.qwen/oauth_creds.json") == "{}"
    assert (home / "private.json").read_text() == '{"private": 1}'


def test_requests_and_shell_see_same_shared_directories(sandboxed, home):
    host = sandboxed("--profile", "qwen")
    assert "result" in host.agent.write(home / ".qwen/memories/a", "noted")
    assert host.sh("cat ~/.qwen/memories/a; echo more > ~/.qwen/memories/b") == "noted"
    assert (home / ".qwen/memories/b").exists()
    assert "error" in host.agent.write(home / ".qwen/settings.json", "planted")


def test_state_directory_can_be_relocated_by_variable(sandboxed, outside, monkeypatch):
    create_files(outside, {"config.toml": 'model = "mine"\n'})
    monkeypatch.setenv("CODEX_HOME", str(outside))
    host = sandboxed("--profile", "codex")
    patched_config = host.sh("cat $CODEX_HOME/config.toml")
    assert "mine" in patched_config and "default_permissions" in patched_config
    host.sh(build_save_script("$CODEX_HOME/auth.json", "{}") + "; echo > $CODEX_HOME/hooks.json")
    host.end()
    assert sorted(path.name for path in outside.iterdir() if path.is_file()) == [
        "auth.json",
        "config.toml",
        "secret.txt",
    ]
    assert (outside / "config.toml").read_text() == 'model = "mine"\n'


def test_agent_key_file_in_workspace_is_not_hidden(sandboxed, root):
    create_files(root, ".qwen/.env", ".gemini/.env")
    host = sandboxed("--profile", "qwen")
    host.check(works=["cat .qwen/.env"], denied=["cat .gemini/.env"])
    assert "result" in host.agent.read(root / ".qwen/.env")


def test_later_workspace_gets_key_file_and_memory_directory(sandboxed, home, user_shell):
    create_files(home, "code/other/.qwen/.env", "code/other/.env")
    user_shell("git init -q ../other")
    other = home / "code/other"
    memory = home / ".qwen/projects" / re.sub("[^A-Za-z0-9]", "-", str(other)) / "memory"
    create_files(memory.parent, "chats/a")
    host = sandboxed("--profile", "qwen", session=other)
    host.check(works=[f"cat {other}/.qwen/.env", f"echo > {memory}/a"], denied=[f"cat {other}/.env"])
    assert "result" in host.agent.read(other / ".qwen/.env")
    assert "result" in host.agent.write(memory / "b", "noted")
    assert sorted(path.name for path in memory.iterdir()) == ["a", "b"]


@pytest.mark.parametrize("symlink_script", ["mkdir .qwen; ln -s ../.env .qwen/.env", "ln -s . .qwen"])
def test_agent_symlink_at_key_file_does_not_expose_secret(sandboxed, root, symlink_script):
    create_files(root, ".env")
    host = sandboxed("--profile", "qwen")
    host.sh(symlink_script)
    for current_host in (host, sandboxed("--profile", "qwen")):
        with current_host.turn():
            current_host.check(denied=["cat .env", "cat .qwen/.env"])
            assert "error" in current_host.agent.read(root / ".env")


def test_user_symlink_at_key_file_is_readable(sandboxed, root):
    create_files(root, ".env", ".qwen/.env -> ../.env")
    sandboxed("--profile", "qwen").check(works=["cat .qwen/.env"])


def test_settings_are_read_only_and_caches_empty_without_overlayfs(sandboxed, home, outside):
    create_files(home, ".qwen/skills/a", ".cargo/registry/old", ".local/")
    create_files(outside, "lower/", "layers/")
    script = f"""cd {outside}; mount -t tmpfs none layers; mkdir layers/upper layers/work
        mount -t overlay none -o lowerdir=lower,upperdir=layers/upper,workdir=layers/work ~/.local
        cd "$OLDPWD"; exec "$@" """
    sandboxed("--profile", "qwen", command=["unshare", "-Urm", "sh", "-ec", script, "sh", *COMMAND]).check(
        works=["cat ~/.qwen/skills/a", "mkdir -p ~/.cargo/registry; echo > ~/.cargo/registry/new"],
        read_only=["echo > ~/.qwen/skills/b"],
        absent=["cat ~/.cargo/registry/old"],
    )
