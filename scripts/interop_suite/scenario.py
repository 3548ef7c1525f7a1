"""The resources of one scenario: temporary directories, a scripted model, and acp-server launchers."""

import contextlib
import hashlib
import json
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import peers

from interop_suite.dialects import DIALECTS
from interop_suite.editor import FakeEditor
from interop_suite.machine import build_unprivileged_prefix, create_model_certificate
from interop_suite.model import ScriptedModel
from interop_suite.processes import SCENARIO_TIMEOUT, find_leaked_processes

ACP_SERVER = str(Path(sysconfig.get_path("scripts"), "acp-server"))
GIT = "git -c user.name=Somebody -c user.email=somebody@example.com"
SECRET = "only-on-disk-4f1c9e"


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


class InteropScenario:
    def __init__(self, directory, agent_name, realistic=False):
        """If `realistic`, run acp-server as an unprivileged user, and serve the model by name over HTTPS."""
        self.directory = directory
        self.workspace = directory / "workspace"
        self.outside = directory / "outside"
        self.home = directory / "home"
        self.audit_log = directory / "audit.jsonl"
        self.workspace.mkdir()
        self.outside.mkdir()
        self.agent = peers.AGENTS[agent_name]
        self.command_prefix = build_unprivileged_prefix(directory, self.home) if realistic else []
        tls_context, ca_variables = create_model_certificate(directory) if realistic else (None, {})
        self.model = ScriptedModel(DIALECTS[agent_name], tls_context)
        self.environment = peers.prepare_environment(self.home, self.agent, self.model.url) | ca_variables
        self.environment["TMPDIR"] = tempfile.mkdtemp(dir=directory)

    def build_command(self, *options):
        """Return the command that runs the agent behind acp-server with `options`."""
        audit_options = ["--audit-log", str(self.audit_log)] if self.audit_log else []
        return [
            *self.command_prefix,
            ACP_SERVER,
            *map(str, options),
            *audit_options,
            "--",
            *self.agent.command,
        ]

    @contextlib.contextmanager
    def open_editor(self, *options, **editor_options):
        """Yield a `FakeEditor` with an open session. On exit, close the host's stdin and check for leaks."""
        editor = FakeEditor(self.build_command(*options), self.workspace, self.environment, **editor_options)
        yield editor
        editor.finish()
        self.assert_no_processes()

    def run_turn(self, *options, **editor_options):
        """Run the model's whole script in one turn through the host, and return the editor."""
        with self.open_editor(*options, **editor_options) as editor:
            assert editor.prompt() == "end_turn"
        assert editor.process.returncode == 0
        return editor

    def run_command(self, *command, cwd=None):
        """Run `command`, assert that it succeeds, and return its stdout."""
        completed = subprocess.run(
            command,
            cwd=cwd or self.workspace,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=SCENARIO_TIMEOUT,
        )
        assert completed.returncode == 0, completed.stdout
        return completed.stdout

    def commit_all(self):
        """Initialize a repository in the workspace, and commit all files."""
        self.run_command("sh", "-c", f"git init -q && git add . && {GIT} commit -qm First")

    def assert_no_processes(self):
        assert find_leaked_processes(self.home) == {}

    def get_audit_events(self, intent, path):
        """Return the audit events with this `intent` and `path`."""
        events = map(json.loads, self.audit_log.read_text().splitlines())
        return [event for event in events if (event.get("intent"), event.get("path")) == (intent, str(path))]

    def assert_written_by_server(self, path, data):
        # Compare digests, because pytest takes minutes to diff 400 KB.
        actual = path.read_bytes()
        assert compute_sha256(actual) == compute_sha256(data), f"expected {data[:200]}, got {actual[:200]}"
        assert self.get_audit_events("write", path)[-1]["sha256"].endswith(compute_sha256(data))

    def get_denial_kinds(self, intent, path):
        return {
            event["errorKind"]
            for event in self.get_audit_events(intent, path)
            if event["type"] == "fs.denied"
        }
