"""Pruning by age and by quota, also under a wrong clock."""

import contextlib
import os
import time

import pytest

from acp_server.fs.history import History, HistoryLimits
from acp_server.fs.history.history_limits import DAY
from support.turns import run_turn


@contextlib.contextmanager
def shift_clock(days):
    get_time = time.time
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: get_time() + days * DAY)
        yield


def list_numbers(history):
    return [entry.number for entry in history.entries()]


def test_clock_ahead_retains_newest_turns_in_every_workspace(root, outside, open_history):
    histories = open_history(), open_history(outside)
    for history in histories:
        run_turn(history, "touch first")
        run_turn(history, "touch second")
    with shift_clock(40):
        histories[0].prepare()
        run_turn(histories[0], "true")
    for history, directory in zip(histories, (root, outside), strict=True):
        assert history.undo().complete and history.undo().complete
        assert not {"first", "second"} & set(os.listdir(directory))


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_expired_turns_beyond_retained_count_are_deleted(outside, scratch_home, open_history, is_abandoned):
    limits = HistoryLimits(retained_turns=2)
    history = open_history(limits=limits)
    for script in ("head -c 1000000 /dev/urandom > data", "rm data", "touch a", "touch b", "true"):
        run_turn(history, script)
    with shift_clock(40):
        if is_abandoned:
            open_history(outside, limits=limits).prepare()
        else:
            run_turn(history, "true")
    assert list_numbers(history)[-3:] == [5, 4, 3]
    assert sum(file.stat().st_size for file in scratch_home.rglob("history.sqlite")) < 500_000


def test_abandoned_store_without_changes_is_emptied(outside, open_history):
    run_turn(open_history(outside), "true")
    assert History.find_workspace(outside) == str(outside)
    with shift_clock(40):
        open_history().prepare()
    assert History.find_workspace(outside) is None


def test_turns_recorded_with_clock_behind_do_not_displace_others(open_history):
    history = open_history(limits=HistoryLimits(retained_turns=1))
    for index, days in enumerate([-400, 0, -400, -400, 0]):
        with shift_clock(days):
            run_turn(history, f"touch {index}")
    assert list_numbers(history) == [5, 4, 3, 2]


def test_quota_retains_newest_turn_with_clock_ahead(root, open_history):
    run_turn(open_history(), "head -c 300000 /dev/urandom > data")
    os.utime(root / "data")  # so that the file is read again, although it exceeds the quota
    history = open_history(limits=HistoryLimits(quota_bytes=200_000))
    with shift_clock(40):
        run_turn(history, "true")
    assert history.undo().complete
    assert os.listdir(root) == []
