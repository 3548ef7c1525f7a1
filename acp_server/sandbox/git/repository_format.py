"""Select which of the agent's changes to format and layout settings are written back.

Git changes these settings together with files in the git directory, in several steps. A group of them is
written back only once it agrees with those files, and never with a value that names another location.
"""

import os
import re

from acp_server.fs.git.config import is_true
from acp_server.fs.git.reftable import TABLE_LIST
from acp_server.fs.paths import is_within
from acp_server.sandbox.git import disk
from acp_server.sandbox.git.config_text import ConfigValues, parse_values

FORMAT_KEY = re.compile(r"extensions\..*|core\.(?:repositoryformatversion|bare|worktree)", re.DOTALL)
SUBMODULE_GITDIR_KEY = re.compile(r"submodule\..+\.gitdir", re.DOTALL)

_VERSION = "core.repositoryformatversion"
_REF_STORAGE = "extensions.refstorage"
_WORKTREE_CONFIG = "extensions.worktreeconfig"
_MAIN_WORKTREE_KEYS = ("core.bare", "core.worktree")
# Extensions that can be set, but not unset: existing files may depend on them.
_ENABLED_VALUES = {
    "extensions.relativeworktrees": "true",
    "extensions.submodulepathconfig": "true",
    "extensions.preciousobjects": "true",
    "extensions.partialclone": r"\w[\w.-]*",
}
_VERSION_0_EXTENSIONS = {
    _WORKTREE_CONFIG,
    "extensions.noop",
    "extensions.partialclone",
    "extensions.preciousobjects",
}


def select_format_changes(config_path: str, current: ConfigValues, changes: ConfigValues) -> ConfigValues:
    """Return the format settings in `changes` that leave the file with the `current` values consistent."""
    git_directory, name = os.path.split(config_path)
    if name == "config.worktree":  # git moves these here when it enables the extension
        shared_values = parse_values(disk.read_file(f"{git_directory}/config"))
        return {
            key: shared_values[key]
            for key in _MAIN_WORKTREE_KEYS
            if key in shared_values and changes.get(key) == shared_values[key]
        }

    selected = {
        key: values
        for key, values in changes.items()
        if key in _ENABLED_VALUES and re.fullmatch(_ENABLED_VALUES[key], "\n".join(values))
    }
    if _REF_STORAGE in changes and _matches_ref_storage(git_directory, changes[_REF_STORAGE]):
        selected[_REF_STORAGE] = changes[_REF_STORAGE]
    layout = {key: changes[key] for key in (_WORKTREE_CONFIG, *_MAIN_WORKTREE_KEYS) if key in changes}
    if layout and _preserves_layout(git_directory, current, layout):
        selected |= layout

    # Git rejects version 0 with a version 1 extension, and version 1 with an unknown extension.
    extensions = {
        key for key, values in (current | selected).items() if values and key.startswith("extensions.")
    }
    version_1_extensions = extensions - _VERSION_0_EXTENSIONS
    version = changes.get(_VERSION)
    if version_1_extensions & selected.keys() and current.get(_VERSION) != ["1"]:
        selected[_VERSION] = ["1"]
    elif version in (["0"], ["1"]) and not version_1_extensions:
        selected[_VERSION] = version
    return selected


def is_internal_gitdir(config_path: str, value: str) -> bool:
    """Whether the value of `submodule.NAME.gitdir` is inside the git directory that contains the config."""
    git_directory = os.path.dirname(config_path)
    path = os.path.realpath(os.path.join(os.path.dirname(git_directory), value))
    return (
        value.startswith(("/", ".git/")) and ".." not in value.split("/") and is_within(path, git_directory)
    )


def _matches_ref_storage(git_directory: str, values: list[str]) -> bool:
    has_tables = os.path.isfile(f"{git_directory}/{TABLE_LIST}")
    return values == ["reftable"] if has_tables else values in ([], ["files"])


def _preserves_layout(git_directory: str, current: ConfigValues, layout: ConfigValues) -> bool:
    """Whether the main worktree retains its core.bare and core.worktree, and no other one inherits them."""
    if any(layout.get(key) for key in _MAIN_WORKTREE_KEYS):  # only their removal is written back
        return False
    if layout.get(_WORKTREE_CONFIG, []) not in ([], ["true"], ["false"]):
        return False
    overrides = parse_values(disk.read_file(f"{git_directory}/config.worktree"))

    def get_main_layout(shared_values: ConfigValues) -> list[list[str]]:
        effective = (
            shared_values | overrides if _is_enabled(shared_values, _WORKTREE_CONFIG) else shared_values
        )
        return [effective.get(key, [])[-1:] for key in _MAIN_WORKTREE_KEYS]

    after = current | layout
    is_inherited = _is_enabled(after, _WORKTREE_CONFIG) and (
        _is_enabled(after, "core.bare") or after.get("core.worktree")
    )
    return not is_inherited and get_main_layout(after) == get_main_layout(current)


def _is_enabled(values: ConfigValues, key: str) -> bool:
    return any(map(is_true, values.get(key, [])[-1:]))
