"""Expose a program with its runtime dependencies, and the files that a command line names."""

import glob
import os
import re
import shutil
from collections.abc import Sequence

from acp_server.fs.errors import quote
from acp_server.sandbox.errors import NotExecutableError, ProgramNotFoundError, SandboxError
from acp_server.sandbox.plan import MountPlan, is_in_directory, is_visible, iter_ancestors
from acp_server.sandbox.read_only_binds import ReadOnlyBinds

_PREFIX_SUBDIRECTORIES = ("lib", "lib64", "libexec", "include", "share")
# Homebrew's programs load libraries through these. The rest of its prefix has databases and logs.
_HOMEBREW_SUBDIRECTORIES = ("Cellar", "opt", "etc")
# These identify a Python environment, a conda environment, and an unpacked Java, Maven or Go.
_INSTALLATION_MARKERS = ("pyvenv.cfg", "conda-meta", "release", "bin/m2.conf", "pkg/tool")
_PACKAGE_FILES = ("package.json", "pyproject.toml", "deno.json")
_SCRIPT_SUFFIXES = (".js", ".mjs", ".cjs", ".ts", ".py")
_SYSTEM_DIRECTORIES = ("/usr", "/opt", "/nix/store", "/gnu/store", "/snap")


def find_program(name: str, cwd: str, search_path: str | None) -> str | None:
    program = shutil.which(os.path.join(cwd, name) if "/" in name else name, path=search_path)
    return program and os.path.join(cwd, program)


def require_program(name: str, cwd: str, search_path: str | None, plan: MountPlan) -> None:
    """Raise `SandboxError` unless the program `name` is executable and visible under `plan`."""
    if not (program := find_program(name, cwd, search_path)):
        if "/" in name and os.path.exists(os.path.join(cwd, name)):
            raise NotExecutableError(f"{quote(name)} is not an executable file", "Run chmod +x on it")
        raise ProgramNotFoundError(
            f"{quote(name)} is not a program on PATH", "Install it, or give its full path"
        )
    if not is_visible(real_path := os.path.realpath(program), plan):
        raise SandboxError(
            f"{quote(real_path)} is hidden, or {quote(name)} is a link that an agent may have made",
            "If it is yours, name its directory with --allow-read",
        )


def expose_command(
    binds: ReadOnlyBinds, command: Sequence[str], cwd: str, search_path: str | None, reason: str
) -> list[str]:
    """Expose the program and the path arguments of `command`, and return their real paths."""
    real_paths = []
    if program := find_program(command[0], cwd, search_path):
        real_paths.append(_expose_with_interpreter(binds, program, search_path, reason))
    for argument in command[1:]:
        for candidate in {argument, argument.partition("=")[2]} - {""}:
            path = os.path.join(cwd, candidate)
            if "\0" not in path and (target := binds.expose(path, reason)):
                binds.scan_depths[target] = None
                real_paths.append(target)
                if os.path.isfile(target) and (
                    target.endswith(_SCRIPT_SUFFIXES) or os.access(target, os.X_OK)
                ):
                    _expose_with_interpreter(binds, path, search_path, reason)
    return [path for path in real_paths if path]


def expose_program(binds: ReadOnlyBinds, path: str, reason: str) -> str | None:
    """Expose the executable at `path` and the installation that contains it."""
    if not (os.path.isfile(path) and os.access(path, os.X_OK)) or not (program := binds.expose(path, reason)):
        return None
    _expose_installation(binds, program, reason)
    return program


def expose_program_directory(binds: ReadOnlyBinds, path: str, reason: str) -> str | None:
    """Expose a directory such as PREFIX/bin, and the parts of PREFIX that its programs need."""
    directory = binds.expose(path, reason)
    if not directory or _is_system_path(directory) or directory in binds.scan_depths:
        return directory
    binds.scan_depths[directory] = 0
    prefix, name = os.path.split(directory)
    if modules := _find_outermost_node_modules(directory):
        binds.expose(modules, reason)
    elif name in ("bin", "sbin", "shims") and not is_in_directory(binds.home, prefix):
        markers = [f"{prefix}/{marker}" for marker in _INSTALLATION_MARKERS]
        if any(_has_marker(binds, marker) for marker in markers):
            binds.expose(prefix, reason)
            binds.scan_depths.setdefault(prefix, 0)
        else:
            # ~/.local/share has every program's data.
            for subdirectory in _PREFIX_SUBDIRECTORIES[: -1 if prefix == f"{binds.home}/.local" else None]:
                binds.expose(f"{prefix}/{subdirectory}", reason)
            for subdirectory in _HOMEBREW_SUBDIRECTORIES if _has_marker(binds, f"{prefix}/Cellar") else ():
                binds.expose(f"{prefix}/{subdirectory}", reason)
        for base in re.findall(r"(?m)^home *= *(/.*)$", _read_user_owned_text(binds, markers[0])):
            expose_program_directory(binds, base, reason)
    return directory


def _expose_with_interpreter(
    binds: ReadOnlyBinds, path: str, search_path: str | None, reason: str
) -> str | None:
    if not (program := binds.expose(path, reason)):
        return None
    _expose_installation(binds, program, reason)
    _expose_package(binds, program, reason)
    executables = [path]
    # pip and uv write "'''exec' PYTHON" on the second line when the path is too long for the first.
    first_lines = _read_user_owned_text(binds, program, 1024)
    if line := re.match(r"#!/bin/sh\n'''exec' ['\"]?([^'\"\n]+?)['\"]? \"", first_lines) or re.match(
        r"#! *(?:/usr/bin/env +(?:-S +)?)?(\S+)", first_lines
    ):
        executables += filter(None, [find_program(line[1], "/", search_path)])
        for interpreter in executables[1:]:
            expose_program(binds, interpreter, reason)
    for executable in executables:
        if os.path.basename(directory := os.path.dirname(executable)) == "bin":
            _expose_python_environment(binds, expose_program_directory(binds, directory, reason), reason)
    return program


def _expose_installation(binds: ReadOnlyBinds, program: str, reason: str) -> None:
    directory = os.path.dirname(program)
    if modules := _find_outermost_node_modules(program):
        binds.expose(modules, reason)
    elif os.path.basename(directory) in ("bin", "sbin"):
        expose_program_directory(binds, directory, reason)


def _expose_package(binds: ReadOnlyBinds, script: str, reason: str) -> None:
    """A script that runs from its source tree loads other files of that tree."""
    if (
        script.endswith(_SCRIPT_SUFFIXES)
        and not _is_system_path(script)
        and not _find_outermost_node_modules(script)
    ):
        for directory in iter_ancestors(script):
            if binds.links.was_writable(script) and not binds.links.was_writable(directory):
                return  # a script in a workspace must not expose the workspace's ancestors
            if any(os.path.exists(f"{directory}/{name}") for name in _PACKAGE_FILES):
                if binds.expose(directory, reason):
                    binds.scan_depths[directory] = None
                return


def _expose_python_environment(binds: ReadOnlyBinds, bin_directory: str | None, reason: str) -> None:
    """Expose the directories that a virtual environment adds to `sys.path`, as for `pip install -e`."""
    if bin_directory and os.path.exists(f"{bin_directory}/../pyvenv.cfg"):
        packages = f"{glob.escape(os.path.dirname(bin_directory))}/lib/*/site-packages"
        for file in (*glob.glob(f"{packages}/*.pth"), *glob.glob(f"{packages}/__editable__*.py")):
            pattern = r"(?m)^(/.*)$" if file.endswith(".pth") else r"': '(/[^']*)'"
            for path in re.findall(pattern, _read_user_owned_text(binds, file)):
                if exposed_path := binds.expose(path, reason):
                    binds.scan_depths[exposed_path] = 0


def _find_outermost_node_modules(path: str) -> str | None:
    """npm installs a package's dependencies as its siblings."""
    parent, separator, _ = f"{path}/".partition("/node_modules/")
    return f"{parent}/node_modules" if separator else None


def _is_system_path(path: str) -> bool:
    return any(is_in_directory(path, directory) for directory in _SYSTEM_DIRECTORIES)


def _has_marker(binds: ReadOnlyBinds, path: str) -> bool:
    return os.path.exists(path) and binds.links.is_user_owned(path)


def _read_user_owned_text(binds: ReadOnlyBinds, path: str, limit: int = 65536) -> str:
    """Return "" if an agent may have written `path`: an agent must not control what is exposed."""
    chain = binds.links.resolve_path(path)
    if not chain or not os.path.isfile(chain.target) or not binds.links.is_user_owned(chain.target):
        return ""
    try:
        with open(chain.target, "rb") as file:
            return os.fsdecode(file.read(limit))
    except OSError:
        return ""
