"""Git protection: the agent's git works normally, and the user's git runs nothing that the agent injected.

Mounts protect the hooks and config of existing repositories (`repositories.py`). Where git must write them,
the agent gets shadow copies, and safe changes are written back (`ShadowConfig`, `ShadowHooks`). `ShadowIndex`
lets git work when tracked files are hidden.

A mount cannot prevent the creation of a file, so writable directories are also watched (`watcher.py`), and
injected hooks and settings are disabled (`inspector.py`). If acp-server is killed, `GitWatchdog` continues
that until the agent exits. `GitGuard` coordinates these parts.
"""

from acp_server.sandbox.git.guard import GitGuard

__all__ = ["GitGuard"]
