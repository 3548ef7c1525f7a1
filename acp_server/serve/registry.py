"""The workspaces that the daemon serves."""

import hashlib
import os
from typing import Any

import attrs

from acp_server.fs import FsError, Workspace, is_within, quote, to_printable_name
from acp_server.serve.responses import ApiError
from acp_server.settings import Settings

# A route with the second prefix serves the named workspace; one without a prefix serves the primary.
WORKSPACE_PREFIXES = ("", "/workspaces/{workspace:path}")


@attrs.frozen
class WorkspaceEntry:
    """A registered workspace and its settings."""

    id: str
    settings: Settings  # includes this workspace's table in the config file
    workspace: Workspace
    primary: bool
    removable: bool
    display_name: str | None

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "cwd": to_printable_name(self.workspace.root),
            **({"displayName": self.display_name} if self.display_name else {}),
            "primary": self.primary,
            "trusted": self.workspace.trusted,
            "removable": self.removable,
        }


class WorkspaceRegistry:
    def __init__(self, settings: Settings, limit: int) -> None:
        self.by_id: dict[str, WorkspaceEntry] = {}
        self._settings = settings
        self._limit = limit
        directories = dict.fromkeys(map(os.path.realpath, settings.workspaces or ["."]))
        self.primary, *_ = [self.add(directory, removable=False) for directory in directories]

    def add(
        self, directory: str, *, removable: bool = True, display_name: str | None = None
    ) -> WorkspaceEntry:
        if not os.path.isabs(directory):
            raise ApiError(400, "invalid_path", "cwd must be an absolute path")
        try:
            settings = self._settings.get_workspace_settings(directory)
            # --allow-read and --allow-write apply only to the agent: HTTP requests are confined to the
            # workspace.
            workspace = settings.copy_with(allow_read=(), allow_write=()).open_workspace(directory)
        except (FsError, OSError, ValueError) as error:
            raise ApiError(400, "invalid_path", str(error)) from None
        root = workspace.root
        for other_root in (entry.workspace.root for entry in self.by_id.values()):
            if other_root == root:
                raise ApiError(409, "workspace_exists", f"{quote(root)} is a workspace already")
            if is_within(root, other_root) or is_within(other_root, root):
                raise ApiError(
                    409, "workspace_nested", f"Workspaces cannot nest: {quote(root)}, {quote(other_root)}"
                )
        if len(self.by_id) >= self._limit:
            raise ApiError(
                409, "workspace_limit_reached", f"The daemon serves at most {self._limit} workspaces"
            )
        entry = WorkspaceEntry(
            _compute_workspace_id(root), settings, workspace, not self.by_id, removable, display_name
        )
        self.by_id[entry.id] = entry
        return entry

    def get_workspace(self, id_or_path: str | None) -> WorkspaceEntry:
        if id_or_path is None:
            return self.primary
        try:
            is_path = os.path.isabs(id_or_path)
            return self.by_id[_compute_workspace_id(os.path.realpath(id_or_path)) if is_path else id_or_path]
        except KeyError, ValueError:
            reason = f"{quote(id_or_path)} is not the id or absolute path of a workspace"
            raise ApiError(400, "workspace_mismatch", reason) from None


def _compute_workspace_id(root: str) -> str:
    return hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
