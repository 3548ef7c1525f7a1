"""Gemini CLI."""

from acp_server.agent.profiles.agent_config import DOLLAR_REFERENCE, AgentConfigFile
from acp_server.agent.profiles.path_templates import COMMON_SKILLS, HOME
from acp_server.agent.profiles.profile import Profile

_STATE = HOME.override_with("GEMINI_CLI_HOME") / ".gemini"
_URL_VARIABLES = ("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL", "CODE_ASSIST_ENDPOINT")

GEMINI = Profile(
    "gemini",
    programs=("gemini",),
    packages=("@google/gemini-cli",),
    agent_info_names=("gemini-cli",),
    # Gemini reads a file before creating it, and aborts on any read error, even for a missing file.
    reads_missing_as_empty=True,
    state_directories=(_STATE,),
    optional_state_directories=(COMMON_SKILLS,),
    conversation_patterns=("tmp",),
    memory_patterns=((_STATE, "tmp/*/memory/**/*.md"),),
    credential_files=(
        _STATE / "oauth_creds.json",
        _STATE / "google_accounts.json",
        _STATE / "mcp-oauth-tokens.json",
    ),
    workspace_key_files=(".gemini/.env",),
    inherited_variables=(
        "GEMINI_*",
        "GOOGLE_API_KEY",
        "GOOGLE_CLOUD_LOCATION",
        "GOOGLE_CLOUD_PROJECT*",
        "GOOGLE_GENAI_*",
        "OAUTH_CALLBACK_PORT",
        "NO_BROWSER",
    ),
    url_variables=_URL_VARIABLES,
    config_files=(
        AgentConfigFile(_STATE / ".env", url_keys=_URL_VARIABLES),
        AgentConfigFile(
            _STATE / "settings.json",
            url_keys=("mcpServers.*.url", "mcpServers.*.httpUrl"),
            reference_pattern=DOLLAR_REFERENCE,
        ),
    ),
    # Not *.googleapis.com, which would include arbitrary storage buckets.
    hosts=(
        "generativelanguage.googleapis.com",
        "cloudcode-pa.googleapis.com",
        "aiplatform.googleapis.com",
        "oauth2.googleapis.com",
        "www.googleapis.com",
    ),
    telemetry_hosts=("play.googleapis.com",),
)
