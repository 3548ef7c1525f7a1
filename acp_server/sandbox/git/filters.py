"""Settings for clean and smudge filters that depend on files which the sandbox hides."""

import os
import re
from collections.abc import Iterator

from acp_server.fs.git.config import Setting
from acp_server.fs.git.repository import Repository
from acp_server.sandbox.git import disk

# Replaces git-crypt where its key is hidden. The arguments are the operation and the path.
GIT_CRYPT_STUB = rb"""
if [ "$1" = smudge ]; then
    # A checkout removes the file first, and must not write ciphertext. A diff may show it.
    test -e "$2" && exec cat
    printf '%s: the checkout is incomplete, and this file is missing until the user restores it.\n' "$2" >&2
else
    # Git also cleans unchanged files whose timestamp is as recent as the index. Their blob is known.
    ctime=$(stat -c %.9Z -- "$2" | sed -E 's/[.,]0*([0-9])/:\1/')
    git --literal-pathspecs ls-files --debug -- "$2" | grep -qx "  ctime: $ctime" &&
        cmp -s -- - "$2" && exec git cat-file blob ":0:$2"
fi
printf '%s: the git-crypt key is hidden. Ask the user to stage or check out this file.\n' "$2" >&2
exit 1
"""

_GIT_CRYPT_FILTER = re.compile(r"filter\.(git-crypt(?:-.+)?)\.clean")


def list_git_crypt_directories(repository: Repository) -> list[str]:
    """Return the key directories of all the worktrees."""
    worktrees = (entry.path for entry in disk.list_entries(f"{repository.common_dir}/worktrees"))
    directories = (f"{git_directory}/git-crypt" for git_directory in (repository.common_dir, *worktrees))
    return [
        directory for directory in directories if os.path.isdir(directory) and not os.path.islink(directory)
    ]


def make_git_crypt_settings(repository: Repository, stub_path: str) -> Iterator[Setting]:
    for key in repository.config.values:
        if match := _GIT_CRYPT_FILTER.fullmatch(key):
            yield f"filter.{match[1]}.clean", f"sh {stub_path} clean %f"
            yield f"filter.{match[1]}.smudge", f"sh {stub_path} smudge %f"
            yield f"diff.{match[1]}.textconv", "git hash-object --no-filters"
