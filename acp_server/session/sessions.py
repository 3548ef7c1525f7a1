"""The registry of an agent's sessions by id, and the validation of their roots."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from acp_server.directories import contains_home
from acp_server.fs import FileMemory, FsError, is_within, quote
from acp_server.fs.memory import FileMemoryCache
from acp_server.protocol.jsonrpc import Message
from acp_server.session.notifier import Notifier
from acp_server.session.plugin import SessionPlugin
from acp_server.session.session import Session
from acp_server.settings import Settings

ID_ASSIGNING_METHODS = ("session/new", "session/fork")  # the agent's response assigns the session id
OPENING_METHODS = (*ID_ASSIGNING_METHODS, "session/load", "session/resume")

_MAX_SUBAGENTS = 1024  # beyond this, the oldest subagent is evicted


def get_requested_roots(params: Message) -> list[Any]:
    """Return the roots in `params`: `cwd`, whose type is not validated, then `additionalDirectories`."""
    additional = params.get("additionalDirectories")
    return [
        params.get("cwd"),
        *(root for root in (additional if type(additional) is list else ()) if type(root) is str),
    ]


class Subagent(NamedTuple):
    """Shares its parent's session, whatever roots it claims, but has a separate `FileMemory`."""

    session: Session
    memory: FileMemory


class SessionRegistry:
    def __init__(
        self,
        settings: Settings,
        agent: str,
        plugins: Sequence[SessionPlugin],
        get_session_settings: Callable[[Settings, Sequence[str]], Settings] = lambda settings, roots: (
            settings
        ),
        *,
        stop_agent: Callable[[], None] = lambda: None,
    ) -> None:
        """`get_session_settings` derives a session's settings from `settings` and its resolved roots."""
        self._get_session_settings, self._stop_agent = get_session_settings, stop_agent
        self.plugins = plugins
        self.settings = settings
        self._agent = agent
        self._workspaces = list(map(os.path.realpath, settings.workspaces))  # from --workspace
        self._open_sessions: dict[str, Session] = {}
        self._subagents: dict[str, Subagent] = {}
        self._closed_memories = FileMemoryCache(settings.reads == "local")  # a closed session can be resumed

    def find_session(self, session_id: object) -> Session | None:
        if type(session_id) is not str:
            return None
        subagent = self._subagents.get(session_id)
        return subagent.session if subagent else self._open_sessions.get(session_id)

    def get_memory(self, session_id: str) -> FileMemory:
        """Return the `FileMemory` of the session or subagent `session_id`."""
        subagent = self._subagents.get(session_id)
        return subagent.memory if subagent else self._open_sessions[session_id].memory

    def list_memories(self) -> list[FileMemory]:
        """Return the `FileMemory` of every session, open or closed, and of every subagent."""
        owners: list[Session | Subagent] = [*self._open_sessions.values(), *self._subagents.values()]
        return [*(owner.memory for owner in owners), *self._closed_memories]

    def create_session(self, params: Message, notifier: Notifier, *, is_fork: bool = False) -> Session:
        """Create an unopened session with the roots in `params`. Raises `FsError`."""
        roots = self.validate_roots(params)
        settings = self._get_session_settings(self.settings, list(map(os.path.realpath, roots)))
        session = Session(settings.open_workspace(*roots), settings, self._agent, notifier, params)
        session.stop_agent = self._stop_agent
        if type(session_id := params.get("sessionId")) is str:
            previous_memory = (
                self.get_memory(session_id)
                if self.find_session(session_id)
                else self._closed_memories.get_or_create(session_id)
            )
            session.memory = previous_memory.copy() if is_fork else previous_memory
        return session

    def validate_roots(self, params: Message) -> list[str]:
        """Return the roots of a session opened with `params`. Raises `FsError` if one is not allowed."""
        roots = get_requested_roots(params)
        if not all(isinstance(root, str) and root.startswith("/") for root in roots):
            raise FsError("parse_error", "A session's cwd and additionalDirectories are absolute paths")
        workspace = self.settings.open_workspace(*roots)
        for root in workspace.roots:
            self._require_in_workspaces(root)
            self._require_not_home(root)
            self._require_configured(root)
        if self.settings.sandbox and len(self._workspaces) > 1:
            # Zed sends only the first directory of a window, and the sandbox exposes all of them anyway.
            roots += [directory for directory in self._workspaces if directory not in workspace.roots]
        return roots

    def add(self, session_id: str, session: Session) -> Session | None:
        """Register `session`. Return the previous session with `session_id`, which the caller must close."""
        replaced = self.remove(session_id)
        session.id = session_id
        self._open_sessions[session_id] = session
        return replaced

    def remove(self, session_id: str, *, permanently: bool = False) -> Session | None:
        """Revoke the access of a session and its subagents. Return the session, which the caller must close.

        Its `FileMemory` is retained for a resume, unless `permanently` is true.
        """
        self._subagents.pop(session_id, None)
        session = self._open_sessions.pop(session_id, None)
        if permanently:
            self._closed_memories.remove(session_id)
        elif session:
            self._closed_memories.put(session_id, session.memory)
        self._subagents = {
            subagent_id: subagent
            for subagent_id, subagent in self._subagents.items()
            if subagent.session is not session
        }
        return session

    def add_subagent(self, parent_id: object, subagent_id: object) -> None:
        """Ignore a `subagent_id` that is in use, or an agent could reassign it to other roots."""
        parent = self.find_session(parent_id)
        if parent and type(subagent_id) is str and not self.find_session(subagent_id):
            self._subagents[subagent_id] = Subagent(parent, self.get_memory(str(parent_id)).copy())
            if len(self._subagents) > _MAX_SUBAGENTS:
                del self._subagents[next(iter(self._subagents))]

    async def start(self) -> None:
        for plugin in self.plugins:
            await plugin.start()

    async def aclose(self) -> None:
        """Close every session, then the plugins. Call after the agent has exited."""
        self._subagents.clear()
        while self._open_sessions:
            await self._open_sessions.popitem()[1].close()
        for plugin in reversed(self.plugins):
            await plugin.aclose()

    def _require_in_workspaces(self, root: str) -> None:
        if self._workspaces and not any(is_within(root, directory) for directory in self._workspaces):
            allowed_roots = ", ".join(map(quote, self._workspaces))
            raise FsError(
                "path_outside_workspace",
                f"A session cannot open {quote(root)}: acp-server was started for {allowed_roots}",
                "Start it there, or add that directory with --workspace.",
            )

    def _require_not_home(self, root: str) -> None:
        """Deny a `root` that contains the home directory.

        An editor sends that as `cwd` if no project is open.
        """
        if contains_home(root) and root not in self._workspaces:
            raise FsError(
                "path_outside_workspace",
                f"A session cannot open {quote(root)}, which holds all of your home folder",
                f"Open a project directory, or allow this one with --workspace {quote(root)}.",
            )

    def _require_configured(self, root: str) -> None:
        """Deny a `root` whose config table is inactive: it cannot be applied to an agent that is running."""
        if self.settings.config and self.settings.config.has_inactive_table(root):
            raise FsError(
                "permission_denied",
                f"{self.settings.config.path} has options for {quote(root)} that are not in force",
                "Start acp-server in that folder, or name it with --workspace.",
            )
