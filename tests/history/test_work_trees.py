"""Workspaces with an outside git directory, and concurrent changes in other worktrees."""

import pytest

from acp_server.fs.history import History, HistoryLimits
from support.trees import create_files, git
from support.turns import get_changes, read_git_state, read_tree, run_shell_script, run_turn, turn

COMMIT = "echo $$ >> mine; git add mine; git commit -qm Mine mine"
PRUNE = "git reflog expire --expire=now --all; git gc -q --prune=now"


@pytest.fixture
def linked(repository, tmp_path):
    git(repository, "worktree", "add", "-q", "-b", "work", tmp_path / "linked")
    return tmp_path / "linked"


def read_worktree_state(directory):
    """Return the worktree's branch, commit, index and files."""
    return git(directory, "status", "--porcelain=v2", "--branch"), read_tree(directory)


@pytest.mark.parametrize(
    "script",
    [
        "git stash drop; git branch -D feature",
        f"git stash drop; git branch -D feature; {PRUNE}",
        f"{COMMIT}; git switch -c other; git tag v1; git rm -q a.txt",
        "git update-ref refs/heads/main refs/stash",
        'rm -rf "$(git rev-parse --git-common-dir)" .git',
    ],
)
def test_undo_restores_repository_damaged_from_linked_worktree(repository, linked, open_history, script):
    before = read_git_state(linked), read_git_state(repository), read_tree(linked)
    assert run_turn(open_history(linked), script).summary.repositories
    assert open_history(linked).undo().complete  # a new instance, as in the CLI, may find no git directory
    assert (read_git_state(linked), read_git_state(repository), read_tree(linked)) == before


@pytest.mark.parametrize("timing", ["during", "after"])
@pytest.mark.parametrize("agent_is_in_main", [False, True])
@pytest.mark.parametrize(
    "other_script",
    [
        COMMIT,
        f"{COMMIT}; git pack-refs --all",
        f"git switch -qc topic/one; {COMMIT}; git switch -q -",
        "old=$(git branch --show-current); git switch -qc new; git branch -D $old",
        "touch new; git add new",
    ],
)
def test_undo_retains_changes_in_other_worktree(
    repository, linked, open_history, other_script, agent_is_in_main, timing
):
    workspace, other = (repository, linked) if agent_is_in_main else (linked, repository)
    git(repository, "pack-refs", "--all")
    history, before = open_history(workspace), read_worktree_state(workspace)
    with turn(history):
        run_shell_script(workspace, "git branch -D feature; git commit -q --allow-empty -m Agent")
        run_shell_script(other, other_script if timing == "during" else "true")
    agent_state = read_worktree_state(workspace)
    run_shell_script(other, other_script if timing == "after" else "true")
    other_state, branches = (
        read_worktree_state(other),
        git(other, "branch", "--format=%(refname:short)").split(),
    )

    assert history.undo().complete
    assert (read_worktree_state(workspace), read_worktree_state(other)) == (before, other_state)
    assert git(other, "branch", "--format=%(refname:short)").split() == sorted([*branches, "feature"])
    assert history.redo().complete
    assert (read_worktree_state(workspace), read_worktree_state(other)) == (agent_state, other_state)
    git(other, "fsck", "--full")


@pytest.mark.parametrize(
    ("agent_ends_on", "worktree_name", "later_script"),
    [
        ("topic", "linked", "touch new; git add new"),
        ("topic", "linked", "git switch -q --detach; git switch -q topic; git rm -q a.txt"),
        ("work", "linked", "git switch -q topic"),
        ("work", "main", "git switch -q topic"),
        ("work", "third", "git switch -q topic"),
    ],
)
def test_undo_retains_branch_in_use_by_worktree(
    repository, linked, tmp_path, open_history, agent_ends_on, worktree_name, later_script
):
    git(repository, "worktree", "add", "-q", "--detach", tmp_path / "third")
    history, directory = (
        open_history(linked),
        repository if worktree_name == "main" else tmp_path / worktree_name,
    )
    run_turn(history, f"git switch -qc topic; git commit -q --allow-empty -m A; git switch {agent_ends_on}")
    assert history.undo(dry_run=True).complete
    run_shell_script(directory, later_script)
    other_state = read_worktree_state(directory)
    assert not history.undo().complete
    assert read_worktree_state(directory) == other_state
    assert history.undo(force=True).complete
    assert not git(repository, "branch", "--list", "topic")


def test_commit_in_main_worktree_is_external_change(repository, linked, open_history):
    history = open_history(linked)
    with turn(history) as entry:
        run_shell_script(repository, COMMIT)
    assert not entry.summary
    assert [item.kind for item in history.entries()] == ["between", "turn"]


def test_agents_in_two_worktrees_undo_independently(repository, linked, tmp_path, open_history):
    git(repository, "worktree", "add", "-q", "-b", "second", second := tmp_path / "second")
    first_history, second_history = open_history(linked), open_history(second)
    before = read_git_state(linked), read_git_state(second)
    with turn(second_history) as entry:
        run_shell_script(second, COMMIT)
        run_turn(first_history, "git commit -q --allow-empty -m First")
        assert first_history.undo().complete
        run_turn(first_history, "git commit -q --allow-empty -m Again")
    assert first_history.undo().complete
    assert not entry.overlapped and second_history.undo().complete
    assert (read_git_state(linked), read_git_state(second)) == before


def test_undo_in_bare_repository_retains_sibling_worktree(repository, tmp_path, open_history):
    git(repository, "clone", "-q", "--bare", "--template=", ".", bare := tmp_path / "bare")
    run_shell_script(
        bare,
        "git worktree add -q one main; git worktree add -q -b two two; git branch release.key; git gc -q",
    )
    history = open_history(bare / "one", limits=HistoryLimits(file_bytes=100))
    before = read_worktree_state(bare / "one")
    with turn(history) as entry:
        create_files(bare, "hooks/pre-commit")
        run_shell_script(bare / "two", COMMIT)
        other_state = read_worktree_state(bare / "two")
        run_shell_script(bare / "one", "git branch -D feature; rm -r a.txt ../objects/pack")
    assert get_changes(history) == {"a.txt": "deleted", "../hooks/pre-commit": "added"}
    assert entry.summary.auto_executed == 1
    assert history.undo().complete
    assert (read_worktree_state(bare / "one"), read_worktree_state(bare / "two")) == (before, other_state)
    git(bare, "fsck", "--full", "feature", "release.key")


def test_nested_worktree_has_separate_history(repository, open_history):
    git(repository, "worktree", "add", "-q", "-b", "work", inner := repository / ".worktrees/work")
    outer = open_history(repository)
    run_turn(open_history(inner), "touch mine")
    with turn(outer):
        create_files(repository, "theirs")
        assert History.find_workspace(inner / "src") == str(inner)
    assert History.find_workspace(inner / "src") == str(inner)
    run_turn(outer, "rm .worktrees/work/mine")
    assert History.find_workspace(inner / "src") == str(repository)


def test_undo_works_in_submodule_workspace(repository, outside, open_history):
    run_shell_script(outside, "git init -q; git add -A; git commit -qm First")
    git(repository, "submodule", "add", "-q", outside, "sub")
    history, before = open_history(repository / "sub"), read_git_state(repository / "sub")
    run_turn(history, f"{COMMIT}; git switch -qc other")
    assert history.undo().complete
    assert read_git_state(repository / "sub") == before


def test_repository_that_does_not_own_workspace_is_not_recorded(repository, linked, outside, open_history):
    (outside / ".git").write_text((linked / ".git").read_text())
    assert list(run_turn(open_history(outside), "true").before) == [str(outside)]
    assert list(run_turn(open_history(linked), "true").before) == [str(linked), f"{repository}/.git"]


def test_commit_from_subdirectory_is_reported_as_skipped(repository, open_history):
    git(repository, "pack-refs", "--all")
    history, head_before = open_history(repository / "src"), git(repository, "rev-parse", "HEAD").strip()
    run_turn(history, "touch plain")
    assert run_turn(history, "git commit -q --allow-empty -m Agent").summary.repositories
    outcome = history.undo()
    assert not outcome.complete
    assert [(item.reason, head_before[:10] in item.detail) for item in outcome.skipped] == [
        ("git_outside", True)
    ]
    assert history.undo().complete
    assert not (repository / "src/plain").exists()
