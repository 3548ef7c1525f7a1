"""A sandboxed host whose agent runs shell commands, with the test as the editor that answers questions."""

import subprocess
import sys
from typing import NamedTuple

from support.peers import COMMAND

CURL = "curl -sS --max-time 20"

_AGENT = """
import json, os, subprocess, sys, threading
def answer(request):
    params = request.get("params", {})
    result = {"protocolVersion": 1, "sessionId": params.get("name", "s"), "stopReason": "end_turn"}
    if script := params.get("script") or params.get("prompt", [{}])[0].get("text"):
        env = os.environ | {"PYTHON": sys.executable}
        done = subprocess.run(["bash", "-c", script], input=b"", stdout=-1, stderr=-2, env=env)
        result["output"] = done.stdout.decode()
    if "id" in request:
        with one_line:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
one_line = threading.Lock()
for line in sys.stdin:
    threading.Thread(target=answer, args=[json.loads(line)], daemon=True).start()
"""


class TurnOutput(NamedTuple):
    output: str
    questions: list[str]
    notices: str  # by acp-server


def build_agent_command():
    return [sys.executable, "-I", "-S", "-c", _AGENT]


def run_allow_command(root, *arguments):
    return subprocess.run([*COMMAND, "allow", *arguments], cwd=root, capture_output=True, text=True)


class ProxiedHost:
    def __init__(self, start, root, *options, **popen):
        self.editor = start(*options, "--", *build_agent_command(), cwd=root, **popen)
        self._request("initialize", protocolVersion=1, clientCapabilities={})
        self.open_session(root)

    def open_session(self, root, name="s"):
        self._request("session/new", cwd=str(root), mcpServers=[], name=name)

    def close_session(self):
        self._request("session/close", sessionId="s")

    def turn(self, script, *answers, session="s"):
        """Each question takes the next of `answers`: an option's kind, or None to cancel."""
        self.start_turn(script, session)
        return self.finish_shell(answers)

    def start_turn(self, script, session="s"):
        self.editor.send_request(
            "session/prompt", sessionId=session, prompt=[{"type": "text", "text": script}]
        )

    def receive_permission_request(self):
        """It is left open."""
        while (message := self.editor.receive()).get("method") != "session/request_permission":
            assert "method" in message, message
        return message

    def command(self, text):
        return self.turn(text).notices

    def shell(self, script):
        """Between turns."""
        self.start_shell(script)
        return self.finish_shell().output

    def start_shell(self, script):
        self.editor.send_request("_shell", script=script)

    def finish_shell(self, answers=()):
        questions, notices = [], ""
        while "method" in (message := self.editor.receive()):
            params = message["params"]
            if message["method"] == "session/request_permission":
                questions.append(params["toolCall"]["title"])
                assert len(questions) <= len(answers), questions
                kind = answers[len(questions) - 1]
                option_ids = [option["optionId"] for option in params["options"] if option["kind"] == kind]
                outcome = (
                    {"outcome": "selected", "optionId": option_ids[0]} if kind else {"outcome": "cancelled"}
                )
                self.editor.respond(message, {"outcome": outcome})
            elif params.get("update", {}).get("sessionUpdate") == "agent_message_chunk":
                notices += params["update"]["content"]["text"]
        assert "result" in message, (message, self.editor.stderr)
        return TurnOutput(message["result"].get("output", ""), questions, notices)

    def _request(self, method, **params):
        self.editor.send_request(method, **params)
        return self.finish_shell()
