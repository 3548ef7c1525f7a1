import pytest


class McpClient:
    """A line-level MCP client that performs the `initialize` handshake."""

    def __init__(self, server, **capabilities):
        self.server = server
        server.call("initialize", protocolVersion="2025-11-25", capabilities=capabilities)
        server.notify("notifications/initialized")

    def send_call(self, tool, **arguments):
        return self.server.send_request("tools/call", name=tool, arguments=arguments)

    def call_tool(self, tool, **arguments):
        return self.server.call("tools/call", name=tool, arguments=arguments)["result"]

    def call_for_text(self, tool, **arguments):
        """Assert that the call succeeds without truncation, and return its text."""
        result = self.call_tool(tool, **arguments)
        assert not result.get("isError") and not result["structuredContent"].get("truncated"), result
        assert result["content"][0]["text"] == result["structuredContent"]["content"]
        return result["content"][0]["text"]

    def call_for_truncated(self, tool, **arguments):
        """Assert that the result is flagged as truncated, and return its text and notice."""
        result = self.call_tool(tool, **arguments)
        text, notice = (block["text"] for block in result["content"])
        assert result["structuredContent"]["truncated"] and "was cut" in notice
        return text, notice

    def call_for_error(self, tool, **arguments):
        result = self.call_tool(tool, **arguments)
        details = result["structuredContent"]
        assert (
            result["isError"] and details["status"] >= 400 and details["hint"] in result["content"][0]["text"]
        )
        return details["errorKind"]


@pytest.fixture
def connect(start):
    """Start `acp-server mcp` with the given arguments, and return an initialized client."""

    def connect(*arguments, capabilities=None, **popen):
        return McpClient(start("mcp", *arguments, **popen), **capabilities or {})

    return connect
