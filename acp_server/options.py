"""How options are declared and validated. `settings.py` contains the declarations.

This module is imported before the agent starts, so validators import their dependencies lazily.
"""

import annotationlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self, dataclass_transform, get_args

Mode = Literal["endpoint", "host", "serve", "run", "mcp"]
MODES: tuple[Mode, ...] = get_args(Mode)

_TYPE_NAMES = {bool: "true or false", int: "a whole number", str: "a string"}


class SettingsError(ValueError):
    """An unknown option or an invalid value. The message is one line."""


class OptionValueError(SettingsError):
    """The option `name` has an invalid value. The message uses the option's command-line form."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"--{self.name}: {self.reason}"


class ValueType(NamedTuple):
    """The type of an option's value. `normalize` returns the normalized value, or raises `ValueError`."""

    type: type
    metavar: str = ""
    normalize: Callable[[Any], Any] = lambda value: value
    is_path: bool = False


class Option(NamedTuple):
    field: str  # the attribute of `Settings`
    name: str  # on the command line, in the config file and in transcripts
    negated_name: str | None  # the name that disables a boolean option
    value_type: ValueType
    help: str
    default: Any  # a tuple, if the option can be repeated
    mode_defaults: Mapping[str, Any]
    modes: tuple[Mode, ...]
    in_transcripts: bool

    @property
    def is_repeatable(self) -> bool:
        return type(self.default) is tuple

    def get_default(self, mode: Mode) -> Any:
        return self.mode_defaults.get(mode, self.default)

    def validate_type(self, value: Any) -> None:
        """Check the type of a `value` from a config file or a transcript."""
        type_name = _TYPE_NAMES[self.value_type.type]
        if not self.is_repeatable and type(value) is not self.value_type.type:
            raise SettingsError(f"takes {type_name}, not {value!r}")
        if self.is_repeatable and (type(value) is not list or set(map(type, value)) - {self.value_type.type}):
            raise SettingsError(f"takes a list, with {type_name} for each item, not {value!r}")

    def validate_value(self, value: Any) -> Any:
        """Return `value` normalized for `Settings`, or raise `SettingsError`."""
        try:
            if not self.is_repeatable:
                return self._normalize_value(value)
            if isinstance(value, str) or not hasattr(value, "__iter__"):
                raise ValueError(f"takes a list, not {value!r}")
            return tuple(map(self._normalize_value, value))
        except ValueError as error:
            raise OptionValueError(self.name, str(error)) from None

    def _normalize_value(self, value: Any) -> Any:
        if type(value) is not self.value_type.type and not (
            self.value_type.is_path and isinstance(value, os.PathLike)
        ):
            raise ValueError(f"takes {_TYPE_NAMES[self.value_type.type]}, not {value!r}")
        return self.value_type.normalize(value)


def option(
    name: str,
    value_type: ValueType,
    help: str,
    default: Any = None,
    *,
    negated_flag: str = "",
    modes: tuple[Mode, ...] = MODES,
    in_transcripts: bool = False,
    **mode_defaults: Any,
) -> Any:
    """Declare a field of an `OptionSet`. A keyword named after a mode sets that mode's default.

    An option with such a keyword is None until the mode is known. Set `in_transcripts` only on harmless
    options: a transcript is untrusted input, and must not name an output file or a program.
    """
    negated_name = (negated_flag or f"no-{name}") if value_type.type is bool else None
    return Option("", name, negated_name, value_type, help, default, mode_defaults, modes, in_transcripts)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class OptionSet:
    """An immutable set of validated options. An invalid value raises `SettingsError`.

    It is not a dataclass, because importing `dataclasses` would delay the agent's start.
    """

    options: ClassVar[tuple[Option, ...]] = ()
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        # FORWARDREF, because some annotations name types that are imported only for type checking.
        annotations = annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
        fields = {field: getattr(cls, field) for field in annotations}
        new_options = [
            declared._replace(field=field) for field, declared in fields.items() if type(declared) is Option
        ]
        cls.options = (*cls.options, *new_options)
        cls._defaults = (
            cls._defaults
            | fields
            | {
                declared.field: None if declared.mode_defaults else declared.default
                for declared in new_options
            }
        )

    def __init__(self, **values: Any) -> None:
        self._set_values(self._defaults | values)

    @classmethod
    def from_options(cls, mode: Mode, values_by_name: Mapping[str, Any], **extra_fields: Any) -> Self:
        """`values_by_name` is keyed by option name. Missing options get the defaults of `mode`."""
        return cls(
            **{
                declared.field: values_by_name.get(declared.name, declared.get_default(mode))
                for declared in cls.options
            },
            **extra_fields,
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} cannot be changed")

    def _set_values(self, values: dict[str, Any]) -> None:
        if unknown_fields := values.keys() - self._defaults.keys():
            raise TypeError(f"{type(self).__name__} has no {min(unknown_fields)!r}")
        for declared in self.options:
            is_unset = values.get(declared.field) is None and self._defaults[declared.field] is None
            if declared.field in values and not is_unset:
                values[declared.field] = declared.validate_value(values[declared.field])
        vars(self).update(values)
        self._validate_combination()

    def _validate_combination(self) -> None:
        """Raise `SettingsError` if some options conflict."""


def build_choice_type(*choices: str) -> ValueType:
    def validate_value(value: str) -> str:
        if value not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
        return value

    return ValueType(str, "|".join(choices), validate_value)


def build_regex_type(metavar: str, pattern: str, description: str) -> ValueType:
    def validate_value(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is not {description}")
        return value

    return ValueType(str, metavar, validate_value)


def build_integer_type(metavar: str, minimum: int, maximum: int = 2**63 - 1) -> ValueType:
    def validate_value(value: int) -> int:
        if not minimum <= value <= maximum:
            raise ValueError(f"{value} is outside the range {minimum} to {maximum}")
        return value

    return ValueType(int, metavar, validate_value)


def _normalize_host(value: str) -> str:
    from acp_server.hosts import HostPattern

    return str(HostPattern.parse(value))


def _normalize_path(value: str) -> str:
    if not os.fspath(value):
        raise ValueError("the path is empty")
    # Editors start the process without a shell to expand "~".
    return os.path.abspath(os.path.expanduser(value))


def _normalize_directory(value: str) -> str:
    if not os.path.isdir(path := _normalize_path(value)):
        raise ValueError(f"{os.fspath(value)!r} is not a folder")
    return path


def _resolve_extra_root(value: str) -> object:
    """Resolve the path only once, because the agent could replace it with a symlink between sessions."""
    from acp_server.fs.roots import Root

    return value if isinstance(value, Root) else _call_fs_validator(Root.from_path, _normalize_path(value))


def _validate_pattern(value: str) -> str:
    from acp_server.fs import PathRules

    _call_fs_validator(lambda pattern: PathRules(hide=[pattern]), value)
    return value


def _normalize_codec(value: str) -> object:
    from acp_server.fs import normalize_codec_name

    return _call_fs_validator(normalize_codec_name, value)


def _call_fs_validator(validator: Callable[[Any], object], value: str) -> object:
    from acp_server.fs import FsError

    try:
        return validator(value)
    except FsError as error:
        raise ValueError(error.message) from None


SWITCH = ValueType(bool)
FILE = ValueType(str, "FILE", _normalize_path, is_path=True)
DIRECTORY = ValueType(str, "DIR", _normalize_directory, is_path=True)
EXTRA_ROOT = ValueType(str, "PATH", _resolve_extra_root, is_path=True)
PATTERN = ValueType(str, "PATTERN", _validate_pattern)
CODEC = ValueType(str, "NAME", _normalize_codec)
HOST = ValueType(str, "HOST[:PORT]", _normalize_host)
