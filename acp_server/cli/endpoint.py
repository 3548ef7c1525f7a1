"""`acp-server [OPTION...]`."""

from collections.abc import Sequence

from acp_server.cli.arguments import CommandParser, parse_invocation
from acp_server.cli.startup import finish_startup, open_logs, open_recording


def run_endpoint(parser: CommandParser, arguments: Sequence[str]) -> int:
    settings = parse_invocation(parser, arguments, "endpoint").settings
    open_logs(settings)
    recording = open_recording(settings)

    from acp_server.endpoint import serve_endpoint
    from acp_server.lifetime import run_until_signalled
    from acp_server.protocol.channel import Channel

    async def serve() -> int:
        finish_startup()
        channel = Channel(0, 1)
        with recording(channel):
            await serve_endpoint(settings, channel=channel)
        return int(channel.writer.failed)

    return run_until_signalled(serve)
