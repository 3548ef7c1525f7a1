"""Kimi Code."""

from acp_server.agent.profiles.agent_config import AgentConfigFile
from acp_server.agent.profiles.path_templates import COMMON_SKILLS, HOME, FilePattern
from acp_server.agent.profiles.profile import Profile

_STATE = (HOME / ".kimi-code").override_with("KIMI_CODE_HOME")

KIMI = Profile(
    "kimi",
    programs=("kimi",),
    packages=("@moonshot-ai/kimi-code",),
    state_directories=(_STATE,),
    optional_state_directories=(COMMON_SKILLS,),
    copy_exclusions=("database", "locks", "logs"),
    conversation_patterns=("sessions", "session_index.jsonl"),
    shared_directories=(_STATE / "credentials",),  # the credential file names vary
    note_files=(FilePattern(_STATE / "sessions", r"[^/]+/[^/]+/agents/[^/]+/plans/[^/]+\.md"),),
    inherited_variables=("KIMI_*", "MOONSHOT_API_KEY"),
    url_variables=("KIMI_BASE_URL", "KIMI_CODE_BASE_URL", "KIMI_CODE_OAUTH_HOST", "KIMI_MODEL_BASE_URL"),
    config_files=(
        AgentConfigFile(
            _STATE / "config.toml",
            url_keys=("providers.*.base_url", "services.*.base_url"),
            variable_name_keys=("providers.*.api_key_env",),
        ),
        AgentConfigFile(_STATE / "mcp.json", url_keys=("mcpServers.*.url",)),
    ),
    hosts=(
        "api.kimi.com",
        "api.kimi.ai",
        "auth.kimi.com",
        "auth.kimi.ai",
        "api.moonshot.ai",
        "api.moonshot.cn",
    ),
    telemetry_hosts=("telemetry-logs.kimi.ai", "telemetry-logs.kimi.com"),
)
