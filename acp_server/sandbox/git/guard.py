"""The sandbox's interface to git protection: plans git's mounts and runs the watcher."""

import os
import threading
from collections.abc import Callable, Mapping

from acp_server.fs.descriptors import TRAVERSAL_FLAGS
from acp_server.fs.git.repository import Repository, find_enclosing_repository
from acp_server.fs.paths import is_within
from acp_server.fs.rules.path_rules import PathRules
from acp_server.fs.rules.rule_list import to_literal_pattern
from acp_server.sandbox.git import disk, external_mounts, user_settings, watchdog
from acp_server.sandbox.git.config_filter import ConfigFilter
from acp_server.sandbox.git.config_text import format_settings
from acp_server.sandbox.git.hidden_files import HiddenFiles
from acp_server.sandbox.git.inspector import RepositoryInspector
from acp_server.sandbox.git.repositories import SANDBOX_CONFIG_DIRECTORY, ControlMounts
from acp_server.sandbox.git.watcher import RepositoryWatcher
from acp_server.sandbox.plan import (
    Mount,
    MountOrigin,
    MountPlan,
    MountType,
    PathScanResult,
    get_mount_type,
    iter_ancestors,
)
from acp_server.sandbox.shared_inotify import SharedInotify
from acp_server.session.notifier import format_code

_SANDBOX_SETTINGS_DIRECTORY = "/run/acp-server/git"
_REDACTED_CONFIG_REASON = "git's config, without credentials"
_MAX_NOTICES_PER_TURN = 20


class GitGuard:
    """Plans git's mounts and monitors repositories for one sandbox.

    Thread-safe. `private_directory` must be empty and invisible to the agent. `notify` receives Markdown.
    """

    def __init__(
        self, private_directory: str, tree: SharedInotify, rules: PathRules, notify: Callable[[str], None]
    ) -> None:
        # Called when the mounts must be planned again. It must not block.
        self.on_outdated: Callable[[], None] = lambda: None
        self._tree = tree
        self._private_directory = os.path.realpath(private_directory)
        self._rules = rules
        self._notify_user = notify
        self._lock = threading.Lock()
        self._sent_notices: set[str] = set()
        self._turn_notice_count = 0
        self._inspector = RepositoryInspector(rules, self._notify_rate_limited)
        self._config_filter = ConfigFilter(rules, self._notify_once)
        self._control_mounts = ControlMounts(
            self._private_directory, self._inspector, self._config_filter, self._notify_once
        )
        self._watcher = RepositoryWatcher(tree, self._inspector, self._handle_changes)
        self._watcher.watch_all_changes(self._control_mounts.config_directory)
        # The repository that contained each workspace root before the agent started.
        self._root_repositories: dict[str, Repository | None] = {}
        # Repositories of which only subdirectories are mounted, with those subdirectories.
        self._partial_repositories: dict[str, tuple[Repository, list[str]]] = {}  # by index path
        self._hidden_files = HiddenFiles(self._private_directory, rules, self._notify_once, self._save_state)
        # Each writable repository, with the plan and the mounts for its other worktrees.
        self._writable_repositories: list[tuple[Repository, MountPlan, MountPlan]] = []
        self._copy_paths: dict[str, str] = {}
        self._watch_root_fds: dict[str, int] = {}  # to locate a watch root after a rename
        self._mounted_watch_roots: list[str] = []  # in the latest plan
        self._watchdog: watchdog.GitWatchdog | None = None
        self._thread = threading.Thread(target=self._run_watcher, name="git watcher", daemon=True)
        watchdog.deliver_saved_notices(notify)

    def list_user_files(self) -> list[str]:
        """Return the files that the agent's git must be able to read. Some get a redacted copy mounted."""
        return user_settings.list_user_files()

    def build_environment(
        self, env: Mapping[str, str], is_reachable: Callable[[str], bool]
    ) -> dict[str, str]:
        return user_settings.build_environment(env, is_reachable, f"{_SANDBOX_SETTINGS_DIRECTORY}/config")

    def plan_mounts(self, findings: PathScanResult) -> dict[str, Mount]:
        """Return the mounts to add to `findings.plan`. Start watching each newly writable directory."""
        with self._lock:
            mounts: dict[str, Mount] = {}
            self._config_filter.roots = findings.roots
            self._partial_repositories, self._writable_repositories = {}, []
            for root in findings.roots:
                mounts |= self._plan_external_mounts(root, findings.plan)
            plan = {**findings.plan, **mounts}
            # Parts of a large workspace are masked until a session opens. Their mounts are deferred too.
            eventual_plan = {
                path: mount for path, mount in plan.items() if mount.origin is not MountOrigin.UNSCANNED
            }
            self._protect_unmasked(plan.keys() - eventual_plan.keys(), eventual_plan)
            self._add_watch_roots(eventual_plan, findings)
            self._mounted_watch_roots = [
                watch_root
                for watch_root in self._watch_root_fds
                if get_mount_type(watch_root, plan) is MountType.WRITE
            ]
            mounts |= self._plan_hidden_files(plan, findings.roots)
            mounts |= self._plan_user_config_mounts(
                eventual_plan, findings.roots
            ) | self._plan_read_only_configs(plan, findings)
            control_mounts = self._control_mounts.mounts.items()
            mounts |= {
                path: mount for path, mount in control_mounts if get_mount_type(path, plan) is MountType.WRITE
            }
            mounts[SANDBOX_CONFIG_DIRECTORY] = Mount(
                MountType.WRITE, self._control_mounts.config_directory, "copies of git's config"
            )
            return mounts

    def start(self, pid: int) -> None:
        """Start the watcher and the watchdog. `pid` is the sandbox process that will exec the agent."""
        self._watchdog = watchdog.GitWatchdog(f"{self._private_directory}/notes", pid)
        self._thread.start()

    def finish_turn(self) -> None:
        """Merge the shadow copies and check all repositories. Call this at the end of each turn."""
        with self._lock:
            self._hidden_files.flush_indexes()  # first, so that the merged index is checked
            self._watcher.check_when_idle()
            self._control_mounts.report_unmerged_changes()
            self._turn_notice_count = 0

    def close(self) -> None:
        """Run the final check and release all resources. Call this after the agent has exited."""
        self._tree.stop_readers()
        if self._thread.ident:
            self._thread.join()
        try:
            self._follow_renames()
            self.finish_turn()
        finally:
            while self._watch_root_fds:
                os.close(self._watch_root_fds.popitem()[1])
            watchdog.remove_empty_directories(self._control_mounts.created_directories)
            self._control_mounts.close()
            self._hidden_files.close()
            if self._watchdog:
                self._watchdog.cancel()

    def _follow_renames(self) -> None:
        """Renaming a mounted watch root stops the agent. Update the recorded paths for the final check."""
        renames = {
            watch_root: current_path
            for watch_root in self._mounted_watch_roots
            if os.fstat(fd := self._watch_root_fds[watch_root]).st_nlink
            and (current_path := os.readlink(f"/proc/self/fd/{fd}")) != watch_root
        }
        if not renames:
            return

        def translate(path: str) -> str:
            watch_root = next((watch_root for watch_root in renames if is_within(path, watch_root)), None)
            return renames[watch_root] + path.removeprefix(watch_root) if watch_root else path

        # The watcher removes moved watch roots, so add them back.
        self._inspector.watch_roots = list({*self._inspector.watch_roots, *renames})
        self._inspector.relocate_paths(translate)
        self._control_mounts.created_directories[:] = map(translate, self._control_mounts.created_directories)
        for shadow in self._hidden_files.shadow_indexes.values():
            shadow.git_directory = translate(shadow.git_directory)
        self._watcher.rescan_watch_roots(translate)

    def _run_watcher(self) -> None:
        try:
            self._watcher.run(self._lock)
        except Exception as error:
            self._notify_user(
                f"Git's files are now checked only when a turn ends. The watcher failed: "
                f"{format_code(repr(error))}"
            )

    def _plan_external_mounts(self, root: str, plan: MountPlan) -> dict[str, Mount]:
        if get_mount_type(root, plan) not in (MountType.READ, MountType.WRITE):
            return {}
        if root not in self._root_repositories:
            self._root_repositories[root] = find_enclosing_repository(root)
        repository = self._root_repositories[root]
        if repository is None or self._rules.anchor_to([root]).is_hidden(repository.common_dir, True):
            return {}
        if get_mount_type(repository.work_tree, plan) in (get_mount_type(root, plan), MountType.WRITE):
            mounts = external_mounts.plan_work_tree_mounts(repository, plan, self._notify_once)
            if repository.common_dir in mounts:
                placeholder = f"{self._private_directory}/work-tree"
                if not os.path.exists(placeholder):
                    disk.replace_file(f"{placeholder}/.git", b"")
                mounts |= external_mounts.plan_git_directory_masks(repository, plan, self._rules, placeholder)
            if get_mount_type(repository.common_dir, {**plan, **mounts}) is MountType.WRITE:
                mounts |= (worktree_mounts := external_mounts.plan_other_worktree_mounts(repository, plan))
                self._writable_repositories.append((repository, plan, worktree_mounts))
            return mounts
        mounts = external_mounts.plan_subdirectory_mounts(repository, root, plan, self._notify_once)
        if mounts and get_mount_type(repository.work_tree, plan) is None:
            self._partial_repositories.setdefault(repository.index_path, (repository, []))[1].append(root)
        return mounts

    def _add_watch_roots(self, plan: MountPlan, findings: PathScanResult) -> None:
        inspector, discovered = self._inspector, {}
        for path, mount in sorted(plan.items()):
            is_host_directory = (
                mount.kind is MountType.WRITE and mount.source in (None, path) and os.path.isdir(path)
            )
            if (
                is_host_directory
                and self._rules.protect_git
                and not any(is_within(path, watch_root) for watch_root in inspector.watch_roots)
            ):
                previous_roots = list(inspector.watch_roots)
                inspector.watch_roots.append(path)
                if path not in self._watch_root_fds:
                    self._watch_root_fds[path] = os.open(path, TRAVERSAL_FLAGS)
                repository_paths = self._watcher.add_watch_root(
                    path, [work_tree for work_tree in findings.work_trees if is_within(work_tree, path)]
                )
                discovered[path] = [
                    repository_path
                    for repository_path in repository_paths
                    if not any(is_within(repository_path, watch_root) for watch_root in previous_roots)
                ]
        if not discovered:
            return
        inspector.reset_rules(findings.roots)
        for watch_root, repository_paths in discovered.items():
            inspector.trust_user_files(watch_root)
            for repository_path in repository_paths:
                inspector.trust_repository(repository_path)
        for watch_root, repository_paths in discovered.items():
            self._control_mounts.add_watch_root(watch_root, repository_paths, plan)
            # An enclosing repository may keep its hooks in this subdirectory.
            if (
                (enclosing := find_enclosing_repository(watch_root))
                and enclosing.work_tree != watch_root
                and not is_within(watch_root, enclosing.common_dir)
            ):
                inspector.trust_repository(enclosing.work_tree)
                self._control_mounts.add_repository(enclosing, plan)
        self._register_new_mounts()

    def _protect_unmasked(self, masked_directories: set[str], plan: MountPlan) -> None:
        """Add the mounts for the repositories in each directory that is about to be unmasked."""
        inspector = self._inspector
        if unmasked := inspector.masked_directories - masked_directories:
            self._watcher.finish_walks()
            repository_paths = sorted(
                repository_path
                for repository_path in inspector.repository_paths
                if not unmasked.isdisjoint((repository_path, *iter_ancestors(repository_path)))
            )
            for watch_root in inspector.watch_roots:
                self._control_mounts.add_watch_root(
                    watch_root,
                    [
                        repository_path
                        for repository_path in repository_paths
                        if is_within(repository_path, watch_root)
                    ],
                    plan,
                )
        inspector.masked_directories = masked_directories
        if unmasked:
            self._register_new_mounts()

    def _register_new_mounts(self) -> None:
        for shadow in self._control_mounts.shadows:
            if os.path.isdir(shadow.shadow_path):
                self._watcher.watch_all_changes(shadow.shadow_path)
        self._save_state()

    def _save_state(self) -> None:
        shadows = list(self._hidden_files.shadow_indexes.values())
        watchdog.save_state(
            f"{self._private_directory}/notes",
            self._inspector,
            self._control_mounts.created_directories,
            shadows,
        )

    def _plan_hidden_files(self, plan: MountPlan, roots: tuple[str, ...]) -> dict[str, Mount]:
        repositories = filter(None, map(self._root_repositories.get, roots))
        mounts = self._hidden_files.plan_mounts(plan, roots, repositories, self._partial_repositories)
        self._watch_shadow_indexes()
        return mounts

    def _watch_shadow_indexes(self) -> None:
        """Idempotent, since a shadow directory is recreated if an undo or the agent removes it."""
        for shadow in self._hidden_files.shadow_indexes.values():
            if not os.path.islink(shadow.directory):
                self._watcher.watch_all_changes(shadow.directory)

    def _plan_user_config_mounts(self, plan: MountPlan, roots: tuple[str, ...]) -> dict[str, Mount]:
        def is_in_roots(path: str) -> bool:
            return any(is_within(path, root) for root in roots)

        mounts = {}
        for file, content in user_settings.read_redacted_configs().items():
            # A file in a workspace root belongs to the project, and a redacted copy could be committed.
            if not is_in_roots(file) and get_mount_type(file, plan) is not MountType.HIDDEN:
                mounts[file] = Mount(MountType.READ, self._write_copy(file, content), _REDACTED_CONFIG_REASON)
        hidden_paths = [path for path, mount in plan.items() if mount.kind is MountType.HIDDEN]
        exclude_files = user_settings.build_exclude_files(
            hidden_paths,
            roots,
            lambda file: is_in_roots(file) and get_mount_type(file, plan) is not MountType.HIDDEN,
        )
        directory, includes = f"{self._private_directory}/settings", []
        for index, git_dir in enumerate(exclude_files | self._hidden_files.settings):
            sandbox_path = f"{_SANDBOX_SETTINGS_DIRECTORY}/{index}"
            settings = self._hidden_files.settings.get(git_dir, [])
            if git_dir in exclude_files:
                disk.replace_file(f"{directory}/{index}.exclude", exclude_files[git_dir])
                settings = [*settings, ("core.excludesfile", f"{sandbox_path}.exclude")]
            disk.replace_file(f"{directory}/{index}", format_settings(settings))
            includes.append((f"includeif.gitdir:{to_literal_pattern(git_dir)}.path", sandbox_path))
        disk.replace_file(f"{directory}/config", format_settings(includes))
        return mounts | {
            _SANDBOX_SETTINGS_DIRECTORY: Mount(MountType.READ, directory, "makes git ignore hidden paths")
        }

    def _plan_read_only_configs(self, plan: MountPlan, findings: PathScanResult) -> dict[str, Mount]:
        """Mount redacted configs for read-only repositories, which have no `ShadowConfig` to redact them."""
        git_dirs = {f"{work_tree}/.git" for work_tree in findings.work_trees}
        git_dirs |= {
            repository.common_dir
            for root in findings.roots
            if (repository := self._root_repositories.get(root))
        }
        mounts = {}
        for file in (f"{git_dir}/config" for git_dir in git_dirs):
            content = disk.read_file(file) if get_mount_type(file, plan) is MountType.READ else b""
            if (redacted := self._config_filter.redact_credentials(file, content)) != content:
                mounts[file] = Mount(
                    MountType.READ, self._write_copy(file, redacted), _REDACTED_CONFIG_REASON
                )
        return mounts

    def _write_copy(self, original_path: str, content: bytes) -> str:
        copy_path = self._copy_paths.setdefault(
            original_path, f"{self._private_directory}/copy-{len(self._copy_paths)}"
        )
        if not os.path.exists(copy_path):
            disk.replace_file(copy_path, content)
        elif disk.read_file(copy_path) != content:
            disk.overwrite_file(copy_path, content)
        return copy_path

    def _handle_changes(self) -> None:
        self._control_mounts.synchronise()
        self._hidden_files.synchronise()
        self._watch_shadow_indexes()
        if any(
            external_mounts.plan_other_worktree_mounts(repository, plan) != worktree_mounts
            for repository, plan, worktree_mounts in self._writable_repositories
        ):
            self.on_outdated()

    def _notify_once(self, text: str) -> None:
        if text not in self._sent_notices:
            self._sent_notices.add(text)
            self._notify_user(text)

    def _notify_rate_limited(self, text: str) -> None:
        if text in self._sent_notices:
            return
        self._turn_notice_count += 1
        if self._turn_notice_count <= _MAX_NOTICES_PER_TURN:
            self._notify_once(text)
        elif self._turn_notice_count == _MAX_NOTICES_PER_TURN + 1:
            self._notify_user("More git hooks or settings keep appearing. Stop the agent before you run git.")
