"""Cache directory listings, which the secret scan and the git guard share, until the entries change."""

import os
import time
from typing import Literal, NamedTuple

_COARSEST_FILE_TIME_NS = 2_000_000_000  # a second change within this may not update the ctime

EntryType = Literal["directory", "link", "special"]


class CachedListing(NamedTuple):
    device: int
    version: tuple[int, int]
    joined_names: str  # each name follows a slash; one string takes a fifth of a list's memory
    types: dict[str, EntryType]  # by name; regular files are omitted

    @property
    def names(self) -> list[str]:
        return self.joined_names.split("/")[1:]

    def list_subdirectories(self, directory: str) -> list[str]:
        return [f"{directory}/{name}" for name, entry_type in self.types.items() if entry_type == "directory"]


class ListingCache:
    """Thread-safe."""

    def __init__(self) -> None:
        self._cache: dict[str, CachedListing] = {}

    def get_listing(self, directory: str, *, should_cache: bool) -> CachedListing:
        """Return the current entries of `directory`, and cache them if `should_cache`. Raises `OSError`."""
        info = os.stat(directory)
        version = info.st_ino, info.st_ctime_ns
        if (cached := self._cache.get(directory)) and cached.version == version:
            return cached
        should_cache = should_cache and info.st_ctime_ns < time.time_ns() - _COARSEST_FILE_TIME_NS
        with os.scandir(directory) as iterator:
            entries = list(iterator)
        types = {
            entry.name: _get_entry_type(entry)
            for entry in entries
            if not entry.is_file(follow_symlinks=False)
        }
        listing = CachedListing(
            info.st_dev, version, "/".join(["", *[entry.name for entry in entries]]), types
        )
        if should_cache:
            self._cache[directory] = listing
        return listing


def _get_entry_type(entry: os.DirEntry[str]) -> EntryType:
    return "directory" if entry.is_dir(follow_symlinks=False) else "link" if entry.is_symlink() else "special"
