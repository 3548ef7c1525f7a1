"""Bracket expressions such as `[!a-z[:digit:]]`, with git's semantics."""

import re

# Matches one bracket expression. Possessive, so that an unclosed bracket fails without backtracking.
BRACKETS = r"\[[!^]?+\]?+(?>(?:\\.|\[:\w*:\]|[^\]\\])*)\]"

_ITEM = re.compile(r"\[:(?P<name>\w*):\]|\\?(?P<low>.)(?:-\\?(?P<high>.))?", re.S)
_CHARACTER_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x01-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}


def translate_brackets(brackets: str) -> str:
    """Translate `brackets` to a class for `re` or `re2`. Raise `ValueError` for an unknown `[:name:]`."""
    negated = brackets[1] in "!^"
    items = _ITEM.finditer(brackets[1 + negated : -1])
    return ("[^" if negated else "[") + "".join(map(_translate_item, items)) + "]"


def _translate_item(item: re.Match[str]) -> str:
    name, low, high = item.groups()
    if name is None:
        return f"{re.escape(low)}-{re.escape(high)}" if high and high > low else re.escape(low)
    if name not in _CHARACTER_CLASSES:
        raise ValueError(f"{item[0]} is not a character class")
    return _CHARACTER_CLASSES[name]
