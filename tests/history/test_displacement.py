"""Unrecorded content at a recorded path is renamed, so that it neither blocks an undo nor is lost."""

import pytest

from acp_server.fs.history import HistoryLimits
from support.trees import create_files
from support.turns import get_skipped_paths, read_tree, run_shell_script, run_turn

GROW = "echo far too large > app.log"
DISPLACED_NAME = "app.acp-server-turn-1.log"


@pytest.fixture
def history(root, open_history):
    create_files(
        root, {"app.log": "small", "src/a": "a", "video": "larger than file_bytes", "key.pem": "key"}
    )
    return open_history(limits=HistoryLimits(file_bytes=10))


def test_grown_file_is_restored_and_redo_moves_it_back(root, history):
    before = read_tree(root)
    run_turn(history, GROW)
    after = read_tree(root)
    for _ in range(2):
        outcome = history.undo()
        assert outcome.complete and get_skipped_paths(outcome) == {DISPLACED_NAME: "displaced"}
        assert read_tree(root) == before | {DISPLACED_NAME: after["app.log"]}
        assert history.redo().complete
        assert read_tree(root) == after
    assert "between" not in {entry.kind for entry in history.entries()}


@pytest.mark.parametrize(
    "script",
    [
        "rm app.log; mkfifo app.log",
        "rm -r src; mkfifo src",
        "rm -r src; echo far too large > src",
        "rm app.log; mkdir -p app.log/conda-meta",
    ],
)
def test_replaced_path_is_restored(root, history, script):
    before = read_tree(root)
    run_turn(history, script)
    assert history.undo().complete
    assert {path: value for path, value in read_tree(root).items() if "-turn-1" not in path} == before


@pytest.mark.parametrize("script", ["mv video app.log", "mv video backup; echo new > video"])
def test_large_file_is_moved_back(root, history, script):
    before = read_tree(root)
    run_turn(history, script)
    after = read_tree(root)
    assert history.undo().complete
    assert read_tree(root) == before
    assert history.redo().complete
    assert read_tree(root) == after


def test_file_with_longest_name_is_restored(root, history):
    name = "x" * 255
    create_files(root, {name: "small"})
    run_turn(history, f"echo far too large > {name}")
    assert history.undo().complete
    assert (root / name).read_text() == "small"


def test_file_that_changed_after_turn_requires_force(root, history):
    run_turn(history, GROW)
    run_shell_script(root, "echo more >> app.log")
    assert get_skipped_paths(history.undo()) == {"app.log": "in_the_way"}
    assert history.undo(force=True).complete
    assert (root / DISPLACED_NAME).read_text() == "far too large\nmore\n"


def test_existing_destination_is_not_overwritten(root, history):
    run_turn(history, GROW)
    create_files(root, {DISPLACED_NAME: "other"})
    before = read_tree(root)
    assert set(get_skipped_paths(history.undo()).values()) == {"failed"}
    assert read_tree(root) == before


def test_hidden_file_is_restored_only_after_user_moves_it(root, history):
    run_turn(history, "echo far too large >> key.pem")
    assert get_skipped_paths(history.undo()) == {"key.pem": "in_the_way"}
    (root / "key.pem").unlink()
    assert history.undo().complete
    assert (root / "key.pem").read_text() == "key"
