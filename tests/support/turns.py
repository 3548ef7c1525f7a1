"""Turns for the history's tests, and a tree reader that shares no code with the history."""

import contextlib
import os
import stat
import subprocess

from support.trees import git

IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "A"), ("EMAIL", "a@example.com"))
}


def run_shell_script(directory, script):
    subprocess.run(
        ["sh", "-ec", script], cwd=directory, check=True, env=os.environ | IDENTITY, capture_output=True
    )


@contextlib.contextmanager
def turn(history, **metadata):
    open_turn = history.begin(**metadata)
    assert open_turn.failure is None
    try:
        yield open_turn.entry
    finally:
        history.end(open_turn)


def run_turn(history, script, **metadata):
    with turn(history, **metadata) as entry:
        run_shell_script(history.root, script)
    return entry


def get_changes(history, number=None):
    with history.comparing(number) as comparison:
        return {
            os.path.relpath(change.path, history.root): change.kind
            for change in comparison.iter_file_changes()
        }


def get_skipped_paths(outcome):
    return {os.path.basename(skipped.path): skipped.reason for skipped in outcome.skipped}


def read_tree(directory, skip=(".git",)):
    """Map each path to its mode and its content or symlink target."""
    entries = {}
    for entry in os.scandir(directory):
        mode = entry.stat(follow_symlinks=False).st_mode
        if entry.name in skip:
            continue
        if stat.S_ISDIR(mode):
            entries[entry.name] = mode, None
            entries |= {f"{entry.name}/{path}": value for path, value in read_tree(entry.path, skip).items()}
        elif stat.S_ISREG(mode):
            with open(entry.path, "rb") as file:
                entries[entry.name] = mode, file.read()
        else:
            entries[entry.name] = mode, os.readlink(entry.path) if stat.S_ISLNK(mode) else None
    return entries


def read_git_state(directory):
    """Return the refs, index, stashes and branch that git reports, after `git fsck` has passed."""
    if not os.path.exists(f"{directory}/.git"):
        return None
    git(directory, "fsck", "--full")
    queries = (
        ["for-each-ref"],
        ["ls-files", "--stage"],
        ["stash", "list", "--format=%H"],
        ["branch", "--show-current"],
    )
    return [git(directory, *query) for query in queries]
