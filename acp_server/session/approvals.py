"""User approvals for paths outside the roots, derived from the agent's permission requests."""

import os
from typing import TYPE_CHECKING

from acp_server.protocol.jsonrpc import Message, filter_objects, get_object

if TYPE_CHECKING:
    from acp_server.session.session import Session


class Approvals:
    """The approved paths of one session. The session replaces this object when a turn ends."""

    def __init__(self) -> None:
        self.reads: set[str] = set()
        self.writes: list[str] = []  # each entry permits one write

    def consume_write(self, path: str) -> bool:
        """Consume one write approval for `path`. Return False if there is none."""
        if is_approved := path in self.writes:
            self.writes.remove(path)
        return is_approved


class PermissionRequest:
    """A pending `session/request_permission` request, and the paths that its approval grants."""

    def __init__(self, session: Session, params: Message) -> None:
        tool_call, settings = session.record_tool_call(get_object(params, "toolCall")), session.settings
        is_read = tool_call.kind == "read" or (tool_call.kind == "search" and settings.sandbox)
        can_write = settings.outside_writes in ("approved", "marked")
        self._session, self._approvals = session, session.approvals
        self._options = filter_objects(params.get("options"))
        # Resolve the paths now, so that a symlink created later cannot change what was approved.
        self._reads = {path: os.path.realpath(path) for path in tool_call.locations if is_read}
        self._writes = {_resolve_parent(path) for path in tool_call.edited_paths if can_write}

    def handle_response(self, response: Message) -> None:
        is_expired = self._approvals is not self._session.approvals  # the turn ended or was cancelled
        if is_expired or not _is_approved(get_object(response, "result", "outcome"), self._options):
            return
        self._approvals.reads.update(self._reads.values(), self._writes)  # an edit starts by reading its file
        self._approvals.writes += self._writes
        unchanged_paths = [
            path for path, resolved in self._reads.items() if os.path.realpath(path) == resolved
        ]
        for plugin in self._session.plugins:
            plugin.record_approval(self._session, unchanged_paths, self._writes)


def _resolve_parent(path: str) -> str:
    """Resolve `path` without following a symlink in its last component, as a write does."""
    directory, name = os.path.split(path)
    return os.path.join(os.path.realpath(directory), name)


def _is_approved(outcome: Message, options: list[Message]) -> bool:
    """Require all options with the selected id to allow: an agent could reuse an id for allow and reject."""
    kinds = [option.get("kind") for option in options if option.get("optionId") == outcome.get("optionId")]
    is_selected = outcome.get("outcome") == "selected" and bool(kinds)
    return is_selected and all(kind in ("allow_once", "allow_always") for kind in kinds)
