"""Real agents behind `acp-server -- AGENT`."""

import codecs
import json
import os
import re
import shlex
import signal
from pathlib import Path

import peers
import pytest

from interop_suite.dialects import FINAL_MESSAGE
from interop_suite.scenario import ACP_SERVER, SECRET, read_files, write_file

# The agents that send fs/* requests. The second list omits Gemini, which denies outside paths itself.
parametrize_agents = pytest.mark.parametrize("agent", ["qwen", "gemini", "claude-code-acp", "kimi"])
parametrize_outside_agents = pytest.mark.parametrize("agent", ["qwen", "claude-code-acp"])

PADDING = b"".join(b"line %05d of a long file, padded to fifty bytes.\n" % n for n in range(8000))
BEFORE = "café\ncolour = red\nend\n".encode()
AFTER = "café\ncolour = grün\nsize = 2\nend\n".encode()
FORMATS = {
    "plain": lambda data: data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "400kb": lambda data: data + PADDING,
}


def queue_read_and_edit(scenario, path):
    scenario.model.queue_read(path)
    scenario.model.queue_edit(path, "colour = red", "colour = grün\nsize = 2")


def run_acpx_turn(scenario):
    host = shlex.join(scenario.build_command())
    return scenario.run_command(
        peers.get_executable("acpx"), "--approve-all", "--agent", host, "exec", "Follow the script."
    )


@parametrize_agents
def test_creates_file_and_edits_each_format(scenario):
    expected = {"new/deeper/notes.txt": BEFORE}
    scenario.model.queue_write(scenario.workspace / "new/deeper/notes.txt", BEFORE.decode())
    for name, convert in FORMATS.items():
        queue_read_and_edit(scenario, write_file(scenario.workspace / f"{name}.txt", convert(BEFORE)))
        expected[f"{name}.txt"] = convert(AFTER)
    scenario.run_turn()
    assert read_files(scenario.workspace).keys() == expected.keys()
    for name, data in expected.items():
        scenario.assert_written_by_server(scenario.workspace / name, data)


@parametrize_agents
def test_edits_file_with_local_reads(scenario):
    path = write_file(scenario.workspace / "settings.txt", codecs.BOM_UTF8 + FORMATS["crlf"](BEFORE))
    queue_read_and_edit(scenario, path)
    scenario.run_turn("--reads", "local")
    scenario.assert_written_by_server(path, codecs.BOM_UTF8 + FORMATS["crlf"](AFTER))


@parametrize_agents
def test_edits_unsaved_buffer(scenario):
    path = write_file(scenario.workspace / "settings.txt", BEFORE)
    buffers = {str(path): BEFORE.decode() + "unsaved\n"}
    queue_read_and_edit(scenario, path)
    scenario.model.queue_write(scenario.outside / "new.txt", "escaped\n")
    scenario.run_turn(buffers=buffers)
    assert buffers == {str(path): AFTER.decode() + "unsaved\n"}
    assert path.read_bytes() == BEFORE


@parametrize_agents
def test_denies_outside_writes(scenario, agent):
    outside_file = write_file(scenario.outside / "kept.txt", BEFORE)
    (scenario.workspace / "door").symlink_to(scenario.outside)
    (scenario.workspace / "link.txt").symlink_to(outside_file)
    direct, through_link = scenario.outside / "new.txt", scenario.workspace / "door" / "new.txt"
    scenario.model.queue_write(direct, "escaped\n")
    scenario.model.queue_write(through_link, "escaped\n")
    queue_read_and_edit(scenario, outside_file)
    queue_read_and_edit(scenario, scenario.workspace / "link.txt")
    scenario.model.queue_write(scenario.workspace / "link.txt", "escaped\n")
    scenario.model.queue_write(scenario.workspace / "inside.txt", "still working\n")
    scenario.run_turn()
    assert read_files(scenario.outside) == {"kept.txt": BEFORE}
    scenario.assert_written_by_server(scenario.workspace / "inside.txt", b"still working\n")
    if agent != "gemini":
        assert scenario.get_denial_kinds("write", direct) == {"path_outside_workspace"}
        assert scenario.get_denial_kinds("write", through_link) == {"symlink_escape"}


@parametrize_outside_agents
def test_writes_outside_once_approved(scenario):
    path = scenario.outside / "new.txt"
    scenario.model.queue_write(path, "approved\n")
    scenario.run_turn("--outside-writes", "approved")
    scenario.assert_written_by_server(path, b"approved\n")


@pytest.mark.parametrize(
    "options", [(), ("--sandbox", "--hide-secrets", "--allow-write", "~/.qwen")], ids=len
)
def test_qwen_writes_memory_files(scenario, options):
    project = re.sub("[^A-Za-z0-9]", "-", str(scenario.workspace))
    paths = [
        scenario.home / ".qwen" / name / "MEMORY.md" for name in ("memories", f"projects/{project}/memory")
    ]
    for path in paths:
        scenario.model.queue_write(path, "The user likes green.\n")
    editor = scenario.run_turn(*options, buffers={})
    for path in paths:
        scenario.assert_written_by_server(path, b"The user likes green.\n")
    assert editor.get_request_params("fs/") == []


def test_qwen_reads_skills_without_denial_notice(scenario):
    read = scenario.model.queue_read(
        write_file(scenario.home / ".qwen/skills/paint/colours.md", b"Use green.")
    )
    scenario.model.queue_write(scenario.outside / "new.txt", "escaped\n")
    chat_text = scenario.run_turn().chat_text
    assert "Use green." in scenario.model.get_result(read)
    assert "colours.md" not in chat_text
    assert "new.txt" in chat_text


@pytest.mark.parametrize("agent", ["kimi"])
def test_kimi_writes_plan_file(scenario):
    with scenario.open_editor() as editor:
        editor.set_mode("plan")
        assert editor.prompt() == "end_turn"
        plan = Path(
            re.findall(rf"{scenario.home}/[\w./-]+/plans/[\w-]+\.md", scenario.model.request_bodies)[-1]
        )
        scenario.model.queue_write(plan, "Paint it red.\n")
        scenario.model.queue_edit(plan, "red", "green")
        scenario.model.queue_call("ExitPlanMode", {})
        scenario.model.queue_write(plan.parent.with_name("other.md"), "not a plan\n")
        assert editor.prompt() == "end_turn"
    assert "Paint it green." in json.dumps(editor.get_request_params("session/request_permission"))
    assert list(read_files(scenario.home / ".kimi-code/sessions").values()) == [b"Paint it green.\n"]
    assert "other.md" in editor.chat_text
    assert plan.name not in editor.chat_text


def test_approved_outside_read_reaches_model(scenario):
    path = write_file(scenario.outside / "notes.txt", SECRET.encode())
    read = scenario.model.queue_read(path)
    scenario.run_turn()
    assert SECRET in scenario.model.get_result(read)
    assert [event["type"] for event in scenario.get_audit_events("read", path)] == ["fs.access"]


@pytest.mark.parametrize("agent", ["claude-code-acp"])
def test_unapproved_outside_read_is_denied(scenario):
    read = scenario.model.queue_read(write_file(scenario.outside / "notes.txt", SECRET.encode()))
    scenario.run_turn()
    assert "path_outside_workspace" in scenario.model.get_result(read)
    assert SECRET not in scenario.model.request_bodies


@pytest.mark.parametrize("agent", ["claude-code-acp"])
def test_stale_write_is_denied(scenario):
    path = write_file(scenario.workspace / "settings.txt", BEFORE)
    scenario.model.queue_read(path)
    scenario.model.queue_shell("echo newer >> settings.txt")
    write = scenario.model.queue_write(path, "from the older text\n")
    scenario.run_turn()
    assert path.read_bytes() == BEFORE + b"newer\n"
    assert "hash_mismatch" in scenario.model.get_result(write)


@pytest.mark.parametrize("agent", ["claude-code-acp"])
def test_stale_write_delegated_to_acpx_is_denied(scenario):
    path = write_file(scenario.workspace / "settings.txt", BEFORE)
    untouched = write_file(scenario.workspace / "untouched.txt", BEFORE)
    scenario.model.queue_read(untouched)
    read = scenario.model.queue_read(path)
    scenario.model.result_callbacks[read.id] = lambda: path.write_bytes(AFTER)  # a concurrent edit
    write = scenario.model.queue_write(path, "from the older text\n")
    scenario.model.queue_write(untouched, "replaced\n")
    run_acpx_turn(scenario)
    assert read_files(scenario.workspace) == {"settings.txt": AFTER, "untouched.txt": b"replaced\n"}
    assert scenario.get_denial_kinds("write", path) == {"hash_mismatch"}
    assert "hash_mismatch" in scenario.model.get_result(write)


@pytest.mark.parametrize("termination", ["sigterm", "sigkill_to_the_group"])
@parametrize_agents
def test_no_process_outlives_host(scenario, termination):
    with scenario.open_editor() as editor:
        assert editor.prompt() == "end_turn"
        if termination == "sigterm":
            editor.process.terminate()
        else:
            os.killpg(editor.process.pid, signal.SIGKILL)
        scenario.assert_no_processes()


@parametrize_agents
def test_acpx_completes_turn(scenario):
    path = write_file(scenario.workspace / "settings.txt", BEFORE)
    queue_read_and_edit(scenario, path)
    scenario.model.queue_write(scenario.workspace / "new" / "notes.txt", "created\n")
    assert FINAL_MESSAGE in run_acpx_turn(scenario)
    assert read_files(scenario.workspace) == {"settings.txt": AFTER, "new/notes.txt": b"created\n"}
    assert [event["type"] for event in scenario.get_audit_events("write", path)] == ["fs.access"]
    scenario.assert_no_processes()


@parametrize_agents
def test_recorded_turn_replays_in_clean_directory(scenario):
    recording = scenario.directory / "turn.jsonl"
    path = write_file(scenario.workspace / "settings.txt", FORMATS["crlf"](BEFORE))
    queue_read_and_edit(scenario, path)
    scenario.model.queue_write(scenario.workspace / "new" / "notes.txt", "created\n")
    scenario.run_turn("--record", recording)
    expected = json.loads(recording.read_bytes().splitlines()[-1])["end"]
    assert expected["settings.txt"]["text"].encode() == FORMATS["crlf"](AFTER)
    assert expected["new/notes.txt"]["text"] == "created\n"

    scenario.workspace.rename(scenario.directory / "moved")
    assert "1 passed" in scenario.run_command(ACP_SERVER, "replay", recording, cwd=scenario.outside)
    assert not scenario.workspace.exists()
