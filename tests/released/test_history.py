"""The history stores of release 0.2.0 open, undo and redo."""

import json
import re

import httpx
import pytest

from acp_server.fs.history import History
from support.released import (
    FIXTURE_DIRECTORY,
    hash_tree,
    install_history,
    normalize_patch,
    relocate_paths,
    run_cli,
    select_released_keys,
)
from support.trees import git
from support.turns import read_git_state

EXPECTED_TREES = json.loads((FIXTURE_DIRECTORY / "expected/trees.json").read_text())
WORKSPACE_NAMES = ["project", "monorepo/package", "worktree"]


def parse_output(text):
    """Parse JSON output. A change's `runsLater` is prose, so only its presence is kept."""
    return json.loads(re.sub(r'("runsLater": ?)"[^"]*"', r"\1true", text))


def run_json_command(workspace, *arguments, exit_status=0):
    process = run_cli(workspace, *arguments, "--json")
    assert process.returncode == exit_status, process.stdout + process.stderr
    return parse_output(process.stdout)


def read_trees(base_directory):
    project = base_directory / "project"
    return {
        "project": hash_tree(project),
        "library": hash_tree(base_directory / "library"),
        "git": read_git_state(project),
    }


@pytest.fixture
def install(root, scratch_home):
    return lambda name: install_history(name, root, scratch_home)


@pytest.fixture
def released_outputs(root, scratch_home):
    text = (FIXTURE_DIRECTORY / "expected/history.json").read_text()
    return parse_output(relocate_paths(text, root, scratch_home))


@pytest.mark.parametrize("name", WORKSPACE_NAMES)
def test_history_lists_released_entries(install, released_outputs, name):
    expected = released_outputs[name]["history"]
    assert select_released_keys(run_json_command(install(name), "history", "--all"), expected) == expected


@pytest.mark.parametrize("name", WORKSPACE_NAMES)
def test_history_shows_released_changes(install, released_outputs, start, name):
    # The daemon returns the same JSON as `history TURN`, without one process for each turn.
    daemon = start("serve", "--port", "0", "--no-auth", cwd=install(name))
    with httpx.Client(base_url=daemon.receive_line().split()[-1].decode(), trust_env=False) as client:
        for number, expected in released_outputs[name]["turns"].items():
            actual = parse_output(client.get(f"/history/{number}").text)
            assert select_released_keys(actual, expected) == expected


@pytest.mark.parametrize("name", WORKSPACE_NAMES)
def test_diff_returns_released_patches(install, released_outputs, cleanup, name):
    history = History(install(name))
    cleanup.callback(history.close)
    for number, expected in released_outputs[name]["diffs"].items():
        assert normalize_patch(b"".join(history.diff(int(number))).decode()) == expected


def test_redo_reverses_interrupted_and_resumed_undo(install, released_outputs, root):
    workspace = install("project")
    for command, tree_name in [("redo", "run"), ("undo", "crash")]:
        result, expected = run_json_command(workspace, command), released_outputs["project"][command]
        assert (result["kind"], result["complete"]) == (command, True)
        assert select_released_keys(result["files"], expected["files"]) == expected["files"]
        assert read_trees(root) == EXPECTED_TREES[tree_name]


def test_undo_and_redo_restore_every_released_tree(install, root, cleanup):
    history = History(install("project"))
    cleanup.callback(history.close)
    # Entry 9 is the editor's unsaved text, which turn 8 saved. Entry 4 is the user's `user.txt`.
    steps = [([12], "overlap"), ([10], "buffer"), ([8, 9], "git"), ([5], "external")]
    assert read_trees(root) == EXPECTED_TREES["crash"]
    for numbers, tree_name in steps:
        for number in numbers:
            assert history.undo(number).complete
        assert read_trees(root) == EXPECTED_TREES[tree_name]
    assert history.undo(4, paths=["user.txt"]).complete
    (root / "project/.env").write_text("KEY=dummy\n")  # hidden, so the user's change was not recorded
    assert read_trees(root) == EXPECTED_TREES["files"]
    assert history.undo(2).complete
    assert read_trees(root) == EXPECTED_TREES["initial"]
    assert history.redo().complete
    assert read_trees(root) == EXPECTED_TREES["files"]


def test_undo_restores_branch_of_linked_worktree(install, root):
    workspace = install("worktree")
    assert run_json_command(workspace, "undo")["complete"]
    assert (workspace / "a.txt").read_text() == "one\n"
    assert git(root / "repository", "log", "--format=%s", "worktree") == "First\n"
    assert git(workspace, "status", "--porcelain") == ""


def test_undo_reports_head_of_repository_outside_workspace(install):
    workspace = install("monorepo/package")
    result = run_json_command(workspace, "undo", exit_status=1)
    assert [skipped["because"] for skipped in result["left"]] == ["git_outside"]
    assert (workspace / "a.txt").read_text() == "one\n"


def test_turn_that_crashed_before_upgrade_is_ended_and_undone(install):
    workspace = install("crashed")
    [turn] = run_json_command(workspace, "history")["turns"]
    assert (turn["state"], turn["reportedByAgent"]["commands"]) == ("cut_short", ["echo two >> a.txt"])
    assert run_json_command(workspace, "undo")["complete"]
    assert (workspace / "a.txt").read_text() == "one\n"


def test_new_turn_is_appended_to_released_store(install, cleanup):
    workspace = install("worktree")
    history = History(workspace)
    cleanup.callback(history.close)
    turn = history.begin(agent="formatter", prompt="Tidy up")
    (workspace / "a.txt").write_text("three\n")
    assert history.end(turn).number > 1
    assert history.undo().complete
    assert (workspace / "a.txt").read_text() == "one\ntwo\n"
