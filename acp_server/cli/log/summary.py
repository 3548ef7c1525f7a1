"""Counts events by session, action and path, in bounded memory."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from acp_server.cli.log.events import LogEvent

_ACTION_ORDER = ("changed", "refused", "failed", "reached", "read", "listed")
_BATCH_ROWS = 5000

_SCHEMA = """
CREATE TABLE sessions (id INTEGER PRIMARY KEY, name TEXT UNIQUE);
CREATE TABLE rows (session, action, path, reason, times, last, PRIMARY KEY (session, action, path, reason))
    WITHOUT ROWID;
"""
_INSERT_SESSION = "INSERT OR IGNORE INTO sessions (name) VALUES (?)"
_UPSERT_ROW = """
INSERT INTO rows VALUES ((SELECT id FROM sessions WHERE name = ?), ?, ?, ?, ?, ?)
ON CONFLICT (session, action, path, reason)
DO UPDATE SET times = times + excluded.times, last = max(last, excluded.last)
"""
_SELECT_ROWS = """
SELECT name, action, path, reason, times, last FROM rows JOIN sessions ON id = session
ORDER BY session, action, path, last, reason
"""

_RowBatch = dict[tuple[str, str, str, str], tuple[int, float]]


class SummaryRow(NamedTuple):
    session: str
    action: str
    path: str
    reason: str
    event_count: int
    last_time: float


def summarize_events(events: Iterable[LogEvent]) -> Iterator[SummaryRow]:
    """Yield the aggregated rows, with sessions ordered by their first event."""
    # With an empty name, SQLite uses a small cache and spills to a temporary file that it deletes.
    with contextlib.closing(sqlite3.connect("")) as database:
        database.executescript(_SCHEMA)
        batch: _RowBatch = {}
        for event in events:
            key = event.session, event.action, event.path, event.reason
            event_count, last_time = batch.get(key, (0, event.time))
            batch[key] = event_count + 1, max(last_time, event.time)
            if len(batch) >= _BATCH_ROWS:
                _flush_batch(database, batch)
        _flush_batch(database, batch)
        for session, action, *rest in database.execute(_SELECT_ROWS):
            yield SummaryRow(session, _ACTION_ORDER[action], *rest)


def _flush_batch(database: sqlite3.Connection, batch: _RowBatch) -> None:
    database.executemany(_INSERT_SESSION, zip(dict.fromkeys(key[0] for key in batch)))
    database.executemany(
        _UPSERT_ROW,
        (
            (session, _ACTION_ORDER.index(action), *rest, *totals)
            for (session, action, *rest), totals in batch.items()
        ),
    )
    batch.clear()
