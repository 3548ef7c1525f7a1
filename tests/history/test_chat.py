"""The history in an editor, with the test as both the editor and the agent."""

import fcntl
import os
import signal

import pytest

from acp_server.fs.history import History
from acp_server.session.notifier import format_code
from support.agents import BOTH_FILE_METHODS
from support.trees import create_files
from support.turns import read_git_state, read_tree, run_shell_script, run_turn


class ChatDriver:
    def __init__(self, host, root, capabilities):
        self.editor, self.agent, self.root = host.editor, host.agent, root
        host.initialize(capabilities)
        host.new_session(root)
        self.commands = [command["name"] for command in self.receive_update()["availableCommands"]]

    def receive_update(self):
        return self.editor.receive()["params"]["update"]

    def send_prompt(self, text):
        self.editor.send_request("session/prompt", sessionId="s", prompt=[{"type": "text", "text": text}])

    def send_update(self, **update):
        self.agent.notify("session/update", sessionId="s", update=update)

    def read_until_result(self):
        """Return the message text up to the prompt's result, and store the displayed diffs in `diffs`."""
        text, self.diffs = "", []
        while "method" in (message := self.editor.receive()):
            update = message["params"]["update"]
            if update["sessionUpdate"] == "agent_message_chunk":
                text += update["content"]["text"]
            elif update["sessionUpdate"] == "tool_call":
                self.diffs += update.get("content", [])
        self.stop_reason = message["result"]["stopReason"]
        return text

    def run_turn(self, script, *reports, text="Go"):
        self.send_prompt(text)
        request = self.agent.expect("session/prompt")
        self.blocks = [block["text"] for block in request["params"]["prompt"]]
        run_shell_script(self.root, script)
        for report in reports:
            self.send_update(**report)
        self.agent.respond(request, {"stopReason": "end_turn"})
        return self.read_until_result()

    def run_command(self, text):
        self.send_prompt(text)
        return self.read_until_result()


@pytest.fixture
def open_chat(start_host, root):
    def open_chat(*options, cwd=root, capabilities=None):
        return ChatDriver(start_host("--no-sandbox", *options, receives_commands=True), cwd, capabilities)

    return open_chat


def test_deleted_repository_is_reported_and_undone(repository, open_chat):
    create_files(repository, {".env": "TOKEN=1"})
    before = read_tree(repository), read_git_state(repository)
    chat = open_chat("--hide-secrets")
    assert chat.commands == ["changes", "undo", "redo"]
    call = {"sessionUpdate": "tool_call", "toolCallId": "1", "kind": "execute", "title": "ls"}
    message = chat.run_turn("git reset -q --hard; git clean -fdxq; rm -rf .git", call, text="Clean up")
    assert message.strip().splitlines() == [
        "**acp-server:** This turn:",
        "",
        "- **deleted** `.env`, `local.db` and `notes.md`",
        "- modified `src/b.txt`",
        "- **deleted** the repository `.git/`",
        "",
        "`/changes` shows what it did, and `/undo` takes it back.",
    ]
    assert History(repository, watch=False).entries()[0].report.commands == ["ls"]

    assert "deleted `.env`: hidden" in chat.run_command("/changes")
    assert [(os.path.basename(diff["path"]), diff["oldText"], diff["newText"]) for diff in chat.diffs] == [
        ("notes.md", "untracked\n", ""),
        ("b.txt", "staged\n", "two\n"),
    ]
    assert "Nothing was done" in chat.run_command("/undo the last thing")
    assert "Took back turn 1 (`Clean up`)." in chat.run_command("/undo")
    assert (read_tree(repository), read_git_state(repository)) == before

    assert chat.run_turn("true", text="Next") == ""
    prompt, agent_notice = chat.blocks
    assert prompt == "Next"
    assert 'restored: "notes.md"' in agent_notice
    assert ".env" not in agent_notice
    chat.run_turn("true")
    assert chat.blocks == ["Go"]
    assert "undo of turn 1" in chat.run_command("/redo")
    assert not (repository / ".git").exists()


def test_notice_omits_displayed_edits_unless_auto_executed(root, open_chat):
    def build_edit_update(name):
        diff = {"type": "diff", "path": str(root / name), "newText": ""}
        return {"sessionUpdate": "tool_call", "toolCallId": name, "kind": "edit", "content": [diff]}

    create_files(root, "node_modules/a")
    chat = open_chat()
    assert "In a terminal, `acp-server history` lists" in chat.run_command("/changes")
    assert chat.run_turn("touch a", build_edit_update("a")) == ""
    assert "run later:** `.mcp.json`" in chat.run_turn("touch .mcp.json", build_edit_update(".mcp.json"))
    assert "cannot bring back: `node_modules/` (deleted)" in chat.run_turn("rm -r node_modules")


def test_commands_are_announced_again_after_session_list(open_chat):
    chat = open_chat()
    chat.editor.send_request("session/list")
    assert [command["name"] for command in chat.receive_update()["availableCommands"]] == chat.commands
    chat.agent.expect("session/list", {"sessions": []})
    assert chat.editor.receive()["result"] == {"sessions": []}
    chat.editor.send_request("session/list")  # only once, since an agent's list can be large
    chat.agent.expect("session/list", {"sessions": []})
    assert chat.editor.receive()["result"] == {"sessions": []}


def test_notice_lists_deleted_files_but_not_caches(repository, open_chat):
    create_files(repository, "__pycache__/a.pyc", "src/__pycache__/b.pyc")
    chat = open_chat()
    message = chat.run_turn("rm -r __pycache__ src/__pycache__ notes.md")
    assert "This turn **deleted** `notes.md`. " in message and "pycache" not in message
    assert "deleted `__pycache__/`: not recorded" in chat.run_command("/changes")
    assert "caches are not recorded (the same goes for 1 more)" in chat.run_command("/undo")


@pytest.mark.parametrize("is_linked", [False, True])
def test_notice_mentions_index_only_if_no_ref_moved(repository, tmp_path, open_chat, is_linked):
    run_shell_script(
        repository, f"git worktree add -q -b work {tmp_path}/linked; cp notes.md {tmp_path}/linked"
    )
    chat = open_chat(cwd=tmp_path / "linked" if is_linked else repository)
    assert "This turn changed what is staged in git. " in chat.run_turn("git add notes.md")
    message = chat.run_turn("git commit -qam Next")
    assert " moved: " in message and "index" not in message and "staged" not in message


def test_diff_title_quotes_only_markdown_sensitive_names(root, open_chat):
    plain, quoted = [".a/b_c-1.txt", "d"], ["__init__.py", "*e*", "www.example.com", "f--g", "h\nh", "[i](j)"]
    chat = open_chat()
    chat.run_turn("mkdir .a; " + "; ".join(f"echo > '{name}'" for name in plain + quoted))
    chat.send_prompt("/changes")
    chat.receive_update()
    titles = {chat.receive_update()["title"] for _ in plain + quoted}
    assert titles == {f"Added {name}" for name in [*plain, *map(format_code, quoted)]}


def test_undo_prompts_for_turn_if_other_session_has_newer_one(root, open_chat):
    chat = open_chat()
    chat.run_turn("touch mine", text="Mine")
    run_turn(History(root, watch=False), "touch theirs")
    message = chat.run_command("/undo")
    assert "`/undo 1` takes back this chat's last turn (`Mine`)\n- `/undo 2` takes back that newer" in message
    assert sorted(os.listdir(root)) == ["mine", "theirs"]
    assert "Took back turn 1" in chat.run_command("/undo 1")
    assert "Took back turn 2" in chat.run_command("/undo")  # this session has no turn to undo


def edit_in_buffer(chat, path, editor_text, before_edit=lambda: None):
    """Run a turn in which the agent appends a line to the editor's buffer, and the editor saves it."""
    chat.send_prompt("Go")
    prompt = chat.agent.expect("session/prompt")
    before_edit()
    for text in (editor_text, editor_text + "agent\n"):  # the second read includes the agent's line
        chat.agent.send_request("fs/read_text_file", sessionId="s", path=str(path))
        chat.editor.respond(chat.editor.receive(), {"content": text})
        chat.agent.receive()
        chat.agent.send_request("fs/write_text_file", sessionId="s", path=str(path), content=text + "agent\n")
        write = chat.editor.receive()
        path.write_text(write["params"]["content"])
        chat.editor.respond(write, {})
        assert "result" in chat.agent.receive()
    chat.agent.respond(prompt, {"stopReason": "end_turn"})
    chat.read_until_result()


@pytest.mark.parametrize(
    ("saved", "editor_text", "undone"),
    [
        (b"saved\n", "saved\ntyped\n", b"saved\ntyped\n"),
        (b"saved\n", "", b""),
        (b"\xef\xbb\xbfsaved\r\n", "saved\ntyped\n", b"\xef\xbb\xbfsaved\r\ntyped\r\n"),
        (b"one\r\ntwo\n", "one\ntwo", b"one\r\ntwo\n"),  # nothing was typed
    ],
)
def test_undo_preserves_unsaved_text(root, open_chat, saved, editor_text, undone):
    create_files(root, {"src/a": saved, "src/b": "other"})
    chat = open_chat(capabilities=BOTH_FILE_METHODS)
    edit_in_buffer(chat, root / "src/a", editor_text)
    assert "1 modified." in chat.run_command("/changes")
    assert "Took back turn 1" in chat.run_command("/undo")
    assert (root / "src/a").read_bytes() == undone
    if undone != saved:
        assert "Took back turn 2 (`Changes between turns`)" in chat.run_command("/undo 2")
        assert (root / "src/a").read_bytes() == saved


@pytest.mark.parametrize("line_count", [1, 60_000])
@pytest.mark.parametrize(
    ("read_result", "is_late", "is_preserved"),
    [
        ({"content": "typed\n"}, False, True),
        ({"content": "agent"}, False, False),  # the editor applied the write first
        ({"content": "agent, formatted\n"}, True, False),
        ("It failed", False, False),
    ],
)
def test_undo_preserves_unsaved_text_that_agent_never_read(
    root, open_chat, line_count, read_result, is_late, is_preserved
):
    create_files(root, {"a": "saved\n" * line_count})
    chat = open_chat(capabilities=BOTH_FILE_METHODS)
    chat.send_prompt("Go")
    prompt = chat.agent.expect("session/prompt")
    chat.agent.send_request("fs/write_text_file", sessionId="s", path=str(root / "a"), content="agent\n")
    # A slow snapshot sends a progress notification first.
    requests = (message for message in iter(chat.editor.receive, None) if "id" in message)
    read, write = next(requests), next(requests)
    assert (read["method"], read["params"]["path"]) == ("fs/read_text_file", str(root / "a"))
    (root / "a").write_text("agent\n")
    for request, result in [(read, read_result), (write, {})][:: -1 if is_late else 1]:
        chat.editor.respond(request, result)
    assert "result" in chat.agent.receive()
    chat.agent.respond(prompt, {"stopReason": "end_turn"})
    chat.read_until_result()
    assert "Took back turn 1" in chat.run_command("/undo")
    assert (root / "a").read_text() == ("typed\n" if is_preserved else "saved\n" * line_count)


def test_agent_write_is_not_treated_as_unsaved_text(root, open_chat):
    create_files(root, {"a": "saved\n"})
    chat = open_chat(capabilities=BOTH_FILE_METHODS)
    edit_in_buffer(
        chat, root / "a", "by shell\n", before_edit=lambda: create_files(root, {"a": b"by shell\r\n"})
    )
    chat.run_command("/undo")
    assert (root / "a").read_text() == "saved\n"


def test_agent_keeps_its_undo_command_and_is_notified_of_cli_undo(root, open_chat):
    chat = open_chat()
    chat.send_update(
        sessionUpdate="available_commands_update", availableCommands=[{"name": "undo", "description": ""}]
    )
    assert "`/acp-undo`" in chat.run_turn("touch a", text="/undo")
    History(root, watch=False).undo()
    chat.run_turn("touch b")
    assert 'removed: "a"' in chat.blocks[1]
    chat.run_command("/acp-undo")
    assert os.listdir(root) == []


def test_snapshot_failure_is_reported_before_agent_starts(scratch_home, open_chat):
    chat = open_chat("--workspace", scratch_home, cwd=scratch_home)
    chat.send_prompt("Go")
    assert "not recorded, and cannot be undone" in chat.receive_update()["content"]["text"]
    request = chat.agent.expect("session/prompt")
    create_files(scratch_home, "made")
    chat.agent.respond(request, {"stopReason": "end_turn"})
    assert chat.read_until_result() == ""


def test_blocked_prompt_shows_progress_and_can_be_cancelled(root, scratch_home, open_chat):
    History(root, watch=False).prepare()
    lock_fd = os.open(next(scratch_home.rglob("history.sqlite")).parent, os.O_RDONLY)
    fcntl.flock(lock_fd, fcntl.LOCK_EX)
    chat = open_chat()
    chat.send_prompt("Go")
    assert "Recording the workspace" in chat.receive_update()["content"]["text"]
    chat.send_update(sessionUpdate="plan", entries=[])
    assert chat.receive_update()["sessionUpdate"] == "plan"  # messages are still relayed
    chat.editor.notify("session/cancel", sessionId="s")
    chat.read_until_result()
    assert chat.stop_reason == "cancelled"
    os.close(lock_fd)
    chat.agent.expect("session/cancel")
    assert "This turn added `a`. " in chat.run_turn("touch a")


@pytest.mark.parametrize("killed_process", ["agent", "host"])
def test_undo_is_rejected_during_turn_and_succeeds_after_kill(root, open_chat, killed_process):
    create_files(root, {"mine": "mine"})
    chat = open_chat()
    chat.send_prompt("Go")
    chat.agent.expect("session/prompt")
    (root / "mine").unlink()
    assert "is running" in chat.run_command("/undo")
    os.kill(chat.agent.pid if killed_process == "agent" else chat.editor.process.pid, signal.SIGKILL)
    chat.editor.process.wait(10)
    assert History(root, watch=False).undo().complete
    assert (root / "mine").read_text() == "mine"


def test_killed_turn_retains_agent_reports(root, open_chat):
    chat = open_chat()
    chat.send_prompt("Go")
    chat.agent.expect("session/prompt")
    chat.send_update(sessionUpdate="tool_call", toolCallId="1", kind="execute", title="Terminal")
    chat.send_update(sessionUpdate="tool_call_update", toolCallId="1", rawInput={"command": "make clean"})
    chat.send_update(
        sessionUpdate="tool_call", toolCallId="2", kind="edit", locations=[{"path": f"{root}/a"}]
    )
    for _ in range(3):
        chat.receive_update()
    chat.editor.process.kill()
    chat.editor.process.wait(10)
    (entry,) = History(root, watch=False).entries()
    assert (entry.state, entry.report.commands, entry.report.files) == (
        "cut_short",
        ["make clean"],
        [f"{root}/a"],
    )
