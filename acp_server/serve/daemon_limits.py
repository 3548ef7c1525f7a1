"""The daemon's resource limits and timeouts."""

import attrs

_MIB = 1024 * 1024


@attrs.frozen(kw_only=True)
class DaemonLimits:
    workspaces: int = 64
    total_body_bytes: int = 32 * _MIB  # sum over all open requests, excluding the oldest
    body_stall_seconds: float = 30.0
    sessions_per_workspace: int = 32
    pending_prompts_per_session: int = 5  # including the running prompt
    prompt_bytes: int = 10 * _MIB
    prompt_blocks: int = 1024  # each block becomes an event
    subscribers_per_session: int = 64
    pending_permissions_per_session: int = 64
    early_update_bytes: int = 4 * _MIB  # updates that precede the response to session/new
    replay_events: int = 8000
    replay_bytes: int = 16 * _MIB
    subscriber_lag_bytes: int = 32 * _MIB
    total_event_bytes: int = 96 * _MIB  # sum over all sessions
    subscriber_stall_seconds: float = 5.0
    session_idle_seconds: float = 30 * 60.0
    agent_response_timeout_seconds: float = 60.0  # for all requests except session/prompt
