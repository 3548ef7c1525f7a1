"""Directory creation and moves under the path rules."""

import os

import pytest

from acp_server.fs import Caller, FileMemory, FsError, PathRules, Workspace, moving

DENIED = "permission_denied"


def write_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def list_tree(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


@pytest.fixture
def workspace(root):
    hide, protect = ["/app/customers/", "/vault/key", "scratch/"], ["/docs/final.md", "dist/"]
    rules = PathRules(hide=hide, protect=protect, hide_secrets=True)
    return Workspace(root, trusted=True, rules=rules)


def test_make_directory_creates_parents(workspace, root):
    assert [workspace.make_directory(path) for path in ("a/b/", "a/b", "a")] == [True, False, False]
    assert (list_tree(root), (root / "a/b").stat().st_mode & 0o777) == (["a", "a/b"], 0o700)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("file", "file_already_exists"),
        ("file/a", "parse_error"),
        ("../a", "path_outside_workspace"),
        ("~/a", "parse_error"),
        *((path, DENIED) for path in ("dist", "a/dist/b", "a/scratch", ".git/hooks")),
    ],
)
def test_make_directory_is_subject_to_write_checks(workspace, root, get_outcome, path, kind):
    write_files(root, "file")
    assert (get_outcome(workspace.make_directory, path), list_tree(root)) == (kind, ["file"])


def test_move_succeeds_and_audits_both_paths(workspace, root):
    write_files(root, "a/file", "a/b/.env")
    (root / "a/link").symlink_to("/")
    workspace.move("a/", "new/place/")
    workspace.move("new/place/file", "file")
    assert list_tree(root) == [
        "file",
        "new",
        "new/place",
        "new/place/b",
        "new/place/b/.env",
        "new/place/link",
    ]
    destination_event, source_event = (event.to_json() for event in workspace.audit.get_recent_events()[-2:])
    assert (source_event["path"], source_event["movedTo"]) == (
        str(root / "new/place/file"),
        destination_event["path"],
    )


@pytest.mark.parametrize(
    ("files", "source", "destination", "kind"),
    [
        ([".env"], ".env", "plain", DENIED),
        (["plain"], "plain", ".env", DENIED),
        (["app/customers/list"], "app", "web", DENIED),
        (["web/customers/list"], "web", "app", DENIED),
        (["vault/key"], "vault", "open", DENIED),
        (["docs/final.md"], "docs", "old", DENIED),
        (["draft/final.md"], "draft", "docs", DENIED),
        (["empty/a"], "empty", "dist", DENIED),
        (["x/hooks/pre-commit", "x/config"], "x", ".git", DENIED),
        (["project/.git/config"], "project", "other", DENIED),
        (["a", "b"], "a", "b", "file_already_exists"),
        (["a/b"], "a", "a/c/d", "parse_error"),
        (["a"], "b", "c/d", "path_not_found"),
        (["a"], "a", "../a", "path_outside_workspace"),
        (["a"], "../outside/secret.txt", "b", "path_outside_workspace"),
    ],
)
def test_denied_move_changes_nothing(workspace, root, outside, get_outcome, files, source, destination, kind):
    write_files(root, *files)
    before = list_tree(root.parent)
    assert (get_outcome(workspace.move, source, destination), list_tree(root.parent)) == (kind, before)


def test_directory_destination_gets_specific_hint(workspace, root):
    write_files(root, "a", "b/c")
    with pytest.raises(FsError, match="whole new path"):
        workspace.move("a", "b")
    workspace.move("a", "b/a")


def test_permission_error_names_source(public_root, spawn_script):
    write_files(public_root, "locked/a", "free")
    (public_root / "locked").chmod(0o555)
    script = """
        if os.geteuid() == 0:
            workspace.move("free", "warm-up")  # lazy imports may fail after setuid
            workspace.move("warm-up", "free")
            os.setuid(65534)
        workspace.move("free", "b")
        try:
            workspace.move("locked/a", "a")
        except FsError as error:
            print(error.message)
    """
    assert f"forbid moving '{public_root}/locked/a'" in spawn_script(public_root, script).communicate()[0]


def test_roots_and_read_only_files_cannot_be_moved(root, outside, get_outcome):
    write_files(root, "a/inner/file")
    workspace = Workspace(root, root / "a/inner", trusted=True, allow_read=[outside])
    assert (
        get_outcome(workspace.move, "a", "b")
        == get_outcome(workspace.move, outside / "secret.txt", "b")
        == DENIED
    )
    assert get_outcome(workspace.move, "a/inner/file", "b") == "ok"


def test_state_directory_cannot_be_moved(scratch_home, get_outcome):
    write_files(scratch_home, ".local/state/acp-server/store", "other/file")
    workspace = Workspace(scratch_home, trusted=True)
    assert [get_outcome(workspace.move, name, "moved") for name in (".local", "other")] == [DENIED, "ok"]


def test_directory_over_path_limit_cannot_be_moved(workspace, root, get_outcome, monkeypatch):
    monkeypatch.setattr(moving, "MAX_MOVED_PATHS", 2)
    write_files(root, "a/1", "a/2", "a/3")
    assert get_outcome(workspace.move, "a", "b") == "file_too_large"
    os.unlink(root / "a/3")
    assert get_outcome(workspace.move, "a", "b") == "ok"


def test_move_preserves_staleness(workspace, root, get_outcome):
    caller = Caller(memory=FileMemory())
    for name in ("a/changed", "a/same"):
        workspace.write_text(name, "mine", parents=True, caller=caller)
    (root / "a/changed").write_text("theirs")
    workspace.move("a", "b", caller=caller)
    outcomes = [
        get_outcome(workspace.write_text, f"b/{name}", "", caller=caller) for name in ("changed", "same")
    ]
    assert outcomes == ["hash_mismatch", "ok"]
    assert workspace.write_text("a/same", "anew", parents=True, caller=caller).created
