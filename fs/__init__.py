"""The workspace boundary as a library. It imports neither JSON-RPC nor HTTP modules.

`Workspace` is the entry point. Each method runs as an `AuditedOperation`: `AccessController` checks trust,
resolves the path inside the roots to a directory descriptor and a name, and enforces the path rules. The
operation then does its I/O relative to that descriptor and emits one audit event. Writes go through a
temporary file and a rename, and `FileMemory` rejects those that would overwrite an unread change.

>>> workspace = Workspace("project", trusted=True)
>>> notes = workspace.read_text("notes.md")
>>> workspace.edit("notes.md", "TODO", "DONE", expected_hash=notes.hash)
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from acp_server.fs.access_control import Caller, PermitCallback
    from acp_server.fs.atomic import NewFileMode
    from acp_server.fs.audit import Audit
    from acp_server.fs.errors import ErrorKind, FsError, quote
    from acp_server.fs.events import AuditEvent, ChangeEvent, NetworkEvent, to_printable_name
    from acp_server.fs.file_stat import FileStat
    from acp_server.fs.limits import MAX_READ_BYTES, MAX_WRITE_BYTES
    from acp_server.fs.listings import DirectoryEntry, DirectoryListing, GlobResult, LineQuery, PathSelection
    from acp_server.fs.memory import FileMemory
    from acp_server.fs.paths import is_within
    from acp_server.fs.reading import BytesReadResult, TextReadResult
    from acp_server.fs.rules.path_rules import PathRules
    from acp_server.fs.text import LineEnding, TextFormat, normalize_codec_name
    from acp_server.fs.workspace import Workspace
    from acp_server.fs.writing import WriteMode, WriteResult

__all__ = [
    "MAX_READ_BYTES",
    "MAX_WRITE_BYTES",
    "Audit",
    "AuditEvent",
    "BytesReadResult",
    "Caller",
    "ChangeEvent",
    "DirectoryEntry",
    "DirectoryListing",
    "ErrorKind",
    "FileMemory",
    "FileStat",
    "FsError",
    "GlobResult",
    "LineEnding",
    "LineQuery",
    "NetworkEvent",
    "NewFileMode",
    "PathRules",
    "PathSelection",
    "PermitCallback",
    "TextFormat",
    "TextReadResult",
    "Workspace",
    "WriteMode",
    "WriteResult",
    "is_within",
    "normalize_codec_name",
    "quote",
    "to_printable_name",
]

# Names are imported on first use: agent startup waits for the sandbox, which needs few of them.
_NAMES_BY_MODULE = {
    "atomic": "NewFileMode",
    "audit": "Audit",
    "errors": "ErrorKind FsError quote",
    "events": "AuditEvent ChangeEvent NetworkEvent to_printable_name",
    "access_control": "Caller PermitCallback",
    "limits": "MAX_READ_BYTES MAX_WRITE_BYTES",
    "listings": "DirectoryEntry DirectoryListing GlobResult LineQuery PathSelection",
    "memory": "FileMemory",
    "paths": "is_within",
    "reading": "BytesReadResult TextReadResult",
    "rules.path_rules": "PathRules",
    "file_stat": "FileStat",
    "text": "LineEnding TextFormat normalize_codec_name",
    "workspace": "Workspace",
    "writing": "WriteMode WriteResult",
}

if not TYPE_CHECKING:  # otherwise a type checker would accept any name

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
