"""Real agents' terminal UIs under `acp-server run`, in a private tmux server."""

import shlex
import subprocess
import time

import peers
import pytest

from interop_suite.dialects import FINAL_MESSAGE
from interop_suite.processes import SCENARIO_TIMEOUT
from interop_suite.scenario import ACP_SERVER, write_file

# Agent -> (arguments that disable permission prompts, text shown when it is ready).
TERMINAL_UIS = {
    "qwen": (["--yolo"], "Type your message"),
    "gemini": (["--yolo", "-m", "gemini-2.5-flash"], "Type your message"),
}


class TmuxSession:
    def __init__(self, scenario):
        self._scenario = scenario
        self._command = ["tmux", "-f", "/dev/null", "-S", str(scenario.directory / "tmux")]
        self("new-session", "-d", "-x", "160", "-y", "50", "env PS1=READY: bash --norc")

    def __call__(self, *arguments):
        return self._scenario.run_command(*self._command, *arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        subprocess.run([*self._command, "kill-server"])

    def enter_line(self, text):
        self("send-keys", "-l", text)
        self.wait_for_text(text[-20:])
        time.sleep(0.5)  # agents treat keys that arrive together as a paste
        self("send-keys", "Enter")

    def wait_for_text(self, text):
        deadline = time.monotonic() + SCENARIO_TIMEOUT
        while text not in (screen := self("capture-pane", "-p", "-J")):
            assert time.monotonic() < deadline, f"timed out waiting for {text!r}:\n{screen}"
            time.sleep(0.2)
        return screen


@pytest.mark.parametrize("agent", TERMINAL_UIS)
def test_undo_reverts_edit_by_terminal_ui_agent(scenario, agent):
    notes = write_file(scenario.workspace / "notes.txt", b"colour = red\n")
    scenario.model.queue_read(notes)
    scenario.model.queue_edit(notes, "colour = red", "colour = green")
    scenario.model.queue_shell(f"touch {scenario.outside}/escaped")
    fetch = scenario.model.queue_shell("curl -sS https://unlisted.example.test")
    arguments, ready_text = TERMINAL_UIS[agent]
    with TmuxSession(scenario) as tmux:
        tmux.wait_for_text("READY:")
        tmux.enter_line(shlex.join([ACP_SERVER, "run", "--", peers.get_executable(agent), *arguments]))
        tmux.wait_for_text(ready_text)
        tmux.enter_line("Make it green")
        tmux.wait_for_text(FINAL_MESSAGE)
        tmux.enter_line("/quit")
        screen = tmux.wait_for_text("acp-server allow unlisted.example.test")
        assert "`acp-server undo`" in screen
        tmux.enter_line("echo status=$?")
        tmux.wait_for_text("status=0")
    assert notes.read_bytes() == b"colour = green\n" and not (scenario.outside / "escaped").exists()
    assert "403" in scenario.model.get_result(fetch)
    scenario.run_command(ACP_SERVER, "undo")
    assert notes.read_bytes() == b"colour = red\n"
    scenario.assert_no_processes()
