"""Files that a running process has open or mapped, and SQLite files, which are restored as a group."""

import contextlib
import mmap
import os
import sqlite3
import subprocess
import sys
import time

import pytest

from acp_server.fs.history import HistoryLimits
from support.trees import create_files
from support.turns import get_changes, get_skipped_paths, read_tree, run_turn, turn

_APP = """
import sqlite3, sys
sql = sqlite3.connect("data/app.db", isolation_level=None)
for line in sys.stdin:
    print(sql.execute(line).fetchall(), flush=True)"""


@contextlib.contextmanager
def run_app(root):
    """Run SQLite in a subprocess, since closing any descriptor of a file drops the process's locks on it."""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", _APP], cwd=root, text=True, **pipes) as app:

        def run_query(query):
            print(query, file=app.stdin, flush=True)
            return app.stdout.readline().strip()

        yield run_query


def read_names(root):
    with run_app(root) as run_query:
        assert run_query("PRAGMA integrity_check") == "[('ok',)]"
        return run_query("SELECT group_concat(name) FROM people").strip("[(',)]")


@pytest.fixture
def database(root):
    create_files(root, "data/")
    with contextlib.closing(sqlite3.connect(root / "data/app.db")) as sql:
        sql.executescript(
            "PRAGMA journal_mode = WAL; CREATE TABLE people (name); INSERT INTO people VALUES ('first')"
        )


@pytest.mark.parametrize("watch", [True, False])
def test_writes_through_open_mapping_are_detected(root, open_history, watch):
    history = open_history(watch=watch)
    create_files(root, {"deep/file": "...."})
    history.prepare()
    with open(root / "deep/file", "r+b") as file, mmap.mmap(file.fileno(), 4) as memory:
        memory[0:1] = b"a"  # only the first write to a page updates the timestamps
        time.sleep(0.05)
        history.prepare()
        memory[1:2] = b"b"
        with turn(history):
            memory[2:3] = b"c"
        assert b"-ab..\n" in (patch := b"".join(history.diff()))
        assert b"+abc.\n" in patch
        assert get_skipped_paths(history.undo(force=True)) == {"file": "in_use"}
        last = history.begin()
        memory[3:4] = b"d"
    assert history.end(last).summary.modified == 1
    assert history.undo().complete
    assert (root / "deep/file").read_text() == "abc."


def test_database_in_use_is_skipped_until_process_exits(root, database, history):
    with run_app(root) as run_query:
        run_query("INSERT INTO people VALUES ('only in the log')")
        with turn(history):
            run_query("DELETE FROM people")
        assert get_skipped_paths(history.undo(force=True)) == {"app.db": "in_use"}
        run_query("INSERT INTO people VALUES ('later')")
    assert get_skipped_paths(history.undo()) == {"app.db": "changed_since"}
    assert read_names(root) == "later"
    assert history.undo(force=True).complete
    assert read_names(root) == "first,only in the log"


def test_reading_database_is_not_a_change(root, database, history):
    with run_app(root) as run_query:
        run_query("INSERT INTO people VALUES ('second')")
        with turn(history) as entry:
            assert read_names(root) == "first,second"
        assert get_changes(history, entry.number) == {"data/app.db-shm": "modified"}
        assert not entry.summary


def test_database_is_never_restored_under_newer_log(root, database, history):
    with turn(history), run_app(root) as run_query:
        run_query("CREATE TABLE agents (name)")
    with run_app(root) as run_query:
        run_query("INSERT INTO agents VALUES ('later')")
        run_query("SELECT 1")
        log = (root / "data/app.db-wal").read_bytes()
        saved = (root / "data/app.db").read_bytes()
    (root / "data/app.db").write_bytes(saved)  # as if the program had been killed
    (root / "data/app.db-wal").write_bytes(log)
    assert get_skipped_paths(history.undo()) == {"app.db": "changed_since"}
    assert history.undo(paths=["data/app.db"], force=True).complete
    assert os.listdir(root / "data") == ["app.db"]
    assert read_names(root) == "first"


def test_log_of_unrecorded_database_is_retained(root, open_history):
    history = open_history(limits=HistoryLimits(file_bytes=10))
    create_files(
        root, {"app.db": "far too large", "app.db-wal": "old", "notes": "text", "notes-journal": "old"}
    )
    run_turn(history, "echo checkpoint >> app.db; echo new | tee app.db-wal notes-journal")
    create_files(root, {"notes": "edited"})
    assert get_skipped_paths(history.undo(force=True)) == {"app.db": "not_recorded"}
    assert [(root / name).read_text() for name in ("app.db-wal", "notes-journal")] == ["new\n", "old"]


def test_database_deleted_while_open_is_restored(root, database, history):
    with run_app(root) as run_query:
        run_query("INSERT INTO people VALUES ('only in the log')")
        before = read_tree(root)
        run_turn(history, "rm -r data")
        assert history.undo().complete
        assert read_tree(root) == before
    assert read_names(root) == "first,only in the log"
