"""The user's global git settings as exposed to the agent, and the settings that the sandbox adds."""

import os
import re
from collections.abc import Callable, Iterable, Mapping

from acp_server.fs.git.config import (
    Setting,
    expand_config_path,
    get_config_home,
    get_excludes_path,
    load_user_config,
    make_config_variables,
    parse_settings,
)
from acp_server.fs.git.credentials import is_credential
from acp_server.fs.git.files import read_config, read_ignore_file
from acp_server.fs.git.repository import find_enclosing_repository
from acp_server.fs.git.versions import FileVersions
from acp_server.fs.paths import is_within, relative_to
from acp_server.fs.rules.rule_list import to_literal_pattern
from acp_server.sandbox.git.config_text import format_settings

# Only git's own sections are exposed, because other tools store their tokens in the same files.
_ALLOWED_SECTIONS = frozenset(
    """
    add advice alias am apply author blame branch checkout clean clone color column commit committer core
    credential delta diff feature fetch filter format gc gpg grep help http i18n include includeif index init
    interactive lfs log mailmap merge notes pack pager pretty protocol pull push rebase receive remote rerere
    safe sequence ssh stash status submodule tag trailer transfer url user versionsort worktree
    """.split()  # noqa: SIM905
)
_URL_USERINFO = re.compile(r"https?://[^/\s]*@", re.IGNORECASE)
_PATH_VALUED_KEYS = (
    "core.excludesfile core.attributesfile core.hookspath commit.template init.templatedir mailmap.file "
    "blame.ignorerevsfile gpg.ssh.allowedsignersfile http.sslcainfo"
)
_PUBLIC_KEY = re.compile(r"(?:ssh|ecdsa|sk)-\S+ \S+")
_SIGNING_KEYS = ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated", "push.gpgsign")


def list_user_files() -> list[str]:
    """Return the user's config files, and the existing files and directories that they reference."""
    config = load_user_config(FileVersions())
    referenced_paths = [
        expand_config_path(value) for key, value in config.settings if key in _PATH_VALUED_KEYS.split()
    ]
    default_paths = [f"{get_config_home()}/git/{name}" for name in ("ignore", "attributes")]
    paths = dict.fromkeys(
        os.path.normpath(path) for path in (*config.files, *default_paths, *referenced_paths)
    )
    home = os.path.realpath(os.path.expanduser("~"))
    return [
        path
        for path in paths
        if os.path.isabs(path) and os.path.exists(path) and not is_within(home, os.path.realpath(path))
    ]


def read_redacted_configs() -> dict[str, bytes]:
    """Map the real path of each of the user's config files to its text without credentials or comments."""
    files = filter(os.path.isfile, map(os.path.realpath, load_user_config(FileVersions()).files))
    public_settings_by_file = {file: filter(_is_public, parse_settings(read_config(file))) for file in files}
    return {
        file: format_settings(map(_inline_public_key, settings))
        for file, settings in public_settings_by_file.items()
    }


def _inline_public_key(setting: Setting) -> Setting:
    """Replace the path in user.signingKey with the public key.

    ~/.ssh is hidden, and the public key suffices for signing through the ssh-agent socket.
    """
    key, value = setting
    if key == "user.signingkey" and os.path.isabs(path := expand_config_path(value)):
        public_key_text = os.fsdecode(read_config(path.removesuffix(".pub") + ".pub"))
        if match := _PUBLIC_KEY.match(public_key_text):
            return key, f"key::{match[0]}"
    return setting


def _is_public(setting: Setting) -> bool:
    key, value = setting
    is_secret = is_credential(setting) or _URL_USERINFO.search(f"{key} {value}")
    return key.partition(".")[0] in _ALLOWED_SECTIONS and not is_secret


def build_environment(
    env: Mapping[str, str], is_reachable: Callable[[str], bool], include_path: str
) -> dict[str, str]:
    """Return git's environment variables. Their settings take precedence in every repository."""
    added_settings = [("include.path", include_path)]
    inherited_names = ["GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"]
    if any(socket and is_reachable(socket) for socket in _list_signing_sockets()):
        inherited_names += ("SSH_AUTH_SOCK", "GNUPGHOME")
    else:
        added_settings += [(key, "false") for key in _SIGNING_KEYS]
    # A workspace is a separate mount, and git's repository discovery stops at mount points by default.
    environment = make_config_variables(added_settings, env) | {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}
    return environment | {name: os.environ[name] for name in inherited_names if name in os.environ}


def _list_signing_sockets() -> list[str | None]:
    if ("gpg.format", "ssh") in load_user_config(FileVersions()).settings:
        return [os.environ.get("SSH_AUTH_SOCK")]
    homes = (os.environ.get("GNUPGHOME", os.path.expanduser("~/.gnupg")), f"/run/user/{os.getuid()}/gnupg")
    return [socket for home in homes if os.path.exists(socket := f"{home}/S.gpg-agent")]


def build_exclude_files(
    hidden_paths: Iterable[str], roots: Iterable[str], is_readable: Callable[[str], bool]
) -> dict[str, bytes]:
    """Map each git directory to an excludes file. Without it, `git add -A` fails on the first hidden path."""
    exclude_files: dict[str, bytes] = {}
    settings = load_user_config(FileVersions()).values
    for path in hidden_paths:
        if not (root := max((root for root in roots if is_within(path, root)), key=len, default=None)):
            continue
        repository = find_enclosing_repository(os.path.dirname(path))
        # Include the root even if it is not a repository, since the agent may run `git init`.
        work_trees = {f"{root}/.git": root} | (
            {repository.git_dir: repository.work_tree} if repository else {}
        )
        for git_dir, work_tree in work_trees.items():
            if git_dir not in exclude_files:
                file = os.path.realpath(get_excludes_path(settings, work_tree))
                if (
                    repository
                    and git_dir == repository.git_dir
                    and "core.excludesfile" in repository.config.values
                ):
                    file = os.path.realpath(get_excludes_path(repository.config.values, work_tree))
                    file = file if is_readable(file) else os.devnull
                exclude_files[git_dir] = read_ignore_file(file) + b"\n"
            exclude_files[git_dir] += os.fsencode(f"/{to_literal_pattern(relative_to(path, work_tree))}\n")
    return exclude_files
