"""`acp-server allow` and the persistent allowlist file."""

import subprocess

import pytest

from support.peers import COMMAND

VERSION_1_DOCUMENT = (
    """{"version": 1, "hosts": [{"host": "*.example.com:8443", "workspace": "/", "private": true}]}"""
)


@pytest.fixture
def allow_command(root):
    def run_command(*arguments, cwd=root):
        result = subprocess.run([*COMMAND, "allow", *arguments], cwd=cwd, capture_output=True, text=True)
        return result.returncode, result.stdout + result.stderr

    return run_command


@pytest.fixture
def allowlist_path(scratch_home):
    (directory := scratch_home / ".local/state/acp-server").mkdir(parents=True)
    return directory / "allowed-hosts.json"


def test_host_is_added_listed_and_removed(allow_command, root, outside):
    (root / "sub").mkdir()
    assert allow_command("A.example", "a.example") == (0, f"Allowed a.example in {root}\n" * 2)
    assert allow_command() == allow_command(cwd=root / "sub") == (0, f"a.example in {root}\n")
    assert allow_command(cwd=outside) == (0, f"No host is allowed in {outside}\n")
    assert allow_command("--remove", "a.example", cwd=root / "sub") == (
        1,
        f"acp-server: still allowed: a.example in {root}\n",
    )
    assert allow_command("--remove", "a.example") == (0, f"Removed a.example in {root}\n")
    assert allow_command("--remove", "a.example")[0] == 1


def test_removal_reports_remaining_ports(allow_command, root):
    allow_command("a.example", "a.example:22", "a.example:23")
    assert allow_command("--remove", "a.example:23") == (0, f"Removed a.example:23 in {root}\n")
    status, text = allow_command("--remove", "a.example")
    assert status == 1 and f"still allowed: a.example:22 in {root}" in text


def test_deleted_workspace_permits_removal_but_not_addition(allow_command, root):
    (root / "old").mkdir()
    allow_command("a.example", "--workspace", "old")
    (root / "old").rmdir()
    assert allow_command("b.example", "--workspace", "old")[0] == 2
    assert allow_command("--remove", "a.example", "--workspace", "old") == (
        0,
        f"Removed a.example in {root}/old\n",
    )


def test_invalid_host_prevents_all_additions(allow_command):
    status, text = allow_command("a.example", "https://b.example/")
    assert status == 2 and "it is a URL" in text and allow_command()[1].startswith("No host")


def test_home_directory_requires_explicit_workspace(allow_command, scratch_home):
    status, text = allow_command("a.example", cwd=scratch_home)
    assert (
        status == 2 and "--workspace /" in text and allow_command(cwd=scratch_home)[1].startswith("No host")
    )
    assert allow_command("a.example", "--workspace", "/", cwd=scratch_home) == (0, "Allowed a.example in /\n")


def test_doctor_lists_hosts_of_current_workspace(allow_command, root, outside):
    allow_command("here.example"), allow_command("there.example", cwd=outside)
    report = subprocess.check_output([*COMMAND, "doctor", "--", "sh"], cwd=root, text=True)
    assert "here.example" in report and "there.example" not in report


def test_allow_host_option_is_validated(root):
    result = subprocess.run(
        [*COMMAND, "run", "--allow-host", "*", "--", "true"], cwd=root, capture_output=True
    )
    assert result.returncode == 2 and b"--allow-host" in result.stderr and b"is not a host" in result.stderr


def test_version_1_file_is_readable(allow_command, allowlist_path):
    allowlist_path.write_text(VERSION_1_DOCUMENT)
    assert allow_command() == (0, "*.example.com:8443 in /\n")


@pytest.mark.parametrize(
    "text", ["{", "[]", VERSION_1_DOCUMENT.replace("1", "2"), VERSION_1_DOCUMENT.replace('"/"', "null")]
)
def test_invalid_file_is_not_overwritten(allow_command, allowlist_path, text):
    allowlist_path.write_text(text)
    status, message = allow_command("a.example")
    assert status == 1 and str(allowlist_path) in message and allowlist_path.read_text() == text


def test_concurrent_additions_are_all_stored(allow_command, root):
    processes = [subprocess.Popen([*COMMAND, "allow", f"h{index}.example"], cwd=root) for index in range(6)]
    assert [process.wait() for process in processes] == [0] * 6
    assert len(allow_command()[1].splitlines()) == 6
