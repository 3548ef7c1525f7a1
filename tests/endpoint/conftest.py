import fcntl
import os

import pytest


@pytest.fixture
def unlock_directory(root, cleanup):
    """Lock the directory `slow`, which blocks writes to it until the returned function is called."""
    (root / "slow").mkdir()
    (root / "slow/file").write_text("old")
    directory_fd = os.open(root / "slow", os.O_RDONLY)
    cleanup.callback(os.close, directory_fd)
    fcntl.flock(directory_fd, fcntl.LOCK_EX)
    return lambda: fcntl.flock(directory_fd, fcntl.LOCK_UN)
