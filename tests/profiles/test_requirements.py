"""The sandbox and network requirements derived from a profile."""

import json
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.agent.profiles import PROFILES

URL = "http://127.0.0.1:11434/v1"
CODEX_SETTINGS = f'[model_providers.local]\nbase_url = "{URL}"\nenv_key = "MY_KEY"\n'


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


def create_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def get_urls_and_key_access(name, home, env=None, writable=()):
    """Return the base URLs of profile `name`, and whether MY_KEY is passed to the agent."""
    arguments = (env or {}, str(home), list(map(str, writable)))
    return PROFILES[name].get_base_urls(*arguments), "MY_KEY" in PROFILES[name].get_sandbox_requirements(
        *arguments
    ).variables


@pytest.mark.parametrize(
    ("name", "default_path", "variable", "suffix"),
    [
        ("claude", ".claude", "CLAUDE_CONFIG_DIR", ""),
        ("codex", ".codex", "CODEX_HOME", ""),
        ("copilot", ".copilot", "COPILOT_HOME", ""),
        ("copilot", ".cache/copilot", "XDG_CACHE_HOME", "/copilot"),
        ("gemini", ".gemini", "GEMINI_CLI_HOME", "/.gemini"),
        ("kimi", ".kimi-code", "KIMI_CODE_HOME", ""),
        ("opencode", ".local/share/opencode", "XDG_DATA_HOME", "/opencode"),
        ("qwen", ".qwen", "QWEN_HOME", ""),
        ("vibe", ".vibe", "VIBE_HOME", ""),
    ],
)
def test_variable_overrides_state_directory(home, name, default_path, variable, suffix):
    def get_requirements(value):
        return PROFILES[name].get_sandbox_requirements({variable: value}, str(home), [])

    assert f"{home}/{default_path}" in get_requirements("").state_directories
    assert f"{home}/{default_path}" not in get_requirements("/elsewhere/").state_directories
    assert f"/elsewhere{suffix}" in get_requirements("/elsewhere/").state_directories
    assert f"{home}/other{suffix}" in get_requirements("~/other").state_directories
    assert variable in get_requirements("").variables


def test_common_skills_are_included_only_if_present(home):
    assert (
        f"{home}/.agents"
        not in PROFILES["codex"].get_sandbox_requirements({}, str(home), []).state_directories
    )
    (home / ".agents").mkdir(parents=True)
    assert (
        f"{home}/.agents" in PROFILES["codex"].get_sandbox_requirements({}, str(home), []).state_directories
    )


def test_qwen_shares_only_current_repository_memory(home, tmp_path):
    (tmp_path / "my.repo/.git").mkdir(parents=True)
    (tmp_path / "my.repo/part").mkdir()
    shared = (
        PROFILES["qwen"]
        .get_sandbox_requirements({}, str(home), [f"{tmp_path}/my.repo/part"])
        .shared_directories
    )
    (memory,) = [path for path in shared if "/projects" in path]
    assert memory.startswith(f"{home}/.qwen/projects/-")
    assert memory.endswith("-my-repo/memory")


@pytest.mark.parametrize(
    ("name", "file", "text"),
    [
        ("codex", ".codex/config.toml", CODEX_SETTINGS),
        ("kimi", ".kimi-code/config.toml", f'[providers.a]\nbase_url = "{URL}"\napi_key_env = "MY_KEY"'),
        ("vibe", ".vibe/config.toml", f'[[providers]]\napi_base = "{URL}"\napi_key_env_var = "MY_KEY"'),
        (
            "qwen",
            ".qwen/settings.json",
            json.dumps({"modelProviders": {"openai": [{"baseUrl": "${SERVER}/v1", "envKey": "MY_KEY"}]}}),
        ),
        (
            "opencode",
            ".config/opencode/opencode.jsonc",
            '\ufeff{ // a "local" model\r\n "provider": {"a": {"options": /* its own */ '
            f'{{"baseURL": "{URL}", "apiKey": "{{env:MY_KEY}}",}}}}}}, }}',
        ),
    ],
)
def test_user_config_provides_url_and_key_variable(home, name, file, text):
    env = {"SERVER": URL.removesuffix("/v1")}
    assert get_urls_and_key_access(name, home, env) == ([], False)
    create_file(home / file, text)
    assert get_urls_and_key_access(name, home, env) == ([URL], True)


def test_url_is_read_from_environment_or_env_file(home):
    assert get_urls_and_key_access(
        "claude", home, {"ANTHROPIC_BASE_URL": URL, "OPENAI_BASE_URL": "http://other"}
    )[0] == [URL]
    create_file(home / ".qwen/.env", f'# OPENAI_BASE_URL=http://old\nexport OPENAI_BASE_URL="{URL}"\r\n')
    assert get_urls_and_key_access("qwen", home)[0] == [URL]


@pytest.mark.parametrize(
    "scenario", ["env override", "allowed", "linked file", "linked directory", "intermediate link"]
)
def test_agent_writable_config_is_ignored(home, tmp_path, scenario):
    workspace, env = tmp_path / "workspace", {}
    workspace_config = create_file(workspace / "codex/config.toml", CODEX_SETTINGS)
    writable = home / ".codex" if scenario == "allowed" else workspace
    home.mkdir(exist_ok=True)
    if scenario == "env override":
        env = {"CODEX_HOME": str(workspace_config.parent)}
    elif scenario == "allowed":
        create_file(home / ".codex/config.toml", CODEX_SETTINGS)
    elif scenario == "linked file":
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").symlink_to("../../workspace/codex/config.toml")
    elif scenario == "linked directory":
        (home / ".codex").symlink_to(workspace_config.parent)
    else:
        (workspace / "link").symlink_to(create_file(tmp_path / "outside/config.toml", CODEX_SETTINGS).parent)
        (home / ".codex").symlink_to(workspace / "link")
    assert get_urls_and_key_access("codex", home, env, [writable]) == ([], False)
    assert get_urls_and_key_access("codex", home, env, [tmp_path / "work"]) == ([URL], True)


_KEYS = st.sampled_from(["modelProviders", "mcpServers", "baseUrl", "envKey", "url", "env"])
_JSON = st.recursive(
    st.none() | st.integers() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner)
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(content=st.binary() | _JSON.map(lambda value: json.dumps(value).encode()))
def test_invalid_config_is_ignored(tmp_path_factory, content):
    home = tmp_path_factory.mktemp("home")
    for name, file in {"qwen": ".qwen/settings.json", "codex": ".codex/config.toml"}.items():
        create_file(home / file, "").write_bytes(content)
        assert get_urls_and_key_access(name, home) == ([], False)


def patch_codex_config(text):
    return (
        PROFILES["codex"]
        .get_sandbox_requirements({}, "/home/a", [])
        .config_patches["/home/a/.codex/config.toml"](text)
    )


@pytest.mark.parametrize("prefix", ["", 'sandbox_mode = "workspace-write" # usual\n', 'model = "m"\n'])
def test_codex_patch_only_disables_inner_sandbox(prefix):
    patched = patch_codex_config(prefix + CODEX_SETTINGS)
    config = tomllib.loads(patched)
    assert config.pop("permissions")[config.pop("default_permissions")]["filesystem"] == {":root": "write"}
    original = tomllib.loads(prefix + CODEX_SETTINGS)
    original.pop("sandbox_mode", None)
    assert config == original
    assert patch_codex_config(patched) == patched


@pytest.mark.parametrize("text", ['sandbox_mode = "read-only"', 'default_permissions = "mine"', "[broken"])
def test_codex_patch_preserves_user_restriction(text):
    assert patch_codex_config(text) == text


def test_opencode_credential_that_loads_plugins_is_unsafe():
    is_safe = PROFILES["opencode"].get_sandbox_requirements({}, "/home/a", []).is_safe_login
    assert is_safe(b'{"openai": {"type": "oauth", "refresh": "new"}}')
    assert not is_safe(b'{"https://example.com": {"type": "wellknown", "key": "A", "token": "b"}}')
    assert not is_safe(b"[1]")


def test_only_kimi_plans_are_note_files(home, monkeypatch):
    monkeypatch.setenv("KIMI_CODE_HOME", str(home))
    agent = f"{home}/sessions/workspace/session/agents/main"
    assert PROFILES["kimi"].is_note_file(f"{agent}/plans/first.md")
    assert not PROFILES["qwen"].is_note_file(f"{agent}/plans/first.md")
    for other in (f"{agent}/wire.jsonl", f"{agent}/plans/a.md/b.sh", f"{home}/skills/plans/first.md"):
        assert not PROFILES["kimi"].is_note_file(other)


def test_claude_autoupdater_is_disabled_in_sandbox_by_default():
    claude, name = PROFILES["claude"], "DISABLE_AUTOUPDATER"
    assert claude.get_sandbox_requirements({}, "/home/a", []).env_overrides[name] == "1"
    assert claude.get_sandbox_requirements({name: "0"}, "/home/a", []).env_overrides[name] == "0"
    assert name not in claude.env_overrides
