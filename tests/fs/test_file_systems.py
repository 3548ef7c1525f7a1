"""Writes in special cases: other users' files, bind-mounted files, and file systems without flock."""

import errno
import fcntl
import os
import shutil
import stat
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from acp_server.fs import atomic, writing

NOBODY, OWNER, GROUP, ACL_USER, OTHER_USER = 65534, 1234, 5678, 4321, 999
ACL = "system.posix_acl_access"


def get_permissions(path, user, group):
    """Return the subset of "rwx" that the kernel grants `user` and `group` on `path`."""
    script = 'for right in r w x; do test -$right "$0" && printf $right; done'
    command = ["sh", "-c", script, path]
    return subprocess.run(
        command, user=user, group=group, extra_groups=[], capture_output=True
    ).stdout.decode()


def pack_acl(*entries):
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.mark.requires_root
@pytest.mark.parametrize(
    ("owner", "group", "mode", "entries"),
    [
        (OWNER, NOBODY, 0o660, None),
        (OWNER, NOBODY, 0o764, None),
        (NOBODY, GROUP, 0o640, None),
        (
            OWNER,
            GROUP,
            0o660,
            [(1, 6, -1), (2, 7, ACL_USER), (2, 6, NOBODY), (4, 4, -1), (16, 6, -1), (32, 0, -1)],
        ),
        (
            OWNER,
            GROUP,
            0o760,
            [(1, 7, -1), (2, 7, ACL_USER), (2, 6, NOBODY), (4, 4, -1), (16, 6, -1), (32, 0, -1)],
        ),
    ],
    ids=["by group", "executable", "in a foreign group", "by ACL", "with a narrow mask"],
)
def test_write_preserves_access_of_all_users(public_root, run_unprivileged, owner, group, mode, entries):
    file = public_root / "file"
    file.write_text("old")
    try:
        os.setxattr(file, ACL, pack_acl(*entries or [(1, 6, -1), (4, 4, -1), (32, 4, -1)]))
    except AttributeError, OSError:
        pytest.skip("no ACLs here")
    os.chown(file, owner, group)
    file.chmod(mode)
    identities = [
        (OWNER, OWNER),
        (ACL_USER, ACL_USER),
        (OTHER_USER, GROUP),
        (OTHER_USER, NOBODY),
        (OTHER_USER, OTHER_USER),
    ]
    before = [get_permissions(file, *identity) for identity in identities]
    assert (
        run_unprivileged("workspace.write_text('file', 'new')", "workspace.edit('file', 'new', 'newer')")
        == ["ok"] * 2
    )
    assert ([get_permissions(file, *identity) for identity in identities], file.read_text()) == (
        before,
        "newer",
    )


@pytest.mark.requires_root
def test_write_that_locks_out_owner_is_denied_without_acls(public_root, run_unprivileged):
    for name, mode in (("private", 0o660), ("open", 0o666)):
        (public_root / name).write_text("old")
        os.chown(public_root / name, OWNER, NOBODY)
        (public_root / name).chmod(mode)
    no_acls = "delattr(os, 'setxattr')"
    outcomes = run_unprivileged(
        no_acls, "workspace.write_text('private', '')", "workspace.write_text('open', '')"
    )
    assert outcomes == ["ok", "permission_denied", "ok"]
    assert ((public_root / "private").stat().st_uid, (public_root / "private").read_text()) == (OWNER, "old")
    assert not list(public_root.glob(".*"))


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap to mount a file")
def test_write_to_bind_mounted_file_is_denied_with_cause(root, outside):
    (root / "mounted").touch()
    script = """if True:
        from acp_server.fs import *
        workspace = Workspace(".", trusted=True)
        workspace.write_text("plain", "new")
        try:
            workspace.write_text("mounted", "new")
        except FsError as error:
            print(error.kind, error.message)
    """
    mount = ["bwrap", "--dev-bind", "/", "/", "--bind", outside / "secret.txt", root / "mounted"]
    output = subprocess.check_output([*mount, sys.executable, "-c", script], cwd=root, text=True)
    assert output.startswith("permission_denied") and "is a mount point" in output
    assert sorted(os.listdir(root)) == ["mounted", "plain"]
    assert (outside / "secret.txt").read_text() == "outside secret\n"


@pytest.fixture(params=["no locks", "NFS"])
def limited_flock(request, monkeypatch):
    real_flock = fcntl.flock

    def flock(fd, operation):
        if request.param == "no locks":
            raise OSError(errno.ENOLCK, "No locks available")
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real_flock(fd, operation)

    monkeypatch.setattr(fcntl, "flock", flock)


def test_concurrent_edits_are_not_lost_without_flock(workspace, root, limited_flock, monkeypatch):
    for module in (atomic, writing):  # disable the thread locks, so that threads race like processes
        monkeypatch.setattr(module, "get_thread_lock", lambda _: threading.Lock())
    workspace.write_text("file", "end")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: workspace.edit("file", "end", f"{number} end"), range(40)))
    assert len((root / "file").read_text().split()) == 41
    assert os.listdir(root) == ["file"]


def test_abandoned_temporary_files_are_removed_without_flock(workspace, root, limited_flock):
    for slot in (0, 31):
        (root / f".acp-server-{slot}.tmp").touch()
        os.utime(root / f".acp-server-{slot}.tmp", (time.time() - 100,) * 2)
    workspace.write_text("file", "text")
    assert os.listdir(root) == ["file"]
    assert stat.S_IMODE((root / "file").stat().st_mode) == 0o600
