"""The boundary between a coding agent and a user's files."""

__version__ = "0.3.0"

IDENTITY = {"name": "acp-server", "version": __version__}
