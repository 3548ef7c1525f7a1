"""Agent profiles: the agent-specific configuration, as data.

Each agent has a module that defines one `Profile`: its state paths, environment variables and hosts.
`find_profile` selects a profile by name or from the command line, and creates a generic one for an unknown
agent. The package keeps its imports minimal, because it loads before the agent is spawned.
"""

import re
from collections.abc import Sequence

from acp_server.agent.profiles.claude import CLAUDE
from acp_server.agent.profiles.codex import CODEX
from acp_server.agent.profiles.command import get_program_name
from acp_server.agent.profiles.copilot import COPILOT
from acp_server.agent.profiles.gemini import GEMINI
from acp_server.agent.profiles.kimi import KIMI
from acp_server.agent.profiles.opencode import OPENCODE
from acp_server.agent.profiles.profile import Profile
from acp_server.agent.profiles.qwen import QWEN
from acp_server.agent.profiles.vibe import VIBE

__all__ = ["PROFILES", "Profile", "find_profile", "find_profile_by_agent_info"]

PROFILES = {profile.name: profile for profile in (CLAUDE, CODEX, COPILOT, GEMINI, KIMI, OPENCODE, QWEN, VIBE)}

_PROFILES_BY_PROGRAM = {
    name: profile for profile in PROFILES.values() for name in (*profile.programs, *profile.packages)
}


def find_profile(command: Sequence[str], name: str | None = None) -> Profile:
    """Return the profile `name`, or the profile for `command` if `name` is None.

    Raises `ValueError` if `name` is unknown.
    """
    if name is None:
        program = get_program_name(command)
        return _PROFILES_BY_PROGRAM.get(program) or _create_generic_profile(program)
    if name not in PROFILES:
        raise ValueError(f"Unknown profile {name!r}. {_suggest_profile(name)}")
    return PROFILES[name]


def find_profile_by_agent_info(agent_info_name: object) -> Profile | None:
    """Return the profile that matches `agentInfo.name` in the `initialize` response, or None.

    The agent controls this value. Use the result to select protocol workarounds, never to grant access.
    """
    return next(
        (profile for profile in PROFILES.values() if agent_info_name in profile.agent_info_names), None
    )


def _create_generic_profile(program: str) -> Profile:
    # The name is used as a directory name, and must not collide with a built-in profile.
    name = re.sub(r"[^A-Za-z0-9._]+", "-", program).strip("-.")[:100] or "agent"
    # `program` may be a wrapper script for Qwen Code. These two fields have no effect on other agents.
    return Profile(
        f"other-{name}" if name in PROFILES else name,
        env_overrides=QWEN.env_overrides,
        has_write_marker=QWEN.has_write_marker,
    )


def _suggest_profile(unknown_name: str) -> str:
    import difflib

    if close_matches := difflib.get_close_matches(unknown_name.lower(), _PROFILES_BY_PROGRAM, n=1):
        return f"Did you mean {_PROFILES_BY_PROGRAM[close_matches[0]].name!r}?"
    return f"The profiles are {', '.join(PROFILES)}."
