"""Installs and configures the third-party agents and clients for the interop suite and the benchmark.

Call `install` first, because it requires network access, then `enter_network_namespace`, and only then start
an agent.
"""

import fcntl
import functools
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

CACHE = (Path(__file__).resolve().parent.parent / ".cache" / "npm").resolve()

PINNED_PACKAGES = {
    "qwen": ("@qwen-code/qwen-code", "0.24.4"),
    "gemini": ("@google/gemini-cli", "0.72.0"),
    "claude-code-acp": ("@zed-industries/claude-code-acp", "0.16.2"),
    "claude-agent-acp": ("@agentclientprotocol/claude-agent-acp", "0.117.1"),
    "codex-acp": ("@agentclientprotocol/codex-acp", "2.14.1"),
    "zed-codex-acp": ("@zed-industries/codex-acp", "0.16.0"),
    "opencode": ("opencode-ai", "1.19.5"),
    "copilot": ("@github/copilot", "1.0.102"),
    "kimi": ("@moonshot-ai/kimi-code", "2.11.1"),
    "vibe": ("mistral-vibe", "3.0.2"),
    "srt": ("@anthropic-ai/sandbox-runtime", "0.0.84"),
    "uv": ("uv", "0.14.0"),
    "server-filesystem": ("@modelcontextprotocol/server-filesystem", "2026.8.31"),
    "acpx": ("acpx", "0.19.1"),
    "acp-sdk": ("@agentclientprotocol/sdk", "2.14.0"),
    "qwen-sdk": ("@qwen-code/sdk", "0.1.14"),
}
# The adapter's own version range accepts any later Codex.
_PINNED_DEPENDENCIES = {"codex-acp": {"@openai/codex": "0.177.4"}}
_VIBE_PYTHON = "python3.14"  # its pinned agent-client-protocol requires Python <3.15
_MIN_NODE_MAJOR_VERSION = 26
_EXECUTABLES = {
    "zed-codex-acp": "node_modules/.bin/codex-acp",
    "opencode": "node_modules/opencode-linux-*/bin/opencode",  # its install script would copy one of these
    "server-filesystem": "node_modules/.bin/mcp-server-filesystem",
    "vibe": "bin/vibe-acp",
    "uv": "bin/uv",
}


def get_install_directory(name: str) -> Path:
    """Return the peer's installation directory. A script copied there can import the peer's package."""
    return CACHE / f"{name}-{PINNED_PACKAGES[name][1]}"


def get_executable(name: str) -> str:
    path = _EXECUTABLES.get(name, f"node_modules/.bin/{name}")
    return str(min(get_install_directory(name).glob(path), default=get_install_directory(name) / path))


class NodeRuntime(NamedTuple):
    path: str
    version: str


@functools.cache
def find_node() -> NodeRuntime:
    """Return the Node.js on PATH, resolved through any version manager's shim. Exit if it is too old."""
    requirement = f"The peers require Node.js {_MIN_NODE_MAJOR_VERSION} or later on PATH"
    if not shutil.which("node"):
        sys.exit(f"{requirement}, and none was found.")
    script = "JSON.stringify([process.execPath, process.versions.node])"
    node = NodeRuntime(*json.loads(subprocess.check_output(["node", "--print", script])))
    if int(node.version.partition(".")[0]) < _MIN_NODE_MAJOR_VERSION:
        sys.exit(f"{requirement}, and {node.path} is version {node.version}.")
    return node


def install(*names: str) -> None:
    """Install each peer in `names` that is missing. Safe to call from concurrent processes."""
    find_node()
    CACHE.mkdir(parents=True, exist_ok=True)
    for name in names:
        marker = get_install_directory(name) / "installed"
        with open(CACHE / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not marker.exists():
                print("installing", *PINNED_PACKAGES[name], file=sys.stderr, flush=True)
                # Remove a partial installation.
                shutil.rmtree(get_install_directory(name), ignore_errors=True)
                get_install_directory(name).mkdir()
                (_pip_install if name in ("uv", "vibe") else _npm_install)(name)
                marker.touch()


def _npm_install(name: str) -> None:
    package, version = PINNED_PACKAGES[name]
    dependencies = {package: version, **_PINNED_DEPENDENCIES.get(name, {})}
    (get_install_directory(name) / "package.json").write_text(json.dumps({"dependencies": dependencies}))
    _run_installer(name, "npm", "install", "--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts")


def _pip_install(name: str) -> None:
    _run_installer(name, _VIBE_PYTHON if name == "vibe" else sys.executable, "-m", "venv", ".")
    _run_installer(
        name, f"{get_install_directory(name)}/bin/pip", "install", "--quiet", "==".join(PINNED_PACKAGES[name])
    )


def _run_installer(name: str, *command: str) -> None:
    if not shutil.which(command[0]):
        sys.exit(f"{command[0]} is needed to install {PINNED_PACKAGES[name][0]}, and is not on PATH.")
    env = os.environ | {"PYENV_VERSION": _VIBE_PYTHON.removeprefix("python")} if name == "vibe" else None
    installer = subprocess.run(
        command, cwd=get_install_directory(name), env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if installer.returncode:
        sys.exit(f"{installer.stdout.decode()}\n{PINNED_PACKAGES[name][0]} could not be installed.")


_PARENT_NAMESPACE_VARIABLE = "PEERS_OUTER_NETWORK"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def _get_network_namespace() -> str:
    return os.readlink("/proc/self/ns/net")


def _is_network_isolated() -> bool:
    return os.environ.get(_PARENT_NAMESPACE_VARIABLE, _get_network_namespace()) != _get_network_namespace()


def enter_network_namespace() -> None:
    """Re-execute this script in a loopback-only network namespace. Returns only inside that namespace."""
    if not shutil.which("unshare"):
        sys.exit("Real agents are run only in a network namespace, which needs Linux and `unshare`.")
    if not _is_network_isolated():
        user_options = [] if os.geteuid() == 0 else ["--map-root-user"]
        command = ["unshare", *user_options, "--net", "--", sys.executable, *sys.orig_argv[1:]]
        sys.stdout.flush()
        os.execvpe("unshare", command, {**os.environ, _PARENT_NAMESPACE_VARIABLE: _get_network_namespace()})
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


@dataclass(frozen=True)
class AgentSpec:
    """The launch configuration of an agent. `{url}` in a value is replaced by the scripted model's URL."""

    name: str
    arguments: tuple[str, ...]
    variables: Mapping[str, str]
    settings: Mapping[str, Any] = field(default_factory=dict)  # path relative to HOME -> JSON value or text

    @property
    def command(self) -> list[str]:
        return [get_executable(self.name), *self.arguments]


_NO_TELEMETRY = {
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
}
_QWEN_SETTINGS = {
    **_NO_TELEMETRY,
    "security": {"auth": {"selectedType": "openai"}},
    "tools": {"approvalMode": "default"},
    # These features send additional requests to the model.
    "memory": {"enableManagedAutoMemory": False, "enableManagedAutoDream": False},
    "ui": {"enableFollowupSuggestions": False},
}
_GEMINI_SETTINGS = {
    **_NO_TELEMETRY,
    "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
}
_CLAUDE_VARIABLES = {
    "ANTHROPIC_API_KEY": "dummy",
    "ANTHROPIC_BASE_URL": "{url}",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
_CODEX_SETTINGS = """
model = "gpt-5.5"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
model_providers.scripted = { name = "Scripted", base_url = "{url}/v1", env_key = "SCRIPTED_API_KEY" }
"""
_OPENCODE_SETTINGS = {
    "$schema": "https://opencode.ai/config.json",
    "model": "scripted/mock",
    "share": "disabled",
    "permission": {"bash": "ask"},
    "provider": {
        "scripted": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": "{url}/v1", "apiKey": "{env:SCRIPTED_API_KEY}"},
            "models": {"mock": {}},
        }
    },
}
_VIBE_SETTINGS = """
active_model = "mock"
enable_telemetry = false
enable_update_checks = false
enable_auto_update = false
providers = [{ name = "scripted", api_base = "{url}/v1", api_key_env_var = "SCRIPTED_API_KEY" }]
models = [{ name = "mock", provider = "scripted" }]
"""

AGENTS = {
    agent.name: agent
    for agent in (
        AgentSpec(
            "qwen",
            ("--acp",),
            {"OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": "{url}/v1", "OPENAI_MODEL": "mock"},
            {".qwen/settings.json": _QWEN_SETTINGS},
        ),
        AgentSpec(
            "gemini",
            ("--acp", "-m", "gemini-2.5-flash"),
            {"GEMINI_API_KEY": "dummy", "GOOGLE_GEMINI_BASE_URL": "{url}"},
            {".gemini/settings.json": _GEMINI_SETTINGS},
        ),
        AgentSpec("claude-code-acp", (), _CLAUDE_VARIABLES),
        AgentSpec("claude-agent-acp", (), _CLAUDE_VARIABLES),
        AgentSpec("codex-acp", (), {"SCRIPTED_API_KEY": "dummy"}, {".codex/config.toml": _CODEX_SETTINGS}),
        AgentSpec(
            "zed-codex-acp", (), {"SCRIPTED_API_KEY": "dummy"}, {".codex/config.toml": _CODEX_SETTINGS}
        ),
        AgentSpec(
            "opencode",
            ("acp",),
            {
                "SCRIPTED_API_KEY": "dummy",
                "OPENCODE_DISABLE_AUTOUPDATE": "1",
                "OPENCODE_DISABLE_MODELS_FETCH": "1",
                "npm_config_offline": "true",  # it installs a plugin package if HOME is new
            },
            {".config/opencode/opencode.json": _OPENCODE_SETTINGS},
        ),
        AgentSpec(
            "copilot",
            ("--acp",),
            {"COPILOT_PROVIDER_BASE_URL": "{url}/v1", "COPILOT_MODEL": "mock", "COPILOT_OFFLINE": "true"},
        ),
        AgentSpec(
            "kimi",
            ("acp",),
            {
                "KIMI_MODEL_NAME": "mock",
                "KIMI_MODEL_API_KEY": "dummy",
                "KIMI_MODEL_BASE_URL": "{url}/v1",
                "KIMI_DISABLE_TELEMETRY": "1",
                "KIMI_CODE_NO_AUTO_UPDATE": "1",
            },
        ),
        AgentSpec("vibe", (), {"SCRIPTED_API_KEY": "dummy"}, {".vibe/config.toml": _VIBE_SETTINGS}),
    )
}


def list_runnable_agents() -> list[str]:
    return [name for name in AGENTS if name != "vibe" or shutil.which(_VIBE_PYTHON)]


def prepare_environment(home: Path, agent: AgentSpec | None = None, model_url: str = "") -> dict[str, str]:
    """Write the settings of `agent` to `home`, and return an environment that inherits no variables."""
    home.mkdir(parents=True, exist_ok=True)
    path = [Path(find_node().path).parent, Path(sys.executable).parent, "/usr/local/bin", "/usr/bin", "/bin"]
    variables = {"HOME": str(home), "PATH": os.pathsep.join(map(str, path)), "LANG": "C.UTF-8"}
    if agent is None:
        return variables
    if not _is_network_isolated():
        raise RuntimeError("Call enter_network_namespace() before running a real agent.")
    for name, settings in agent.settings.items():
        text = settings if isinstance(settings, str) else json.dumps(settings)
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text.replace("{url}", model_url))
    return variables | {name: value.format(url=model_url) for name, value in agent.variables.items()}
