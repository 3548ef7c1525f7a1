"""Additional roots, denial messages and the audit observer."""

import json
import os
import socket

import pytest

from acp_server.fs import Audit, Caller, ChangeEvent, FsError, NetworkEvent, PathRules, Workspace


def capture_error(call, *args, **kwargs):
    with pytest.raises(FsError) as raised:
        call(*args, **kwargs)
    return raised.value


@pytest.mark.parametrize("path", ["~", "~/notes.txt", "~/a/b", "{root}/~/notes.txt"])
def test_write_rejects_unexpanded_home_tilde(workspace, root, path):
    error = capture_error(workspace.write_text, path.format(root=root), "", parents=True)
    assert (error.kind, "not expanded" in error.message, os.listdir(root)) == ("parse_error", True, [])


@pytest.mark.parametrize("path", ["~draft/a", "a/~/b", "./~/a", "a~"])
def test_other_names_with_tilde_are_valid(workspace, root, path):
    workspace.write_text(path, "text", parents=True)
    assert (root / path).read_text() == "text"


def test_outside_denial_suggests_option(workspace, root, outside):
    (root / "link").symlink_to(outside)
    for path in (outside / "secret.txt", "link/secret.txt"):
        assert "--allow-read" in capture_error(workspace.read_text, path).hint
        assert "--allow-write" in capture_error(workspace.write_text, path, "").hint
    assert (
        capture_error(workspace.read_text, "link/secret.txt").option == f"--allow-read {outside}/secret.txt"
    )
    (outside / "a b").mkdir()
    assert (
        capture_error(workspace.write_text, outside / "a b/c/d", "").option
        == f"--allow-write '{outside}/a b'"
    )
    assert capture_error(workspace.write_text, os.path.expanduser("~/new"), "").option is None
    reader = Workspace(root, trusted=True, allow_read=[outside])
    assert reader.read_text("link/secret.txt").content == "outside secret\n"
    assert "--allow-write" in capture_error(reader.write_text, outside / "secret.txt", "").hint


@pytest.mark.parametrize("copies", [1, 100_000], ids=["whole", "streamed"])
@pytest.mark.parametrize(("data", "cause"), [(b"\xfb\xfc\n", "is cp932 text"), (b"\x81\n", "is not valid")])
def test_undecodable_text_reports_actual_cause(root, data, cause, copies):
    (root / "file").write_bytes(data * copies * 2)
    (root / "fine").write_bytes(b"\x82\xa0\n")
    workspace = Workspace(root, trusted=False, encoding="cp932")
    error = capture_error(workspace.read_text, "file", limit=1)
    assert (error.kind, cause in error.message, "--encoding" in error.message) == ("binary_file", True, False)
    assert workspace.read_text("fine").content == "あ\n"


class TestSingleFileRoot:
    @pytest.fixture
    def file(self, outside):
        (outside / "file").write_text("old")
        return outside / "file"

    @pytest.fixture
    def workspace(self, root, file):
        return Workspace(root, trusted=True, allow_write=[file])

    def test_can_be_read_replaced_and_recreated(self, workspace, root, file):
        (root / "link").symlink_to(file)
        workspace.edit(file, "old", "new")
        assert workspace.read_text("link").content == "new"
        file.unlink()
        assert workspace.write_text(file, "again").created

    def test_write_requires_allow_write(self, root, file, get_outcome):
        workspace = Workspace(root, trusted=True, allow_read=[file])
        assert workspace.read_text(os.path.relpath(file, root)).content == "old"
        assert get_outcome(workspace.write_text, file, "") == "permission_denied"

    @pytest.mark.parametrize(
        "replacement", ["file", "nothing", "directory", "link to a file", "link to its directory"]
    )
    def test_siblings_and_descendants_are_inaccessible(
        self, workspace, file, outside, get_outcome, replacement
    ):
        if replacement != "file":
            file.unlink()
        if replacement == "directory":
            file.mkdir()
            (file / "secret.txt").write_text("secret")
        elif replacement.startswith("link"):
            file.symlink_to("secret.txt" if replacement == "link to a file" else ".")
        before = sorted(outside.rglob("*"))
        for path in (
            outside,
            outside / "secret.txt",
            f"{file}/../secret.txt",
            file / "secret.txt",
            f"{file}2",
        ):
            for call in (workspace.read_text, workspace.stat, workspace.list_folder):
                assert get_outcome(call, path) == "path_outside_workspace"
            assert get_outcome(workspace.write_text, path, "", parents=True) == "path_outside_workspace"
        assert get_outcome(workspace.list_folder, file) != "ok"
        assert (get_outcome(workspace.read_text, file) == "ok") == (replacement == "file")
        assert sorted(outside.rglob("*")) == before

    def test_socket_and_device_are_not_opened(self, root, outside, get_outcome, cleanup, monkeypatch):
        monkeypatch.chdir(outside)
        cleanup.enter_context(socket.socket(socket.AF_UNIX)).bind("socket")
        workspace = Workspace(root, trusted=True, allow_write=[outside / "socket"], allow_read=[os.devnull])
        for path in (outside / "socket", os.devnull):
            assert (workspace.stat(path).type, get_outcome(workspace.read_text, path)) == (
                "other",
                "parse_error",
            )
        assert get_outcome(workspace.write_text, outside / "socket", "") == "parse_error"

    def test_write_to_symlink_suggests_target(self, workspace, file, outside):
        (outside / "dotfile").symlink_to(file)
        assert str(file) in capture_error(workspace.write_text, outside / "dotfile", "").hint

    def test_main_root_must_be_directory(self, file):
        assert "is not a directory" in capture_error(Workspace, file, trusted=True).message


class TestObserver:
    @pytest.fixture
    def observations(self):
        return []

    @pytest.fixture
    def workspace(self, root, observations):
        (root / "real").mkdir()
        (root / "real/file").write_text("old")
        (root / "real/key").write_text("secret")
        (root / "link").symlink_to("real")
        workspace = Workspace(root, trusted=True, rules=PathRules(hide=["key"]))
        workspace.audit.observer = observations.append
        return workspace

    @staticmethod
    def get_step_names(trail):
        return [os.path.basename(step.path) for step in trail.steps]

    def test_receives_steps_and_content_before_and_after(self, workspace, root, observations):
        workspace.write_text("link/file", "new")
        [(before, after)] = [(observation.before, observation.after) for observation in observations]
        assert self.get_step_names(before) == [root.name, "link", "real", "file"]
        assert (before.steps[1].target, before.steps[3].info.st_size) == ("real", 3)
        assert (observations[0].requested_path, before.data, after.data) == ("link/file", b"old", b"new")

    def test_receives_missing_and_created_paths(self, workspace, root, observations):
        workspace.write_text("a/b/c", "new", parents=True)
        assert observations[0].before.steps[-1][:2] == (str(root / "a"), None)
        assert self.get_step_names(observations[0].after) == [root.name, "a", "b", "c"]

    def test_receives_no_hidden_or_outside_paths(self, workspace, root, outside, observations, get_outcome):
        (outside / "way").symlink_to(root)
        for path in ("real/key", outside / "secret.txt", outside / "way/real/key"):
            assert get_outcome(workspace.read_text, path, caller=Caller(permit=lambda *_: None)) != "ok"
        received = [
            (self.get_step_names(observation.before), observation.before.data) for observation in observations
        ]
        assert received == [([root.name, "real"], None), ([], None), ([root.name, "real"], None)]
        assert workspace.trace_path("real/key").data is None
        assert self.get_step_names(workspace.trace_path(str(outside / "way"))) == ["way", root.name]

    def test_receives_approved_outside_file(self, workspace, outside, observations):
        workspace.write_text(outside / "secret.txt", "new", caller=Caller(permit=lambda *_: "approval"))
        assert (observations[0].before.data, observations[0].after.data) == (b"outside secret\n", b"new")


def test_activity_events_go_only_to_log_file_without_request_fields(outside):
    received = []
    audit = Audit(outside / "log", on_event=received.append)
    error = FsError("permission_denied", "No such session")
    assert audit.record_denial(error, route="test", session="s", intent="read", path="/a") is error
    audit.record_activity(
        [
            ChangeEvent(path="/a\udcff", change="deleted", by="undo", turn=3, time=0),
            NetworkEvent(host="example.test", port=443, result="refused", session="s", time=0),
        ]
    )
    audit.close()
    request, change, host = map(json.loads, (outside / "log").read_text().splitlines())
    assert (request["outcome"], len(received), audit.get_recent_events()) == ("refused", 1, received)
    common = {"v": 1, "time": "1970-01-01T00:00:00.000+00:00"}
    assert change == common | {
        "type": "fs.changed",
        "path": "/a\\udcff",
        "change": "deleted",
        "by": "undo",
        "turn": 3,
    }
    assert host == common | {"type": "net.refused", "host": "example.test", "port": 443, "session": "s"}
