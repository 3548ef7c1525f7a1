"""Find control paths: the hooks, config files and pointer files that determine what git executes.

Most are identified by their name in a git directory. The others are found by following a repository's
symlinks and settings; those need not exist, and the directories among them have a trailing slash.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from acp_server.fs.git.config import GitConfig, expand_config_path, get_config_home, load_user_config
from acp_server.fs.git.programs import may_run_program
from acp_server.fs.git.repository import Repository, is_git_directory, open_repository, resolve_git_directory
from acp_server.fs.git.versions import FileVersions

_CONTROL_NAME = re.compile(r"/(?:hooks(?![^/])|(?:config|config\.worktree|commondir|gitdir)\Z)")
# A rebase's todo list can contain commands. The index can declare a submodule at any path.
_STATE_FILE_NAME = re.compile(r"/(?:(?:rebase-merge|rebase-apply|sequencer)/|(?:index|sharedindex\.\w+)\Z)")
_REPOSITORY_MARKER = re.compile(r"/(?:(?:objects|refs)(?![^/])|commondir\Z|head\Z)")
# A submodule name may contain slashes, but paths under its refs/ are user-chosen ref names.
_GIT_DIRECTORY = re.compile(r"/\.git(?:/(?:modules|worktrees)/[^/]+(?:/(?!refs/)[^/]+)*)?\Z")
_GIT_CRYPT = re.compile(r"/git-crypt(?![^/])")
_PATH_IN_COMMAND = re.compile(r"""[^\s"'!;&|=<>()]*/[^\s"';&|<>()]+""")


def is_control_path(path: str, folded: str, is_directory: bool) -> bool:
    """Whether `path` is a hook, a config file, or a pointer to either. `folded` is `fold(path)`."""
    if folded.endswith("/.git"):
        return not is_directory
    for match, parent, matched_path in _match_components(_CONTROL_NAME, path, folded):
        if match[0] != "/hooks" and is_directory:
            return False
        if folded.endswith("/.git", 0, match.start()):
            return True
        if _GIT_DIRECTORY.search(folded, 0, match.start()):
            if not is_git_directory(matched_path):  # a submodule may be named hooks
                return True
        elif is_git_directory(parent):
            return True
    return False


def is_git_state(path: str, folded: str, is_directory: bool) -> bool:
    """Whether `path` is a state file that only git should write, or would complete a git directory.

    Git treats any directory with HEAD, objects and refs as a repository, and loads the config in it.
    """
    if path.endswith("/HEAD") and not is_directory:
        return True
    for match, parent, matched_path in _match_components(_REPOSITORY_MARKER, path, folded):
        if match[0] == "/head":  # equals HEAD on a case-insensitive file system
            if os.path.lexists(f"{parent}/objects") or os.path.lexists(f"{parent}/commondir"):
                return True
        elif os.path.lexists(f"{parent}/HEAD") and (matched_path == path or not os.path.isdir(matched_path)):
            return True
    return any(is_git_directory(parent) for _, parent, _ in _match_components(_STATE_FILE_NAME, path, folded))


def find_git_crypt_directory(path: str, folded: str) -> str | None:
    """Return git-crypt's key directory, if `path` is one or is below one."""
    matches = _match_components(_GIT_CRYPT, path, folded)
    return next((directory for _, parent, directory in matches if is_git_directory(parent)), None)


def _match_components(
    pattern: re.Pattern[str], path: str, folded: str
) -> Iterator[tuple[re.Match[str], str, str]]:
    """Yield each match of `pattern` in `folded`, with its parent and its own path in the case of `path`."""
    match = pattern.search(folded)
    while match:
        # Case folding can change a component's length, but not the number of components.
        components = path.split("/")[: folded.count("/", 0, match.start()) + 2]
        yield match, "/".join(components[:-1]), "/".join(components)
        match = pattern.search(folded, match.start() + 1)


def find_user_control_paths(versions: FileVersions) -> set[str]:
    """Return the user's global config files, and the hooks, templates and programs that they reference."""
    # Git may also run without this process's GIT_CONFIG_* variables, so include the default files.
    default_files = (
        "~/.gitconfig",
        "~/.config/git/config",
        f"{get_config_home()}/git/config",
        "/etc/gitconfig",
    )
    configs = [load_user_config(versions)]
    configs.append(GitConfig(set(map(os.path.expanduser, default_files)) - set(configs[0].files), versions))
    paths = [path for config in configs for path in _list_referenced_paths(config, [], versions)]
    return _resolve_with_targets(
        [*paths, *_list_template_paths(os.environ.get("GIT_TEMPLATE_DIR", ""), versions)]
    )


def find_control_paths(directory: str, versions: FileVersions) -> set[str]:
    """Return the control paths of the repository at `directory`, which may be bare.

    They may be outside it.
    """
    git_dir = resolve_git_directory(directory, versions) or (
        directory if os.path.lexists(f"{directory}/HEAD") else None
    )
    if git_dir is None:
        return set()
    repository = open_repository(directory, git_dir, versions)
    if git_dir == directory and not is_git_directory(git_dir):
        versions.record_path(directory)
        return set()
    return find_repository_control_paths(repository, versions)


def find_repository_control_paths(repository: Repository, versions: FileVersions) -> set[str]:
    # Hooks run in the work tree's root, except those for a push, which run in the git directory.
    base_directories = [repository.work_tree, repository.git_dir]
    paths = _list_hook_paths(f"{repository.common_dir}/hooks", versions)
    for config in (repository.config, load_user_config(versions)):
        paths += _list_referenced_paths(config, base_directories, versions)
    return _resolve_with_targets(paths)


def _list_referenced_paths(
    config: GitConfig, base_directories: list[str], versions: FileVersions
) -> Iterator[str]:
    """Yield the files of `config`, and the hooks and programs that it references.

    Relative paths are resolved against each of `base_directories`.
    """

    def expand_path(value: str) -> list[str]:
        path = expand_config_path(value)
        return (
            [path] if os.path.isabs(path) else [os.path.join(base, path) for base in base_directories if path]
        )

    yield from config.files
    for key, value in config.settings:
        if key == "core.hookspath":
            # Older versions of git treat a ":(optional)" prefix as part of the path.
            for directory in {*expand_path(value), *expand_path(value.replace(":(", "./:(", 1))}:
                yield from _list_hook_paths(directory, versions)
        elif key == "init.templatedir":
            yield from _list_template_paths(expand_config_path(value), versions)
        elif not key.startswith(("alias.", "include", "core.worktree")) and may_run_program(key, value):
            for word in _PATH_IN_COMMAND.findall(value):
                yield from (file for file in expand_path(word) if not os.path.isdir(file))


def _list_template_paths(directory: str, versions: FileVersions) -> list[str]:
    """Return the control paths that `git init` and `git clone` copy from the template `directory`."""
    if not os.path.isabs(directory):
        return []
    return [f"{directory}/", f"{directory}/config", *_list_hook_paths(f"{directory}/hooks", versions)]


def _list_hook_paths(directory: str, versions: FileVersions) -> list[str]:
    """Return the hooks `directory` and the symlinks in it."""
    if not versions.record_path(directory):
        versions.record_path(os.path.dirname(directory))  # detects the creation of a dangling symlink
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        return [f"{directory}/", *(entry.path for entry in entries if entry.is_symlink())]
    return [f"{directory}/"]


def _resolve_with_targets(paths: Iterable[str]) -> set[str]:
    """Resolve `paths`. If the last component is a symlink, include both the symlink and its target."""
    resolved_paths = set()
    for path in paths:
        directory, name = os.path.split(path.rstrip("/"))
        link_path = os.path.normpath(os.path.join(os.path.realpath(directory), name))
        resolved_paths |= {
            resolved + "/" * path.endswith("/") for resolved in (link_path, os.path.realpath(path))
        }
    return resolved_paths
