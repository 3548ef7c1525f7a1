"""File systems that open one file under several names: real FUSE mounts in a private namespace."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.peers import COMMAND
from support.programs import require_program
from support.sandboxes import wait_until

AS_NOBODY = ["--map-user=65534", "--map-group=65534", "--keep-caps"]


class MountedImage:
    """`prefix` runs a command in the namespace that has the mount."""

    def __init__(self, path, prefix):
        self.path, self.prefix = path, prefix

    def build_command(self, cwd):
        return [*self.prefix, "env", "-C", str(cwd), *COMMAND]

    def run_shell(self, script):
        return subprocess.check_output([*self.prefix, "env", "-C", self.path, "sh", "-ec", script], text=True)

    def run_sandboxed(self, script, *options, cwd=None):
        command = [*self.build_command(cwd or self.path), "run", *options, "--", "sh", "-c", script]
        return subprocess.run(command, capture_output=True, text=True)

    def set_short_name(self, path, short_name):
        statement = f"import os; os.setxattr({path!r}, 'system.ntfs_dos_name', b{short_name!r})"
        self.run_shell(shlex.join([sys.executable, "-I", "-S", "-c", statement]))


@pytest.fixture
def mount_image(tmp_path, cleanup):
    """Mount an empty NTFS image, or exFAT, whose driver needs a loop device and therefore root."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs read and write access to /dev/fuse")

    def mount(path, kind="case-insensitive"):
        path.mkdir(exist_ok=True)
        image = tmp_path / "image"
        image.touch()
        os.truncate(image, 8 << 20)
        if kind == "exfat":
            subprocess.run([require_program("mkfs.exfat"), image], check=True, capture_output=True)
            losetup = require_program("losetup")
            device = subprocess.check_output([losetup, "--find", "--show", image], text=True).strip()
            cleanup.callback(subprocess.run, [losetup, "--detach", device], check=True)
            namespaces, driver = ["-m"], [require_program("mount.exfat-fuse"), "-d", device, path]
        else:
            subprocess.run([require_program("mkntfs"), "-FQ", image], check=True, capture_output=True)
            options = "no_detach" + ",ignore_case" * (kind == "case-insensitive")
            namespaces, driver = ["-U", "-m"], [require_program("lowntfs-3g"), "-o", options, image, path]
        # As root of a user namespace, ntfs-3g would fail in setgroups.
        unshare = ["unshare", *namespaces, *(AS_NOBODY if "-U" in namespaces else ())]
        process = subprocess.Popen([*unshare, *driver], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        escaped_path = str(path).replace(" ", r"\040")
        wait_until(lambda: escaped_path in Path(f"/proc/{process.pid}/mounts").read_text())
        prefix = ["nsenter", "--preserve-credentials", *namespaces, "-t", str(process.pid)]
        if kind == "exfat":  # a block device's driver deadlocks if its own exit is what unmounts it
            cleanup.callback(subprocess.run, [*prefix, "umount", path], check=True)
        return MountedImage(path, prefix)

    return mount


@pytest.mark.parametrize("kind", ["case-insensitive", pytest.param("exfat", marks=pytest.mark.requires_root)])
def test_start_fails_and_writes_nothing(mount_image, root, kind):
    image = mount_image(root, kind)
    image.run_shell("echo secret > .env")
    result = image.run_sandboxed("cat .ENV; echo > .ENV")
    assert (result.returncode, result.stdout) == (125, "")
    assert f"also opens '{root}/.env' as '.ENV'" in result.stderr and "Move the directory" in result.stderr
    assert image.run_shell("ls -A; cat .env") == ".env\nsecret\n"


def test_repository_without_secrets_is_rejected(mount_image, root):
    image = mount_image(root)
    image.run_shell("git init -q --template=")
    assert image.run_sandboxed("echo >> .git/CONFIG").returncode == 125
    assert image.run_shell("ls .git") == "config\nhead\nobjects\nrefs\n"


def test_case_sensitive_mount_works_with_names_that_differ_in_case(mount_image, root):
    image = mount_image(root, "case-sensitive")
    image.run_shell("git init -q; echo secret | tee .env > .ENV; echo a > file; echo b > FILE; touch ENV~1")
    result = image.run_sandboxed("cat file FILE; ! cat .env && ! cat .ENV")
    assert (result.returncode, result.stdout) == (0, "a\nb\n"), result.stderr


def test_nested_mount_is_rejected_and_remedy_works(mount_image, root):
    image = mount_image(root / "usb [1]")
    image.run_shell("echo secret > .env")
    result = image.run_sandboxed("cat usb*/.ENV", cwd=root)
    assert result.returncode == 125
    options = shlex.split(re.search(r"--hide '.*'", result.stderr)[0])
    result = image.run_sandboxed("echo started; ! cat usb*/.ENV", *options, cwd=root)
    assert (result.returncode, result.stdout) == (0, "started\n")


@pytest.mark.parametrize(
    ("option", "name", "status"),
    [("--allow-read", "notes", 0), ("--allow-read", "id_rsa", 125), ("--allow-write", "notes", 125)],
)
def test_allowed_directory_is_rejected_only_if_rules_apply(mount_image, root, home, option, name, status):
    image = mount_image(home / "usb")
    image.run_shell(f"echo text > {name}")
    assert image.run_sandboxed(f"cat ~/usb/{name.upper()}", option, image.path, cwd=root).returncode == status


def test_session_is_rejected_and_agent_keeps_running(mount_image, sandboxed, root, home):
    image = mount_image(home / "usb")
    image.run_shell("echo secret > .env")
    host = sandboxed(command=image.build_command(root))
    assert "also opens" in host.get_session_error(image.path)
    with host.turn():
        host.check(works=["touch file"], absent=["cat ~/usb/.ENV"])


def test_secret_in_initially_empty_mount_stops_agent(mount_image, sandboxed, root):
    image = mount_image(root)
    host = sandboxed(command=image.build_command(root))
    image.run_shell("echo secret > .env")
    assert host.agent.receive_line() is None
    assert host.editor.finish() != 0 and "also opens" in host.editor.stderr


def test_short_name_is_rejected_by_sandbox_and_endpoint(mount_image, start, root):
    image = mount_image(root, "case-sensitive")
    image.run_shell("git init -q; echo secret > .env; echo text > notes~1")
    image.set_short_name(".env", "ENV~1")
    image.set_short_name(".git", "GIT~1")
    assert image.run_shell("cat ENV~1") == "secret\n"
    assert "as 'ENV~1'" in image.run_sandboxed("cat ENV~1").stderr
    endpoint = start(command=image.build_command(root))
    for response in (endpoint.read(root / "ENV~1"), endpoint.write(root / "GIT~1/notes", "")):
        assert "alias" in response["error"]["message"]
    assert endpoint.read(root / "notes~1")["result"]["content"] == "text\n"


def test_request_cannot_create_protected_name_with_trailing_dot(start, root):
    endpoint = start("--protect", "Makefile")
    assert "protected" in endpoint.write(root / "Makefile. .", "")["error"]["message"]
    assert "result" in endpoint.write(root / "notes.", "")
