"""The config file: TOML with option names as keys. The command line reads it; the library does not."""

import os
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from acp_server.options import OptionValueError, SettingsError
from acp_server.settings import OPTIONS, read_option

FORMAT_VERSION = 1

_MAX_CONFIG_BYTES = 1024 * 1024

OptionValues = dict[str, Any]  # by option name


class UserConfig(NamedTuple):
    path: str
    common: OptionValues
    profiles: Mapping[str, OptionValues]
    workspaces: Mapping[str, OptionValues]  # by resolved directory

    def find_table_directories(self, roots: Iterable[str]) -> list[str]:
        """Return the directories whose table applies to one of `roots`, outermost first."""
        resolved_roots = [os.path.realpath(root) + "/" for root in roots]
        matches = [
            name for name in self.workspaces if any(root.startswith(f"{name}/") for root in resolved_roots)
        ]
        return sorted(matches)

    def get_option_values(
        self, profile: str | None, directories: Iterable[str], names: Container[str]
    ) -> OptionValues:
        """Return the merged values of the options in `names`.

        Other options are not validated, so that a deleted path cannot prevent an undo.
        """
        tables = [
            self.common,
            self.profiles.get(profile or "", {}),
            *map(self.workspaces.__getitem__, directories),
        ]
        values = {name: value for name, value in merge_options(tables).items() if name in names}
        for name, value in values.items():
            try:
                OPTIONS[name].validate_value(value)
            except OptionValueError as error:
                raise SettingsError(f"{self.path}: {error.name}: {error.reason}") from None
        return values


def merge_options(layers: Iterable[OptionValues]) -> OptionValues:
    """Merge `layers`: a later value overrides an earlier one, and lists are concatenated."""
    values: OptionValues = {}
    for layer in layers:
        for name, value in layer.items():
            values[name] = [*values.get(name, ()), *value] if OPTIONS[name].is_repeatable else value
    return values


def load_config(path: str, *, required: bool) -> UserConfig:
    if not required and not os.path.lexists(path):
        return UserConfig(path, {}, {}, {})
    import tomllib

    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise ValueError(f"the config file exceeds {_MAX_CONFIG_BYTES} bytes")
        return _parse_config(path, tomllib.loads(data.decode("utf-8-sig")))
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"{path}: this is not UTF-8, which TOML must be; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path}: {error}") from None


def _parse_config(path: str, document: dict[str, Any]) -> UserConfig:
    if (version := document.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"unsupported version {version!r}; expected version {FORMAT_VERSION}")
    profiles, workspaces = _pop_tables(document, "profile"), _pop_tables(document, "workspace")
    by_directory: dict[str, OptionValues] = {}
    for name, table in workspaces.items():
        _require_absolute(f"[workspace.{name!r}]", name)
        directory = os.path.realpath(os.path.expanduser(name)).rstrip("/")
        by_directory[directory] = merge_options([by_directory.get(directory, {}), table])
    return UserConfig(path, _parse_options(document, ""), profiles, by_directory)


def _pop_tables(document: dict[str, Any], key: str) -> dict[str, OptionValues]:
    """Remove and parse the [KEY.NAME] tables. If the value of `key` is not a table, it is an option."""
    if type(document.get(key)) is not dict:
        return {}
    tables = document.pop(key)
    for name, table in tables.items():
        if type(table) is not dict:
            raise ValueError(f'{name!r} is directly under [{key}]; expected a named table, [{key}."NAME"]')
    return {name: _parse_options(table, f" in [{key}.{name!r}]") for name, table in tables.items()}


def _parse_options(table: dict[str, Any], location: str) -> OptionValues:
    values: OptionValues = {}
    for key, raw_value in table.items():
        try:
            option, value = read_option(key, raw_value)
        except SettingsError as error:
            raise ValueError(f"{key!r}{location} {error}") from None
        if option.name in values:
            raise ValueError(f"{key!r}{location} sets {option.name} a second time")
        for path in (value if option.is_repeatable else [value]) if option.value_type.is_path else ():
            _require_absolute(f"{key!r}{location}", path)
        values[option.name] = value
    return values


def _require_absolute(label: str, path: str) -> None:
    """Reject a relative `path`: its target would depend on the workspace, and be under its control."""
    if not os.path.isabs(os.path.expanduser(path)):
        raise ValueError(f"{label} takes a path that starts with / or ~/, not {path!r}")
