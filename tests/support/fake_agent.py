"""The fake agent of the tests and the scripts: fake_agent.py [SOCKET]

Given a socket, it passes its stdin and stdout to the listener, which acts as the agent. It then
ignores EOF, and runs the Python statements that come over the socket.

Without one it responds by itself. A prompt holds a number, and gets that many numbered updates.
"""

import json
import os
import socket
import sys


def line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":")).encode() + b"\n"


def updates(session, count, padding=0):
    content = {"type": "text", "text": "%d " + "x" * padding}
    update = {"sessionUpdate": "agent_message_chunk", "content": content}
    template = line(method="session/update", params={"sessionId": session, "update": update})
    return b"".join(template % number for number in range(count))


def respond_to_requests():
    for number, request in enumerate(map(json.loads, sys.stdin.buffer)):
        if request["method"] == "session/prompt":
            params = request["params"]
            sys.stdout.buffer.write(updates(params["sessionId"], int(params["prompt"][0]["text"])))
        results = {
            "initialize": {"protocolVersion": 1, "agentCapabilities": {}},
            "session/new": {"sessionId": f"session-{number}"},
            "session/prompt": {"stopReason": "end_turn"},
        }
        if "id" in request:
            sys.stdout.buffer.write(line(id=request["id"], result=results.get(request["method"], {})))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(respond_to_requests())
    control_socket = socket.socket(socket.AF_UNIX)
    control_socket.connect(sys.argv[1])
    socket.send_fds(control_socket, [b"!"], [0, 1])
    control_socket.sendall(json.dumps({"cwd": os.getcwd(), "env": dict(os.environ)}).encode() + b"\n")
    for line in control_socket.makefile():
        result = None
        exec(json.loads(line))
        control_socket.sendall(json.dumps(result).encode() + b"\n")
