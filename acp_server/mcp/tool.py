"""The `Tool` base class, argument declarations with their JSON schemas, and result formatting."""

import inspect
import os
import re
import typing
from typing import Any, ClassVar, Literal

import attrs

from acp_server.fs import FsError
from acp_server.operations import Operation, OperationResult
from acp_server.protocol.jsonrpc import dumps
from acp_server.protocol.params import ParamsError, get_params, get_value_type, param

Schema = dict[str, Any]

# The official TypeScript client disconnects once it has buffered more than 10 MiB
# (STDIO_DEFAULT_MAX_BUFFER_SIZE), which includes up to one 64 KiB read of the next message.
MAX_RESPONSE_BYTES = 10 * 1024 * 1024 - 64 * 1024
MAX_CONTENT_BYTES = MAX_RESPONSE_BYTES - 64 * 1024  # the rest is for the envelope
MAX_TEXT_BYTES = MAX_CONTENT_BYTES // 2  # as JSON; a text is repeated in `structuredContent`
_MAX_BYTES_PER_CHARACTER = 6  # as in \u0000

_JSON_TYPES = {str: "string", int: "integer", bool: "boolean"}
_MAX_ITEMS = 256
_CONTROLS_AND_SURROGATES = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Tool(Operation):
    """A subclass's fields are its arguments, and its docstring is the description sent to the model."""

    name: ClassVar[str]
    title: ClassVar[str]
    destructive: ClassVar[bool] = False
    idempotent: ClassVar[bool] = False
    returns_blocks: ClassVar[bool] = False  # structured `content` is an array of blocks instead of a string

    @classmethod
    def describe(cls) -> OperationResult:
        annotations = {"readOnlyHint": not cls.is_write, "openWorldHint": False}
        if cls.is_write:
            annotations |= {"destructiveHint": cls.destructive, "idempotentHint": cls.idempotent}
        content = {"type": "array", "items": {"type": "object"}} if cls.returns_blocks else {"type": "string"}
        return {
            "name": cls.name,
            "title": cls.title,
            "description": " ".join((inspect.getdoc(cls) or "").split()),
            "inputSchema": _build_class_schema(cls),
            "outputSchema": {"type": "object", "properties": {"content": content}, "required": ["content"]},
            "annotations": annotations,
        }

    @classmethod
    def build_error_result(cls, error: FsError) -> OperationResult:
        """Build an error result that matches the output schema, since some clients validate errors too."""
        text = f"{error.message} ({error.kind})"
        blocks = [{"type": "text", "text": text}]
        details = {"errorKind": error.kind, "hint": error.hint, "status": error.status}
        structured = {"content": blocks if cls.returns_blocks else text, **details}
        return {"content": blocks, "structuredContent": structured, "isError": True}


def argument(key: str, description: str, default: Any = attrs.NOTHING, **options: Any) -> Any:
    """Declare a tool's argument. `options` are those of `param`."""
    return param(key, default, high=2**53 - 1, description=description, **options)


def string_array_argument(key: str, description: str, default: Any = attrs.NOTHING) -> Any:
    def validate_items(_tool: object, _field: object, items: list[Any] | None) -> None:
        if items and (len(items) > _MAX_ITEMS or any(type(item) is not str for item in items)):
            raise ParamsError(f"{key} must be an array of at most {_MAX_ITEMS} strings")

    return argument(key, description, default, validator=validate_items)


def path_argument(key: str, description: str = "Absolute, or relative to the first allowed directory") -> Any:
    return argument(key, description, converter=expand_home)


def expand_home(path: str) -> str:
    """Expand a leading `~`, as the official server does. The result is confined like any other path."""
    return os.path.expanduser("~") + path[1:] if path.partition("/")[0] == "~" else path


def escape_control_characters(name: str) -> str:
    """Keep `name` on one line with minimal escaping, since the model opens files by the displayed name."""
    if name.isprintable():
        return name
    return _CONTROLS_AND_SURROGATES.sub(lambda match: ascii(match[0])[1:-1], name)


def fits_in_json(text: str, max_bytes: int) -> bool:
    """Whether the JSON encoding of `text`, without its quotes, takes at most `max_bytes`."""
    if len(text) * _MAX_BYTES_PER_CHARACTER <= max_bytes:
        return True
    return len(text) <= max_bytes and len(dumps(text)) - 2 <= max_bytes


def build_text_result(
    text: str, *, truncation_notice: str | None = None, extra_notice: str | None = None
) -> OperationResult:
    """Build a result, truncated to `MAX_TEXT_BYTES`. Notices go in a separate block, so that they cannot be
    mistaken for part of `text`.
    """
    max_bytes = MAX_TEXT_BYTES - len(dumps([truncation_notice, extra_notice]))
    if not fits_in_json(text, max_bytes):
        while not fits_in_json(text, max_bytes):
            length = min(len(text) * 3 // 4, max_bytes)
            text = text[: text.rfind("\n", 0, length) + 1 or length]
        reason = f"The text exceeds the limit of {MAX_TEXT_BYTES} bytes for one result."
        truncation_notice = f"{reason} {truncation_notice or ''}".rstrip()
    blocks = [{"type": "text", "text": text}]
    structured: OperationResult = {"content": text}
    if truncation_notice or extra_notice:
        structured["notice"] = " ".join(
            filter(None, [truncation_notice and f"This result was cut. {truncation_notice}", extra_notice])
        )
        structured["truncated"] = bool(truncation_notice)
        blocks.append({"type": "text", "text": f"[{structured['notice']}]"})
    return {"content": blocks, "structuredContent": structured}


def _build_class_schema(cls: Any) -> Schema:
    params = get_params(cls)
    properties = {key: _build_field_schema(field) for key, field in params.items()}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    required = [key for key, field in params.items() if field.default is attrs.NOTHING]
    return schema | {"required": required} if required else schema


def _build_field_schema(field: attrs.Attribute[Any]) -> Schema:
    schema = _build_type_schema(get_value_type(field)) | {"description": field.metadata["description"]}
    if "range" in field.metadata:
        schema["minimum"] = field.metadata["range"].start
    return schema if field.default in (None, attrs.NOTHING) else schema | {"default": field.default}


def _build_type_schema(annotation: Any) -> Schema:
    if typing.get_origin(annotation) is Literal:
        return {"type": "string", "enum": list(typing.get_args(annotation))}
    if typing.get_origin(annotation) is list:
        return {"type": "array", "items": _build_type_schema(typing.get_args(annotation)[0])}
    return _build_class_schema(annotation) if attrs.has(annotation) else {"type": _JSON_TYPES[annotation]}
