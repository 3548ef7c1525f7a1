"""Runs acp-server with one injected fault in its file access checks: faulty.py FAULT [ARGUMENT...]"""

import sys

from acp_server.cli import main
from acp_server.fs import FileMemory, Workspace, paths, writing


def override_arguments(owner, method, **overrides):
    original = getattr(owner, method)
    setattr(owner, method, lambda *arguments, **kwargs: original(*arguments, **kwargs | overrides))


FAULTS = {
    "reads escape the workspace": lambda: override_arguments(Workspace, "__init__", allow_read=[".."]),
    "writes follow links": lambda: override_arguments(paths.Resolver, "resolve", follow=True),
    "long reads are truncated": lambda: override_arguments(Workspace, "read_text", shorten=True),
    "trust is ignored": lambda: override_arguments(Workspace, "__init__", trusted=True),
    "CRLF is lost": lambda: setattr(writing, "with_crlf", lambda text: text),
    "stale writes pass": lambda: setattr(FileMemory, "require_unchanged", lambda *_: None),
}

if __name__ == "__main__":
    FAULTS[sys.argv.pop(1)]()
    main()
