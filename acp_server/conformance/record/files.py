"""Tracks the file state that a recording depends on.

The tracker models the contents of a replay's scratch directory at each step. For each request, the workspace
reports the directories, symlinks and file along its path, excluding those hidden from the session. If they
differ from the model, a `put` step is recorded before the request. This occurs on first access to a file, and
after each external change.
"""

import base64
import hashlib
import os
import stat
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from acp_server.conformance.patterns import escape_placeholders
from acp_server.conformance.record.placeholders import PlaceholderEncoder
from acp_server.conformance.record.secrets import SecretMasker
from acp_server.conformance.transcript import FileEntries
from acp_server.fs import PathRules, Workspace, is_within
from acp_server.fs.file_reader import StatSignature
from acp_server.fs.observation import Observation, PathTrace
from acp_server.fs.resolved_path import PathStep
from acp_server.protocol.jsonrpc import dumps

# Error kinds that depend on file content. After any other error, the file is recorded as empty.
_CONTENT_DEPENDENT_ERRORS = (
    "hash_mismatch",
    "file_too_large",
    "text_not_found",
    "ambiguous_text_match",
    "parse_error",
)
_MAX_INLINE_BYTES = 16 * 1024  # a larger file is compared by hash
_DIRECTORY_ENTRY = {"folder": True}

FileEntry = dict[str, Any]


class _PathState(NamedTuple):
    """The modelled state of one path in the scratch directory."""

    digest: object  # hash of the path's entry
    # The real file's stat signature and mode. The workspace treats a large file as changed even if only its
    # timestamps changed.
    signature: tuple[StatSignature, int] | None = None


_ABSENT, _UNKNOWN = _PathState(None), _PathState("unknown")


class FileStateTracker:
    def __init__(
        self, placeholders: PlaceholderEncoder, secrets: SecretMasker, protected_files: Iterable[str]
    ) -> None:
        self.final_entries: FileEntries = {}  # the expected results of the replay's writes
        self._placeholders = placeholders
        self._secrets = secrets
        self._protected_files = protected_files
        self._states: dict[str, _PathState] = {}
        self._written_at: dict[str, float] = {}
        self._root_workspace = Workspace("/", rules=PathRules(hide_secrets=False))
        self.track_root(placeholders.workspace)  # the replay creates these directories itself

    def track_root(self, root: str) -> FileEntries:
        """Return the entries to put for the directories and symlinks that lead to `root`."""
        return self.track_path(PathTrace(self._root_workspace.trace_path(root).steps))

    def track_observation(self, observation: Observation) -> FileEntries:
        """Return the entries to put before the request that caused `observation`."""
        event, steps, data = observation.event, observation.before.steps, observation.before.data
        if event.error_kind and event.error_kind not in _CONTENT_DEPENDENT_ERRORS:
            data = b"\0" if event.error_kind == "binary_file" else None
        # Skip paths that another request wrote after this one began, because the replay repeats that write.
        steps = [step for step in steps if self._written_at.get(step.path, 0) <= event.time]
        files = self.track_path(PathTrace(steps, data))
        if event.allowed_by and event.error_kind == "symlink_escape":
            files |= self.track_root(event.path)  # an approved symlink outside the roots
        if after := observation.after:
            self._update_states(after)
            self._written_at |= {step.path: time.time() for step in after.steps}
            self.final_entries[self._placeholders.encode_file_name(event.path)] = self._build_expected_entry(
                after.data
            )
        return files

    def track_path(self, trail: PathTrace) -> FileEntries:
        """Return the entries to put so that the scratch directory matches `trail`."""
        changes = self._update_states(trail)
        # `put` creates parent directories
        implied_directories = {os.path.dirname(path) for path, entry in changes.items() if entry}
        return {
            self._placeholders.encode_file_name(path): entry["text"]
            if entry and entry.keys() == {"text"}
            else entry
            for path, entry in changes.items()
            if path not in implied_directories
        }

    def invalidate(self, path: str | None = None) -> None:
        """Mark the state of `path` as unknown. If `path` is None, mark all tracked paths."""
        for tracked_path in [path] if path else list(self._states):
            if not is_within(self._placeholders.workspace, tracked_path):
                self._states[tracked_path] = _UNKNOWN
                self.final_entries[self._placeholders.encode_file_name(tracked_path)] = {"any": True}

    def discard_hashes(self) -> None:
        """Call when a secret is discovered: masking it changes the hash of any file that contains it."""
        for name, entry in self.final_entries.items():
            if entry and "sha256" in entry:
                self.final_entries[name] = {"any": True}

    def _update_states(self, trail: PathTrace) -> dict[str, FileEntry | None]:
        """Update the model to match `trail`, and return the entries that changed."""
        changes = {}
        for step in trail.steps:
            entry, previous = self._build_entry(step, trail.data), self._states.get(step.path, _ABSENT)
            signature = (
                (StatSignature.from_stat(step.info), step.info.st_mode)
                if step.info and _is_file(step)
                else None
            )
            current = _compute_state(entry, signature)
            is_unread_and_unchanged = signature and trail.data is None and signature == previous.signature
            if current == previous or is_unread_and_unchanged or step.path == "/":
                continue
            was_directory = (
                previous in (_compute_state(_DIRECTORY_ENTRY), _UNKNOWN) and entry != _DIRECTORY_ENTRY
            )
            for removed_path in (
                [path for path in self._states if is_within(path, step.path)]
                if was_directory
                else [step.path]
            ):
                self._states[removed_path] = _ABSENT
                self.final_entries.pop(self._placeholders.encode_file_name(removed_path), None)
            self._states[step.path], changes[step.path] = current, entry
        return changes

    def _build_entry(self, step: PathStep, data: bytes | None) -> FileEntry | None:
        if step.info is None:
            return None
        if step.target is not None:
            return {"link": self._placeholders.encode_path(step.target, os.path.dirname(step.path))}
        if not _is_file(step):
            return _DIRECTORY_ENTRY if stat.S_ISDIR(step.info.st_mode) else {"fifo": True}
        mode = step.info.st_mode & 0o777
        if step.path in self._protected_files or not os.access(step.path, os.W_OK):
            mode &= 0o555  # in a replay, only the mode can make this file unwritable
        return _encode_content(data or b"") | ({} if mode == 0o644 else {"mode": f"{mode:03o}"})

    def _build_expected_entry(self, data: bytes | None) -> FileEntry:
        if data is None:
            return {"any": True}
        data = self._secrets.mask_file(data)
        return (
            _encode_content(data)
            if len(data) <= _MAX_INLINE_BYTES
            else {"sha256": hashlib.sha256(data).hexdigest()}
        )


def _is_file(step: PathStep) -> bool:
    return step.info is not None and stat.S_ISREG(step.info.st_mode)


def _compute_state(entry: FileEntry | None, signature: tuple[StatSignature, int] | None = None) -> _PathState:
    return _PathState(entry and hashlib.sha256(dumps(entry)).digest(), signature)


def _encode_content(data: bytes) -> FileEntry:
    try:
        return {"text": escape_placeholders(data.decode())}
    except UnicodeError:
        return {"base64": base64.b64encode(data).decode()}
