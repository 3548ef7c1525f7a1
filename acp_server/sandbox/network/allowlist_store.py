"""The persistent allowlist: one file in the state directory, shared by all acp-server processes."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from acp_server.directories import create_state_directory, get_state_directory
from acp_server.hosts import HostPattern

FORMAT_VERSION = 1


class AllowlistStoreError(Exception):
    pass


class AllowlistEntry(NamedTuple):
    pattern: HostPattern
    workspace: str  # with symlinks resolved
    allows_private: bool = True  # False if the approval request did not mention a private address

    def is_applicable_in(self, directory: str) -> bool:
        return f"{directory}/".startswith(self.workspace.rstrip("/") + "/")


class AllowlistStore:
    def __init__(self) -> None:
        self.path = os.path.join(get_state_directory(), "allowed-hosts.json")

    def get_stat_signature(self) -> object:
        """Return a value that changes with every write, or None if the file cannot be accessed."""
        try:
            stat_result = os.stat(self.path)
        except OSError:
            return None
        return stat_result.st_ino, stat_result.st_ctime_ns, stat_result.st_size

    def read_entries(self) -> list[AllowlistEntry]:
        try:
            with open(self.path, "rb") as file:
                document = json.load(file)
            if document["version"] != FORMAT_VERSION:
                raise AllowlistStoreError(f"{self.path} was written by a newer version. Upgrade acp-server.")
            return [
                AllowlistEntry(
                    HostPattern.parse(item["host"]), os.fspath(item["workspace"]), item["private"] is True
                )
                for item in document["hosts"]
            ]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise AllowlistStoreError(f"{self.path} cannot be read: {error.strerror}.") from None
        except ValueError, LookupError, TypeError, AttributeError:
            raise AllowlistStoreError(f"{self.path} is corrupt. Repair or delete it.") from None

    def add_entry(self, entry: AllowlistEntry) -> None:
        with self._edit_entries() as entries:
            if entry._replace(allows_private=True) not in entries:
                entries[:] = [
                    *(stored_entry for stored_entry in entries if stored_entry[:2] != entry[:2]),
                    entry,
                ]

    def remove_entries(self, pattern: HostPattern, workspace: str) -> list[AllowlistEntry]:
        """Return the removed entries. A `pattern` without a port also removes those for ports 80 and 443."""
        with self._edit_entries() as entries:
            removed = [
                entry for entry in entries if entry.workspace == workspace and pattern.includes(entry.pattern)
            ]
            entries[:] = [entry for entry in entries if entry not in removed]
        return removed

    @contextlib.contextmanager
    def _edit_entries(self) -> Iterator[list[AllowlistEntry]]:
        try:
            create_state_directory()
            with open(f"{self.path}.lock", "w") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_EX)
                entries = self.read_entries()
                yield entries
                self._write_entries(entries)
        except OSError as error:
            raise AllowlistStoreError(f"{self.path} cannot be written: {error.strerror}.") from None

    def _write_entries(self, entries: list[AllowlistEntry]) -> None:
        hosts = [
            {"host": str(pattern), "workspace": workspace, "private": allows_private}
            for pattern, workspace, allows_private in entries
        ]
        with open(f"{self.path}.new", "w") as file:
            json.dump({"version": FORMAT_VERSION, "hosts": hosts}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.path)
