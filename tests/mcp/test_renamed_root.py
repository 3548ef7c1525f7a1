"""MCP tools neither follow a renamed workspace nor recreate its old path."""


def test_rename_is_reported_until_workspace_is_moved_back(connect, root):
    client = connect(root)
    renamed = root.rename(root.with_name("renamed"))
    result = client.call_tool("write_file", path=str(root / "file"), content="text")
    assert result["isError"] and "removed or renamed" in result["content"][0]["text"]
    assert not root.exists()
    renamed.rename(root)
    client.call_for_text("write_file", path=str(root / "file"), content="text")
    assert (root / "file").read_text() == "text"
