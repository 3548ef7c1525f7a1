import pytest

from acp_server.fs import PathRules
from acp_server.fs.history import History
from support.trees import create_files, git


@pytest.fixture
def open_history(root, cleanup):
    def open_history(*roots, **options):
        options.setdefault("rules", PathRules(hide_secrets=True))
        history = History(*roots or [root], **options)
        cleanup.callback(history.close)
        return history

    return open_history


@pytest.fixture
def history(open_history):
    return open_history()


@pytest.fixture
def repository(root):
    """Two branches, a stash, a staged file, an untracked one and an ignored one."""
    git(root, "init", "-q", "-b", "main", "--template=")
    create_files(root, {"a.txt": "one\n", "src/b.txt": "two\n", ".gitignore": "*.db\n"})
    git(root, "add", "-A")
    git(root, "commit", "-qm", "First")
    git(root, "branch", "feature")
    create_files(root, {"a.txt": "stashed\n"})
    git(root, "stash", "-q")
    create_files(root, {"src/b.txt": "staged\n", "notes.md": "untracked\n", "local.db": "ignored\0"})
    git(root, "add", "src")
    return root
