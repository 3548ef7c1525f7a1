"""A turn: the interval from a prompt to its result, with the plugins' hooks before and after.

    STARTING   the plugins start; the prompt is held back
    RUNNING    the agent has the prompt
    ENDING     the plugins end and the notices are sent; the result is held back
    FINISHED

Every turn reaches FINISHED: after a result, a cancellation, a denied start or the agent's exit. A prompt that
arrives during an open turn joins it, since their file changes are indistinguishable, and the turn ends with
the last result. A prompt that arrives after a cancellation finishes that turn and starts a new one.
"""

import asyncio
import contextlib
import enum
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from acp_server.fs import FsError
from acp_server.protocol.jsonrpc import Message
from acp_server.session.editor_texts import EditorTexts
from acp_server.session.notices import Denial
from acp_server.session.notifier import format_code
from acp_server.session.plugin import SessionPlugin
from acp_server.session.tool_calls import ToolCall

if TYPE_CHECKING:
    from acp_server.session.session import Session

_MAX_REPORTED = 1000
_ROOT_CHECK_INTERVAL_SECONDS = 0.2
_MOVE_REMEDY = "Restart the agent with the directory's current path, or move the directory back."

log = logging.getLogger("acp_server")


class TurnPhase(enum.Enum):
    STARTING = enum.auto()
    RUNNING = enum.auto()
    ENDING = enum.auto()
    FINISHED = enum.auto()


class Turn:
    """Obtain from `Session.accept_prompt`. For each prompt, call `start` and then `end`."""

    def __init__(self, session: Session, prompt: str, previous: Turn | None) -> None:
        self.session = session
        self.first_line = prompt.lstrip().partition("\n")[0].rstrip()
        self.phase = TurnPhase.STARTING
        self.pending_prompt_count = 0  # the number of prompts without a result
        self.stop_reason: str | None = None  # set in ENDING; None after an error or the agent's exit
        self.root_move: str | None = None  # describes the move of a root during this turn
        self.hosts: dict[str, str] = {}  # the outcome for each "host:port" that the agent requested
        self.shown_files: set[str] = set()  # absolute paths of the changes that the editor has seen
        self.editor_texts = EditorTexts()
        # The agent's unverified reports of its tool calls, in order.
        self.reported_commands: dict[str, str] = {}  # by tool call id
        self.reported_files: dict[str, None] = {}
        self.failed_reads: dict[str, None] = {}
        # Called for each new command or file, with its key and its text.
        self.on_report: Callable[[Literal["commands", "files"], str, str], None] | None = None
        self._texts_for_agent: list[str] = []
        self._previous = previous  # a cancelled or ending turn that must finish before this one starts
        self._started_plugins: list[SessionPlugin] = []
        self._start_task: asyncio.Task[None] | None = None
        self._cancelled: asyncio.Future[None] = asyncio.Future()
        self._finished = asyncio.Event()
        self._root_check_timer: asyncio.TimerHandle | None = None

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled.done()

    @property
    def can_accept_prompts(self) -> bool:
        return self.phase in (TurnPhase.STARTING, TurnPhase.RUNNING) and not self.is_cancelled

    @property
    def denials(self) -> list[Denial]:
        """The denials since the previous turn ended."""
        return list(self.session.notices.denials.values())

    def queue_notice(self, markdown: str) -> None:
        """Add a paragraph to the end-of-turn notice."""
        self.session.notices.add_notice(markdown)

    def append_to_prompt(self, text: str) -> None:
        """Append `text` to the prompt, after the user's content blocks. Call during STARTING."""
        self._texts_for_agent.append(text)

    def pop_prompt_blocks(self) -> list[Message]:
        texts, self._texts_for_agent = self._texts_for_agent, []
        # In a resumed session, editors concatenate the blocks of a prompt without a separator.
        return [{"type": "text", "text": f"\n\n{text}"} for text in texts]

    def record_tool_call(self, call_id: str, tool_call: ToolCall) -> None:
        if tool_call.kind == "execute" and tool_call.command and len(self.reported_commands) < _MAX_REPORTED:
            if self.on_report and self.reported_commands.get(call_id) != tool_call.command:
                self.on_report("commands", call_id, tool_call.command)
            self.reported_commands[call_id] = tool_call.command
        if len(self.reported_files) < _MAX_REPORTED:
            for path in tool_call.edited_paths:
                if self.on_report and path not in self.reported_files:
                    self.on_report("files", path, path)
                self.reported_files[path] = None
            self.shown_files.update(tool_call.diffs)
        if tool_call.kind == "read" and tool_call.has_failed and len(self.failed_reads) < _MAX_REPORTED:
            self.failed_reads.update(dict.fromkeys(tool_call.locations))

    def cancel(self) -> None:
        """Mark the turn as cancelled. It lasts until `end`, since the agent may still be working."""
        if not self.is_cancelled:
            self._cancelled.set_result(None)
        self.session.notifier.cancel_choice_requests()

    async def start(self) -> bool:
        """Start the plugins, which may raise `FsError`.

        Return False if the turn was cancelled or closed first.
        """
        self._start_task = self._start_task or asyncio.create_task(self._start_plugins())
        await asyncio.wait([self._start_task, self._cancelled], return_when=asyncio.FIRST_COMPLETED)
        if not self.is_cancelled:
            self._start_task.result()
        return self.can_accept_prompts

    async def end(self, stop_reason: str | None) -> None:
        """Record the result of one prompt. If it was the last, the turn has finished when this returns."""
        self.pending_prompt_count -= 1
        if self.pending_prompt_count == 0 or self.phase is TurnPhase.ENDING:
            await self.finish(stop_reason)

    async def finish(self, stop_reason: str | None) -> None:
        """End the turn, even if prompts are pending."""
        if self.phase in (TurnPhase.ENDING, TurnPhase.FINISHED):
            await self._finished.wait()
            return
        if self.phase is TurnPhase.STARTING:
            self.cancel()
        self.phase, self.stop_reason = TurnPhase.ENDING, stop_reason
        try:
            self.session.notifier.cancel_choice_requests()
            self.session.reset_approvals()
            if self._start_task:
                with contextlib.suppress(Exception):  # `start` reports a failure
                    await self._start_task
            await self._finish_previous()
            self._report_root_move()
            await self._end_plugins()
            self.session.flush_notices()
        finally:
            self.phase = TurnPhase.FINISHED
            if self.session.turn is self:
                self.session.turn = None
            self._finished.set()

    async def _finish_previous(self) -> None:
        if self._previous:
            await self._previous.finish("cancelled")
            self._previous = None

    async def _start_plugins(self) -> None:
        await self._finish_previous()
        if move := self.session.find_root_move():
            raise FsError("io_error", f"{move}, so changes there could not be undone", _MOVE_REMEDY)
        for plugin in self.session.plugins:
            if self.is_cancelled:
                return
            await plugin.start_turn(self)
            self._started_plugins.append(plugin)
        if self.phase is TurnPhase.STARTING:
            self.phase = TurnPhase.RUNNING
            if self.session.settings.history:
                self._monitor_roots()

    def _monitor_roots(self) -> None:
        self.root_move = self.session.find_root_move()
        if self.root_move:
            self.session.stop_agent()
        else:
            self._root_check_timer = asyncio.get_running_loop().call_later(
                _ROOT_CHECK_INTERVAL_SECONDS, self._monitor_roots
            )

    def _report_root_move(self) -> None:
        if self._root_check_timer:
            self._root_check_timer.cancel()
        if self._started_plugins and (move := self.root_move or self.session.find_root_move()):
            self.root_move = move
            self.queue_notice(
                f"**The workspace moved during this turn, and the agent cannot continue.** "
                f"{format_code(move)}. "
                f"The history does not follow a move. {_MOVE_REMEDY}"
            )

    async def _end_plugins(self) -> None:
        """End every started plugin. A failure becomes a notice, so that the result still reaches the user."""
        while self._started_plugins:
            try:
                await self._started_plugins.pop().end_turn(self)
            except FsError as error:
                self.queue_notice(f"The turn did not end cleanly: {format_code(error.message)}")
            except Exception as error:
                log.exception("a turn did not end cleanly")
                self.queue_notice(
                    f"The turn did not end cleanly, through a bug of ours ({type(error).__name__})."
                )
