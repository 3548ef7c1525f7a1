"""Like the host, the endpoint denies a write that would overwrite a change the session has not read."""

import pytest

from support.peers import get_error_kind


@pytest.fixture
def file(root):
    (root / "a").write_text("one")
    return root / "a"


@pytest.mark.parametrize("method", ["fs/read_text_file", "_workspace/read"])
def test_stale_write_is_denied_until_file_is_reread(start, file, method):
    server = start()
    server.read(file)
    assert "result" in server.write(file, "two", session="another")
    assert [get_error_kind(server.write(file, "lost")) for _ in range(2)] == ["hash_mismatch"] * 2
    server.call(method, sessionId="s", path="a")
    assert "result" in server.write(file, "merged")


def test_stale_write_is_denied_only_once_with_local_reads(start, file):
    server = start("--reads", "local")
    server.write(file, "the agent's")
    file.write_text("the user's")
    assert get_error_kind(server.write(file, "stale")) == "hash_mismatch"
    assert "result" in server.write(file, "after a local read")
