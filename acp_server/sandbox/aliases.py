"""Detect file systems on which a mask can be bypassed by another spelling of the file's name.

A mount is attached to a dentry. In-kernel case-insensitive file systems (ext4 casefold, vfat, exfat) map all
spellings to one dentry, so masks hold. FUSE, 9p, virtiofs, NFS and SMB create one dentry for each spelling.
The probe only looks up names: it writes nothing, and does not depend on the name of the driver.
"""

import contextlib
import os
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from acp_server.fs.descriptors import closing
from acp_server.fs.errors import quote
from acp_server.fs.rules.rule_list import escape_path
from acp_server.fs.shell import quote_shell_word
from acp_server.fs.statfs import SMB_TYPES, get_file_system_type
from acp_server.sandbox.failures import UnprotectedError
from acp_server.sandbox.plan import (
    MountPlan,
    MountType,
    find_mount_point,
    get_parent_mount_type,
    is_in_directory,
)

_SWAP_ASCII_CASE = str.maketrans(string.ascii_letters, string.ascii_letters.swapcase())
_EXPOSING_KINDS = (MountType.READ, MountType.WRITE, MountType.OVERLAY)


def swap_ascii_case(name: str) -> str:
    return name.translate(_SWAP_ASCII_CASE)


def list_masked_paths(plan: MountPlan) -> set[str]:
    """Return the host path of each mount that restricts its parent mount, and of the directories between."""
    paths = set()
    for path, mount in plan.items():
        outer_kind = get_parent_mount_type(path, plan)
        is_restricted = mount.kind is MountType.HIDDEN or (
            outer_kind is MountType.WRITE and (mount.kind is not MountType.WRITE or mount.source)
        )
        while is_restricted and get_parent_mount_type(path, plan) in _EXPOSING_KINDS:
            parent = os.path.dirname(path)
            mount_point = find_mount_point(parent, plan) or ""
            if (host_path := (plan[mount_point].source or mount_point) + path[len(mount_point) :]) in paths:
                break
            paths.add(host_path)
            path = parent
    return paths


def require_no_aliases(paths: Iterable[str], granted_paths: Sequence[str]) -> None:
    """Raise `UnprotectedError` if a mount on one of `paths` would not mask all of its spellings."""
    for path in sorted(paths):
        if alias := find_alias(path):
            mount_point = _find_mount_point(path)
            raise UnprotectedError(
                f"The file system at {quote(mount_point)} also opens {quote(path)} "
                f"as {quote(alias)}, so the sandbox cannot hide or protect files there",
                _format_remedy(mount_point, granted_paths),
            )


def find_alias(path: str) -> str | None:
    """Return another name that opens `path` and bypasses a mount on it, if there is one."""
    directory, name = os.path.split(path)
    short_names = _guess_short_names(name)
    for alias in (*_list_spellings(name), *short_names):
        alias_path = f"{directory}/{alias}"
        if alias == name or not os.access(alias_path, os.F_OK, follow_symlinks=False):
            continue
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            closing(os.open(path, os.O_PATH | os.O_NOFOLLOW)) as fd,
            closing(os.open(alias_path, os.O_PATH | os.O_NOFOLLOW)) as alias_fd,
        ):
            if alias in short_names and not os.path.sameopenfile(fd, alias_fd):
                continue  # it is another file's short name
            is_same_dentry = os.readlink(f"/proc/self/fd/{fd}") == os.readlink(f"/proc/self/fd/{alias_fd}")
            # With `nocase`, SMB unifies letter case, but not the server's short names, which we cannot guess.
            if is_same_dentry and get_file_system_type(fd) not in SMB_TYPES:
                continue
            # The last test excludes a separate file that was deleted before the listing.
            if (
                alias not in os.listdir(directory)
                and os.fstat(alias_fd).st_nlink
                and os.path.lexists(alias_path)
            ):
                return alias
    return None


def _list_spellings(name: str) -> Iterator[str]:
    yield swap_ascii_case(name)
    yield f"{name}."  # Windows drops a trailing dot
    if "K" in name:
        yield name.replace("K", "\N{KELVIN SIGN}")  # normalisation maps it to K
    if not name.isascii():
        yield "".join(letter.swapcase() if len(letter.swapcase()) == 1 else letter for letter in name)
        yield unicodedata.normalize("NFC", name)
        yield unicodedata.normalize("NFD", name)


def _guess_short_names(name: str) -> list[str]:
    """Return the first 8.3 names that Windows generates. NTFS drivers open them, but do not list them."""
    base, extension = os.path.splitext(re.sub(r"[+,;=\[\]]", "_", name.upper().replace(" ", "").lstrip(".")))
    return [f"{base.replace('.', '')[:6]}~{number}{extension[:4]}" for number in range(1, 5)]


def _find_mount_point(path: str) -> str:
    directory = os.path.dirname(path)
    while not os.path.ismount(directory):
        directory = os.path.dirname(directory)
    return directory


def _format_remedy(mount_point: str, granted_paths: Sequence[str]) -> str:
    if any(is_in_directory(os.path.dirname(mount_point), granted) for granted in granted_paths):
        return f"Unmount it, or hide it with --hide {quote_shell_word(escape_path(mount_point))}"
    return "Move the directory to a Linux file system such as ext4 (in WSL, out of /mnt and into your home)"
