"""Mistral Vibe."""

from acp_server.agent.profiles.agent_config import AgentConfigFile
from acp_server.agent.profiles.path_templates import COMMON_SKILLS, HOME
from acp_server.agent.profiles.profile import Profile

_STATE = (HOME / ".vibe").override_with("VIBE_HOME")

VIBE = Profile(
    "vibe",
    programs=("vibe", "vibe-acp"),
    packages=("mistral-vibe",),
    state_directories=(_STATE,),
    optional_state_directories=(COMMON_SKILLS,),
    conversation_patterns=("logs",),
    inherited_variables=("VIBE_*", "MISTRAL_API_KEY"),
    config_files=(
        AgentConfigFile(
            _STATE / "config.toml",
            url_keys=("providers.*.api_base", "mcp_servers.*.url"),
            variable_name_keys=("providers.*.api_key_env_var", "mcp_servers.*.auth.api_key_env"),
        ),
    ),
    hosts=("api.mistral.ai", "console.mistral.ai", "chat.mistral.ai"),
    telemetry_hosts=("experiments.mistral.services", "o4507101628137472.ingest.de.sentry.io"),
)
