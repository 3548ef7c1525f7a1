"""Random turns mixed with user edits: undo and redo give the expected tree, which passes git's checks."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.fs.history import History
from support.trees import create_files, git
from support.turns import read_git_state, read_tree, turn

NAMES = st.sampled_from(["a", "b", "c d", 'é"\n', os.fsdecode(b"\xff")])
PATHS = st.lists(NAMES, min_size=1, max_size=3).map("/".join)
LINES = st.lists(st.sampled_from([b"one\n", b"two\r\n", b"three\n", b"\n", b"end", b"\0\xfe"]), max_size=9)
FILE_ACTIONS = st.one_of(
    st.tuples(st.just("write"), PATHS, LINES.map(b"".join)),
    st.tuples(st.just("directory"), PATHS),
    st.tuples(st.just("remove"), PATHS),
    st.tuples(st.just("rename"), PATHS, PATHS),
    st.tuples(st.just("link"), PATHS, PATHS | st.just("/nowhere")),
    st.tuples(st.just("chmod"), PATHS, st.sampled_from([0o700, 0o755, 0o775])),
)
GIT_COMMANDS = [
    *("add -A -- . :!mine", "commit -qm Work", "commit -qam Amended --amend", "branch other"),
    *("branch -D other", "checkout -qb side", "tag v1", "stash -q", "stash drop", "reset -q --hard"),
    *("reset -q --hard HEAD~", "clean -fdxq -e mine", "status", "pack-refs --all", "gc -q --prune=now"),
    *("reflog expire --expire=now --all", "init -q --template="),
]
GIT_ACTIONS = st.sampled_from([*(("git", command) for command in GIT_COMMANDS), ("remove", ".git")])


def remove_path(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def create_parents(root, relative):
    """Make each ancestor of `relative` a directory, replacing any other entry, and return the path."""
    path = root
    for name in relative.split("/")[:-1]:
        path /= name
        if path.is_symlink() or not path.is_dir():
            remove_path(path)
            path.mkdir()
    return root / relative


def apply_action(root, action, first, second=None):
    if action == "git":
        if (root / ".git").exists() or first.startswith("init"):
            with contextlib.suppress(subprocess.CalledProcessError):
                git(root, *first.split())
        return
    path = create_parents(root, first)
    if action == "chmod":
        if path.exists() and not path.is_symlink():
            path.chmod(second)
    elif action == "rename":
        with contextlib.suppress(OSError):
            path.rename(create_parents(root, second))
    elif action == "write":
        if path.is_symlink() or path.is_dir():
            remove_path(path)
        path.write_bytes(second)
    else:
        remove_path(path)
        if action == "directory":
            path.mkdir()
        elif action == "link":
            path.symlink_to(second)


@contextlib.contextmanager
def create_workspace(watch=True):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "workspace").resolve()
        create_files(root, {"a/a": "one\n", "a/b/a": "two\n", "b": "three\n"})
        with contextlib.closing(History(root, stores_directory=f"{scratch}/stores", watch=watch)) as history:
            yield root, history


def read_state(root):
    return read_tree(root, skip=(".git", "mine")), read_git_state(root)


def check_undo_and_redo(root, history, turns):
    """Check undo and redo of `turns`.

    Between all steps the user edits other files, which must be preserved.
    """
    user_directory = root / "mine"
    user_directory.mkdir()

    def make_user_edit():
        before = len(os.listdir(user_directory))
        assert all((user_directory / str(number)).read_text() == f"{number}\n" for number in range(before))
        (user_directory / str(before)).write_text(f"{before}\n")

    steps = []
    for actions in turns:
        make_user_edit()
        before = read_state(root)
        with turn(history) as entry:
            for action in actions:
                apply_action(root, *action)
        after = read_state(root)
        assert entry.summary or before == after
        if entry.summary:
            steps.append((before, after))
    for before, _ in reversed(steps):
        make_user_edit()
        assert history.undo().complete
        assert read_state(root) == before
    for _, after in steps:
        make_user_edit()
        assert history.redo().complete
        assert read_state(root) == after
    make_user_edit()
    assert len(os.listdir(user_directory)) == len(turns) + 2 * len(steps) + 1


@settings(max_examples=30)
@given(st.lists(st.lists(FILE_ACTIONS, min_size=1, max_size=6), min_size=1, max_size=4), st.booleans())
def test_undo_and_redo_reproduce_file_changes(turns, watch):
    with create_workspace(watch) as (root, history):
        check_undo_and_redo(root, history, turns)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.lists(FILE_ACTIONS, max_size=3), st.lists(GIT_ACTIONS, max_size=5)),
        min_size=2,
        max_size=3,
    )
)
def test_undo_and_redo_reproduce_git_commands(turns):
    with create_workspace() as (root, history):
        git(root, "init", "-q", "--template=")
        for command in ("add -A", "commit -qm First", "commit -qm Second --allow-empty"):
            git(root, *command.split())
        check_undo_and_redo(root, history, [edits + commands for edits, commands in turns])


@settings(max_examples=50)
@given(st.lists(FILE_ACTIONS, min_size=1, max_size=5), st.lists(FILE_ACTIONS, max_size=5), st.booleans())
def test_user_edits_to_same_paths_are_never_lost(agent_actions, user_actions, force):
    with create_workspace() as (root, history):
        before = read_tree(root)
        with turn(history) as entry:
            for action in agent_actions:
                apply_action(root, *action)
        after = read_tree(root)
        for action in user_actions:
            apply_action(root, *action)
        edited = read_tree(root)
        outcome = history.undo(entry.number, force=force)
        undone = read_tree(root)
        if force:
            assert outcome.complete
            for path in before:
                assert before[path] == after.get(path) or undone[path][1] == before[path][1]
        else:
            for path in edited:
                if edited[path] != after.get(path) and before.get(path) == after.get(path):
                    assert undone[path] == edited[path]
        if outcome.number:
            assert history.redo().complete
        assert read_tree(root) == edited


@settings(max_examples=30)
@given(st.lists(FILE_ACTIONS, max_size=4), st.lists(FILE_ACTIONS, min_size=1, max_size=6))
def test_git_applies_the_patch(setup, actions):
    def read_git_visible_tree(directory):
        files = {path: value for path, value in read_tree(directory).items() if value[1] is not None}
        return {path: (mode & 0o170100, content) for path, (mode, content) in files.items()}

    with create_workspace() as (root, history):
        for action in setup:
            apply_action(root, *action)
        copy = shutil.copytree(root, root.with_name("copy"), symlinks=True)
        for directory, _, _ in os.walk(copy, topdown=False):  # git does not track empty directories
            with contextlib.suppress(OSError):
                os.rmdir(directory)
        copy.mkdir(exist_ok=True)
        with turn(history) as entry:
            for action in actions:
                apply_action(root, *action)
        root.with_name("patch").write_bytes(b"".join(history.diff(entry.number)))
        git(copy, "apply", "--allow-empty", "../patch")
        assert read_git_visible_tree(copy) == read_git_visible_tree(root)
