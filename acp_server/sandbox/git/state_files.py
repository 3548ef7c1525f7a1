"""Git's state files that can make it execute or write something: todo lists, the index, and symlinks."""

import io
import os
import re
from collections.abc import Iterator

from acp_server import directories
from acp_server.fs.git.config import parse_settings
from acp_server.fs.git.files import MAX_CONFIG_BYTES, read_file_prefix
from acp_server.fs.git.index import read_index_entries
from acp_server.sandbox.git import disk

_TODO_FILES = ("rebase-merge/git-rebase-todo", "sequencer/todo")
_STRATEGY_FILES = ("rebase-merge/strategy", "rebase-apply/strategy", "sequencer/opts")
_DISABLED_EXEC_PREFIX = b"exec false # disarmed by acp-server: "
_EXEC_COMMAND = re.compile(
    rb"^[ \t\r]*(?!%b)(?:x|exec)[ \t]" % re.escape(_DISABLED_EXEC_PREFIX), re.MULTILINE
)
_MAX_INDEX_BYTES = 256 * 1024 * 1024


def list_sequencer_files(git_dir: str) -> list[str]:
    return [f"{git_dir}/{name}" for name in (*_TODO_FILES, *_STRATEGY_FILES)]


def disable_commands(file: str, content: bytes) -> bytes | None:
    """Return a safe version of the `content` of a sequencer `file`, or None if it must be quarantined."""
    if len(content) > MAX_CONFIG_BYTES:
        return None
    if file.endswith(_TODO_FILES):
        # The commands fail instead of being removed, or a rebase would appear to have passed its tests.
        return _EXEC_COMMAND.sub(_DISABLED_EXEC_PREFIX, content)
    # Git executes git-merge-STRATEGY, which is a path if STRATEGY contains a slash.
    is_config = file.endswith("/opts")
    names = [value for key, value in parse_settings(content) if key == "options.strategy"]
    return None if "/" in ("".join(names) if is_config else os.fsdecode(content)) else content


def list_symlinks(git_dir: str) -> list[str]:
    """Return the symlinks through which git could write a message or reflog to a hook or ~/.bashrc."""
    paths = [
        entry.path for entry in disk.list_entries(git_dir) if not entry.name.endswith(disk.QUARANTINE_SUFFIX)
    ]
    for name in ("logs", "reftable", "rebase-merge", "rebase-apply", "sequencer"):
        paths += () if os.path.islink(f"{git_dir}/{name}") else disk.walk_files(f"{git_dir}/{name}")
    return [
        path for path in paths if os.path.islink(path) and not os.readlink(path).startswith("refs/heads/")
    ]


def find_escaping_indexes(git_dir: str, hash_bytes: int) -> Iterator[str]:
    """Yield the indexes with an entry such as ../x.

    Git never writes one, but `git status` enters a submodule at that path.
    """
    state_directory = directories.get_state_directory()
    markers = {
        os.fsencode(os.path.basename(path) + "/")
        for path in (state_directory, os.path.realpath(state_directory))
    }
    for entry in disk.list_entries(git_dir):
        if re.fullmatch(r"index|sharedindex\.\w+", entry.name):
            content = read_file_prefix(os.path.realpath(entry.path), _MAX_INDEX_BYTES)
            # Parsing is slow, so search first. Only the state directory is unwatched, and only version 4
            # compresses names.
            needs_parsing = content[7:8] == b"\4" or any(marker in content for marker in markers)
            if needs_parsing and not _has_only_internal_paths(content, hash_bytes):
                yield entry.path


def _has_only_internal_paths(index: bytes, hash_bytes: int) -> bool:
    file = io.BytesIO(index)
    names = [name for name, _ in read_index_entries(file, hash_bytes)]
    if len(names) < int.from_bytes(index[8:12]) and file.read(1):
        return False  # some entries could not be parsed
    return not any(name[:1] == b"/" or b"/../" in b"/" + name for name in names)


def is_package_managed(path: str) -> bool:
    """Whether a package manager owns `path`. Such a path must be replaceable, so it is not protected."""
    return "/node_modules/" in path or os.path.exists(f"{os.path.dirname(path)}/../pyvenv.cfg")
