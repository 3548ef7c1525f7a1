"""`acp-server [OPTION...] -- AGENT`."""

import os
import sys
from collections.abc import Sequence

from acp_server.agent.process import AgentProcess
from acp_server.cli.arguments import CommandParser, UsageError, parse_invocation
from acp_server.cli.startup import finish_startup, open_logs, open_recording
from acp_server.options import SettingsError


def run_host(parser: CommandParser, arguments: Sequence[str]) -> int:
    try:
        settings, command, *_ = parse_invocation(parser, arguments, "host")
        if os.isatty(0):  # to log in, an editor reruns the agent's command in a terminal
            from acp_server.cli.run import run_command

            return run_command(command, settings)
        # Create the logs first, since the sandbox can mask only files that exist.
        open_logs(settings)
        recording = open_recording(settings)
    except (UsageError, SettingsError) as error:
        return _report_startup_error(f"acp-server: {error}")

    agent = AgentProcess(command).start(settings)  # starts concurrently with the slow imports

    from acp_server.agent.bridge import Bridge
    from acp_server.host import serve_host
    from acp_server.lifetime import run_until_signalled
    from acp_server.protocol.channel import Channel

    async def serve() -> int:
        finish_startup()
        bridge, editor = Bridge(agent, settings), Channel(0, 1)
        with recording(bridge.channel, editor, bridge.sessions):
            return await serve_host(bridge, editor)

    return run_until_signalled(serve)


def _report_startup_error(message: str) -> int:
    """Print `message`, and also send it as the response to `initialize`: editors do not show stderr."""
    print(message, file=sys.stderr, flush=True)
    if not os.isatty(0):
        from acp_server.host import reject_first_request
        from acp_server.lifetime import run_until_signalled

        run_until_signalled(lambda: reject_first_request(message))
    return 2
