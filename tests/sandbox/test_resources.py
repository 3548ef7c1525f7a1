"""The sandbox's file masks, tmpfs limits and state directory."""

import os
import subprocess

import pytest

from support.peers import COMMAND
from support.sandboxes import wait_until as wait_until
from support.trees import create_files

UNPRIVILEGED = ["unshare", "--map-user=1234", "--map-group=1234"]
RESTRICT_DIRECTORIES = """
    for directory in ~/go/pkg/mod/a ~/.cargo/registry/new ~/private; do
        mkdir -p $directory/b/c; touch $directory/b/c/file; chmod -R a-w $directory; chmod 0 $directory/b
    done
    ln -s ~/code/app/read-only ~/link; chmod 0 ~
"""


def test_mask_produces_no_inotify_events(sandboxed, root):
    create_files(root, {".env.local": "KEY=1", "control": ""})
    host = sandboxed()
    host.agent.run(
        "import ctypes, sys; libc = ctypes.CDLL(None); sys.inotify_fd = libc.inotify_init();"
        "[libc.inotify_add_watch(sys.inotify_fd, name, 0xFFF) for name in (b'.env.local', b'control')]"
    )
    with open(os.devnull, "w") as null_device:
        null_device.write("from the host")
    host.check(works=["echo > /dev/null"], denied=["cat .env.local", "echo > .env.local"])
    host.check(read_only=["chmod 600 .env.local", "touch -c .env.local"], works=["echo > control"])
    watch_descriptors = host.agent.run(
        "import struct, sys;"
        "result = [event[0] for event in struct.iter_unpack('iIII', os.read(sys.inotify_fd, 65536))]"
    )
    assert set(watch_descriptors) == {2}


def test_tmpfs_mounts_together_are_limited_to_half_of_memory(sandboxed):
    host = sandboxed()
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    rows = host.sh("stat -f -c '%S %b %c' /tmp /var/tmp /dev/shm /").splitlines()
    limits = [[int(field) for field in row.split()] for row in rows]
    sizes = [block_size * block_count for block_size, block_count, _ in limits]
    writable_inode_count = sum(inode_count for *_, inode_count in limits[:3])
    assert all(map(all, limits)) and sum(sizes) + writable_inode_count * 1024 < memory_bytes / 2
    assert sizes[0] >= memory_bytes // 4
    host.check(works=[f"fallocate -l 8M {directory}/a" for directory in ("/tmp", "/var/tmp", "/dev/shm")])
    assert "No space left" in host.outcome(f"fallocate -l {sizes[0] + 4096} /tmp/b")


@pytest.mark.parametrize("is_killed", [False, True])
def test_state_directory_is_removable(sandboxed, home, root, is_killed):
    create_files(home, ".cargo/registry/old", "code/app/read-only/")
    (root / "read-only").chmod(0o500)
    state_directory = home / ".local/state/acp-server"
    host = sandboxed(command=[*UNPRIVILEGED, *COMMAND])
    with host.turn():
        host.sh(RESTRICT_DIRECTORIES)
    if is_killed:
        host.editor.process.kill()
        search = [*UNPRIVILEGED, "find", state_directory, "-type", "d", "!", "-perm", "-700"]
        wait_until(lambda: not subprocess.run(search, capture_output=True).stdout)
    else:
        host.end()
    subprocess.run([*UNPRIVILEGED, "rm", "-rf", state_directory], check=True)
    assert (root / "read-only").stat().st_mode & 0o777 == 0o500
