"""`acp-server` without a subcommand: runs the host if an agent is given, or else the endpoint."""

import gc
from collections.abc import Sequence

from acp_server import __version__
from acp_server.cli.arguments import CommandParser

_USAGE = """\
acp-server [OPTION...] -- AGENT [ARG...]    proxy between an editor and its agent
       acp-server run [OPTION...] -- COMMAND...    confine and record any command, in a terminal
       acp-server allow [HOST...]                  add a host to this directory's allowlist
       acp-server [OPTION...]                      answer fs/* requests on stdin and stdout
       acp-server serve [OPTION...] [-- AGENT...]  serve files, and sessions, over HTTP
       acp-server mcp [OPTION...] [DIR...]         offer file tools to an MCP client
       acp-server history [TURN], diff [TURN]      see what each turn changed in this workspace
       acp-server undo [TURN], redo                revert a turn, or reapply it
       acp-server doctor [OPTION...] [-- AGENT...] try the sandbox, and show what an agent gets
       acp-server replay [FILE...] [-- COMMAND]    check a program against transcripts
       acp-server log FILE                         summarize an audit log"""

_DESCRIPTION = """\
Lets a coding agent work in its workspace and nowhere else, shows what it did, and can undo it.
Editors talk to it by the Agent Client Protocol. Each command has its own --help."""

_EXAMPLES = """\
examples:
  In an editor's settings, in place of "gemini --acp":
    acp-server -- gemini --acp

  Read a file in the current directory:
    echo '{"jsonrpc":"2.0","id":1,"method":"fs/read_text_file",
           "params":{"sessionId":"s","path":"README.md"}}' | tr -d '\\n' | acp-server"""


def main(arguments: Sequence[str]) -> int:
    gc.disable()  # until `finish_startup`
    parser = CommandParser("acp-server", usage=_USAGE, description=_DESCRIPTION, epilog=_EXAMPLES)
    parser.add_argument("--version", action="version", version=f"acp-server {__version__}")
    if "--" in arguments[:-1]:
        from acp_server.cli.host import run_host

        return run_host(parser, arguments)
    from acp_server.cli.endpoint import run_endpoint

    return run_endpoint(parser, arguments)
