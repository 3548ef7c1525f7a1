"""Mounts and settings that let the agent's git work when tracked files are hidden or not mounted."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence

from acp_server.fs.errors import FsError
from acp_server.fs.git.config import Setting
from acp_server.fs.git.files import read_file_prefix
from acp_server.fs.git.index import MAX_INDEX_BYTES, may_contain_paths, read_index
from acp_server.fs.git.repository import Repository, find_enclosing_repository
from acp_server.fs.git.versions import FileCache, FileVersions
from acp_server.fs.paths import is_within, relative_to
from acp_server.fs.rules.path_rules import PathRules, format_exemption_option
from acp_server.sandbox.git import disk, filters
from acp_server.sandbox.git.shadow_index import ShadowIndex, add_flags, make_matcher
from acp_server.sandbox.plan import Mount, MountOrigin, MountPlan, MountType, get_mount_type, is_visible
from acp_server.session.notifier import format_code

_SANDBOX_FILTER_DIRECTORY = "/run/acp-server/git-filters"
_SANDBOX_STUB_PATH = "/run/acp-server/git-crypt"

# By index path: a repository of which only subdirectories are mounted, and those subdirectories.
PartialRepositories = Mapping[str, tuple[Repository, list[str]]]


class HiddenFiles:
    def __init__(
        self,
        private_directory: str,
        rules: PathRules,
        notify: Callable[[str], None],
        on_merge: Callable[[], None],
    ) -> None:
        """`on_merge` is called when the merge base of a shadow index may have changed."""
        self._on_merge = on_merge
        self.shadow_indexes: dict[str, ShadowIndex] = {}  # by the real index's path
        self.settings: dict[str, list[Setting]] = {}  # by git directory
        self._directory, self._rules, self._notify = f"{private_directory}/indexes", rules, notify
        # By index path: the repository, its hidden names, and its mounted subdirectories if it is partial.
        self._read_only: dict[str, tuple[Repository, set[bytes], set[bytes]]] = {}
        self._copy_paths: dict[str, str] = {}
        self._read_only_copies = FileCache(self._write_read_only_copy)

    def plan_mounts(
        self,
        plan: MountPlan,
        roots: Sequence[str],
        repositories: Iterable[Repository],
        partial_repositories: PartialRepositories,
    ) -> dict[str, Mount]:
        """Also updates `settings`. `repositories` contain the `roots`; nested ones are found from `plan`."""
        hidden_names = {repository.index_path: (repository, set[bytes]()) for repository in repositories}
        for path, mount in plan.items():
            is_hidden = mount.kind is MountType.HIDDEN and mount.origin is not MountOrigin.UNSCANNED
            if (
                is_hidden
                and is_visible(os.path.dirname(path), plan)
                and (repository := _find_repository(path))
            ):
                name = os.fsencode(relative_to(path, repository.work_tree))
                hidden_names.setdefault(repository.index_path, (repository, set()))[1].add(name)

        mounts: dict[str, Mount] = {}
        previous, self._read_only, self.settings = self._read_only, {}, {}
        for index_path, shadow in self.shadow_indexes.items():
            shadow.set_hidden_names(hidden_names[index_path][1] if index_path in hidden_names else set())
        for index_path, (repository, names) in hidden_names.items():
            subdirectories = partial_repositories[index_path][1] if index_path in partial_repositories else []
            access = get_mount_type(index_path, plan)
            if access is MountType.READ and (subdirectories or _is_any_tracked(repository, names)):
                mounted = {os.fsencode(relative_to(path, repository.work_tree)) for path in subdirectories}
                self._read_only[index_path] = repository, names, mounted
            elif (
                access is MountType.WRITE
                and index_path not in self.shadow_indexes
                and _is_any_tracked(repository, names)
            ):
                self.shadow_indexes[index_path] = ShadowIndex(repository)
                self.shadow_indexes[index_path].set_hidden_names(names)
            mounts |= self._plan_filters(repository, plan, roots, has_secrets=bool(names or subdirectories))

        if _omit_repositories(previous) != _omit_repositories(self._read_only):
            self._read_only_copies = FileCache(self._write_read_only_copy)
        self.synchronise()
        for index_path in self._read_only:
            mounts[index_path] = Mount(
                MountType.READ, self._get_copy_path(index_path), "a copy of git's index"
            )
        for index_path, shadow in self.shadow_indexes.items():
            if get_mount_type(index_path, plan) is MountType.WRITE and os.path.exists(shadow.shadow_path):
                mounts[index_path] = Mount(
                    MountType.SYMLINK, self._make_link(shadow), "a private copy of git's index"
                )
                # Splitting the copy could delete the shared index that the real one needs.
                self.settings.setdefault(os.path.dirname(index_path), []).append(("core.splitindex", "false"))
        return mounts

    def synchronise(self) -> None:
        for index_path in self._read_only:
            self._read_only_copies.get(index_path)
        for shadow in self.shadow_indexes.values():
            if shadow.synchronise(self._notify):
                self._on_merge()

    def flush_indexes(self) -> None:
        self.synchronise()
        for shadow in self.shadow_indexes.values():
            shadow.flush(self._notify)
            self._on_merge()

    def close(self) -> None:
        for shadow in self.shadow_indexes.values():
            shadow.remove_copy()

    def _plan_filters(
        self, repository: Repository, plan: MountPlan, roots: Sequence[str], *, has_secrets: bool
    ) -> dict[str, Mount]:
        mounts: dict[str, Mount] = {}
        settings = self.settings.setdefault(repository.git_dir, [])
        if get_mount_type(repository.common_dir, plan) is MountType.READ and os.path.isdir(
            f"{repository.common_dir}/lfs"
        ):
            # Git LFS writes to its storage directory even to compare a file.
            os.makedirs(storage := f"{self._directory}/filters", exist_ok=True)
            mounts[_SANDBOX_FILTER_DIRECTORY] = Mount(
                MountType.WRITE, storage, "temporary files of git's filters"
            )
            settings.append(("lfs.storage", f"{_SANDBOX_FILTER_DIRECTORY}/lfs"))
        for directory in filters.list_git_crypt_directories(repository):
            # A key decrypts the blobs of files that are hidden, or are in another directory or worktree.
            is_local = os.path.dirname(directory) == repository.git_dir
            if (
                is_local
                and not has_secrets
                and all(mount.origin is not MountOrigin.UNSCANNED for mount in plan.values())
            ):
                continue
            if is_visible(directory, plan) and self._rules.anchor_to(roots).is_credential_hiding_enabled(
                directory
            ):
                mounts[directory] = Mount(MountType.HIDDEN, reason="git-crypt's key")
                if is_local:
                    if not os.path.exists(stub := f"{self._directory}/git-crypt"):
                        disk.replace_file(stub, filters.GIT_CRYPT_STUB)
                    mounts[_SANDBOX_STUB_PATH] = Mount(MountType.READ, stub, "replaces git-crypt's filter")
                    settings += filters.make_git_crypt_settings(repository, _SANDBOX_STUB_PATH)
                if is_local and has_secrets:
                    self._notify(
                        f"The git-crypt key in {format_code(directory)} is hidden, since it decrypts hidden "
                        "files. "
                        "The agent cannot stage or check out encrypted files. "
                        "To expose the key, start acp-server with "
                        f"{format_code(format_exemption_option('--hide', directory, roots), truncate=False)}"
                    )
        return mounts

    def _get_copy_path(self, index_path: str) -> str:
        return self._copy_paths.setdefault(index_path, f"{self._directory}/{len(self._copy_paths)}")

    def _make_link(self, shadow: ShadowIndex) -> str:
        if not os.path.lexists(link := f"{self._directory}/{os.path.basename(shadow.directory)}"):
            os.makedirs(self._directory, exist_ok=True)
            os.symlink(relative_to(shadow.shadow_path, os.path.dirname(shadow.real_path)), link)
        return link

    def _write_read_only_copy(self, index_path: str, versions: FileVersions) -> None:
        """Without the flags, git would report the files outside the mounted subdirectories as deleted."""
        repository, hidden_names, mounted_names = self._read_only[index_path]
        is_hidden, is_mounted = make_matcher(hidden_names), make_matcher(mounted_names)

        def is_masked(name: bytes) -> bool:
            return is_hidden(name) or (bool(mounted_names) and not is_mounted(name))

        mtime_ns = os.stat(index_path).st_mtime_ns if versions.record_path(index_path) else 0
        try:
            content = add_flags(read_index(index_path, repository.hash_bytes), is_masked).encode()
        except ValueError:  # git reports the error, or handles the format
            content = read_file_prefix(index_path, MAX_INDEX_BYTES)
        if os.path.exists(copy_path := self._get_copy_path(index_path)):
            disk.overwrite_file(copy_path, content, exclusive=True)
        else:
            disk.replace_file(copy_path, content)
        disk.set_mtime(copy_path, mtime_ns)


def _find_repository(path: str) -> Repository | None:
    """Return the repository whose work tree, and not its git directory, contains `path`."""
    with contextlib.suppress(FsError):
        repository = find_enclosing_repository(os.path.dirname(path))
        if repository and not is_within(path, f"{repository.work_tree}/.git"):
            return repository
    return None


def _is_any_tracked(repository: Repository, names: set[bytes]) -> bool:
    if not names or not may_contain_paths(repository.index_path, names):
        return False
    tracked = repository.get_tracked_paths()
    return any(tracked.contains_path(os.fsdecode(name), is_directory=True) for name in names)


def _omit_repositories(copies: Mapping[str, tuple[Repository, set[bytes], set[bytes]]]) -> object:
    return {index_path: inputs[1:] for index_path, inputs in copies.items()}
