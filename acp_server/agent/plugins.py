"""Create an agent's session registry with its plugins."""

from acp_server.agent.process import AgentProcess
from acp_server.session.plugin import SessionPlugin
from acp_server.session.sessions import SessionRegistry
from acp_server.settings import Settings


def create_sessions(agent: AgentProcess, settings: Settings) -> SessionRegistry:
    """`agent` must be started. The history plugin is first, so that it ends last and records everything."""
    safeguards: list[SessionPlugin] = [*agent.plugins]
    if settings.history:
        from acp_server.session.history.plugin import HistoryPlugin  # loads SQLite and zstd

        sandbox_roots = agent.confinement.sandbox.grants.initial_roots if agent.confinement else []
        safeguards.insert(0, HistoryPlugin(settings, sandbox_roots))
    profile_name = agent.profile.name
    if agent.confinement:
        return SessionRegistry(
            settings,
            profile_name,
            safeguards,
            agent.confinement.build_session_settings,
            stop_agent=agent.terminate,
        )
    return SessionRegistry(settings, profile_name, safeguards, stop_agent=agent.terminate)
