"""An MCP server that exposes confined file operations under the official filesystem server's tool names.

`server.py` negotiates the protocol version and schedules tool calls, and `roots.py` selects the allowed
directories. Each tool is a `Tool` subclass in `reads.py`, `writes.py` or `listings.py`, whose fields and
docstring generate its schema and description.
"""
