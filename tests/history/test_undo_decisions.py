"""Decision tables for an undo: (before, after, current, force) -> the resulting files and skip reasons.

`before` and `after` are the files before and after the turn, and `current` the files when the undo starts.
"""

import shutil

import pytest

from acp_server.fs.history import HistoryLimits
from support.trees import create_files
from support.turns import get_skipped_paths, read_tree, run_shell_script, run_turn, turn

MAX_FILE_BYTES = 100
EITHER = (False, True)  # `force` does not affect the result
UNFORCED, FORCED = (False,), (True,)

# The states of the path `item`, as arguments for `create_files`.
STATES = {
    "absent": {},
    "original": {"item": "1\n2\n3\n4\n5\n"},
    "edited": {"item": "turn\n2\n3\n4\n5\n"},
    "conflicting": {"item": "user\n2\n3\n4\n5\n"},
    "mergeable": {"item": "turn\n2\n3\n4\nuser\n"},
    "merged": {"item": "1\n2\n3\n4\nuser\n"},
    "symlink": {"item -> target": ""},
    "directory": {"item/child": "child"},
    "extended_directory": {"item/child": "child", "item/user": "user"},
    "user_directory": {"item/user": "user"},
    "oversized": {"item": "a" * 200},
    "grown": {"item": "a" * 300},
    "displaced_oversized": {"item": "1\n2\n3\n4\n5\n", "item.acp-server-turn-1": "a" * 200},
    "displaced_grown": {"item": "1\n2\n3\n4\n5\n", "item.acp-server-turn-1": "a" * 300},
}

# before, after, current, force, expected state, expected skip reason
STATE_DECISIONS = [
    # The turn did not change the path.
    ("absent", "absent", "original", EITHER, "original", None),
    ("original", "original", "conflicting", EITHER, "conflicting", None),
    ("original", "original", "absent", EITHER, "absent", None),
    # The turn created it.
    ("absent", "edited", "edited", EITHER, "absent", None),
    ("absent", "edited", "absent", EITHER, "absent", None),
    ("absent", "edited", "conflicting", UNFORCED, "conflicting", "changed_since"),
    ("absent", "edited", "conflicting", FORCED, "absent", None),
    ("absent", "directory", "directory", EITHER, "absent", None),
    ("absent", "directory", "extended_directory", EITHER, "user_directory", None),
    # The turn modified it.
    ("original", "edited", "edited", EITHER, "original", None),
    ("original", "edited", "original", EITHER, "original", None),
    ("original", "edited", "mergeable", UNFORCED, "merged", None),
    ("original", "edited", "mergeable", FORCED, "original", None),
    ("original", "edited", "conflicting", UNFORCED, "conflicting", "changed_since"),
    ("original", "edited", "conflicting", FORCED, "original", None),
    ("original", "edited", "absent", UNFORCED, "absent", "changed_since"),
    ("original", "edited", "absent", FORCED, "original", None),
    ("original", "edited", "directory", UNFORCED, "directory", "changed_since"),
    ("original", "edited", "directory", FORCED, "original", None),
    ("directory", "extended_directory", "absent", EITHER, "absent", None),
    # The turn deleted it.
    ("original", "absent", "absent", EITHER, "original", None),
    ("original", "absent", "conflicting", UNFORCED, "conflicting", "changed_since"),
    ("original", "absent", "conflicting", FORCED, "original", None),
    ("directory", "absent", "absent", EITHER, "directory", None),
    ("directory", "absent", "user_directory", EITHER, "extended_directory", None),
    ("directory", "absent", "original", UNFORCED, "original", "changed_since"),
    ("directory", "absent", "original", FORCED, "directory", None),
    # The turn changed its type.
    ("original", "symlink", "symlink", EITHER, "original", None),
    ("symlink", "edited", "edited", EITHER, "symlink", None),
    ("directory", "symlink", "symlink", EITHER, "directory", None),
    ("original", "directory", "directory", EITHER, "original", None),
    ("original", "directory", "absent", EITHER, "original", None),
    ("original", "directory", "extended_directory", UNFORCED, "user_directory", "changed_since"),
    ("original", "directory", "extended_directory", FORCED, "original", None),
    # Unrecorded content is never deleted, and cannot be restored.
    ("absent", "oversized", "oversized", EITHER, "oversized", "stays"),
    ("oversized", "absent", "absent", EITHER, "absent", "not_recorded"),
    ("oversized", "edited", "edited", EITHER, "edited", "not_recorded"),
    ("original", "oversized", "absent", EITHER, "original", None),
    ("original", "oversized", "oversized", EITHER, "displaced_oversized", "displaced"),
    ("original", "oversized", "grown", UNFORCED, "grown", "in_the_way"),
    ("original", "oversized", "grown", FORCED, "displaced_grown", "displaced"),
]

CREATE_OVERSIZED = "printf %200s > a"
CREATE_TRANSCRIPT = "mkdir -p .agent-shell/transcripts; echo 1 > .agent-shell/transcripts/a.md"
TRANSCRIPT = ".agent-shell/transcripts/a.md"

# Shell scripts that produce before, after and current; a path; its expected content, or None if absent.
# `force` affects none of these.
PATH_DECISIONS = {
    "unrecorded file is moved back": (CREATE_OVERSIZED, "mv a b", "", "a", " " * 200),
    "move source is removed": (CREATE_OVERSIZED, "mv a b", "", "b", None),
    "move back replaces new file": (CREATE_OVERSIZED, "mv a b; echo 1 > a", "", "a", " " * 200),
    "user has already moved it back": (CREATE_OVERSIZED, "mv a b", "mv b a", "a", " " * 200),
    "renamed hidden file is restored": ("echo 1 > key.pem", "mv key.pem b", "", "key.pem", "1\n"),
    "editor lock is not restored": ("ln -s user .#a", "rm .#a", "", ".#a", None),
    "file named like a lock is restored": ("echo 1 > .#a", "rm .#a", "", ".#a", "1\n"),
    "appended transcript is retained": (
        CREATE_TRANSCRIPT,
        f"echo 2 >> {TRANSCRIPT}",
        "",
        TRANSCRIPT,
        "1\n2\n",
    ),
    "truncated transcript is restored": (CREATE_TRANSCRIPT, f": > {TRANSCRIPT}", "", TRANSCRIPT, "1\n"),
}

CREATE_GIT_DIRECTORY = "mkdir -p .git/refs/heads .git/objects/ab; echo ref: refs/heads/main > .git/HEAD"
ADD_BRANCH = f"echo {'a' * 40} > refs/heads/turn"
ADD_USER_BRANCH = f"echo {'b' * 40} > refs/heads/user"

# The same within `.git`, with `force` before the path.
GIT_DECISIONS = {
    "stale lock is removed": ("", f"{ADD_BRANCH}; : > a.lock", "", EITHER, "a.lock", None),
    "lock in untouched repository is retained": ("", ": > a.lock", "", EITHER, "a.lock", ""),
    "later lock is retained": ("", ADD_BRANCH, ": > a.lock", EITHER, "a.lock", ""),
    "lock is not restored": (": > a.lock", f"{ADD_BRANCH}; rm a.lock", "", EITHER, "a.lock", None),
    "new object is retained": ("", f"{ADD_BRANCH}; : > objects/ab/c", "", EITHER, "objects/ab/c", ""),
    "deleted object is restored": (": > objects/ab/c", "rm objects/ab/c", "", EITHER, "objects/ab/c", ""),
    "new ref is removed": ("", ADD_BRANCH, "", EITHER, "refs/heads/turn", None),
    "later ref retains state": (
        "",
        ADD_BRANCH,
        ADD_USER_BRANCH,
        UNFORCED,
        "refs/heads/turn",
        "a" * 40 + "\n",
    ),
    "force removes later ref": ("", ADD_BRANCH, ADD_USER_BRANCH, FORCED, "refs/heads/user", None),
    "config is restored": ("echo 1 > config", "echo 2 > config", "", EITHER, "config", "1\n"),
}


@pytest.fixture
def history(open_history):
    return open_history(limits=HistoryLimits(file_bytes=MAX_FILE_BYTES))


def change_state(root, source_state, target_state):
    if source_state == target_state:
        return  # rewriting an unrecorded file would count as a change
    path = root / "item"
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    create_files(root, STATES[target_state])


def read_optional_file(path):
    return path.read_text() if path.exists(follow_symlinks=False) else None


@pytest.mark.parametrize(
    ("before", "after", "current", "force", "expected_state", "expected_reason"),
    [(*row[:3], force, *row[4:]) for row in STATE_DECISIONS for force in row[3]],
)
def test_undo_decides_by_state(
    root, tmp_path, history, before, after, current, force, expected_state, expected_reason
):
    change_state(root, "absent", before)
    with turn(history) as entry:
        change_state(root, before, after)
        create_files(root, "unrelated")  # every turn has a change to revert
    change_state(root, after, current)
    result = history.undo(entry.number, force=force)
    create_files(tmp_path, "expected/")
    create_files(tmp_path / "expected", STATES[expected_state])
    assert read_tree(root) == read_tree(tmp_path / "expected")
    assert [skipped.reason for skipped in result.skipped] == ([expected_reason] if expected_reason else [])


@pytest.mark.parametrize("force", EITHER)
@pytest.mark.parametrize("case", PATH_DECISIONS)
def test_undo_decides_for_moves_and_editor_files(root, history, case, force):
    before, after, current, path, expected_content = PATH_DECISIONS[case]
    run_shell_script(root, before)
    run_turn(history, f"{after}; : > unrelated")
    run_shell_script(root, current)
    assert get_skipped_paths(history.undo(force=force)) == {}
    assert read_optional_file(root / path) == expected_content


@pytest.mark.parametrize(
    ("case", "force"), [(case, force) for case, row in GIT_DECISIONS.items() for force in row[3]]
)
def test_undo_decides_by_git_role(root, history, case, force):
    before, after, current, _, path, expected_content = GIT_DECISIONS[case]
    run_shell_script(root, f"{CREATE_GIT_DIRECTORY}; cd .git; {before}")
    run_turn(history, f": > unrelated; cd .git; {after}")
    run_shell_script(root / ".git", current)
    assert get_skipped_paths(history.undo(force=force)) == {}
    assert read_optional_file(root / ".git" / path) == expected_content


@pytest.mark.parametrize("force", EITHER)
def test_undo_reverts_only_selected_paths(root, history, force):
    run_turn(history, "mkdir directory; touch directory/selected directory/sibling other")
    history.undo(paths=[root / "directory/selected"], force=force)
    assert set(read_tree(root)) == {"directory", "directory/sibling", "other"}
