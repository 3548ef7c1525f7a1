"""`/changes`, `/undo` and `/redo`."""

import argparse
import asyncio
import concurrent.futures
import functools
import shlex
from collections.abc import Callable
from typing import NoReturn

from acp_server.fs import FsError
from acp_server.fs.history import History
from acp_server.session.commands import Command
from acp_server.session.history import arguments, chat
from acp_server.session.notifier import format_code
from acp_server.session.session import Session

CommandReply = tuple[str, list[chat.ChatDiff]]

# The loop's default executor has few threads, and a first snapshot can occupy one for a minute.
_executor = concurrent.futures.ThreadPoolExecutor(32, "history")


def run_in_thread[T](function: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_executor, function)


def build_history_commands(get_history: Callable[[Session], History]) -> list[Command]:
    async def run_command(
        handler: Callable[[History, Session, str], CommandReply], session: Session, text: str
    ) -> None:
        try:
            reply_text, diffs = await run_in_thread(
                functools.partial(handler, get_history(session), session, text)
            )
        except FsError as error:
            reply_text, diffs = chat.format_error(error), []
        session.notifier.send_notice(reply_text)
        for diff in diffs:
            session.notifier.show_diff(*diff)
            await asyncio.sleep(0)

    undo_hint = "[turn] [--path PATH] [--dry-run] [--force]"
    return [
        Command(
            "changes",
            "Show what the last turn changed",
            functools.partial(run_command, _handle_changes),
            "[turn]",
        ),
        Command(
            "undo",
            "Revert the last turn's changes",
            functools.partial(run_command, _handle_undo),
            undo_hint,
        ),
        Command(
            "redo",
            "Reverse the last undo",
            functools.partial(run_command, _handle_redo),
            "[--dry-run] [--force]",
        ),
    ]


def _handle_changes(history: History, _: Session, text: str) -> CommandReply:
    with history.comparing(_parse_arguments(text, arguments.add_turn_argument).turn) as comparison:
        return chat.format_changes(comparison)


def _handle_undo(history: History, session: Session, text: str) -> CommandReply:
    options = _parse_arguments(text, arguments.add_undo_arguments)
    if options.turn is None and (choice_prompt := _check_ambiguous_turn(history, session)):
        return choice_prompt, []
    result = history.undo(
        options.turn, paths=options.path, force=options.force, dry_run=options.dry_run, session=session.id
    )
    return chat.format_undo_result(result, history.root, session.notifier.format_command), []


def _check_ambiguous_turn(history: History, session: Session) -> str | None:
    """Return a prompt to select a turn if another session has a newer turn than `session`, else None."""
    turns = [
        entry for entry in history.entries() if entry.kind == "turn" and entry.summary and not entry.undone
    ]
    session_turn = next((entry for entry in turns if entry.session == session.id), None)
    return (
        chat.format_turn_choice(session_turn, turns[0], session.notifier.format_command)
        if session_turn and session_turn is not turns[0]
        else None
    )


def _handle_redo(history: History, session: Session, text: str) -> CommandReply:
    options = _parse_arguments(text, arguments.add_redo_arguments)
    result = history.redo(force=options.force, dry_run=options.dry_run, session=session.id)
    return chat.format_undo_result(result, history.root, session.notifier.format_command), []


class _ChatCommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        usage = " ".join(self.format_usage().split()[1:])
        raise FsError(
            "parse_error",
            "Nothing was done",
            f"{format_code(message)}\n\nThis command takes {format_code(usage)}.",
        )


def _parse_arguments(
    text: str, add_arguments: Callable[[argparse.ArgumentParser], None]
) -> argparse.Namespace:
    parser = _ChatCommandParser("", add_help=False, allow_abbrev=False)
    add_arguments(parser)
    try:
        return parser.parse_args(shlex.split(text))
    except ValueError as error:
        parser.error(str(error))
