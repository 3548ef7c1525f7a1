"""The agent's shadow copy of a submodule's .git file, which each switch rewrites under submodule.recurse."""

import os

from acp_server.sandbox.git import disk

_MAX_GITFILE_BYTES = 8192


class ShadowGitfile:
    def __init__(self, real_path: str, shadow_path: str) -> None:
        self.real_path, self.shadow_path = real_path, shadow_path
        # If the user moves the submodule, the mount moves with it, and git rewrites the file in place.
        self.fd = os.open(real_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        disk.replace_file(shadow_path, os.pread(self.fd, _MAX_GITFILE_BYTES, 0))

    def synchronise(self) -> None:
        """Update the shadow copy from the real file. Nothing is written back."""
        if (content := os.pread(self.fd, _MAX_GITFILE_BYTES, 0)) and content != disk.read_file(
            self.shadow_path
        ):
            disk.overwrite_file(self.shadow_path, content)
