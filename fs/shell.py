"""Quote paths in the commands and options that the user is told to type."""

import os
import shlex


def quote_shell_word(word: str) -> str:
    """Like `shlex.quote`, but with `$'...'` escapes for non-printable characters, which cannot be pasted."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(map(_escape_character, word)) + "'"


def _escape_character(character: str) -> str:
    if character.isprintable() and character not in "\\'!":
        return character
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
