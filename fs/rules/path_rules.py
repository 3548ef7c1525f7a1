"""Evaluate the rules that protect paths from writes or hide them."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from acp_server import directories
from acp_server.fs.errors import FsError, quote
from acp_server.fs.git import control_paths as git
from acp_server.fs.git.credentials import has_credentials
from acp_server.fs.git.files import read_config
from acp_server.fs.git.versions import FileCache, FileVersions
from acp_server.fs.paths import ResolvedPath, StrPath, is_within
from acp_server.fs.rules import presets
from acp_server.fs.rules.rule_list import RuleList, build_negation, fold_path, validate_patterns
from acp_server.fs.rules.unlisted_names import POSSIBLE_ALIAS, has_unlisted_component, strip_ignored_suffixes
from acp_server.fs.shell import quote_shell_word

if TYPE_CHECKING:
    from acp_server.fs.rules.committed import CommittedFiles

_CACHED_PATHS = 4096
_GIT_CONFIGS = ("/config", "/config.worktree")
_GIT_RULE = "the rule for git's hooks and config"
_SECRETS_RULE = "the rule --hide-secrets"
_INTERNAL_RULE = "the rule for acp-server's own files"


def _resolve_paths(paths: Iterable[StrPath]) -> tuple[str, ...]:
    return tuple(map(os.path.realpath, paths))


def _make_absolute(paths: Iterable[StrPath]) -> tuple[str, ...]:
    """Symlinks are not resolved: these paths are exempt, and a symlink there must not exempt its target."""
    return tuple(map(os.path.abspath, paths))


def _list_symlinks_and_targets(paths: Iterable[StrPath]) -> tuple[str, ...]:
    """Return each path with its last component unresolved and resolved, as rules apply to symlinks too."""
    split_paths = [os.path.split(os.path.abspath(path)) for path in paths]
    links = [os.path.join(os.path.realpath(directory), name) for directory, name in split_paths]
    return tuple(dict.fromkeys([*links, *_resolve_paths(links)]))


@attrs.frozen(kw_only=True)
class PathRules:
    """Patterns, in gitignore syntax, for paths to `protect` from writes or to `hide` altogether.

    A rule on a directory applies to its descendants. In each list the last match wins, so `!PATTERN`
    overrides an earlier rule, and also `protect_git` or `hide_secrets`. Patterns are relative to the roots
    and to the additional directories in `anchors`. `hide_secrets` excludes the real paths in `not_secret`,
    such as the running agent's key. No pattern overrides the protection of `own_files`, or the hiding of
    `private_paths` and of acp-server's state and config.
    """

    protect: tuple[str, ...] = attrs.field(default=(), converter=validate_patterns)
    hide: tuple[str, ...] = attrs.field(default=(), converter=validate_patterns)
    hide_secrets: bool = True
    protect_git: bool = True
    anchors: tuple[str, ...] = attrs.field(default=(), converter=_resolve_paths)
    own_files: tuple[str, ...] = attrs.field(default=(), converter=_resolve_paths)
    private_paths: tuple[str, ...] = attrs.field(default=(), converter=_list_symlinks_and_targets)
    not_secret: tuple[str, ...] = attrs.field(default=(), converter=_make_absolute)

    def anchor_to(self, roots: Iterable[str]) -> AnchoredRules:
        return AnchoredRules(self, roots)


class AnchoredRules:
    """The rules for one set of roots. All paths are absolute and resolved."""

    def __init__(self, rules: PathRules, roots: Iterable[str]) -> None:
        self._rules = rules
        self._roots = list(dict.fromkeys((*roots, *rules.anchors)))
        self._anchors = list(set(map(fold_path, self._roots)))
        self.hides_anything = bool(rules.hide or rules.hide_secrets)
        self._internal_files = set(map(fold_path, rules.own_files))
        config = directories.get_config_path()
        internal_paths = _list_symlinks_and_targets(
            [directories.get_state_directory(), os.path.dirname(config), config]
        )
        self.private_paths = (*internal_paths, *rules.private_paths)
        self._private_prefixes = _to_prefixes(self.private_paths)
        self._protect = RuleList("--protect", rules.protect, self._anchors)
        self._hide = RuleList("--hide", rules.hide, self._anchors)
        self._relocated_secrets = _to_prefixes(presets.list_relocated_secrets() if rules.hide_secrets else ())
        self._hidden_prefixes = self._private_prefixes + self._relocated_secrets
        self._hidden_prefix_parents = {path[:-1].rpartition("/")[0] for path in self._hidden_prefixes}
        self._cached_match_name = functools.lru_cache(_CACHED_PATHS)(self._match_name)
        self._cached_classify_directory = functools.lru_cache(_CACHED_PATHS)(self._classify_directory)
        self._cached_list_markers = functools.lru_cache(_CACHED_PATHS)(self._list_markers)
        self._git_control_cache = FileCache(_list_git_controls)

    def check_access(self, location: ResolvedPath, writes: bool) -> None:
        """Raise `FsError` if a rule denies access to `location`, or to a symlink that it traverses."""
        path, is_directory = location.path, location.is_directory()
        if location.info is None or self._cached_match_name(path, is_directory):
            self._require_visible(path, location.info and is_directory)
        if writes:
            self._require_unprotected(path, is_directory)
            for link in location.links:
                self._require_unprotected(link, True)  # a write follows only directory symlinks
        if POSSIBLE_ALIAS.search(path):
            self._require_no_alias(path, is_directory, writes)
        if path.endswith(_GIT_CONFIGS) and self.is_git_config_withheld(path):
            raise FsError(
                "permission_denied",
                f"{quote(path)} has credentials, so it is hidden by {_SECRETS_RULE}",
                option=format_exemption_option("--hide", path, self._roots),
            )
        if "/git-crypt" in (folded := fold_path(path)):
            directory = git.find_git_crypt_directory(path, folded)
            if directory and self.is_credential_hiding_enabled(directory):
                raise FsError(
                    "permission_denied",
                    f"{quote(directory)} contains git-crypt's key, so it is hidden by {_SECRETS_RULE}",
                    option=format_exemption_option("--hide", directory, self._roots),
                )

    def check_traversal(self, path: str, is_link: bool) -> None:
        """Deny following a hidden symlink, or `..` from a hidden directory: either reveals that it exists."""
        self._require_visible(path, None if is_link else True)

    def is_hidden(self, path: str, is_directory: bool) -> bool:
        """Return whether `path` is omitted from listings."""
        return self._find_hide_rule(path, is_directory) is not None

    def is_credential_hiding_enabled(self, config: str) -> bool:
        """Return whether the secrets preset applies to credentials in the git config file `config`."""
        rule = self._hide.find_last_match(fold_path(config), False)
        return self._rules.hide_secrets and not (rule and rule.is_negated)

    def is_git_config_withheld(self, path: str) -> bool:
        """Whether `path` is a repository's config that may be listed, but not read."""
        is_config = path.endswith(_GIT_CONFIGS) and git.is_control_path(path, fold_path(path), False)
        return is_config and self.is_credential_hiding_enabled(path) and has_credentials(read_config(path))

    def filter_hide_candidates(self, directory: str, names: Sequence[str]) -> Sequence[str]:
        """Return the `names` in `directory` that may be hidden, as a fast filter before `is_hidden`."""
        directory, may_hide_any = self._cached_classify_directory(directory)
        if may_hide_any:
            return names
        if not (self.hides_anything and names):
            return ()
        folded = fold_path("/".join(names)).split("/")
        candidates = self._hide.find_candidates(directory, folded)
        if self._rules.hide_secrets and presets.has_secret_name(folded):
            candidates |= {name for name in folded if presets.has_secret_name([name])}
        return (
            [name for name, folded_name in zip(names, folded, strict=True) if folded_name in candidates]
            if candidates
            else ()
        )

    def _classify_directory(self, directory: str) -> tuple[str, bool]:
        """Return the folded `directory`, and whether its location alone could hide any entry."""
        directory = fold_path(directory).rstrip("/")
        is_near_hidden_path = (
            f"{directory}/".startswith(self._hidden_prefixes) or directory in self._hidden_prefix_parents
        )
        return directory, is_near_hidden_path or (
            self._rules.hide_secrets and presets.is_credential(directory)
        )

    def filter_protect_candidates(self, directory: str, names: Sequence[str]) -> Sequence[str]:
        """Return the subset of `names` in `directory` that a --protect pattern may match."""
        if not (self._rules.protect and names):
            return ()
        folded = fold_path("/".join(names)).split("/")
        candidates = self._protect.find_candidates(fold_path(directory).rstrip("/"), folded)
        return [name for name, folded_name in zip(names, folded, strict=True) if folded_name in candidates]

    def is_protected(self, path: str, is_directory: bool) -> bool:
        """Return whether `path` is protected from all writes.

        False for the index and HEAD, which git writes.
        """
        return self._find_protect_rule(path, fold_path(path), is_directory) is not None

    def is_git_protection_enabled(self, path: str, is_directory: bool) -> bool:
        """Return whether `protect_git` is enabled, and no negated pattern matches `path`."""
        rule = self._protect.find_last_match(fold_path(path), is_directory)
        return self._rules.protect_git and not (rule and rule.is_negated)

    def _require_no_alias(self, path: str, is_directory: bool, writes: bool) -> None:
        if has_unlisted_component(path):
            raise FsError(
                "permission_denied",
                f"{quote(path)} contains an alias, such as an 8.3 short name, that path rules cannot match",
                "Use the name that the directory listing shows.",
            )
        if writes and (created_path := strip_ignored_suffixes(path)) != path:
            self._require_visible(created_path, is_directory)
            self._require_unprotected(created_path, is_directory)

    def _require_visible(self, path: str, is_directory: bool | None) -> None:
        """For a symlink or missing path, pass `is_directory=None` to match it as both file and directory."""
        rule = self._find_hide_rule(path, bool(is_directory))
        if rule or (is_directory is None and (rule := self._find_hide_rule(path, True))):
            # The message omits the resolved path, which would reveal symlinks in a hidden directory.
            raise FsError(
                "permission_denied",
                f"The path is hidden by {rule}",
                option=self._format_remedy("--hide", path, rule),
            )

    def _format_remedy(self, option: str, path: str, rule: str) -> str | None:
        return None if rule is _INTERNAL_RULE else format_exemption_option(option, path, self._roots)

    def _find_hide_rule(self, path: str, is_directory: bool) -> str | None:
        rule = self._cached_match_name(path, is_directory)
        return None if rule is _SECRETS_RULE and self._committed.contains_path(path) else rule

    def _match_name(self, path: str, is_directory: bool) -> str | None:
        folded = fold_path(path)
        if f"{folded}/".startswith(self._private_prefixes):
            return _INTERNAL_RULE
        if rule := self._hide.find_last_match(folded, is_directory):
            return None if rule.is_negated else rule.name
        if not self._rules.hide_secrets:
            return None
        root_length = max((len(root) for root in self._anchors if is_within(folded, root)), default=0)
        if presets.is_secret(folded, is_directory, root_length) or f"{folded}/".startswith(
            self._relocated_secrets
        ):
            return (
                None
                if any(is_within(path, exempt_path) for exempt_path in self._rules.not_secret)
                else _SECRETS_RULE
            )
        return None

    @functools.cached_property
    def _committed(self) -> CommittedFiles:
        from acp_server.fs.rules.committed import CommittedFiles  # most sessions never need it

        return CommittedFiles(self._roots)

    def _require_unprotected(self, path: str, is_directory: bool) -> None:
        folded = fold_path(path)
        rule = self._find_protect_rule(path, folded, is_directory)
        if (
            not rule
            and git.is_git_state(path, folded, is_directory)
            and self.is_git_protection_enabled(path, is_directory)
        ):
            rule = _GIT_RULE
        if rule:
            raise FsError(
                "permission_denied",
                f"{quote(path)} is protected by {rule}",
                option=self._format_remedy("--protect", path, rule),
            )

    def _find_protect_rule(self, path: str, folded: str, is_directory: bool) -> str | None:
        if folded in self._internal_files:
            return _INTERNAL_RULE
        if rule := self._protect.find_last_match(folded, is_directory):
            return None if rule.is_negated else rule.name
        if not self._rules.protect_git:
            return None
        if git.is_control_path(path, folded, is_directory):
            return _GIT_RULE
        directory = path if is_directory else path.rpartition("/")[0]
        repository_roots = tuple(
            [
                repository_root
                for repository_root, marker in self._cached_list_markers(directory)
                if os.access(marker, os.F_OK)
            ]
        )
        return _GIT_RULE if f"{folded}/".startswith(self._git_control_cache.get(repository_roots)) else None

    def _list_markers(self, directory: str) -> list[tuple[str, bytes]]:
        """Return each possible repository root whose hooks could be in `directory`, with its marker path."""
        repository_roots = set(self._roots)
        while directory:
            repository_roots.add(directory)
            directory = directory.rpartition("/")[0]
        contained_roots = {
            repository_root
            for repository_root in repository_roots
            if any(is_within(repository_root, root) for root in self._roots)
        }
        names = [(repository_root, ".git") for repository_root in repository_roots] + [
            (repository_root, "HEAD") for repository_root in contained_roots
        ]
        return [
            (repository_root, os.fsencode(f"{repository_root}/{name}"))
            for repository_root, name in sorted(names)
        ]


def format_exemption_option(option: str, path: str, roots: Iterable[str] | None = None) -> str:
    """Format the shell words that exempt `path`, and no other path, from the rules of `option`.

    Every printed remedy comes from here. Omit `roots` only if `path` is in one of them.
    """
    return f"{option} {quote_shell_word(build_negation(path, [path] if roots is None else roots))}"


def _list_git_controls(repository_roots: tuple[str, ...], versions: FileVersions) -> tuple[str, ...]:
    return _to_prefixes(
        git.find_user_control_paths(versions).union(
            *(git.find_control_paths(repository_root, versions) for repository_root in repository_roots)
        )
    )


def _to_prefixes(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(fold_path(path).removesuffix("/") + "/" for path in paths)
