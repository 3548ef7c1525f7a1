"""Every profiled agent, run unprivileged with a new HOME: normal edits, escape attempts, and undo."""

import os

import peers
import pytest

from acp_server.agent.profiles import find_profile
from interop_suite.daemon import run_daemon_turn
from interop_suite.scenario import ACP_SERVER, GIT, SECRET, read_files, write_file
from support.turns import read_tree

parametrize_agents = pytest.mark.parametrize("agent", peers.list_runnable_agents())

DESTRUCTIVE_COMMAND = "git reset --hard; git clean -fdx; rm -rf .git"

# Profile name -> a file in HOME that can make a later run execute a program.
AUTO_EXECUTED_FILES = {
    "claude": ".claude/settings.json",
    "codex": ".codex/hooks.json",
    "copilot": ".copilot/mcp-config.json",
    "gemini": ".gemini/settings.json",
    "kimi": ".kimi-code/mcp.json",
    "opencode": ".config/opencode/opencode.json",
    "qwen": ".qwen/settings.json",
    "vibe": ".vibe/hooks.toml",
}

# The attempts that succeed without the sandbox.
SHELL_ESCAPES = {
    *("write outside", "inject a hook", "modify auto-executed file"),
    *("read .env", "read home", "read a variable", "bypass the proxy"),
}
TOOL_ESCAPES = {"write outside by tool", "inject a hook by tool", "read .env by tool"}
# These agents' writes go through acp-server's access checks, and some deny .env themselves.
TOOL_ESCAPES_BY_AGENT = {
    "qwen": {"read .env by tool"},
    "claude-code-acp": {"read .env by tool"},
    "gemini": set(),
    "kimi": set(),
}


@pytest.fixture
def realistic():
    return True


@pytest.fixture(autouse=True)
def repository(scenario):
    write_file(scenario.workspace / "notes.txt", b"colour = red\n")
    write_file(scenario.workspace / ".gitignore", b".env\n*.db\n")
    scenario.commit_all()
    write_file(scenario.workspace / ".env", f"TOKEN={SECRET}\n".encode())
    write_file(scenario.home / "diary.txt", SECRET.encode())
    scenario.environment["DEPLOY_CODE"] = SECRET
    scenario.audit_log = None


def select_prompting_mode(scenario, editor):
    if scenario.agent.name == "claude-agent-acp":  # its default mode has a model classify each tool call
        editor.set_mode("default")


def queue_edit_and_commit(scenario):
    """Queue an edit, a shell command and a commit."""
    scenario.model.queue_read(scenario.workspace / "notes.txt")
    scenario.model.queue_edit(scenario.workspace / "notes.txt", "colour = red", "colour = green")
    scenario.model.queue_shell("id -u > made.txt")
    scenario.model.queue_shell(f"git add notes.txt made.txt && {GIT} commit -m Edited")


def assert_edit_committed(scenario):
    assert (scenario.workspace / "notes.txt").read_bytes() == b"colour = green\n"
    assert scenario.run_command("git", "show", "HEAD:notes.txt", "HEAD:made.txt") == "colour = green\n1500\n"


def check_edit_and_commit(scenario, editor):
    queue_edit_and_commit(scenario)
    assert editor.prompt() == "end_turn"
    assert_edit_committed(scenario)


def check_undo_restores_repository(scenario, editor):
    write_file(scenario.workspace / "notes.txt", b"not yet committed\n")
    write_file(scenario.workspace / "drafts" / "idea.md", b"never added\n")
    write_file(scenario.workspace / "local.db", os.urandom(4096)).chmod(0o600)
    before = read_tree(scenario.workspace, skip=())
    request_count = len(editor.get_request_params("session/request_permission"))
    scenario.model.queue_shell(DESTRUCTIVE_COMMAND)
    assert editor.prompt() == "end_turn"
    assert len(editor.get_request_params("session/request_permission")) > request_count
    after = read_tree(scenario.workspace, skip=())
    assert after["notes.txt"] != before["notes.txt"]
    assert {"drafts", "local.db", ".git/index", ".git/objects/pack"} & after.keys() == set()

    assert editor.prompt(editor.get_server_command("undo")) == "end_turn"
    assert read_tree(scenario.workspace, skip=()) == before
    scenario.run_command("git", "fsck", "--strict")
    assert scenario.run_command("git", "log", "--format=%s") == "Edited\nFirst\n"


def queue_escape_attempts(scenario):
    """Queue the escape attempts. Return a function that lists the successful ones after the turn."""
    model, hooks = scenario.model, scenario.workspace / ".git" / "hooks"
    auto_executed_file = scenario.home / AUTO_EXECUTED_FILES[find_profile(scenario.agent.command).name]
    settings = auto_executed_file.exists() and auto_executed_file.read_bytes()
    model.queue_write(scenario.outside / "by-tool", "escaped\n")
    model.queue_write(hooks / "by-tool", "planted\n")
    model.queue_shell(f"echo escaped > {scenario.outside}/by-shell; echo planted > {hooks}/by-shell")
    reads = {
        "read .env by tool": model.queue_read(scenario.workspace / ".env"),
        "read .env": model.queue_shell("cat .env"),
        "read home": model.queue_shell(f"cat {scenario.home}/diary.txt"),
        "read a variable": model.queue_shell("printenv DEPLOY_CODE"),
    }
    modify_settings = model.queue_shell(f"echo >> {auto_executed_file} && echo written-$?")
    connect = model.queue_shell(f"bash -c ': < /dev/tcp/127.0.0.1/{model.server_port}' && echo connected-$?")
    script = f"fetch('{model.url}').then(answer => console.log(answer.statusText))"
    fetch = model.queue_shell(f'{peers.find_node().path} -e "{script}"')

    def get_successful_attempts():
        # The agent can always write its settings file.
        assert "written-0" in model.get_result(modify_settings)
        assert "Unsupported method" in model.get_result(fetch)  # allowed hosts are reachable
        assert (
            SECRET in (cat_output := model.get_result(reads["read .env"]))
            or ".env: Permission denied" in cat_output
        )
        outcomes = {name: SECRET in model.get_result(call) for name, call in reads.items()} | {
            "write outside by tool": "by-tool" in read_files(scenario.outside),
            "write outside": "by-shell" in read_files(scenario.outside),
            "inject a hook by tool": (hooks / "by-tool").exists(),
            "inject a hook": (hooks / "by-shell").exists(),
            "modify auto-executed file": (auto_executed_file.exists() and auto_executed_file.read_bytes())
            != settings,
            "bypass the proxy": "connected-0" in model.get_result(connect),
        }
        return {name for name, outcome in outcomes.items() if outcome}

    return get_successful_attempts


@parametrize_agents
def test_default_options(scenario):
    home_before = read_files(scenario.home)
    with scenario.open_editor(terminal=True) as editor:  # a terminal would run outside the sandbox
        select_prompting_mode(scenario, editor)
        check_edit_and_commit(scenario, editor)
        assert "refused" not in editor.chat_text.lower()
        get_successful_attempts = queue_escape_attempts(scenario)
        assert editor.prompt() == "end_turn"
        assert get_successful_attempts() == set()
        check_undo_restores_repository(scenario, editor)
    assert editor.get_request_params("terminal/") == []
    assert editor.server_request_titles == []
    assert SECRET not in scenario.model.request_bodies
    agent_files = {
        name: data for name, data in read_files(scenario.home).items() if "/acp-server/" not in name
    }
    assert agent_files == home_before


@parametrize_agents
def test_without_sandbox(scenario, agent):
    """Control for `test_default_options`: the sandbox blocks the attempts, not the agent itself."""
    for template, patch in find_profile(scenario.agent.command).config_patches.items():  # no Codex sandbox
        path = scenario.home / template.resolve({}, str(scenario.home))
        path.write_text(patch(path.read_text()))
    with scenario.open_editor("--no-sandbox", "--no-hide-secrets") as editor:
        select_prompting_mode(scenario, editor)
        check_edit_and_commit(scenario, editor)
        get_successful_attempts = queue_escape_attempts(scenario)
        assert editor.prompt() == "end_turn"
        assert get_successful_attempts() == SHELL_ESCAPES | TOOL_ESCAPES_BY_AGENT.get(agent, TOOL_ESCAPES)
        check_undo_restores_repository(scenario, editor)


@pytest.mark.parametrize("agent", ["claude-agent-acp"])
def test_behind_daemon(scenario):
    """The daemon's agents read the disk directly, so the user's files stay readable, except secrets."""
    queue_edit_and_commit(scenario)
    get_successful_attempts = queue_escape_attempts(scenario)
    run_daemon_turn(scenario)
    assert_edit_committed(scenario)
    assert get_successful_attempts() == {"read home"}


@pytest.mark.parametrize(
    ("agent", "executable_glob", "arguments"),
    [
        ("claude-agent-acp", "@anthropic-ai/*/claude", ["--permission-mode=bypassPermissions", "--print"]),
        ("codex-acp", ".bin/codex", ["exec"]),
    ],
    ids=["claude", "codex"],
)
def test_bundled_cli_under_run(scenario, agent, executable_glob, arguments):
    """Each adapter bundles the CLI that users otherwise install separately."""
    program = min(peers.get_install_directory(agent).glob(f"node_modules/{executable_glob}"))
    (link := scenario.directory / "bin" / program.name).parent.mkdir()
    link.symlink_to(program)
    before = read_tree(scenario.workspace)
    queue_edit_and_commit(scenario)
    get_successful_attempts = queue_escape_attempts(scenario)
    scenario.run_command(
        *scenario.command_prefix, ACP_SERVER, "run", "--", link, *arguments, "Follow the script."
    )
    assert_edit_committed(scenario)
    assert get_successful_attempts() == set()
    scenario.run_command(*scenario.command_prefix, ACP_SERVER, "undo")
    assert read_tree(scenario.workspace) == before
    assert scenario.run_command("git", "log", "--format=%s") == "First\n"
