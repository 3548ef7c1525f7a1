"""Qwen Code."""

import os
import re
from typing import Any

from acp_server.agent.profiles.agent_config import DOLLAR_REFERENCE, AgentConfigFile
from acp_server.agent.profiles.path_templates import COMMON_SKILLS, HOME, TMP, FilePattern, PathTemplate
from acp_server.agent.profiles.profile import Profile

_STATE = (HOME / ".qwen").override_with("QWEN_HOME")
_RUNTIME = _STATE.override_with("QWEN_RUNTIME_DIR")
_MEMORY = _RUNTIME.override_with("QWEN_CODE_MEMORY_BASE_DIR")
_URL_VARIABLES = ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL")
_WRITING_TOOLS = ("write_file", "edit", "notebook_edit", "shell_sed_edit")


def _has_write_marker(meta: Any) -> bool:
    """Return whether `meta` attributes the write to a built-in Qwen tool. Only version 1 is accepted."""
    marker = meta.get("qwen-code/tool-write-origin") if isinstance(meta, dict) else None
    if not isinstance(marker, dict) or marker.keys() != {"version", "source"}:
        return False
    return type(marker["version"]) is int and marker["version"] == 1 and marker["source"] in _WRITING_TOOLS


def _get_project_memory(workspace: str) -> PathTemplate:
    """Return the memory directory for `workspace`. Qwen names it after the repository's root path."""
    components = workspace.split("/")
    ancestors = ("/".join(components[:count]) for count in range(len(components), 1, -1))
    repository_root = next(
        (directory for directory in ancestors if os.path.exists(f"{directory}/.git")), workspace
    )
    return _MEMORY / "projects" / re.sub("[^A-Za-z0-9]", "-", repository_root) / "memory"


QWEN = Profile(
    "qwen",
    programs=("qwen",),
    packages=("@qwen-code/qwen-code",),
    agent_info_names=("qwen-code",),
    # After a denied read, Qwen falls back to the disk for the directories in this variable.
    env_overrides={"QWEN_ACP_LOCAL_READ_ROOTS": ""},
    has_write_marker=_has_write_marker,
    fallback_reads=(
        FilePattern(_STATE, "(skills|extensions|plans|workflows)/.+"),
        FilePattern(_RUNTIME, "(tmp|projects/[^/]+/(subagents|workflows))/.+"),
        FilePattern(COMMON_SKILLS, "skills/.+"),
        FilePattern(TMP),
    ),
    state_directories=(_STATE, _RUNTIME),
    optional_state_directories=(COMMON_SKILLS,),
    copy_exclusions=("debug",),
    conversation_patterns=("projects",),
    # Qwen writes these through `fs/*`. `tmp` and the rest of `projects` are not shared, because they contain
    # scheduled tasks and scripts.
    shared_directories=(_MEMORY / "memories", _STATE / "plans"),
    get_shared_workspace_directory=_get_project_memory,
    credential_files=(_STATE / "oauth_creds.json", _STATE / "mcp-oauth-tokens.json"),
    workspace_key_files=(".qwen/.env",),
    inherited_variables=(
        "QWEN_*",
        "DASHSCOPE_API_KEY",
        "BAILIAN_*",
        "OPENAI_API_KEY",
        "OPENAI_MODEL",
        "NO_BROWSER",
    ),
    url_variables=_URL_VARIABLES,
    config_files=(
        AgentConfigFile(_STATE / ".env", url_keys=_URL_VARIABLES),
        AgentConfigFile(
            _STATE / "settings.json",
            url_keys=(
                "security.auth.baseUrl",
                "modelProviders.*.*.baseUrl",
                "mcpServers.*.url",
                "mcpServers.*.httpUrl",
                *(f"env.{name}" for name in _URL_VARIABLES),
            ),
            variable_name_keys=("modelProviders.*.*.envKey",),
            reference_pattern=DOLLAR_REFERENCE,
        ),
    ),
    hosts=(
        "chat.qwen.ai",
        "dashscope.aliyuncs.com",
        "dashscope-intl.aliyuncs.com",
        "dashscope-us.aliyuncs.com",
        "cn-hongkong.dashscope.aliyuncs.com",
        "coding.dashscope.aliyuncs.com",
        "coding-intl.dashscope.aliyuncs.com",
        "token-plan.ap-southeast-1.maas.aliyuncs.com",
        "token-plan.cn-beijing.maas.aliyuncs.com",
        "api-inference.modelscope.cn",
    ),
    telemetry_hosts=("gb4w8c3ygj-default-sea.rum.aliyuncs.com",),
)
