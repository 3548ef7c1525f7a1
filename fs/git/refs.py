"""Read the refs of a git directory, in either storage format (see gitrepository-layout)."""

import os
from collections.abc import Callable, Iterable, Iterator

from acp_server.fs.git.files import UNAVAILABLE_ERRNOS, read_file_prefix
from acp_server.fs.git.reftable import MAX_STACK_BYTES, read_stack
from acp_server.fs.git.repository import Repository

ReadFile = Callable[[str], bytes]  # takes a path relative to the git directory; b"" if it is missing

_REFTABLE_HEAD = b"ref: refs/heads/.invalid"
_MAX_VALUE_LENGTH = 300
_MAX_SYMBOLIC_DEPTH = 5  # git's own limit


def uses_reftable(read_file: ReadFile) -> bool:
    """Decided by the placeholder in HEAD, since a linked worktree's git directory has no config."""
    return read_file("HEAD").strip() == _REFTABLE_HEAD


def read_refs(read_file: ReadFile, loose_names: Iterable[str]) -> dict[str, str]:
    """Map HEAD and each name under refs/ to an object ID, or to the target of a symbolic ref.

    `loose_names` are the paths under refs/ to read. Raise ValueError if a reftable is invalid.
    """
    if uses_reftable(read_file):
        refs = read_stack(read_file, with_logs=False).get_refs()
    else:
        lines = (line.partition(" ") for line in os.fsdecode(read_file("packed-refs")).split("\n"))
        refs = {name: value for value, _, name in lines if name.startswith("refs/")}
        refs |= {
            name: value
            for name in ("HEAD", *loose_names)
            if not name.endswith(".lock") and (value := _read_loose_ref(read_file, name))
        }
    return {
        name: value[:_MAX_VALUE_LENGTH]
        for name, value in refs.items()
        if name == "HEAD" or name.startswith("refs/")
    }


def read_head(read_file: ReadFile) -> str:
    """Return HEAD's target or object ID, or "" if it is missing."""
    if uses_reftable(read_file):
        return read_refs(read_file, ()).get("HEAD", "")
    return _read_loose_ref(read_file, "HEAD")


def read_reflog(read_file: ReadFile, ref_name: str) -> list[tuple[str, bytes]]:
    """Return each entry's new object ID and its stored form, oldest first."""
    if uses_reftable(read_file):
        return read_stack(read_file, with_logs=True).get_reflog(ref_name)
    lines = read_file(f"logs/{ref_name}").split(b"\n")[:-1]
    return [(os.fsdecode(b"".join(line.split(b" ")[1:2]))[:_MAX_VALUE_LENGTH], line) for line in lines]


def resolve_head(repository: Repository) -> tuple[str, str]:
    """Return the current branch's full name ("" if HEAD is detached) and its value ("" if it is unborn)."""
    branch, value = "", read_head(make_reader(repository.git_dir))
    for _ in range(_MAX_SYMBOLIC_DEPTH):
        if not value.startswith("refs/") or ".." in value:
            break
        branch, value = value, read_refs(make_reader(repository.common_dir), [value]).get(value, "")
    return branch, value


def read_all_refs(repository: Repository) -> dict[str, str]:
    """Return the shared refs, and the HEAD of this worktree."""
    refs = read_refs(make_reader(repository.common_dir), _list_loose_refs(repository.common_dir))
    return refs | {"HEAD": read_head(make_reader(repository.git_dir))}


def make_reader(git_directory: str) -> ReadFile:
    return lambda name: read_file_prefix(f"{git_directory}/{name}", MAX_STACK_BYTES)


def _read_loose_ref(read_file: ReadFile, name: str) -> str:
    return os.fsdecode(read_file(name)).strip().rpartition("\n")[2].removeprefix("ref: ")[:_MAX_VALUE_LENGTH]


def _list_loose_refs(git_directory: str) -> Iterator[str]:
    def raise_unless_unavailable(error: OSError) -> None:
        if error.errno not in UNAVAILABLE_ERRNOS:
            raise error

    for directory, _, names in os.walk(f"{git_directory}/refs", onerror=raise_unless_unavailable):
        yield from (f"{directory[len(git_directory) + 1 :]}/{name}" for name in names)
