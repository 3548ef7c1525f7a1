"""Groups a SQLite database with its sidecar files, which an undo restores together or not at all.

A log from another version of the database corrupts it (see sqlite.org/howtocorrupt.html).
"""

import itertools

from acp_server.fs.history.trees import FILE, Children, TreeStore

INDEX_SUFFIX = "-shm"  # contains no data, and even a reader modifies it
INDEX_PAGE_BYTES = 32768

JOURNAL_SUFFIXES = ("-wal", "-journal")
HEADER = b"SQLite format 3\0"

_SUFFIXES = (*JOURNAL_SUFFIXES, INDEX_SUFFIX)


def find_database_groups(tree_store: TreeStore, *versions: Children) -> list[list[str]]:
    """Return the file names of each database that has sidecar files in any of a directory's `versions`.

    The database's name is first in each group.
    """
    groups = []
    for name in {name.rpartition("-")[0] for name in itertools.chain(*versions) if name.endswith(_SUFFIXES)}:
        names = [name, *(name + suffix for suffix in _SUFFIXES)]
        only_files = all(
            version[member].kind == FILE for version in versions for member in version.keys() & names
        )
        if only_files and any(
            node.exclusion_reason or next(tree_store.objects.stream(node.digest), b"").startswith(HEADER)
            for version in versions
            if (node := version.get(name))
        ):
            groups.append(names)
    return sorted(groups)
