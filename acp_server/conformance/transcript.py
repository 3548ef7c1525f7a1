"""The transcript format: a header followed by steps, as JSON Lines. See docs/transcripts.md."""

import json
import re
from collections.abc import Iterable
from typing import Any, Literal

import attrs

from acp_server.conformance.patterns import format_value, get_operator, validate_pattern
from acp_server.protocol.jsonrpc import get_object, is_blank
from acp_server.protocol.params import get_params, param, structure
from acp_server.session.editor_notifier import SERVER_MESSAGE_META

FORMAT_VERSION = 2

# The flags that apply to a transcript unless its options override them.
FLAG_DEFAULTS = {"trusted": True, "sandbox": True, "history": True, "hide-secrets": True}
PATH_FIELDS = ("path", "cwd", "additionalDirectories")

# Maps each message action to the peer that the replay simulates, and whether that peer is the sender.
MESSAGE_STEPS = {
    "fromAgent": ("agent", True),
    "toAgent": ("agent", False),
    "fromEditor": ("editor", True),
    "toEditor": ("editor", False),
}
FILE_STEPS = ("put", "expect", "end")
_FILE_KINDS = ("text", "base64", "link", "folder", "fifo")
_EXPECTED_FILE_KINDS = (*_FILE_KINDS, "sha256", "any")

# Maps a file name to its entry, such as {"text": ...} or {"link": ...}, or to None if the file is absent.
FileEntries = dict[str, dict[str, Any] | None]


class TranscriptError(Exception):
    """A transcript is malformed, or requests a forbidden operation, at `line`."""

    def __init__(self, line: int, reason: object) -> None:
        super().__init__(str(reason))
        self.line = line


@attrs.frozen
class TranscriptStep:
    line: int
    action: str
    value: Any
    is_next: bool = False  # must match the next message; otherwise responses may arrive in any order


@attrs.define
class Transcript:
    title: str = param("title", "")
    mode: Literal["endpoint", "host", "mcp"] = param("mode", "endpoint")
    tags: list[str] = param("tags", attrs.Factory(list))
    workspace: str = param("workspace", "workspace")  # relative to the `${outside}` directory
    options: dict[str, Any] = param("options", attrs.Factory(dict))
    files: dict[str, Any] = param("files", attrs.Factory(dict))
    recorded_by: str = param("recordedBy", "")
    flag_defaults: dict[str, bool] = attrs.field(factory=dict, init=False)  # overridden by `options`
    steps: list[TranscriptStep] = attrs.field(factory=list, init=False)
    line: int = attrs.field(default=1, init=False)  # line number of the header

    @property
    def is_truncated(self) -> bool:
        """Whether this is a recording without an `end` step."""
        return bool(self.recorded_by) and not (self.steps and self.steps[-1].action == "end")


def is_internal_message(message: Any) -> bool:
    """Return whether acp-server originated `message`: a notice, an approval request or its command list."""
    return get_object(message, "params", "_meta") == SERVER_MESSAGE_META


def parse_transcript(lines: Iterable[bytes]) -> Transcript:
    """Parse `lines`, which must include their line terminators. Raises `TranscriptError`."""
    transcript = None
    for line_number, line in enumerate(lines, 1):
        if is_blank(line):
            continue
        try:
            fields = _parse_line(line)
            if transcript is None:
                transcript = _parse_header(fields)
                transcript.line = line_number
            elif fields.keys() == {"options"}:
                _add_options(transcript.options, fields["options"])
            elif fields.keys() != {"note"}:
                transcript.steps.append(_parse_step(line_number, fields, transcript))
        except (ValueError, RecursionError) as error:
            if transcript and transcript.recorded_by and not line.endswith(b"\n"):
                break  # the recorder was killed while it wrote this line
            raise TranscriptError(line_number, error) from None
    if transcript is None:
        raise TranscriptError(1, "the file is empty")
    return transcript


def _parse_line(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line.decode("utf-8-sig"))
    except UnicodeError:
        raise ValueError("not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not one JSON value on one line: {error.msg} (column {error.pos + 1})") from None
    if type(fields) is not dict:
        raise ValueError("each line must be a JSON object")
    return fields


def _parse_header(fields: dict[str, Any]) -> Transcript:
    if "transcript" not in fields:
        raise ValueError(f'not a transcript, which starts with {{"transcript": {FORMAT_VERSION}, ...}}')
    flag_defaults = _migrate_flag_defaults(fields.pop("transcript"))
    _reject_unknown_fields(fields, ["transcript", *get_params(Transcript)])
    transcript = structure({name: value for name, value in fields.items() if value is not None}, Transcript)
    transcript.flag_defaults = flag_defaults
    if not all(type(tag) is str for tag in transcript.tags):
        raise ValueError("tags must be strings")
    transcript.files = _parse_files(transcript.files, matching=False)
    return transcript


def _migrate_flag_defaults(version: Any) -> dict[str, bool]:
    """Return the flag defaults of format `version`, which are the only difference between the versions.

    They are not merged into `options`, which become arguments that another program may reject.
    """
    if version not in (1, FORMAT_VERSION):
        raise ValueError(
            f"unsupported format version {format_value(version)}; the maximum is {FORMAT_VERSION}"
        )
    overrides = {"sandbox": False, "history": False, "hide-secrets": False} if version == 1 else {}
    return FLAG_DEFAULTS | overrides


def _add_options(options: dict[str, Any], additions: Any) -> None:
    """Extend `options` with `additions`. The recorder discovers some options after writing the header."""
    for name, items in additions.items() if type(additions) is dict else [("", additions)]:
        if type(items) is not list or type(options.setdefault(name, [])) is not list:
            raise ValueError("after the header, options can only add to lists")
        options[name] += items


def _parse_step(line: int, fields: dict[str, Any], transcript: Transcript) -> TranscriptStep:
    _reject_unknown_fields(fields, [*MESSAGE_STEPS, *FILE_STEPS, "next", "note"])
    actions = fields.keys() - {"next", "note"}
    if len(actions) != 1:
        raise ValueError(f"a step must have exactly one of {', '.join([*MESSAGE_STEPS, *FILE_STEPS])}")
    if transcript.steps and transcript.steps[-1].action == "end":
        raise ValueError("no step can follow the end")
    action = actions.pop()
    value = fields[action]
    if action in FILE_STEPS:
        return TranscriptStep(line, action, _parse_files(value, matching=action != "put"))
    side, sends = MESSAGE_STEPS[action]
    if side == "editor" and transcript.mode != "host":
        raise ValueError(f'{action} needs "mode": "host" in the header')
    is_text = type(value) is str or get_operator(value)
    if not (sends if is_text else type(value) in (dict, list)):
        raise ValueError(f"{action} takes a message, a batch{' or a line of text' if sends else ''}")
    validate_pattern(value, matching=not sends)
    return TranscriptStep(line, action, _add_jsonrpc_field(value), fields.get("next") is True)


def _add_jsonrpc_field(message: Any) -> Any:
    """Add the "jsonrpc" field, which a transcript may omit."""
    if type(message) is list:
        return [_add_jsonrpc_field(item) for item in message]
    return {"jsonrpc": "2.0"} | message if type(message) is dict and not get_operator(message) else message


def _parse_files(value: Any, *, matching: bool) -> FileEntries:
    if type(value) is not dict:
        raise ValueError("files must be an object keyed by file name")
    return {name: None if entry is None else _parse_entry(entry, matching) for name, entry in value.items()}


def _parse_entry(entry: Any, matching: bool) -> dict[str, Any]:
    fields = entry if type(entry) is dict and not get_operator(entry) else {"text": entry}
    kinds = _EXPECTED_FILE_KINDS if matching else _FILE_KINDS
    _reject_unknown_fields(fields, [*kinds, "mode", "encoding"])
    if len(fields.keys() & kinds) != 1:
        raise ValueError(f"a file entry must have exactly one of {', '.join(kinds)}")
    for name, value in fields.items():
        if name in ("folder", "fifo", "any"):
            if value is not True:
                raise ValueError(f"{name} takes true")
        elif type(value) is not str and not (name == "text" and get_operator(value)):
            raise ValueError(f"{name} takes a string")
        validate_pattern(value, matching=matching)
    if not re.fullmatch("[0-7]{3}", fields.get("mode", "644")):
        raise ValueError('a mode is three octal digits, such as "644"')
    return fields


def _reject_unknown_fields(fields: dict[str, Any], known_fields: Iterable[str]) -> None:
    if unknown := sorted(fields.keys() - known_fields):
        raise ValueError(
            f"unknown field {format_value(unknown[0])}; expected one of {', '.join(known_fields)}"
        )
