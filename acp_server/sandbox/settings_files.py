"""The table of tools' settings files and their formats, and the search for them."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from acp_server.fs.errors import FsError
from acp_server.fs.git.files import read_file_prefix
from acp_server.sandbox.plan import iter_ancestors
from acp_server.sandbox.read_only_binds import ReadOnlyBinds
from acp_server.sandbox.settings_formats import FilterMethod, SettingsFilter
from acp_server.sandbox.toolchains import resolve_tool_path


class SettingsLocations(NamedTuple):
    """Where the files of one format are. Each field is a list of glob patterns or names."""

    home: str = ""  # relative to the home directory, or absolute
    variables: str = ""  # each holds a search path of files or directories
    installation: str = ""  # relative to the root of a toolchain, or of an environment in it
    project: str = ""  # relative to a parent directory of a workspace, where tools search too


# Files whose format is None only hold credentials or private variables, and are masked.
SETTINGS_FILES: dict[FilterMethod | None, SettingsLocations] = {
    SettingsFilter.filter_npmrc: SettingsLocations(
        home=".npmrc .config/pnpm/rc .config/pnpm/auth.ini .config/go/env /etc/npmrc",
        variables="NPM_CONFIG_USERCONFIG npm_config_userconfig NPM_CONFIG_GLOBALCONFIG "
        "npm_config_globalconfig GOENV",
        installation="etc/npmrc lib/node_modules/npm/npmrc go.env",
        project=".npmrc",
    ),
    SettingsFilter.filter_yarnrc: SettingsLocations(
        home=".yarnrc", installation="etc/yarnrc", project=".yarnrc"
    ),
    SettingsFilter.filter_ini: SettingsLocations(
        home=".config/pip/pip.conf .pip/pip.conf /etc/pip.conf /etc/xdg/pip/pip.conf .hgrc .config/hg/hgrc",
        variables="PIP_CONFIG_FILE HGRCPATH",
        installation="pip.conf",
    ),
    SettingsFilter.filter_toml: SettingsLocations(
        home=".config/uv/uv.toml /etc/uv/uv.toml .config/pypoetry/config.toml .config/pdm/config.toml "
        ".pixi/config.toml .config/pixi/config.toml .cargo/config .cargo/config.toml .bunfig.toml "
        ".config/.bunfig.toml .jjconfig.toml .config/jj/config.toml .config/jj/conf.d/*.toml "
        ".config/mise/*.toml .config/mise/conf.d/*.toml",
        variables="UV_CONFIG_FILE JJ_CONFIG",
        project="uv.toml .cargo/config .cargo/config.toml",
    ),
    SettingsFilter.filter_yaml: SettingsLocations(
        home=".yarnrc.yml .config/pnpm/config.yaml .condarc .mambarc .conda/.condarc .conda/condarc "
        ".config/conda/.condarc .config/conda/condarc /etc/conda/.condarc /etc/conda/condarc "
        ".gemrc .config/gem/gemrc /etc/gemrc .bundle/config",
        variables="CONDARC MAMBARC GEMRC BUNDLE_USER_CONFIG",
        installation=".condarc condarc .mambarc condarc.d/*.y*ml etc/gemrc",
        project=".yarnrc.yml",
    ),
    SettingsFilter.filter_xml: SettingsLocations(
        home=".m2/settings.xml /etc/maven/settings.xml .nuget/NuGet/NuGet.Config",
        installation="conf/settings.xml",
    ),
    SettingsFilter.filter_gradle_properties: SettingsLocations(
        home=".gradle/gradle.properties", installation="gradle.properties"
    ),
    SettingsFilter.check_script: SettingsLocations(
        home=".gradle/init.gradle .gradle/init.gradle.kts .gradle/init.d/*.gradle*",
        installation="bin/activate bin/activate.fish bin/activate.csh etc/conda/activate.d/* "
        "init.d/*.gradle*",
    ),
    SettingsFilter.filter_metadata: SettingsLocations(
        installation="uv-receipt.toml pipx_metadata.json .git/config src/*/.git/config conda-meta/history"
    ),
    None: SettingsLocations(
        home=".config/mise/age.txt",
        installation="postactivate preactivate bin/postactivate bin/preactivate conda-meta/state "
        "etc/conda/activate.d/env_vars.* pkgs/urls pkgs/urls.txt vars .rbenv-vars user/db "
        "bin/.env src/*/.env",
    ),
}
SETTINGS_VARIABLES = [name for locations in SETTINGS_FILES.values() for name in locations.variables.split()]

# Version managers and environment managers keep installations in these subdirectories.
_NESTED_INSTALLATIONS = """
    versions/* versions/node/* envs/* venvs/* virtualenvs/* toolchains/* rubies/* plugins/*
    installs/*/* candidates/*/* node-versions/*/installation tools/image/node/* tools/node/*
""".split()  # noqa: SIM905
# Every subdirectory of a directory with such a name is an installation.
_CONTAINER_NAMES = (".virtualenvs", "envs", "python", "tools", "sdk", ".jdks", ".rubies", "pre-commit", "opt")
# Jujutsu stores a repository's settings in the user's config directory, under the ID in these files.
_JJ_ID_FILES = {"repos": ".jj/repo/config-id", "workspaces": ".jj/workspace-config-id"}


class ToolSettingsFile(NamedTuple):
    path: str  # the path at which the tool opens it
    filter_method: FilterMethod | None
    is_provided: bool = True  # False: the sandbox gets it only if its directory is visible anyway


def list_installations(roots: Iterable[str]) -> dict[str, set[str]]:
    """Map `roots` and the installations in them to their entry names. It does not traverse whole trees."""
    installations: dict[str, set[str]] = {}
    pending = list(roots)
    while pending:
        if (directory := pending.pop()) in installations:
            continue
        try:
            names = installations[directory] = set(os.listdir(directory))
        except OSError:
            continue
        nested = list(_expand_in(directory, names, _NESTED_INSTALLATIONS))
        if os.path.basename(directory) in _CONTAINER_NAMES:
            nested += (f"{directory}/{name}" for name in names)
        pending += (path for path in nested if not os.path.islink(path))
    return installations


def find_settings_files(
    binds: ReadOnlyBinds,
    env: Mapping[str, str],
    installations: Mapping[str, set[str]],
    workspaces: Iterable[str],
) -> Iterator[ToolSettingsFile]:
    """Some of the paths may not exist. For a path that occurs twice, the last result applies."""
    project_directories = {directory for root in workspaces for directory in iter_ancestors(root)}
    for method, locations in SETTINGS_FILES.items():
        is_provided = method not in (None, SettingsFilter.check_script, SettingsFilter.filter_metadata)
        patterns = locations.installation.split()
        for directory, names in installations.items():
            yield from (
                ToolSettingsFile(path, method, is_provided) for path in _expand_in(directory, names, patterns)
            )
        paths = [
            f"{directory}/{name}" for directory in project_directories for name in locations.project.split()
        ]
        for pattern in locations.home.split():
            directory, name = os.path.split(
                pattern if pattern.startswith("/") else resolve_tool_path(pattern, binds, env)
            )
            paths += _expand(directory, name)
        for variable in locations.variables.split():
            for path in map(os.path.normpath, filter(os.path.isabs, env.get(variable, "").split(":"))):
                path = binds.to_sandbox_path(path)
                paths += [*_expand(path, "*.toml"), *_expand(path, "*.rc")] if os.path.isdir(path) else [path]
        yield from (ToolSettingsFile(path, method) for path in paths)


def find_jj_settings_files(
    binds: ReadOnlyBinds, env: Mapping[str, str], work_trees: Iterable[str]
) -> Iterator[ToolSettingsFile]:
    for work_tree in work_trees:
        for category, id_file in _JJ_ID_FILES.items():
            with contextlib.suppress(FsError, OSError):
                if re.fullmatch(
                    rb"[0-9a-f]{20}", config_id := read_file_prefix(f"{work_tree}/{id_file}", 20)
                ):
                    directory = resolve_tool_path(f".config/jj/{category}/{config_id.decode()}", binds, env)
                    yield ToolSettingsFile(f"{directory}/config.toml", SettingsFilter.filter_toml)
                    yield ToolSettingsFile(f"{directory}/metadata.binpb", SettingsFilter.check_script)


def _expand_in(directory: str, entry_names: set[str], patterns: list[str]) -> Iterator[str]:
    for pattern in patterns:
        if pattern.partition("/")[0] in entry_names:
            yield from _expand(directory, pattern)


def _expand(directory: str, pattern: str) -> list[str]:
    return glob.glob(f"{glob.escape(directory)}/{pattern}") if "*" in pattern else [f"{directory}/{pattern}"]
