"""The network gateway. A sandbox has a private network namespace, and the gateway is its only egress.

`server` accepts a connection, `proxy` parses its destination, `connector` authorizes it and connects, and
`forwarder` forwards the bytes. The policy (`policy`) checks the allowlist (`allowlist`), requests the user's
approval for other destinations (`approval_queue`), and records each result (`recorder`). `gateway` binds
these to one agent and its sessions.

A program that uses no proxy gets a synthetic address from `resolver`. Its connection to that address is held
by `interceptor`, with the rules of `routing`, and then takes the same path from `connector` on.
"""
