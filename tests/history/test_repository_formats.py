"""Undo in repositories with a split index, reftable or SHA-256."""

import pytest

from support.git_formats import FORMATS, use_current_git
from support.trees import git
from support.turns import read_git_state, run_shell_script, run_turn, turn

COMMIT = "git commit -q --allow-empty -m"


@pytest.fixture(autouse=True, params=[name for name in FORMATS if name != "default"])
def _use_format(request, monkeypatch):
    use_current_git(monkeypatch, request.param)


@pytest.fixture
def linked(repository, tmp_path):
    git(repository, "worktree", "add", "-q", "--relative-paths", "-b", "work", tmp_path / "linked")
    return tmp_path / "linked"


@pytest.mark.parametrize("is_linked", [False, True])
def test_undo_reverts_commit_after_maintenance(repository, linked, open_history, is_linked):
    workspace = linked if is_linked else repository
    history, before = open_history(workspace), read_git_state(workspace)
    run_turn(history, f"touch new; git add new; {COMMIT} Agent")
    run_shell_script(workspace, "git gc -q; touch a.txt; git status; git update-index --split-index")
    assert history.undo().complete
    assert read_git_state(workspace) == before


@pytest.mark.parametrize("script", [f"{COMMIT} User", "git stash drop stash@{1}", "git rm -q --cached a.txt"])
def test_undo_retains_later_change_by_user(repository, history, script):
    run_turn(history, f"git stash; {COMMIT} Agent")
    run_shell_script(repository, f"{script}; git update-index --split-index")
    expected = read_git_state(repository)
    assert not history.undo().complete
    assert read_git_state(repository) == expected


@pytest.mark.parametrize("is_during_turn", [False, True])
@pytest.mark.parametrize("is_linked", [False, True])
def test_undo_retains_commit_in_other_worktree(repository, linked, open_history, is_linked, is_during_turn):
    workspace, other = (linked, repository) if is_linked else (repository, linked)
    script = f"git switch -qc topic; {COMMIT} User"
    history, before = open_history(workspace), git(workspace, "reflog")
    with turn(history):
        run_shell_script(workspace, f"git branch -D feature; {COMMIT} Agent")
        run_shell_script(other, script if is_during_turn else "true")
    run_shell_script(other, "true" if is_during_turn else script)
    after = git(workspace, "reflog")
    expected = git(other, "status", "--porcelain=v2", "--branch"), git(other, "reflog")

    assert history.undo().complete
    assert git(workspace, "reflog") == before and git(workspace, "branch", "--list", "feature")
    assert (git(other, "status", "--porcelain=v2", "--branch"), git(other, "reflog")) == expected
    assert history.redo().complete
    assert git(workspace, "reflog") == after
    assert (git(other, "status", "--porcelain=v2", "--branch"), git(other, "reflog")) == expected
    git(other, "fsck", "--full")


def test_commit_in_other_worktree_is_not_attributed_to_turn(repository, linked, open_history):
    with turn(open_history(linked)) as entry:
        run_shell_script(repository, f"{COMMIT} User")
    assert not entry.summary


def test_commit_from_subdirectory_is_reported(repository, open_history):
    history, commit = open_history(repository / "src"), git(repository, "rev-parse", "HEAD")
    run_turn(history, f"{COMMIT} Agent")
    (skipped,) = history.undo().skipped
    assert f"main at {commit[:10]}" in skipped.detail
