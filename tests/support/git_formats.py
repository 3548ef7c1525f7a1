"""Make a test's git commands use a current git, and create repositories in a given format."""

import os

from support.programs import require_program

FORMATS = {
    "default": {},
    "reftable": {"GIT_DEFAULT_REF_FORMAT": "reftable"},
    # This variable makes git split every index that it writes, with no setting in the repository.
    "split-sha256": {"GIT_TEST_SPLIT_INDEX": "1", "GIT_DEFAULT_HASH": "sha256"},
    "reftable-sha256": {"GIT_DEFAULT_REF_FORMAT": "reftable", "GIT_DEFAULT_HASH": "sha256"},
}


def use_current_git(monkeypatch, repository_format="default"):
    directory = os.path.dirname(os.path.realpath(require_program("git")))
    monkeypatch.setenv("PATH", directory, prepend=os.pathsep)
    for name, value in FORMATS[repository_format].items():
        monkeypatch.setenv(name, value)
