"""One session of an agent: its roots, the files it has read, its approvals and its current turn."""

import contextlib
from collections.abc import Callable, Sequence

from acp_server.fs import FileMemory, Workspace, is_within
from acp_server.fs.pinned_directory import PinnedDirectory
from acp_server.protocol.jsonrpc import Message
from acp_server.session.approvals import Approvals
from acp_server.session.notices import NoticeQueue
from acp_server.session.notifier import Notifier
from acp_server.session.plugin import SessionPlugin
from acp_server.session.tool_calls import ToolCall
from acp_server.session.turn import Turn
from acp_server.settings import Settings

_MAX_OPEN_TOOL_CALLS = 1024


class Session:
    """Create with `SessionRegistry.prepare`, then call `open`. Subagents share their parent's session."""

    def __init__(
        self, workspace: Workspace, settings: Settings, agent: str, notifier: Notifier, params: Message
    ) -> None:
        self.id = ""  # empty until the agent assigns it
        self.workspace = workspace
        self.roots = workspace.roots
        self.settings = settings
        self.agent = agent  # the name of the agent's profile
        self.notifier = notifier
        self.params = params  # the params of the opening request, such as `mcpServers`
        self.memory = FileMemory(refuse_once=settings.reads == "local")
        self.plugins: list[SessionPlugin] = []  # the plugins whose `open_session` succeeded
        self.is_closed = False
        self.approvals = Approvals()
        self.notices = NoticeQueue()
        self.turn: Turn | None = None  # the turn that is starting, running or ending
        self.stop_agent: Callable[[], None] = lambda: None
        self._open_tool_calls: dict[str, ToolCall] = {}
        self._pinned_roots: dict[str, PinnedDirectory] = {}

    async def open(self, plugins: Sequence[SessionPlugin]) -> None:
        """Open the session in each of `plugins`. Raises `FsError` if one denies it."""
        try:
            self._pin_roots()
            for plugin in plugins:
                await plugin.open_session(self)
                self.plugins.append(plugin)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        self.is_closed = True
        self.reset_approvals()
        if self.turn:
            await self.turn.finish("cancelled")
        while self.plugins:
            self.plugins.pop().close_session(self)
        while self._pinned_roots:
            self._pinned_roots.popitem()[1].close()

    def find_root_move(self) -> str | None:
        """Return a description of a moved root, or None.

        The agent's working directory follows a move, but the history does not. A deleted root does not count
        as moved: the history records the deletion, and undo restores it.
        """
        for root, pinned_root in list(self._pinned_roots.items()):
            if pinned_root.is_moved():
                if not pinned_root.is_deleted():
                    return pinned_root.describe_move()
                self._pinned_roots.pop(root).close()
        if not self.is_closed:
            self._pin_roots()
        return None

    def _pin_roots(self) -> None:
        """A nested root is skipped, since the outer root's history records its move."""
        for root in set(self.roots) - self._pinned_roots.keys() if self.settings.history else ():
            if not any(root != other_root and is_within(root, other_root) for other_root in self.roots):
                with contextlib.suppress(OSError):
                    self._pinned_roots[root] = PinnedDirectory(root)

    def accept_prompt(self, text: str) -> Turn:
        """Add the prompt `text` to the current turn if it accepts prompts, or else to a new one.

        Return the turn.
        """
        if self.turn is None or not self.turn.can_accept_prompts:
            self.turn = Turn(self, text, previous=self.turn)
        self.turn.pending_prompt_count += 1
        return self.turn

    def cancel(self) -> None:
        self.reset_approvals()
        if self.turn:
            self.turn.cancel()

    def reset_approvals(self) -> None:
        """Discard all approvals. Pending permission requests can then no longer grant any."""
        self.approvals = Approvals()
        self._open_tool_calls.clear()

    def queue_notice(self, markdown: str) -> None:
        """Queue a notice for the end of this or the next turn: some editors drop messages between turns."""
        self.notices.add_notice(markdown)

    def flush_notices(self) -> None:
        if message := self.notices.pop_message():
            self.notifier.send_notice(message)

    def record_tool_call(self, update: Message) -> ToolCall:
        """Merge `update` into its tool call and return it: a permission request may carry only the id."""
        call_id = str(update.get("toolCallId"))
        tool_call = self._open_tool_calls.pop(call_id, ToolCall()).merge_update(update, self.workspace.root)
        if update.get("status") not in ("completed", "failed"):
            self._open_tool_calls[call_id] = tool_call
            if len(self._open_tool_calls) > _MAX_OPEN_TOOL_CALLS:
                del self._open_tool_calls[next(iter(self._open_tool_calls))]
        if self.turn:
            self.turn.record_tool_call(call_id, tool_call)
        return tool_call
