"""The stale-write guard: a change that a session has not read is never overwritten."""

import mmap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.fs import Caller, FileMemory, FsError, Workspace, memory

STALE = "hash_mismatch"


@pytest.fixture
def caller():
    return Caller(memory=FileMemory())


@pytest.fixture
def file(root):
    (root / "file").write_text("one\ntwo\nthree\n")
    return root / "file"


@pytest.fixture
def write(workspace, get_outcome, caller):
    return lambda name="file", writer=caller: get_outcome(workspace.write_text, name, "mine", caller=writer)


@pytest.mark.parametrize("deny_once", [False, True])
@pytest.mark.parametrize(
    ("content_at_read", "later_content", "is_stale"),
    [("old", "old", False), ("old", "new", True), ("old", None, True), (None, "new", True)],
    ids=["saved unchanged", "changed", "removed", "created"],
)
def test_write_is_denied_until_change_is_read(
    workspace, file, get_outcome, write, content_at_read, later_content, is_stale, deny_once
):
    def set_content(text):
        file.unlink(missing_ok=True)
        if text:
            file.write_text(text)

    caller = Caller(memory=FileMemory(refuse_once=deny_once))
    set_content(content_at_read)
    get_outcome(workspace.read_text, file, caller=caller)
    set_content(later_content)
    assert write(writer=caller) == (STALE if is_stale else "ok")
    assert write(writer=caller) == (STALE if is_stale and not deny_once else "ok")
    get_outcome(workspace.read_text, file, caller=caller)
    assert write(writer=caller) == "ok"


def test_deny_once_applies_to_each_change(workspace, file, write):
    caller = Caller(memory=FileMemory(refuse_once=True))
    workspace.read_text(file, caller=caller)
    file.write_text("second")
    assert write(writer=caller) == STALE
    file.write_text("and a third")
    assert [write(writer=caller), write(writer=caller)] == [STALE, "ok"]


@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_count_once_they_cover_file(workspace, file, get_outcome, encoding, delegated):
    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(st.integers(1, 6), st.none() | st.integers(0, 5)), max_size=5))
    def check_example(windows):
        caller = Caller(memory=FileMemory())
        workspace.write_text(file, "old", caller=caller)
        file.write_text("1\n2\n3\n4\n5", encoding)
        unread = {1, 2, 3, 4, 5}
        for line, limit in windows:
            if delegated:
                workspace.delegate_read(str(file), caller, line=line, limit=limit).succeed()
            else:
                workspace.read_text(file, line=line, limit=limit, caller=caller)
            unread -= set(range(line, 6 if limit is None else line + limit))
        assert get_outcome(workspace.write_text, file, "mine", caller=caller) == (STALE if unread else "ok")

    check_example()


def test_windows_of_different_versions_do_not_accumulate(workspace, file, caller, write):
    workspace.read_text(file, caller=caller)
    file.write_text("a\nb\n")
    workspace.read_text(file, limit=1, caller=caller)
    file.write_text("A\nb\n")
    workspace.read_text(file, line=2, caller=caller)
    assert write() == STALE
    workspace.read_text(file, limit=1, caller=caller)
    assert write() == "ok"


def test_window_suffices_for_unchanged_file(workspace, file, caller, write):
    workspace.read_text(file, limit=1, caller=caller)
    assert write() == "ok"


def test_large_file_can_be_read_by_pages_or_bytes(workspace, file, caller, write):
    workspace.read_text(file, caller=caller)
    file.write_text("line\n" * 110_000)
    page = workspace.read_text(file, line=1, caller=caller)
    while page.next_cursor:
        assert write() == STALE
        page = workspace.read_text(file, cursor=page.next_cursor, caller=caller)
    assert write() == "ok"
    file.write_bytes(b"\0\1\2\3")
    workspace.read_bytes(file, max_bytes=2, caller=caller)
    assert write() == STALE
    workspace.read_bytes(file, offset=2, caller=caller)
    assert write() == "ok"


def test_merged_gaps_never_count_as_read(workspace, file, caller, write):
    workspace.read_text(file, caller=caller)
    file.write_text("x\n" * 600)
    for line in [*range(1, 601, 2), *range(2, 599, 2)]:
        workspace.read_text(file, line=line, limit=1, caller=caller)
    assert write() == STALE
    workspace.read_text(file, line=300, caller=caller)
    assert write() == "ok"


def test_copy_is_independent(workspace, file, caller, write):
    workspace.read_text(file, caller=caller)
    fork = Caller(memory=caller.memory.copy())
    file.write_text("changed")
    assert write(writer=fork) == STALE
    workspace.read_text(file, caller=fork)
    assert [write(), write(writer=fork)] == [STALE, "ok"]


def test_evicted_file_must_be_reread(workspace, file, caller, write, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_FILES", 2)
    workspace.read_text(file, caller=caller)
    assert [write(name) for name in "abc"] == ["ok"] * 3
    file.write_text("changed\nunseen\n")
    assert [write(), write(writer=Caller(memory=caller.memory.copy()))] == [STALE, STALE]
    workspace.read_text(file, limit=1, caller=caller)
    assert write() == STALE
    workspace.read_text(file, caller=caller)
    assert write() == "ok"


def test_evicted_session_must_reread_file(workspace, file, write, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_SESSIONS", 2)
    memories = memory.FileMemoryCache()
    for name in "abc":
        workspace.read_text(file, caller=Caller(memory=memories.get_or_create(name)))
    assert len(list(memories)) == 2
    evicted_caller = Caller(memory=memories.get_or_create("a"))
    assert [
        write(writer=evicted_caller),
        write("new", writer=evicted_caller),
        write(writer=Caller(memory=memories.get_or_create("d"))),
    ] == [
        STALE,
        "ok",
        "ok",
    ]
    workspace.read_text(file, caller=evicted_caller)
    assert write(writer=evicted_caller) == "ok"


def test_change_with_same_timestamps_is_denied_until_read(workspace, file, caller, write, monkeypatch):
    monkeypatch.setattr(memory, "_CLOCK_TICK_NS", -(10**9))
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapped:
        mapped[:3] = b"ONE"  # only the first write to a mapped page updates the timestamps
        workspace.read_text(file, caller=caller)
        mapped[:3] = b"111"
    assert write() == STALE
    workspace.read_text(file, caller=caller)
    assert write() == "ok"


def test_write_by_hash_or_create_needs_no_read(workspace, file, caller, get_outcome):
    workspace.read_text(file, caller=caller)
    external_write = workspace.write_text(file, "theirs")
    assert (
        get_outcome(workspace.write_text, file, "mine", expected_hash=external_write.hash, caller=caller)
        == "ok"
    )
    file.unlink()
    with pytest.raises(FsError, match="It is gone"):
        workspace.write_text(file, "back", caller=caller)
    assert get_outcome(workspace.write_text, file, "back", mode="create", caller=caller) == "ok"


@pytest.mark.parametrize("has_changed", [False, True])
def test_edit_by_hash_does_not_mark_change_as_read(workspace, file, caller, write, has_changed):
    workspace.read_text(file, limit=2, caller=caller)
    if has_changed:
        file.write_text("one\ntheirs\n")
    window = workspace.read_text(file, limit=1, caller=caller)
    workspace.edit(file, "one", "1", expected_hash=window.hash, caller=caller)
    assert write() == (STALE if has_changed else "ok")
    workspace.read_text(file, caller=caller)
    assert write() == "ok"


class TestDelegatedToEditor:
    @pytest.fixture
    def delegate(self, workspace, file, caller):
        def read_or_write(content=None):
            if content is None:
                return workspace.delegate_read(str(file), caller)
            return workspace.delegate_write(str(file), content, caller)

        return read_or_write

    def test_read_counts_for_version_at_request_time(self, file, delegate, get_outcome):
        read = delegate()
        file.write_text("theirs")
        read.succeed()
        assert [get_outcome(delegate, "mine"), get_outcome(delegate, "mine")] == [STALE, STALE]
        delegate().fail(FsError("io_error", "The editor failed"))
        assert get_outcome(delegate, "mine") == STALE
        delegate().succeed()
        assert get_outcome(delegate, "mine") == "ok"

    @pytest.mark.parametrize(
        ("saved_immediately", "saved_later"),
        [(b"a\nb", None), (b"formatted", None), (None, b"a\nb"), (None, b"a\r\nb\r\n"), (None, None)],
        ids=["saved", "formatted", "saved later", "later with CRLF", "never saved"],
    )
    def test_editor_save_is_not_external_change(
        self, file, delegate, get_outcome, saved_immediately, saved_later
    ):
        delegate().succeed()
        write = delegate("a\nb")
        saved_immediately and file.write_bytes(saved_immediately)
        write.succeed()
        if saved_later:
            delegate().succeed()
            file.write_bytes(saved_later)
        assert get_outcome(delegate, "next") == "ok"
        file.write_text("theirs")
        assert get_outcome(delegate, "next") == STALE

    def test_write_may_follow_save_before_response(self, file, delegate, get_outcome):
        delegate().succeed()
        delegate("first")
        file.write_text("first")
        assert get_outcome(delegate, "second") == "ok"

    def test_writes_may_be_pipelined(self, file, delegate):
        delegate().succeed()
        earlier = delegate("text 0")
        file.write_text("text 0")
        for number in range(1, 20):
            write = delegate(f"text {number}")
            earlier.succeed()
            file.write_text(f"text {number}")
            earlier = write
        file.write_text("theirs")
        with pytest.raises(FsError, match="has changed"):
            delegate("lost")

    def test_concurrent_read_does_not_make_write_stale(self, file, delegate, get_outcome):
        write, read = delegate("first"), delegate()
        file.write_text("first, formatted")
        write.succeed()
        read.succeed()
        assert get_outcome(delegate, "second") == "ok"

    def test_window_of_late_save_does_not_make_write_stale(
        self, workspace, file, caller, delegate, get_outcome
    ):
        delegate("a\nb\n").succeed()
        file.write_text("a\nb\n")
        workspace.delegate_read(str(file), caller, limit=1).succeed()
        assert get_outcome(delegate, "next") == "ok"

    def test_reverting_to_earlier_content_is_external_change(self, file, delegate, get_outcome):
        for text in ("first", "second"):
            write = delegate(text)
            file.write_text(text)
            write.succeed()
        file.write_text("first")
        assert get_outcome(delegate, "third") == STALE

    @pytest.mark.parametrize(("later_content", "expected"), [(None, "ok"), ("", "ok"), ("theirs", STALE)])
    def test_missing_file_reported_as_empty(self, file, delegate, get_outcome, later_content, expected):
        delegate().succeed()
        file.unlink()
        delegate().succeed()
        if later_content is not None:
            file.write_text(later_content)
        assert get_outcome(delegate, "mine") == expected

    def test_only_write_creates_missing_directories(self, workspace, root, caller):
        workspace.delegate_read("read/file", caller)
        workspace.delegate_write("a/b/file", "text", caller).succeed()
        assert sorted(str(path.relative_to(root)) for path in root.rglob("*")) == ["a", "a/b"]


def test_approved_outside_write_requires_complete_read(root, outside, get_outcome):
    workspace, secret = Workspace(root, trusted=True), outside / "secret.txt"
    secret.write_text("a\nb\n")
    caller = Caller(memory=FileMemory(True), permit=lambda *_: "approval", must_have_read_outside=True)
    workspace.read_text(secret, limit=1, caller=caller)
    assert [get_outcome(workspace.write_text, secret, "x", caller=caller) for _ in "12"] == [
        "file_already_exists"
    ] * 2
    workspace.read_text(secret, line=2, caller=caller)
    assert workspace.write_text(secret, "x", caller=caller).allowed_by == "approval"
    assert workspace.write_text(outside / "new", "x", caller=caller).created
    (root / "inside").write_text("unread")
    assert workspace.write_text("inside", "x", caller=caller).allowed_by is None
