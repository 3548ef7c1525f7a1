"""A fake ACP editor with one session."""

from acp_server.session.editor_notifier import SERVER_MESSAGE_META
from interop_suite.processes import LoggedProcess


class FakeEditor(LoggedProcess):
    """Selects `option_kind` in the agent's permission requests, and cancels those of acp-server.

    If `buffers` (path -> text) is given, it advertises the `fs/*` methods and serves them from that
    dictionary.
    """

    def __init__(self, command, cwd, env, *, option_kind="allow_once", buffers=None, terminal=False):
        super().__init__(command, cwd, env)
        self.option_kind = option_kind
        self.buffers = buffers
        self.requests = []  # every request from the agent
        self.server_request_titles = []  # titles of acp-server's permission requests
        self._updates = []
        offers_fs = buffers is not None
        capabilities = {"fs": {"readTextFile": offers_fs, "writeTextFile": offers_fs}, "terminal": terminal}
        self._call("initialize", protocolVersion=1, clientCapabilities=capabilities)
        self.session_id = self._call("session/new", cwd=str(cwd), mcpServers=[])["sessionId"]

    def prompt(self, text="Follow the script."):
        """Run a turn, and return its stop reason."""
        blocks = [{"type": "text", "text": text}]
        return self._call("session/prompt", sessionId=self.session_id, prompt=blocks)["stopReason"]

    def get_server_command(self, name):
        """Return acp-server's slash command `name` as last advertised, including any `acp-` prefix."""
        commands = self.get_updates("available_commands_update")[-1]["availableCommands"]
        return next(
            f"/{candidate}"
            for candidate in (f"acp-{name}", name)
            for command in commands
            if command["name"] == candidate
        )

    def get_updates(self, kind):
        return [update for update in self._updates if update["sessionUpdate"] == kind]

    @property
    def chat_text(self):
        """The concatenated text of all agent message chunks."""
        return "".join(
            update["content"].get("text", "") for update in self.get_updates("agent_message_chunk")
        )

    def set_mode(self, mode):
        self._call("session/set_mode", sessionId=self.session_id, modeId=mode)

    def get_request_params(self, prefix):
        return [request["params"] for request in self.requests if request["method"].startswith(prefix)]

    def _call(self, method, **params):
        request_id = self.send_request(method, **params)
        while "method" in (message := self.receive()):
            if "id" in message and message.get("params", {}).get("_meta") == SERVER_MESSAGE_META:
                self.server_request_titles.append(message["params"]["toolCall"]["title"])
                self.respond(message, {"outcome": {"outcome": "cancelled"}})
            elif "id" in message:
                self.requests.append(message)
                self.send(id=message["id"], **self._build_response(message))
            elif message["method"] == "session/update":
                self._updates.append(message["params"]["update"])
        assert message["id"] == request_id
        assert "result" in message, f"{method} failed: {message}"
        return message["result"]

    def _build_response(self, request):
        params = request.get("params")
        match request["method"]:
            case "session/request_permission":
                option = next(option for option in params["options"] if option["kind"] == self.option_kind)
                return {"result": {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}}
            case "fs/read_text_file" if self.buffers is not None:
                return {"result": {"content": self.buffers.get(params["path"], "")}}
            case "fs/write_text_file" if self.buffers is not None:
                self.buffers[params["path"]] = params["content"]
                return {"result": {}}
        return {"error": {"code": -32601, "message": "Method not found"}}
