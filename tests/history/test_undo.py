import errno
import json
import os
import subprocess
import sys

import pytest

from acp_server.fs import Audit, FsError, PathRules
from acp_server.fs.history import History, HistoryLimits, restore
from support.trees import create_files, git
from support.turns import (
    get_changes,
    get_skipped_paths,
    read_git_state,
    read_tree,
    run_shell_script,
    run_turn,
)

TEXT = "".join(f"line {number}\n" for number in range(10))


@pytest.mark.parametrize(
    "script",
    [
        "git reset -q --hard; git clean -fdxq; rm -rf .git",
        "git stash drop; git branch -D feature; git reflog expire --expire=now --all; git gc -q --prune=now",
        "rm -rf .git; git init -q; git add -A; git commit -qm Other",
        "git checkout -qb other; git commit -qam More; git tag v1",
        'rm -rf "$PWD"',
        "echo junk > .git/index; for object in .git/objects/??/*; do chmod +w $object; echo > $object; done",
        "mv .git elsewhere; ln -s elsewhere .git",
        "head -c 17000000 /dev/zero >> .git/config; mkdir __pycache__; touch new.pem",
    ],
)
def test_undo_restores_damaged_repository(repository, history, script):
    before = read_tree(repository), read_git_state(repository)
    run_turn(history, script)
    assert history.undo().complete
    assert (read_tree(repository), read_git_state(repository)) == before


def test_undo_never_restores_git_locks_and_removes_stale_ones(repository, history):
    create_files(repository, ".git/index.lock", ".git/refs/heads/main.lock")  # an editor is running git
    run_turn(history, "rm .git/index.lock .git/refs/heads/*.lock; git commit -qm More; touch .git/HEAD.lock")
    assert get_changes(history) == {}
    assert history.undo().complete
    assert not list(repository.rglob("*.lock"))
    assert git(repository, "log", "--format=%s") == "First\n"


def test_undo_restores_empty_refs_directory(repository, history):
    git(repository, "pack-refs", "--all")
    before = read_git_state(repository)
    run_turn(history, "rm -r .git/refs")
    assert history.undo().complete
    assert read_git_state(repository) == before


def test_undo_restores_nested_repositories_and_submodules(repository, outside, history):
    run_shell_script(outside, "git init -q; git add -A; git commit -qm First")
    git(repository, "submodule", "add", "-q", outside, "libs/sub")
    git(repository, "clone", "-q", outside, "nested")
    directories = [repository, repository / "libs/sub", repository / "nested"]
    before = read_tree(repository), list(map(read_git_state, directories))
    run_turn(
        history, f"git -C libs/sub commit -qm More --allow-empty; rm -rf nested; git clone -q {outside} new"
    )
    assert history.undo().complete
    assert (read_tree(repository), list(map(read_git_state, directories))) == before


def test_bare_repository_retains_objects_of_later_commits(repository, history):
    git(repository, "clone", "-q", "--bare", ".", "shared.git")
    run_turn(history, "git -C shared.git fetch -q .. refs/stash:refs/heads/agents")
    git(repository / "shared.git", "branch", "mine", "agents")
    assert [item.action for item in history.undo().repositories] == ["held"]
    git(repository / "shared.git", "fsck", "--full")


def test_undo_rescans_paths_that_it_may_replace(root, history):
    create_files(root, {"was_file": "old", "elsewhere/note": "old"})
    run_turn(history, "rm was_file; mkdir -p was_file/deep/er")
    create_files(
        root, {"was_file/deep/er/mine": "mine", "elsewhere/note": "mine"}
    )  # these are in no snapshot
    later = read_tree(root)
    assert history.undo(force=True).complete
    assert (root / "was_file").read_text() == "old"
    assert history.redo().complete and read_tree(root) == later
    history.prepare()
    assert get_changes(history, history.entries()[0].number) == {"elsewhere/note": "modified"}


def test_failed_background_sync_replaces_nothing(root, history, monkeypatch):
    create_files(root, *map(str, range(100)))
    before = read_tree(root)
    run_turn(history, "rm *")
    monkeypatch.setattr(restore, "_BACKGROUND_SYNC_FILE_COUNT", 1)
    failures = [OSError(errno.EIO, "Input/output error")]  # the kernel reports it once

    def fail_sync_once(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr("acp_server.fs.history.directory_stack.sync_file_system", fail_sync_once)
    with pytest.raises(FsError, match="Input/output"):
        history.undo()
    assert read_tree(root) == {}
    assert history.undo().complete and read_tree(root) == before


def test_undo_handles_more_steps_than_batch_size(root, history, monkeypatch):
    for module in ("packed_list", "undo_runner"):
        monkeypatch.setattr(f"acp_server.fs.history.{module}.BATCH_SIZE", 3)
    create_files(
        root, *(f"{parent}/{directory}/{name}" for parent in "abc" for directory in "de" for name in "fg")
    )
    before = read_tree(root)
    run_turn(history, "mv a new; rm -r b c/d; touch b")
    after = read_tree(root)
    assert len(history.undo().files) == 15
    assert read_tree(root) == before
    assert history.redo().complete
    assert read_tree(root) == after
    assert [entry.kind for entry in history.entries()] == ["redo", "undo", "turn"]


def test_undo_restores_tree_of_maximum_depth(root, history):
    create_files(root, {"d/" * 100 + "file": "mine"})
    before = read_tree(root)
    run_turn(history, "rm -r d")
    assert history.undo().complete
    assert history.redo().complete
    assert history.undo().complete
    assert read_tree(root) == before


def test_repeated_undo_selects_earlier_turn_and_redo_reinstates_it(root, history):
    for script in ("touch 1", "touch 2", "true"):
        run_turn(history, script)
    assert [history.undo().target.number, history.undo().target.number] == [2, 1]
    with pytest.raises(FsError, match="nothing to undo"):
        history.undo()
    with pytest.raises(FsError, match="already undone"):
        history.undo(1)
    history.redo()
    assert os.listdir(root) == ["1"]
    assert history.undo().target.number == 1
    assert [entry.kind for entry in history.entries(4)] == ["undo", "redo", "undo", "undo"]


def test_later_edits_are_merged_or_skipped_and_force_loses_nothing(root, history):
    create_files(root, {"apart": TEXT, "same": TEXT})
    run_turn(history, "sed -i 's/line 1/agent/' apart same; echo agent > new")
    run_shell_script(root, "sed -i 's/line 8/person/' apart; sed -i s/agent/person/ same new; chmod +x apart")
    outcome = history.undo()
    assert not outcome.complete
    assert get_skipped_paths(outcome) == {"same": "changed_since", "new": "changed_since"}
    assert (root / "apart").read_text() == TEXT.replace("line 8", "person")
    assert os.access(root / "apart", os.X_OK)
    before_force = read_tree(root)
    assert history.undo(force=True).complete
    assert (root / "same").read_text() == TEXT
    assert not (root / "new").exists()
    history.redo()
    assert read_tree(root) == before_force


def test_second_attempt_does_not_merge_again(root, history):
    create_files(root, {"merged": "top\n}\n}\n}\nend\n", "conflict": "old"})
    run_turn(history, "sed -i 2d merged; echo agent > conflict")
    run_shell_script(root, "sed -i s/top/person/ merged; echo person > conflict")
    for force in (False, False, True):
        assert history.undo(force=force).complete == force
        assert (root / "merged").read_text() == "person\n}\n}\n}\nend\n"
    history.redo()
    history.undo(paths=["merged"], force=True)
    assert (root / "merged").read_text() == "top\n}\n}\n}\nend\n"


def test_undo_with_paths_and_dry_run(root, history):
    create_files(root, "keep/a", "keep/b", "other")
    run_turn(history, "rm -r keep other")
    assert len(history.undo(dry_run=True).files) == 3
    assert os.listdir(root) == []
    assert history.undo(paths=["keep/a"]).complete
    assert list(read_tree(root)) == ["keep", "keep/a"]
    for path, expected_text in [
        ("never", "did not change"),
        ("../x", "outside"),
        (".git/refs", "as a whole"),
    ]:
        with pytest.raises(FsError, match=expected_text):
            history.undo(paths=[path])
    history.undo(paths=["keep", "other"])
    assert history.entries()[-1].undone


def test_unrecorded_content_is_never_replaced(root, open_history):
    history = open_history(limits=HistoryLimits(file_bytes=10))
    create_files(root, {"grew": "small"})
    run_turn(history, "echo far too large | tee grew new")
    assert get_skipped_paths(history.undo(force=True)) == {
        "grew.acp-server-turn-1": "displaced",
        "new": "stays",
    }
    assert (root / "grew").read_text() == "small"
    assert (root / "grew.acp-server-turn-1").read_text() == (root / "new").read_text() == "far too large\n"


@pytest.mark.parametrize(
    "script", ["mv web frontend", "mv web/video clip", "mkdir -p a/b; mv web a/b; touch web"]
)
def test_moved_unrecorded_content_is_moved_back(root, open_history, script):
    history = open_history(limits=HistoryLimits(file_bytes=10))
    create_files(
        root, {"web/video": "far too large", "web/node_modules/a/index.js": "code", "web/page": "page"}
    )
    before = read_tree(root)
    run_turn(history, script)
    after = read_tree(root)
    for operation, expected in [(history.undo, before), (history.redo, after), (history.undo, before)]:
        outcome = operation()
        assert (outcome.complete, get_skipped_paths(outcome), read_tree(root)) == (True, {}, expected)
    assert "between" not in [entry.kind for entry in history.entries()]


def test_copy_of_same_size_is_not_treated_as_move(root, open_history):
    history = open_history(limits=HistoryLimits(file_bytes=10))
    create_files(root, {"video": "far too large"})
    run_turn(history, "cp -p video copy; rm video")
    assert get_skipped_paths(history.undo()) == {"video": "not_recorded", "copy": "stays"}


@pytest.mark.parametrize("user_script", ["git branch mine", "echo 1 > mine; git add mine"])
def test_git_state_is_retained_if_user_changed_it_since(repository, history, user_script):
    git(repository, "checkout", "-q", "feature")
    git(repository, "commit", "-qm", "Only here")
    lost = git(repository, "rev-parse", "HEAD").strip()
    git(repository, "checkout", "-q", "main")
    run_turn(history, "git branch -D feature; git reflog expire --expire=now --all; git gc -q --prune=now")
    run_shell_script(repository, user_script)
    user_state = read_git_state(repository)
    outcome = history.undo()
    assert not outcome.complete
    assert read_git_state(repository) == user_state
    assert ("refs/heads/feature", lost, None) in outcome.repositories[0].refs
    assert "Only here" in git(repository, "show", lost)
    assert history.undo(force=True).complete
    assert git(repository, "rev-parse", "feature").strip() == lost


def test_index_refresh_and_repacking_are_not_changes(repository, history):
    before = read_git_state(repository)
    assert not run_turn(history, "touch -d 2001-01-01 a.txt; git status").summary
    run_turn(history, "git commit -qam More")
    commit = git(repository, "rev-parse", "HEAD").strip()
    run_shell_script(repository, "touch -d 2002-01-01 a.txt; git status; git gc -q")
    assert history.undo().complete
    assert read_git_state(repository) == before
    assert git(repository, "cat-file", "-t", commit) == "commit\n"


def test_undo_writes_protected_paths_and_is_audited(repository, tmp_path, open_history, cleanup):
    audit = Audit(tmp_path / "audit.jsonl")
    cleanup.callback(audit.close)
    history = open_history(rules=PathRules(protect=["a.txt"]), audit=audit)
    run_turn(history, "echo 2 > a.txt; mkdir .git/hooks; echo run > .git/hooks/pre-commit", session="s")
    with history.comparing() as comparison:
        assert [change.auto_executed for change in comparison.iter_file_changes()] == ["a git hook", None]
    assert history.undo().complete
    events = map(json.loads, (tmp_path / "audit.jsonl").read_text().splitlines())
    assert [(item["by"], os.path.basename(item["path"]), item["change"]) for item in events] == [
        ("turn", "pre-commit", "added"),
        ("turn", "a.txt", "modified"),
        ("undo", "pre-commit", "deleted"),
        ("undo", "a.txt", "modified"),
    ]


def test_undo_never_writes_through_injected_link(root, outside, history):
    create_files(root, {"folder/secret.txt": "mine", "file": "mine", "hard": "mine"})
    before, outside_before = read_tree(root), read_tree(outside)
    secret = outside / "secret.txt"
    run_turn(history, f"rm -r *; ln -s {outside} folder; ln -s {secret} file; ln {secret} hard")
    assert history.undo().complete
    assert (read_tree(root), read_tree(outside)) == (before, outside_before)


def test_paths_changed_during_undo_are_skipped(root, outside, history, monkeypatch):
    create_files(root, {"folder/secret.txt": "old", "file": "old", "other": "old"})
    run_turn(history, "echo new | tee folder/secret.txt file other")
    apply_steps = restore.Restorer.apply_steps

    def apply_after_race(*arguments):
        run_shell_script(root, f"rm -r folder; ln -s {outside} folder; echo NEW > file")
        apply_steps(*arguments)

    monkeypatch.setattr(restore.Restorer, "apply_steps", apply_after_race)
    assert get_skipped_paths(history.undo()) == {"secret.txt": "failed", "file": "failed"}
    assert [(root / name).read_text() for name in ("file", "other")] == ["NEW\n", "old"]
    assert (outside / "secret.txt").read_text() == "outside secret\n"
    assert sorted(os.listdir(root)) == ["file", "folder", "other"]


def run_python(root, code):
    start = "import os; from acp_server.fs.history import History; history = History('.')\n"
    return subprocess.run([sys.executable, "-c", start + code], cwd=root).returncode


def test_killed_turn_can_be_undone(repository, history):
    before = read_tree(repository), read_git_state(repository)
    assert (
        run_python(repository, "history.begin(); os.system('rm -rf .git src'); os.kill(os.getpid(), 9)") == -9
    )
    assert get_changes(history) == {"src/b.txt": "deleted"}
    outcome = history.undo()
    assert "was interrupted" in outcome.list_cautions()[0]
    assert (read_tree(repository), read_git_state(repository)) == before


@pytest.mark.parametrize("renames", [0, 3, 9])
def test_killed_undo_can_be_resumed_and_redone(repository, history, renames):
    before = read_tree(repository), read_git_state(repository)
    run_turn(
        history,
        "git commit -qam More; git stash drop; git gc -q; rm -r notes.md src; touch src; mkdir notes.md",
    )
    after = read_tree(repository), read_git_state(repository)
    kill_script = f"""
rename, count = os.rename, iter(range({renames}, -1, -1))
os.rename = lambda *names, **options: rename(*names, **options) if next(count) else os.kill(os.getpid(), 9)
history.undo()"""
    assert run_python(repository, kill_script) == -9
    create_files(repository, "persons")
    assert history.undo().complete
    assert (read_tree(repository, skip=(".git", "persons")), read_git_state(repository)) == before
    assert not list(repository.rglob("*.tmp"))
    assert history.redo().complete
    (repository / "persons").unlink()
    assert (read_tree(repository), read_git_state(repository)) == after


def test_overlapping_turns_are_marked_and_block_undo(root, open_history):
    create_files(root, "inner/")
    first, second = open_history(), open_history(root / "inner")
    run_turn(first, "touch earlier")
    running = second.begin(agent="other")
    run_turn(first, "touch inner/mine", agent="one")
    for operation in (first.undo, first.forget):
        with pytest.raises(FsError, match="turn of 'other' is running"):
            operation()
    assert second.end(running).overlapped == [f"turn 2 of one in {root}"]
    assert "cannot be distinguished" in first.undo().list_cautions()[0]
    assert first.undo().list_cautions() == []


def test_undo_restores_additional_roots(root, outside, open_history):
    before = read_tree(outside)
    run_turn(open_history(root, outside), f"rm {outside}/secret.txt")
    assert History(root, watch=False).undo().complete
    assert read_tree(outside) == before


def test_undo_restores_removed_permissions(root):
    create_files(root, {"locked/deep/file": "mine", "file": "mine", "sealed/file": "mine"})
    (root / "sealed").chmod(0o555)
    before = read_tree(root)
    # Without its capabilities, root is subject to permission checks.
    code = """
import ctypes
assert not ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
turn = history.begin()
os.system("echo 1 > sealed/file; chmod 0 file locked/deep/* locked/deep locked")
assert history.end(turn).summary.not_recorded == 2
assert history.undo().complete"""
    assert run_python(root, code) == 0
    assert read_tree(root) == before


def test_emacs_files_are_not_attributed_to_turn(history, root):
    transcript = ".agent-shell/transcripts/today.md"
    create_files(root, {"a": "old", transcript: "Hello\n"}, ".#a -> person@host.1")
    turn = run_turn(history, f"echo new > a; rm '.#a'; echo Done >> {transcript}")
    assert turn.summary.paths == [str(root / "a")]
    assert not run_turn(history, f"echo Thanks >> {transcript}; ln -s person@host.1 '.#b'").summary
    run_shell_script(root, f"echo /undo >> {transcript}")
    assert history.undo().complete
    assert (root / "a").read_text() == "old" and not (root / ".#a").is_symlink()

    assert run_turn(history, f"echo > {transcript}").summary.modified == 1  # Emacs never shortens it
    assert history.undo().complete
    assert (root / transcript).read_text() == "Hello\nDone\nThanks\n/undo\n"


def test_neovim_refs_are_not_changes_and_do_not_block_undo(repository, history):
    update_ref_script = "git update-ref refs/worktree/codecompanion/baseline HEAD"
    head = git(repository, "rev-parse", "HEAD")
    assert not run_turn(history, update_ref_script).summary
    run_turn(history, "git commit -qam More")
    run_shell_script(repository, update_ref_script)
    assert history.undo().complete
    assert git(repository, "rev-parse", "HEAD") == head
