"""The allowed hosts and the sandbox state of release 0.2.0 still apply."""

import json
import shutil

import pytest

from support.released import FIXTURE_DIRECTORY, relocate_paths, run_cli
from support.trees import create_files

PROJECT_HOSTS = {
    *("answered.example.org:443", "example.com", "*.example.net", "example.com:22", "203.0.113.7"),
    *("[2001:db8::1]:8080", "localhost:5432", "xn--bcher-kva.example", "everywhere.example.com"),
}


@pytest.fixture(autouse=True)
def state_directory(root, scratch_home):
    directory = scratch_home / ".local/state/acp-server"
    shutil.copytree(FIXTURE_DIRECTORY / "state", directory, ignore=shutil.ignore_patterns("history"))
    for name in ("allowed-hosts.json", "sandbox/written-v1.jsonl", "sandbox/agents/claude/copied-v1.json"):
        (directory / name).write_text(relocate_paths((directory / name).read_text(), root, scratch_home))
    create_files(root, "project/", "library/")
    create_files(scratch_home, "work/", {".claude/settings.json": '{"theme": "light"}\n'})
    create_files(scratch_home, {".claude/.credentials.json": '{"token": "dummy-1"}\n'})
    return directory


def list_allowed_hosts(directory):
    words = run_cli(directory, "allow", check=True).stdout.split()
    return set(words) & {*PROJECT_HOSTS, "library.example.com", "home.example.com", "new.example.com"}


def run_as_claude(workspace, script):
    return run_cli(workspace, "run", "--profile", "claude", "--", "sh", "-c", script, input="").stdout


def test_allowed_hosts_apply_to_their_workspaces(root, scratch_home):
    assert list_allowed_hosts(root / "project") == PROJECT_HOSTS
    assert list_allowed_hosts(root / "library") == {"library.example.com", "everywhere.example.com"}
    assert list_allowed_hosts(scratch_home / "work") == {"home.example.com", "everywhere.example.com"}


def test_editing_allowed_hosts_preserves_other_entries(root, state_directory):
    hosts_file = state_directory / "allowed-hosts.json"
    entries_before = json.loads(hosts_file.read_text())["hosts"]
    run_cli(root / "project", "allow", "new.example.com", check=True)
    assert list_allowed_hosts(root / "project") == {*PROJECT_HOSTS, "new.example.com"}
    run_cli(root / "project", "allow", "--remove", "new.example.com", check=True)
    assert json.loads(hosts_file.read_text())["hosts"] == entries_before


def test_private_home_keeps_agent_changes_until_user_edits_file(root, scratch_home):
    script = "cat ~/.toolrc ~/.claude/settings.json"
    assert run_as_claude(root / "project", script) == 'private\n{"theme": "dark"}\n'
    (scratch_home / ".claude/settings.json").write_text('{"theme": "blue"}\n')
    assert run_as_claude(root / "project", script) == 'private\n{"theme": "blue"}\n'


@pytest.mark.parametrize(("link_directory", "expected_output"), [("library", ""), ("dotfiles", "linked\n")])
def test_link_in_previously_writable_directory_is_not_followed(
    root, scratch_home, state_directory, link_directory, expected_output
):
    create_files(root, {"target.md": "linked\n"}, f"{link_directory}/link.md -> ../target.md")
    (scratch_home / ".claude/CLAUDE.md").symlink_to(root / link_directory / "link.md")
    # The link must be newer than the entry, whatever this machine's clock says.
    written_file = state_directory / "sandbox/written-v1.jsonl"
    written_file.write_text(written_file.read_text().replace("[17", "[10"))
    assert run_as_claude(root / "project", "cat ~/.claude/CLAUDE.md") == expected_output
