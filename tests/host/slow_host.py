"""A host with one plugin, which logs each checkpoint and blocks while a file of that name exists."""

import asyncio
import os
import sys

from acp_server.agent.bridge import Bridge
from acp_server.agent.process import AgentProcess
from acp_server.fs import FsError
from acp_server.host import serve_host
from acp_server.lifetime import run_until_signalled
from acp_server.protocol.channel import Channel
from acp_server.session.commands import Command
from acp_server.session.notifier import PermissionChoice, format_code
from acp_server.session.plugin import SessionPlugin
from acp_server.settings import Settings

OBJECT_IDS = {}


async def run_checkpoint(checkpoint, detail=""):
    with open("checkpoints", "a") as log:
        print(f"{checkpoint} {detail}".strip(), file=log)
    while os.path.exists(checkpoint):
        await asyncio.sleep(0.01)
    if os.path.exists(f"fail-{checkpoint}"):
        raise FsError("io_error", f"No {checkpoint}")


def log_event(event, *objects):
    """Append `event` to a second log, with ids that distinguish the sessions and turns in `objects`."""
    names = [str(OBJECT_IDS.setdefault(instance, len(OBJECT_IDS))) for instance in objects]
    with open("events", "a") as log:
        print(event, *names, file=log)


async def run_echo(session, arguments):
    session.notifier.send_notice(format_code(f"{arguments} {session.notifier.format_command('echo')}"))


class BlockingPlugin(SessionPlugin):
    commands = (Command("echo", "Say it back", run_echo, "text"),)

    async def open_session(self, session):
        await run_checkpoint("open")
        log_event("open", session)

    async def start_turn(self, turn):
        await run_checkpoint("start", turn.first_line)
        log_event("start", turn.session, turn)
        if turn.first_line == "tell":
            turn.append_to_prompt("from us")
        if turn.first_line == "ask":
            self.approval_task = asyncio.create_task(self.request_approval(turn))

    async def request_approval(self, turn):
        choice = await turn.session.notifier.request_choice(
            "May it?", [PermissionChoice("allow_once", "Yes")]
        )
        await run_checkpoint("chose", choice and choice.label)

    async def end_turn(self, turn):
        await run_checkpoint("end", " ".join([str(turn.stop_reason), *turn.reported_commands.values()]))
        log_event("end", turn.session, turn)

    def close_session(self, session):
        log_event("close", session)
        with open("checkpoints", "a") as log:
            print("close", file=log)


async def main():
    agent = AgentProcess(sys.argv[1:])
    agent.plugins.append(BlockingPlugin())
    settings = Settings(trusted=True, sandbox=False, history=False)
    return await serve_host(Bridge(agent, settings), Channel(0, 1))


sys.exit(run_until_signalled(main))
