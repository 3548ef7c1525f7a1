"""The workspace operations that the HTTP routes and the `_workspace/*` methods share.

An `Operation` declares its parameters as fields, calls a `Workspace`, and returns a JSON result.
`scheduler.py` orders the operations on each path, and runs slow ones in threads. `writer.py` runs writes in
groups that share their fsync calls.
"""

from acp_server.operations.base import Operation, OperationResult
from acp_server.operations.discovery import GlobOperation, ListOperation
from acp_server.operations.reads import ReadBytesOperation, ReadOperation, RecentAuditOperation, StatOperation
from acp_server.operations.writes import EditOperation, WriteOperation

__all__ = [
    "OPERATIONS",
    "EditOperation",
    "GlobOperation",
    "ListOperation",
    "Operation",
    "OperationResult",
    "ReadBytesOperation",
    "ReadOperation",
    "RecentAuditOperation",
    "StatOperation",
    "WriteOperation",
]

OPERATIONS: dict[str, type[Operation]] = {
    "read": ReadOperation,
    "read_bytes": ReadBytesOperation,
    "stat": StatOperation,
    "list": ListOperation,
    "glob": GlobOperation,
    "write": WriteOperation,
    "edit": EditOperation,
    "audit": RecentAuditOperation,
}
