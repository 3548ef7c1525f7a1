"""The session plugin that updates the sandbox for sessions and turns, and notifies the user."""

import asyncio
import concurrent.futures
import logging
import os
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from acp_server.fs.errors import FsError
from acp_server.fs.paths import is_valid_path
from acp_server.fs.shell import quote_shell_word
from acp_server.protocol.jsonrpc import Message, filter_objects
from acp_server.sandbox.errors import SandboxError
from acp_server.sandbox.lifecycle import Sandbox
from acp_server.sandbox.plan import find_mount_point, is_in_directory, is_visible
from acp_server.session.notices import Denial
from acp_server.session.notifier import format_code
from acp_server.session.plugin import SessionPlugin
from acp_server.session.sessions import get_requested_roots

if TYPE_CHECKING:
    from acp_server.session.session import Session
    from acp_server.session.turn import Turn


_MAX_LISTED_NAMES = 5

log = logging.getLogger("acp_server")

# The loop's default executor is too small: each of the daemon's workspaces may be in a long scan.
_executor = concurrent.futures.ThreadPoolExecutor(32, "sandbox")


class SandboxPlugin(SessionPlugin):
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._reported_paths: dict[Session, set[str]] = {}  # the hidden paths reported to each open session
        self._approved_reads: dict[Session, set[str]] = {}
        self._agent_notices: dict[Session, list[str]] = {}
        self._pending_notices: list[str] = []

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._sandbox.set_notice_listener(
            lambda text: loop.call_soon_threadsafe(self._broadcast_notice, text)
        )

    async def open_session(self, session: Session) -> None:
        given_paths = [path for path in get_requested_roots(session.params) if type(path) is str]
        commands = _parse_mcp_commands(session.params)
        try:
            await _run_in_thread(self._sandbox.open_roots, session, session.roots, given_paths, commands)
        except BaseException:
            self._close_roots(session)
            raise
        self._reported_paths[session] = set()
        while self._pending_notices:
            session.notifier.send_notice(self._pending_notices.pop(0))
        if notice := self._format_hidden_notice(session):
            session.notifier.send_notice(notice)

    async def start_turn(self, turn: Turn) -> None:
        await _run_in_thread(self._sandbox.refresh)
        self._sandbox.authorship.start_turn()
        for text in self._agent_notices.pop(turn.session, ()):
            turn.append_to_prompt(f"acp-server told the user after your last turn: {text}")
        if notice := self._format_hidden_notice(turn.session):
            turn.queue_notice(notice)

    def record_approval(self, session: Session, reads: Collection[str], writes: Collection[str]) -> None:
        """Some agents check the path on disk before they send the request."""
        self._approved_reads.setdefault(session, set()).update(reads)
        self._apply_read_grants()
        for path in writes:
            self._sandbox.create_parent_directory(path)

    def is_hidden_from_agent(self, path: str) -> bool:
        return not is_visible(path, self._sandbox.plan)

    async def end_turn(self, turn: Turn) -> None:
        self._sandbox.authorship.end_turn()
        self._explain_failed_reads(turn)
        self._revoke_read_grants(turn.session)
        if stray_paths := await _run_in_thread(self._sandbox.finish_turn):
            home = self._sandbox.home
            names = _format_names([f"~{path.removeprefix(home.real_home)}" for path in stray_paths])
            turn.queue_notice(
                f"The agent wrote {names} in its private home, not in yours. "
                f"That home is {format_code(f'{home.directory}/home')}."
            )

    def close_session(self, session: Session) -> None:
        del self._reported_paths[session]
        self._agent_notices.pop(session, None)
        self._revoke_read_grants(session)
        self._close_roots(session)

    async def aclose(self) -> None:
        self._sandbox.set_notice_listener(None)
        for text in self._pending_notices:
            log.warning("%s", text)

    def _explain_failed_reads(self, turn: Turn) -> None:
        """Report reads that failed because of the sandbox.

        The agent would only say that the file is missing.
        """
        plan, notices = self._sandbox.plan, turn.session.notices
        for path in turn.failed_reads:
            real_path = os.path.realpath(path)
            is_unmounted = find_mount_point(real_path, plan) in (None, self._sandbox.home.real_home)
            if is_unmounted and not is_visible(real_path, plan) and os.path.isfile(real_path):
                option = format_code(f"--allow-read {quote_shell_word(real_path)}", truncate=False)
                denial = Denial(f"reading {format_code(path)}: it is outside the workspace", option)
                # Replaces the denial of a request for this file.
                notices.add_denial(denial, key=("reading", path))

    def _close_roots(self, session: Session) -> None:
        asyncio.get_running_loop().run_in_executor(None, self._sandbox.close_roots, session)

    def _revoke_read_grants(self, session: Session) -> None:
        if self._approved_reads.pop(session, None):
            self._apply_read_grants()

    def _apply_read_grants(self) -> None:
        self._sandbox.grant_temporary_read(
            [path for paths in self._approved_reads.values() for path in paths]
        )

    def _broadcast_notice(self, text: str) -> None:
        if not self._reported_paths:
            self._pending_notices.append(text)
        for session in self._reported_paths:
            session.queue_notice(text)
            if session.turn:  # one of the agent's changes was reverted
                self._agent_notices.setdefault(session, []).append(text)

    def _format_hidden_notice(self, session: Session) -> str | None:
        granted_paths = (*session.roots, *self._sandbox.grants.allowed)
        reported_paths = self._reported_paths.get(session, set())
        hidden = [
            path
            for path, mount in sorted(self._sandbox.plan.items())
            if mount.is_hidden_by_rule and path not in reported_paths
            if any(is_in_directory(path, granted_path) for granted_path in granted_paths)
            and os.path.lexists(path)
        ]
        if not hidden:
            return None
        reported_paths.update(hidden)
        root_prefix = f"{session.roots[0]}/"
        names = [path.removeprefix(root_prefix) for path in hidden]
        remedy = format_code(self._sandbox.format_unhide_options(hidden[0]), truncate=False)
        advice = f"To uncover {'it' if len(names) == 1 else 'the first'}, start acp-server with {remedy}"
        return f"Hidden from the agent: {_format_names(names)}. {advice}"


async def _run_in_thread[T](function: Callable[..., T], *arguments: Any) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(_executor, function, *arguments)
    except SandboxError as error:
        raise FsError("io_error", error.cause, f"{error.remedy}.") from None


def _parse_mcp_commands(params: Message) -> list[list[str]]:
    """Return the command lines of the editor's MCP servers, which the agent will start."""
    servers = [
        server for server in filter_objects(params.get("mcpServers")) if type(server.get("args", [])) is list
    ]
    commands = [[server.get("command"), *server.get("args", [])] for server in servers]
    return [
        [argument for argument in command if type(argument) is str and is_valid_path(argument)]
        for command in commands
        if type(command[0]) is str and is_valid_path(command[0])
    ]


def _format_names(names: list[str]) -> str:
    suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(map(format_code, names[:_MAX_LISTED_NAMES])) + suffix
