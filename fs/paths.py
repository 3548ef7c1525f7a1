"""Path resolution with the kernel's semantics, confined to the roots.

Inside a root, each component is opened relative to its parent's descriptor with O_NOFOLLOW; symlinks are read
and resolved here. An operation receives the last directory's descriptor and a name, so a symlink swapped in
later cannot redirect it. For a path without symlinks or "..", openat2 does the same in one call.

Nothing outside the roots is opened. A path may traverse a root's ancestors, or a symlink that points to a
root. Every other path gets the same error, whether or not it exists.
"""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterable

from acp_server.fs.descriptors import TRAVERSAL_FLAGS
from acp_server.fs.errors import FsError, OutsideError, quote
from acp_server.fs.limits import MAX_PATH_LENGTH
from acp_server.fs.openat2 import open_without_symlinks
from acp_server.fs.resolved_path import READ_FLAGS as READ_FLAGS
from acp_server.fs.resolved_path import PathStep
from acp_server.fs.resolved_path import ResolvedPath as ResolvedPath
from acp_server.fs.roots import Root as Root
from acp_server.fs.roots import StrPath as StrPath

_MAX_SYMLINKS = 40  # the same limit as Linux
_MAX_STEPS = 16_384
_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_DOT_COMPONENT = re.compile(r"/\.\.?(?![^/])")  # matches a "." or ".." component


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or a descendant of it. Both must be absolute and resolved."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def relative_to(path: str, directory: str) -> str:
    """Return `path` relative to `directory`, which must contain it."""
    return path[len(directory) :].lstrip("/") or "."


def open_subdirectory(name: str, parent_fd: int) -> int:
    return os.open(name, _DIRECTORY_FLAGS, dir_fd=parent_fd)


class Resolver:
    """Resolves paths within a set of roots. Relative paths start at the first root."""

    def __init__(
        self, roots: Iterable[Root], on_detour: Callable[[str, bool], None] = lambda *_: None
    ) -> None:
        """`on_detour(path, is_link)` is called for each symlink followed and each directory left by "..".

        It may raise to deny the path. The resolved path contains neither, so the path rules would otherwise
        never check them.
        """
        self._on_detour = on_detour
        all_roots = list(roots)
        # The file system root is represented as "", so that appending a component is always `+ "/" + name`.
        self._primary_root = all_roots[0].path.rstrip("/")
        # A nested root is reached by traversal, like any other directory that could be swapped.
        outermost = [
            root
            for root in all_roots
            if not any(root.path != other.path and other.contains_path(root.path) for other in all_roots)
        ]
        self._directory_roots = {root.path.rstrip("/"): root for root in outermost if root.is_directory}
        self._file_roots = {root.path: root for root in outermost if not root.is_directory}
        self._prefixes = tuple(path + "/" for path in self._directory_roots)
        self._ancestors = {
            path[:end]
            for path in (*self._directory_roots, *self._file_roots)
            for end, character in enumerate(path)
            if character == "/"
        }

    def resolve(self, path: str, *, follow: bool = True, steps: list[PathStep] | None = None) -> ResolvedPath:
        """Resolve `path`. If `follow` is false, a symlink in the last component is not followed.

        Each visited component is appended to `steps`, even if the path is denied.
        """
        if not is_valid_path(path):
            raise _make_invalid_path_error(path)
        resolved = ResolvedPath(steps)
        try:
            absolute_path = path if path[0] == "/" else f"{self._primary_root}/{path}"
            if steps is None and self._try_fast_path(resolved, absolute_path):
                return resolved
            self._walk(resolved, path, absolute_path, follow)
            if resolved.path in self._file_roots and resolved.is_directory():
                raise _make_escape_error(path, resolved)  # this root was allowed as a single file
        except BaseException:
            resolved.close()
            raise
        return resolved

    def _try_fast_path(self, resolved: ResolvedPath, path: str) -> bool:
        """Resolve a path under a root that has no dot components or symlinks, with one openat2 call."""
        if (
            not path.startswith(self._prefixes)
            or "//" in path
            or ("/." in path and _DOT_COMPONENT.search(path))
        ):
            return False
        directory, _, name = path.rpartition("/")
        resolved.directory_fd = open_without_symlinks(directory)
        if resolved.directory_fd < 0:
            return False
        resolved.path, resolved.name = (path, name) if name else (directory, ".")
        try:
            info = resolved.refresh_stat()
        except OSError:
            return False
        return info is None or not stat.S_ISLNK(info.st_mode)

    def _walk(self, resolved: ResolvedPath, path: str, absolute_path: str, follow: bool) -> None:
        names: list[str] = []  # stack of the remaining components
        current_path = self._restart_at(resolved, absolute_path, names)
        for _ in range(_MAX_STEPS):
            if resolved.directory_fd < 0:
                entry_path = self._find_root_entry(resolved, names, follow)
                if entry_path is None:
                    raise _make_escape_error(path, resolved)
                current_path = self._restart_at(resolved, entry_path, names)
                continue
            name = names.pop() or "."
            if name == "..":
                self._on_detour(current_path or "/", False)
                # Restart from the root: the kernel's ".." escapes if the directory has been moved.
                current_path = self._restart_at(resolved, current_path.rpartition("/")[0], names)
            elif name == "." and names:
                pass
            elif names and _try_enter_directory(resolved, name):
                current_path = f"{current_path}/{name}"
                if resolved.steps is not None:
                    resolved.steps.append(PathStep(current_path, os.fstat(resolved.directory_fd)))
            else:
                resolved.path = f"{current_path}/{name}" if name != "." else current_path or "/"
                target = _resolve_last_component(resolved, name, names, follow)
                if target is None:
                    return
                self._on_detour(resolved.path, True)
                resolved.links.append(resolved.path)
                if len(resolved.links) > _MAX_SYMLINKS:
                    break
                current_path = self._restart_at(
                    resolved, target if target[0] == "/" else f"{current_path}/{target}", names
                )
        raise FsError("symlink_escape", f"{quote(path)} leads into a loop of links, or through too many")

    def _restart_at(self, resolved: ResolvedPath, target: str, names: list[str]) -> str:
        """Restart resolution for the absolute `target`. Return the starting directory, or "" if outside."""
        if not names and target in self._file_roots:
            # The parent of a single-file root is opened only if that file is the last component.
            resolved.set_directory_fd(self._file_roots[target].open())
            current_path, _, name = target.rpartition("/")
            names.append(name)
            return current_path
        for current_path, root in self._directory_roots.items():
            if target == current_path or target.startswith(current_path + "/"):
                resolved.set_directory_fd(root.open())
                if resolved.steps is not None:
                    resolved.steps.append(PathStep(root.path, os.fstat(resolved.directory_fd)))
                break
        else:
            current_path = ""
            resolved.close()
        names += target[len(current_path) + 1 :].split("/")[::-1]
        return current_path

    def _find_root_entry(self, resolved: ResolvedPath, names: list[str], follow: bool) -> str | None:
        """Consume `names` outside the roots until they reach a root. Return that path, or None."""
        current_path = ""
        while names:
            name = names.pop()
            if name == "..":
                if current_path not in self._ancestors:
                    return None  # continuing would reveal whether `current_path` exists
                current_path = current_path.rpartition("/")[0]
            elif name not in ("", "."):
                current_path = f"{current_path}/{name}"
                if current_path not in self._ancestors and (names or follow) and os.path.islink(current_path):
                    link, current_path = current_path, os.path.realpath(current_path).rstrip("/")
                    if resolved.steps is not None:
                        resolved.steps.append(PathStep(link, os.lstat(link), current_path or "/"))
            if any(is_within(current_path, root) for root in self._directory_roots):
                return current_path
        return current_path if current_path in self._file_roots else None


def is_valid_path(text: str) -> bool:
    """Return whether `text` is valid as a path argument of a system call."""
    try:
        return (
            0 < len(text) <= MAX_PATH_LENGTH
            and "\0" not in text
            and (text.isascii() or bool(os.fsencode(text)))
        )
    except UnicodeError:
        return False


def _make_invalid_path_error(path: str) -> FsError:
    if not 0 < len(path) <= MAX_PATH_LENGTH:
        return FsError("parse_error", f"A path must have 1 to {MAX_PATH_LENGTH} characters, not {len(path)}")
    return FsError("parse_error", f"The path {quote(path)} contains an invalid character")


def _try_enter_directory(resolved: ResolvedPath, name: str) -> bool:
    try:
        resolved.set_directory_fd(os.open(name, TRAVERSAL_FLAGS, dir_fd=resolved.directory_fd))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        resolved.walk_errno = error.errno or errno.EIO
        return False
    return True


def _resolve_last_component(
    resolved: ResolvedPath, name: str, remaining_names: list[str], follow: bool
) -> str | None:
    """Stat `name`, which is the last component or cannot be entered. Return a symlink target to follow."""
    resolved.name = name
    try:
        info = resolved.refresh_stat()
        target = (
            os.readlink(name, dir_fd=resolved.directory_fd) if info and stat.S_ISLNK(info.st_mode) else None
        )
        if resolved.steps is not None:
            resolved.steps.append(PathStep(resolved.path, info, target))
        if target is not None and (follow or remaining_names):
            resolved.walk_errno = 0
            return target
    except OSError as error:
        # readlink returns EINVAL if the symlink was replaced concurrently.
        resolved.walk_errno = errno.ELOOP if error.errno == errno.EINVAL else error.errno or errno.EIO
        resolved.info = None
    if remaining_names:
        resolved.info = None
        descendant_names = [
            component for component in reversed(remaining_names) if component not in ("", ".")
        ]
        if ".." in descendant_names:
            return None
        resolved.path = "/".join([resolved.path, *descendant_names])
        if resolved.walk_errno == errno.ENOENT and remaining_names[0] not in ("", "."):
            resolved.walk_errno = 0  # a write may create the missing directories
            *resolved.missing_parents, resolved.name = name, *descendant_names
    return None


def _make_escape_error(path: str, resolved: ResolvedPath) -> FsError:
    if resolved.links:
        return OutsideError("symlink_escape", f"{quote(path)} follows a link that leads out of the workspace")
    return OutsideError("path_outside_workspace", f"{quote(path)} is outside the workspace")
