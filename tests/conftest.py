import contextlib
import os
import signal
import subprocess
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from support.agents import AgentListener, Host
from support.peers import COMMAND, Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Under nohup, or in a script's background, these are ignored, and every process that we start would
# inherit that. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_sessionstart(session):
    """Stop at once where there is no sandbox: most tests would only wait for their agent until a timeout."""
    if hasattr(session.config, "workerinput"):  # the xdist controller has checked
        return
    with tempfile.TemporaryDirectory() as directory:
        os.mkdir(workspace := f"{directory}/workspace")
        env = {"PATH": os.environ["PATH"], "HOME": directory}
        doctor = subprocess.run([*COMMAND, "doctor"], cwd=workspace, env=env, capture_output=True, text=True)
    if doctor.returncode:
        pytest.exit(f"The tests need the sandbox.\n{doctor.stdout}{doctor.stderr}", returncode=1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("requires_root") and os.geteuid() != 0:
        pytest.skip("requires root")


@pytest.fixture(autouse=True, scope="session")
def _session_home(tmp_path_factory):
    """For fixtures that outlive a test, and so start before `scratch_home`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        for name in [name for name in os.environ if name.startswith(("XDG_", "ACP_SERVER_"))]:
            patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def scratch_home(tmp_path_factory, monkeypatch):
    """Each test's own HOME, which holds acp-server's config and state."""
    home = tmp_path_factory.mktemp("home").resolve()
    monkeypatch.setenv("HOME", str(home))
    return home


@pytest.fixture
def root(tmp_path):
    """An empty workspace directory."""
    (tmp_path / "workspace").mkdir()
    return (tmp_path / "workspace").resolve()


@pytest.fixture
def outside(tmp_path):
    """A directory beside the workspace, with `secret.txt` in it."""
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/secret.txt").write_text("outside secret\n")
    return (tmp_path / "outside").resolve()


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(root, cleanup):
    """Start acp-server in `root`, with these arguments."""
    return lambda *arguments, **popen: cleanup.enter_context(
        contextlib.closing(Server(*arguments, **{"cwd": root} | popen))
    )


@pytest.fixture
def agent_listener(cleanup):
    return cleanup.enter_context(contextlib.closing(AgentListener()))


@pytest.fixture
def start_host(start, agent_listener):
    """Start acp-server with these options, between an editor and an agent that the test controls."""
    return lambda *options, **popen: Host(
        start(*options, *agent_listener.arguments, **popen), agent_listener.accept_agent()
    )
