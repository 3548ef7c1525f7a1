"""One workspace's store: a SQLite file, and the lock that serializes its writers."""

import contextlib
import fcntl
import hashlib
import os
import sqlite3
from collections.abc import Iterator

from acp_server.fs.errors import FsError, quote

FORMAT_VERSION = 1

_DATABASE_NAME = "history.sqlite"
_BUSY_TIMEOUT_SECONDS = 60
_SCHEMA = f"""
PRAGMA page_size = 8192;
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE objects (digest BLOB NOT NULL UNIQUE, in_parts INTEGER NOT NULL, data BLOB NOT NULL);
CREATE INDEX objects_in_parts ON objects (in_parts) WHERE in_parts;
CREATE TABLE folders (path BLOB NOT NULL UNIQUE, signature BLOB NOT NULL, tree BLOB NOT NULL, stamps BLOB);
CREATE TABLE entries (number INTEGER PRIMARY KEY AUTOINCREMENT, state TEXT NOT NULL, details BLOB NOT NULL);
CREATE INDEX entries_by_state ON entries (state);
CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB NOT NULL);
INSERT INTO facts VALUES ('identity', randomblob(8)), ('generation', randomblob(8));
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def build_corruption_error(detail: str) -> FsError:
    return FsError(
        "io_error",
        f"The history's store is damaged: {detail}",
        "Run `acp-server history --forget` to delete it.",
    )


class Database:
    """A connection to a store. Each operation opens its own, so that threads never share one."""

    def __init__(self, path: str) -> None:
        self.sql = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS, check_same_thread=False)

    def get_metadata(self, name: str) -> bytes:
        row = self.sql.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return row[0] if row else b""

    def set_metadata(self, name: str, value: bytes) -> None:
        if self.get_metadata(name) != value:
            self.sql.execute("REPLACE INTO facts VALUES (?, ?)", (name, value))

    def commit(self) -> None:
        """Commit and begin the next transaction. Outside one, each query would lock and unlock the file."""
        self.sql.commit()
        self.sql.execute("BEGIN")

    def get_used_bytes(self) -> int:
        return (self.read_pragma("page_count") - self.read_pragma("freelist_count")) * self.read_pragma(
            "page_size"
        )

    def read_pragma(self, name: str) -> int:
        return int(self.sql.execute(f"PRAGMA {name}").fetchone()[0])


class HistoryStore:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.database_path = os.path.join(directory, _DATABASE_NAME)

    @classmethod
    def for_workspace(cls, workspace: str, stores_directory: str) -> HistoryStore:
        return cls(os.path.join(stores_directory, hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]))

    def exists(self) -> bool:
        return os.path.exists(self.database_path)

    @contextlib.contextmanager
    def open_for_reading(self) -> Iterator[Database]:
        """Open the store without locking or creating it. A missing store reads as empty."""
        with self._translate_errors(), contextlib.ExitStack() as stack:
            database = self._open_database(self.database_path if self.exists() else ":memory:", stack)
            if not database.read_pragma("user_version"):
                database = self._open_database(":memory:", stack)
                database.sql.executescript(_SCHEMA)
            yield database

    @contextlib.contextmanager
    def open_for_writing(self, *, wait: bool = True) -> Iterator[Database]:
        """Lock and open the store, blocking if `wait` is true. Commit on exit, unless the body raises."""
        with self.acquire_lock(wait=wait), contextlib.ExitStack() as stack:
            database = self._open_database(self.database_path, stack)
            # A batch of objects fits in the cache, so readers wait only while it is committed.
            database.sql.executescript(
                "PRAGMA cache_size = -24000; PRAGMA journal_mode = TRUNCATE; PRAGMA secure_delete = OFF"
            )
            if not database.read_pragma("user_version"):
                database.sql.executescript(_SCHEMA)
            database.commit()
            yield database
            database.sql.commit()

    @contextlib.contextmanager
    def acquire_lock(self, *, wait: bool = True) -> Iterator[None]:
        """Lock the store's directory. It is never removed, so every process locks the same inode."""
        with self._translate_errors():
            make_private_directory(self.directory)
            fd = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                yield
            finally:
                os.close(fd)

    def clear(self) -> None:
        """Delete the store's files without opening them, so they may be corrupt.

        The caller holds the lock.
        """
        for name in os.listdir(self.directory):
            os.unlink(os.path.join(self.directory, name))

    def _open_database(self, path: str, stack: contextlib.ExitStack) -> Database:
        database = Database(path)
        stack.callback(database.sql.close)
        if database.read_pragma("user_version") > FORMAT_VERSION:
            raise FsError(
                "io_error", "A later release of acp-server made this history", "Upgrade acp-server."
            )
        return database

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise FsError(
                "io_error",
                f"The history in {quote(self.directory)} failed: {reason}",
                "Check that its disk has free space, and that the directory is writable.",
            ) from error
        except sqlite3.DatabaseError as error:
            raise build_corruption_error(str(error)) from error


def make_private_directory(directory: str) -> None:
    """Create `directory` with mode 0700. Unlike `os.makedirs`, give new parents that mode too."""
    if not os.path.isdir(directory):
        make_private_directory(os.path.dirname(directory))
        with contextlib.suppress(FileExistsError):
            os.mkdir(directory, 0o700)
