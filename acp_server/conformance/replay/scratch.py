"""The scratch directory of one replay, in which files are created and compared."""

import base64
import contextlib
import hashlib
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from acp_server.conformance.patterns import Bindings, format_value
from acp_server.conformance.transcript import FileEntries
from acp_server.fs import is_within

FileDescription = dict[str, Any]


class ScratchDirectory:
    """`outside` represents the file system root and contains `workspace`. Bad input raises `ValueError`."""

    def __init__(self, outside: str, workspace: str) -> None:
        self.outside = outside
        self.workspace = os.path.normpath(os.path.join(outside, workspace))
        self.bindings = Bindings({"workspace": self.workspace, "outside": outside})
        # every path that the transcript has put or expected
        self._known_entries: dict[str, FileDescription] = {}
        self.require_inside(self.workspace, outside)
        os.mkdir(outside)
        self._create_directory(self.workspace)

    def require_inside(self, path: str, base: str) -> None:
        """Require `path` to stay in `outside`, whether `..` is resolved before or after symlinks."""
        for variant in {path.partition("\0")[0], path.replace("\0", "")}:
            full_path = os.path.join(base, _replace_surrogates(variant))
            normalized = os.path.normpath(full_path)
            resolved_paths = (normalized, os.path.realpath(normalized), os.path.realpath(full_path))
            if variant.startswith("~") or not all(
                is_within(resolved, self.outside) for resolved in resolved_paths
            ):
                raise ValueError(
                    f"{format_value(path)} escapes the scratch directory; "
                    "prefix it with ${workspace} or ${outside}"
                )

    def put_files(self, files: FileEntries) -> None:
        entries = {
            self._resolve_name(name): self.bindings.build_value(entry) for name, entry in files.items()
        }
        for path, entry in entries.items():
            self._write_entry(path, entry)
        for path, entry in reversed(entries.items()):  # set modes last: a directory's mode could deny access
            if entry and "mode" in entry and self._describe_path(path) and not os.path.islink(path):
                os.chmod(path, int(entry["mode"], 8))
            self._update_known_entry(path)
        # Recheck all symlinks, because a new one can change how the others resolve.
        for path, description in self._known_entries.items():
            if "link" in description:
                self.require_inside(description["link"], os.path.dirname(path))

    def find_differences(self, files: FileEntries) -> Iterator[str]:
        for name, entry in files.items():
            path = self._resolve_name(name)
            actual = self._describe_path(path, entry)
            if not entry or not actual or not entry.keys() <= actual.keys():
                if entry != actual and not (entry and "any" in entry):
                    yield f"{name}: expected {_format_description(entry)}, got {_format_description(actual)}"
            else:
                yield from self.bindings.find_differences(entry, actual, name)
            self._update_known_entry(path, include_parents=entry is not None)

    def allow_parent_directories(self, path: object) -> None:
        """Accept the parent directories of `path`, which a host may create before delegating the write."""
        directory = os.path.dirname(os.path.normpath(str(path)))
        if directory != self.outside and is_within(directory, self.outside):
            self._update_known_entry(directory, include_parents=True)

    def find_unexpected_changes(self) -> Iterator[str]:
        """Yield the changes that the transcript neither made nor expected."""
        existing_paths = {
            os.path.join(directory, name)
            for directory, subdirectories, names in os.walk(self.outside)
            for name in subdirectories + names
        }
        for path in sorted(existing_paths | self._known_entries.keys()):
            before, current = self._known_entries.get(path), self._describe_path(path)
            if before != current:
                change = "appeared" if not before else "changed" if current else "disappeared"
                yield f"{os.path.relpath(path, self.workspace)}: {change}"

    def _resolve_name(self, name: str) -> str:
        """Return the absolute path for the transcript's file `name`, without following symlinks."""
        path = os.path.normpath(os.path.join(self.workspace, self.bindings.expand_placeholders(name)))
        if path == self.outside or not is_within(path, self.outside):
            raise ValueError(f"{format_value(name)} is outside the scratch directory")
        return path

    def _write_entry(self, path: str, entry: FileDescription | None) -> None:
        if entry is None:
            self._remove(path)
            return
        self._create_directory(path if "folder" in entry else os.path.dirname(path))
        if "folder" in entry:
            return
        if "link" in entry:
            self.require_inside(entry["link"], os.path.dirname(path))
            self._remove(path)
            os.symlink(entry["link"], path)
        elif "fifo" in entry:
            self._remove(path)
            os.mkfifo(path)
        elif self._differs_only_in_mode(path, data := _decode_content(entry), entry.get("mode", "644")):
            os.chmod(path, 0o644)
        else:
            # Reuse the inode if possible, so that the program sees longer content as an append.
            if os.path.islink(path) or not (os.path.isfile(path) and os.access(path, os.W_OK)):
                self._remove(path)
            Path(path).write_bytes(data)
            os.chmod(path, 0o644)
            # the kernel's coarse clock could leave the mtime unchanged
            os.utime(path, ns=(time.time_ns(),) * 2)

    def _differs_only_in_mode(self, path: str, data: bytes, mode: str) -> bool:
        current = self._describe_path(path) or {}
        return current.get("mode") != mode and current.get("sha256") == hashlib.sha256(data).hexdigest()

    def _create_directory(self, path: str) -> None:
        if path == self.outside:
            return
        self._create_directory(os.path.dirname(path))
        if os.path.islink(path) or (os.path.exists(path) and not os.path.isdir(path)):
            os.unlink(path)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
            os.chmod(path, 0o755)
        self._update_known_entry(path)

    def _remove(self, path: str) -> None:
        description = self._describe_path(path)
        if description and "folder" in description:
            shutil.rmtree(path)
            self._known_entries = {
                name: entry for name, entry in self._known_entries.items() if not is_within(name, path)
            }
        elif description:
            os.unlink(path)

    def _update_known_entry(self, path: str, *, include_parents: bool = False) -> None:
        if description := self._describe_path(path):
            self._known_entries[path] = description
        else:
            self._known_entries.pop(path, None)
        directory = os.path.dirname(path)
        if include_parents and directory != self.outside and directory not in self._known_entries:
            self._update_known_entry(directory, include_parents=True)

    def _describe_path(self, path: str, expected: FileDescription | None = None) -> FileDescription | None:
        """Describe the entry at `path`, with file content in the same representation as `expected`."""
        directory = os.path.dirname(path)
        if os.path.realpath(directory) != directory or not os.path.lexists(path):
            return None
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            return {"link": os.readlink(path)}
        description = {"mode": f"{stat.S_IMODE(mode):03o}"}
        if not stat.S_ISREG(mode):
            return {"folder" if stat.S_ISDIR(mode) else "fifo": True} | description
        if not os.access(path, os.R_OK):
            return description
        return _describe_content(Path(path).read_bytes(), expected or {}) | description


def _decode_content(entry: FileDescription) -> bytes:
    if "base64" in entry:
        return base64.b64decode(entry["base64"], validate=True)
    return str(entry["text"]).encode(entry.get("encoding", "utf-8"))


def _describe_content(data: bytes, expected: FileDescription) -> FileDescription:
    if "text" in expected:
        encoding = expected.get("encoding", "utf-8")
        try:
            return {"text": data.decode(encoding), "encoding": encoding}
        except UnicodeError:
            pass
    if "text" in expected or "base64" in expected:
        return {"base64": base64.b64encode(data).decode()}
    return {"sha256": hashlib.sha256(data).hexdigest()}


def _replace_surrogates(path: str) -> str:
    """Replace lone surrogates that do not encode a byte, which `realpath` would reject."""
    return re.sub("[\ud800-\udc7f\udd00-\udfff]", "?", path)


def _format_description(description: FileDescription | None) -> str:
    return format_value(description) if description else "nothing"
