"""Install the state that release 0.2.0 stored, and compare results with those that it printed."""

import contextlib
import hashlib
import os
import re
import shutil
import sqlite3
import subprocess
import tarfile
from pathlib import Path

from support.peers import COMMAND
from support.turns import read_tree

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures/released/0.2.0"


def run_cli(cwd, *arguments, command=COMMAND, **options):
    return subprocess.run(
        [*command, *map(str, arguments)], cwd=cwd, capture_output=True, errors="surrogateescape", **options
    )


def relocate_paths(text, base_directory, home):
    """Replace the paths that the release ran in: /workspace and /home/user."""
    return (
        text.replace("/home/user", "\0").replace("/workspace", str(base_directory)).replace("\0", str(home))
    )


def install_history(name, base_directory, home):
    """Extract the workspaces, and install the store of /workspace/`name`. Return that workspace's path."""
    with tarfile.open(FIXTURE_DIRECTORY / "workspaces.tar.gz") as archive:
        archive.extractall(base_directory, filter=lambda member, _: member.replace(uid=None, gid=None))
    workspace = base_directory / name
    source_directory = FIXTURE_DIRECTORY / "state/history"
    history_directory = home / ".local/state/acp-server/history"
    store_directory = history_directory / _get_store_name(workspace)
    shutil.copytree(source_directory / _get_store_name(f"/workspace/{name}"), store_directory)
    shutil.copytree(source_directory / "running", history_directory / "running")
    for claim_file in (history_directory / "running").iterdir():
        claim_file.write_text(relocate_paths(claim_file.read_text(), base_directory, home))
    with contextlib.closing(sqlite3.connect(store_directory / "history.sqlite")) as database, database:
        database.create_function("relocate", 1, lambda text: relocate_paths(text, base_directory, home))
        database.execute("UPDATE entries SET details = relocate(details)")
        relocated_value = "CAST(relocate(CAST(value AS TEXT)) AS BLOB)"
        database.execute(f"UPDATE facts SET value = {relocated_value} WHERE name IN ('head', 'scope')")
    return workspace


def _get_store_name(workspace):
    return hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]


def hash_tree(directory, excluded_names=(".git", "node_modules", "__pycache__")):
    """Map each path under `directory` to its mode and the hash of its content or link target."""
    return {
        path: f"{mode:o} {hashlib.sha256(os.fsencode(content or '')).hexdigest()[:16]}"
        for path, (mode, content) in read_tree(directory, excluded_names).items()
    }


def select_released_keys(actual, expected):
    """Return `actual` without the object keys that `expected` lacks, since a later release may add keys."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_released_keys(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_released_keys, actual, expected, strict=True))
    return actual


def normalize_patch(patch):
    """Remove the comment lines, which are prose, and the binary data, which depends on zlib's version."""
    return re.sub(r"(?m)^# .*\n|(?<=^GIT binary patch\n)(?:literal \d+\n(?:.+\n)+\n)+", "", patch)
