"""Extracts server URLs and environment variable names from an agent's config files."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from acp_server.agent.profiles.path_templates import PathTemplate

_MAX_CONFIG_BYTES = 16 * 1024 * 1024

DOLLAR_REFERENCE = r"\$\{?(\w+)\}?"  # $NAME or ${NAME}

_JSON_STRING = r'("(?:[^"\\]|\\.)*+"?)'
_ENV_ASSIGNMENT = r"""(?m)^[ \t]*(?:export )?(\w+)[ \t]*=[ \t]*["']?([^\s"']*)"""


class AgentConfigFile(NamedTuple):
    """A JSON, TOML or `.env` file. Keys are dotted paths, in which `*` matches any key or list item."""

    template: PathTemplate
    url_keys: tuple[str, ...] = ()
    variable_name_keys: tuple[str, ...] = ()  # keys whose value is a variable's name
    reference_pattern: str = ""  # regex for a variable reference in any value; group 1 is the name

    def extract_urls(self, content: Any, env: Mapping[str, str]) -> list[str]:
        urls = _get_strings(content, self.url_keys)
        if not self.reference_pattern:
            return urls
        return [re.sub(self.reference_pattern, lambda match: env.get(match[1], ""), url) for url in urls]

    def extract_variable_names(self, content: Any) -> list[str]:
        names = _get_strings(content, self.variable_name_keys)
        if self.reference_pattern:
            names += re.findall(self.reference_pattern, json.dumps(content))
        return [name for name in names if name.isidentifier()]


def read_config(path: str, writable_paths: Sequence[str]) -> Any:
    """Parse the config at `path`. Return None if it is missing, invalid, or writable by the agent."""
    try:
        if (
            not os.path.isfile(path)
            or os.path.getsize(path) > _MAX_CONFIG_BYTES
            or _traverses_writable_path(path, writable_paths)
        ):
            return None
        with open(path, encoding="utf-8-sig") as file:
            return _parse_config(path, file.read())
    except OSError, ValueError, RecursionError:
        return None  # The agent reports errors in its config itself.


def _parse_config(path: str, text: str) -> Any:
    if path.endswith(".env"):
        return dict(re.findall(_ENV_ASSIGNMENT, text))
    if path.endswith(".toml"):
        import tomllib

        return tomllib.loads(text)
    # Agents accept comments and trailing commas in JSON.
    for extension_pattern in (r"//[^\n]*|/\*.*?(?:\*/|\Z)", r",(?=\s*[]}])"):
        text = re.sub(f"{_JSON_STRING}|{extension_pattern}", r"\1", text, flags=re.DOTALL)
    return json.loads(text)


def _traverses_writable_path(path: str, writable_paths: Sequence[str]) -> bool:
    """Return whether `path`, or any symlink traversed to resolve it, is in one of `writable_paths`."""
    prefixes = tuple(os.path.join(os.path.realpath(root), "") for root in writable_paths)
    return any(f"{component}/".startswith(prefixes) for component in _walk_components(path))


def _walk_components(path: str) -> Iterator[str]:
    while (directory := os.path.dirname(path)) != path:
        component = os.path.normpath(os.path.join(os.path.realpath(directory), os.path.basename(path)))
        yield component
        if os.path.islink(component):
            yield from _walk_components(os.path.join(os.path.dirname(component), os.readlink(component)))
        path = directory


def _get_strings(content: Any, dotted_keys: Sequence[str]) -> list[str]:
    values = []
    for dotted_key in dotted_keys:
        nodes = [content]
        for key in dotted_key.split("."):
            nodes = [child for parent in nodes for child in _get_children(parent, key)]
        values += [value for value in nodes if isinstance(value, str)]
    return values


def _get_children(parent: Any, key: str) -> list[Any]:
    if isinstance(parent, dict):
        return list(parent.values()) if key == "*" else [parent.get(key)]
    return parent if isinstance(parent, list) and key == "*" else []
