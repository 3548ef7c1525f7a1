"""The inotify instance that the mount watcher and the git guard share."""

import contextlib
import os
import sys

import pytest

if sys.platform != "linux":
    pytest.skip("needs inotify", allow_module_level=True)

from inotify_simple import flags

from acp_server.sandbox import shared_inotify as tree_module
from acp_server.sandbox.shared_inotify import InotifyReader, SharedInotify
from support.trees import create_files


@pytest.fixture
def tree():
    with contextlib.closing(SharedInotify()) as tree:
        yield tree


def read_event_paths(watches):
    return [
        directory and f"{os.path.basename(directory)}/{event.name}"
        for directory, event in watches.pop_events()
    ]


def test_readers_get_their_events_regardless_of_read_order(tree, root):
    create_files(root, "a/old", "b/")
    first, second = InotifyReader(tree), InotifyReader(tree)
    first.add_watch(f"{root}/a", flags.CREATE)
    first.add_watch(f"{root}/b", flags.CREATE)
    second.add_watch(f"{root}/a", flags.DELETE)
    create_files(root, "a/new", "b/new")
    (root / "a/old").unlink()
    assert read_event_paths(first) == ["a/new", "b/new"]
    assert second.wait() and read_event_paths(second) == ["a/old"]
    tree.stop_readers()
    assert not first.wait() and not second.wait()


def test_slow_reader_gets_overflow_event(tree, root, monkeypatch):
    monkeypatch.setattr(tree_module, "_MAX_PENDING_EVENTS", 2)
    fast, slow = InotifyReader(tree), InotifyReader(tree)
    for reader in (fast, slow):
        reader.add_watch(str(root), flags.CREATE)
    for name in "abcd":
        create_files(root, name)
        assert read_event_paths(fast) == [f"app/{name}"]
    assert read_event_paths(slow) == ["app/a", "app/b", None]
