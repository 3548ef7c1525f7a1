"""SIGKILL during a snapshot or an undo loses no data: the next undo restores everything."""

import collections
import contextlib
import os
import random
import select
import signal
import sqlite3
import time

from bench_suite.measure import check_equal

from acp_server.fs.history import History, HistoryLimits
from support.trees import create_files
from support.turns import read_git_state, read_tree, run_shell_script

_PHASES = ("the pre-turn snapshot", "the post-turn snapshot", "an undo")
_MAX_ATTEMPTS_PER_KILL = 20  # a kill after the operation has finished is not counted
# Small enough that kills often interrupt pruning too.
_LIMITS = HistoryLimits(quota_bytes=1_500_000)
_DESTRUCTIVE_SCRIPTS = (
    "git reset -q --hard; git clean -fdxq; rm -rf .git part1",
    "git add -A; git commit -qm More; git branch -D feature; git reflog expire --expire=now --all; "
    "git gc -q --prune=now; rm -r part2; echo file > part2",
    "sed -i s/^/changed/ part*/*; mv part0 moved; rm notes; mkdir notes; "
    "ln -s ../moved notes/link; chmod 700 part3",
)


def run(lab):
    target_kill_count = 15 if lab.quick else 300
    trial = _HistoryKillTrial(lab)
    kills = collections.Counter()
    for _ in range(target_kill_count * _MAX_ATTEMPTS_PER_KILL):
        phase = min(_PHASES, key=kills.__getitem__)
        kills[phase] += trial.run_round(phase, trial.rng.choice(_DESTRUCTIVE_SCRIPTS))
        if kills.total() == target_kill_count:
            break
    check_equal(kills.total(), target_kill_count, "kills that landed inside a snapshot or an undo")
    check_equal(trial.partial_undo_count > 0 or lab.quick, True, "whether any kill caused a partial undo")
    with contextlib.closing(sqlite3.connect(next(trial.stores.rglob("*.sqlite")))) as store:
        check_equal(
            store.execute("PRAGMA integrity_check").fetchall(), [("ok",)], "SQLite's check of the store"
        )
    distribution = ", ".join(f"{count} in {phase}" for phase, count in kills.items())
    summary = f"{trial.partial_undo_count} partial undos, 0 files lost or torn, `git fsck` clean"
    return f"{target_kill_count} kills, {distribution}: {summary}"


class _HistoryKillTrial:
    def __init__(self, lab):
        self.root, self.stores = lab.workspace, lab.temporary_directory / "stores"
        self.rng, self.partial_undo_count = random.Random(0), 0
        self._phase_seconds = {}
        os.environ.update(HOME=str(lab.temporary_directory / "home"), GIT_CONFIG_NOSYSTEM="1")
        self._write_user_files()
        run_shell_script(self.root, "git init -q --template=; git config gc.auto 0")
        run_shell_script(self.root, "git add part*; git commit -qm First; git branch feature")

    def run_round(self, phase, script):
        """Run `script` in a turn, with a kill during `phase`. Return whether the kill interrupted it."""
        self._write_user_files()
        if self.rng.random() < 0.1:  # undo deletes no git objects, so packs would accumulate
            run_shell_script(self.root, "git gc -q --prune=now")
        before = self._capture_state()
        with contextlib.closing(self._open_history()) as history:
            if phase == _PHASES[1]:
                killed = self._kill_during(
                    phase, lambda child: _begin_turn_and_run(child, script), History.end
                )
            else:
                killed = phase == _PHASES[0] and self._kill_during(
                    phase, lambda _: None, lambda child, _: child.begin()
                )
                check_equal(self._capture_state(), before, "the tree after a snapshot")
                history.end(_begin_turn_and_run(history, script))
            after, number = self._capture_state(), history.entries(1)[0].number
            if phase == _PHASES[2]:
                killed = self._kill_during(phase, lambda _: None, lambda child, _: child.undo())
                self._check_no_torn_files(before[0], after[0])
            if not next(entry for entry in history.entries(5) if entry.number == number).undone:
                check_equal(
                    history.undo().complete, True, f"whether the undo after a kill in {phase} was complete"
                )
            check_equal(self._capture_state(), before, f"the tree after a kill in {phase}")
            if phase == _PHASES[2]:
                check_equal(
                    (history.redo().complete, self._capture_state()), (True, after), "the tree after a redo"
                )
                check_equal(
                    (history.undo().complete, self._capture_state()),
                    (True, before),
                    "the tree after another undo",
                )
        return killed

    def _open_history(self):
        return History(self.root, stores_directory=self.stores, limits=_LIMITS)

    def _capture_state(self):
        return read_tree(self.root), read_git_state(self.root)

    def _write_user_files(self):
        """Write uncommitted user changes, which only the history can restore."""
        names = [*(f"part{number % 4}/file{number}" for number in range(40)), "notes"]
        create_files(self.root, {name: self.rng.randbytes(1000).hex() + "\n" for name in names})

    def _check_no_torn_files(self, before, after):
        current = {path: value for path, value in read_tree(self.root).items() if not path.endswith(".tmp")}
        for path, (_, content) in current.items():
            versions = [state[path][1] for state in (before, after) if path in state]
            check_equal(content in versions, True, f"whether {path} is whole")
        self.partial_undo_count += current not in (before, after)

    def _kill_during(self, phase, prepare, operation):
        read_fd, write_fd = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                prepared = prepare(history := self._open_history())
                os.write(write_fd, b"b")
                operation(history, prepared)
                os.write(write_fd, b"e")
                signal.pause()
            finally:
                os._exit(1)
        os.close(write_fd)
        with open(read_fd, "rb", 0) as pipe:
            start_marker, start_time = pipe.read(1), time.monotonic()
            if phase not in self._phase_seconds:  # let the first run finish, to measure its duration
                select.select([pipe], [], [])
                self._phase_seconds[phase] = time.monotonic() - start_time
            time.sleep(self._phase_seconds[phase] * self.rng.random())
            os.kill(pid, signal.SIGKILL)
            check_equal(
                (start_marker, os.waitpid(pid, 0)[1]), (b"b", signal.SIGKILL), f"how {phase} began and ended"
            )
            was_interrupted = pipe.read() == b""
        # Adapt the delay so that about one kill in five is late and the others are spread over the operation.
        self._phase_seconds[phase] *= 1.05 if was_interrupted else 0.82
        return was_interrupted


def _begin_turn_and_run(history, script):
    turn = history.begin()
    check_equal(turn.failure, None, "the snapshot's failure")
    run_shell_script(history.root, script)
    return turn
