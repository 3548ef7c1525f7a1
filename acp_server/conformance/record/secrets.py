"""Masks credentials in a recording.

A field whose name indicates a secret is masked entirely. Its value is also masked at every other occurrence,
earlier or later, in both messages and files, so that a replay reads what the recording expects.
"""

import base64
import errno
import json
import os
import re
import urllib.parse
from typing import Any

from acp_server.conformance.transcript import FILE_STEPS, MESSAGE_STEPS, PATH_FIELDS
from acp_server.protocol.jsonrpc import dumps, loads

MASK = "***"

_SECRET_NAME = (
    r"(?:(?:api|access|private|secret|signing|encryption|session|license|master|auth).?key(?:.?id)?"
    r"|token|secret|passw(?:or)?d|passphrase|authorization|credential|cookie|jwt|connection.?string|(?-i:_KEY))s?"
)
_SECRET_FIELD = re.compile(rf"env|headers|.*{_SECRET_NAME}", re.IGNORECASE)
_SECRET_SERVER_FIELDS = ("args", "url")  # MCP server fields that often contain a key
# Captures the value in "NAME=value", "--name value" or "Authorization: Bearer value".
_NAMED_VALUE = re.compile(
    rf"(?:key|pass|bearer|basic|{_SECRET_NAME})[= ](?!bearer )([^\s&;]+)", re.IGNORECASE
)
# Substrings of a masked value that are long enough to be a key. `_PLAIN_WORD` excludes words and options.
_KEY_CANDIDATE = re.compile(r"""[^\s=&?;,:@/"']{8,}""")
_PLAIN_WORD = re.compile(r"-.*|[A-Z]?[a-z]{,12}")
_MIN_SECRET_LENGTH = 6  # shorter values would match too much ordinary text
_MAX_SECRETS = 2000

# A replay needs these fields verbatim, so they are masked only inside `_FREE_FORM_FIELDS`.
_PROTOCOL_FIELDS = (
    *PATH_FIELDS,
    *("id", "sessionId", "toolCallId", "optionId", "method", "sessionUpdate", "kind", "status", "outcome"),
)
_FREE_FORM_FIELDS = ("rawInput", "rawOutput", "_meta", "data")


class SecretMasker:
    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self.known_secrets: list[str] = []  # longest first, because one secret may contain another
        for name, value in os.environ.items():  # the agent may inherit and print these
            if _SECRET_FIELD.fullmatch(name):
                self._register_secrets(name, value)

    def mask_file(self, data: bytes) -> bytes:
        for secret in self.known_secrets:
            for codec in ("utf-8", "utf-16-le", "utf-16-be"):
                data = data.replace(secret.encode(codec, "replace"), MASK.encode(codec))
        return data

    def mask_line(self, line: bytes, secrets: list[str]) -> bytes:
        """Mask the transcript `line` if it may contain one of `secrets`. The result is never longer."""
        is_encoded = b"\\u" in line or b'"base64"' in line
        if not (secrets and (is_encoded or any(dumps(secret)[1:-1] in line for secret in secrets))):
            return line
        step = loads(line)
        for action, value in step.items():
            if action in FILE_STEPS:
                step[action] = {name: self._mask_entry(entry) for name, entry in value.items()}
            elif action in (*MESSAGE_STEPS, "note"):
                step[action] = self.mask(value)
        return dumps(step)

    def _mask_entry(self, entry: Any) -> Any:
        """Mask one file entry of a step."""
        if type(entry) is str:
            return self.mask_file(entry.encode()).decode(errors="replace")
        if entry and "text" in entry:
            return entry | {"text": self._mask_entry(entry["text"])}
        if entry and "base64" in entry:
            masked = self.mask_file(base64.b64decode(entry["base64"]))
            return entry | {"base64": base64.b64encode(masked).decode()}
        return entry

    def mask_all(self, value: Any, name: str = "") -> Any:
        """Mask every string in `value`, except the names of variables, headers and login methods."""
        if type(value) is list:
            # In an argument list, the preceding argument is the value's name.
            names = [name, *(item if type(item) is str else name for item in value)]
            return list(map(self.mask_all, value, names, strict=False))
        if type(value) is dict:
            unmasked_keys = ("name", "methodId") if "value" in value else ("methodId",)
            return {
                key: item if key in unmasked_keys else self.mask_all(item, _get_field_name(key, value))
                for key, item in value.items()
            }
        if type(value) is not str:
            return MASK if type(value) is int and "pass" in name.lower() else value
        self._register_secrets(name, value)
        return MASK

    def mask(self, value: Any, field: str = "", is_free_form: bool = False) -> Any:
        """Mask secret fields and known secrets in `value`, which is a message or the value of `field`."""
        if type(value) is list:
            return [self.mask(item, field, is_free_form) for item in value]
        if type(value) is dict:
            masked = {}
            for key, item in value.items():
                name = _get_field_name(key, value)
                if _SECRET_FIELD.fullmatch(name) or (field == "mcpServers" and key in _SECRET_SERVER_FIELDS):
                    item = self.mask_all(item, name)
                else:
                    item = self.mask(item, key, is_free_form or key in _FREE_FORM_FIELDS)
                masked[self.mask(key) if is_free_form else key] = item
            return masked
        if type(value) is str and (is_free_form or field not in _PROTOCOL_FIELDS):
            for secret in self.known_secrets:
                value = value.replace(secret, MASK)
        return value

    def _register_secrets(self, name: str, value: str) -> None:
        """Add the secrets in `value` to `known_secrets`, including JSON-escaped and URL-decoded forms."""
        candidates = _NAMED_VALUE.findall(f"{name}={value}")
        if " " in value and _SECRET_FIELD.fullmatch(name):  # such as a passphrase
            candidates.append(value)
        if not value.startswith("/"):
            candidates += (part for part in _KEY_CANDIDATE.findall(value) if not _PLAIN_WORD.fullmatch(part))
        candidates += [
            *(json.dumps(candidate)[1:-1] for candidate in candidates),
            *map(urllib.parse.unquote, candidates),
        ]
        known_secrets = {
            *self.known_secrets,
            *(
                candidate
                for candidate in candidates
                if len(candidate) >= _MIN_SECRET_LENGTH and candidate not in self._workspace
            ),
        }
        if len(known_secrets) > _MAX_SECRETS:
            raise OSError(errno.E2BIG, f"the session has more than {_MAX_SECRETS} values that may be secrets")
        self.known_secrets = sorted(known_secrets, key=len, reverse=True)


def _get_field_name(key: str, fields: dict[str, Any]) -> str:
    """Return the name for `key`. ACP encodes variables and headers as {"name": ..., "value": ...}."""
    return str(fields.get("name")) if key == "value" else key
