"""Group commit: each write is still durable and ordered, and is not blocked by other writes."""

import asyncio
import fcntl
import os
import stat
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.fs import Audit, FsError, Workspace, locks
from acp_server.operations import writer
from acp_server.operations.writer import GroupWriter
from support.peers import TIMEOUT_SECONDS
from support.trees import create_files


def run_with_timeout(main):
    return asyncio.run(asyncio.wait_for(main(), TIMEOUT_SECONDS))


def run_concurrently(*writes):
    async def main():
        return await asyncio.gather(*map(GroupWriter().submit, writes), return_exceptions=True)

    return run_with_timeout(main)


@pytest.fixture
def long_stall_timeout(monkeypatch):
    monkeypatch.setattr(writer, "_STALL_SECONDS", 2 * TIMEOUT_SECONDS)


def test_write_completes_after_file_sync_rename_and_directory_sync(root, monkeypatch, long_stall_timeout):
    names = [f"{directory}/{index}" for directory in "ab" for index in range(20)]
    create_files(root, *names)
    log, fsync, rename = [], os.fsync, os.rename

    def record_fsync(fd):
        info, start_index = os.fstat(fd), len(log)
        fsync(fd)
        log.append(("directory" if stat.S_ISDIR(info.st_mode) else "file", info.st_ino, start_index))

    def record_rename(source, name, **dir_fds):
        inode = os.stat(source, dir_fd=dir_fds["src_dir_fd"]).st_ino
        rename(source, name, **dir_fds)
        log.append(("rename", inode, None))

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(os, "rename", record_rename)
    audit = Audit(on_event=lambda event: log.append(("done", os.stat(event.path).st_ino, None)))
    workspace = Workspace(root, trusted=True, audit=audit)
    run_concurrently(*(workspace.write_text_in_steps(name, name) for name in names))

    log_indexes = {entry[:2]: index for index, entry in enumerate(log)}
    for path in (root / name for name in names):
        sync_index, rename_index, done_index = (
            log_indexes[kind, path.stat().st_ino] for kind in ("file", "rename", "done")
        )
        directory = "directory", path.parent.stat().st_ino
        assert sync_index < rename_index and any(
            entry[:2] == directory and entry[2] > rename_index for entry in log[:done_index]
        )
    assert sum(kind == "directory" for kind, *_ in log) < len(names) / 2


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), min_size=1, max_size=70))
def test_concurrent_edits_are_not_lost_and_fail_independently(tmp_path_factory, edits):
    root = tmp_path_factory.mktemp("edits")
    create_files(root, dict.fromkeys("abc", "END"))
    workspace = Workspace(root, trusted=True)
    results = run_concurrently(
        *(
            workspace.edit_in_steps(name, "END" if matches else "absent", f"{index} END")
            for index, (name, matches) in enumerate(edits)
        )
    )
    assert [not isinstance(result, FsError) for result in results] == [matches for _, matches in edits]
    for name in "abc":
        expected = [index for index, edit in enumerate(edits) if edit == (name, True)]
        assert sorted(map(int, (root / name).read_text().split()[:-1])) == expected
    assert sorted(os.listdir(root)) == ["a", "b", "c"]


def test_failed_directory_sync_fails_every_write_in_group(root, monkeypatch, long_stall_timeout):
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: fsync(-1 if stat.S_ISDIR(os.fstat(fd).st_mode) else fd))
    workspace = Workspace(root, trusted=True)
    results = run_concurrently(*(workspace.write_text_in_steps(str(index), "") for index in range(10)))
    assert all(isinstance(result, FsError) for result in results)


@pytest.mark.parametrize("stall_cause", ["locked", "hung"])
def test_stalled_directory_does_not_block_others(root, monkeypatch, cleanup, stall_cause):
    create_files(root, "stuck/", "free/")
    stalled_fd, resume_event, fsync = os.open(root / "stuck", os.O_RDONLY), threading.Event(), os.fsync
    cleanup.callback(os.close, stalled_fd)
    cleanup.callback(resume_event.set)
    if stall_cause == "locked":
        monkeypatch.setattr(writer, "_STALL_SECONDS", 2 * TIMEOUT_SECONDS)
        monkeypatch.setattr(locks, "_LOCK_TIMEOUT_SECONDS", 2 * TIMEOUT_SECONDS)
        fcntl.flock(stalled_fd, fcntl.LOCK_EX)
    else:  # as on a network file system whose server is unreachable
        monkeypatch.setattr(
            os, "fsync", lambda fd: (os.fstat(fd).st_size == 5 and resume_event.wait(), fsync(fd))
        )
    workspace, write_count = Workspace(root, trusted=True), writer._MAX_IN_FLIGHT + 10

    async def main():
        submit = GroupWriter().submit
        writes = [
            submit(workspace.write_text_in_steps(f"{directory}/{index}", directory), directory)
            for index in range(write_count)
            for directory in ("stuck", "free")
        ]
        await asyncio.gather(*writes[1::2])
        assert not any(write.done() for write in writes[::2])
        fcntl.flock(stalled_fd, fcntl.LOCK_UN)
        resume_event.set()
        await asyncio.gather(*writes)

    run_with_timeout(main)
    assert len(os.listdir(root / "stuck")) == len(os.listdir(root / "free")) == write_count


def test_replaced_files_are_closed_after_response_without_leaks(root, monkeypatch, cleanup):
    names = list(map(str, range(30)))
    create_files(root, "first", *names)
    first_stat, close_allowed, close = (root / "first").stat(), threading.Event(), os.close
    cleanup.callback(close_allowed.set)
    monkeypatch.setattr(
        os,
        "close",
        lambda fd: (os.path.samestat(os.fstat(fd), first_stat) and close_allowed.wait(), close(fd)),
    )
    workspace, group_writer = Workspace(root, trusted=True), GroupWriter()

    async def main():
        initial_fd_count = len(os.listdir("/dev/fd"))
        await group_writer.submit(workspace.write_text_in_steps("first", "new"))
        await asyncio.gather(
            *(group_writer.submit(workspace.write_text_in_steps(name, "new")) for name in names)
        )
        close_allowed.set()
        group_writer._executor.shutdown()
        assert len(os.listdir("/dev/fd")) <= initial_fd_count

    run_with_timeout(main)
    assert {path.read_text() for path in root.iterdir()} == {"new"}
