"""Filter the agent's environment down to common variables, its API keys and those named by `--env`."""

from collections.abc import Iterable, Mapping

from acp_server.sandbox.redaction import is_secret_setting, redact_value
from acp_server.sandbox.settings_files import SETTINGS_VARIABLES
from acp_server.sandbox.toolchains import PATH_VARIABLES

_GENERAL_VARIABLES = """
    HOME PATH USER LOGNAME SHELL HOSTNAME TZ LANG LANGUAGE LC_* TERM TERM_PROGRAM* COLORTERM COLORFGBG COLUMNS
    LINES NO_COLOR FORCE_COLOR CLICOLOR* EDITOR VISUAL PAGER LESS MANPATH CI DO_NOT_TRACK SOURCE_DATE_EPOCH
    XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME XDG_CONFIG_DIRS XDG_DATA_DIRS
    EMAIL GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL GIT_EDITOR GIT_PAGER
    GIT_CONFIG_GLOBAL GIT_CONFIG_SYSTEM GIT_CONFIG_NOSYSTEM GIT_TERMINAL_PROMPT
    JJ_USER JJ_EMAIL JJ_EDITOR HGUSER HGEDITOR HGPLAIN HGENCODING
"""
_TOOLCHAIN_VARIABLES = """
    CC CXX AR LD CFLAGS CXXFLAGS CPPFLAGS LDFLAGS MAKEFLAGS CMAKE_* PKG_CONFIG* CUDA_* OMP_* OPENBLAS_*
    NODE_* NVM_* FNM_* VOLTA_* NPM_CONFIG_* npm_config_* COREPACK_* YARN_* BUN_INSTALL DENO_DIR
    BUN_CONFIG_* PNPM_HOME PNPM_CONFIG_* pnpm_config_*
    PYTHON* PDM_* PIPENV_* PIXI_* PYENV_* PIP_* PIPX_* UV_* POETRY_* CONDA_* MAMBA_* VIRTUAL_ENV*
    CARGO_* RUSTUP_* RUSTC* RUSTFLAGS RUSTDOCFLAGS RUST_*
    GOPATH GOBIN GOCACHE GOMODCACHE GOFLAGS GOPROXY GOPRIVATE GOSUMDB GONOSUMDB GOTOOLCHAIN GOOS GOARCH CGO_*
    GONOPROXY GOINSECURE GOVCS GO111MODULE
    JAVA_OPTS JAVA_TOOL_OPTIONS GRADLE_* MAVEN_* SDKMAN_* ANDROID_* DOTNET_*
    BUNDLE_* RBENV_* RUBYLIB RUBYOPT ASDF_* MISE_* NIX_* IN_NIX_SHELL HOMEBREW_PREFIX HOMEBREW_CELLAR
"""
_PROXY_VARIABLES = "HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy"


def build_agent_environment(
    env: Mapping[str, str], requested_patterns: Iterable[str], has_private_network: bool
) -> dict[str, str]:
    """Variables in `requested_patterns` pass even if they look secret. A pattern may end in *."""
    default_names = _VariableNameSet(
        [*_GENERAL_VARIABLES.split(), *_TOOLCHAIN_VARIABLES.split(), *PATH_VARIABLES, *SETTINGS_VARIABLES]
    )
    requested_names = _VariableNameSet(
        [*requested_patterns, *(() if has_private_network else _PROXY_VARIABLES.split())]
    )
    # A toolchain's prefix also matches its tokens, such as CARGO_REGISTRY_TOKEN.
    public_variables = {
        name: redacted
        for name, value in env.items()
        if name in default_names and not is_secret_setting(name, value)
        if (redacted := redact_value(value)) is not None
    }
    return public_variables | {name: value for name, value in env.items() if name in requested_names}


class _VariableNameSet:
    def __init__(self, patterns: list[str]) -> None:
        self._exact_names = set(patterns)
        self._prefixes = tuple(pattern[:-1] for pattern in patterns if pattern.endswith("*"))

    def __contains__(self, name: str) -> bool:
        return name in self._exact_names or name.startswith(self._prefixes)
