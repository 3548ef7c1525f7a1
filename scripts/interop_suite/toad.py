"""Automates Toad in a private tmux server, whose screen can be captured as text."""

import ast
import json
import re
import shlex

import editors

from interop_suite.editor_driver import EditorDriver, is_from_server, wait_until
from interop_suite.scenario import write_file

_UNATTENDED_SETTINGS = {
    "statistics": {"allow_collect": False},
    "notifications": {"system": "never", "enable_sounds": False},
    "sidebar": {"hide": True},
}
_KEYS = {"allow_once": "a", "reject_once": "r"}
# Footer text when the prompt has keyboard focus, and when a permission request has it.
_PROMPT_FOOTER, _PERMISSION_FOOTER = "⏎ Send", "Allow once"
_INPUT_BOX = "▊"  # the left border of the input box


class ToadDriver(EditorDriver):
    LOGGED_MESSAGE = re.compile(r"^\[(?:(?P<received>agent)|client)\] (?P<message>\{.*)")

    def start_agent(self):
        write_file(self.scenario.home / ".config/toad/toad.json", json.dumps(_UNATTENDED_SETTINGS).encode())
        # Without SPT_NOENV, Toad's process title overwrites the environment that leak detection reads.
        self.environment |= {"TOAD_LOG": str(self.log_path), "SPT_NOENV": "1"}
        # The script's shebang contains the original installation directory, which may have moved.
        toad = [editors.TOAD / "bin/python", editors.TOAD / "bin/toad", "acp", "--title", self.title]
        toad += [shlex.join(self.command), "."]
        window = "-x", "160", "-y", "80", "-c", self.scenario.workspace
        self._run_tmux("new-session", "-d", *window, *self.scenario.command_prefix, *toad)
        [request] = wait_until(lambda: self.get_sent("session/new"), "Toad to open a session")
        modes = wait_until(lambda: self.find_response(request, received=True), "the session")["result"][
            "modes"
        ]
        [mode_name] = [
            mode["name"] for mode in modes["availableModes"] if mode["id"] == modes["currentModeId"]
        ]
        self.wait_for_text(f"{mode_name} {_PROMPT_FOOTER}")  # the line below the input box ends with the mode

    def send_prompt(self, text):
        self.wait_for_text(_PROMPT_FOOTER)
        # Paste the text, because a typed slash opens a completion list that captures later keys.
        self._run_tmux("set-buffer", "--", text, ";", "paste-buffer", "-p")
        self.wait_for_text(f"{_INPUT_BOX} ❯ {text}")
        self._run_tmux("send-keys", "Enter")

    def select_option(self, permission_request, kind):
        label = next(
            option["name"] for option in permission_request["params"]["options"] if option["kind"] == kind
        )
        if is_from_server(permission_request):
            # acp-server's requests are consecutive, and the previous one stays visible briefly.
            self.wait_for_text(f"{_INPUT_BOX} {permission_request['params']['toolCall']['title']}")
        self.wait_for_text(f"{_KEYS[kind]} {label} ", _PERMISSION_FOOTER)
        self._run_tmux("send-keys", _KEYS[kind])

    def quit(self):
        self._run_tmux("send-keys", "C-q")

    def wait_for_text(self, *texts):
        """Wait until the screen shows all `texts`, ignoring line wrapping."""

        def is_text_visible():
            screen_text = " ".join(self.capture_screen().replace("▌", " ").split())
            return all(text in screen_text for text in texts)

        wait_until(is_text_visible, f"{texts} on Toad's screen")

    def capture_screen(self):
        return self._run_tmux("capture-pane", "-p")

    def parse_message(self, text):
        """Parse a logged message. Toad logs outgoing messages as Python literals."""
        return ast.literal_eval(text) if text.startswith("{'") else json.loads(text)

    def describe(self):
        return f"{super().describe()}\n{self.capture_screen()}"

    def _run_tmux(self, *arguments):
        return self.run_command("tmux", "-S", self.scenario.directory / "tmux", "-f", "/dev/null", *arguments)
