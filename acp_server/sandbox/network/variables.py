"""The environment variables that direct tools in the sandbox to the proxy."""

import re
from collections.abc import Mapping

from acp_server.fs.git.config import load_user_config, make_config_variables
from acp_server.fs.git.versions import FileVersions

PROXY_ADDRESS = "127.0.0.1"
HTTP_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")

# Loopback in the sandbox bypasses the proxy. It has the agent's servers and the forwarded ports.
_NO_PROXY_HOSTS = "localhost,127.0.0.1,::1,0.0.0.0"
_JAVA_NO_PROXY_HOSTS = "localhost|127.*|[::1]|0.0.0.0"

_STANDARD_VARIABLES = (*HTTP_PROXY_VARIABLES, "all_proxy", "ALL_PROXY")
# These override a proxy in the tool's configuration, which is unreachable from the sandbox.
_TOOL_VARIABLES = ("npm_config_proxy", "npm_config_https_proxy", "CARGO_HTTP_PROXY")
_YARN_VARIABLES = ("YARN_HTTP_PROXY", "YARN_HTTPS_PROXY")  # Yarn 2 and later read no others
_GIT_PROXY_KEY = re.compile(r"http\.([^@]*\.)?proxy")  # global, or for a URL without userinfo


def build_proxy_variables(port: int, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to merge into `env`, the agent's base environment."""
    url = f"http://{PROXY_ADDRESS}:{port}"
    existing_names = [name for name in env if name.lower().endswith("_proxy") and "://" in env[name]]
    overridden_names = [
        name for name in existing_names if name.lower().startswith(("npm_config_", "pip_", "yarn_"))
    ]
    return {
        **dict.fromkeys([*_STANDARD_VARIABLES, *_TOOL_VARIABLES, *_YARN_VARIABLES, *overridden_names], url),
        **_build_git_variables(url, env),
        "no_proxy": _NO_PROXY_HOSTS,
        "NO_PROXY": _NO_PROXY_HOSTS,
        "npm_config_noproxy": _NO_PROXY_HOSTS,
        "NODE_USE_ENV_PROXY": "1",
        "JAVA_TOOL_OPTIONS": f"{env.get('JAVA_TOOL_OPTIONS', '')} {_build_java_options(port)}".lstrip(),
    }


def _build_git_variables(url: str, env: Mapping[str, str]) -> dict[str, str]:
    """Override each proxy key in the user's git config, since those take precedence over `https_proxy`."""
    keys = {key for key, _ in load_user_config(FileVersions()).settings if _GIT_PROXY_KEY.fullmatch(key)}
    return make_config_variables([(key, url) for key in sorted(keys)], env)


def _build_java_options(port: int) -> str:
    options = [
        f"-D{scheme}.proxyHost={PROXY_ADDRESS} -D{scheme}.proxyPort={port}" for scheme in ("http", "https")
    ]
    maven_option = "-Daether.connector.http.useSystemProperties=true"  # required by Maven 3.9
    return " ".join([*options, f"-Dhttp.nonProxyHosts={_JAVA_NO_PROXY_HOSTS}", maven_option])
