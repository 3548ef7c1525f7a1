"""Limits on what the history records and retains."""

import attrs

MIB = 1024 * 1024
GIB = 1024 * MIB
DAY = 24 * 60 * 60


@attrs.frozen(kw_only=True)
class HistoryLimits:
    file_bytes: int = 100 * MIB  # a larger file is excluded
    git_file_bytes: int = 4 * GIB  # the same within a `.git`, whose packs contain the whole repository
    directory_entries: int = 100_000  # a larger directory is excluded, as each is loaded into memory
    # The same for a recorded directory, of which only new entries are excluded.
    known_directory_entries: int = 250_000
    depth: int = 100  # a deeper directory is excluded
    files: int = 1_000_000  # above this, a first snapshot fails and a later one excludes new entries
    outside_entries: int = 100_000  # a larger monitored directory is not scanned for changes
    quota_bytes: int = 10 * GIB  # for each workspace
    age_seconds: float = 30 * DAY
    retained_turns: int = 20  # the newest turns with changes never expire, since the clock may be wrong
    free_bytes: int = 1 * GIB  # reserved on the store's disk, up to 5% of its size
