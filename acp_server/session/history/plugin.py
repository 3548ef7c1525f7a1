"""Takes a snapshot before and after each turn, and notifies the user and the agent of the changes."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Collection, Sequence

from acp_server.fs import FsError
from acp_server.fs.history import History, HistoryEntry, OpenTurn, TurnReport
from acp_server.fs.history.descriptions import format_count
from acp_server.session.history import chat
from acp_server.session.history.commands import build_history_commands, run_in_thread
from acp_server.session.history.coverage import Coverage, compute_coverage
from acp_server.session.notifier import format_code
from acp_server.session.plugin import SessionPlugin
from acp_server.session.session import Session
from acp_server.session.turn import Turn
from acp_server.settings import Settings

_POLL_SECONDS = 0.1
_FIRST_PROGRESS_SECONDS = 1.0


class _SharedHistory:
    """The history that sessions with the same roots share. Its first snapshot starts immediately."""

    def __init__(self, session: Session, coverage: Coverage) -> None:
        settings = session.settings
        self.history = History(
            *coverage.roots,
            monitored_paths=coverage.monitored_paths,
            rules=settings.path_rules,
            record_hidden=not settings.sandbox,
            audit=settings.audit_trail,
            # A terminal has few turns, so file watches cost more than scans.
            watch_files=session.notifier.is_chat,
        )
        self.file_count = 0
        self.first_snapshot = run_in_thread(lambda: self._prepare(session.notifier.is_chat))

    def update_progress(self, file_count: int) -> None:
        self.file_count = file_count

    def _prepare(self, is_chat: bool) -> None:
        with contextlib.suppress(FsError):  # the first turn hits the same error, and reports it
            if is_chat:
                self.history.prepare(self.update_progress)
            else:  # a terminal's first turn begins immediately, and takes the snapshot
                self.history.remove_abandoned()


@dataclasses.dataclass
class _SessionState:
    shared: _SharedHistory
    opened_at: float = dataclasses.field(default_factory=time.time)
    turn: OpenTurn | None = None
    first_turn: int = 0
    agent_notices: list[str] = dataclasses.field(default_factory=list)
    last_failure: str | None = None
    # Only in a terminal, where the command keeps running between turns.
    previous_turn: HistoryEntry | None = None


class HistoryPlugin(SessionPlugin):
    def __init__(self, settings: Settings, sandbox_roots: Sequence[str] = ()) -> None:
        """`sandbox_roots` are writable in every session. A session's own settings add the agent's state."""
        workspaces = [*map(os.path.realpath, settings.workspaces), *sandbox_roots]
        self._workspaces = workspaces if settings.trusted else []
        self._allow_write = [root.path for root in settings.allow_write]
        self.states: dict[Session, _SessionState] = {}
        self.commands = build_history_commands(lambda session: self.states[session].shared.history)
        self._closing: set[asyncio.Future[None]] = set()

    async def open_session(self, session: Session) -> None:
        shared = next(
            (state.shared for other, state in self.states.items() if other.roots == session.roots), None
        )
        coverage = compute_coverage(session.roots, self._workspaces, self._allow_write)
        self.states[session] = state = _SessionState(shared or _SharedHistory(session, coverage))
        for root in state.shared.history.unrecorded_roots:
            if root != session.roots[0]:
                session.notifier.send_notice(
                    f"{format_code(root)} is never recorded, so changes there cannot be undone."
                )

    async def start_turn(self, turn: Turn) -> None:
        session, state = turn.session, self.states[turn.session]
        await _wait_with_progress(state.shared.first_snapshot, state.shared, turn, is_cancellable=True)
        if turn.is_cancelled:
            return
        begin_future = run_in_thread(lambda: _begin_turn(state, turn))
        await _wait_with_progress(begin_future, state.shared, turn, is_cancellable=False)
        state.turn = begin_future.result()
        state.first_turn = state.first_turn or state.turn.entry.number
        turn.on_report = state.turn.record_report
        for text in state.agent_notices:
            turn.append_to_prompt(text)
        failure = chat.format_error(state.turn.failure) if state.turn.failure else None
        # In a terminal, where one run is split into many turns, report each error only once.
        if failure and (session.notifier.is_chat or failure != state.last_failure):
            session.notifier.send_notice(f"**This turn is not recorded, and cannot be undone.** {failure}")
        state.last_failure = failure

    def record_approval(self, session: Session, reads: Collection[str], writes: Collection[str]) -> None:
        if (state := self.states.get(session)) and (open_turn := state.turn):
            for path in writes:
                open_turn.track_outside_write(path)

    async def end_turn(self, turn: Turn) -> None:
        session, state = turn.session, self.states[turn.session]
        open_turn, state.turn = state.turn, None
        if open_turn is None:
            return
        turn.on_report = None
        if turn.root_move:  # the path names another directory, so the next snapshot ends the turn
            if open_turn.lock:
                open_turn.lock.release()
            return
        # An agent that treats the prompt as one of its slash commands may ignore the block that follows it.
        if turn.stop_reason not in (None, "cancelled") and not turn.first_line.startswith("/"):
            state.agent_notices.clear()
        history, turn_report, displayed_paths = (
            state.shared.history,
            _build_turn_report(turn),
            list(turn.shown_files),
        )
        try:
            entry = await run_in_thread(
                lambda: history.end(open_turn, turn_report, turn.editor_texts.overwritten_texts)
            )
        except FsError as error:
            turn.queue_notice(
                "**The end of this turn is not recorded**, so it cannot be undone yet. "
                f"{chat.format_error(error)}"
            )
            return
        state.previous_turn = None if session.notifier.is_chat else entry
        if entry.summary and session.notifier.is_chat:
            for notice in await run_in_thread(
                lambda: _build_notices(history, entry, displayed_paths, session)
            ):
                turn.queue_notice(notice)

    def close_session(self, session: Session) -> None:
        shared = self.states.pop(session).shared
        if not any(state.shared is shared for state in self.states.values()):
            self._closing.add(closing := run_in_thread(shared.history.close))
            closing.add_done_callback(self._closing.discard)

    async def aclose(self) -> None:
        for session in list(self.states):  # sessions whose creation the agent never responded to
            self.close_session(session)
        await asyncio.gather(*self._closing)


def get_history(session: Session) -> History | None:
    state = _get_session_state(session)
    return state.shared.history if state else None


async def describe_session(session: Session) -> str:
    """Return a Markdown summary of all changes in `session`, or "" if it has none or is closed."""
    state = _get_session_state(session)
    if not state or not state.first_turn:
        return ""

    def build_summary() -> str:
        if not (turns := state.shared.history.list_changing_turns(session.id, first=state.first_turn)):
            return ""
        with state.shared.history.comparing(turns[-1], since=turns[0]) as comparison:
            return chat.format_session_summary(comparison, len(turns), session.notifier.format_command)

    try:
        return await run_in_thread(build_summary)
    except FsError as error:
        return chat.format_error(error)


def _get_session_state(session: Session) -> _SessionState | None:
    history_plugins = (plugin for plugin in session.plugins if isinstance(plugin, HistoryPlugin))
    return next((plugin.states[session] for plugin in history_plugins), None)


def _begin_turn(state: _SessionState, turn: Turn) -> OpenTurn:
    history, session = state.shared.history, turn.session
    after, state.previous_turn = state.previous_turn, None
    open_turn = history.begin(
        agent=session.agent,
        session=session.id,
        prompt=turn.first_line,
        progress=state.shared.update_progress,
        in_terminal=not session.notifier.is_chat,
        after=after,
    )
    with contextlib.suppress(FsError):  # an unreadable store has also failed `begin`, which is reported
        for entry in history.list_undos_before(open_turn, since=state.opened_at):
            with history.comparing(entry.number) as comparison:
                state.agent_notices += filter(None, [chat.format_agent_notice(comparison)])
    return open_turn


async def _wait_with_progress[T](
    future: asyncio.Future[T], shared: _SharedHistory, turn: Turn, *, is_cancellable: bool
) -> None:
    started, next_notice_seconds = time.monotonic(), _FIRST_PROGRESS_SECONDS
    while not future.done() and not (is_cancellable and turn.is_cancelled):
        await asyncio.wait([future], timeout=_POLL_SECONDS)
        if not future.done() and not turn.is_cancelled and time.monotonic() - started > next_notice_seconds:
            next_notice_seconds = next_notice_seconds * 2 + 3
            file_count_text = format_count(shared.file_count, "file")
            turn.session.notifier.send_notice(
                f"Recording the workspace, so that this turn can be undone: {file_count_text} so far."
            )


def _build_turn_report(turn: Turn) -> TurnReport:
    return TurnReport(
        denials=[denial.description for denial in turn.denials],
        hosts_reached=[host for host, result in turn.hosts.items() if result == "reached"],
        hosts_denied=[host for host, result in turn.hosts.items() if result == "refused"],
        commands=list(turn.reported_commands.values()),
        files=list(turn.reported_files),
    )


def _build_notices(
    history: History, entry: HistoryEntry, displayed_paths: list[str], session: Session
) -> list[str]:
    with history.comparing(entry.number) as comparison:
        return chat.build_turn_notices(comparison, displayed_paths, session.notifier.format_command)
