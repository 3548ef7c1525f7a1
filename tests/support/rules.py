"""Helpers to check which operations a workspace's path rules deny."""

import pytest

from acp_server.fs import FsError, PathRules, Workspace


def open_workspace(root, **rules):
    return Workspace(root, trusted=True, rules=PathRules(**rules))


def write_file(path, text="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def get_denial(operation, *arguments, **options):
    """Return the denial's message, or None if `operation` succeeds."""
    try:
        operation(*arguments, **options)
    except FsError as error:
        assert error.kind == "permission_denied", error
        return error.message
    return None


def get_write_denial(files, path, **options):
    return get_denial(files.write_text, path, "new", parents=True, **options)


def parametrize_paths(words):
    return pytest.mark.parametrize("path", words.split())
