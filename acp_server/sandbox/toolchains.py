"""Expose compilers and package managers read-only, and locate their caches."""

import os
from collections.abc import Iterator, Mapping

from acp_server.sandbox.installation import expose_program, expose_program_directory
from acp_server.sandbox.plan import is_in_directory
from acp_server.sandbox.read_only_binds import ReadOnlyBinds

# Relative to the home directory. Settings files, which may contain tokens, are in settings_files.py.
_PROGRAMS = """
    .nvm .fnm .local/share/fnm .volta .bun/bin .bun/install/global .deno/bin .local/share/pnpm/global
    .pyenv .local/bin .local/lib .local/pipx .local/share/pipx .local/share/uv/python .local/share/uv/tools
    .conda/envs anaconda3 miniconda3 miniforge3 micromamba .virtualenvs .pixi/bin .pixi/envs
    .rustup .cargo/bin .cargo/env go/bin .goenv sdk .sdkman .jenv .jdks
    .rbenv .rvm .rubies .gem/ruby .local/share/gem/ruby .ghcup .opam .elan .juliaup
    .asdf .tool-versions .local/share/mise .proto .nix-profile .terminfo
"""
# uv creates a lock file in its tools directory even to run a tool, so that directory is in both lists.
_CACHES = """
    .npm/_cacache .npm/_npx .cache/node .cache/node-gyp .cache/yarn .yarn/berry .cache/pnpm
    .local/share/pnpm/store .bun/install/cache .cache/deno .cache/ms-playwright
    .cache/pip .cache/uv .cache/pypoetry .cache/pdm .cache/pre-commit
    .local/share/uv/python .local/share/uv/tools .cargo/registry .cargo/git go/pkg .cache/go-build
    .m2/repository .m2/wrapper .gradle/caches .gradle/wrapper .ivy2/cache .cache/coursier .nuget/packages
"""
# Variables that relocate a directory that tools write, including its descendants in the lists above.
_RELOCATION_VARIABLES = {
    ".cache": "XDG_CACHE_HOME",
    ".config": "XDG_CONFIG_HOME",
    ".local/share": "XDG_DATA_HOME",
    ".local/state": "XDG_STATE_HOME",
    ".cache/pip": "PIP_CACHE_DIR",
    ".cache/uv": "UV_CACHE_DIR",
    ".cache/go-build": "GOCACHE",
    ".local/share/pnpm/store": "pnpm_config_store_dir PNPM_CONFIG_STORE_DIR",
    ".cargo": "CARGO_HOME",
    ".cargo/target": "CARGO_TARGET_DIR",
    ".gradle": "GRADLE_USER_HOME",
    ".npm": "npm_config_cache NPM_CONFIG_CACHE",
    "go": "GOPATH",
    "go/pkg/mod": "GOMODCACHE",
}
# Variables that name a tool's inputs: program and library directories, and CA bundles.
PATH_VARIABLES = """
    ANDROID_HOME ASDF_DATA_DIR ASDF_DIR CONDA_PREFIX CUDA_HOME DOTNET_ROOT FNM_DIR GOROOT JAVA_HOME MAVEN_HOME
    MISE_DATA_DIR NVM_DIR PYENV_ROOT RBENV_ROOT RUSTUP_HOME SDKMAN_DIR VIRTUAL_ENV VOLTA_HOME
    CLASSPATH CPATH GEM_HOME GEM_PATH LD_LIBRARY_PATH LIBRARY_PATH LOCALE_ARCHIVE NODE_PATH PKG_CONFIG_PATH
    PYTHONPATH TERMINFO TERMINFO_DIRS
    AWS_CA_BUNDLE CARGO_HTTP_CAINFO CURL_CA_BUNDLE GIT_SSL_CAINFO NIX_SSL_CERT_FILE NODE_EXTRA_CA_CERTS
    PIP_CERT REQUESTS_CA_BUNDLE SSL_CERT_DIR SSL_CERT_FILE
""".split()  # noqa: SIM905
# Not scanned for symlinks: they contain thousands, and none points outside the system directories.
_SYSTEM_PROGRAMS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin", "/nix/store", "/gnu/store")


def expose_toolchains(binds: ReadOnlyBinds, env: Mapping[str, str]) -> set[str]:
    """Return the real paths of the well-known toolchains in the home directory."""
    exposed_paths = {
        binds.expose(resolve_tool_path(name, binds, env), "a toolchain") for name in _PROGRAMS.split()
    }
    if mise_directory := binds.expose(resolve_tool_path(".config/mise", binds, env), "a toolchain"):
        binds.scan_depths[mise_directory] = 0  # there is often a .env beside its config
    for variable in PATH_VARIABLES:
        for path in _iter_variable_paths(variable, env):
            if (exposed_path := binds.expose(path, f"named by {variable}")) and variable in (
                "PYTHONPATH",
                "NODE_PATH",
            ):
                binds.scan_depths[exposed_path] = 2  # often a project directory
    for path in _iter_variable_paths("PATH", env):
        directory = expose_program_directory(binds, path, "on PATH")
        if directory and not any(
            is_in_directory(directory, system_directory) for system_directory in _SYSTEM_PROGRAMS
        ):
            _expose_linked_programs(binds, directory)
    return set(filter(None, exposed_paths))


def list_cache_directories(binds: ReadOnlyBinds, env: Mapping[str, str]) -> list[str]:
    return [resolve_tool_path(name, binds, env) for name in _CACHES.split()]


def get_manager_roots(env: Mapping[str, str]) -> list[str]:
    """Return the real paths of the toolchains that variables such as NVM_DIR name."""
    names = (name for name in PATH_VARIABLES if name.endswith(("_HOME", "_DIR", "ROOT", "_PREFIX", "_ENV")))
    return [
        os.path.realpath(path)
        for name in names
        if name != "SSL_CERT_DIR"
        for path in _iter_variable_paths(name, env)
    ]


def get_path_prefixes(env: Mapping[str, str]) -> list[str]:
    """Return PREFIX for each PREFIX/bin on PATH."""
    directories = map(os.path.realpath, _iter_variable_paths("PATH", env))
    return [path.removesuffix("/bin") for path in directories if path.endswith("/bin") and path != "/bin"]


def get_toolchain_variables(binds: ReadOnlyBinds, env: Mapping[str, str]) -> dict[str, str]:
    """pnpm cannot hard-link across mounts. It would select another store, and then reject node_modules."""
    return {"pnpm_config_store_dir": resolve_tool_path(".local/share/pnpm/store", binds, env)}


def list_tool_output_directories(binds: ReadOnlyBinds, env: Mapping[str, str]) -> list[str]:
    """Return the directories in which tools expect to create files."""
    return [resolve_tool_path(name, binds, env) for name in _RELOCATION_VARIABLES]


def _expose_linked_programs(binds: ReadOnlyBinds, directory: str) -> None:
    # An agent could have moved a directory of the user's symlinks here, which leaves their ctimes
    # unchanged.
    if (
        binds.links.was_writable(directory)
        or not os.access(directory, os.R_OK)
        or not os.path.isdir(directory)
    ):
        return
    with os.scandir(directory) as entries:
        links = [entry.path for entry in entries if entry.is_symlink()]
    for link in links:
        # Homebrew has a symlink for every program, and its whole Cellar is already exposed.
        if "/" in (target := os.readlink(link)) and not target.startswith("../Cellar/"):
            expose_program(binds, link, "on PATH")


def resolve_tool_path(name: str, binds: ReadOnlyBinds, env: Mapping[str, str]) -> str:
    for default_path in sorted(
        (default_path for default_path in _RELOCATION_VARIABLES if is_in_directory(name, default_path)),
        reverse=True,
    ):
        for variable in _RELOCATION_VARIABLES[default_path].split():
            if relocated_path := next(_iter_variable_paths(variable, env), None):
                return binds.to_sandbox_path(relocated_path) + name.removeprefix(default_path)
    return f"{binds.home}/{name}"


def _iter_variable_paths(variable: str, env: Mapping[str, str]) -> Iterator[str]:
    return (os.path.normpath(path) for path in env.get(variable, "").split(":") if path.startswith("/"))
