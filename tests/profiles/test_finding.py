"""Profile selection from the command line, from `--profile`, and from the `initialize` response."""

import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.agent.profiles import PROFILES, find_profile, find_profile_by_agent_info

MARKER = "qwen-code/tool-write-origin"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("qwen --acp", "qwen"),
        ("/opt/tools/node_modules/.bin/qwen --acp", "qwen"),
        ("npx -y @qwen-code/qwen-code@0.24.4 --acp", "qwen"),
        ("npx -p @google/gemini-cli gemini --acp", "gemini"),
        ("npm exec --yes -- @google/gemini-cli@latest --acp", "gemini"),
        ("pnpm dlx @google/gemini-cli", "gemini"),
        ("deno run -A npm:@google/gemini-cli", "gemini"),
        ("/usr/bin/node --no-warnings /a/node_modules/@google/gemini-cli/bundle/gemini.js", "gemini"),
        ("env -u DEBUG GEMINI_MODEL=x nice -n 5 bunx @google/gemini-cli", "gemini"),
        ("claude --resume", "claude"),
        ("npx @zed-industries/claude-code-acp", "claude"),
        ("node /a/node_modules/@agentclientprotocol/claude-agent-acp/dist/index.js", "claude"),
        ("/a/external_agents/codex/v0.16.0/codex-acp", "codex"),
        ("/a/node_modules/@zed-industries/codex-acp-linux-x64/bin/codex-acp", "codex"),
        ("/a/node_modules/opencode-linux-x64/bin/opencode acp", "opencode"),
        ("bun x opencode-ai@latest acp", "opencode"),
        ("copilot --acp", "copilot"),
        ("npx @moonshot-ai/kimi-code acp", "kimi"),
        ("uvx --python 3.12 --from mistral-vibe==3.0.2 vibe-acp", "vibe"),
        ("uv tool run mistral-vibe@latest", "vibe"),
    ],
)
def test_known_agent_is_detected_from_command(command, name):
    assert find_profile(shlex.split(command)) is PROFILES[name]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("./bin/my-agent --model qwen", "my-agent"),
        ("python3.12 -u /work/agent.py gemini", "agent.py"),
        ("python -m my_agent", "my_agent"),
        ("python -c qwen", "python"),
        ("npx @someone/qwen@2", "someone-qwen"),
        ("node /a/node_modules/@google/gemini-cli/node_modules/other/index.js", "other"),
        ("uvx my-agent==1.2", "my-agent"),
        ("./-qwen-", "other-qwen"),
        ("..", "agent"),
        ("node", "node"),
    ],
)
def test_unknown_agent_gets_generic_profile(command, name):
    assert find_profile(shlex.split(command)).name == name


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.text() | st.sampled_from(["npx", "-p", "env", "node_modules/", "..", "/"])))
def test_profile_name_is_safe_directory_name(command):
    assert re.fullmatch(r"\w[\w.-]{0,110}", find_profile(command).name, re.ASCII)


def test_explicit_name_overrides_command():
    assert find_profile(["qwen"], "gemini") is PROFILES["gemini"]


@pytest.mark.parametrize(
    ("unknown_name", "suggestion"),
    [
        ("codex-acp", "mean 'codex'"),
        ("gemeni", "mean 'gemini'"),
        ("Qwen", "mean 'qwen'"),
        ("zzz", "are .*gemini, "),
    ],
)
def test_unknown_name_is_rejected_with_suggestion(unknown_name, suggestion):
    with pytest.raises(ValueError, match=suggestion):
        find_profile(["qwen"], unknown_name)


def test_gemini_is_detected_from_agent_info():
    assert find_profile_by_agent_info("gemini-cli").reads_missing_as_empty
    assert not find_profile_by_agent_info("qwen-code").reads_missing_as_empty
    assert [find_profile_by_agent_info(name) for name in ("gemini", None, {}, [])] == [None] * 4


@pytest.mark.parametrize("program", ["qwen", "wrapper.sh"])
def test_qwen_workarounds_apply_through_wrapper(program):
    profile = find_profile([program])
    assert profile.env_overrides == {"QWEN_ACP_LOCAL_READ_ROOTS": ""}
    assert profile.has_write_marker({MARKER: {"version": 1, "source": "edit"}})


@pytest.mark.parametrize(
    "marker",
    [
        None,
        "edit",
        {"version": True, "source": "edit"},
        {"version": 2, "source": "edit"},
        {"version": 1, "source": ["edit"]},
        {"version": 1, "source": "edit", "more": 1},
    ],
)
def test_inexact_write_marker_is_rejected(marker):
    assert not PROFILES["qwen"].has_write_marker({MARKER: marker})
    assert not PROFILES["qwen"].has_write_marker(marker)
