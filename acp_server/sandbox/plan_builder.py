"""Collect the paths on disk to which the rules apply, and pass them to `planner.py` to build the plan."""

import contextlib
import glob
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import attrs

from acp_server.fs.rules import presets
from acp_server.fs.rules.path_rules import PathRules
from acp_server.fs.rules.rule_list import to_absolute_pattern, to_literal_pattern
from acp_server.sandbox import system, toolchains
from acp_server.sandbox.fd_paths import list_entry_paths
from acp_server.sandbox.grants import Grants
from acp_server.sandbox.home import PrivateHome
from acp_server.sandbox.layout import BaseLayout
from acp_server.sandbox.listings import ListingCache
from acp_server.sandbox.path_scanner import CandidateCache, PathScanner
from acp_server.sandbox.plan import (
    RULE_MOUNTS,
    Mount,
    MountOrigin,
    MountPlan,
    MountType,
    PathScanResult,
    get_mount_type,
    get_parent_mount_type,
    is_in_directory,
    is_visible,
    iter_ancestors,
)
from acp_server.sandbox.planner import INTERNAL_REASON, RuleMatches, apply_rules
from acp_server.sandbox.python_environments import expose_base_interpreter
from acp_server.sandbox.read_only_binds import ReadOnlyBinds
from acp_server.sandbox.requirements import SandboxRequirements
from acp_server.sandbox.settings_copies import SettingsCopies
from acp_server.sandbox.settings_files import find_jj_settings_files, find_settings_files, list_installations

_MAX_TEMPORARY_GRANT_ENTRIES = 200_000  # further subdirectories are masked, as the editor is waiting


class MountPlanBuilder:
    def __init__(
        self,
        grants: Grants,
        rules: PathRules,
        get_requirements: Callable[[Sequence[str]], SandboxRequirements],
        home: PrivateHome,
        binds: ReadOnlyBinds,
        env: Mapping[str, str],
        is_agent_authored: Callable[[str], bool],
        listings: ListingCache,
    ) -> None:
        """`get_requirements` receives the workspace roots. `env` is the agent's environment."""
        self._grants, self._configured_rules, self._get_requirements = grants, rules, get_requirements
        self._binds, self._is_agent_authored, self._listings = binds, is_agent_authored, listings
        self._previous_rule_mounts: dict[str, Mount] = {}
        self._anchors: list[str] = []
        self._candidate_cache: CandidateCache = {}
        self._requirements = get_requirements(grants.roots)
        self._create_scanner()
        self.layout = BaseLayout(grants, self._requirements, home, binds, env, self._is_excluded)
        self._env = env
        self._prefixes = {"/opt", *toolchains.get_path_prefixes(env)}  # and those of base interpreters
        self._settings = SettingsCopies(binds, home.scratch)

    def build_plan(
        self, base_plan: MountPlan, *, has_private_network: bool, budgets: Mapping[str, int]
    ) -> PathScanResult:
        """`base_plan` has bubblewrap's mounts. `budgets` maps a root to the maximum entries to scan."""
        scanner = self._create_scanner()
        for path, mount in self._grants.mounts.items():
            scanner.scan_tree(path, mount.kind, budget=budgets.get(path, math.inf))
        work_trees = tuple(scanner.work_trees)
        self._expose_interpreters(scanner)
        base_mounts = self.layout.build_mounts(base_plan, self._requirements)
        installations = self._list_installations(self.layout.toolchain_roots)
        self._scan_readable_paths(scanner, base_mounts, installations)
        self._settings.keep_proxies = not has_private_network
        copies, masks = self._build_settings_mounts(base_mounts, installations)
        self._binds.add_to_plan(base_mounts)  # the CA bundles that those settings name
        for path in self._iter_known_hidden_paths():
            if (target := os.path.realpath(path)) != path:
                scanner.matched_symlinks[path] = MountType.HIDDEN
            if get_mount_type(path, self._grants.mounts) is None:
                if target == path and is_visible(path, base_mounts):
                    scanner.scan_tree(path, MountType.READ)  # a negated pattern may exempt part of it
                else:
                    omitted_paths = {
                        mount_point for mount_point in base_mounts if is_in_directory(mount_point, path)
                    } - self._grants.mounts.keys()
                    base_mounts = {
                        mount_point: mount
                        for mount_point, mount in base_mounts.items()
                        if mount_point not in omitted_paths
                    }
        base_mounts |= copies
        matches = self._collect_matches(scanner, self._retain_missing_paths(scanner))
        plan = apply_rules(
            base_mounts,
            matches._replace(hidden={**matches.hidden, **masks}),
            has_private_network=has_private_network,
        )
        _create_mask_mount_points(matches.private_paths, plan)
        return PathScanResult(tuple(self._grants.roots), work_trees, plan, self._settings.pop_errors())

    def build_temporary_mounts(self, paths: Sequence[str], plan: MountPlan) -> dict[str, Mount]:
        """Return the mounts that expose the approved `paths` and mask the secrets in them."""
        binds = ReadOnlyBinds(self._binds.home, self._binds.links)
        scanner = PathScanner(self._rules, self._anchors, plan, ListingCache(), {})
        for path in paths:
            real_path, is_directory = os.path.realpath(path), os.path.isdir(path)
            is_hidden = any(scanner.is_hidden(candidate, is_directory) for candidate in (path, real_path))
            contains_private_path = any(
                is_in_directory(private_path, real_path) for private_path in self.layout.private_paths
            )
            if (
                not (is_hidden or contains_private_path)
                and binds.expose(path, "approved")
                and not is_visible(real_path, plan)
            ):
                scanner.scan_tree(real_path, MountType.READ, budget=_MAX_TEMPORARY_GRANT_ENTRIES)
        binds.add_to_plan(base_mounts := dict(plan))
        extended_plan = apply_rules(
            base_mounts, self._collect_matches(scanner, scanner.rule_mounts), has_private_network=False
        )
        return {path: mount for path, mount in extended_plan.items() if path not in plan}

    def needs_mask(self, path: str, plan: MountPlan) -> bool:
        """Return whether `path` is visible in `plan`, but should be masked."""
        return is_visible(path, plan) and (
            self.scanner.is_hidden(path, os.path.isdir(path))
            or self.scanner.is_external_ipc(path, get_mount_type(path, self._grants.mounts))
        )

    def get_request_paths(self, roots: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the shared directories and the key files of a session with `roots`."""
        requirements = self._get_requirements(roots)
        shared_mounts = self.layout.state.build_shared_mounts(requirements.shared_directories)
        return list(shared_mounts), self._list_key_files(requirements)

    def _create_scanner(self) -> PathScanner:
        if self._anchors != (anchors := [*self._grants.roots, *self._grants.allowed]):
            self._anchors, self._requirements, self._candidate_cache = (
                anchors,
                self._get_requirements(self._grants.roots),
                {},
            )
        not_secret = (*self._configured_rules.not_secret, *self._list_key_files(self._requirements))
        self._rules = attrs.evolve(self._configured_rules, not_secret=not_secret)
        self.scanner = PathScanner(
            self._rules,
            anchors,
            self._grants.mounts,
            self._listings,
            self._candidate_cache,
            self._may_be_exempt,
        )
        return self.scanner

    def _may_be_exempt(self, path: str) -> bool:
        """The agent cannot read a hidden file, so a backup copy of one is always attributed to the user."""
        is_known = any(
            candidate in self._previous_rule_mounts
            for candidate in (path, *presets.guess_original_paths(path))
        )
        return not is_known and self._grants.can_write(path) and self._is_agent_authored(path)

    def _is_excluded(self, path: str) -> bool:
        """Return whether the user has granted write access to the real `path`, or has hidden it."""
        return self._grants.can_write(path) or self.scanner.patterns.is_hidden(path, os.path.isdir(path))

    def _list_key_files(self, requirements: SandboxRequirements) -> list[str]:
        """Include the symlinks to each key file, except those that the agent may have aimed at a secret."""
        chains = filter(None, map(self._binds.links.resolve_path, requirements.key_files))
        return [
            *requirements.key_files,
            *(path for chain in chains for path in (*dict(chain.links), chain.target)),
        ]

    def _expose_interpreters(self, scanner: PathScanner) -> None:
        environments = {
            path.removesuffix("/bin") for path in scanner.writable_directories if path.endswith("/bin")
        }
        for environment in environments.union(f"{root}/.venv" for root in self._grants.roots):
            self._prefixes |= expose_base_interpreter(self._binds, environment)

    def _list_installations(self, roots: Iterable[str]) -> dict[str, set[str]]:
        """A root that contains the home directory is never exposed, and a granted one is scanned in full."""
        return list_installations(
            root
            for root in roots
            if not is_in_directory(self._binds.home, root) and not self._is_granted(root)
        )

    def _is_granted(self, path: str) -> bool:
        return get_mount_type(path, self._grants.mounts) is not None

    def _build_settings_mounts(
        self, base_mounts: MountPlan, installations: dict[str, set[str]]
    ) -> tuple[MountPlan, MountPlan]:
        """Return the settings file copies to add to `base_mounts`, and the masks for the originals."""
        prefixes = self._list_installations(self._prefixes - installations.keys())
        files = [
            *find_settings_files(self._binds, self._env, installations | prefixes, self._grants.roots),
            *find_jj_settings_files(self._binds, self._env, {*self._grants.roots, *self.scanner.work_trees}),
        ]
        patterns = self.scanner.patterns

        def is_exempt(path: str, real_path: str) -> bool:
            if (
                self._is_granted(path)
                or patterns.is_hidden(path, False)
                or patterns.is_hidden(real_path, False)
            ):
                return True
            return is_visible(real_path, base_mounts) and self._is_exposed_by_option(real_path)

        copies, masks = self._settings.build_mounts(files, base_mounts, is_exempt)
        # The user's own files in a granted directory follow the rules for that directory.
        masks = {path: mask for path, mask in masks.items() if not self._is_granted(path)}
        project_files = [
            path
            for path, mount in self.scanner.rule_mounts.items()
            if path.endswith("/.npmrc") and mount.is_hidden_by_rule and self._is_granted(path)
            if not os.path.islink(path) and os.path.isfile(path) and not patterns.is_hidden(path, False)
        ]
        return copies, masks | self._settings.build_project_masks(project_files)

    def _is_exposed_by_option(self, path: str) -> bool:
        """Whether the secrets preset is off, or a negated --hide pattern matches `path`."""
        if not self._rules.hide_secrets:
            return True
        if not any(pattern.startswith("!") for pattern in self._rules.hide):
            return False
        hide = (to_literal_pattern(os.path.basename(path)), *self._rules.hide)
        return not attrs.evolve(self._rules, hide=hide).anchor_to(self._anchors).is_hidden(path, False)

    def _scan_readable_paths(
        self, scanner: PathScanner, base_mounts: MountPlan, installations: Iterable[str]
    ) -> None:
        """Scan the readable paths outside the grants for secrets, but only an installation's root."""
        depths: dict[str, int | None] = dict.fromkeys(installations, 0)
        depths |= self._binds.scan_depths
        skipped = self.layout.toolchains
        home_mounts = (
            mount
            for mount in base_mounts.values()
            if mount.origin is MountOrigin.HOME and mount.kind is MountType.READ
        )
        depths |= {
            mount.source: None for mount in home_mounts if mount.source and mount.source not in skipped
        }
        for path, depth in depths.items():
            if get_mount_type(path, self._grants.mounts) is None:
                scanner.scan_tree(path, MountType.READ, depth=depth, skipped=skipped)

    def _iter_known_hidden_paths(self) -> Iterator[str]:
        """Yield the paths that the preset or an absolute pattern hides. Finding them needs no scan."""
        names = (
            [*presets.list_home_secrets(), *system.list_opt_env_files()] if self._rules.hide_secrets else []
        )
        for pattern in filter(None, map(to_absolute_pattern, self._rules.hide)):
            if "/" in pattern.strip("/"):  # /lib alone means the workspace's, not the system's
                names += (path.rstrip("/") for path in glob.iglob(pattern, include_hidden=True))
        for path in names:
            if os.path.exists(path) and self.scanner.rules.is_hidden(path, os.path.isdir(path)):
                yield path

    def _retain_missing_paths(self, scanner: PathScanner) -> dict[str, Mount]:
        """Retain matched paths that disappeared, as in a branch switch, so they are masked if they return."""
        predicates = {MountType.HIDDEN: scanner.rules.is_hidden, MountType.READ: scanner.rules.is_protected}
        retained_mounts = {
            path: mount
            for path, mount in self._previous_rule_mounts.items()
            if path not in scanner.rule_mounts
            and any(
                predicates[mount.kind](path, is_directory) for is_directory in _list_is_directory_cases(path)
            )
        }
        rule_mounts = retained_mounts | scanner.rule_mounts
        self._previous_rule_mounts = {
            path: mount
            for path, mount in rule_mounts.items()
            if mount.is_hidden_by_rule
            or (
                mount.origin is MountOrigin.RULE
                and mount.kind is MountType.READ
                and self._grants.can_write(path)
            )
        }
        return rule_mounts

    def _collect_matches(self, scanner: PathScanner, rule_mounts: MountPlan) -> RuleMatches:
        """Combine the scan's `rule_mounts` with the matches outside the scanned trees."""
        hidden, read_only = {}, {}
        for link, kind in scanner.matched_symlinks.items():
            target = os.path.realpath(link)
            if (
                os.path.isdir(target)
                and not self._binds.links.resolve_path(link)
                and self._grants.can_write(link)
            ):
                continue  # an agent must not control which directories are mounted over
            if kind is MountType.READ:
                read_only[target] = RULE_MOUNTS[kind]
            # A symlink named .env does not hide its target if that is the workspace or an ancestor of it.
            elif not any(
                is_in_directory(granted_path, target)
                for granted_path in (*self._grants.mounts, self._binds.home)
            ):
                hidden[target] = RULE_MOUNTS[kind]
        read_only |= dict.fromkeys(self._rules.own_files, Mount(MountType.READ, reason=INTERNAL_REASON))
        hidden |= dict.fromkeys(
            system.list_system_secrets(), Mount(MountType.HIDDEN, reason="the system's secrets")
        )
        sockets = system.list_host_sockets()
        pipes = (*sockets, *(path for path, mount in rule_mounts.items() if mount.origin is MountOrigin.IPC))
        reachable_paths = [*scanner.rule_mounts, *self._grants.mounts]
        masked_paths = {
            *hidden,
            *(path for path, mount in rule_mounts.items() if mount.kind is MountType.HIDDEN),
        }
        ancestors = {directory for path in reachable_paths for directory in iter_ancestors(path)}
        entries = {
            directory: list_entry_paths(directory)
            for directory in ancestors
            if not masked_paths.isdisjoint((directory, *iter_ancestors(directory)))
        }
        allowed = set(filter(self._grants.allows_socket, pipes))
        return RuleMatches(
            rule_mounts,
            hidden,
            read_only,
            sockets,
            allowed,
            reachable_paths,
            entries,
            scanner.rules.private_paths,
        )


def _create_mask_mount_points(private_paths: Sequence[str], plan: MountPlan) -> None:
    """Create each missing directory as a mount point.

    Without its mask, the agent could create the config of the next run.
    """
    for path in private_paths:
        is_outermost = not any(
            is_in_directory(os.path.dirname(path), other_path) for other_path in private_paths
        )
        if is_outermost and get_parent_mount_type(path, plan) is MountType.WRITE:
            with contextlib.suppress(FileExistsError):
                os.makedirs(path, 0o700)


def _list_is_directory_cases(path: str) -> tuple[bool, ...]:
    return (os.path.isdir(path),) if os.path.lexists(path) else (True, False)
