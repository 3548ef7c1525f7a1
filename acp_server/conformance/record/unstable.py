"""Values that vary between runs. A recording includes them, but a replay compares only their type."""

from typing import Any

from acp_server.protocol.jsonrpc import REQUEST_CANCELLED, Message, get_object

# By result kind: timing fields, and fields that depend on files that no request accessed.
_UNSTABLE_FIELDS = {
    "stat": ("modifiedMs", "sizeBytes"),
    "list": ("entries", "truncated"),
    "glob": ("matches", "count", "truncated", "durationMs"),
    "audit": ("events",),
}
_MAX_CURSORS = 10_000


class UnstableValueRewriter:
    """Replaces unstable values with operators, modifying each message in place."""

    def __init__(self, *, host: bool) -> None:
        self._is_host = host
        self._cursor_names: dict[str, str] = {}  # `$save` name by cursor value

    def rewrite_sent(self, message: Message) -> None:
        params = get_object(message, "params")
        if type(params.get("cursor")) is str and params["cursor"] in self._cursor_names:
            params["cursor"] = {"$load": self._cursor_names[params["cursor"]]}

    def rewrite_expected(self, message: Message) -> None:
        error, params, result = (get_object(message, part) for part in ("error", "params", "result"))
        if error.get("code") == REQUEST_CANCELLED:
            del message["error"]  # cancellation races with completion, so accept either response
        _match_by_type(error, "message")  # the text contains paths and may change between releases
        _match_by_type(get_object(error, "data"), "hint")
        if self._is_host:  # acp-server appends text to prompts, and commands to command lists
            _match_by_type(params, "prompt")
            _match_by_type(get_object(params, "update"), "availableCommands")
            return
        _match_by_type(get_object(result, "clientInfo"), "version")
        _match_by_type(result, *_UNSTABLE_FIELDS.get(result.get("kind", ""), ()))
        result.pop("matchedIgnore", None)
        if result.get("nextCursor") and len(self._cursor_names) < _MAX_CURSORS:
            name = self._cursor_names.setdefault(
                result["nextCursor"], f"cursor {len(self._cursor_names) + 1}"
            )
            result["nextCursor"] = {"$save": name}


def _match_by_type(fields: dict[str, Any], *names: str) -> None:
    for name in names:
        if name in fields:
            fields[name] = {"$like": fields[name]}
