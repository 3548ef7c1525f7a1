"""Expose the base interpreter of a workspace's virtual environment.

Without it, uv deletes the environment.

The agent can write pyvenv.cfg and the symlinks in bin/, so they only suggest candidates. Of a candidate
that is a Python installation, only the files that belong to Python are exposed.
"""

import glob
import os
import re

from acp_server.fs.errors import FsError
from acp_server.fs.git.files import read_file_prefix
from acp_server.sandbox.plan import is_in_directory
from acp_server.sandbox.read_only_binds import ReadOnlyBinds

_REASON = "the Python of a virtual environment"
_MAX_CONFIG_BYTES = 16384
_EXECUTABLE = re.compile(r"(.*)/bin/(?:python|pypy)[\d.]*t?")
# The prefix may be shared with other software, as ~/.local is.
_PYTHON_FILES = """
    bin/python bin/python[23] bin/python[23].*[0-9t] bin/libpypy* lib*/python[23]* lib*/pypy[23]*
    lib*/libpython* lib/libtcl* lib/libtk* lib/tcl[0-9]* lib/tk[0-9]* include/python[23]* include/pypy[23]*
    lib/libssl.so* lib/libcrypto.so* lib/libsqlite3.so* lib/libffi.so* lib/libz.so* lib/libzstd.so*
    lib/libbz2.so* lib/liblzma.so* lib/libexpat.so* lib/libmpdec.so* lib/libuuid.so* lib/libreadline.so*
    lib/libtinfo*.so* lib/libncurses*.so* lib/libpanel*.so*
"""
# Conda's Python loads the libraries and data of other packages in its environment.
_CONDA_FILES = "lib ssl/cacert.pem ssl/cert.pem share/zoneinfo share/terminfo"


def expose_base_interpreter(binds: ReadOnlyBinds, environment: str) -> set[str]:
    """Return the prefixes of the exposed installations: none unless `environment` is a venv."""
    try:
        config = os.fsdecode(read_file_prefix(f"{environment}/pyvenv.cfg", _MAX_CONFIG_BYTES))
    except FsError, OSError:
        return set()
    if not config:
        return set()
    candidates = {_resolve_internal_symlinks(environment)}
    if home := re.search(r"(?m)^home *= *(/[^\r\n\0]*)", config):
        candidates |= {os.path.normpath(f"{home[1].rstrip()}/{name}") for name in ("python3", "python")}
    return {prefix for executable in candidates if (prefix := _expose_installation(binds, executable))}


def _resolve_internal_symlinks(environment: str) -> str:
    """Return the first path outside `environment` in the symlink chain of its interpreter."""
    path = f"{environment}/bin/python"
    for _ in range(8):
        if not is_in_directory(path, environment):
            break
        try:
            path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        except OSError:
            break
    return path


def _expose_installation(binds: ReadOnlyBinds, executable: str) -> str | None:
    chain = binds.links.resolve_path(executable)
    if not chain or not (match := _EXECUTABLE.fullmatch(chain.target)):
        return None
    prefix = match[1]
    # An agent could have created the files that identify an installation in a directory that it could write.
    if any(binds.links.was_writable(path) for path in (chain.target, f"{prefix}/lib")):
        return None
    landmarks = glob.glob(f"{glob.escape(prefix)}/lib*/py*[0-9t]/os.py")
    if not any(map(binds.links.is_user_owned, landmarks)) or not os.access(chain.target, os.X_OK):
        return None
    binds.expose(executable, _REASON)
    patterns = _PYTHON_FILES.split() + (_CONDA_FILES.split() if os.path.isdir(f"{prefix}/conda-meta") else [])
    names = [name for pattern in patterns for name in glob.glob(pattern, root_dir=prefix or "/")]
    # Python locates its library from the unresolved path, which may lead through a symlink to the prefix.
    alias = os.path.dirname(os.path.dirname(executable))
    for directory in {prefix, alias if os.path.realpath(alias) == prefix else prefix}:
        for name in names:
            binds.expose(f"{directory}/{name}", _REASON)
    return prefix
