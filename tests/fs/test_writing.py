import os
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from acp_server.fs import FsError, Workspace


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def file(root):
    (root / "file").write_text("old")
    return root / "file"


@pytest.mark.parametrize(
    ("policy", "umask", "expected"),
    [("owner", 0o000, (0o600, 0o700)), ("system", 0o022, (0o644, 0o755)), ("system", 0o007, (0o660, 0o770))],
)
def test_new_files_and_directories_get_configured_mode(root, cleanup, policy, umask, expected):
    cleanup.callback(os.umask, os.umask(umask))
    written = Workspace(root, trusted=True, new_file_mode=policy).write_text("a/b/c", "", parents=True)
    assert written.created
    assert (get_mode(root / "a/b/c"), get_mode(root / "a/b")) == expected
    assert os.listdir(root / "a/b") == ["c"]


def test_write_reports_missing_parent_directory(workspace, root):
    with pytest.raises(FsError, match=r"the parent directory of .*create that directory first") as raised:
        workspace.write_text("a/b", "text")
    with pytest.raises(FsError, match="Resource not found: 'a/b'"):
        workspace.edit("a/b", "old", "new")
    assert raised.value.kind == "path_not_found" and not any(root.iterdir())
    (root / "a").mkdir()
    assert workspace.write_text("a/b", "text").created


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o755, 0o4755], ids=oct)
def test_write_preserves_mode(workspace, file, mode):
    file.chmod(mode)
    assert not workspace.write_text(file, "new").created
    workspace.edit(file, "new", "newer")
    assert (file.read_text(), get_mode(file)) == ("newer", mode)


@pytest.mark.requires_root
def test_write_preserves_owner_and_group(workspace, file):
    os.chown(file, 1234, 5678)
    file.chmod(0o6750)
    workspace.write_text(file, "new")
    assert (file.stat().st_uid, file.stat().st_gid, get_mode(file)) == (1234, 5678, 0o6750)


@pytest.mark.requires_root
def test_other_users_file_requires_permission_and_loses_setuid(public_root, run_unprivileged):
    for name, mode in (("theirs", 0o644), ("shared", 0o6777)):
        (public_root / name).write_text("old")
        (public_root / name).chmod(mode)
    outcomes = run_unprivileged(
        "workspace.write_text('theirs', 'new')", "workspace.write_text('shared', 'new')"
    )
    assert outcomes == ["permission_denied", "ok"]
    assert (public_root / "theirs").read_text() == "old"
    assert get_mode(public_root / "shared") == 0o777


def test_write_preserves_extended_attributes(workspace, file):
    try:
        os.setxattr(file, "user.origin", b"\0value")
    except AttributeError, OSError:
        pytest.skip("no extended attributes here")
    workspace.write_text(file, "new")
    assert os.getxattr(file, "user.origin") == b"\0value"


def test_hard_link_is_split_and_audited(workspace, root, outside):
    os.link(outside / "secret.txt", root / "linked")
    workspace.write_text("linked", "first")
    workspace.write_text("linked", "second")
    assert (outside / "secret.txt").read_text() == "outside secret\n"
    assert [event.split_hard_link for event in workspace.audit.get_recent_events()] == [True, False]


def test_write_limit_is_5_mib(workspace, get_outcome):
    assert workspace.write_text("file", "x" * 5 * 1024 * 1024).size_bytes == 5 * 1024 * 1024
    assert get_outcome(workspace.write_text, "file", "x" * 5 * 1024 * 1024, bom=True) == "file_too_large"


def test_file_is_synced_before_rename_and_directory_after(workspace, file, monkeypatch):
    syncs = []
    monkeypatch.setattr(os, "fsync", lambda fd: syncs.append((os.fstat(fd).st_ino, file.read_text())))
    workspace.write_text(file, "new")
    assert syncs == [(file.stat().st_ino, "old"), (file.parent.stat().st_ino, "new")]


@pytest.mark.parametrize(
    ("existed", "killed_after", "expected"),
    [
        (True, "write", "old"),
        (True, "fsync", "old"),
        (True, "rename", "new"),
        (False, "fsync", None),
        (False, "link", "new"),
    ],
)
def test_killed_write_is_atomic_and_next_write_cleans_up(
    workspace, root, file, spawn_script, existed, killed_after, expected
):
    if not existed:
        file.unlink()
    script = f"""
        real = os.{killed_after}
        os.{killed_after} = lambda *args, **more: (real(*args, **more), os.kill(os.getpid(), 9))
        workspace.write_text("file", "new")
    """
    assert spawn_script(root, script).wait() == -signal.SIGKILL
    assert (file.read_text() if file.exists() else None) == expected
    assert all(name == "file" or name.startswith(".") for name in os.listdir(root))
    workspace.write_text(file, "next")
    assert os.listdir(root) == ["file"]


@pytest.mark.parametrize(
    ("mode", "loser_kind"), [("replace", "hash_mismatch"), ("create", "file_already_exists")]
)
def test_exactly_one_racing_thread_wins(root, get_outcome, mode, loser_kind):
    def write_concurrently(name, expected_hash, content):
        workspace = Workspace(root, trusted=True)
        barrier.wait()
        return get_outcome(
            workspace.write_text, name, content, mode=mode, expected_hash=expected_hash, parents=True
        )

    barrier = threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool:
        for name in (f"{iteration}/file" for iteration in range(10)):
            first = mode == "replace" and Workspace(root, trusted=True).write_text(name, "", parents=True)
            outcomes = list(
                pool.map(write_concurrently, [name] * 6, [first.hash if first else None] * 6, "012345")
            )
            assert sorted(outcomes) == [loser_kind] * 5 + ["ok"]
            assert (root / name).read_text() == str(outcomes.index("ok"))


def test_exactly_one_racing_process_wins(workspace, root, spawn_script):
    script = """
        for name, mode, expected in map(str.split, sys.stdin):
            try:
                workspace.write_text(name, str(os.getpid()), mode=mode, expected_hash=expected)
                print("ok")
            except FsError as error:
                print(error.kind)
    """
    writers = [spawn_script(root, script), spawn_script(root, script)]
    for iteration in range(30):
        first = workspace.write_text("file", "first")
        for name, mode, loser_kind in (
            ("file", "replace", "hash_mismatch"),
            (iteration, "create", "file_already_exists"),
        ):
            for writer in writers:
                print(name, mode, first.hash, file=writer.stdin, flush=True)
            outcomes = [writer.stdout.readline().strip() for writer in writers]
            assert sorted(outcomes) == [loser_kind, "ok"]
            assert (root / str(name)).read_text() == str(writers[outcomes.index("ok")].pid)


def test_concurrent_edits_are_not_lost(workspace, root, spawn_script):
    (root / "file").write_text("end")
    script = """
        sys.stdin.read()
        for number in range(25):
            workspace.edit("file", "end", f"{os.getpid()}-{number} end")
    """
    editors = [spawn_script(root, script), spawn_script(root, script)]
    for editor in editors:
        editor.stdin.close()
    assert [editor.wait() for editor in editors] == [0, 0]
    assert len(set((root / "file").read_text().split())) == 51


def test_concurrent_writes_share_new_directory(workspace, root):
    names = {str(number) for number in range(40)}
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda name: workspace.write_text(f"a/b/{name}", name, parents=True), names))
    assert {path.name: path.read_text() for path in (root / "a/b").iterdir()} == {
        name: name for name in names
    }


@pytest.mark.parametrize("path", ["new/", "new/."])
def test_write_to_directory_path_is_parse_error(root, path):
    with pytest.raises(FsError) as raised:
        Workspace(root, trusted=True).write_text(path, "", parents=True)
    assert (raised.value.kind, os.listdir(root)) == ("parse_error", [])


@pytest.mark.parametrize("path", [".acp-server-0.tmp", ".acp-server-0.tmp/unlisted.py"])
def test_temporary_file_names_are_reserved(root, path):
    with pytest.raises(FsError) as raised:
        Workspace(root, trusted=True).write_text(path, "", parents=True)
    assert (raised.value.kind, os.listdir(root)) == ("permission_denied", [])
