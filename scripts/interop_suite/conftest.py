import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("interop_suite.scenario")

from interop_suite.processes import kill_processes_with_home  # noqa: E402
from interop_suite.scenario import InteropScenario  # noqa: E402


@pytest.fixture
def agent():
    """The default agent. Tests override it by parametrization."""
    return "qwen"


@pytest.fixture
def realistic():
    """See `InteropScenario.__init__`."""
    return False


@pytest.fixture
def scenario(agent, realistic):
    # Avoid /tmp: Qwen reads denied paths there directly, and the sandbox mounts a private /tmp.
    with tempfile.TemporaryDirectory(prefix="acp-interop-", dir="/var/tmp") as directory:
        scenario = InteropScenario(Path(directory).resolve(), agent, realistic)
        with scenario.model:
            yield scenario
            kill_processes_with_home(scenario.home)
