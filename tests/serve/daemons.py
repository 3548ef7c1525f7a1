"""Helpers that run the daemon, as a process or embedded, and drive both the client and the agent side."""

import contextlib
import itertools
import os
import socket
import threading
import time

import uvicorn
from serve.clients import TOKEN, DaemonHttpClient, SseClient

from support.agents import PERMISSION_OPTIONS
from support.peers import TIMEOUT_SECONDS, Server

COMMANDS_EVENT_ID = 1  # a session's first event announces acp-server's slash commands

_session_ids = (f"session-{number}" for number in itertools.count())


class DaemonProcess(DaemonHttpClient):
    """An `acp-server serve` process. With `token=None`, `arguments` or the environment set the token."""

    def __init__(self, *arguments, token=TOKEN, **popen):
        options = ["--port", 0, *(["--token", token] if token else [])]
        self.server = Server("serve", *options, *arguments, **popen)
        self.process = self.server.process
        startup_line = self.server.receive_line()
        assert startup_line, self.server.stderr
        super().__init__(int(startup_line.rpartition(b":")[2]), token)

    def close(self):
        self.server.close()


@contextlib.contextmanager
def serve_on_uvicorn(app):
    """Serve an ASGI app from a thread, and yield its client."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield DaemonHttpClient(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


class WorkspaceDriver:
    """Drives one workspace of a daemon, acting as both HTTP client and agent."""

    def __init__(self, client, agent_listener, cwd):
        self.client, self.agent_listener, self.cwd = client, agent_listener, cwd
        self.agent = None
        self.streams = contextlib.ExitStack()

    def request_session(self, **body):
        """Send POST /session, and return the pending request. The test must respond as the agent."""
        return self.client.start_request("POST", "/session", {"cwd": str(self.cwd), **body})

    def respond_to_initialize(self, **capabilities):
        """Respond to `initialize` as a new agent, and store the daemon's `client_capabilities`."""
        self.agent = self.agent_listener.accept_agent()
        result = {"protocolVersion": 1, "agentCapabilities": capabilities}
        self.client_capabilities = self.agent.expect("initialize", result)["params"]["clientCapabilities"]

    def respond_to_new_session(self, agent_session_id=None, **result):
        """Respond to session/new, and first to `initialize` if no agent is running."""
        if self.agent is None:
            self.respond_to_initialize()
        agent_session_id = agent_session_id or next(_session_ids)
        request = self.agent.expect("session/new", {"sessionId": agent_session_id, **result})
        assert request["params"] == {"cwd": str(self.cwd), "mcpServers": []}
        return agent_session_id

    def open(self, agent_session_id=None, **body):
        pending = self.request_session(**{"sessionScope": "thread"} | body)
        agent_session_id = self.respond_to_new_session(agent_session_id)
        return SessionDriver(self, agent_session_id, pending.read_response())

    def kill_agent(self, statement="os._exit(0)"):
        agent, self.agent = self.agent, None
        if agent:
            with contextlib.suppress(ConnectionError):  # it has already exited
                agent.run(statement)

    def close(self):
        self.streams.close()
        self.kill_agent()


class SessionDriver:
    def __init__(self, driver, agent_session_id, opened):
        assert opened.status == 200, opened
        self.driver, self.client, self.agent = driver, driver.client, driver.agent
        self.agent_session_id, self.open_response = agent_session_id, opened
        self.id = opened["sessionId"]
        self.url = f"/session/{self.id}"

    def subscribe(self, after=None, epoch=None, query=""):
        headers = {"Last-Event-ID": after, "X-Qwen-Event-Epoch": epoch}
        stream = SseClient(self.client.start_request("GET", f"{self.url}/events{query}", headers=headers))
        self.driver.streams.callback(stream.close)
        return stream

    def send_prompt(self, content="hello", headers=None):
        return self.client.post(f"{self.url}/prompt", headers, prompt=[build_text_block(content)])

    def start_turn(self):
        """Send a prompt, and return the request that the agent received."""
        assert self.send_prompt().status == 202
        return self.agent.expect("session/prompt")

    def end_turn(self, prompt, reason="end_turn"):
        with contextlib.closing(self.subscribe()) as events:
            self.agent.respond(prompt, {"stopReason": reason})
            events.read_until("turn_complete")

    def send_text(self, *texts):
        for content in texts:
            update = {"sessionUpdate": "agent_message_chunk", "content": build_text_block(content)}
            self.agent.notify("session/update", sessionId=self.agent_session_id, update=update)

    def wait_until_processed(self):
        """Wait until the daemon has processed all agent messages. The agent must have no unread input."""
        assert self.agent.call("_test/unknown")["error"]["code"] == -32601

    def request_permission(self, kind="edit", path="file.txt"):
        """Send a permission request as the agent, and return the `requestId` to vote on."""
        tool_call = {"toolCallId": "call", "kind": kind, "locations": [{"path": str(path)}]}
        with contextlib.closing(self.subscribe()) as events:
            params = {
                "sessionId": self.agent_session_id,
                "toolCall": tool_call,
                "options": PERMISSION_OPTIONS,
            }
            self.agent.send_request("session/request_permission", **params)
            return events.expect("permission_request")["requestId"]

    def vote(self, request_id, option, headers=None):
        return self.client.post(
            f"{self.url}/permission/{request_id}", headers, outcome=build_selected_outcome(option)
        )

    def request_and_vote(self, option, kind, path):
        """Request permission, vote for `option`, and return the outcome that the agent receives."""
        assert self.vote(self.request_permission(kind, path), option).status == 200
        return self.agent.receive()["result"]["outcome"]

    def read(self, path):
        return self.agent.read(path, self.agent_session_id)

    def write(self, path, content="new\n", **params):
        return self.agent.write(path, content, self.agent_session_id, **params)

    def is_open(self):
        return self.client.post(f"{self.url}/heartbeat").status == 200


def build_text_block(content):
    return {"type": "text", "text": content}


def get_message_texts(events):
    updates = (event["data"].get("update", {}) for event in events)
    return [update["content"]["text"] for update in updates if "content" in update]


def build_selected_outcome(option):
    return {"outcome": "selected", "optionId": option}


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.01)
