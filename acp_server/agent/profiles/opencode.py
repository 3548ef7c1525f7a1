"""opencode."""

import json

from acp_server.agent.profiles.agent_config import AgentConfigFile
from acp_server.agent.profiles.path_templates import CACHE, COMMON_SKILLS, CONFIG, DATA, STATE
from acp_server.agent.profiles.profile import Profile

_CONFIG = CONFIG / "opencode"
_EXTRA_CONFIG = _CONFIG.override_with("OPENCODE_CONFIG_DIR")
_CONFIG_FILE = (_CONFIG / "config.json").override_with("OPENCODE_CONFIG")
_DATA = DATA / "opencode"

# opencode supports any provider. These are the common ones, keyed by API key variable.
_PROVIDER_HOSTS = {
    "ANTHROPIC_API_KEY": "api.anthropic.com",
    "DEEPSEEK_API_KEY": "api.deepseek.com",
    "GEMINI_API_KEY": "generativelanguage.googleapis.com",
    "GOOGLE_GENERATIVE_AI_API_KEY": "generativelanguage.googleapis.com",
    "GROQ_API_KEY": "api.groq.com",
    "MISTRAL_API_KEY": "api.mistral.ai",
    "OPENAI_API_KEY": "api.openai.com",
    "OPENROUTER_API_KEY": "openrouter.ai",
    "XAI_API_KEY": "api.x.ai",
}


def _has_only_keys_and_tokens(content: bytes) -> bool:
    """Reject "wellknown" credentials, which name a server from which all later runs load plugins."""
    try:
        return all(credential.get("type") != "wellknown" for credential in json.loads(content).values())
    except ValueError, AttributeError, RecursionError:
        return False


OPENCODE = Profile(
    "opencode",
    programs=("opencode",),
    packages=("opencode-ai",),
    state_directories=(_CONFIG, _EXTRA_CONFIG, _DATA, STATE / "opencode", CACHE / "opencode"),
    optional_state_directories=(COMMON_SKILLS,),
    state_files=(_CONFIG_FILE,),
    copy_exclusions=("opencode*.db*", "locks", "log", "snapshot"),
    credential_files=(_DATA / "auth.json", _DATA / "mcp-auth.json"),
    is_safe_credential=_has_only_keys_and_tokens,
    inherited_variables=("OPENCODE_*", *_PROVIDER_HOSTS),
    url_variables=("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "OPENCODE_MODELS_URL"),
    config_files=tuple(
        AgentConfigFile(
            template, url_keys=("provider.*.options.baseURL", "mcp.*.url"), reference_pattern=r"\{env:(\w+)\}"
        )
        for template in (
            _CONFIG_FILE,
            *(
                directory / f"opencode.{extension}"
                for directory in (_CONFIG, _EXTRA_CONFIG)
                for extension in ("json", "jsonc")
            ),
        )
    ),
    hosts=(
        "opencode.ai",
        "api.opencode.ai",
        "models.opencode.ai",
        "models.dev",
        *dict.fromkeys(_PROVIDER_HOSTS.values()),
    ),
    login_ports=(1455,),
)
