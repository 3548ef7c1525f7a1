"""Batched directory scanning, so that a huge directory is never in memory at once."""

import itertools
import os
from collections.abc import Iterable, Iterator

from acp_server.fs.listings import EntryKind
from acp_server.fs.rules.path_rules import AnchoredRules
from acp_server.fs.temporary import TEMPORARY_NAMES

BATCH_ENTRIES = 2048  # a shorter batch is the last

# Maps names to their kind. Regular files are omitted.
EntryKinds = dict[str, EntryKind]

_TEMPORARY_NAME_SET = frozenset(TEMPORARY_NAMES)


def with_trailing_slash(path: str) -> str:
    """Return `path` with exactly one trailing slash, so that a child's path is `directory + name`."""
    return path.rstrip("/") + "/"


def scan_directory(fd: int) -> Iterator[tuple[list[str], EntryKinds]]:
    with os.scandir(fd) as entries:
        while True:
            batch = list(itertools.islice(entries, BATCH_ENTRIES))
            names = [entry.name for entry in batch]
            yield names, {entry.name: _get_entry_kind(entry) for entry in _filter_non_regular(batch)}
            if len(names) < BATCH_ENTRIES:
                return


def _filter_non_regular(entries: list[os.DirEntry[str]]) -> Iterable[os.DirEntry[str]]:
    if any(map(os.DirEntry.is_symlink, entries)):
        return [entry for entry in entries if not entry.is_file(follow_symlinks=False)]
    return itertools.filterfalse(os.DirEntry.is_file, entries)  # much faster without `follow_symlinks`


def _get_entry_kind(entry: os.DirEntry[str]) -> EntryKind:
    return "symlink" if entry.is_symlink() else "directory" if entry.is_dir() else "other"


def filter_visible(names: list[str], kinds: EntryKinds, directory: str, rules: AnchoredRules) -> list[str]:
    """Return `names` without temporary files and the paths that `rules` hide."""
    if not _TEMPORARY_NAME_SET.isdisjoint(names):
        names = [name for name in names if name not in _TEMPORARY_NAME_SET or name in kinds]
    if not (candidates := rules.filter_hide_candidates(directory, names)):
        return names
    hidden = {
        name for name in candidates if rules.is_hidden(directory + name, kinds.get(name) == "directory")
    }
    return [name for name in names if name not in hidden]
