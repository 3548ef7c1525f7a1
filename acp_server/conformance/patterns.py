"""Transcript values: placeholders, builders for long strings, and matchers for values that vary.

An object whose only key starts with `$` is an operator. `${$}` is the escape for a literal dollar sign.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from acp_server.fs.matching import get_common_prefix
from acp_server.protocol.large_json import RawJson

MAX_BUILT_CHARACTERS = 256 * 1024 * 1024  # per transcript
ABSENT: Any = object()

_PLACEHOLDER = re.compile(r"\$\{(workspace|outside|\$)\}")
_MAX_DISPLAY_CHARACTERS = 160
_JSON_TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
}

# Maps each operator to a description of its argument and a predicate that validates it.
_Grammar = dict[str, tuple[str, Callable[[Any], bool]]]
_BUILDERS: _Grammar = {
    "$repeat": (
        "a string and a count",
        lambda argument: type(argument) is list and list(map(type, argument)) == [str, int],
    ),
    "$join": ("an array", lambda argument: type(argument) is list),
    "$load": ("a name", lambda argument: type(argument) is str),
}
_MATCHERS: _Grammar = {
    "$any": (
        "true or the name of a JSON type",
        lambda argument: argument is True or argument in _JSON_TYPE_NAMES.values(),
    ),
    "$absent": ("true", lambda argument: argument is True),
    "$contains": ("a string", lambda argument: type(argument) is str),
    "$save": ("a name", lambda argument: type(argument) is str),
    "$oneOf": ("an array", lambda argument: type(argument) is list),
    "$allOf": ("an array", lambda argument: type(argument) is list),
    "$not": ("a value", lambda _: True),
    "$exact": ("a value", lambda _: True),
    "$like": ("a value", lambda _: True),
}


class PatternError(ValueError):
    """A malformed operator, or a value that cannot be built."""


def get_operator(value: Any) -> str | None:
    key = next(iter(value)) if type(value) is dict and len(value) == 1 else ""
    return key if key.startswith("$") and not key.startswith("${") else None


def validate_pattern(value: Any, *, matching: bool) -> None:
    """Raise `PatternError` for an invalid operator. Matchers are allowed only if `matching` is true."""
    if name := get_operator(value):
        if name not in _BUILDERS | _MATCHERS:
            raise PatternError(f"{format_value(name)} is not an operator; escape a literal $ as ${{$}}")
        if name in _MATCHERS and not matching:
            raise PatternError(f"{name} is a matcher, which is valid only in an expected value")
        description, is_valid = (_BUILDERS | _MATCHERS)[name]
        if not is_valid(value[name]):
            raise PatternError(f"{name} takes {description}")
        matching = name in _MATCHERS
    for item in value.values() if type(value) is dict else value if type(value) is list else ():
        validate_pattern(item, matching=matching)


def escape_placeholders(text: str) -> str:
    """Escape the substrings of `text` that would be parsed as placeholders."""
    return _PLACEHOLDER.sub(r"${$}{\1}", text)


def escape_key(key: str) -> str:
    return "${$}" + escape_placeholders(key[1:]) if key.startswith("$") else escape_placeholders(key)


def format_value(value: Any) -> str:
    """Format `value` as JSON, truncated for a report."""
    text = "nothing" if value is ABSENT else json.dumps(value, ensure_ascii=False, default=_format_raw_json)
    return text if len(text) <= _MAX_DISPLAY_CHARACTERS else text[:_MAX_DISPLAY_CHARACTERS] + "..."


def _format_raw_json(value: RawJson) -> str:
    return f"({len(value.data)} bytes of JSON)"


class Bindings:
    """The values of the placeholders and of the `$save` names in one replay."""

    def __init__(self, placeholders: Mapping[str, str]) -> None:
        self._placeholders = {**placeholders, "$": "$"}
        self._saved: dict[str, Any] = {}
        self._remaining_characters = MAX_BUILT_CHARACTERS

    def expand_placeholders(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self._placeholders[match[1]], text)

    def build_value(self, value: Any) -> Any:
        """Evaluate the builders and placeholders in `value`, and return plain JSON."""
        match get_operator(value), value:
            case "$repeat", {"$repeat": [text, count]}:
                text, count = self.expand_placeholders(text), max(count, 0)
                self._consume_budget((len(text) or 1) * count)
                return text * count
            case "$join", {"$join": items}:
                pieces = self.build_value(items)
                if not all(type(piece) is str for piece in pieces):
                    raise PatternError("$join takes strings")
                return "".join(pieces)
            case "$load", {"$load": name}:
                if name not in self._saved:
                    raise PatternError(f"nothing has been saved as {format_value(name)}")
                self._consume_budget(len(str(self._saved[name])))
                return self._saved[name]
            case _, dict():
                return {self.expand_placeholders(key): self.build_value(item) for key, item in value.items()}
            case _, list():
                return [self.build_value(item) for item in value]
        return self.expand_placeholders(value) if type(value) is str else value

    def matches(self, pattern: Any, actual: Any) -> bool:
        return next(self.find_differences(pattern, actual), None) is None

    def find_differences(
        self, pattern: Any, actual: Any, json_path: str = "", exact: bool = False
    ) -> Iterator[str]:
        """Yield each mismatch between `actual` and `pattern`. Extra keys are allowed unless `exact`."""
        name = get_operator(pattern)
        if type(actual) is RawJson:  # parsed only if a pattern refers to it
            actual = json.loads(bytes(actual.data))
        if name == "$exact":
            yield from self.find_differences(pattern[name], actual, json_path, True)
        elif name == "$allOf":
            for subpattern in pattern[name]:
                yield from self.find_differences(subpattern, actual, json_path, exact)
        elif name in _MATCHERS:
            if not self._satisfies(name, pattern[name], actual):
                yield _format_difference(json_path, pattern, actual)
        elif not name and type(pattern) is dict and type(actual) is dict:
            expected_fields = {self.expand_placeholders(key): item for key, item in pattern.items()}
            extra_fields = {key: {"$absent": True} for key in actual if exact and key not in expected_fields}
            for key, item in (expected_fields | extra_fields).items():
                child_path = f"{json_path}.{key}" if json_path else key
                yield from self.find_differences(item, actual.get(key, ABSENT), child_path, exact)
        elif type(pattern) is list and type(actual) is list and len(pattern) == len(actual):
            for index, item in enumerate(pattern):
                yield from self.find_differences(item, actual[index], f"{json_path}[{index}]", exact)
        else:
            expected = self.build_value(pattern) if name or type(pattern) is str else pattern
            if expected != actual or _JSON_TYPE_NAMES[type(expected)] != _JSON_TYPE_NAMES[type(actual)]:
                yield _format_difference(json_path, expected, actual)

    def _satisfies(self, matcher: str, argument: Any, actual: Any) -> bool:
        match matcher:
            case "$absent":
                return actual is ABSENT
            case "$not":
                return not self.matches(argument, actual)
            case "$oneOf":
                return any(self.matches(subpattern, actual) for subpattern in argument)
            case "$contains":
                return type(actual) is str and self.expand_placeholders(argument) in actual
            case "$like":
                return _JSON_TYPE_NAMES[type(argument)] == _JSON_TYPE_NAMES.get(type(actual))
            case "$save" if actual is not ABSENT:
                self._saved[argument] = actual
                return True
        return actual is not ABSENT and argument in (True, _JSON_TYPE_NAMES[type(actual)])

    def _consume_budget(self, characters: int) -> None:
        self._remaining_characters -= characters
        if self._remaining_characters < 0:
            raise PatternError(f"a transcript builds at most {MAX_BUILT_CHARACTERS} characters")


def _format_difference(json_path: str, expected: Any, actual: Any) -> str:
    json_path = json_path or "(root)"
    if type(expected) is type(actual) is str and max(len(expected), len(actual)) > _MAX_DISPLAY_CHARACTERS:
        common_prefix = get_common_prefix(expected, actual)
        start = max(0, len(common_prefix) - 20)
        json_path += f" (from character {start} of {len(expected)}; got {len(actual)})"
        expected, actual = expected[start:], actual[start:]
    return f"{json_path}: expected {format_value(expected)}, got {format_value(actual)}"
