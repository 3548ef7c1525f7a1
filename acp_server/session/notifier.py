"""The interface for messages to the user, and the escaping of untrusted text in Markdown."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from acp_server.printable import escape_unprintable

_MAX_CODE_SPAN_LENGTH = 300


class PermissionChoice(NamedTuple):
    """An option of a permission request. Editors expect at most one of each `kind`."""

    kind: Literal["allow_once", "allow_always", "reject_once", "reject_always"]
    label: str


class Notifier:
    """Sends one session's messages to the user.

    This base class discards them, for sessions without a user.
    """

    can_request_choice = False
    is_chat = False  # whether the user is in an editor's chat, rather than in a terminal

    def send_notice(self, markdown: str) -> None:
        """Send `markdown` immediately. Untrusted text in it must be escaped with `format_code`."""

    def show_diff(self, path: str, before: str | None, after: str, title: str) -> None:
        """Show a diff of `path`. `before` is None for a new file. `title` is Markdown."""

    async def request_choice(
        self, title: str, choices: Sequence[PermissionChoice]
    ) -> PermissionChoice | None:
        """Request one of `choices` during a turn.

        `title` is the complete question. Returns None if the request was cancelled or the turn ended.
        """
        return None

    def cancel_choice_requests(self) -> None:
        """Make every pending `request_choice` return None."""

    def format_command(self, command: str) -> str:
        """Return the text that the user types to run the built-in `command`, such as `undo`."""
        return f"acp-server {command}"


def format_code(text: str, *, truncate: bool = True) -> str:
    """Return a Markdown code span that displays `text` literally, whatever characters it contains.

    Pass `truncate=False` for text that the user must type.
    """
    text = escape_unprintable(
        text[:_MAX_CODE_SPAN_LENGTH] + "..." if truncate and len(text) > _MAX_CODE_SPAN_LENGTH else text
    )
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if len(fence) > 1 or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"
