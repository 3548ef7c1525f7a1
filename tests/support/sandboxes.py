"""A real host with the real sandbox, and an agent in it that runs the test's shell commands."""

import contextlib
import time

from support.agents import PERMISSION_OPTIONS, Host
from support.peers import TIMEOUT_SECONDS

# The messages of each kind of denial. Any other failure, such as a typo, is not a denial.
DENIAL_MESSAGES = {
    "absent": ("No such file or directory", "Directory nonexistent"),
    "denied": ("Permission denied", "Operation not permitted"),
    "read_only": ("Read-only file system",),
    "held": ("Device or resource busy", "Invalid cross-device link"),
}


def wait_until(condition):
    """Poll `condition` until it is true or TIMEOUT_SECONDS have passed."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.005)


class SandboxedHost(Host):
    """`said` collects acp-server's notices to the user."""

    def __init__(self, editor, agent):
        super().__init__(editor, agent)
        self.notices = []

    def attempt(self, script):
        """The status and the output of a command that the agent runs by itself."""
        command = ["/bin/sh", "-ec", script]
        return self.agent.run(
            "from subprocess import DEVNULL, PIPE, STDOUT, run;"
            f"done = run({command!r}, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT);"
            "result = done.returncode, done.stdout.decode(errors='replace')"
        )

    def sh(self, script):
        status, output = self.attempt(script)
        assert status == 0, output
        return output

    def outcome(self, script):
        """`works`, a key of DENIAL_MESSAGES, or else the output."""
        status, output = self.attempt(script)
        if status == 0:
            return "works"
        is_typo = status == 127 or "yntax error" in output
        kinds = (
            kind
            for kind, messages in DENIAL_MESSAGES.items()
            if any(message in output for message in messages)
        )
        return output if is_typo else next(kinds, output)

    def check(self, **scripts_by_outcome):
        expected = {script: outcome for outcome, scripts in scripts_by_outcome.items() for script in scripts}
        actual = {script: self.outcome(script) for script in expected}
        assert actual == expected, dict(actual.items() - expected.items())

    def receive_non_update(self):
        """The next message that is not an update."""
        while (message := self.editor.receive()).get("method") == "session/update":
            if text := message["params"]["update"].get("content", {}).get("text"):
                self.notices.append(text.strip())
        return message

    def relay(self, method, result, **params):
        self.editor.send_request(method, **params)
        request = self.agent.expect(method, result)
        assert self.receive_non_update()["result"] == result
        return request

    def get_session_error(self, cwd):
        self.editor.send_request("session/new", cwd=str(cwd), mcpServers=[])
        return self.receive_non_update()["error"]["message"]

    @contextlib.contextmanager
    def turn(self, session="s"):
        self.editor.send_request("session/prompt", sessionId=session, prompt=[{"type": "text", "text": "go"}])
        prompt = self.agent.expect("session/prompt")
        yield
        self.agent.respond(prompt, {"stopReason": "end_turn"})
        assert self.receive_non_update()["result"] == {"stopReason": "end_turn"}

    def request_permission(self, kind, path, answer="yes"):
        call = {"toolCallId": "c", "title": "t", "kind": kind, "locations": [{"path": str(path)}]}
        self.agent.send_request(
            "session/request_permission", sessionId="s", toolCall=call, options=PERMISSION_OPTIONS
        )
        self.editor.respond(
            self.receive_non_update(), {"outcome": {"outcome": "selected", "optionId": answer}}
        )
        assert self.agent.receive()["result"]["outcome"]["optionId"] == answer

    def end(self):
        self.agent.run("os._exit(0)")
        assert self.editor.finish() == 0, self.editor.stderr
