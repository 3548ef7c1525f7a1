"""Small tmpfs mounts that can be filled or made read-only, in a private mount namespace."""

import contextlib
import ctypes
import errno
import itertools
import os
import subprocess

DISK_BYTES = 1024 * 1024

_CLONE_NEWNS = 0x20000


def call_libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def unshare_mount_namespace():
    call_libc("unshare", _CLONE_NEWNS)
    _run_command("mount", "--make-rprivate", "/")


def mount_small_disk(lab, directory):
    """Mount a tmpfs of `DISK_BYTES` on `directory` until `lab` closes."""
    directory.mkdir(exist_ok=True)
    _run_command("mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES},nr_inodes=64", "stress", directory)
    lab.callback(_run_command, "umount", "--lazy", directory)
    return directory


@contextlib.contextmanager
def remount_read_only(disk):
    _run_command("mount", "-o", "remount,bind,ro", disk)
    yield
    _run_command("mount", "-o", "remount,bind,rw", disk)


@contextlib.contextmanager
def exhaust_space(disk, free_bytes=0):
    """Fill `disk` until at most `free_bytes` remain."""
    info = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes(info.f_bavail * info.f_frsize - free_bytes))
    yield
    (disk / "filler").unlink()


@contextlib.contextmanager
def exhaust_inodes(disk):
    try:
        for number in itertools.count():
            (disk / f"filler-{number}").touch()
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
    yield
    for file in disk.glob("filler-*"):
        file.unlink()


def _run_command(*command):
    subprocess.run(command, check=True)
