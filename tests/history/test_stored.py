"""Stores from earlier releases open completely. Never edit one in fixtures/history: add a directory."""

import contextlib
import hashlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from acp_server.fs import FsError
from acp_server.fs.history import History
from acp_server.fs.history.store import FORMAT_VERSION, HistoryStore
from support.released import select_released_keys
from support.trees import git
from support.turns import read_tree

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures/history"


def hash_files(directory):
    files = read_tree(directory, skip=(".git", "node_modules")).items()
    return {
        path: f"{mode:o} {hashlib.sha256(os.fsencode(data or '')).hexdigest()}"
        for path, (mode, data) in files
    }


def install_store(version, root, stores_directory):
    """Copy the store of format `version`, replacing its workspace path /workspace with `root`."""
    store = HistoryStore.for_workspace(str(root), str(stores_directory))
    os.makedirs(store.directory)
    shutil.copyfile(FIXTURE_DIRECTORY / f"v{version}/history.sqlite", store.database_path)
    with contextlib.closing(sqlite3.connect(store.database_path)) as sql, sql:
        sql.execute("UPDATE entries SET details = replace(details, '/workspace', ?)", [str(root)])
        renamed = "CAST(replace(value, '/workspace', ?) AS BLOB)"
        sql.execute(f"UPDATE facts SET value = {renamed} WHERE name IN ('head', 'scope')", [str(root)])
    return store


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_history_can_be_read_and_undone(root, tmp_path, version):
    install_store(version, root, tmp_path / "stores")
    expected = json.loads(
        (FIXTURE_DIRECTORY / f"v{version}/expected.json").read_text().replace("/workspace", str(root))
    )
    history = History(root, stores_directory=tmp_path / "stores", watch=False)
    for entry, turn in zip(history.entries(), expected["turns"], strict=True):
        with history.comparing(entry.number) as comparison:
            assert select_released_keys(comparison.to_json(), turn) == turn
    assert b" 9\n+10\n" in b"".join(history.diff(1))

    history.prepare()  # the workspace is empty, which counts as a change between turns
    assert history.undo(history.entries()[0].number).complete
    assert history.undo().target.number == 1
    (root / "notes").unlink()
    assert hash_files(root) == expected["filesBeforeTurn1"]
    git(root, "fsck", "--full")
    assert git(root, "log", "--format=%s", "main", "wip") == "First\n"


def test_store_of_later_release_is_rejected_and_unmodified(root, tmp_path):
    store = install_store(FORMAT_VERSION, root, tmp_path / "stores")
    with contextlib.closing(sqlite3.connect(store.database_path)) as sql:
        sql.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = Path(store.database_path).read_bytes()
    with pytest.raises(FsError, match="later release"):
        History(root, stores_directory=tmp_path / "stores", watch=False).undo()
    assert Path(store.database_path).read_bytes() == before
