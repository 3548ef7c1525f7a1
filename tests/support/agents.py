"""Fake agents that the test controls, and a host whose editor and agent are both the test."""

import json
import os
import socket
import struct
import sys
import tempfile
from pathlib import Path

from support.peers import TIMEOUT_SECONDS, Peer

BOTH_FILE_METHODS = {"fs": {"readTextFile": True, "writeTextFile": True}}
PERMISSION_OPTIONS = [
    {"optionId": "yes", "name": "Allow", "kind": "allow_once"},
    {"optionId": "no", "name": "Reject", "kind": "reject_once"},
]


class FakeAgent(Peer):
    """The agent's end of its pipes. `pid`, `cwd` and `env` are those of its real process."""

    def __init__(self, control_socket):
        self._control_socket = control_socket
        _, descriptors, _, _ = socket.recv_fds(control_socket, 1, 2)
        super().__init__(*descriptors)
        self._replies = control_socket.makefile()
        vars(self).update(json.loads(self._replies.readline()))
        # From the kernel, since the agent's own `os.getpid()` belongs to the sandbox's namespace.
        self.pid, _, _ = struct.unpack(
            "3i", control_socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )

    def run(self, statement):
        """Have the agent's process run a Python statement, such as `os._exit(3)`. Returns its `result`."""
        self._control_socket.sendall(json.dumps(statement).encode() + b"\n")
        return json.loads(self._replies.readline() or "null")

    def expect(self, method, result=None):
        """Receive a message of this method and, given `result`, respond to it."""
        message = self.receive()
        assert message.get("method") == method, message
        if result is not None:
            self.respond(message, result)
        return message

    def close(self):
        os.close(self.read_fd)
        os.close(self.write_fd)
        self._replies.close()
        self._control_socket.close()


class AgentListener:
    """End acp-server's command line with `arguments`; `accept_agent` then returns each started agent."""

    def __init__(self):
        self._directory = tempfile.TemporaryDirectory()  # short: a socket's path has a low limit
        self.directory = self._directory.name
        address = os.path.join(self.directory, "agent")
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        self._listener.settimeout(TIMEOUT_SECONDS)
        self._agents = []
        self.command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("fake_agent.py")), address]
        self.address = address  # a sandboxed agent needs a grant for this socket
        self.arguments = ["--allow-read", address, "--", *self.command]

    def accept_agent(self):
        self._agents.append(FakeAgent(self._listener.accept()[0]))
        return self._agents[-1]

    def close(self):
        for agent in self._agents:
            agent.close()
        self._listener.close()
        self._directory.cleanup()


class Host:
    """`editor` is acp-server's process as the editor sees it; `agent` is what it started."""

    def __init__(self, editor, agent):
        self.editor, self.agent = editor, agent

    def relay(self, method, result, **params):
        """Send an editor request and respond with `result`. Return the request that the agent received."""
        request_id = self.editor.send_request(method, **params)
        request = self.agent.expect(method, result)
        assert self.editor.receive() == {"jsonrpc": "2.0", "id": request_id, "result": result}
        return request

    def initialize(self, capabilities=None, agent_name="scripted"):
        result = {"protocolVersion": 1, "agentInfo": {"name": agent_name, "version": "1"}}
        return self.relay("initialize", result, protocolVersion=1, clientCapabilities=capabilities or {})

    def new_session(self, cwd, session="s", **params):
        return self.relay(
            "session/new", {"sessionId": session}, **{"cwd": str(cwd), "mcpServers": []} | params
        )

    def shut_down(self):
        """The editor closes its end, and the agent then exits as it should."""
        self.editor.process.stdin.close()
        assert self.agent.receive_line() is None
        self.agent.run("os._exit(0)")
        assert self.editor.finish() == 0
