import errno
import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from acp_server.fs import FsError, Workspace

KERNEL_KINDS = {errno.ENOENT: "path_not_found", errno.ENOTDIR: "parse_error", errno.ELOOP: "symlink_escape"}
ESCAPE_KINDS = {"path_outside_workspace", "symlink_escape"}


@pytest.fixture(autouse=True, params=["openat2", "no openat2"])
def resolution_mode(request, monkeypatch):
    """Run each test with and without openat2, which macOS lacks."""
    if request.param == "no openat2":
        monkeypatch.setattr("acp_server.fs.paths.open_without_symlinks", lambda _: -1)


# The root is a/a, so that ".." reaches a tree with the same names above it.
DIRECTORIES = ["a", "a/a", "a/b", "a/a/a", "a/a/a/a", "a/a/b"]
components = st.sampled_from(["a", "a", "b", "f", "f", "l", "l", "m", "..", "..", ".", "", "missing"])
paths = st.tuples(
    st.sampled_from(["./", "./", "./", "{root}/", "{top}/"]), st.lists(components, min_size=1, max_size=4)
).map(lambda parts: parts[0] + "/".join(parts[1]))
links = st.dictionaries(
    st.sampled_from([f"{directory}/{name}" for directory in DIRECTORIES[1:] for name in "lm"]),
    paths,
    min_size=6,
)


def resolve_with_kernel(path):
    """Return the path that the kernel resolves `path` to, or the error kind."""
    try:
        os.stat(path)
    except OSError as error:
        return KERNEL_KINDS[error.errno]
    return os.path.realpath(path)


def escapes_root(path, root, depth=0):
    """Return whether `path`, or a symlink in it, visits a path that is not in `root` or an ancestor of it."""
    current_path = Path("/")
    for name in Path(path).parts:
        step = current_path / name
        current_path = Path(os.path.realpath(step))
        if not (current_path.is_relative_to(root) or root.is_relative_to(current_path)):
            return True
        is_link = depth < 4 and os.path.islink(step)
        if is_link and escapes_root(step.parent / os.readlink(step), root, depth + 1):
            return True
    return not depth and not current_path.is_relative_to(root)


@settings(max_examples=60, phases=[Phase.generate])  # shrinking would take minutes
@given(links, st.lists(paths, min_size=25, max_size=25))
def test_paths_resolve_like_kernel(links, requested_paths):
    with tempfile.TemporaryDirectory() as directory:
        base_directory = Path(directory).resolve()
        root = base_directory / "a/a"
        for name in DIRECTORIES:
            (base_directory / name).mkdir()
            (base_directory / name / "f").touch()
        for name, target in links.items():
            os.symlink(target.format(top=base_directory, root=root), base_directory / name)
        workspace = Workspace(root, trusted=False)
        for path in (path.format(top=base_directory, root=root) for path in requested_paths):
            try:
                actual = workspace.stat(path).path
            except FsError as error:
                actual = error.kind
            absolute = os.path.join(root, path)
            if actual != resolve_with_kernel(absolute):
                assert actual in ESCAPE_KINDS and escapes_root(absolute, root), path
            assert not actual.startswith("/") or Path(actual).is_relative_to(root), path


@pytest.mark.parametrize(
    "name",
    [
        *["aux.c", "[...slug].ts", "10:30.log", "a\\b", "%2e%2e", "~a", "...", " x. ", "-r", "*", "a\nb"],
        *["é", "e\u0301", "😀", "n" * 255],
    ],
)
def test_unusual_names_are_preserved(workspace, root, name):
    workspace.write_text(f"{name}/{name}", "text", parents=True)
    assert os.listdir(root) == os.listdir(root / name) == [name]
    assert workspace.read_text(root / name / name).content == "text"


def test_denial_does_not_reveal_outside_paths(workspace, root, outside):
    (root / "out").symlink_to(outside)
    (root / "inside").touch()
    (outside / "folder").mkdir()
    (outside / "link").symlink_to("secret.txt")
    (outside / "loop").symlink_to("loop")

    def get_error_details(call, path):
        with pytest.raises(FsError) as raised:
            call(path)
        return raised.value.kind, str(raised.value).replace(path, "")

    for template in ("../outside/{}", "out/{}", "out/{}/below", "../outside/{}/../../workspace/inside"):
        for call in (workspace.read_text, workspace.stat, lambda path: workspace.write_text(path, "")):
            names = ("missing", "secret.txt", "folder", "link", "loop")
            assert len({get_error_details(call, template.format(name)) for name in names}) == 1, template


def test_sibling_with_root_name_as_prefix_is_outside(workspace, root, get_outcome):
    os.mkdir(f"{root}-2")
    assert get_outcome(workspace.write_text, f"{root}-2/new", "") == "path_outside_workspace"


def test_symlinked_root_accepts_both_paths(root, tmp_path):
    (tmp_path / "door").symlink_to(root)
    for root_path in (tmp_path / "door", root):
        workspace = Workspace(root_path, trusted=True)
        workspace.write_text(tmp_path / "door/file", str(root_path))
        assert workspace.read_text(root / "file").content == str(root_path)


def test_write_follows_parent_symlink_but_not_final_symlink(workspace, root, outside):
    (root / "real").mkdir()
    for name, target in {"folder": "real", "in": "real/file", "out": outside / "new"}.items():
        (root / name).symlink_to(target)
    assert workspace.write_text("folder/file", "text").path == str(root / "real/file")
    for link, target, is_named in (("in", root / "real/file", True), ("out", outside / "new", False)):
        with pytest.raises(FsError) as raised:
            workspace.write_text(link, "changed")
        assert (raised.value.kind, str(target) in str(raised.value)) == ("symlink_escape", is_named)
    assert workspace.read_text("in").content == "text"
    assert not (outside / "new").exists()


@pytest.mark.parametrize(
    ("option", "expected_outcome"), [("allow_read", "permission_denied"), ("allow_write", "ok")], ids=str
)
def test_additional_root_grants_only_configured_access(root, outside, get_outcome, option, expected_outcome):
    (root / "out").symlink_to(outside)
    workspace = Workspace(root, trusted=True, **{option: [outside]})
    for directory in (outside, root / "out"):
        assert workspace.read_text(directory / "secret.txt").content == "outside secret\n"
        assert get_outcome(workspace.write_text, directory / "new", "") == expected_outcome
    assert (outside / "new").exists() == (expected_outcome == "ok")


def test_sockets_and_devices_are_rejected(public_root, get_outcome):
    workspace = Workspace(public_root, trusted=True, allow_read=["/dev"])
    with socket.create_server(str(public_root / "socket"), family=socket.AF_UNIX):
        assert get_outcome(workspace.read_text, "socket") == "parse_error"
        assert get_outcome(workspace.write_text, "socket", "") == "parse_error"
    assert get_outcome(workspace.read_text, "/dev/zero", limit=1) == "parse_error"


def test_removed_root_is_io_error_until_recreated_as_directory(workspace, root, outside, get_outcome):
    shutil.rmtree(root)
    assert get_outcome(workspace.read_text, "secret.txt") == "io_error"
    root.symlink_to(outside)
    assert get_outcome(workspace.read_text, "secret.txt") not in ("ok", "path_not_found")
    root.unlink()
    root.mkdir()
    assert get_outcome(workspace.write_text, "new", "") == "ok"


@pytest.mark.parametrize("swapped", ["folder", "folder/secret.txt"])
def test_concurrent_symlink_swap_never_escapes(workspace, root, outside, spawn_script, swapped):
    (root / "folder").mkdir()
    (root / "folder/secret.txt").write_text("inside")
    (root / "link").symlink_to(outside / os.path.relpath(swapped, "folder"))
    moves = [(swapped, "real"), ("link", swapped), (swapped, "link"), ("real", swapped)]
    swapper = spawn_script(root, f"print()\nwhile True:\n    for move in {moves}: os.rename(*move)")
    swapper.stdout.readline()
    outcomes = set()
    for iteration in range(1_000_000):
        try:
            outcomes.add(workspace.read_text("folder/secret.txt").content)
            if swapped == "folder" and iteration % 20 == 0:
                workspace.write_text("folder/secret.txt", "inside")
        except FsError as error:
            outcomes.add(error.kind)
        if iteration > 3000 and outcomes >= {"inside", "symlink_escape"}:
            break
    assert (
        {"inside", "symlink_escape"}
        <= outcomes
        <= {"inside", "symlink_escape", "path_not_found", "parse_error"}
    )
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"secret.txt": "outside secret\n"}
