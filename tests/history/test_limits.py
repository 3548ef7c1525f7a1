"""Nothing that a turn creates blocks its undo, or the next turn."""

import os

import pytest

from acp_server.fs.history import HistoryLimits
from support.trees import create_files
from support.turns import get_changes, get_skipped_paths, read_tree, run_shell_script, run_turn, turn

LIMITS = HistoryLimits(
    directory_entries=10, known_directory_entries=20, files=60, depth=5, quota_bytes=1_000_000
)
FILES = {"notes": "notes", "src/a": "a", "src/b": "b", "z": "z"}
DAMAGE = "rm notes src/a; echo new > src/b; echo new > z"
FLOODS = {
    "root": "touch $(seq 21)",
    "recorded directory": "cd src; touch $(seq 21)",
    "new tree": "for i in $(seq 9); do mkdir -p new/$i; (cd new/$i; touch $(seq 9)); done",
    "new directories": "for i in $(seq 9); do mkdir $i; (cd $i; touch $(seq 9)); done",
    "quota": "for i in $(seq 9); do head -c 240000 /dev/urandom > $i; done",
}


@pytest.fixture(params=["watched", "scanned"])
def history(request, root, open_history):
    create_files(root, FILES)
    return open_history(limits=LIMITS, watch=request.param == "watched")


def assert_restored(root):
    assert {name: (root / name).read_text() for name in FILES} == FILES


@pytest.mark.parametrize("directory", [".", "src"])
def test_recorded_directory_may_grow_past_entry_limit(root, history, directory):
    before = read_tree(root)
    run_turn(history, f"{DAMAGE}; cd {directory}; touch $(seq 11)")
    assert history.undo().complete
    assert read_tree(root) == before


@pytest.mark.parametrize("flood", FLOODS)
def test_excess_is_reported_and_other_changes_are_undone(root, history, flood):
    assert run_turn(history, f"{DAMAGE}; {FLOODS[flood]}").summary.not_recorded
    assert history.undo(paths=["notes"]).complete
    outcome = history.undo()
    assert_restored(root)
    assert not outcome.complete
    assert {skipped.detail for skipped in outcome.skipped} == {"over_limit"}

    run_turn(history, DAMAGE)
    history.undo()
    assert_restored(root)


def test_unrecorded_entries_are_not_deleted_by_undo_of_later_turn(root, history):
    run_turn(history, "touch $(seq 21)")
    run_turn(history, "rm $(seq 2 21) notes")
    assert get_changes(history) == {".": "deleted", "notes": "deleted"}
    assert get_skipped_paths(history.undo(force=True)) == {".": "not_recorded"}
    assert (root / "1").exists() and (root / "notes").exists()


def test_write_to_unrecorded_entry_is_reported(history):
    run_turn(history, "touch $(seq 21)")
    assert not run_turn(history, "true").summary
    assert run_turn(history, "echo new > 7").summary.not_recorded == 1


def test_recording_resumes_after_excess_is_removed(root, history):
    run_turn(history, "touch $(seq 21)")
    run_shell_script(root, "rm $(seq 21)")
    before = read_tree(root)
    run_turn(history, "touch new")
    assert history.undo().complete
    assert read_tree(root) == before


@pytest.mark.parametrize(
    "script",
    [
        "mkdir -p 1/2/3/4/5/6/7/8",
        "mkdir new; cd new; touch $(seq 11)",
        "truncate -s 1T sparse",
        "mkfifo fifo; ln -s loop loop",
        "mkdir locked; touch locked/file; chmod 0 locked",
        "mkdir -p repo/.git/HEAD repo/.git/index; mkfifo repo/.git/config .git",
        "mkdir -p node_modules/x .git; mkfifo .git/index .git/HEAD; mkdir CACHEDIR.TAG",
    ],
)
def test_unrecordable_entries_do_not_block_undo(root, history, script):
    run_turn(history, f"{DAMAGE}; {script}")
    history.undo()
    assert_restored(root)
    assert run_turn(history, "rm z").summary.deleted == 1


def test_unusual_names_and_long_paths_are_undone(root, open_history):
    history = open_history()
    with turn(history):
        for name in (b"\xff\xfe", b"line\nbreak", b"-wal", b"-journal", b"-shm", b"x" * 255, b"...", b" "):
            (root / os.fsdecode(name)).write_bytes(b"SQLite format 3\0")
        run_shell_script(
            root, "bash -ec 'name=$(printf %0250d 0); for i in $(seq 20); do mkdir $name; cd $name; done'"
        )
    assert b"".join(history.diff())
    assert history.undo().complete
    assert os.listdir(root) == []
