"""Installs the editors that the interop suite and scripts/screenshot automate.

Zed and Toad's Python interpreter come from conda-forge, and Toad from PyPI. They use 2.5 GB of disk.
"""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = (Path(__file__).resolve().parent.parent / ".cache" / "editors").resolve()

ZED_VERSION, TOAD_VERSION = "0.226.4", "0.6.20"
ZED = CACHE / f"zed-{ZED_VERSION}"
TOAD = CACHE / f"toad-{TOAD_VERSION}"

_REQUIRED_PROGRAMS = ("micromamba", "Xvfb", "openbox", "xdotool", "tmux")
# Zed renders with Vulkan, and its window stays black with Debian 12's Mesa.
_CONDA_PACKAGES = {ZED: (f"zed={ZED_VERSION}", "mesa-lavapipe=26.2.3"), TOAD: ("python=3.14", "pip")}
_PYTHON_PACKAGES = {TOAD: (f"batrachian-toad=={TOAD_VERSION}", "textual==8.2.7")}


def find_missing_programs() -> list[str]:
    """Return the programs required to install or automate the editors that are not on PATH."""
    return [program for program in _REQUIRED_PROGRAMS if not shutil.which(program)]


def install(*editors: Path) -> None:
    """Install each of `editors` that is missing. Safe to call from concurrent processes."""
    CACHE.mkdir(parents=True, exist_ok=True)
    for directory in editors:
        with open(f"{directory}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (directory / "installed").exists():
                _install_editor(directory)
                (directory / "installed").touch()


def _install_editor(directory: Path) -> None:
    print("installing", directory.name, file=sys.stderr, flush=True)
    shutil.rmtree(directory, ignore_errors=True)  # remove a partial installation
    channel = ["--override-channels", "--channel", "conda-forge"]
    _run_installer(
        "micromamba", "create", "--yes", "--prefix", directory, *channel, *_CONDA_PACKAGES[directory]
    )
    if packages := _PYTHON_PACKAGES.get(directory):
        _run_installer(directory / "bin" / "python", "-m", "pip", "install", *packages)


def _run_installer(*command: str | Path) -> None:
    installer = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if installer.returncode:
        sys.exit(f"{installer.stdout}\nAn editor could not be installed.")
