"""Convert between JSON objects and attrs classes, with explicit keys and no type coercion."""

import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

_TYPE_NAMES = {str: "a string", int: "an integer", bool: "true or false", dict: "an object", list: "an array"}
_MAX_KEY_LENGTH = 100  # in an error message

converter = cattrs.Converter(detailed_validation=False)


class ParamsError(ValueError):
    """Invalid parameters. The message names the field, and never includes its value."""


def param(
    key: str,
    default: Any = attrs.NOTHING,
    *,
    low: int | None = None,
    high: int = 2**63 - 1,
    lenient: bool = False,
    description: str = "",
    **field_options: Any,
) -> Any:
    """Declare an attrs field with the JSON key `key`. `low` and `high` bound an integer, inclusively.

    A malformed `lenient` value counts as absent: ACP's `x-deserialize-default-on-error`.
    """
    metadata: dict[str, Any] = {"key": key, "lenient": lenient, "description": description}
    if low is not None:
        metadata["range"] = range(low, high + 1)
    return attrs.field(default=default, metadata=metadata, **field_options)


def get_key(field: attrs.Attribute[Any]) -> str:
    if "key" not in field.metadata:
        raise TypeError(f"Field {field.name!r} has no JSON key: declare it with param()")
    return str(field.metadata["key"])


@functools.cache
def get_params(cls: type) -> dict[str, attrs.Attribute[Any]]:
    """The constructor's fields by JSON key. Raises `TypeError` if one has no key."""
    return {get_key(field): field for field in attrs.fields(cls) if field.init}


def get_value_type(field: attrs.Attribute[Any]) -> Any:
    """The type of `field`, without `| None`."""
    is_optional = typing.get_origin(field.type) in (typing.Union, types.UnionType)
    return typing.get_args(field.type)[0] if is_optional else field.type


def structure[T](value: Any, cls: type[T], *, strict: bool = False) -> T:
    """Convert `value` to `cls`, or raise `ParamsError`. Unknown keys are ignored unless `strict`."""
    if type(value) is not dict:
        raise ParamsError("the parameters must be an object")
    if strict and (unknown_keys := value.keys() - (params := get_params(cls))):  # type: ignore[arg-type]
        expected = ", ".join(params) or "none"
        raise ParamsError(f"unknown parameter {min(unknown_keys)[:_MAX_KEY_LENGTH]!a} (expected: {expected})")
    try:
        result: T = _build_structure_hook(cls)(value, cls)  # type: ignore[arg-type]
    except KeyError as error:
        raise ParamsError(f"{error.args[0]} is missing") from None
    return result


def unstructure(value: Any) -> Any:
    """Convert an attrs instance to a dict, omitting default values. Return other values unchanged."""
    return value if type(value) is dict else _build_unstructure_hook(type(value))(value)  # type: ignore[arg-type]


@functools.cache
def _build_structure_hook(cls: type) -> Callable[[Any, type], Any]:
    fields: dict[str, Any] = {
        field.name: override(rename=key, struct_hook=_build_validator(field))
        for key, field in get_params(cls).items()
    }
    return make_dict_structure_fn(cls, converter, **fields)


@functools.cache
def _build_unstructure_hook(cls: type) -> Callable[[Any], Any]:
    if not attrs.has(cls):
        return lambda value: value
    fields: dict[str, Any] = {
        field.name: override(rename=key, omit_if_default=True) for key, field in get_params(cls).items()
    }
    return make_dict_unstructure_fn(cls, converter, **fields)


def _build_validator(field: attrs.Attribute[Any]) -> Callable[[Any, Any], Any]:
    expected_type = get_value_type(field)
    allowed_values = field.metadata.get("range")
    if typing.get_origin(expected_type) is Literal:
        allowed_values, expected_type = typing.get_args(expected_type), str
        description = "one of " + ", ".join(allowed_values)
    else:
        expected_type = typing.get_origin(expected_type) or expected_type
        description = _TYPE_NAMES[expected_type] + (
            f" from {allowed_values[0]} to {allowed_values[-1]}" if allowed_values else ""
        )

    def validate_value(value: Any, _: Any) -> Any:
        if type(value) is expected_type and (allowed_values is None or value in allowed_values):
            return value
        if expected_type is int and type(value) is float and value.is_integer():
            return validate_value(int(value), _)
        if field.metadata.get("lenient") or (value is None and field.default is not attrs.NOTHING):
            return field.default
        raise ParamsError(f"{get_key(field)} must be {description}")

    return validate_value
