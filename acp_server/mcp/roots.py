"""Selects the allowed directories: those that the user specified, else the client's roots, else the cwd."""

import contextlib
import os
import urllib.parse
from typing import Any

from acp_server.directories import contains_home
from acp_server.fs import FsError, Workspace
from acp_server.options import SettingsError
from acp_server.protocol.jsonrpc import filter_objects, get_object
from acp_server.settings import Settings

_MAX_ROOTS = 64


class McpRoots:
    def __init__(self, settings: Settings) -> None:
        self.are_explicit = bool(settings.workspaces)
        self._settings = settings
        self._workspace = settings.open_workspace(*settings.workspaces) if self.are_explicit else None
        self._client_roots: list[str] = []  # as last sent by the client, unresolved
        self._has_had_usable_root = False

    def update(self, response: Any) -> None:
        """Apply the client's response to `roots/list`."""
        uris = [root.get("uri") for root in filter_objects(get_object(response).get("roots"))]
        client_roots = [directory for uri in uris[:_MAX_ROOTS] if (directory := _parse_file_uri(uri))]
        if client_roots != self._client_roots:
            self._client_roots, self._workspace = client_roots, None
            self._has_had_usable_root |= any(map(_is_usable_root, client_roots))

    def get_workspace(self) -> Workspace:
        """Return the workspace for the current roots. Raise `FsError` if no directory is usable."""
        if self._workspace is None:
            directories = list(filter(_is_usable_root, self._client_roots))
            # Do not fall back to the cwd after a client has withdrawn all its roots.
            if not (directories or self._has_had_usable_root):
                with contextlib.suppress(OSError):
                    directories = list(filter(_is_usable_root, [os.getcwd()]))
            if not directories:
                raise FsError(
                    "path_outside_workspace",
                    "No directory is allowed: the client has no usable root, and home and / must be explicit",
                    "Ask the user to name one in this server's settings: acp-server mcp DIR.",
                )
            try:
                self._workspace = self._merge_settings(directories).open_workspace(*directories)
            # From a config file table that applies only to these roots.
            except (SettingsError, OSError) as error:
                raise FsError("io_error", f"acp-server: {error}", "Ask the user to correct that.") from None
        return self._workspace

    def _merge_settings(self, directories: list[str]) -> Settings:
        """Combine the config file's rules for each of `directories`, so that they apply to all of them."""
        root_settings = [self._settings.get_workspace_settings(directory) for directory in directories]
        return root_settings[0].copy_with(
            workspaces=directories,
            hide=[pattern for settings in root_settings for pattern in settings.hide],
            protect=[pattern for settings in root_settings for pattern in settings.protect],
            hide_secrets=any(settings.hide_secrets for settings in root_settings),
            trusted=all(settings.trusted for settings in root_settings),
        )


def _parse_file_uri(uri: Any) -> str | None:
    for prefix in ("file:///", "file://localhost/"):
        if type(uri) is str and uri.startswith(prefix):
            return urllib.parse.unquote(uri[len(prefix) - 1 :], errors="surrogateescape")
    return None


def _is_usable_root(directory: str) -> bool:
    return os.path.isdir(directory) and not contains_home(directory)
