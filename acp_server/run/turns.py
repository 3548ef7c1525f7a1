"""Runs one command as one session, split into turns when its changes pause, so that `undo` is incremental.

This module avoids anyio, whose import would add 10% to a short run.
"""

import asyncio
import contextlib
import logging
import os
import shlex
import time
from collections.abc import Sequence

from acp_server.agent.plugins import create_sessions
from acp_server.fs import FsError
from acp_server.run.job import ShellJob
from acp_server.run.notifier import RunNoticeQueue, StderrNotifier
from acp_server.session.session import Session
from acp_server.settings import Settings

CANNOT_RUN_STATUS = 125  # as with env and docker: an exit status that commands rarely use

_PAUSE_SECONDS = 10.0
_CHECK_SECONDS = 1.0


async def run_in_turns(
    job: ShellJob, command: Sequence[str], roots: Sequence[str], settings: Settings
) -> int:
    """Run `job`, and return its exit status."""
    notifier, notices = StderrNotifier(), RunNoticeQueue()
    logging.getLogger().handlers = [notifier]
    if job.process.has_exited:
        notifier.send_notice((await job.process.wait()).cause)
        job.process.close()
        return (
            job.process.missing_program_error.shell_status
            if job.process.missing_program_error
            else CANNOT_RUN_STATUS
        )
    sessions = create_sessions(job.process, settings)
    try:
        await sessions.start()
        if roots:
            session = sessions.create_session(
                {"cwd": roots[0], "additionalDirectories": list(roots[1:])}, notifier
            )
            session.notices = notices
            await session.open(sessions.plugins)
            sessions.add(f"run-{os.urandom(8).hex()}", session)
            status = await _run_job(job, session, notifier, shlex.join(command))
        else:  # a login, which an editor may start in the home directory
            notifier.start_buffering()
            status = (await job.run(asyncio.Lock())).shell_status
    except FsError as error:
        notifier.send_notice(error.message)
        status = CANNOT_RUN_STATUS
    finally:
        try:
            await job.aclose()
            await sessions.aclose()
            job.process.close()
        finally:
            notifier.send_notice(notices.pop_run_message())
            notifier.flush_notices()
    return status


async def _run_job(job: ShellJob, session: Session, notifier: StderrNotifier, title: str) -> int:
    await session.accept_prompt(title).start()
    notifier.start_buffering()
    has_ended = asyncio.Event()
    snapshot_lock = asyncio.Lock()  # Ctrl-Z during a snapshot would keep the store locked until `fg`
    async with asyncio.TaskGroup() as tasks:
        if session.settings.history:
            tasks.create_task(_split_turns_at_pauses(job, session, title, has_ended, snapshot_lock))
        process_exit = await job.run(snapshot_lock)
        has_ended.set()  # not a cancellation, since a split in progress must finish
    await job.aclose()
    if turn := session.turn:
        await turn.end("end_turn")
    notifier.send_notice(job.process.stop_reason or "")
    if session.settings.history:
        from acp_server.session.history.plugin import describe_session

        notifier.send_notice(await describe_session(session))
    return process_exit.shell_status or int(job.has_redirection_error)


async def _split_turns_at_pauses(
    job: ShellJob, session: Session, title: str, has_ended: asyncio.Event, snapshot_lock: asyncio.Lock
) -> None:
    from acp_server.session.history.plugin import get_history

    while (history := get_history(session)) and (turn := session.turn):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(has_ended.wait(), _CHECK_SECONDS)
        if has_ended.is_set():
            return
        async with snapshot_lock:
            changed_at = await asyncio.to_thread(history.poll_last_change)
            if changed_at is None or time.monotonic() - changed_at < _PAUSE_SECONDS:
                continue
            await turn.end("end_turn")
            try:
                await session.accept_prompt(title).start()
            except FsError as error:  # an error that would reject a prompt must terminate the command
                session.notifier.send_notice(f"The command was ended: {error.message}")
                job.process.terminate()
                return
