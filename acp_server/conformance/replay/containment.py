"""Confines a transcript, which is untrusted input, to its scratch directory.

The program under test may not validate paths, so all its arguments and messages are checked here.
"""

import json
import os
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from acp_server.conformance.patterns import format_value
from acp_server.conformance.replay.scratch import ScratchDirectory
from acp_server.conformance.transcript import PATH_FIELDS, Transcript
from acp_server.options import SettingsError
from acp_server.protocol.large_json import has_too_many_values
from acp_server.settings import read_option

_MCP_PATH_FIELDS = ("paths", "source", "destination")
_STRING_OR_FILLER = rb'"(?:[^"\\]++|\\.)*+"|((?:,\s*+(?:\{\}|\[\]|""|[-+.\w]++)\s*+(?=[,\]]))++)'


class ContainmentChecker:
    """Each method raises `ValueError` for input that would escape the scratch directory."""

    def __init__(self, scratch: ScratchDirectory, transcript: Transcript, *, may_run_commands: bool) -> None:
        """Set `may_run_commands` if the program is not acp-server, and so might execute commands."""
        self._scratch = scratch
        self._transcript = transcript
        self._may_run_commands = may_run_commands
        self._base_directories = {scratch.workspace}  # possible bases of a relative path

    def build_arguments(self) -> list[str]:
        """Return the transcript's options as `--name=value`, so that no value is parsed as an option."""
        arguments = []
        for name, value in self._transcript.options.items():
            try:
                option, value = read_option(name, value)
            except SettingsError as error:
                raise ValueError(f"the option {format_value(name)} {error}") from None
            if not option.in_transcripts:
                raise ValueError(f"a transcript cannot set {format_value(name)}")
            if option.negated_name:
                if value != self._transcript.flag_defaults[option.name]:
                    arguments.append(f"--{option.name if value else option.negated_name}")
                continue
            for item in self._scratch.bindings.build_value(value if type(value) is list else [value]):
                if option.value_type.is_path:
                    self._check_path(item, is_base=option.name == "workspace")
                arguments.append(f"--{option.name}={item}")
        return arguments

    def check_message(self, data: bytes) -> None:
        """Check the exact bytes to be sent, allowing for differences between JSON parsers."""
        for encoded in data.split(b"\n"):
            if has_too_many_values(encoded):
                encoded = _remove_filler(encoded)
            line = encoded.decode("utf-8-sig", "replace")
            try:
                fields = list(_iter_fields(json.loads(line, object_pairs_hook=tuple, strict=False)))
            except ValueError, RecursionError:
                if "/" in line or "\\" in line:
                    raise ValueError("a line that is not JSON cannot contain a slash or backslash") from None
                continue
            for name, value in fields:
                if type(value) is str:
                    self._check_text(name, value)
                if self._may_run_commands and _specifies_command(name, value):
                    raise ValueError("a message that specifies a command can be sent only to acp-server")

    def _check_text(self, name: str, text: str) -> None:
        is_mcp = self._transcript.mode == "mcp"
        if name in PATH_FIELDS or (is_mcp and name in _MCP_PATH_FIELDS):
            self._check_path(text, is_base=name == "cwd")
        elif is_mcp and name == "uri":  # a root that the MCP client declares
            for path in (urllib.parse.urlsplit(text).path, text.removeprefix("file://")):
                self._check_path(urllib.parse.unquote(path), is_base=True)

    def _check_path(self, path: str, *, is_base: bool) -> None:
        bases = [self._scratch.workspace] if path.startswith("/") else list(self._base_directories)
        for base in bases:
            self._scratch.require_inside(path, base)
        if is_base:
            self._base_directories.add(os.path.join(self._scratch.workspace, path))


def _remove_filler(line: bytes) -> bytes:
    """Remove the array elements that cannot contain a path from `line`, to limit the parser's memory use."""
    output, position = bytearray(), 0
    for match in re.finditer(_STRING_OR_FILLER, line):
        if match.start(1) >= 0:
            output += line[position : match.start()]
            position = match.end()
    return bytes(output + line[position:])


def _iter_fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (field name, value) recursively. Objects are tuples of pairs, which preserves duplicate keys."""
    if type(value) is list:
        for item in value:
            yield from _iter_fields(item, name)
        return
    yield name, value
    for key, item in value if type(value) is tuple else ():
        yield from _iter_fields(item, key)


def _specifies_command(name: str, value: Any) -> bool:
    return (name, value) == ("method", "terminal/create") or (name == "mcpServers" and type(value) is tuple)
