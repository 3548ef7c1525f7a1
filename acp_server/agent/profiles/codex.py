"""Codex, and its two ACP adapters."""

import re

from acp_server.agent.profiles.agent_config import AgentConfigFile
from acp_server.agent.profiles.path_templates import COMMON_SKILLS, HOME
from acp_server.agent.profiles.profile import Profile

_STATE = (HOME / ".codex").override_with("CODEX_HOME")

_SANDBOX_MODE_PATTERN = r"""(?m)^sandbox_mode *= *["'](?:workspace-write|danger-full-access)["']"""
_DEFAULT_PERMISSIONS_LINE = 'default_permissions = "acp-server"\n'
_PERMISSIONS_TABLE = """
[permissions.acp-server]
description = "acp-server's sandbox confines commands. Codex asks before risky ones."
filesystem = { ":root" = "write" }
network = { enabled = true }
"""


def _disable_inner_sandbox(config: str) -> str:
    """Return `config`, patched so that Codex runs commands directly but still requests approval.

    Codex's sandbox cannot start inside acp-server's, and its "full access" mode never requests approval. A
    permission profile meets both requirements, but the newer adapter accepts one only from a file.
    """
    import tomllib

    try:
        parsed = tomllib.loads(config)
        if "default_permissions" in parsed or parsed.get("sandbox_mode") == "read-only":
            return config  # Never relax a restriction that the user configured.
        patched = _DEFAULT_PERMISSIONS_LINE + re.sub(_SANDBOX_MODE_PATTERN, "", config) + _PERMISSIONS_TABLE
        tomllib.loads(patched)
    except tomllib.TOMLDecodeError:
        return config
    return patched


CODEX = Profile(
    "codex",
    programs=("codex", "codex-acp"),
    packages=("@openai/codex", "@agentclientprotocol/codex-acp", "@zed-industries/codex-acp"),
    state_directories=(_STATE, _STATE.override_with("CODEX_SQLITE_HOME")),
    optional_state_directories=(COMMON_SKILLS,),
    copy_exclusions=("*.sqlite*", "log", "tmp", "thread-writer-locks"),
    conversation_patterns=("sessions", "archived_sessions", "session_index.jsonl"),
    config_patches={_STATE / "config.toml": _disable_inner_sandbox},
    credential_files=(_STATE / "auth.json", _STATE / ".credentials.json"),
    inherited_variables=(
        "CODEX_*",
        "OPENAI_API_KEY",
        "OPENAI_ORGANIZATION",
        "DEFAULT_AUTH_REQUEST",
        "INITIAL_AGENT_MODE",
        "MODEL_PROVIDER",
        "NO_BROWSER",
    ),
    url_variables=("OPENAI_BASE_URL", "CODEX_OSS_BASE_URL"),
    config_files=(
        AgentConfigFile(
            _STATE / "config.toml",
            url_keys=(
                "openai_base_url",
                "chatgpt_base_url",
                "model_providers.*.base_url",
                "mcp_servers.*.url",
            ),
            variable_name_keys=(
                "model_providers.*.env_key",
                "model_providers.*.env_http_headers.*",
                "mcp_servers.*.bearer_token_env_var",
                "mcp_servers.*.env_http_headers.*",
                "mcp_servers.*.env_vars.*",
            ),
        ),
    ),
    hosts=("api.openai.com", "auth.openai.com", "chatgpt.com"),
    login_ports=(1455,),
    telemetry_hosts=("ab.chatgpt.com", "o33249.ingest.us.sentry.io"),
    # Used for announcements, the update check and the plugin catalogue.
    start_up_hosts=("raw.githubusercontent.com", "api.github.com", "github.com"),
)
