"""The lifecycle hooks that the history, the sandbox and the network proxy implement."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from acp_server.session.commands import Command

if TYPE_CHECKING:
    from acp_server.session.session import Session
    from acp_server.session.turn import Turn


class SessionPlugin:
    """A plugin that serves all sessions of one agent. Its hooks run on the event loop that routes messages.

    Plugins open and start in list order, and end and close in reverse order.
    """

    commands: Sequence[Command] = ()

    async def start(self) -> None:
        """Called once, when the event loop is running."""

    async def open_session(self, session: Session) -> None:
        """Called before the agent gets the request; `session.id` may be empty. Raise `FsError` to deny it."""

    async def start_turn(self, turn: Turn) -> None:
        """Called before the prompt is forwarded to the agent. Raise `FsError` to deny the prompt."""

    def record_approval(self, session: Session, reads: Collection[str], writes: Collection[str]) -> None:
        """Called when the user has approved `reads` and `writes`, before the agent is informed."""

    def is_hidden_from_agent(self, path: str) -> bool:
        """Return whether `path` is hidden from the agent's direct file system access."""
        return False

    async def end_turn(self, turn: Turn) -> None:
        """Called before the result is forwarded, however the turn ended, provided `start_turn` returned."""

    def close_session(self, session: Session) -> None:
        """Called after the last turn of `session`, provided `open_session` returned."""

    async def aclose(self) -> None:
        """Called once, after the agent has exited and its sessions are closed."""
