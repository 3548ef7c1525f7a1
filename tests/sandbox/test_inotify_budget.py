"""With few inotify watches or none, the sandbox starts and enforces its rules by polling."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.peers import COMMAND
from support.sandboxes import wait_until
from support.trees import create_files

# Simulates an editor: watches the directories in argv[1], and executes the command with those watches.
HOLD_WATCHES = """
import os, sys, inotify_simple
inotify = inotify_simple.INotify(inheritable=True)
for entry in os.scandir(sys.argv[1]):
    inotify.add_watch(entry.path, inotify_simple.flags.CREATE)
os.execv(sys.argv[2], sys.argv[2:])
"""


def build_limited_command(limit_name, limit, *launcher):
    """A user namespace has its own limits, so the machine's stay unchanged."""
    script = f'echo {limit} > /proc/sys/user/max_inotify_{limit_name}; exec "$@"'
    return ["unshare", "-Ur", "sh", "-ec", script, "sh", *launcher, *COMMAND]


def count_watches(pid):
    count = 0
    for path in Path(f"/proc/{pid}/fd").iterdir():
        if path.exists() and "inotify" in str(path.readlink()):
            count += Path(f"/proc/{pid}/fdinfo/{path.name}").read_text().count("inotify wd:")
    return count


@pytest.mark.parametrize(("limit_name", "limit"), [("instances", 0), ("watches", 0), ("watches", 60)])
def test_rules_are_enforced_by_polling(sandboxed, root, user_shell, limit_name, limit):
    create_files(root, *(f"{number}/" for number in range(100)), {"99/.env": "secret"})
    user_shell("git init -q")
    host = sandboxed(command=build_limited_command(limit_name, limit))
    host.check(denied=["cat 99/.env"])
    user_shell("echo new > temporary; mv temporary 99/.env")
    wait_until(lambda: host.outcome("cat 99/.env") == "denied")
    create_files(root, {"98/.env": "secret", "97/a/b/.env": "secret"})
    wait_until(lambda: host.outcome("cat 98/.env") == host.outcome("cat 97/a/b/.env") == "denied")
    with host.turn():
        host.sh("git init -q 96/nested; git -C 96/nested config core.fsmonitor ./payload; echo a > 95/file")
    assert "fsmonitor" not in user_shell("git -C 96/nested config --list")
    assert "polled" in "".join(host.notices) and "95/file" in "".join(host.notices)


def test_all_watchers_share_half_of_the_limit(sandboxed, root):
    create_files(root, *(f"{number}/file" for number in range(150)))
    host = sandboxed(command=build_limited_command("watches", 400))
    with host.turn():
        assert 100 < count_watches(host.editor.process.pid) <= 200


def test_watches_are_released_when_another_program_holds_most(sandboxed, root, outside):
    create_files(outside, *(f"watched/{number}/" for number in range(320)))
    create_files(root, *(f"{number}/" for number in range(150)))
    launcher = [sys.executable, "-c", HOLD_WATCHES, str(outside / "watched")]
    host = sandboxed(command=build_limited_command("watches", 400, *launcher))
    with host.turn():
        assert 320 < count_watches(host.editor.process.pid) <= 360
    create_files(root, {f"{number}/.env": "secret" for number in range(0, 150, 15)})
    wait_until(lambda: host.sh("cat */.env 2>&1 | grep -c denied || true") == "10\n")


def test_run_starts_without_inotify(root):
    create_files(root, {".env": "secret"})
    command = [*build_limited_command("instances", 0), "run", "--", "sh", "-c", "! cat .env"]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
