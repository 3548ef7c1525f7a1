"""GitHub Copilot CLI."""

from acp_server.agent.profiles.agent_config import DOLLAR_REFERENCE, AgentConfigFile
from acp_server.agent.profiles.path_templates import CACHE, COMMON_SKILLS, HOME
from acp_server.agent.profiles.profile import Profile

_STATE = (HOME / ".copilot").override_with("COPILOT_HOME")
_CODE_CACHE = (CACHE / "copilot").override_with("COPILOT_CACHE_HOME")

COPILOT = Profile(
    "copilot",
    programs=("copilot",),
    packages=("@github/copilot",),
    state_directories=(_STATE, _CODE_CACHE),
    optional_state_directories=(COMMON_SKILLS,),
    copy_exclusions=("*.db", "*.db-*", "*.lock", "logs"),
    conversation_patterns=("session-state",),
    inherited_variables=("COPILOT_*", "GH_TOKEN", "GITHUB_TOKEN", "GH_HOST"),
    url_variables=("COPILOT_PROVIDER_BASE_URL",),
    config_files=(
        AgentConfigFile(
            _STATE / "mcp-config.json", url_keys=("mcpServers.*.url",), reference_pattern=DOLLAR_REFERENCE
        ),
    ),
    # Copilot validates its credentials at api.github.com.
    hosts=("*.githubcopilot.com", "api.github.com"),
)
