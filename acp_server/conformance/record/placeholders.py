"""Replaces machine-specific paths with placeholders, so that a recording is portable.

`/` becomes `${outside}`, so `..` and symlinks resolve in a replay as they did during recording.
"""

import os
import re
from typing import Any

from acp_server.conformance.patterns import escape_key, escape_placeholders
from acp_server.conformance.transcript import PATH_FIELDS
from acp_server.fs import is_within

# Fields with file content, which a replay must reproduce exactly. Paths in them are not replaced.
_FILE_TEXT_FIELDS = ("content", "oldText", "newText", "contentBase64")


class PlaceholderEncoder:
    def __init__(self, workspace: str) -> None:
        self.workspace = workspace
        self._workspace_pattern = re.compile(
            rf"(?<![\w.-]){re.escape(escape_placeholders(workspace))}(?![\w.-])"
        )

    def encode_path(self, path: str, base: str = "/") -> str:
        """Return `path` in transcript form. A relative `path` is interpreted against `base`."""
        full_path = os.path.join(base, path)
        if _escapes_root(full_path) or _escapes_root(os.path.join(self.workspace, path)):
            path = "/" + os.path.normpath(full_path).lstrip("/")
        if not path.startswith("/"):
            return escape_placeholders("./" + path if path.startswith("~") else path)
        if is_within(path, self.workspace) and self.workspace != "/":
            return "${workspace}" + escape_placeholders(path[len(self.workspace) :])
        return "${outside}" + escape_placeholders(path)

    def encode_file_name(self, path: str) -> str:
        return self.encode_path(path).removeprefix("${workspace}/")

    def encode_message(self, value: Any, base: str, field: str = "") -> Any:
        if type(value) is list:
            return [self.encode_message(item, base, field) for item in value]
        if type(value) is dict:
            return {escape_key(key): self.encode_message(item, base, key) for key, item in value.items()}
        if type(value) is not str:
            return value
        if field in PATH_FIELDS:
            return self.encode_path(value, base)
        if field in _FILE_TEXT_FIELDS or self.workspace == "/":
            return escape_placeholders(value)
        return self._workspace_pattern.sub("${workspace}", escape_placeholders(value))


def _escapes_root(path: str) -> bool:
    """Return whether `..` goes above `/`. In a replay, such a path would escape the scratch directory."""
    return os.path.normpath(path.lstrip("/") or ".").partition("/")[0] == ".."
