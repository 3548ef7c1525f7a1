"""Automates Zed on a private X display, with xdotool for keyboard input."""

import json
import os
import re
import shlex
import signal
import subprocess

import editors

from interop_suite.editor_driver import EditorDriver, wait_until
from interop_suite.processes import SCENARIO_TIMEOUT
from interop_suite.scenario import write_file

_START_ATTEMPTS = 3
_WINDOW_TIMEOUT = 60  # seconds
_UNATTENDED_SETTINGS = {
    "telemetry": {"diagnostics": False, "metrics": False},
    "auto_update": False,
    "auto_install_extensions": {"html": False},
    "features": {"edit_prediction_provider": "none"},
    "session": {"trust_all_worktrees": True},
    "enable_language_server": False,
    "languages": {"Markdown": {"prettier": {"allowed": False}}},  # otherwise Zed installs it
    "cursor_blink": False,
    "base_keymap": "None",  # otherwise a mistimed keystroke could trigger a default binding
}
_KEYS = {"new_thread": "f1", "send": "f2", "allow_once": "f3", "reject_once": "f4", "quit": "f6"}
_ACTIONS = {
    "send": "agent::Chat",
    "allow_once": "agent::AllowOnce",
    "reject_once": "agent::RejectOnce",
    "quit": "zed::Quit",
}


class ZedDriver(EditorDriver):
    LOGGED_MESSAGE = re.compile(r"(?:(?P<received>recv)|send): (?P<message>\{.*)")

    def open(self, file, *, screen="1024x640", settings=None):
        """Start Zed, and return with the cursor at the start of `file`."""
        self._configure(settings or {})
        # With no socket in /tmp, the display is reachable only from this network namespace.
        # -r disables key repeat, which would duplicate a key that is released late under load.
        display = f"Xvfb -displayfd 1 -nolisten unix -noreset -r -screen 0 {screen}x24"
        self._display = self._start_process(*display.split(), stdout=subprocess.PIPE)
        with self._display.stdout as number:
            self.environment["DISPLAY"] = f":{int(number.readline())}"
        self._window_manager = self._start_process("openbox", stdout=subprocess.DEVNULL)
        wait_until(lambda: self.run_command("xdotool", "get_num_desktops"), "the window manager")
        # On a loaded machine, Zed can start without showing a window. acp-server is not running yet.
        for _ in range(_START_ATTEMPTS):
            if self._start_zed(file):
                return
        raise TimeoutError(f"Zed showed no window in {_START_ATTEMPTS} attempts")

    def _start_zed(self, file):
        """Return whether Zed shows `file` within `_WINDOW_TIMEOUT`. If it does not, kill it."""
        program = editors.ZED / "lib/zed/zed-editor"
        command = *self.scenario.command_prefix, program, self.scenario.workspace, file
        with self.log_path.open("ab") as log:
            self._zed = self._start_process(*command, stdout=log, stderr=log, start_new_session=True)
        try:
            return wait_until(
                lambda: file.name in self.run_command("xdotool", "getactivewindow", "getwindowname"),
                "Zed's window",
                _WINDOW_TIMEOUT,
            )
        except TimeoutError:
            os.killpg(self._zed.pid, signal.SIGKILL)
            self._zed.wait()
            return False

    def start_agent(self):
        self._press_until("new_thread", lambda: self.get_sent("initialize"))
        wait_until(lambda: self.get_sent("session/list"), "Zed's chat")  # sent once the chat is rendered

    def type_text(self, text):
        self.run_command("xdotool", "type", "--", text)

    def send_prompt(self, text):
        prompt_count = len(self.get_sent("session/prompt"))
        self.type_text(f"{text} ")  # the space closes the command completion list
        # Just after a turn, Zed may only queue the message. The same key then sends it.
        self._press_until("send", lambda: self.get_sent("session/prompt")[prompt_count:])

    def select_option(self, permission_request, kind):
        self._press_until(kind, lambda: self.find_response(permission_request, received=False))

    def quit(self):
        self._press_key("quit")
        assert self._zed.wait(SCENARIO_TIMEOUT) == 0
        for process in (self._window_manager, self._display):
            process.terminate()
            process.wait(SCENARIO_TIMEOUT)

    def _configure(self, settings):
        home, (program, *arguments) = self.scenario.home, self.command
        agent = {"type": "custom", "command": program, "args": arguments}
        settings = _UNATTENDED_SETTINGS | settings | {"agent_servers": {self.title: agent}}
        write_file(home / ".config/zed/settings.json", json.dumps(settings).encode())
        new_thread = ["agent::NewExternalAgentThread", {"agent": {"custom": {"name": self.title}}}]
        keymap = [
            {"bindings": {_KEYS[name]: action for name, action in _ACTIONS.items()}},
            # Bound only while the file has focus, so that an extra press does not restart the agent.
            {"context": "Pane", "bindings": {_KEYS["new_thread"]: new_thread}},
        ]
        write_file(home / ".config/zed/keymap.json", json.dumps(keymap).encode())
        # Zed takes its PATH from a login shell.
        write_file(home / ".profile", f"PATH={shlex.quote(self.environment['PATH'])}\n".encode())
        self.environment |= {
            "ZED_ALLOW_EMULATED_GPU": "1",
            "ZED_LOG": "warn,agent_client_protocol=trace",
            "VK_ICD_FILENAMES": str(next(editors.ZED.glob("share/vulkan/icd.d/lvp_*.json"))),
            "XDG_RUNTIME_DIR": self.environment["TMPDIR"],  # otherwise Mesa must own a directory in /tmp
            "XKB_CONFIG_ROOT": "/usr/share/X11/xkb",
        }

    def _start_process(self, *command, **streams):
        options = {"cwd": self.scenario.workspace, "env": self.environment, "stdin": subprocess.DEVNULL}
        return subprocess.Popen(command, **options, **streams)

    def _press_until(self, action, condition):
        """Press the key for `action` repeatedly until `condition` is true.

        Zed ignores keys until it has loaded the panel or rendered the permission request, and signals
        neither. Repeated presses of these keys have no further effect.
        """
        wait_until(lambda: condition() or self._press_key(action), f"Zed to handle the key for {action}")

    def _press_key(self, action):
        self.run_command("xdotool", "key", _KEYS[action].upper())
