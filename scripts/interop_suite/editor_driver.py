"""The base class for automating an editor's chat. State is read from the editor's protocol log."""

import json
import os
import re
import subprocess
import time

import peers

from acp_server.agent.profiles import find_profile
from interop_suite.processes import SCENARIO_TIMEOUT


def wait_until(condition, description, timeout=SCENARIO_TIMEOUT):
    """Poll `condition`, and return its first truthy value. Raise TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout} s waiting for {description}")
        time.sleep(0.1)
    return value


def is_from_server(message):
    return "acp-server" in message["params"].get("_meta", {})


class ReceivedMessages:
    """The permission requests and session updates among `messages`, which an editor received."""

    def __init__(self, messages):
        self.permission_requests = [
            message for message in messages if message.get("method") == "session/request_permission"
        ]
        self.server_request_titles = [
            request["params"]["toolCall"]["title"]
            for request in filter(is_from_server, self.permission_requests)
        ]
        notifications = [message for message in messages if message.get("method") == "session/update"]
        self.updates = [message["params"]["update"] for message in notifications]
        server_updates = [message["params"]["update"] for message in filter(is_from_server, notifications)]
        chunks = [update for update in server_updates if update["sessionUpdate"] == "agent_message_chunk"]
        self.notice_text = "".join(chunk["content"]["text"] for chunk in chunks)
        self.server_tool_calls = {}  # toolCallId -> the merged fields of its updates
        for update in server_updates:
            if "toolCallId" in update:
                self.server_tool_calls.setdefault(update["toolCallId"], {}).update(update)


class EditorDriver:
    """A subclass starts its editor in the scenario's workspace, and sends it keystrokes."""

    # Matches a log line that contains a message. The group `received` matches for incoming messages.
    LOGGED_MESSAGE: re.Pattern

    def __init__(self, scenario):
        self.scenario = scenario
        self.log_path = scenario.directory / "editor.log"
        self.title = find_profile(scenario.agent.command).name.capitalize()
        directory, name = os.path.split(peers.get_executable(scenario.agent.name))
        self.command = ["acp-server", "--", name, *scenario.agent.arguments]
        self.environment = scenario.environment | {"PATH": f"{scenario.environment['PATH']}:{directory}"}

    def send_prompt(self, text):
        raise NotImplementedError

    def select_option(self, permission_request, kind):
        """Select the option of `kind` in `permission_request`."""
        raise NotImplementedError

    def quit(self):
        raise NotImplementedError

    def prompt(self, text, option_kind="allow_once"):
        """Run a turn. Allow the agent's permission requests, and select `option_kind` for acp-server's."""
        prompt_count = len(self.get_sent("session/prompt"))
        start = len(self.read_messages(received=True))
        answered = []
        self.send_prompt(text)
        [prompt] = wait_until(
            lambda: self.get_sent("session/prompt")[prompt_count:], f"the editor to send {text!r}"
        )
        assert prompt["params"]["prompt"][0]["text"].strip() == text

        def poll_response():
            for permission_request in self.get_received(start).permission_requests[len(answered) :]:
                self.select_option(
                    permission_request, option_kind if is_from_server(permission_request) else "allow_once"
                )
                answered.append(permission_request)
            return self.find_response(prompt, received=True)

        assert wait_until(poll_response, f"the end of {text!r}")["result"]["stopReason"] == "end_turn"
        return self.get_received(start)

    def get_received(self, start=0):
        return ReceivedMessages(self.read_messages(received=True)[start:])

    def get_sent(self, method):
        return [message for message in self.read_messages(received=False) if message.get("method") == method]

    def find_response(self, request, received):
        responses = (message for message in self.read_messages(received) if "method" not in message)
        return next((message for message in responses if message["id"] == request["id"]), None)

    def read_messages(self, received):
        matches = filter(None, map(self.LOGGED_MESSAGE.search, self.read_log_lines()))
        return [
            self.parse_message(match["message"]) for match in matches if bool(match["received"]) == received
        ]

    def read_log_lines(self):
        """Return the log's complete lines."""
        return self.log_path.read_text(errors="replace").split("\n")[:-1] if self.log_path.exists() else []

    def parse_message(self, text):
        return json.loads(text)

    def describe(self):
        """Return diagnostic output for a failed scenario."""
        return "\n".join(f"{line:.400}" for line in self.read_log_lines() if line)

    def run_command(self, *command):
        """Run `command`, and return its stdout, which is empty on failure."""
        options = {
            "stdin": subprocess.DEVNULL,
            "capture_output": True,
            "text": True,
            "timeout": SCENARIO_TIMEOUT,
        }
        return subprocess.run(command, env=self.environment, **options).stdout
