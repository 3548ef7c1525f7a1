"""Escape untrusted text for display."""

import io
import sys


def escape_unprintable(text: str) -> str:
    """Escape the non-printable characters of `text`, which a terminal may interpret or XML may forbid."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_unencodable_output() -> None:
    """Make stdout escape the characters that its encoding cannot represent."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
