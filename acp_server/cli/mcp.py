"""`acp-server mcp [DIR...]`."""

import gc
from collections.abc import Sequence

from acp_server.cli.arguments import CommandParser, parse_invocation
from acp_server.cli.startup import finish_startup, open_logs

_USAGE = "acp-server mcp [OPTION...] [DIR...]"
_DESCRIPTION = """\
Offers file tools to an MCP client on stdin and stdout, in place of @modelcontextprotocol/server-filesystem.
The tools can access each DIR. The default is the client's roots, or else the current directory."""


def main(arguments: Sequence[str]) -> int:
    gc.disable()  # until `finish_startup`
    parser = CommandParser("acp-server mcp", usage=_USAGE, description=_DESCRIPTION)
    parser.add_argument("workspace", nargs="*", action="extend", metavar="DIR", help="as --workspace")
    settings, command, _, _ = parse_invocation(parser, arguments, "mcp")
    if command:
        parser.error("mcp does not accept a command after --")
    open_logs(settings)

    from acp_server.lifetime import run_until_signalled
    from acp_server.mcp.server import serve_mcp
    from acp_server.protocol.channel import Channel

    async def serve() -> int:
        finish_startup()
        channel = Channel(0, 1)
        await serve_mcp(settings, channel=channel)
        return int(channel.writer.failed)

    return run_until_signalled(serve)
