"""FAT, NTFS and SMB open a file under names that no listing shows and no rule matches, such as `ENV~1`."""

import os
import re

from acp_server.fs.rules.rule_list import fold_path

# An 8.3 short name, a trailing dot or space, an NTFS stream, or a letter that only upper-casing makes ASCII.
POSSIBLE_ALIAS = re.compile(r"~\w|[. ](?![^/])|[:\N{LATIN SMALL LETTER DOTLESS I}]")


def has_unlisted_component(path: str) -> bool:
    """Whether a component of the absolute `path` exists, but is not an entry of its directory."""
    while path != "/":
        directory, name = os.path.split(path)
        if POSSIBLE_ALIAS.search(name) and os.path.lexists(path):
            try:
                names = os.listdir(directory)
            except OSError:
                names = [name]  # these file systems have no directory that can be searched but not listed
            if name not in names and fold_path(name) not in map(fold_path, names) and os.path.lexists(path):
                return True
        path = directory
    return False


def strip_ignored_suffixes(path: str) -> str:
    """Return the path that a write to `path` would create on these file systems."""
    return re.sub(r"(?<=[^/. ])[. ]++(?![^/])", "", path)
