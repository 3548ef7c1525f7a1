"""`Settings` validation and the config file."""

import codecs

import pytest

from acp_server.agent.process import AgentProcess
from acp_server.fs import Audit
from acp_server.options import SettingsError
from acp_server.settings import Settings
from support.peers import get_error_kind


@pytest.fixture
def write_config(scratch_home):
    def write(text):
        file = scratch_home / ".config/acp-server/config.toml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return file

    return write


@pytest.mark.parametrize(
    "invalid_options",
    [
        {"reads": "lokal"},
        {"sandbox": "no"},
        {"sandbox": None},
        {"max_read_bytes": 0},
        {"max_read_bytes": True},
        {"hide": "*.key"},
        {"hide": ["{a,b}"]},
        {"workspaces": ["/no/such"]},
        {"allow_write": "/tmp"},
        {"encoding": "klingon"},
        {"sandbox": True, "outside_writes": "marked"},
    ],
    ids=str,
)
def test_settings_constructor_validates_values(invalid_options):
    with pytest.raises(SettingsError, match=next(iter(invalid_options)).replace("_", "-").removesuffix("s")):
        Settings(**invalid_options)


def test_settings_reject_unknown_names_and_are_immutable():
    settings = Settings(sandbox=True)
    for construct in (Settings, settings.copy_with):
        with pytest.raises(TypeError, match="sand_box"):
            construct(sand_box=False)
    with pytest.raises(AttributeError):
        settings.sandbox = False
    assert settings.sandbox and not settings.copy_with(sandbox=False).sandbox


def test_embedder_audit_log_is_an_internal_file(root):
    settings = Settings(workspaces=[root], audit=Audit(root / "log"))
    assert settings.copy_with(reads="local").path_rules.own_files == (str(root / "log"),)


def test_started_agent_rejects_different_settings(cleanup):
    settings = Settings(sandbox=False)
    agent = AgentProcess(["true"]).start(settings)
    cleanup.callback(agent.close)
    assert agent.start(settings) is agent
    with pytest.raises(ValueError, match="other settings"):
        agent.start(Settings(sandbox=True))


@pytest.mark.parametrize(
    "content",
    [
        b'max-read-bytes = 3\nhide = ["a"]\nuntrusted = true\n',
        codecs.BOM_UTF8 + b'version = 1\r\nmax_read_bytes = 3\r\nhide = ["a"]\r\ntrusted = false',
    ],
)
def test_command_line_overrides_config_and_extends_lists(write_config, start, root, content):
    write_config(content)
    for name in "abc":
        (root / name).write_text("text")
    server = start()
    assert [get_error_kind(server.read(name)) for name in "ab"] == ["permission_denied", "file_too_large"]
    assert get_error_kind(server.write("d", "")) == "untrusted_workspace"

    server = start("--max-read-bytes", "4", "--hide", "b", "--trusted")
    assert [get_error_kind(server.read(name)) for name in "ab"] == ["permission_denied"] * 2
    assert "result" in server.read("c") and "result" in server.write("d", "")


def test_tables_apply_only_to_matching_profile_and_directory(write_config, start_host, root, outside):
    write_config(f"""
        [profile.qwen]
        hide = ["by-qwen"]
        [profile.gemini]
        hide = ["by-gemini"]
        [workspace."{root.parent}"]
        hide = ["by-parent"]
        [workspace."{outside}"]
        hide = ["by-other"]
    """)
    host = start_host("--profile", "qwen")
    host.initialize()
    host.new_session(root)
    names = ["by-qwen", "by-parent", "by-gemini", "by-other"]
    assert [get_error_kind(host.agent.read(name)) for name in names] == ["permission_denied"] * 2 + [
        "path_not_found"
    ] * 2
    # The table for `outside` is inactive, so a session there would run without its options.
    assert (
        "not in force" in host.editor.call("session/new", cwd=str(outside), mcpServers=[])["error"]["message"]
    )


def test_workspace_table_selects_profile_table(write_config, start_host, root):
    write_config(f'[workspace."{root}"]\nprofile = "qwen"\n[profile.qwen]\nhide = ["by-qwen"]')
    host = start_host()
    host.initialize()
    host.new_session(root)
    kinds = [get_error_kind(host.agent.read(name)) for name in ("by-qwen", "other")]
    assert kinds == ["permission_denied", "path_not_found"]


@pytest.mark.parametrize(
    ("text", "expected_parts"),
    [
        ("hide-secret = true", ["'hide-secret'", "hide-secrets"]),
        ('[workspace."/elsewhere"]\nalow-read = []', ["'alow-read'", "/elsewhere", "allow-read"]),
        ('hide = "*.key"', ["'hide'", "list"]),
        ('sandbox = "off"', ["'sandbox'", "true or false"]),
        ('reads = "lokal"', ["reads", "local"]),
        ('allow-write = ["build"]', ["'allow-write'", "starts with /"]),
        ('allow-write = ["/no/such"]', ["allow-write", "/no/such"]),
        ("sandbox = true\nno_sandbox = true", ["second time"]),
        ('[profile]\nhide = ["a"]', ["[profile]"]),
        ("[profile.qwenn]", ["qwenn", "qwen"]),
        ("[profile.claude-code]", ["claude-code", "nearest is claude"]),
        ('[profile."Gemini CLI"]', ["nearest is gemini"]),
        ("version = 2", ["version 1"]),
        ("hide = [", ["Invalid"]),
        ("hide = []".encode("utf-16"), ["UTF-8"]),
    ],
)
def test_config_error_names_file_and_key_in_one_line(write_config, start, text, expected_parts):
    file = write_config(text)
    server = start("--", "cat")
    assert server.finish() == 2
    [line] = server.stderr.splitlines()
    assert all(part in line for part in [str(file), *expected_parts]), line


def test_config_inside_workspace_is_not_loaded(start, root, outside, tmp_path, monkeypatch):
    for file in (root / "acp-server/config.toml", tmp_path / "mine/config.toml"):
        file.parent.mkdir()
        file.write_text(f'allow-read = ["{outside}"]')
    (root / "link").symlink_to(tmp_path / "mine")
    for name in ("acp-server/config.toml", "link/config.toml"):
        server = start("--config", name)
        assert server.finish() == 2 and "in the workspace" in server.stderr
    monkeypatch.setenv("XDG_CONFIG_HOME", ".")
    assert get_error_kind(start().read(outside / "secret.txt")) == "path_outside_workspace"
    assert "result" in start("--config", tmp_path / "mine/config.toml").read(outside / "secret.txt")


def test_config_file_is_inaccessible_inside_root(write_config, start, scratch_home):
    file = write_config("")
    server = start("--workspace", scratch_home)
    assert {get_error_kind(server.read(file)), get_error_kind(server.write(file, ""))} == {
        "permission_denied"
    }
    assert "result" in server.write(scratch_home / ".config/other", "")


def test_library_ignores_config_file(write_config, root):
    write_config("untrusted = true")
    assert Settings(trusted=True).open_workspace(str(root)).write_text("a", "").created
