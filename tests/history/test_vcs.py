"""The metadata of Jujutsu, Mercurial and others is restored as a whole, or not at all."""

import os
import random
import subprocess

import pytest

from acp_server.fs import FsError
from acp_server.fs.history import HistoryLimits, restore, vcs
from acp_server.session.history import report
from support.programs import require_program
from support.trees import create_files
from support.turns import get_changes, get_skipped_paths, read_tree, run_shell_script, run_turn, turn

# The program, and scripts that create a repository, commit, and verify it.
SYSTEMS = {
    "jj": ("jj", "jj git init --no-colocate; jj commit -m 0", "jj commit -m 1", "jj log; jj op log"),
    "colocated jj": (
        "jj",
        "jj git init --colocate; jj commit -m 0",
        "jj commit -m 1",
        "jj log; jj op log; git fsck",
    ),
    "hg": ("hg", "hg init", "hg commit -Am 1", "hg verify"),
}


@pytest.fixture
def create_repository(root, monkeypatch):
    def create_repository(system):
        program, init_script, commit_script, verify_script = SYSTEMS[system]
        monkeypatch.setenv("PATH", os.path.dirname(require_program(program)), prepend=os.pathsep)
        for name, value in {"JJ_USER": "A", "JJ_EMAIL": "a@example.com", "HGUSER": "A"}.items():
            monkeypatch.setenv(name, value)
        create_files(root, {"a": "old\n"})
        run_shell_script(root, init_script)
        return commit_script, verify_script

    return create_repository


def read_metadata(root):
    return {path: value for path, value in read_tree(root).items() if path.startswith((".jj", ".hg"))}


@pytest.mark.parametrize("system", SYSTEMS)
def test_metadata_is_restored_or_skipped_as_one_group(root, open_history, create_repository, system):
    commit_script, verify_script = create_repository(system)
    history = open_history(record_hidden=False)
    before = read_tree(root)
    run_turn(
        history, f"echo new > a; mkdir node_modules; touch node_modules/x; {commit_script}; rm -r node_*"
    )
    assert get_changes(history) == {"a": "modified"}
    assert history.undo().complete
    assert read_tree(root) == before
    assert history.redo().complete

    run_shell_script(root, f"echo user > b; {commit_script}")
    metadata = read_metadata(root)
    assert not history.undo().complete
    assert (root / "a").read_text() == "old\n"
    assert read_metadata(root) == metadata
    run_shell_script(root, verify_script)

    assert history.undo(force=True).complete
    (root / "b").unlink()
    assert read_tree(root) == before
    run_shell_script(root, verify_script)


@pytest.mark.parametrize("system", ["jj", "colocated jj"])
def test_jj_log_works_after_status_diff_and_undo(root, history, create_repository, system):
    _, verify_script = create_repository(system)
    run_turn(history, "echo new > a; jj status; echo newer > a")
    run_shell_script(root, "jj diff")
    assert get_skipped_paths(history.undo()) == {".jj": "changed_since"}
    assert (root / "a").read_text() == "old\n"
    run_shell_script(root, verify_script)


@pytest.mark.parametrize("system", SYSTEMS)
def test_read_only_commands_are_not_changes(root, history, create_repository, system):
    commit_script, verify_script = create_repository(system)
    program = SYSTEMS[system][0]
    read_script = f"touch -d 2020-01-01 a; {program} status; {program} log"
    run_turn(history, f"echo new > a; {commit_script}")
    metadata = read_metadata(root)
    assert not run_turn(history, read_script).summary
    assert read_metadata(root) != metadata
    assert history.undo().complete
    assert (root / "a").read_text() == "old\n"
    run_shell_script(root, read_script)
    assert history.redo().complete
    run_shell_script(root, verify_script)


@pytest.mark.parametrize(("system", "script"), [("hg", "hg forget a"), ("jj", "jj sparse set --add b")])
def test_working_copy_state_is_a_change(root, history, create_repository, system, script):
    commit_script, _ = create_repository(system)
    run_turn(history, f"echo new > a; {commit_script}")
    run_shell_script(root, script)
    assert get_skipped_paths(history.undo()) == {f".{system}": "changed_since"}


@pytest.mark.parametrize("path", [".hg/dirstate", ".jj/working_copy/tree_state"])
def test_malformed_working_copy_state_is_restored(root, history, path):
    generator = random.Random(0)
    create_files(root, {path: ""})
    for size in (1, 7, 39, 45, 70):
        with turn(history):
            (root / path).write_bytes(generator.randbytes(size))
        assert history.undo().complete
        assert (root / path).read_bytes() == b""


def test_jj_is_skipped_if_colocated_git_is_skipped(root, history, create_repository):
    commit_script, verify_script = create_repository("colocated jj")
    run_turn(history, f"echo new > a; {commit_script}")
    run_shell_script(root, "git branch user")
    metadata = read_metadata(root)
    assert get_skipped_paths(history.undo()) == {".jj": "inseparable"}
    assert read_metadata(root) == metadata
    run_shell_script(root, verify_script)


def test_git_is_skipped_if_colocated_metadata_is_skipped(repository, history):
    create_files(repository, ".jj/head")
    run_turn(history, "git commit -qm More; echo 1 > .jj/head")
    create_files(repository, ".jj/user")
    command = ["git", "rev-parse", "HEAD"]
    head = subprocess.check_output(command, cwd=repository)
    assert not history.undo(paths=[".git"]).complete
    assert subprocess.check_output(command, cwd=repository) == head
    assert history.undo(paths=[".git"], force=True).complete
    assert subprocess.check_output(command, cwd=repository) != head
    assert os.listdir(repository / ".jj") == ["head"]


@pytest.mark.parametrize("name", sorted(vcs.DIRECTORY_NAMES))
def test_path_inside_metadata_is_rejected(root, history, name):
    create_files(root, {f"{name}/head": "0"})
    before = read_tree(root)
    run_turn(history, f"echo 1 > {name}/head; touch {name}/operation")
    with pytest.raises(FsError, match="as a whole"):
        history.undo(paths=[f"{name}/head"])
    assert history.undo(paths=[name]).complete
    assert read_tree(root) == before


@pytest.mark.parametrize(
    "script", ["rm -r project", "mv project moved", "rm -r project/.hg; touch project/.hg"]
)
def test_deleted_metadata_is_restored_and_deleted_again(root, history, script):
    create_files(root, {"project/.hg/store/data/a.i": "0", "project/a": "a"})
    before = read_tree(root)
    run_turn(history, script)
    after = read_tree(root)
    assert history.undo().complete
    assert read_tree(root) == before
    assert history.redo().complete
    assert read_tree(root) == after


def test_fossil_checkout_and_repository_are_restored_together(root, history):
    create_files(root, {".fslckout": "0", "project.fossil": "0"})
    before = read_tree(root)
    run_turn(history, "echo 1 | tee .fslckout project.fossil")
    create_files(root, {".fslckout": "2"})
    assert get_skipped_paths(history.undo()) == {
        ".fslckout": "changed_since",
        "project.fossil": "inseparable",
    }
    assert history.undo(force=True).complete
    assert read_tree(root) == before


def test_metadata_with_unrecorded_file_is_skipped_entirely(root, open_history):
    create_files(root, {".hg/large": "x" * 100, ".hg/head": "0"})
    history = open_history(limits=HistoryLimits(file_bytes=10, git_file_bytes=10))
    run_turn(history, "echo 1 | tee .hg/large .hg/head")
    after = read_tree(root)
    assert get_skipped_paths(history.undo(force=True)) == {"large": "not_recorded", ".hg": "inseparable"}
    assert read_tree(root) == after


def test_failed_write_changes_no_metadata(root, history, monkeypatch):
    create_files(root, {".hg/a": "first", ".hg/b": "second"})
    before = read_tree(root)
    run_turn(history, "echo 1 | tee .hg/a .hg/b .hg/c")
    after, write_all = read_tree(root), restore.write_all

    def write_or_fail(fd, data):
        if data == b"second":
            raise OSError(28, "No space left on device")
        write_all(fd, data)

    with monkeypatch.context() as patch:
        patch.setattr(restore, "write_all", write_or_fail)
        assert not history.undo().complete
    assert read_tree(root) == after
    assert history.undo().complete
    assert read_tree(root) == before


def test_changed_config_file_is_listed(root, history):
    create_files(root, ".hg/hgrc", ".hg/dirstate")
    run_turn(history, "echo '[hooks]' | tee .hg/hgrc .hg/dirstate")
    assert get_changes(history) == {".hg/hgrc": "modified"}
    labels = [label for _, label in report.list_counts(history.entries()[0].summary)]
    assert labels == ["1 modified", "repository"]
