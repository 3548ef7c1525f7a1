"""The metadata of version control systems other than git, whose formats we do not parse.

Its files refer to each other, so an undo restores all of them or none.
"""

import re

from acp_server.fs.history.trees import TreeNode, TreeStore, is_directory, is_same_node
from acp_server.fs.history.vcs_caches import is_equivalent

DIRECTORY_NAMES = frozenset({".jj", ".hg", ".sl", ".svn", ".bzr", ".pijul", "_darcs"})
# A Fossil checkout's database, which refers to rows of the repository's database.
FOSSIL_CHECKOUT_NAMES = frozenset({".fslckout", "_FOSSIL_"})

_DIRECTORY = re.compile(f"/(?:{'|'.join(map(re.escape, sorted(DIRECTORY_NAMES)))})(?=/|\\Z)")
_FOSSIL_FILE = re.compile(r"(?:\.fslckout|_FOSSIL_|.*\.fossil)(?:-journal|-wal|-shm)?", re.DOTALL)
# These can name programs to run, so a change to one is listed separately.
_CONFIG_FILE = re.compile(
    r"/(?:\.hg/hgrc(?:-not-shared)?|\.(?:sl|pijul)/config|\.jj/(?:repo/|workspace-)config\.toml"
    r"|\.bzr/branch/branch\.conf|_darcs/prefs/(?:defaults|prefs))\Z"
)


def find_directory(path: str) -> str | None:
    """Return the outermost metadata directory that is `path` or contains it."""
    match = _DIRECTORY.search(path)
    return path[: match.end()] if match else None


def is_directory_name(path: str) -> bool:
    return path.rpartition("/")[2] in DIRECTORY_NAMES


def is_config_file(path: str) -> bool:
    return _CONFIG_FILE.search(path) is not None


def select_metadata_names(names: set[str]) -> list[str]:
    """Return the entries of one directory that are restored together."""
    selected = names & DIRECTORY_NAMES
    if not names.isdisjoint(FOSSIL_CHECKOUT_NAMES):
        selected |= set(filter(_FOSSIL_FILE.fullmatch, names))
    return sorted(selected)


def has_changed_since(
    tree_store: TreeStore,
    path: str,
    before: TreeNode | None,
    after: TreeNode | None,
    current: TreeNode | None,
) -> bool:
    """Whether `current` differs from `after`, other than by the work of an interrupted undo to `before`."""
    if is_same_node(current, before) or is_equivalent(tree_store, path, after, current):
        return False
    if not (is_directory(current) and (is_directory(after) or is_directory(before))):
        return True
    before_children = tree_store.get_children(before)
    return any(
        has_changed_since(tree_store, f"{path}/{name}", before_children.get(name), after_child, current_child)
        for name, after_child, current_child in tree_store.iter_changed_children(after, current)
    )
