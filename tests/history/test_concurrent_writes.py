"""A file that changes while a snapshot reads it is captured in a consistent state, or not restored."""

import contextlib
import itertools
import os
import sqlite3
import subprocess
import sys

import pytest

from acp_server.fs.history import disk, stable_read
from acp_server.fs.history.objects import CHUNK_BYTES
from support.peers import COMMAND
from support.turns import get_skipped_paths, run_turn, turn

WRITER = """
import sqlite3, sys, time
sql = sqlite3.connect("app.db", timeout=0, isolation_level=None)
sql.execute("PRAGMA synchronous = OFF")
sql.execute(f"PRAGMA journal_mode = {sys.argv[1]}")
print(flush=True)
while True:
    sql.execute("UPDATE accounts SET version = version + 1, data = randomblob(4000) WHERE id % 100 = 0")
    time.sleep(float(sys.argv[2]))"""


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setattr(stable_read, "_FILE_TIMEOUT_SECONDS", 0.05)


@contextlib.contextmanager
def rewrite_during_reads(path, rewrite_count):
    """Overwrite the whole file, in place, after each of the first `rewrite_count` partial reads."""
    read_chunks, read_small, versions = disk.read_chunks, disk.read_small, itertools.count(1)

    def rewrite():
        if (version := next(versions)) <= rewrite_count:
            with open(path, "r+b") as file:
                file.write(bytes([version % 256]) * path.stat().st_size)

    def read_chunks_and_rewrite(fd, size):
        for chunk in read_chunks(fd, size):
            yield chunk
            rewrite()

    def read_small_and_rewrite(fd, size):
        data = read_small(fd, size // 2)
        rewrite()
        return data + read_small(fd, size - len(data))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "read_chunks", read_chunks_and_rewrite)
        patch.setattr(disk, "read_small", read_small_and_rewrite)
        yield


def create_database(root):
    with contextlib.closing(sqlite3.connect(root / "app.db")) as sql, sql:
        sql.execute("CREATE TABLE accounts (id INTEGER PRIMARY KEY, version, data)")
        sql.executemany("INSERT INTO accounts VALUES (?, 0, randomblob(4000))", zip(range(600)))


def read_versions(root):
    with contextlib.closing(sqlite3.connect(root / "app.db")) as sql:
        assert sql.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return [row[0] for row in sql.execute("SELECT DISTINCT version FROM accounts WHERE id % 100 = 0")]


@pytest.mark.parametrize("size", [100, 2 * CHUNK_BYTES])
def test_file_is_read_again_after_concurrent_write(root, history, size):
    (root / "data").write_bytes(bytes(size))
    with rewrite_during_reads(root / "data", 1):
        open_turn = history.begin()
    (root / "data").unlink()
    history.end(open_turn)
    assert history.undo().complete
    assert (root / "data").read_bytes() == b"\1" * size


@pytest.mark.parametrize("size", [100, 2 * CHUNK_BYTES])
def test_file_that_keeps_changing_is_not_restored(root, history, size):
    (root / "data").write_bytes(bytes(size))
    with rewrite_during_reads(root / "data", sys.maxsize):
        open_turn = history.begin()
    (root / "data").write_text("after")
    history.end(open_turn)
    result = subprocess.run([*COMMAND, "undo", "--force"], cwd=root, capture_output=True, text=True)
    assert result.returncode == 1
    assert "it changed while it was read" in result.stdout
    assert (root / "data").read_text() == "after"


def test_file_that_is_changing_is_not_replaced_so_redo_is_consistent(root, history):
    (root / "data").write_text("before")
    run_turn(history, "echo after > data")
    with rewrite_during_reads(root / "data", sys.maxsize):
        (root / "data").write_text("later")
        assert get_skipped_paths(history.undo(force=True)) == {"data": "in_use"}
    current = (root / "data").read_bytes()
    assert history.undo(force=True).complete
    assert (root / "data").read_text() == "before"
    assert history.redo().complete
    assert (root / "data").read_bytes() == current


def test_database_and_journal_are_from_the_same_instant(root, history, monkeypatch):
    create_database(root)
    open_file = disk.open_file
    with contextlib.closing(sqlite3.connect(root / "app.db", isolation_level=None)) as sql:
        # With so small a cache, the transaction writes a part of its pages before the commit.
        sql.executescript("PRAGMA cache_size = 5; BEGIN; UPDATE accounts SET version = 5 WHERE id < 300")

        def commit_before_journal_is_read(name, parent_fd):
            if name == "app.db-journal" and sql.in_transaction:
                sql.execute("UPDATE accounts SET version = 5")
                sql.execute("COMMIT")
            return open_file(name, parent_fd)

        monkeypatch.setattr(disk, "open_file", commit_before_journal_is_read)
        open_turn = history.begin()
    (root / "app.db").unlink()
    history.end(open_turn)
    assert history.undo().complete
    assert read_versions(root) == [5]


@pytest.mark.parametrize(("journal_mode", "delay_seconds"), [("DELETE", 0), ("DELETE", 0.02), ("WAL", 0.002)])
def test_database_under_live_writer_is_never_corrupt(root, history, journal_mode, delay_seconds):
    create_database(root)
    command, numbers = [sys.executable, "-c", WRITER, journal_mode, str(delay_seconds)], []
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            for index in range(3):
                with turn(history) as entry:
                    (root / f"file{index}").touch()
                numbers.append(entry.number)
            assert writer.poll() is None  # the writer never got SQLITE_BUSY
        finally:
            writer.kill()
    for number in reversed(numbers):
        outcome = history.undo(number, force=True)
        assert outcome.complete or {skipped.detail for skipped in outcome.skipped} == {"unstable"}
        assert len(read_versions(root)) == 1
    assert not [name for name in os.listdir(root) if name.startswith("file")]


LEASE_HOLDER = """
import fcntl, os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
fcntl.fcntl(os.open("index", os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print(flush=True)
signal.sigwait([signal.SIGIO])  # sent when another process opens the file
"""


def test_snapshot_waits_for_a_lease(history, root):
    (root / "index").write_text("leased")
    with subprocess.Popen([sys.executable, "-c", LEASE_HOLDER], cwd=root, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        run_turn(history, "rm index")
    assert history.undo().complete and (root / "index").read_text() == "leased"
