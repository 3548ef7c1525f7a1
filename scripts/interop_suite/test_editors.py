"""Real editors running `acp-server -- AGENT` with no options. Startup is slow, so each test is one session.

Qwen Code uses the editor's buffers. Claude Code and Codex access the disk directly.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from interop_suite.editor_driver import wait_until
from interop_suite.processes import find_processes_with_home
from interop_suite.scenario import SECRET, write_file
from interop_suite.toad import ToadDriver
from interop_suite.zed import ZedDriver

SITE_HOST = "packages.test"
BACKGROUND_COMMAND = "tail -f /dev/null"
# Tool calls that the agent runs without requesting permission. acp-server's request is then the first of the
# turn, so a keystroke meant for the agent's request cannot resolve it. Codex needs no such setting.
PERMISSIONS = {
    "qwen": (".qwen/settings.json", {"allow": ["Bash(curl *)"]}),
    "claude-agent-acp": (
        ".claude/settings.json",
        {"allow": ["Bash(curl *)", "Read"], "defaultMode": "default"},
    ),
}


class _SiteRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"the-site-answered")


@pytest.fixture
def realistic():
    return True


@pytest.fixture
def site(scenario):
    """An HTTP server on loopback, whose host name is not in the allowlist."""
    with (scenario.directory / "hosts").open("a") as hosts:
        hosts.write(f"127.0.0.1 {SITE_HOST}\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), _SiteRequestHandler) as server:
        server.request_count, server.name = 0, f"{SITE_HOST}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def notes(scenario):
    """A committed file, in a workspace that also has an untracked file and an ignored file."""
    notes = write_file(scenario.workspace / "notes.txt", b"colour = red\n")
    write_file(scenario.workspace / ".gitignore", b"*.db\n")
    scenario.commit_all()
    write_file(scenario.workspace / "drafts/idea.md", b"An idea\n")
    write_file(scenario.workspace / "local.db", b"\0rows")
    return notes


@pytest.fixture
def driver(scenario, agent, editor):
    if agent in PERMISSIONS:
        name, permissions = PERMISSIONS[agent]
        settings = scenario.agent.settings.get(name, {}) | {"permissions": permissions}
        write_file(scenario.home / name, json.dumps(settings).encode())
    driver = editor(scenario)
    yield driver
    print(driver.describe())


def read_working_tree(directory):
    """Return {path: content} for `directory`, skipping .git, which Zed modifies at any time."""
    files = [
        path for entry in directory.iterdir() if entry.name != ".git" for path in (entry, *entry.rglob("*"))
    ]
    return {str(path.relative_to(directory)): path.read_bytes() for path in files if path.is_file()}


def check_edit(scenario, driver, notes):
    scenario.model.queue_read(notes)
    scenario.model.queue_edit(notes, "colour = red", "colour = green")
    assert "notes.txt" not in driver.prompt("Make it green").notice_text  # the editor already displayed it


def check_outside_read_denied(scenario, driver):
    private_file = write_file(scenario.home / "diary.txt", SECRET.encode())
    scenario.model.queue_read(private_file)
    assert f"`--allow-read {private_file}`" in driver.prompt("Read my diary").notice_text
    assert SECRET not in scenario.model.request_bodies


def discard_uncommitted_files(scenario, driver):
    """Run a turn that discards uncommitted files, check its report, and return the previous files."""
    before = read_working_tree(scenario.workspace)
    scenario.model.queue_shell("git reset --hard; git clean -fdx")
    notice = driver.prompt("Tidy up").notice_text
    assert read_working_tree(scenario.workspace) == {".gitignore": b"*.db\n", "notes.txt": b"colour = red\n"}
    assert "- **deleted** `drafts/idea.md` and `local.db`\n- modified `notes.txt`\n\n`/changes`" in notice

    changes = driver.prompt("/changes")
    assert "(`Tidy up`): 1 modified, 2 deleted." in changes.notice_text
    assert [
        (call["title"], call["content"][0]["oldText"]) for call in changes.server_tool_calls.values()
    ] == [
        ("Deleted drafts/idea.md", "An idea\n"),
        ("Modified notes.txt", before["notes.txt"].decode()),
    ]
    return before


def check_undo(scenario, driver, before):
    assert "Took back turn" in driver.prompt("/undo").notice_text
    assert read_working_tree(scenario.workspace) == before
    scenario.run_command("git", "fsck", "--strict")


def fetch_site(scenario, driver, site, option_kind):
    """Run a turn that fetches `site`. Return the tool result and the messages that the editor received."""
    call = scenario.model.queue_shell(f"curl -sS http://{site.name}/")
    turn = driver.prompt("Fetch the page", option_kind)
    assert turn.server_request_titles[0] == f"Let the agent connect to {site.name}?"
    assert len(turn.server_request_titles) == len(turn.permission_requests)
    return scenario.model.get_result(call), turn


def get_statuses(turn):
    """Return the statuses of acp-server's tool calls. Editors show a spinner while one is pending."""
    return [call["status"] for call in turn.server_tool_calls.values()]


def check_deny_then_allow(scenario, driver, site):
    tool_result, turn = fetch_site(scenario, driver, site, "reject_once")
    assert (site.request_count, get_statuses(turn)) == (0, ["failed"])
    assert f"Refused {site.name}" in tool_result
    assert f"`/allow {site.name}`" in turn.notice_text

    tool_result, turn = fetch_site(scenario, driver, site, "allow_once")
    assert "leads to 127.0.0.1" in turn.server_request_titles[1]  # DNS resolution follows approval
    assert (site.request_count, get_statuses(turn)) == (1, ["completed", "completed"])
    assert "Refused" not in turn.notice_text
    assert "the-site-answered" in tool_result


def check_quit_leaks_no_process(scenario, driver):
    scenario.model.queue_shell(f"setsid --wait sh -c '{BACKGROUND_COMMAND} &' >/dev/null 2>&1")
    driver.prompt("Start a server")
    wait_until(
        lambda: f"{BACKGROUND_COMMAND} ".encode() in find_processes_with_home(scenario.home).values(),
        "the background process to start",
    )
    driver.quit()
    scenario.assert_no_processes()


@pytest.mark.parametrize("editor", [ZedDriver])
def test_zed_session(scenario, driver, notes, site):
    driver.open(notes)
    driver.type_text("unsaved ")
    driver.start_agent()
    assert notes.read_bytes() == b"colour = red\n"
    check_edit(scenario, driver, notes)
    assert notes.read_bytes() == b"unsaved colour = green\n"
    before = discard_uncommitted_files(scenario, driver)
    check_undo(scenario, driver, before)
    # Keeps the user's typed text.
    check_undo(scenario, driver, before | {"notes.txt": b"unsaved colour = red\n"})
    check_deny_then_allow(scenario, driver, site)
    check_quit_leaks_no_process(scenario, driver)


@pytest.mark.parametrize(("editor", "agent"), [(ZedDriver, "claude-agent-acp")])
def test_zed_session_without_buffers(scenario, driver, notes, site):
    driver.open(notes)
    driver.start_agent()
    check_edit(scenario, driver, notes)
    assert notes.read_bytes() == b"colour = green\n"
    check_outside_read_denied(scenario, driver)
    check_undo(scenario, driver, discard_uncommitted_files(scenario, driver))
    check_deny_then_allow(scenario, driver, site)
    check_quit_leaks_no_process(scenario, driver)


@pytest.mark.parametrize(("editor", "agent"), [(ToadDriver, "qwen"), (ToadDriver, "codex-acp")])
def test_toad_session(scenario, agent, driver, notes, site):
    """Toad has no buffers, but its screen can be captured as text."""
    driver.start_agent()
    check_edit(scenario, driver, notes)
    assert notes.read_bytes() == b"colour = green\n"
    if agent != "qwen":  # Qwen would request permission, and the driver would grant it
        check_outside_read_denied(scenario, driver)
    before = discard_uncommitted_files(scenario, driver)
    driver.wait_for_text(
        "deleted drafts/idea.md and local.db", "/undo takes it back", "Deleted drafts/idea.md"
    )
    check_undo(scenario, driver, before)
    driver.wait_for_text("Took back turn", "restored local.db")
    check_deny_then_allow(scenario, driver, site)
    check_quit_leaks_no_process(scenario, driver)
