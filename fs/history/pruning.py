"""Prunes stores to enforce the quota and the maximum age."""

import contextlib
import itertools
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from acp_server.fs.errors import FsError
from acp_server.fs.history.entries import HistoryEntry, Journal
from acp_server.fs.history.history_limits import HistoryLimits
from acp_server.fs.history.objects import BlobStore
from acp_server.fs.history.store import Database, HistoryStore
from acp_server.fs.history.trees import TreeNode, TreeStore, is_directory

if TYPE_CHECKING:
    from acp_server.fs.history.timeline import Timeline

# Pruning reads every stored directory. To run rarely, it starts after a margin and frees more than required.
_AGE_MARGIN_FACTOR = 1.03
_QUOTA_SHARE = 0.8
_KEY_BYTES = 12


def prune_if_due(database: Database, limits: HistoryLimits) -> None:
    """Delete the oldest entries. Entries are ordered by number, which a clock change does not affect."""
    journal = Journal(database)
    oldest, now = journal.get_oldest(), time.time()
    too_old = oldest is not None and oldest.started < now - limits.age_seconds * _AGE_MARGIN_FACTOR
    too_large = database.get_used_bytes() > limits.quota_bytes
    if not (too_old or too_large):
        return
    entries = [entry for entry in journal.iter_newest_first() if entry.state != "running"]
    expired = itertools.takewhile(lambda entry: entry.started < now - limits.age_seconds, reversed(entries))
    keep_count = max(len(entries) - len(list(expired)), _count_through_turns(entries, limits.retained_turns))
    if keep_count == len(entries) and not too_large:
        return
    # The newest turn with changes is retained regardless of its size.
    min_count = _count_through_turns(entries, 1)
    while True:
        numbers = [(entry.number,) for entry in entries[keep_count:]]
        database.sql.executemany("DELETE FROM entries WHERE number = ?", numbers)
        collect_garbage(database)
        target_bytes = limits.quota_bytes * _QUOTA_SHARE
        if not too_large or keep_count <= min_count or database.get_used_bytes() <= target_bytes:
            return
        entries, keep_count = entries[:keep_count], max(min_count, keep_count * 2 // 3)


def _count_through_turns(entries: Iterable[HistoryEntry], turn_count: int) -> int:
    """Return the length of the prefix of `entries` with the first `turn_count` turns with changes."""
    lengths = (index + 1 for index, entry in enumerate(entries) if entry.kind == "turn" and entry.summary)
    return max(itertools.islice(lengths, turn_count), default=0)


@contextlib.contextmanager
def clean_up_on_failure(timeline: Timeline) -> Iterator[None]:
    """Delete the objects of a failed snapshot. Those of a cancelled one are retained for reuse."""
    try:
        yield
    except FsError, sqlite3.Error:
        timeline.database.sql.rollback()
        if timeline.trees.objects.added_bytes and not timeline.snapshotter.stopping.is_set():
            with contextlib.suppress(FsError, sqlite3.Error):
                collect_garbage(timeline.database)
        raise


def collect_garbage(database: Database) -> None:
    """Delete the objects that no entry references, and release their disk space."""
    journal, tree_store = Journal(database), TreeStore(BlobStore(database))
    used_keys: set[int] = set()
    directory_keys: set[int] = set()

    def mark_reachable(node: TreeNode | None) -> None:
        if node is None or node.exclusion_reason:
            return
        key = _get_digest_key(node.digest)
        used_keys.add(key)
        if is_directory(node):
            if key in directory_keys:
                return
            directory_keys.add(key)
            for child in tree_store.get_children(node).values():
                mark_reachable(child)

    for entry in journal.iter_newest_first():
        for snapshot in (entry.before, entry.after, entry.outside_before, entry.outside_after):
            for node in snapshot.values():
                mark_reachable(node)
    for node in journal.get_head().values():
        mark_reachable(node)
    for digest, chunks in tree_store.objects.iter_chunked_objects():
        if _get_digest_key(digest) in used_keys:
            used_keys.update(map(_get_digest_key, chunks))
    database.sql.create_function("is_used", 1, lambda digest: _get_digest_key(digest) in used_keys)
    database.sql.create_function(
        "is_used_folder", 1, lambda digest: _get_digest_key(digest) in directory_keys
    )
    database.sql.execute("DELETE FROM folders WHERE NOT is_used_folder(tree)")
    database.sql.execute("DELETE FROM objects WHERE NOT is_used(digest)")
    database.set_metadata("generation", os.urandom(8))
    database.commit()
    database.sql.executescript("PRAGMA incremental_vacuum")


def prune_abandoned(stores_directory: str, limits: HistoryLimits) -> None:
    """Prune the stores that no session writes. A store is cleared only if it has no turn to undo."""
    for name in os.listdir(stores_directory):
        store = HistoryStore(os.path.join(stores_directory, name))
        with contextlib.suppress(OSError, FsError):
            if not _is_older(store, limits.age_seconds):
                continue
            with store.open_for_writing(wait=False) as database:
                journal = Journal(database)
                if journal.list_running() or _count_through_turns(journal.iter_newest_first(), 1):
                    prune_if_due(database, limits)
                    os.utime(store.database_path)  # so that it is not opened again at every start
                else:
                    database.sql.rollback()
                    store.clear()


def _is_older(store: HistoryStore, age_seconds: float) -> bool:
    return os.stat(store.database_path).st_mtime < time.time() - age_seconds * _AGE_MARGIN_FACTOR


def _get_digest_key(digest: bytes) -> int:
    """Truncate `digest`, since 500,000 full digests would take twice the memory."""
    return int.from_bytes(digest[:_KEY_BYTES])
