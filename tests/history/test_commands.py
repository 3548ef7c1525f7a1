"""`acp-server history`, `diff`, `undo`, `redo` and `log`, run as subprocesses."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest

from acp_server.fs import Audit
from acp_server.fs.history import TurnReport
from support.trees import create_files, git
from support.turns import read_tree, run_shell_script, run_turn

COMMAND = [sys.executable, "-m", "acp_server"]


@pytest.fixture
def run(root):
    def run(*arguments, status=0, cwd=root, **options):
        process = subprocess.run(
            [*COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **options
        )
        assert process.returncode == status, process.stderr
        return process.stdout + process.stderr

    return run


def run_in_terminal(root, *arguments):
    master_fd, slave_fd = pty.openpty()
    with (
        subprocess.Popen([*COMMAND, *arguments], cwd=root, stdout=slave_fd),
        open(master_fd, "rb", 0) as terminal,
    ):
        os.close(slave_fd)
        output = b""
        try:
            while chunk := terminal.read(65536):
                output += chunk
        except OSError:  # Linux reports the end of a pty's output as EIO
            pass
    return output.decode()


def test_history_lists_entries_and_shows_one_turn(repository, history, run):
    open_turn = history.begin(agent="qwen", session="s1", prompt="Tidy up\nand more")
    run_shell_script(
        repository,
        "echo 2 >> a.txt; rm notes.md; git branch -D feature; mkdir .vscode; touch .vscode/tasks.json",
    )
    history.end(
        open_turn, TurnReport(denials=["reading `/etc/x`"], commands=["make"], hosts_denied=["a.test:443"])
    )
    listing = run("history", cwd=repository / "src")
    assert re.search(r"1 .* qwen +\+1 ~1 -1 git +Tidy up", listing)
    details = " ".join(run("history", 1).split())
    for expected_text in (
        *("Session s1", "modified a.txt +1", "deleted notes.md -1", "branch feature deleted", "runs later"),
        *("Refused reading `/etc/x`", "Hosts refused a.test:443", "reported by the agent make"),
    ):
        assert expected_text in details
    assert json.loads(run("history", "--json"))["turns"][0]["prompt"] == "Tidy up"
    output = json.loads(run("history", 1, "--json"))
    assert [change["path"] for change in output["changes"]] == [".vscode/tasks.json", "a.txt", "notes.md"]
    assert output["repositories"][0]["refs"][0]["name"] == "refs/heads/feature"
    assert "no turn 9" in run("history", 9, status=1)
    assert "forgotten" in run("history", "--forget")
    assert "No turns" in run("history")
    assert "nothing to undo" in run("undo", status=1)


def test_diff_prints_patch_to_pipe_and_color_to_terminal(repository, history, run, tmp_path):
    copy = shutil.copytree(repository, tmp_path / "copy")
    run_turn(history, "echo more >> a.txt; echo '\\0' >> local.db; rm notes.md; mkdir empty; git tag v1")
    run_turn(history, "true")
    (tmp_path / "patch").write_text(patch := run("diff"))
    git(copy, "apply", tmp_path / "patch")
    (copy / "empty").mkdir()
    assert read_tree(copy) == read_tree(repository)
    assert "# empty: added" in patch
    assert "tag v1 created" in patch
    assert "\x1b[32m+ " in run_in_terminal(repository, "diff")


def test_patch_of_subdirectory_applies_there(repository, open_history, run):
    inner = repository / "src"
    before = read_tree(inner)
    run_turn(open_history(inner), "echo more >> b.txt; touch new")
    subprocess.run(["git", "apply", "-R"], cwd=inner, input=run("diff", cwd=inner), text=True, check=True)
    assert read_tree(inner) == before


def test_binary_patch_applies_in_sha256_repository(root, history, run):
    git(root, "init", "-q", "--object-format=sha256")
    create_files(root, {"data": "old\0"})
    before = read_tree(root)
    run_turn(history, "echo more >> data; head -c 9 /dev/zero > new")
    subprocess.run(["git", "apply", "-R"], cwd=root, input=run("diff"), text=True, check=True)
    assert read_tree(root) == before


def test_workspace_option_never_selects_enclosing_workspace(root, open_history, run):
    create_files(root, "inner/")
    for directory in (root / "inner", root):
        run_turn(open_history(directory), "touch file")
    assert "forgotten" in run("history", "--forget", "--workspace", "inner")
    assert "No turns" in run("history", "--forget", "--workspace", "inner")
    for command in (["undo"], ["history", "--forget"]):
        for invalid_path in ("iner", ""):
            assert "not a directory" in run(*command, "--workspace", invalid_path, status=2)
    assert [len(open_history(directory).entries()) for directory in (root / "inner", root)] == [0, 1]


def test_undo_restores_directory_named_in_config_file(root, scratch_home, history, run):
    create_files(root, "notes/a")
    create_files(scratch_home, {".config/acp-server/config.toml": f'allow-write = ["{root}/notes"]'})
    run_turn(history, "rm -r notes")
    assert "allow-write" in run("run", "--", "true", status=2)
    run("undo")
    assert (root / "notes/a").exists()


def test_untrusted_text_is_escaped(root, history):
    escape_sequence = "\x1b]0;title\x07"
    open_turn = history.begin(agent=escape_sequence, session=escape_sequence, prompt=escape_sequence)
    create_files(
        root,
        {
            escape_sequence: escape_sequence,
            ".git/HEAD": "x",
            f".git/refs/heads/{escape_sequence}": escape_sequence,
        },
    )
    history.end(
        open_turn, TurnReport(commands=[escape_sequence], files=[escape_sequence], denials=[escape_sequence])
    )
    for arguments in (
        ["history"],
        ["history", "1"],
        ["history", "1", "--json"],
        ["diff"],
        ["undo"],
        ["redo"],
    ):
        output = re.sub(r"\x1b\[[\d;]*m", "", run_in_terminal(root, *arguments))
        assert "title" in output
        assert not re.search("[\x1b\x07]", output)


def test_undo_lists_skipped_paths_and_exits_1(root, history, run):
    create_files(root, {"sub/one": "old", "sub/two": "old", "three": "old"})
    run_turn(history, "echo agent | tee sub/one sub/two three")
    create_files(root, {"three": "person"})
    assert "Would take back" in run("undo", "--dry-run", status=1)
    assert "Took back part of turn 1" in run("undo", "--path", "one", cwd=root / "sub")
    assert [(root / "sub" / name).read_text() for name in ("one", "two")] == ["old", "agent\n"]
    assert re.search(r"restored +sub/two\n(?s:.*)left +three +it has changed since", run("undo", status=1))
    result = json.loads(run("undo", "--force", "--json"))
    assert (result["complete"], result["files"]) == (True, [{"path": "three", "action": "restored"}])
    assert "undo of turn 1" in run("redo")
    assert (root / "three").read_text() == "person"
    assert "not the number" in run("undo", "last", status=2)


def test_undo_works_from_deleted_directory(root, history):
    create_files(root, {"file": "mine"})
    open_turn = history.begin()
    with subprocess.Popen(
        ["sh", "-c", 'echo; read line; "$@" undo', "sh", *COMMAND], cwd=root, stdin=-1, stdout=-1
    ) as process:
        process.stdout.readline()
        shutil.rmtree(root)
        history.end(open_turn)
        process.communicate(b"\n")
    assert (root / "file").read_text() == "mine"


def test_audit_log_shows_changes_and_undos(root, tmp_path, scratch_home, open_history, run, cleanup):
    log = tmp_path / "audit.jsonl"
    create_files(scratch_home, {".config/acp-server/config.toml": f"audit-log = '{log}'"})
    create_files(root, "gone")
    cleanup.callback((audit := Audit(log)).close)
    run_turn(open_history(audit=audit), "rm gone", session="s1")
    run("undo")
    with log.open("a") as file:
        file.write(
            '{"v":1,"type":"net.refused","time":"2026-03-01T13:30:07+00:00","host":"a.test","port":443}\n'
        )
        file.write('{"v":1,"type":"of.a.later.release"}\n')
    output = run("log", log)
    assert re.search(rf"Session s1\n.*\n +changed .* {root}/gone\n +deleted in turn 1\n", output)
    assert "added by undo 2" in output
    assert re.search("refused .* a.test:443", output)
    assert "skipped" not in output


def test_already_restored_path_is_distinguished_from_whole_turn(root, history, run):
    run_turn(history, "touch a b")
    (root / "a").unlink()
    assert run("undo", "--path", "a").startswith("What you named is already as it was before turn 1")
    (root / "b").unlink()
    assert run("undo").startswith("All is already as it was before turn 1")
