"""`acp-server log`: show the reads, changes and denials in an audit log.

`events` parses the log as a stream, `summary` aggregates the events in SQLite, and `command` filters and
prints them.
"""

from acp_server.cli.log.command import main

__all__ = ["main"]
