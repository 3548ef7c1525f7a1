"""`acp-server serve`, with Qwen's own DaemonClient connected to it."""

import contextlib
import os
import signal
from pathlib import Path

import peers

from interop_suite.processes import LoggedProcess

TOKEN = "interop-token-7b2d"


class DaemonClient(LoggedProcess):
    """Calls use the routes of the workspace with the ID `workspace`, or the unprefixed routes if None."""

    def __init__(self, url, token, env):
        script = Path(__file__).with_name("daemon_client.mjs")
        super().__init__(
            [peers.find_node().path, script, url, token], peers.get_install_directory("qwen-sdk"), env
        )
        self.url = url
        self.workspace = None

    def call(self, method, *args):
        response = self._exchange(method, args)
        assert "result" in response, f"{method} failed: {response}"
        return response["result"]

    def call_expecting_error(self, method, *args):
        """Call `method`, which must fail, and return the HTTP status and the error kind."""
        response = self._exchange(method, args)
        assert "error" in response, f"{method} unexpectedly succeeded: {response}"
        body = response["error"]["body"]
        return response["error"]["status"], body.get("errorKind", body.get("code"))

    def _exchange(self, method, args):
        self.send(method=method, args=args, workspace=self.workspace)
        return self.receive()


@contextlib.contextmanager
def start_daemon(scenario, command):
    """Start a daemon and yield its client. On exit, send SIGTERM and assert that no process remains."""
    env = {**scenario.environment, "ACP_SERVER_TOKEN": TOKEN}
    daemon = LoggedProcess(command, scenario.workspace, env)
    client = DaemonClient(daemon.receive_line().decode().split()[-1], TOKEN, scenario.environment)
    yield client
    client.finish()
    os.killpg(daemon.process.pid, signal.SIGTERM)  # the group leader may be the bwrap wrapper
    daemon.finish()
    scenario.assert_no_processes()


def run_daemon_turn(scenario, *options, option_kind="allow_once"):
    """Run the model's script through the daemon, always selecting `option_kind`. Return the events."""
    with start_daemon(scenario, scenario.build_command("serve", *options)) as daemon:
        session = daemon.call("createOrAttachSession", {"workspaceCwd": str(scenario.workspace)})
        turn = daemon.call("turn", session, option_kind)
        daemon.call("closeSession", session["sessionId"], session["clientId"])
    assert turn["stopReason"] == "end_turn"
    ids = [event["id"] for event in turn["events"] if "id" in event]
    assert ids == list(range(1, len(ids) + 1))
    return turn["events"]
