"""Redact the credentials in a repository's config, which even `git remote -v` would print to the agent."""

from collections.abc import Callable, Sequence

from acp_server.fs.git.credentials import has_credentials, parse_public_settings
from acp_server.fs.rules.path_rules import PathRules, format_exemption_option
from acp_server.sandbox.git.config_text import format_settings
from acp_server.session.notifier import format_code


class ConfigFilter:
    def __init__(self, rules: PathRules, notify_once: Callable[[str], None]) -> None:
        self.roots: Sequence[str] = ()  # patterns are relative to these
        self._rules, self._notify_once = rules, notify_once

    def redact_credentials(self, file: str, content: bytes) -> bytes:
        if not (
            has_credentials(content) and self._rules.anchor_to(self.roots).is_credential_hiding_enabled(file)
        ):
            return content
        override_option = format_exemption_option("--hide", file, self.roots)
        self._notify_once(
            f"Hidden from the agent: the credentials in {format_code(file)}. "
            f"To expose them, start acp-server with {format_code(override_option, truncate=False)}"
        )
        return format_settings(parse_public_settings(content))
