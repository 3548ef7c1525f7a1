"""The HTTP daemon, as an ASGI app. Only `acp-server serve` and embedders import this package.

`App` authorizes each request and routes it. File and history routes operate on a workspace from the
`WorkspaceRegistry`. Session routes use the `HttpSessionManager`, which runs one agent per workspace and acts
as its ACP client through an `AgentConnection`. Each `HttpSession` queues prompts, tracks permission requests,
and publishes to an `EventLog`, which clients read as server-sent events. `HttpServer` runs the app on
uvicorn, with limits on connections.
"""

from acp_server.serve.access import HttpAccess as Access
from acp_server.serve.app import App
from acp_server.serve.daemon_limits import DaemonLimits as Limits

__all__ = ["Access", "App", "Limits"]
