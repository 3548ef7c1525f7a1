"""Detect and disable the hooks and settings that were injected after the agent started.

Nothing is deleted: a setting is commented out, and a file is renamed. The author of a change in an
agent-writable directory is unknown, so the user's own additions there are disabled too.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Iterable

from acp_server import directories
from acp_server.fs.errors import FsError
from acp_server.fs.git.config import expand_config_path, load_user_config, parse_settings
from acp_server.fs.git.control_paths import find_repository_control_paths, find_user_control_paths
from acp_server.fs.git.files import read_config
from acp_server.fs.git.programs import is_lfs_hook, may_run_program
from acp_server.fs.git.repository import (
    Repository,
    is_git_directory,
    open_repository,
    read_pointer,
    resolve_git_directory,
)
from acp_server.fs.git.versions import FileCache, FileVersions
from acp_server.fs.paths import is_within
from acp_server.fs.rules.path_rules import PathRules
from acp_server.sandbox.git import disk, state_files
from acp_server.sandbox.git.config_text import comment_out_settings
from acp_server.sandbox.git.repository_format import SUBMODULE_GITDIR_KEY, is_internal_gitdir
from acp_server.sandbox.git.trusted_baseline import TrustedBaseline
from acp_server.session.notifier import format_code

_USER_CONFIG_KEY = "~"  # pseudo repository path for the user's global config
_REASON = "It appeared while the agent ran, and your git could have run a program for it."
_REMEDY = "If it is yours, restore it after the agent has exited."


class RepositoryInspector:
    """Checks repositories against a `TrustedBaseline`. Not thread-safe.

    A `repository_path` is a directory that contains a .git entry, or is a git directory.
    """

    def __init__(self, rules: PathRules, notify: Callable[[str], None]) -> None:
        self.baseline = TrustedBaseline()
        self.watch_roots: list[str] = []  # the directories that the agent can write
        self.protected_inodes: dict[str, int] = {}  # mount-protected paths and their inode numbers
        self.masked_directories: set[str] = set()  # not yet exposed to the agent
        self.repository_paths: set[str] = set()
        self.control_paths: set[str] = set()  # the hooks and config files of all repositories
        self.notify = notify
        self._unanchored_rules = rules
        self._roots: set[str] = set()
        self._template_hooks = _read_template_hooks()
        self.reset_rules()

    def reset_rules(self, roots: Iterable[str] = ()) -> None:
        """Anchor the rules at `watch_roots` and `roots`, and clear the cache.

        Call this when either changes.
        """
        self._roots.update(roots)
        self._rules = self._unanchored_rules.anchor_to([*self.watch_roots, *self._roots])
        self._check_cache = FileCache(self._check_path)

    def relocate_paths(self, translate: Callable[[str], str]) -> None:
        """Apply `translate` to each recorded path, after a directory was renamed."""
        self.baseline.relocate_paths(translate)
        self.watch_roots = list(map(translate, self.watch_roots))
        self.protected_inodes = {translate(path): inode for path, inode in self.protected_inodes.items()}
        self.masked_directories, self.repository_paths, self._roots = (
            set(map(translate, paths))
            for paths in (self.masked_directories, self.repository_paths, self._roots)
        )
        self.reset_rules()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("notify", "_rules", "_check_cache"))

    def is_protected(self, path: str) -> bool:
        return any(
            is_within(path, watch_root) for watch_root in self.watch_roots
        ) and self._rules.is_git_protection_enabled(path, os.path.isdir(path))

    def is_hidden(self, path: str) -> bool:
        return self._rules.is_hidden(path, os.path.isdir(path))

    def trust_repository(self, repository_path: str, cutoff_ns: int | None = None) -> None:
        """Add the repository to the baseline. With `cutoff_ns`, add only the files with an earlier ctime."""

        def is_preexisting(path: str) -> bool:
            return os.path.lexists(path) and (not cutoff_ns or os.lstat(path).st_ctime_ns < cutoff_ns)

        self.repository_paths.add(repository_path)
        repository = _open_repository_at(repository_path, versions := FileVersions())
        if (
            repository is None
            or not is_preexisting(repository.git_dir)
            or not (repository.git_dir == repository_path or is_preexisting(f"{repository_path}/.git"))
        ):
            return
        for file in filter(is_preexisting, map(os.path.realpath, repository.config.files)):
            self.baseline.add_config(file)
        control_paths = find_repository_control_paths(repository, versions)
        if any(
            self.is_protected(path) and not is_within(path, repository.common_dir) for path in control_paths
        ):
            self.baseline.add_commits(repository)
        pointers = [f"{repository_path}/.git", f"{repository.git_dir}/commondir"]
        for path in filter(
            is_preexisting,
            [
                *pointers,
                *state_files.list_sequencer_files(repository.git_dir),
                *state_files.list_symlinks(repository.git_dir),
            ],
        ):
            self.baseline.add_file(path, disk.read_content_and_mode(path), None)
        for control_path in filter(self.is_protected, control_paths):
            for path in filter(is_preexisting, _list_control_files(control_path, repository)):
                self.baseline.add_file(path, disk.read_content_and_mode(path), repository)

    def trust_if_older(self, repository_path: str, time_ns: int) -> None:
        """Call `trust_repository` for a repository discovered after the agent started at `time_ns`."""
        is_masked = any(is_within(repository_path, directory) for directory in self.masked_directories)
        self._run_check(
            lambda path: self.trust_repository(path, None if is_masked else time_ns), repository_path
        )

    def trust_user_files(self, watch_root: str) -> None:
        for control_path in find_user_control_paths(FileVersions()):
            for path in (
                _list_control_files(control_path, None) if is_within(control_path, watch_root) else ()
            ):
                self.baseline.add_file(path, disk.read_content_and_mode(path), None)

    def check_repositories(self, repository_paths: Iterable[str]) -> None:
        """Check each of `repository_paths`. Results are cached, so an unchanged repository is cheap."""
        for repository_path in repository_paths:
            self.repository_paths.add(repository_path)
            self._run_check(self._check_cache.get, repository_path)

    def check_all(self, *, is_idle: bool = False) -> None:
        """Check all known repositories. `is_idle` means that the agent is running no git command."""
        if is_idle:
            self._check_cache = FileCache(self._check_path)
        self.check_repositories(list(self.repository_paths))
        self._run_check(self._check_cache.get, _USER_CONFIG_KEY)
        for repository_path in list(self.repository_paths) if is_idle else ():
            if is_git_directory(repository_path):
                self._run_check(self._check_state_files, repository_path)

    def _run_check(self, check: Callable[[str], None], repository_path: str) -> None:
        try:
            check(repository_path)
        except FileNotFoundError, NotADirectoryError:
            pass  # it is being moved or removed, which triggers another check
        except Exception as error:  # one failure must not prevent the other checks
            self.notify(
                f"Do not run git in {format_code(repository_path)} until you have inspected it. "
                f"The automatic check failed: {format_code(str(error))}"
            )

    def _check_path(self, repository_path: str, versions: FileVersions) -> None:
        if repository_path == _USER_CONFIG_KEY:
            self._check_control_paths(find_user_control_paths(versions), None, versions)
            return
        versions.record_names(f"{repository_path}/", (".git", "HEAD", "objects", "commondir"))
        if is_git_directory(repository_path) or repository_path.endswith("/.git"):
            self._check_git_directory(repository_path, versions)
            self._check_repository(
                repository := open_repository(repository_path, repository_path, versions), versions
            )
            versions.record_path(repository.index_path)
            for index in state_files.find_escaping_indexes(repository_path, repository.hash_bytes):
                self._quarantine_if_untrusted(index, None)
        if os.path.lexists(dot_git := f"{repository_path}/.git"):
            self._check_work_tree(dot_git, versions)
        elif not is_git_directory(repository_path):
            self.repository_paths.discard(repository_path)
            versions.mark_uncacheable()

    def _check_work_tree(self, dot_git: str, versions: FileVersions) -> None:
        work_tree = os.path.dirname(dot_git)
        versions.record_path(dot_git)
        try:
            git_dir = resolve_git_directory(work_tree, versions)
        except FsError:
            git_dir = None  # the .git file is oversized, so git rejects it too
        if git_dir and not self.is_safe_path(git_dir):
            self._quarantine_if_untrusted(dot_git, None)
        elif git_dir:
            versions.record_path(git_dir)
            self._check_git_directory(git_dir, versions)
            self._check_repository(open_repository(work_tree, git_dir, versions), versions)

    def is_safe_path(self, path: str) -> bool:
        """Whether `path` is outside the state directory.

        It contains the agent's private home and caches, and is not watched.
        """
        return not is_within(os.path.realpath(path), os.path.realpath(directories.get_state_directory()))

    def _check_git_directory(self, git_dir: str, versions: FileVersions) -> None:
        if versions.record_path(pointer := f"{git_dir}/commondir"):
            common_dir = os.path.dirname(os.path.dirname(git_dir))
            is_worktree = git_dir.startswith(f"{common_dir}/worktrees/")
            self._quarantine_if_untrusted(
                pointer, None, lambda content: is_worktree and content == b"../..\n"
            )
        common_dir = read_pointer(pointer) or git_dir
        for file in (f"{common_dir}/config", f"{git_dir}/config.worktree"):
            self._check_config(file, versions)
        versions.record_path(hooks := f"{common_dir}/hooks")
        if os.path.islink(hooks):
            self._quarantine_if_untrusted(hooks, None)
        for hook in _list_control_files(f"{hooks}/", None) if not self._is_mount_protected(hooks) else ():
            versions.record_path(hook)
            if os.path.islink(hook):
                self._quarantine_if_untrusted(hook, None)

    def _check_repository(self, repository: Repository, versions: FileVersions) -> None:
        configs = {
            path for path in map(os.path.realpath, repository.config.files) if self.baseline.has_config(path)
        }
        configs |= {f"{repository.common_dir}/config", f"{repository.git_dir}/config.worktree"}
        for file in configs - (self.protected_inodes.keys() - {f"{repository.common_dir}/config"}):
            self._check_config(file, versions)
        self._check_control_paths(
            find_repository_control_paths(repository, versions) - configs, repository, versions
        )
        self.control_paths |= configs

    def _check_control_paths(
        self, control_paths: set[str], repository: Repository | None, versions: FileVersions
    ) -> None:
        for control_path in control_paths:
            path = control_path.rstrip("/")
            if not self.is_protected(path) or state_files.is_package_managed(path):
                continue
            self.control_paths.add(control_path)
            versions.record_path(path)
            if self._is_mount_protected(path):
                continue
            for file in _list_control_files(control_path, repository):
                versions.record_path(file)
                versions.record_path(os.path.dirname(file))
                # A hook in a git directory is self-contained. One in a work tree may load any sibling file.
                if not repository or control_path != f"{repository.common_dir}/hooks/":
                    self._quarantine_if_untrusted(file, repository)
                elif not file.endswith(".sample") and os.access(file, os.X_OK):
                    self._check_hook(file, repository)

    def _check_hook(self, file: str, repository: Repository) -> None:
        template = self._template_hooks.get(os.path.basename(file))
        self._quarantine_if_untrusted(
            file, repository, lambda content: content == template or is_lfs_hook(content)
        )

    def _is_mount_protected(self, path: str) -> bool:
        """Whether a mount still protects `path`.

        A directory must retain its inode; a file may be replaced.
        """
        try:
            stat_result = os.lstat(path)
            if path in self.protected_inodes and (
                stat.S_ISREG(stat_result.st_mode) or stat_result.st_ino == self.protected_inodes[path]
            ):
                return True
        except FileNotFoundError, NotADirectoryError:
            pass
        self.protected_inodes.pop(path, None)
        return False

    def _check_config(self, file: str, versions: FileVersions) -> None:
        def is_injected(key: str, value: str) -> bool:
            if not may_run_program(key, value) or self.baseline.has_setting(file, (key, value)):
                return False
            if SUBMODULE_GITDIR_KEY.fullmatch(key):
                return not is_internal_gitdir(file, value)
            # Git moves core.worktree from the shared config to config.worktree.
            if key == "core.worktree" and self.baseline.has_setting(
                file.removesuffix(".worktree"), (key, value)
            ):
                return False
            # Every submodule sets core.worktree. It is safe if the agent can already write that directory.
            work_tree = os.path.realpath(os.path.join(os.path.dirname(file), value))
            return (
                key != "core.worktree" or not self.is_protected(work_tree) or ".git" in work_tree.split("/")
            )

        versions.record_path(file)
        if not os.path.lexists(file):
            return
        if not stat.S_ISREG(os.lstat(file).st_mode):  # git would also read from a FIFO
            self._quarantine_if_untrusted(file, None)
        elif self.is_protected(file):
            with contextlib.suppress(FsError, PermissionError):
                content = read_config(file)
                if not (
                    injected := [setting for setting in parse_settings(content) if is_injected(*setting)]
                ):
                    return
                versions.mark_uncacheable()
                disabled_content = comment_out_settings(content, is_injected)
                if not any(is_injected(*setting) for setting in parse_settings(disabled_content)):
                    disk.overwrite_file(file, disabled_content)
                    settings = format_code(", ".join(f"{key}={value}" for key, value in injected))
                    self.notify(f"In {format_code(file)}, {settings} is now a comment. {_REASON} {_REMEDY}")
                    return
            self._quarantine_file(file)

    def _check_state_files(self, git_dir: str) -> None:
        for file in (*state_files.list_symlinks(git_dir), *state_files.list_sequencer_files(git_dir)):
            content = disk.read_content_and_mode(file)
            if content is None or not self.is_protected(file) or self.baseline.has_file(file, content, None):
                continue
            if (
                os.path.islink(file)
                or (disabled_content := state_files.disable_commands(file, content[0])) is None
            ):
                self._quarantine_file(file)
            elif disabled_content != content[0]:
                disk.replace_file(file, disabled_content, content[1])
                self.notify(
                    f"The commands in {format_code(file)} now fail instead of running. {_REASON} {_REMEDY}"
                )

    def _quarantine_if_untrusted(
        self,
        path: str,
        repository: Repository | None,
        is_standard: Callable[[bytes], bool] = lambda content: False,
    ) -> None:
        """Quarantine `path` unless it is in the baseline, is empty, or its content satisfies `is_standard`.

        The file is read only once, since git may be writing it.
        """
        content = disk.read_content_and_mode(path) if self.is_protected(path) else None
        if content is None or (stat.S_ISREG(content[1]) and (not content[0] or is_standard(content[0]))):
            return
        if not self.baseline.has_file(path, content, repository):
            self._quarantine_file(path)

    def _quarantine_file(self, path: str) -> None:
        self.notify(
            f"{format_code(path)} is now named {format_code(disk.quarantine_file(path))}. {_REASON} {_REMEDY}"
        )


def _open_repository_at(repository_path: str, versions: FileVersions) -> Repository | None:
    git_dir = resolve_git_directory(repository_path, versions) or (
        repository_path if is_git_directory(repository_path) else None
    )
    return open_repository(repository_path, git_dir, versions) if git_dir else None


def _list_control_files(control_path: str, repository: Repository | None) -> list[str]:
    path = control_path.rstrip("/")
    if os.path.islink(path) or not os.path.isdir(path):
        return [path]
    # With core.hooksPath=., list only the possible hooks instead of the whole project.
    if repository and is_within(repository.work_tree, path):
        return [entry.path for entry in os.scandir(path) if entry.is_file() and "." not in entry.name]
    if not os.access(path, os.R_OK):
        disk.make_listable(path)
    return list(disk.walk_files(path))


def _read_template_hooks() -> dict[str, bytes]:
    """Return the user's template hooks by name. `git init` and `git clone` copy them to each repository."""
    directory = expand_config_path(load_user_config(FileVersions()).values.get("init.templatedir", ""))
    files = disk.walk_files(f"{directory}/hooks") if os.path.isabs(directory) else ()
    return {os.path.basename(file): read_config(file) for file in files}
