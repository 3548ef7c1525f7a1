"""The lifecycle of one agent's sandbox."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from acp_server.directories import SANDBOX_VARIABLE, create_state_directory
from acp_server.fs.errors import quote
from acp_server.fs.rules.path_rules import format_exemption_option
from acp_server.sandbox import bubblewrap, kernel, runners, seccomp, toolchains
from acp_server.sandbox.aliases import list_masked_paths, require_no_aliases
from acp_server.sandbox.authorship import AuthorshipTracker
from acp_server.sandbox.environment import build_agent_environment
from acp_server.sandbox.errors import SandboxError
from acp_server.sandbox.failures import UnprotectedError, convert_to_sandbox_error
from acp_server.sandbox.git import GitGuard
from acp_server.sandbox.grants import Grants
from acp_server.sandbox.home import PrivateHome
from acp_server.sandbox.installation import expose_command, require_program
from acp_server.sandbox.mounter_client import MounterClient
from acp_server.sandbox.plan import (
    Mount,
    MountPlan,
    MountType,
    PathScanResult,
    get_mount_type,
    get_mounts_under_masks,
    get_parent_mount_type,
    is_in_directory,
    is_visible,
    needs_placeholder,
)
from acp_server.sandbox.plan_builder import MountPlanBuilder
from acp_server.sandbox.read_only_binds import ReadOnlyBinds
from acp_server.sandbox.requirements import SandboxRequirements
from acp_server.sandbox.settings_notice import format_settings_error
from acp_server.sandbox.shared_inotify import SharedInotify
from acp_server.sandbox.symlinks import SymlinkResolver
from acp_server.sandbox.system import build_system_plan
from acp_server.sandbox.watcher import MountWatcher
from acp_server.session.notifier import format_code
from acp_server.settings import Settings

# The number of workspace entries scanned before the agent starts. The rest is masked until a session opens.
_MAX_ENTRIES_BEFORE_START = 5000


class Sandbox:
    """Spawn `build_command_line` with `environment`, then call `prepare`, `release` and `close`.

    Methods are blocking and thread-safe, and raise `SandboxError`.
    """

    def __init__(
        self,
        command: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        settings: Settings,
        get_requirements: Callable[[Sequence[str]], SandboxRequirements],
        mounter: MounterClient,
        *,
        has_private_network: bool,
    ) -> None:
        """`get_requirements` receives all writable paths. Close `mounter` after this sandbox."""
        self._notice_listener: Callable[[str], object] | None = None
        self._pending_notices: list[str] = []
        self.on_failure: Callable[[SandboxError], None] = lambda error: None  # must stop the agent
        self.authorship = AuthorshipTracker()
        self.has_private_network = has_private_network
        self.plan: MountPlan = {}
        self._command, self._rules = command, settings.path_rules
        self._temporary_mounts: dict[str, Mount] = {}  # outside paths approved for reading
        self._persistent_plan: MountPlan = {}  # `plan` without `_temporary_mounts`
        self._roots_by_session: dict[object, Sequence[str]] = {}
        self._get_profile_requirements = get_requirements
        self._plan_lock, self._mount_lock = threading.RLock(), threading.RLock()
        self._is_closed = self._has_failed = False
        self._mounted_roots: set[str] = set()  # the directories that must not move
        home = os.path.realpath(os.path.expanduser("~"))
        with convert_to_sandbox_error(), contextlib.ExitStack() as exit_stack:
            self.grants = Grants(settings, cwd, home)
            os.makedirs(
                state_directory := f"{os.path.realpath(create_state_directory())}/sandbox", exist_ok=True
            )
            self._binds = ReadOnlyBinds(home, SymlinkResolver(state_directory))
            self.requirements = requirements = self._get_requirements(self.grants.roots)
            for given_path in self.grants.given_paths:
                self._require_trusted_symlinks(given_path)
            self.bwrap = bubblewrap.find_bwrap(self._is_agent_writable)
            self._binds.links.record_writable(self.grants.writable_paths)
            self.namespace = self._mounter = mounter
            self.home = exit_stack.enter_context(
                contextlib.closing(PrivateHome(f"{state_directory}/agents/{requirements.name}", home))
            )
            self._tree = exit_stack.enter_context(contextlib.closing(SharedInotify()))
            os.mkdir(git_directory := f"{self.home.scratch}/git", 0o700)
            self._git = GitGuard(git_directory, self._tree, self._rules, self._notify)
            exit_stack.callback(self._git.close)
            self.environment = runners.get_runner_variables(command) if has_private_network else {}
            self.environment |= toolchains.get_toolchain_variables(self._binds, env)
            self.environment |= build_agent_environment(
                env, (*requirements.variables, *settings.env), self.has_private_network
            )
            self.environment |= {
                "TMPDIR": "/tmp",
                "HOME": os.path.expanduser("~"),
                **requirements.env_overrides,
            }
            self.environment[SANDBOX_VARIABLE] = "1"
            self.environment |= self._git.build_environment(self.environment, self.grants.allows_socket)
            self._cwd, self._system_mounts = os.path.realpath(cwd), build_system_plan()
            self._barrier = exit_stack.enter_context(contextlib.closing(bubblewrap.StartBarrier()))
            self._seccomp_filter = exit_stack.enter_context(seccomp.open_filter())
            self._exit_stack = exit_stack.pop_all()

    def build_command_line(
        self, starter: Sequence[str], reserved_fds: Container[int]
    ) -> tuple[list[str], dict[int, int]]:
        """Return the command line and the descriptors to pass to it, numbered to avoid `reserved_fds`.

        `starter` is prepended to the agent's command.
        """
        barrier_fd, filter_fd, *_ = (
            fd for fd in range(3, 10) if fd not in reserved_fds
        )  # sh supports only 0 to 9
        if starter:
            expose_command(self._binds, starter[:1], "/", None, "starts the command")
        agent_command = (
            runners.wrap_offline_command(self._command) if self.has_private_network else self._command
        )
        command = self._barrier.wrap_command(barrier_fd, self._cwd, [*starter, *agent_command])
        command = bubblewrap.build_command_line(
            self.bwrap, self._system_mounts, self.has_private_network, filter_fd, command
        )
        return command, {
            barrier_fd: self._barrier.sandbox_socket.fileno(),
            filter_fd: self._seccomp_filter.fileno(),
        }

    def prepare(self) -> None:
        """Create the mounts while the agent waits. Most of a large workspace is masked until `refresh`."""
        with convert_to_sandbox_error():
            command_paths = expose_command(
                self._binds, self._command, self._cwd, self._search_path, "the agent's installation"
            )
            self._plan_builder = MountPlanBuilder(
                self.grants,
                self._rules,
                self._get_requirements,
                self.home,
                self._binds,
                self.environment,
                self.authorship.is_agent_authored,
                self._tree.listings,
            )
            self._state = self._plan_builder.layout.state
            self._exit_stack.callback(self._copy_logins)
            self._binds.expose_symlinks(self.environment["HOME"])
            for path in self._git.list_user_files():
                self._binds.expose(path, "git's user config")
            scan_result = self._scan(self._get_scan_budgets(command_paths))
            if get_mount_type(self._cwd, scan_result.plan) is MountType.HIDDEN:
                raise SandboxError(
                    f"The current directory, {quote(self._cwd)}, is hidden",
                    f"Start in another, or add {self.format_unhide_options(self._cwd)}",
                )
            require_program(self._command[0], self._cwd, self._search_path, scan_result.plan)
            if not (pid := self._barrier.wait_for_shell()):
                raise bubblewrap.diagnose_failure(self.bwrap, self._system_mounts, self.has_private_network)
            self._pid = self.authorship.pid = pid
            self._init_pidfd = kernel.open_sandbox_init(pid)
            self._exit_stack.callback(os.close, self._init_pidfd)
            self._mounter.enter_sandbox(self._pid, self.has_private_network, self._system_mounts)
            self._git.start(self._pid)
            self.home.start_watchdog(self._init_pidfd)
            self._watcher = MountWatcher(
                self._tree,
                lambda paths: self._run_or_stop_agent(lambda: self._restore_mounts(paths)),
                lambda paths: self._run_or_stop_agent(lambda: self._handle_writes(paths)),
                lambda: self._run_or_stop_agent(self._check_roots),
                lambda path: self._plan_builder.scanner.rules.is_hidden(path, False),
            )
            self._exit_stack.callback(self._watcher.close)
            self._apply_scan_result(scan_result)
            self._git.on_outdated = self._watcher.request_rescan
            if needs_placeholder(f"{self._cwd}/.", self.plan) and self._cwd not in ("/", self._binds.home):
                self._mounter.make_directory(self._cwd)  # the cwd is outside every workspace

    def release(self) -> None:
        """Let the agent start."""
        with convert_to_sandbox_error():
            self._barrier.release()

    def open_roots(
        self, session: object, roots: Sequence[str], given_paths: Sequence[str], commands: list[list[str]]
    ) -> None:
        """Mount a session's real `roots`, the symlinks in its `given_paths`, and its MCP `commands`."""
        with convert_to_sandbox_error(), self._plan_lock:
            self._binds.links.reload()
            for given_path in given_paths:
                if get_mount_type(os.path.realpath(given_path), self.grants.mounts) is None:
                    self._require_trusted_symlinks(given_path)
                else:
                    self._binds.expose_symlinks(given_path)
            for command in commands:
                expose_command(
                    self._binds, command, roots[0], self._search_path, "an MCP server of the editor's"
                )
            self._roots_by_session[session] = roots
            self._update_roots()
            try:
                self._update_mounts()
            except SandboxError:
                self.close_roots(session)  # under the lock, or the watcher would stop the agent for them
                raise
            for root in roots:
                self._require_mounted(root)

    def close_roots(self, session: object) -> None:
        """Unmount the roots that no other session uses. Also call this if `open_roots` failed."""
        with self._plan_lock:
            if self._roots_by_session.pop(session, None) and self._update_roots() and self._is_running():
                self._run_or_stop_agent(self._update_mounts)

    def get_request_paths(self, roots: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the shared directories and the key files of a session with `roots`."""
        with convert_to_sandbox_error():
            return self._plan_builder.get_request_paths(roots)

    def format_unhide_options(self, path: str) -> str:
        """Return the options that unmask `path`, which a rule hides directly or through symlinks to it."""
        scanner = self._plan_builder.scanner
        links = [link for link, kind in list(scanner.matched_symlinks.items()) if kind is MountType.HIDDEN]
        paths = [link for link in links if os.path.realpath(link) == path]
        if not paths or scanner.rules.is_hidden(path, os.path.isdir(path)):
            paths.append(path)
        roots = [*self.grants.roots, *filter(os.path.isdir, self.grants.allowed)]
        return " ".join(format_exemption_option("--hide", hidden_path, roots) for hidden_path in paths)

    def refresh(self) -> None:
        """Rescan the disk and update all mounts."""
        try:
            self._update_mounts()
        except UnprotectedError as error:
            self._stop_agent(error)
            raise

    def grant_temporary_read(self, paths: Sequence[str]) -> None:
        """Make the outside `paths` readable. This replaces the previous temporary grants."""
        with self._mount_lock:
            temporary_mounts = self._plan_builder.build_temporary_mounts(paths, self._persistent_plan)
            try:
                with convert_to_sandbox_error():
                    require_no_aliases(list_masked_paths(temporary_mounts), ())
            except SandboxError as error:
                reason = format_code(str(error), truncate=False)
                self._notify(f"The approved paths stay unreadable in the sandbox: {reason}")
                temporary_mounts = {}
            if temporary_mounts != self._temporary_mounts:
                self._temporary_mounts = temporary_mounts
                self._run_or_stop_agent(self._apply_plan)

    def create_parent_directory(self, path: str) -> None:
        """Create the parent of an approved outside `path`. Agents try that before they request the write."""
        directory = os.path.dirname(path)
        with contextlib.suppress(OSError), self._mount_lock:  # the agent reports the failure
            if needs_placeholder(path, self.plan):
                self._mounter.make_directory(directory)
            elif is_visible(directory, self.plan) and not self._plan_builder.scanner.rules.is_hidden(
                directory, True
            ):
                os.makedirs(directory, exist_ok=True)

    def finish_turn(self) -> list[str]:
        """Run the end-of-turn checks. Return the stray files in the agent's private home."""
        with convert_to_sandbox_error(), self._plan_lock:
            self._git.finish_turn()
            self._state.sync_logins()
            return self.home.find_stray_files(self._plan_builder.layout.private_paths)

    def set_notice_listener(self, listener: Callable[[str], object] | None) -> None:
        """`listener` is called, from any thread, with each notice for the user, in Markdown."""
        self._notice_listener = listener
        while listener and self._pending_notices:
            listener(self._pending_notices.pop(0))

    def close(self) -> None:
        """Call this after the agent has exited."""
        with self._plan_lock, self._mount_lock:
            self._is_closed = True
        try:
            with convert_to_sandbox_error():
                self._exit_stack.close()
        except SandboxError as error:
            self._pending_notices.append(f"The final checks after the agent's exit failed. {error.cause}.")
        for text in self._pending_notices:
            logging.getLogger("acp_server").warning("%s", text)

    @property
    def copied_files(self) -> set[str]:
        """The user's files of which the agent has a shadow copy."""
        return self._state.files

    @property
    def untrusted_symlinks(self) -> set[str]:
        return self._binds.links.untrusted_symlinks

    @property
    def _search_path(self) -> str | None:
        return self.environment.get("PATH")

    def _get_requirements(self, roots: Sequence[str]) -> SandboxRequirements:
        allowed = (path for path, mount in self.grants.allowed.items() if mount.kind is MountType.WRITE)
        return self._get_profile_requirements([*roots, *allowed]).map_paths(self._binds.to_sandbox_path)

    def _update_roots(self) -> bool:
        """Return whether the roots changed."""
        before = self.grants.roots
        self.grants.update_roots([root for roots in self._roots_by_session.values() for root in roots])
        return self.grants.roots != before

    def _is_running(self) -> bool:
        return os.path.exists(f"/proc/{self._pid}/root")

    def _require_trusted_symlinks(self, path: str) -> None:
        if not self._binds.expose_symlinks(path):
            raise SandboxError(
                f"{quote(path)} leads through a link that an agent may have made",
                f"If you intend its target, specify {quote(os.path.realpath(path))} instead",
            )

    def _is_agent_writable(self, path: str) -> bool:
        links = self._binds.links
        return self.grants.can_write(path) or (os.path.isfile(path) and not links.is_user_owned(path))

    def _get_scan_budgets(self, command_paths: list[str]) -> dict[str, int]:
        """Return the entry limit for each root.

        A root that contains the agent's program, or has the cwd as a descendant, is scanned in full.
        """
        required_paths = [*command_paths, os.path.dirname(self._cwd)]
        roots = (
            root
            for root in self.grants.roots
            if not any(is_in_directory(path, root) for path in required_paths)
        )
        return dict.fromkeys(roots, _MAX_ENTRIES_BEFORE_START)

    def _update_mounts(self) -> None:
        with convert_to_sandbox_error(), self._plan_lock:
            self._apply_scan_result(self._scan({}))
            self._state.sync_logins()

    def _check_roots(self) -> None:
        self._tree.pinned_roots.require_unmoved(self._mounted_roots)

    def _scan(self, budgets: Mapping[str, int]) -> PathScanResult:
        self._check_roots()
        self._tree.pinned_roots.pin_roots(self.grants.mounts.keys())
        self._tree.pinned_roots.require_unmoved(self.grants.mounts)
        return self._plan_builder.build_plan(
            self._system_mounts, has_private_network=self.has_private_network, budgets=budgets
        )

    def _apply_scan_result(self, scan_result: PathScanResult) -> None:
        for error in scan_result.settings_errors:
            self._notify(format_settings_error(error))
        # Before the git guard, which creates directories. It also relies on one dentry for each directory.
        probed_paths = list_masked_paths(scan_result.plan)
        if self._rules.protect_git:
            probed_paths.update(self._plan_builder.scanner.sample_paths.values())
        require_no_aliases(probed_paths, list(self.grants.mounts))
        git_mounts = self._git.plan_mounts(scan_result)
        plan = {**scan_result.plan, **git_mounts}
        require_no_aliases(list_masked_paths(plan) - probed_paths, list(self.grants.mounts))
        self._mounted_roots = self.grants.mounts.keys() | {  # and a worktree's repository outside them
            path
            for path, mount in git_mounts.items()
            if mount.kind is MountType.WRITE
            and not mount.source
            and get_parent_mount_type(path, plan) is not MountType.WRITE
            if not self.grants.can_write(path)
        }
        self._tree.pinned_roots.pin_roots(self._mounted_roots)
        writable_paths = (
            mount.source or path for path, mount in plan.items() if mount.kind is MountType.WRITE
        )
        self._binds.links.record_writable(
            path for path in writable_paths if not is_in_directory(path, self.home.directory)
        )
        with self._mount_lock:
            self._persistent_plan = get_mounts_under_masks(self._persistent_plan, plan) | plan
            self._apply_plan()
        self._watcher.watch_directories(self._plan_builder.scanner.writable_directories)

    def _apply_plan(self) -> None:
        with self._mount_lock:
            if not self._is_closed:
                plan = {
                    path: mount
                    for path, mount in self._temporary_mounts.items()
                    if not is_visible(path, self._persistent_plan)
                }
                self.plan = plan | dict(self._persistent_plan)
                self.home.record_placeholders(self.plan)
                root_entries = {f"{path}/." for path in self._mounted_roots}  # to watch each root for a move
                self._watcher.watch_mounts(
                    self.plan,
                    self._state.login_files | self._plan_builder.scanner.exempt_paths | root_entries,
                )
                self._mounter.apply_plan(self.plan)

    def _handle_writes(self, paths: set[str] | None) -> None:
        if paths and paths & self._state.login_files:
            self._copy_logins()
        unmasked_paths = [path for path in paths or () if self._plan_builder.needs_mask(path, self.plan)]
        if unmasked_paths or paths is None:
            self._mask_immediately(unmasked_paths)
            self._update_mounts()

    def _restore_mounts(self, paths: set[str]) -> None:
        self._mask_immediately(path for path in paths if get_mount_type(path, self.plan) is MountType.HIDDEN)
        self._apply_plan()

    def _mask_immediately(self, paths: Iterable[str]) -> None:
        """Mask the files at `paths` now, because building a full plan can take most of a second."""
        with self._mount_lock:
            for path in paths:
                is_file = os.path.isfile(path) and not os.path.islink(path)
                if is_file and get_parent_mount_type(path, self.plan) in (MountType.READ, MountType.WRITE):
                    self._mounter.mask_path(path)

    def _copy_logins(self) -> None:
        try:
            self._state.sync_logins()
        except OSError as error:
            self._notify(f"The agent's login could not be copied to or from your home: {error.strerror}.")

    def _run_or_stop_agent(self, action: Callable[[], None]) -> None:
        """Run `action`. There is no request to deny here, so a failure to enforce a rule stops the agent."""
        try:
            with convert_to_sandbox_error():
                if not (self._is_closed or self._has_failed):
                    action()
        except SandboxError as error:
            self._stop_agent(error)
        except Exception as error:
            self._stop_agent(
                SandboxError(f"Unexpected {type(error).__name__}", "Please report this as a bug")
            )

    def _stop_agent(self, error: SandboxError) -> None:
        self._has_failed = True
        self.on_failure(error)
        # The grace period after SIGTERM would be unprotected. All processes die with the sandbox's PID 1.
        with contextlib.suppress(ProcessLookupError), self._mount_lock:
            if not self._is_closed:
                kernel.send_signal(self._init_pidfd, signal.SIGKILL)

    def _notify(self, text: str) -> None:
        if listener := self._notice_listener:
            listener(text)
        else:
            self._pending_notices.append(text)

    def _require_mounted(self, root: str) -> None:
        with contextlib.suppress(OSError):
            if os.path.samefile(f"/proc/{self._pid}/root{root}", root):
                return
        if self._is_running():  # otherwise its exit is reported instead
            raise SandboxError(
                f"{quote(root)} cannot be opened in the sandbox",
                "If it is on a disk that was mounted after the agent started, start the agent again. "
                "If it is another user's, run as that user",
            )
