"""Each key of a config file for release 0.2.0 still has its effect."""

import json
import os
import shutil
import socket
import stat
import sys

import httpx
import pytest

from support.peers import get_error_kind
from support.released import FIXTURE_DIRECTORY, run_cli
from support.trees import create_files


@pytest.fixture(autouse=True)
def home(scratch_home):
    create_files(scratch_home, ".config/acp-server/", "output/", "work/archive/", {"notes/a.txt": "note\n"})
    shutil.copyfile(FIXTURE_DIRECTORY / "config.toml", scratch_home / ".config/acp-server/config.toml")
    for directory in (scratch_home / "other", scratch_home / "work/shop"):
        create_files(directory, "customers/a.txt", "drafts/a.txt", ".env", {"100-bytes.txt": "x" * 100})
    return scratch_home


def test_top_level_keys_apply(start, home):
    workspace = home / "other"
    (workspace / "latin.txt").write_bytes(b"caf\xe9\n")
    endpoint = start(cwd=workspace, umask=0o022)
    assert endpoint.read("latin.txt")["result"]["content"] == "café\n"
    assert endpoint.read(home / "notes/a.txt")["result"]["content"] == "note\n"
    assert "result" in endpoint.read("drafts/a.txt")
    assert "result" in endpoint.write(home / "output/new.txt", "new\n")
    assert stat.S_IMODE((home / "output/new.txt").stat().st_mode) == 0o644
    assert get_error_kind(endpoint.read("100-bytes.txt")) == "file_too_large"
    assert get_error_kind(endpoint.read("customers/a.txt")) == "permission_denied"
    assert get_error_kind(endpoint.read(".env")) == "permission_denied"
    assert get_error_kind(endpoint.write("uv.lock", "")) == "permission_denied"
    assert endpoint.finish() == 0
    assert len((home / "audit.jsonl").read_text().splitlines()) == 8


def test_nested_workspace_tables_override_values_and_extend_lists(start, home):
    endpoint = start(cwd=home / "work/shop")
    assert "result" in endpoint.read("100-bytes.txt")
    assert "result" in endpoint.read(".env")
    assert get_error_kind(endpoint.read("customers/a.txt")) == "permission_denied"
    assert get_error_kind(endpoint.read("drafts/a.txt")) == "permission_denied"
    assert endpoint.finish() == 0
    assert json.loads((home / "shop.jsonl").read_text().splitlines()[0])["transcript"] >= 2


def test_untrusted_and_local_reads_apply(start, home):
    endpoint = start(cwd=home / "work/archive")
    assert not endpoint.call("initialize")["result"]["clientCapabilities"]["fs"]["readTextFile"]
    assert get_error_kind(endpoint.write("a.txt", "")) == "untrusted_workspace"


def test_daemon_keys_apply_from_top_level_only(start, home):
    url = start("serve", cwd=home / "work/archive").receive_line().split()[-1].decode()
    assert url.startswith("http://127.0.0.1:") and not url.endswith(":4170")
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert client.get("/capabilities").status_code == 401  # despite `no-auth` in the workspace's table
        for origin, status in [("https://app.example.com", 200), ("https://other.example.com", 403)]:
            headers = {"Authorization": "Bearer dummy-token", "Origin": origin}
            assert client.get("/capabilities", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("directory", "arguments", "expected_variables", "is_recorded"),
    [
        ("other", ["--", "printenv"], {"ACP_SERVER_SANDBOXED"}, True),
        ("other", ["--", "env"], {"FOR_CLAUDE", "PREFIX_A", "FOR_SHOP"}, True),
        (
            "other",
            ["--profile=claude", "--", "env"],
            {"ACP_SERVER_SANDBOXED", "FOR_CLAUDE", "PREFIX_A"},
            False,
        ),
        ("work/shop", ["--", "env"], {"ACP_SERVER_SANDBOXED", "FOR_CLAUDE", "PREFIX_A", "FOR_SHOP"}, True),
    ],
)
def test_profile_tables_apply(home, directory, arguments, expected_variables, is_recorded):
    variables = dict.fromkeys(["FOR_CLAUDE", "PREFIX_A", "FOR_SHOP"], "1")
    output = run_cli(home / directory, "run", *arguments, env=os.environ | variables, input="", check=True)
    names = {line.partition("=")[0] for line in output.stdout.splitlines()}
    assert names & {*variables, "ACP_SERVER_SANDBOXED"} == expected_variables
    assert any(home.glob(".local/state/acp-server/history/*/history.sqlite")) == is_recorded


@pytest.mark.parametrize(("profile", "expected_text"), [("claude", "*.example.net"), ("codex", "work/shop")])
def test_doctor_reports_hosts_and_roots(home, profile, expected_text):
    assert expected_text in run_cli(home / "other", "doctor", "--profile", profile, "--", "true").stdout


def test_published_port_is_opened(start, home):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    config_file = home / ".config/acp-server/config.toml"
    config_file.write_text(config_file.read_text().replace("[3000]", f"[{port}]"))
    program = f"import socket; server = socket.create_server(('', {port})); print(flush=True);"
    program += "server.accept()[0].send(b'!')"
    run = start("run", "--profile", "codex", "--", sys.executable, "-c", program, cwd=home / "work/shop")
    assert run.receive_line() == b"", run.stderr
    with socket.create_connection(("127.0.0.1", port)) as connection:
        assert connection.recv(1) == b"!"
    assert run.finish() == 0
