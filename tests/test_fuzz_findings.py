"""Regression tests for inputs that scripts/fuzz found."""

import pytest

from acp_server.fs import FsError, Workspace
from support.trees import git, isolate_git


@pytest.mark.parametrize(
    ("config", "hooks_directory"),
    [
        ("[core]\n\thooksPath = my\\\nhooks\n", "myhooks"),
        ("[core]\r\n\thooksPath = my\\\r\nhooks\r\n", "myhooks"),
        ('[core]\n\thooksPath = "my\\\n hooks"\n', "my hooks"),
        ("[core]\n\thooksPath = \\\n\t\tmyhooks\n", "myhooks"),
        ("[core]\n\tpager = true && \\\n\t[ -t 1 ] && less\n\thooksPath = myhooks\n", "myhooks"),
        ("[user] [core] hooksPath = myhooks\n", "myhooks"),
        ("[core]\n\thooksPath = my\\thooks\n", "my\thooks"),
    ],
)
def test_hooks_path_is_protected_in_any_config_syntax(tmp_path, monkeypatch, config, hooks_directory):
    isolate_git(tmp_path / "home", monkeypatch)
    root = tmp_path / "project"
    git(tmp_path, "init", root)
    with open(root / ".git/config", "a", newline="") as file:
        file.write(config)
    assert git(root, "config", "core.hooksPath") == hooks_directory + "\n"

    with pytest.raises(FsError) as exc_info:
        Workspace(root, trusted=True).write_text(f"{hooks_directory}/pre-commit", "", parents=True)
    assert exc_info.value.kind == "permission_denied"
