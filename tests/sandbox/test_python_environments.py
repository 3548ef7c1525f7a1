"""A workspace's virtual environment works although its base interpreter is not on PATH."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from support.programs import require_program
from support.trees import create_files


@pytest.fixture
def interpreter(home):
    """A Python installation in ~/pythons/1, with the symlink ~/pythons/current to it."""
    prefix = home / "pythons/1"
    library = sysconfig.get_path("stdlib")
    create_files(
        prefix, "bin/other", "notes", "lib/other/data", f"lib/{os.path.basename(library)} -> {library}"
    )
    for name in os.listdir(parent := os.path.dirname(library)):
        if name.startswith("libpython"):
            create_files(prefix, f"lib/{name} -> {parent}/{name}")
    shutil.copy(sys.executable, prefix / "bin/python3")
    create_files(home, "pythons/current -> 1")
    return home / "pythons/current/bin/python3"


@pytest.mark.parametrize(("directory", "option"), [(".venv", "--symlinks"), ("api/env", "--copies")])
def test_only_base_interpreter_is_exposed(sandboxed, root, interpreter, directory, option):
    subprocess.run([interpreter, "-m", "venv", "--without-pip", option, root / directory], check=True)
    host = sandboxed()
    assert "/pythons/" in host.sh(f"{directory}/bin/python -c 'import os; print(os.__file__)'")
    host.check(
        read_only=[f"echo >> {interpreter}"],
        absent=[f"cat ~/pythons/1/{name}" for name in ("notes", "bin/other", "lib/other/data")],
    )


def test_uv_run_retains_the_environment(sandboxed, root, interpreter):
    uv = require_program("uv")
    subprocess.run([interpreter, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    create_files(root, ".venv/marker", {"pyproject.toml": '[project]\nname = "a"\nversion = "1"'})
    sandboxed("--allow-read", os.path.realpath(uv)).sh(f"{os.path.realpath(uv)} run --offline python -V")
    assert (root / ".venv/marker").exists()


def test_environment_cannot_expose_other_directories(sandboxed, home):
    create_files(home, "private/bin/python3", "private/lib/python3.15/data")
    (home / "private/bin/python3").chmod(0o755)
    host = sandboxed()
    host.sh(
        "mkdir -p .venv/bin; echo home = ~/private/bin > .venv/pyvenv.cfg;"
        "ln -s ~/private/bin/python3 .venv/bin/python"
    )
    with host.turn():
        host.check(absent=["ls ~/private"])
    create_files(home, "private/lib/python3.15/os.py")
    with host.turn():
        host.check(works=["cat ~/private/lib/python3.15/data"])


def test_bundled_libraries_are_exposed(sandboxed, root, home, interpreter):
    subprocess.run([interpreter, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    create_files(home, "pythons/1/lib/libsqlite3.so.0")
    sandboxed().check(works=["cat ~/pythons/1/lib/libsqlite3.so.0"])


def test_settings_in_a_conda_base_environment_are_filtered(sandboxed, root, home, interpreter):
    subprocess.run([interpreter, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    create_files(home / "pythons/1", "conda-meta/", {"lib/node_modules/npm/npmrc": "a=1\n_authToken=b\n"})
    assert sandboxed().sh("cat ~/pythons/1/lib/node_modules/npm/npmrc") == "a=1\n"
