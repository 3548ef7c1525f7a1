"""The built-in slash commands, merged with the agent's."""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from acp_server.protocol.jsonrpc import Message

if TYPE_CHECKING:
    from acp_server.session.session import Session

_PREFIX = "acp-"
_INVOCATION = re.compile(r"\s*/(\S+)(.*)", re.DOTALL)


class Command(NamedTuple):
    """A built-in slash command, which starts no turn and is not forwarded to the agent.

    `run` receives the session and the text after the name, and sends its output through `session.voice`. If
    it raises `FsError`, the error is shown to the user.
    """

    name: str
    description: str
    run: Callable[[Session, str], Awaitable[None]]
    hint: str | None = None  # describes the arguments


class CommandList:
    """The commands of one session. On a name collision, the built-in command gets `_PREFIX`."""

    def __init__(self, builtin_commands: Iterable[Command]) -> None:
        self.agent_commands: list[Message] = []  # the agent's most recently advertised commands
        self.builtin_commands = {command.name: command for command in builtin_commands}

    def get_exposed_name(self, name: str) -> str:
        return _PREFIX + name if any(entry.get("name") == name for entry in self.agent_commands) else name

    def list_available(self) -> list[Message]:
        """Return the agent's commands and the built-in ones as `availableCommands` entries."""
        builtin_entries = [
            {"name": self.get_exposed_name(name), "description": command.description}
            | ({"input": {"hint": command.hint}} if command.hint else {})
            for name, command in self.builtin_commands.items()
        ]
        return [
            entry for entry in self.agent_commands if not self._find_builtin(entry.get("name"))
        ] + builtin_entries

    def parse_invocation(self, text: str) -> tuple[Command, str] | None:
        """Return the built-in command that `text` starts with and its arguments, or None."""
        invocation = _INVOCATION.match(text)
        command = invocation and self._find_builtin(invocation[1])
        return (command, invocation[2].strip()) if invocation and command else None

    def _find_builtin(self, exposed_name: object) -> Command | None:
        for name, command in self.builtin_commands.items():
            if exposed_name in (_PREFIX + name, self.get_exposed_name(name)):
                return command
        return None
