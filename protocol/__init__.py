"""The transport: newline-delimited JSON-RPC 2.0, and the ACP message types.

`channel.py` reads and writes file descriptors with back-pressure, and `framing.py` splits the input into
lines of bounded length. `jsonrpc.py` parses and encodes messages, using `large_json.py` for large ones.
`connection.py` dispatches requests to handlers, whose parameters `params.py` validates.
"""
