"""`acp-server serve`: bind the listening socket, and run the HTTP app on uvicorn."""

import os
import secrets
import signal
import socket
from collections.abc import Sequence

import anyio

from acp_server.agent.supervisor_client import TOKEN_VARIABLE
from acp_server.cli.arguments import CommandParser, UsageError, parse_invocation
from acp_server.cli.startup import finish_startup, open_logs
from acp_server.lifetime import get_termination_signals
from acp_server.serve.access import HttpAccess
from acp_server.serve.app import App
from acp_server.serve.responses import ApiError
from acp_server.serve.server import HttpServer
from acp_server.settings import HttpSettings

_USAGE = "acp-server serve [OPTION...] [-- AGENT [ARG...]]"
_DESCRIPTION = """\
Serves the workspace's files over HTTP. With an AGENT, also its sessions, events and permission votes.
Clients send "Authorization: Bearer TOKEN"."""
_TCP_USER_TIMEOUT_MILLISECONDS = 60_000


def main(arguments: Sequence[str]) -> int:
    parser = CommandParser("acp-server serve", usage=_USAGE, description=_DESCRIPTION)
    settings, command, option_values, _ = parse_invocation(parser, arguments, "serve")
    options = HttpSettings.from_options("serve", option_values)
    open_logs(settings)
    finish_startup()
    if not options.auth and options.token is not None:
        raise UsageError("--no-auth and --token contradict each other")
    configured_token = options.token if options.token is not None else os.environ.get(TOKEN_VARIABLE) or None
    token = (
        None if not options.auth else secrets.token_hex(24) if configured_token is None else configured_token
    )
    try:
        family, _, _, _, address = socket.getaddrinfo(
            options.hostname, options.port, type=socket.SOCK_STREAM
        )[0]
        app = App(settings, HttpAccess(token, str(address[0]), options.allow_origin), agent=command or None)
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise UsageError(f"cannot listen on {options.hostname!r}, port {options.port}: {cause}") from None
    except (ValueError, ApiError) as error:
        raise UsageError(error) from None

    host, port = listener.getsockname()[:2]
    banner = f"acp-server listening on http://{f'[{host}]' if ':' in host else host}:{port}"
    if token and configured_token is None:
        banner += f"\ntoken: {token}"
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # drops a client that has stopped reading
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _TCP_USER_TIMEOUT_MILLISECONDS)
    server = HttpServer(app, lambda: print(banner, flush=True))
    # uvicorn raises the signal again after its shutdown. With this handler, the exit status is still 0.
    for signal_number in get_termination_signals():
        signal.signal(signal_number, server.handle_exit)
    anyio.run(server.serve, [listener], backend_options={"use_uvloop": True})
    return 0
