"""Provide an agent's settings and logins, without letting it change what runs outside the sandbox.

The agent's state directories are in its private home. The user's files are copied there, and subdirectories
are mounted as overlays, so the agent can save as usual. Only logins are written back. `copied-v1.json`
stores each file's hash at its last copy, which identifies the side that changed.
"""

import contextlib
import fcntl
import fnmatch
import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator

from acp_server.fs.descriptors import closing
from acp_server.sandbox.fd_paths import create_path, list_entry_paths, try_open
from acp_server.sandbox.home import PrivateHome
from acp_server.sandbox.plan import Mount, MountType, is_in_directory, iter_ancestors
from acp_server.sandbox.read_only_binds import ReadOnlyBinds
from acp_server.sandbox.requirements import SandboxRequirements

_MAX_COPY_BYTES = 32 * 1024 * 1024  # a larger file is mounted read-only


class AgentState:
    def __init__(
        self,
        requirements: SandboxRequirements,
        home: PrivateHome,
        binds: ReadOnlyBinds,
        is_excluded: Callable[[str], bool],
    ) -> None:
        """`is_excluded` is true for a path that the user has hidden, or has granted directly."""
        self._requirements, self._home, self._binds, self._is_excluded = (
            requirements,
            home,
            binds,
            is_excluded,
        )
        self._logins = {path for path in requirements.login_files if not is_excluded(path)}
        self.files = {
            path
            for path in (*requirements.state_files, *requirements.config_patches)
            if not is_excluded(path)
        } | self._logins
        declared_paths = (*self.files, *requirements.shared_directories, *requirements.state_directories)
        self._declared_ancestors = {
            directory for path in declared_paths for directory in iter_ancestors(path)
        }
        self.mounts: dict[str, Mount] = {}
        for directory in requirements.state_directories:
            if not is_excluded(directory):
                self.mounts[directory] = home.create_private_mount(
                    directory, "its state; changes stay private"
                )
                self._shadow_directory(directory)
        with self._open_hash_store() as hashes:
            for path in self.files | {
                path for path in hashes if not os.path.lexists(path) or is_excluded(path)
            }:
                self._sync_file(path, hashes)

    @property
    def login_files(self) -> set[str]:
        """The paths of the user's file and of the shadow copy, for each login."""
        private_paths = {
            f"{self._home.directory}/{self._home.get_private_path(path)}" for path in self._logins
        }
        return private_paths | set(map(os.path.realpath, self._logins))

    def sync_logins(self) -> None:
        if self._logins:
            with self._open_hash_store() as hashes:
                for path in self._logins:
                    self._sync_file(path, hashes)

    def build_shared_mounts(self, directories: Iterable[str]) -> dict[str, Mount]:
        """Return writable mounts for the real `directories`, and create those that are missing."""
        mounts = {}
        for directory in directories:
            if self._is_excluded(directory):
                continue
            if not os.path.lexists(directory):
                os.makedirs(directory, 0o700, exist_ok=True)
            if (chain := self._binds.links.resolve_path(directory)) and not is_in_directory(
                self._home.real_home, chain.target
            ):
                mounts[directory] = Mount(
                    MountType.WRITE, chain.target, "its state, shared with runs outside"
                )
        return mounts

    def _shadow_directory(self, directory: str) -> None:
        for path in list_entry_paths(directory):
            name = os.path.basename(path)
            if (
                path in self._requirements.shared_directories
                or path in self._requirements.state_directories
                or self._is_excluded(path)
            ):
                continue
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in self._requirements.excluded_globs):
                continue
            if not (chain := self._binds.links.resolve_path(path)) or is_in_directory(
                self._home.real_home, chain.target
            ):
                continue
            if path in self._declared_ancestors:
                self._shadow_directory(path)
            elif os.path.isdir(chain.target):
                self.mounts[path] = self._home.build_overlay_mount(
                    path, chain.target, "its state; changes stay private"
                )
                for link in filter(os.path.islink, list_entry_paths(chain.target)):
                    if exposed_path := self._binds.expose(link, "linked from its state"):
                        self._binds.scan_depths[exposed_path] = None
            elif os.path.isfile(chain.target) and os.path.getsize(chain.target) > _MAX_COPY_BYTES:
                self.mounts[path] = Mount(MountType.READ, chain.target, "its state")
            elif os.path.isfile(chain.target):
                self.files.add(path)

    def _sync_file(self, path: str, hashes: dict[str, str]) -> None:
        chain = None if self._is_excluded(path) else self._binds.links.resolve_path(path)
        user_content, mode = _read_file(chain.target) if chain else (None, 0o600)
        if patch := self._requirements.config_patches.get(path):
            user_content = patch((user_content or b"").decode(errors="surrogateescape")).encode(
                errors="surrogateescape"
            )
        private_content = self._read_private_copy(path)
        if _compute_hash(user_content) != hashes.get(path) or private_content is None:
            self._write_private_copy(path, user_content, mode)
        elif (
            path in self._logins
            and private_content != user_content
            and self._is_valid_login(path, private_content)
        ):
            if chain is None and os.path.lexists(path):
                return
            real_path = chain.target if chain else path
            os.makedirs(os.path.dirname(real_path), 0o700, exist_ok=True)
            with closing(os.open(os.path.dirname(real_path), os.O_PATH)) as directory_fd:
                _replace_file(directory_fd, os.path.basename(real_path), private_content, 0o600, durable=True)
            user_content = private_content
        if digest := _compute_hash(user_content):
            hashes[path] = digest
        else:
            hashes.pop(path, None)

    def _is_valid_login(self, path: str, content: bytes) -> bool:
        """Return whether `content` is safe to write back. A partial login file would log the user out."""
        if path.endswith(".json"):
            try:
                json.loads(content)
            except ValueError, RecursionError:
                return False
        return 0 < len(content) <= _MAX_COPY_BYTES and self._requirements.is_safe_login(content)

    def _read_private_copy(self, path: str) -> bytes | None:
        if (path_fd := try_open(self._home.fd, self._home.get_private_path(path))) is None:
            return None
        with closing(path_fd):
            return (
                _read_file(f"/proc/self/fd/{path_fd}")[0] if stat.S_ISREG(os.fstat(path_fd).st_mode) else None
            )

    def _write_private_copy(self, path: str, content: bytes | None, mode: int) -> None:
        parent, name = os.path.split(self._home.get_private_path(path))
        with (
            closing(create_path(self._home.fd, parent, True)) as directory_fd,
            contextlib.suppress(IsADirectoryError),
        ):
            if content is not None:
                _replace_file(directory_fd, name, content, mode)
            elif name in os.listdir(f"/proc/self/fd/{directory_fd}"):
                os.unlink(name, dir_fd=directory_fd)

    @contextlib.contextmanager
    def _open_hash_store(self) -> Iterator[dict[str, str]]:
        """Yield the hashes in `copied-v1.json` under an exclusive lock, and save any changes."""
        with open(f"{self._home.directory}/copied-v1.json", "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            try:
                before = json.load(file)
            except ValueError:  # new or truncated: the user's files are then copied again
                before = {}
            yield (hashes := dict(before))
            if hashes != before:
                file.truncate(0)
                json.dump(hashes, file)


def _read_file(path: str) -> tuple[bytes | None, int]:
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            return file.read(_MAX_COPY_BYTES + 1), stat.S_IMODE(os.fstat(file.fileno()).st_mode) & 0o777
    except OSError:
        return None, 0o600


def _compute_hash(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()


def _replace_file(directory_fd: int, name: str, content: bytes, mode: int, *, durable: bool = False) -> None:
    temporary_name = f".acp-server-{os.urandom(8).hex()}"
    try:
        with open(
            os.open(temporary_name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=directory_fd), "wb"
        ) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.rename(temporary_name, name, src_dir_fd=directory_fd, dst_dir_fd=directory_fd)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary_name, dir_fd=directory_fd)
        raise
