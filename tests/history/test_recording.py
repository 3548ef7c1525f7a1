import os
import sqlite3
import time

import pytest

from acp_server.fs import Audit, FsError, PathRules, Workspace
from acp_server.fs.history import History, HistoryLimits
from support.trees import create_files, git
from support.turns import get_changes, get_skipped_paths, read_tree, run_shell_script, run_turn, turn

CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"


@pytest.fixture(params=["watched", "scanned"])
def history(request, open_history):
    return open_history(watch=request.param == "watched")


def get_exclusions(history):
    with history.comparing() as comparison:
        return {
            os.path.basename(change.path): (change.kind, change.exclusion_reason)
            for change in comparison.iter_file_changes()
        }


def get_store_bytes(home):
    return sum(file.stat().st_size for file in home.rglob("history.sqlite"))


def test_change_with_same_size_and_mtime_is_detected(root, history):
    create_files(root, {"deep/file": "aaaa"})
    time.sleep(0.05)  # so that the snapshot trusts its stat signature
    original_stat = (root / "deep/file").stat()
    with turn(history):
        (root / "deep/file").write_text("bbbb")
        os.utime(root / "deep/file", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert get_changes(history) == {"deep/file": "modified"}


def test_write_through_hard_link_is_detected(root, outside, history):
    create_files(root, {"one/file": "old", "two/file": "old"}, "three/")
    os.link(root / "one/file", outside / "link")
    run_turn(history, f"echo new > {outside}/link")
    assert get_changes(history) == {"one/file": "modified"}
    run_turn(history, "ln two/file three/link; echo new > three/link")
    assert get_changes(history) == {"two/file": "modified", "three/link": "added"}


@pytest.mark.parametrize("file_watches", [0, 1000])
@pytest.mark.parametrize("script", ["ln {0} {1}; echo new > {1}", "ln {0} {1}; echo new > {1}; rm {1}"])
def test_write_through_link_created_after_last_snapshot_is_detected(
    root, outside, open_history, monkeypatch, script, file_watches
):
    monkeypatch.setattr("acp_server.fs.history.watcher._MAX_FILE_WATCHES", file_watches)
    create_files(root, "one/file", "two/file", "node_modules/")
    history = open_history()
    run_turn(history, script.format("one/file", outside / "link"))
    assert get_changes(history) == {"one/file": "modified"}
    run_shell_script(root, script.format("two/file", "node_modules/link"))
    run_turn(history, "rm two/file")
    history.undo()
    assert (root / "two/file").read_text() == "new\n"


def test_hooks_under_core_hookspath_are_flagged(repository, history):
    git(repository, "config", "core.hooksPath", "tools/checks")
    run_shell_script(
        repository, "git init -q inner; git -C inner config core.hooksPath .; mkdir -p tools/checks"
    )
    entry = run_turn(history, "touch tools/checks/pre-push tools/other inner/pre-commit inner/a.py")
    git(repository, "config", "--unset", "core.hooksPath")
    with history.comparing() as comparison:
        auto_executed_names = [
            os.path.basename(change.path) for change in comparison.iter_file_changes() if change.auto_executed
        ]
    assert auto_executed_names == ["pre-commit", "pre-push"]
    assert entry.summary.auto_executed == 2


def test_hidden_file_in_git_directory_is_redacted(repository, open_history):
    history = open_history(rules=PathRules(hide=["**/.git/token"]))
    run_turn(history, "echo secret > .git/token; echo open > .git/description")
    with history.comparing() as comparison:
        assert [comparison.read_texts(change) for change in comparison.iter_file_changes()] == [
            (b"", b"open\n"),
            None,
        ]


def test_hidden_files_in_moved_directory_are_not_deleted(root, open_history):
    create_files(root, {"app/.env": "TOKEN=1", "app/code": "code", "keys/.ssh/id": "key"})
    history = open_history(record_hidden=False)
    before = read_tree(root)
    run_turn(history, "mv app moved")
    assert history.undo().complete
    assert read_tree(root) == before
    run_turn(history, "mv keys moved")
    assert get_skipped_paths(history.undo()) == {".ssh": "not_recorded", "id": "only_copy"}
    assert (root / "moved/.ssh/id").read_text() == "key"


def test_external_changes_get_separate_entry(root, history):
    run_turn(history, "echo 1 > agents", agent="qwen", session="s", prompt="\nFirst line\nSecond")
    create_files(root, "persons")
    run_turn(history, "true")
    idle, external, first = history.entries()
    assert [idle.kind, external.kind, first.kind] == ["turn", "between", "turn"]
    assert (first.agent, first.session, first.prompt) == ("qwen", "s", "First line")
    assert get_changes(history, external.number) == {"persons": "added"}
    assert get_changes(history) == {"agents": "added"}


def test_snapshot_modifies_nothing_follows_no_symlink_and_opens_no_fifo(repository, outside, history):
    create_files(repository, f"out -> {outside}", f"secret -> {outside}/secret.txt")
    os.mkfifo(repository / "fifo")
    git(repository, "config", "core.fsmonitor", f"touch {outside}/ran")
    paths = [repository, *repository.rglob("*")]
    ctimes = [path.lstat().st_ctime_ns for path in paths]
    entry = run_turn(history, f"echo more >> {outside}/secret.txt")
    assert not entry.summary
    assert [path.lstat().st_ctime_ns for path in paths] == ctimes
    assert os.listdir(outside) == ["secret.txt"]


def test_changes_to_excluded_paths_are_reported(root, open_history):
    create_files(root, "node_modules/a/b/index.js", "env/pyvenv.cfg", "env/lib/x.py", {"big": "x" * 101})
    create_files(root, {"target/CACHEDIR.TAG": CACHE_TAG}, "project/pyvenv.cfg", "project/mine.py")
    history = open_history(limits=HistoryLimits(file_bytes=100))
    run_turn(history, "echo 1 > node_modules/a/b/index.js; rm -r env big target project/mine.py")
    assert get_exclusions(history) == {
        "node_modules": ("modified", "packages"),
        "env": ("deleted", "packages"),
        "target": ("deleted", "cache"),
        "big": ("deleted", "too_large"),
        "mine.py": ("deleted", None),
    }
    outcome = history.undo()
    assert not outcome.complete
    assert get_skipped_paths(outcome)["big"] == "not_recorded"
    assert (root / "project/mine.py").exists()


def test_filling_cache_is_not_a_change(history):
    assert not run_turn(history, "mkdir __pycache__; touch __pycache__/a.pyc; mkfifo pipe").summary


def test_packages_that_git_tracks_are_recorded(repository, history):
    create_files(repository, {"src/node_modules/patched.js": "mine"})
    run_turn(history, "true")
    git(repository, "add", "src/node_modules")
    run_turn(history, "rm -rf .git src")
    assert history.undo().complete
    assert (repository / "src/node_modules/patched.js").read_text() == "mine"


def test_cache_tag_does_not_exclude_recorded_directory(root, history):
    create_files(root, {"work/notes": "mine"})
    before = read_tree(root)
    run_turn(history, f"echo '{CACHE_TAG}' > work/CACHEDIR.TAG; rm work/notes")
    assert history.undo().complete
    assert read_tree(root) == before


@pytest.mark.parametrize("script", ["echo TOKEN=new > .env", "rm .env", "mv .env plain.txt"])
def test_hidden_file_is_restored_but_redacted_without_sandbox(root, history, script):
    create_files(root, {".env": "TOKEN=old\n", "shown": "old\n"})
    before = read_tree(root)
    run_turn(history, f"{script}; echo new > shown")
    patch = b"".join(History(root, watch=False).diff())
    assert b"TOKEN" not in patch
    assert b".env" in patch
    assert b"+new" in patch
    history.undo()
    assert read_tree(root) == before


def test_hidden_paths_are_excluded_under_sandbox(root, open_history):
    create_files(root, {".env": "TOKEN=old\n", "private/data": "old"})
    rules = PathRules(hide=["private/"], hide_secrets=True)
    history = open_history(rules=rules, record_hidden=False)
    run_turn(history, "echo TOKEN=new > .env; echo new > private/data")
    assert get_exclusions(history) == {".env": ("modified", "hidden"), "private": ("modified", "hidden")}
    History(root, watch=False).prepare()  # like `acp-server undo`, which passes no rules
    assert len(history.entries()) == 1


def test_hidden_file_created_by_agent_is_undone_under_sandbox(root, open_history):
    history = open_history(record_hidden=False)
    run_turn(history, "echo run > .envrc; mkdir .ssh; echo key > .ssh/id")
    assert history.undo().complete
    assert os.listdir(root) == []
    assert history.redo().complete
    assert (root / ".ssh/id").read_text() == "key\n"


def test_internal_files_are_not_recorded(root, monkeypatch, open_history, cleanup):
    monkeypatch.setenv("XDG_STATE_HOME", str(root / "state"))
    audit = Audit(root / "audit.jsonl")
    cleanup.callback(audit.close)
    history = open_history(audit=audit)
    run_turn(history, "touch a")
    run_turn(history, "touch b")
    assert [entry.summary.files for entry in history.entries()] == [1, 1]
    assert (root / "state/acp-server").stat().st_mode & 0o777 == 0o700
    workspace = Workspace(root, trusted=True, rules=PathRules(hide_secrets=False, hide=["!state/"]))
    with pytest.raises(FsError, match="hidden"):
        workspace.read_bytes(next(root.rglob("history.sqlite")))
    assert workspace.read_bytes("a").data == b""


def test_find_workspace_prefers_newest_turn(root, open_history):
    create_files(root, "inner/")
    for directory in (root, root / "inner", root):
        run_turn(open_history(directory), "true")
        assert History.find_workspace(root / "inner") == str(directory)


def test_directory_replaced_by_symlink_during_walk_is_not_followed(root, outside, history, monkeypatch):
    create_files(root, "folder/file", "file")
    lstat = os.lstat

    def swap_after_stat(name, **options):
        info = lstat(name, **options)
        if name == "folder":
            monkeypatch.setattr(os, "lstat", lstat)
            run_shell_script(
                root, f"rm -r folder file; ln -s {outside} folder; ln -s {outside}/secret.txt file"
            )
        return info

    monkeypatch.setattr(os, "lstat", swap_after_stat)
    run_turn(history, "rm folder file")
    assert b"outside secret" not in b"".join(history.diff())
    assert "folder/secret.txt" not in get_changes(history)
    assert get_changes(history)["file"] == "deleted"


def test_home_is_never_recorded(root, scratch_home, open_history):
    for directory in (scratch_home, "/"):
        history = open_history(directory)
        open_turn = history.begin()
        assert "never recorded" in open_turn.failure.message
        history.end(open_turn)
    assert not get_store_bytes(scratch_home)
    assert open_history(root, scratch_home).roots == [str(root)]


@pytest.mark.parametrize(
    ("limits", "expected_text"), [({"files": 2}, "over 2 files"), ({"quota_bytes": 10}, "needs more than")]
)
def test_turn_with_failed_snapshot_is_never_undone(root, outside, open_history, limits, expected_text):
    run_turn(open_history(), "echo 1 > first")
    create_files(outside, {"a": os.urandom(99).hex()}, "b", "c")
    limited = open_history(root, outside, limits=HistoryLimits(**limits))
    open_turn = limited.begin()
    assert expected_text in open_turn.failure.message
    with pytest.raises(FsError, match="is running"):
        open_history().undo()
    limited.end(open_turn)
    with pytest.raises(FsError, match="Turn 2 was not recorded"):
        open_history().undo()
    assert open_history().undo(1).complete


def test_turn_with_failed_end_is_ended_by_next_snapshot(root, scratch_home, history, monkeypatch):
    create_files(root, {"mine": "mine"})

    def get_disk_usage(_):
        """Report a full disk once the store has grown."""
        return 10**12, 0, 0 if get_store_bytes(scratch_home) > 5_000_000 else 10**12

    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", get_disk_usage)
        with pytest.raises(FsError, match="MiB free"):
            run_turn(history, "rm mine; head -c 20000000 /dev/urandom > data")
        assert "end could not be recorded" in history.entries()[0].failure
        assert get_store_bytes(scratch_home) < 500_000
    assert history.undo().complete
    assert os.listdir(root) == ["mine"]


def test_low_disk_space_blocks_turn_but_not_undo(root, history, monkeypatch):
    run_turn(history, "touch a")
    monkeypatch.setattr("shutil.disk_usage", lambda _: (10**12, 0, 10**6))
    open_turn = history.begin()
    history.end(open_turn)
    assert "MiB free" in open_turn.failure.message
    assert history.undo(1).complete


def test_quota_prunes_oldest_turns(root, scratch_home, open_history):
    history = open_history(limits=HistoryLimits(quota_bytes=5_000_000))
    for _ in range(8):
        before = read_tree(root)
        run_turn(history, "head -c 1200000 /dev/urandom > data")
        assert get_store_bytes(scratch_home) <= 5_000_000
    assert 1 <= len(history.entries()) < 5
    assert history.undo().complete
    assert read_tree(root) == before


def test_pruning_retains_running_turn_and_is_not_reported_as_corruption(root, open_history):
    slow, busy = open_history(), open_history(limits=HistoryLimits(quota_bytes=3_000_000))
    run_turn(slow, "head -c 900000 /dev/urandom > early")
    run_turn(slow, "head -c 900000 /dev/urandom > early; echo mine > notes")
    before = read_tree(root)
    patch = slow.diff(1)
    next(patch)
    with turn(slow) as entry:
        run_shell_script(root, "rm early notes")
        for _ in range(3):
            run_turn(busy, "head -c 900000 /dev/urandom > data")
        assert slow.entries()[-1].number == entry.number
    with pytest.raises(FsError, match="just been pruned"):
        list(patch)
    assert slow.undo(entry.number).complete
    assert read_tree(root) == before


def test_corrupt_object_is_never_restored(root, scratch_home, history):
    create_files(root, {"a": "first", "b": "second"})
    run_turn(history, "echo new > a; echo new > b")
    with history.comparing() as comparison:
        a, b = (change.before.digest for change in comparison.iter_file_changes())
    with sqlite3.connect(next(scratch_home.rglob("history.sqlite"))) as sql:
        sql.execute(
            "UPDATE objects SET data = (SELECT data FROM objects WHERE digest = ?) WHERE digest = ?", (b, a)
        )
    sql.close()
    assert get_skipped_paths(history.undo()) == {"a": "failed"}
    assert {name: content for name, (_, content) in read_tree(root).items()} == {
        "a": b"new\n",
        "b": b"second",
    }


def test_corrupt_store_is_reported_until_forgotten(root, scratch_home, history):
    run_turn(history, "echo 1 > a")
    next(scratch_home.rglob("history.sqlite")).write_bytes(b"junk" * 5000)
    open_turn = history.begin()
    history.end(open_turn)
    assert "--forget" in open_turn.failure.message
    history.forget()
    assert history.entries() == []
    history.prepare()
    with pytest.raises(FsError, match="was not recorded"):  # its entry was saved once the store was writable
        history.undo()
    run_turn(history, "rm a")
    assert history.undo().complete
    assert (root / "a").read_text() == "1\n"


def test_change_is_detected_after_inotify_queue_overflow(root, open_history):
    create_files(root, "busy/a", "busy/b", "quiet/file")
    history = open_history()
    with turn(history), open("/proc/sys/fs/inotify/max_queued_events") as limit:
        for number in range(min(int(limit.read()), 100_000) + 1):
            os.utime(root / "busy" / "ab"[number % 2])
        (root / "quiet/file").write_text("last")
    assert get_changes(history) == {"quiet/file": "modified"}


def test_last_change_is_stable_when_changes_pause(root, history):
    def poll_last_change():
        time.sleep(0.3)  # without a watcher, polling backs off between scans
        return history.poll_last_change()

    with turn(history):
        assert history.poll_last_change() is None
        create_files(root, "a")
        while (first := poll_last_change()) is None:
            pass
        assert poll_last_change() == first
    assert history.poll_last_change() is None
