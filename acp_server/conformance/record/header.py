"""Builds a recording's header: the options that make a replay behave like the recorded session."""

import os
from collections.abc import Callable, Iterator

from acp_server import __version__
from acp_server.conformance.patterns import escape_placeholders
from acp_server.conformance.record.placeholders import PlaceholderEncoder
from acp_server.conformance.transcript import FLAG_DEFAULTS, FORMAT_VERSION, FileEntries
from acp_server.fs.observation import Observation
from acp_server.fs.rules import presets
from acp_server.fs.rules.rule_list import fold_path, to_absolute_pattern, to_literal_pattern
from acp_server.options import PATTERN, Mode
from acp_server.protocol.jsonrpc import Message
from acp_server.settings import Settings


def build_header(
    settings: Settings,
    placeholders: PlaceholderEncoder,
    track_root: Callable[[str], FileEntries],
    *,
    host: bool,
) -> Message:
    mode: Mode = "host" if host else "endpoint"
    options: Message = {}
    files: FileEntries = {}
    for option in Settings.options:
        value = getattr(settings, option.field)
        default = FLAG_DEFAULTS.get(option.name, option.get_default(mode))
        if not option.in_transcripts or value == default:
            continue
        if option.value_type.is_path:
            roots = [getattr(root, "given_path", root) for root in value]
            options[option.name] = list(map(placeholders.encode_path, roots))
            for root in roots:
                files |= track_root(root)
        elif option.value_type is PATTERN:
            options[option.name] = [
                variant for pattern in value for variant in _expand_pattern(pattern, placeholders)
            ]
        elif option.negated_name and not value:
            options[option.negated_name] = True
        else:
            options[option.name] = value
    return {
        "transcript": FORMAT_VERSION,
        "recordedBy": f"acp-server {__version__}",
        "mode": mode,
        "workspace": placeholders.workspace.lstrip("/"),
        "options": options,
        "files": files,
    }


def get_late_options(
    observation: Observation, settings: Settings, placeholders: PlaceholderEncoder
) -> Message:
    """Return options to append after the header.

    A committed `.env` is not hidden, but a replay has no git repository to show that it is committed.
    """
    path, was_allowed = observation.event.path, observation.before.data is not None
    if settings.hide_secrets and was_allowed and presets.is_secret(fold_path(path), False, 0):
        return {"hide": ["!" + placeholders.encode_path(to_literal_pattern(path))]}
    return {}


def _expand_pattern(pattern: str, placeholders: PlaceholderEncoder) -> Iterator[str]:
    """Yield each interpretation of `pattern`: `/a/b` is both root-relative and an absolute path.

    The absolute form needs a placeholder.
    """
    yield escape_placeholders(pattern)
    if (path := to_absolute_pattern(pattern)) and os.path.dirname(path.rstrip("/")) != "/":
        yield "!" * pattern.startswith("!") + placeholders.encode_path(path)
