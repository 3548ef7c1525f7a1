"""Scan the sandbox's directories for paths to which the rules give other access than to their parent."""

import math
import os
import stat
from collections.abc import Callable, Container

import attrs

from acp_server.fs.rules.path_rules import PathRules
from acp_server.sandbox.aliases import swap_ascii_case
from acp_server.sandbox.listings import CachedListing, ListingCache
from acp_server.sandbox.plan import IPC_MASK, RULE_MOUNTS, UNSCANNED_MASK, Mount, MountType

# The secrets preset hides nothing in these, so they are scanned only if there are patterns.
SKIPPED_DIRECTORIES = frozenset((".git", "node_modules", "site-packages"))
_UNLISTABLE_MASK = Mount(MountType.HIDDEN, reason="cannot be listed")

# By directory: the names in a listing that may match a rule. Valid until the rules or anchors change.
CandidateCache = dict[str, tuple[CachedListing, set[str]]]


class PathScanner:
    def __init__(
        self,
        rules: PathRules,
        anchors: list[str],
        separate_roots: Container[str],
        listings: ListingCache,
        candidate_cache: CandidateCache,
        is_agent_authored: Callable[[str], bool] = lambda path: False,
    ) -> None:
        """A scan does not descend into `separate_roots`.

        A path for which `is_agent_authored` is true is exempt from the secrets preset, but not from
        patterns.
        """
        self._is_agent_authored = is_agent_authored
        self._listings, self._candidate_cache = listings, candidate_cache
        # The git guard enforces `protect_git`.
        self.rules = attrs.evolve(rules, protect_git=False).anchor_to(anchors)
        self.patterns = attrs.evolve(rules, protect_git=False, hide_secrets=False).anchor_to(anchors)
        self.rule_mounts: dict[str, Mount] = {}
        self.writable_directories: list[str] = []
        self.work_trees: list[str] = []
        # For the alias probe: one writable file and one directory, by device and entry type.
        self.sample_paths: dict[tuple[int, str | None], str] = {}
        self.matched_symlinks: dict[str, MountType] = {}  # symlinks that are hidden or protected
        # Secret names that are not hidden: committed, or written by the agent.
        self.exempt_paths: set[str] = set()
        self._separate_roots = separate_roots
        self._has_patterns = bool(rules.hide or rules.protect)
        self._has_negated_hide = any(line.startswith("!") for line in rules.hide)
        self._entry_count = 0

    def scan_tree(
        self,
        root: str,
        granted_kind: MountType,
        *,
        depth: int | None = None,
        budget: float = math.inf,
        skipped: Container[str] = (),
    ) -> None:
        """`granted_kind` is the agent's access to `root` where no rule applies.

        After `budget` entries, the remaining subdirectories of `root` are masked instead of scanned.
        """
        is_directory = os.path.isdir(root)
        if (kind := self._classify_path(root, is_directory, granted_kind)) is not granted_kind:
            self.rule_mounts[root] = RULE_MOUNTS[kind]
        max_depth = math.inf if depth is None else root.count("/") + depth
        for subdirectory, subdirectory_kind in (
            self._scan_directory(root, kind, granted_kind) if is_directory else ()
        ):
            # An agent reads its project's settings, such as .gemini/, as it starts.
            limit = math.inf if os.path.basename(subdirectory).startswith(".") else budget
            pending = [(subdirectory, subdirectory_kind)]
            mount_count, work_tree_count = len(self.rule_mounts), len(self.work_trees)
            while pending and self._entry_count <= limit:
                directory, kind = pending.pop()
                if directory.count("/") <= max_depth and directory not in skipped:
                    pending += self._scan_directory(directory, kind, granted_kind)
            if pending:
                while len(self.rule_mounts) > mount_count:
                    self.rule_mounts.popitem()
                del self.work_trees[work_tree_count:]
                self.rule_mounts[subdirectory] = UNSCANNED_MASK

    def is_hidden(self, path: str, is_directory: bool) -> bool:
        return self.rules.is_hidden(path, is_directory) and (
            self.patterns.is_hidden(path, is_directory) or not self._is_agent_authored(path)
        )

    def is_external_ipc(self, path: str, granted_kind: MountType | None) -> bool:
        """A FIFO or socket reaches a process outside the sandbox, even through a read-only mount."""
        try:
            is_ipc = stat.S_IFMT(os.lstat(path).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
        except OSError:
            return False
        return is_ipc and not (granted_kind is MountType.WRITE and self._is_agent_authored(path))

    def _scan_directory(
        self, directory: str, parent_kind: MountType, granted_kind: MountType
    ) -> list[tuple[str, MountType]]:
        """Classify the entries of `directory`, and return the subdirectories to scan."""
        if parent_kind is MountType.HIDDEN and not self._has_negated_hide:
            return []
        try:
            listing = self._listings.get_listing(directory, should_cache=True)
        except PermissionError:
            # Its content is unknown, and its owner could make it readable later.
            self.rule_mounts.setdefault(directory, _UNLISTABLE_MASK)
            return []
        except FileNotFoundError, NotADirectoryError:
            return []
        self._entry_count += listing.joined_names.count("/")
        if parent_kind is MountType.WRITE:
            self.writable_directories.append(directory)
            self._collect_samples(directory, listing)
        candidates = self._get_candidates(directory, listing)
        # In a hidden directory, a negated pattern may match any name.
        names_to_classify = set(listing.names) if parent_kind is MountType.HIDDEN else candidates
        if "/.git/" in f"{listing.joined_names}/":
            self.work_trees.append(directory)
        subdirectories = []
        for name in (*listing.types, *names_to_classify.difference(listing.types)):
            if (path := f"{directory}/{name}") in self._separate_roots:
                continue
            entry_type, kind = listing.types.get(name), parent_kind
            if name in names_to_classify:
                kind = self._classify_path(path, entry_type == "directory", granted_kind)
                if entry_type == "link":
                    kind = self._classify_symlink(path, kind, parent_kind, granted_kind)
            if kind is not parent_kind:
                self.rule_mounts[path] = RULE_MOUNTS[kind]
            if entry_type == "directory":
                if self._has_patterns or name not in SKIPPED_DIRECTORIES:
                    subdirectories.append((path, kind))
            elif kind is not MountType.HIDDEN:
                if name in candidates:
                    self.exempt_paths.add(path)
                if entry_type == "special" and self.is_external_ipc(path, granted_kind):
                    self.rule_mounts[path] = IPC_MASK
        return subdirectories

    def _collect_samples(self, directory: str, listing: CachedListing) -> None:
        for entry_type in (None, "directory"):
            if (listing.device, entry_type) not in self.sample_paths:
                for name in listing.names:
                    if listing.types.get(name) == entry_type and swap_ascii_case(name) != name:
                        self.sample_paths[listing.device, entry_type] = f"{directory}/{name}"
                        break

    def _get_candidates(self, directory: str, listing: CachedListing) -> set[str]:
        cached = self._candidate_cache.get(directory)
        if cached is None or cached[0] is not listing:
            names = listing.names
            candidates = {
                *self.rules.filter_hide_candidates(directory, names),
                *self.rules.filter_protect_candidates(directory, names),
            }
            cached = self._candidate_cache[directory] = listing, candidates
        return cached[1]

    def _classify_path(self, path: str, is_directory: bool, granted_kind: MountType) -> MountType:
        if self.is_hidden(path, is_directory):
            return MountType.HIDDEN
        return (
            MountType.READ
            if granted_kind is MountType.WRITE and self.rules.is_protected(path, is_directory)
            else granted_kind
        )

    def _classify_symlink(
        self, link: str, kind: MountType, parent_kind: MountType, granted_kind: MountType
    ) -> MountType:
        if kind is parent_kind and os.path.isdir(link):
            kind = self._classify_path(link, True, granted_kind)  # a pattern may match only directories
        if kind is not parent_kind and kind is not granted_kind:
            self.matched_symlinks[link] = kind
        return kind
