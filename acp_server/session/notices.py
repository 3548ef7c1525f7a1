"""Notices for the user at the end of a turn. Editors show little or nothing of a denied request."""

from typing import NamedTuple

from acp_server.fs import ErrorKind, FsError
from acp_server.session.notifier import format_code

_MAX_STORED = 1000
_MAX_DISPLAYED = 5

_REASONS: dict[ErrorKind, str] = {
    "path_outside_workspace": "it is outside the workspace",
    "symlink_escape": "a link is in the way",
    "untrusted_workspace": "the workspace is read-only",
    "hash_mismatch": "it has changed since the agent read it",
    "file_too_large": "it is too large",
    "binary_file": "it is not text in a known encoding",
}
_REASONS_BY_OPTION = {"--hide": "it is hidden", "--protect": "it is protected"}


class Denial(NamedTuple):
    """A denied operation and how to allow it. Both fields are Markdown."""

    description: str  # such as "writing `a`: it is protected"
    remedy: str | None = None  # such as "`--protect '!a'`"

    @classmethod
    def from_error(cls, verb: str, path: str, error: FsError) -> Denial:
        option = "--trusted" if error.kind == "untrusted_workspace" else error.option
        option_reason = _REASONS_BY_OPTION.get(option.partition(" ")[0]) if option else None
        reason = option_reason or _REASONS.get(error.kind) or format_code(error.cause)
        return cls(f"{verb} {format_code(path)}: {reason}", option and format_code(option, truncate=False))


class NoticeQueue:
    """The pending notices of one session."""

    def __init__(self) -> None:
        self.denials: dict[object, Denial] = {}  # keyed, so that a later success can remove an entry
        self._texts: dict[str, None] = {}

    def add_denial(self, denial: Denial, key: object) -> None:
        if len(self.denials) < _MAX_STORED:
            self.denials[key] = denial

    def remove_denial(self, key: object) -> None:
        self.denials.pop(key, None)

    def add_notice(self, markdown: str) -> None:
        if len(self._texts) < _MAX_STORED:
            self._texts[markdown] = None

    def pop_message(self) -> str:
        """Clear the pending notices and return them as one message, which is empty if there are none."""
        denials, texts = list(self.denials.values()), list(self._texts)
        self.denials, self._texts = {}, {}
        return "\n\n".join([*texts, *([_format_denials(denials)] if denials else [])])


def _format_denials(denials: list[Denial]) -> str:
    lines = [f"{description}.{_format_remedy(remedy)}" for description, remedy in denials]
    if len(lines) == 1:
        return f"Refused {lines[0]}"
    if len(lines) > _MAX_DISPLAYED + 1:
        overflow_marker = "+" if len(lines) == _MAX_STORED else ""
        lines[_MAX_DISPLAYED:] = [f"and {len(lines) - _MAX_DISPLAYED}{overflow_marker} more."]
    return "Refused:\n" + "".join(f"\n- {line}" for line in lines)


def _format_remedy(remedy: str | None) -> str:
    """State that an option belongs on the command line, or the user would type it into the chat."""
    if remedy is None:
        return ""
    is_option = remedy.lstrip("` ").startswith("--")
    return f" To allow it, start acp-server with {remedy}" if is_option else f" To allow it: {remedy}"
