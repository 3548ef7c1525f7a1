"""Claude Code, and its two ACP adapters."""

from acp_server.agent.profiles.agent_config import AgentConfigFile
from acp_server.agent.profiles.path_templates import HOME
from acp_server.agent.profiles.profile import Profile

_STATE = (HOME / ".claude").override_with("CLAUDE_CONFIG_DIR")
_ACCOUNT_FILE = HOME.override_with("CLAUDE_CONFIG_DIR") / ".claude.json"
_URL_VARIABLES = ("ANTHROPIC_BASE_URL", "ANTHROPIC_BEDROCK_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL")

CLAUDE = Profile(
    "claude",
    programs=("claude", "claude-agent-acp", "claude-code-acp"),
    packages=(
        "@anthropic-ai/claude-code",
        "@anthropic-ai/claude-agent-sdk",  # bundles a `claude` executable
        "@agentclientprotocol/claude-agent-acp",
        "@zed-industries/claude-agent-acp",
        "@zed-industries/claude-code-acp",
    ),
    state_directories=(_STATE,),
    state_files=(_ACCOUNT_FILE,),
    copy_exclusions=("debug",),
    conversation_patterns=("projects", "file-history"),
    memory_patterns=((_STATE, "projects/*/memory/**/*.md"),),
    credential_files=(_STATE / ".credentials.json",),
    inherited_variables=(
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "ANTHROPIC_CUSTOM_*",
        "ANTHROPIC_DEFAULT_*",
        "ANTHROPIC_MODEL",
        "ANTHROPIC_SMALL_FAST_MODEL",
        "CLAUDE_*",
        "DISABLE_*",
        "API_TIMEOUT_MS",
        "BASH_DEFAULT_TIMEOUT_MS",
        "BASH_MAX_*",
        "MAX_THINKING_TOKENS",
        "MCP_TIMEOUT",
        "NO_BROWSER",
    ),
    # Otherwise it fetches an update and a plugin catalogue at startup, from hosts that are not in `hosts`.
    sandbox_env_defaults={
        "DISABLE_AUTOUPDATER": "1",
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
    },
    # This adapter passes a dispatcher from its bundled undici to `fetch`, which fails on Node 26.
    proxy_incompatible_programs=("claude-code-acp", "@zed-industries/claude-code-acp"),
    url_variables=_URL_VARIABLES,
    config_files=(
        AgentConfigFile(_STATE / "settings.json", url_keys=tuple(f"env.{name}" for name in _URL_VARIABLES)),
        AgentConfigFile(_ACCOUNT_FILE, url_keys=("mcpServers.*.url",)),
    ),
    hosts=("api.anthropic.com", "mcp-proxy.anthropic.com", "platform.claude.com", "claude.ai"),
    telemetry_hosts=(
        "http-intake.logs.us5.datadoghq.com",
        "browser-intake-us5-datadoghq.com",
        "o1158394.ingest.us.sentry.io",
    ),
)
