"""Tool calls as the agent reports them, merged from their updates. The data is not verified."""

import os
import shlex
from typing import Any, NamedTuple

from acp_server.fs.paths import is_valid_path
from acp_server.protocol.jsonrpc import Message, filter_objects, get_object

_MAX_PATHS = 64  # per tool call
_MAX_COMMAND_LENGTH = 2000


class ToolCall(NamedTuple):
    kind: Any = None
    locations: tuple[str, ...] = ()
    diffs: tuple[str, ...] = ()  # the paths of its diff content
    title: str = ""
    raw_command: str = ""
    has_failed: bool = False

    @property
    def command(self) -> str:
        return self.raw_command or self.title

    @property
    def edited_paths(self) -> tuple[str, ...]:
        return (*self.diffs, *(self.locations if self.kind == "edit" else ()))

    def merge_update(self, update: Message, cwd: str) -> ToolCall:
        """Return a copy with the fields present in `update` replaced. Paths are resolved against `cwd`."""
        fields: dict[str, Any] = {"has_failed": update.get("status") == "failed"}
        if update.get("kind") is not None:
            fields["kind"] = update["kind"]
        if update.get("locations") is not None:
            fields["locations"] = _extract_paths(filter_objects(update["locations"]), cwd)
        if update.get("content") is not None:
            diffs = [item for item in filter_objects(update["content"]) if item.get("type") == "diff"]
            fields["diffs"] = _extract_paths(diffs, cwd)
        if type(title := update.get("title")) is str:
            fields["title"] = title[:_MAX_COMMAND_LENGTH]
        command = get_object(update, "rawInput").get("command")
        if type(command) is list and all(type(word) is str for word in command):
            command = shlex.join(command)
        if type(command) is str:
            fields["raw_command"] = command[:_MAX_COMMAND_LENGTH]
        return self._replace(**fields)


def _extract_paths(items: list[Message], cwd: str) -> tuple[str, ...]:
    paths = [item.get("path") for item in items[:_MAX_PATHS]]
    return tuple(os.path.join(cwd, path) for path in paths if type(path) is str and is_valid_path(path))
