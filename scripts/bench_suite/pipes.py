"""Launchers and a client for the programs that use JSON-RPC over pipes."""

import contextlib
import functools

import orjson

from bench_suite.measure import UnexpectedResponseError
from bench_suite.run_context import ACP_SERVER
from support.agents import AgentListener
from support.fake_agent import line
from support.peers import Peer

SESSION_ID = "bench"
INITIALIZE_REQUEST = line(id=0, method="initialize", params={"protocolVersion": 1, "clientCapabilities": {}})

_METHODS = {"read": "fs/read_text_file", "write": "fs/write_text_file", "page": "_workspace/read"}


def encode_request(step, request_id=1):
    params = {"sessionId": SESSION_ID, **step.params}
    if step.operation == "write":  # fs/write_text_file has no preconditions
        del params["mode"], params["expectedHash"]
    method = _METHODS.get(step.operation, f"_workspace/{step.operation}")
    return orjson.dumps({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}) + b"\n"


class PipeClient(Peer):
    def __init__(self, process, descriptors=None):
        super().__init__(*descriptors or (process.stdout.fileno(), process.stdin.fileno()))
        self.process = process

    def prepare(self, step):
        return functools.partial(self.exchange, encode_request(step))

    @staticmethod
    def decode(response):
        message = orjson.loads(response)
        if "result" not in message:
            raise UnexpectedResponseError(f"{message!r:.500}")
        return message["result"]


@contextlib.contextmanager
def start_endpoint(context, *options):
    with context.start_process(ACP_SERVER, *options) as process:
        yield PipeClient(process)


@contextlib.contextmanager
def start_sdk_endpoint(context):
    with context.start_process(*context.build_node_command("sdk_endpoint.mjs")) as process:
        yield PipeClient(process)


def start_host(context, *options):
    return _start_relay(context, ACP_SERVER, "--no-sandbox", "--no-history", *options, "--")


def start_sdk_relay(context):
    return _start_relay(context, *context.build_node_command("sdk_relay.mjs"))


@contextlib.contextmanager
def _start_relay(context, *command):
    """Start the relay `command`, open a session, and yield the editor-side and agent-side clients."""
    with (
        contextlib.closing(AgentListener()) as listener,
        context.start_process(*command, *listener.command) as process,
    ):
        connection = listener.accept_agent()
        editor, agent = PipeClient(process), PipeClient(process, (connection.read_fd, connection.write_fd))
        new_session = line(
            id=1, method="session/new", params={"cwd": str(context.workspace), "mcpServers": []}
        )
        for message, result in (
            (INITIALIZE_REQUEST, {"protocolVersion": 1}),
            (new_session, {"sessionId": SESSION_ID}),
        ):
            editor.send_bytes(message)
            agent.respond(agent.receive(), result)
            editor.decode(editor.receive_line())
        yield editor, agent
