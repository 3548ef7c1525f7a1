"""External programs that some tests run, which `scripts/setup` installs."""

import os
import shutil
from pathlib import Path

import pytest

# Programs that distributions lack, or package in a version that is too old.
TOOLS_DIRECTORY = Path(__file__).resolve().parents[2] / ".cache/tools/bin"


def require_program(name):
    """Return the path of `name`, preferring TOOLS_DIRECTORY. If missing, skip the test, or fail in CI."""
    search_path = os.pathsep.join([str(TOOLS_DIRECTORY), *os.get_exec_path(), "/usr/sbin"])
    if path := shutil.which(name, path=search_path):
        return path
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not installed: add it to scripts/setup")
    pytest.skip(f"{name} is not installed")
