"""The agent's shadow copy of a repository's config, and its synchronisation with the real file.

A symlink to the shadow copy is mounted over the real file. Git follows the symlink when it locks and replaces
the file, so `git config` works, while the real file can be neither modified nor removed.
"""

import contextlib
import os
import re
from collections.abc import Callable

from acp_server.fs.git.files import read_config
from acp_server.sandbox.git import disk
from acp_server.sandbox.git.config_filter import ConfigFilter
from acp_server.sandbox.git.config_text import ConfigValues, apply_changes, diff_values, parse_values
from acp_server.sandbox.git.repository_format import (
    FORMAT_KEY,
    SUBMODULE_GITDIR_KEY,
    is_internal_gitdir,
    select_format_changes,
)
from acp_server.session.notifier import format_code

_MAX_CHANGES = 1000  # per synchronisation; a git command makes only a few

# Key and value patterns of the settings that are written back. `remote.NAME.url`, `submodule.NAME.url` and
# the settings in `repository_format.py` are validated separately.
_SAFE_VALUE_PATTERNS = {
    r"branch\..+\.(?:remote|pushremote)": r"\.|\w[\w.-]*",
    r"branch\..+\.merge|remote\..+\.fetch": r"[+^]?\w\S*",
    r"branch\..+\.(?:vscode|gh)-merge-base": r"\w\S*",
    r"branch\..+\.rebase": r"true|false|merges|interactive",
    r"branch\..+\.description": r"(?s:.*)",
    r"remote\..+\.tagopt": r"--(?:no-)?tags",
    r"remote\..+\.promisor": r"true|false",  # a partial clone is corrupt without it
    r"remote\..+\.partialclonefilter": r"blob:none|blob:limit=\w+|tree:\d+",
    r"submodule\..+\.update": r"checkout|rebase|merge|none",
    r"submodule\.(?:.+\.)?active|submodule\..+\.branch": r"[^-].*",
    r"core\.sparsecheckout(?:cone)?|index\.sparse": r"true|false",
    r"lfs\.repositoryformatversion": r"0|1",
}
_URL_KEY = re.compile(r"(?:remote|submodule)\..+\.url")
# Excludes `helper::address`, and the schemes for which git executes a remote helper.
_NETWORK_URL = re.compile(r"(?:https?|ssh|git)://\w\S*|(?:\w[\w.-]*@)?\w[\w.-]*:(?!:|//)\S+")


class ShadowConfig:
    def __init__(
        self,
        real_path: str,
        shadow_path: str,
        config_filter: ConfigFilter,
        is_safe_path: Callable[[str], bool],
        notify: Callable[[str], None],
    ) -> None:
        self.real_path, self.shadow_path = real_path, shadow_path
        self._config_filter, self._is_safe_path, self._notify = config_filter, is_safe_path, notify
        content = read_config(real_path)
        disk.replace_file(
            shadow_path, visible_content := config_filter.redact_credentials(real_path, content)
        )
        self._last_contents = content, visible_content  # real and shadow, at the last synchronisation
        self._has_pending_format = False  # its write-back also depends on other files
        self._known_urls = {
            key: urls for key, urls in parse_values(visible_content).items() if _URL_KEY.fullmatch(key)
        }

    def synchronise(self) -> None:
        """Apply the user's changes to the shadow copy, and write back the agent's safe changes."""
        if (
            disk.read_file(self.real_path),
            disk.read_file(self.shadow_path),
        ) == self._last_contents and not self._has_pending_format:
            return
        # If git holds a lock, it is about to change that file, which triggers another call.
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            real_content, shadow_content = disk.read_file(self.real_path), disk.read_file(self.shadow_path)
            real_values, visible_values = parse_values(real_content), self._parse_visible_values(real_content)
            if user_changes := diff_values(
                self._parse_visible_values(self._last_contents[0]), visible_values
            ):
                self._known_urls |= {
                    key: urls for key, urls in user_changes.items() if _URL_KEY.fullmatch(key)
                }
                shadow_content = _write_changes(self.shadow_path, user_changes)
            self._last_contents = real_content, self._last_contents[1]
            # A missing or empty shadow copy must not be treated as the removal of every setting.
            agent_changes = (
                _find_agent_changes(real_values, visible_values, parse_values(shadow_content))
                if shadow_content
                else {}
            )
            # The agent may not remove or replace a credential that is redacted from its copy.
            redacted = diff_values(real_values, visible_values)
            accepted = {
                key: values
                for key, values in agent_changes.items()
                if key not in redacted and self._is_safe_change(key, values)
            }
            # If a remote's URL is denied, so are its other settings.
            denied_prefixes = tuple(
                key[:-3] for key in agent_changes.keys() - accepted.keys() if _URL_KEY.fullmatch(key)
            )
            accepted = {
                key: values for key, values in accepted.items() if not key.startswith(denied_prefixes)
            }
            if len(accepted) > _MAX_CHANGES:
                accepted = {}
            format_changes = {
                key: values for key, values in agent_changes.items() if FORMAT_KEY.fullmatch(key)
            }
            accepted |= select_format_changes(self.real_path, real_values, format_changes)
            self._has_pending_format = not format_changes.keys() <= accepted.keys()
            if accepted:
                real_content = _write_changes(self.real_path, accepted, expected=real_content)
                self._report_new_remotes(accepted)
            self._last_contents = real_content, shadow_content

    def report_unmerged_changes(self) -> None:
        try:
            real_content, shadow_content = disk.read_file(self.real_path), disk.read_file(self.shadow_path)
        except PermissionError:  # the agent made the directory inaccessible; the watcher reports that
            return
        if unmerged := _find_agent_changes(
            parse_values(real_content), self._parse_visible_values(real_content), parse_values(shadow_content)
        ):
            self._notify(
                f"The agent changed git settings that apply only in its sandbox, until it exits: "
                f"{format_code(' '.join(unmerged))}. If you want them in {format_code(self.real_path)}, set "
                "them yourself."
            )

    def _parse_visible_values(self, real_content: bytes) -> ConfigValues:
        return parse_values(self._config_filter.redact_credentials(self.real_path, real_content))

    def _is_safe_change(self, key: str, values: list[str]) -> bool:
        if not key.isprintable() or len(key) + sum(map(len, values)) > 8192:
            return False
        if _URL_KEY.fullmatch(key):
            # Changing the URL of an existing remote would redirect the user's pushes.
            known_urls = self._known_urls.get(key)
            return (
                not values or values == known_urls or (not known_urls and all(map(self._is_safe_url, values)))
            )
        if SUBMODULE_GITDIR_KEY.fullmatch(key):
            return all(is_internal_gitdir(self.real_path, value) for value in values)
        pattern = next(
            (
                _SAFE_VALUE_PATTERNS[key_pattern]
                for key_pattern in _SAFE_VALUE_PATTERNS
                if re.fullmatch(key_pattern, key)
            ),
            None,
        )
        return pattern is not None and all(re.fullmatch(pattern, value) for value in values)

    def _is_safe_url(self, url: str) -> bool:
        if _NETWORK_URL.fullmatch(url):
            return True
        path = url.removeprefix("file://")
        work_tree = os.path.dirname(os.path.dirname(self.real_path))
        return not re.search(r"[:%]|\A[-~]", path) and self._is_safe_path(os.path.join(work_tree, path))

    def _report_new_remotes(self, accepted: ConfigValues) -> None:
        for key, urls in accepted.items():
            if urls and key.startswith("remote.") and key.endswith(".url"):
                self._notify(
                    f"The agent added the git remote {format_code(key[7:-4])}, at "
                    f"{format_code(' '.join(urls))}."
                )


def _find_agent_changes(
    real_values: ConfigValues, visible_values: ConfigValues, shadow_values: ConfigValues
) -> ConfigValues:
    """Return the entries of `shadow_values` that differ from both `real_values` and `visible_values`."""
    changed = diff_values(visible_values, shadow_values)
    return {key: values for key, values in diff_values(real_values, shadow_values).items() if key in changed}


def _write_changes(file: str, changes: ConfigValues, expected: bytes | None = None) -> bytes:
    with disk.hold_git_lock(file):
        before = disk.read_file(file)
        if expected not in (None, before):
            raise FileExistsError(file)
        after = apply_changes(before, changes)
        # In a file with invalid syntax, an edit can change how other settings are parsed.
        if _has_unintended_changes(before, after, changes):
            return before
        disk.overwrite_file(file, after)
        return after


def _has_unintended_changes(before: bytes, after: bytes, changes: ConfigValues) -> bool:
    return any(
        changes.get(key) != values
        for key, values in diff_values(parse_values(before), parse_values(after)).items()
    )
