"""Errors that prevent the creation of a sandbox."""

import sys


class SandboxError(Exception):
    """The agent cannot be confined, so it must not run. The message is one line: cause, then remedy."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(f"{cause}. {remedy}." if remedy else cause)
        self.cause = cause.removesuffix(".")
        self.remedy = remedy or "Fix the error, and try again"


class ProgramNotFoundError(SandboxError):
    """The command is not installed, so it would not run without the sandbox either."""

    shell_status = 127


class NotExecutableError(ProgramNotFoundError):
    shell_status = 126


def require_linux() -> None:
    """Call this first: the package's other modules cannot be imported on other platforms."""
    if sys.platform != "linux":
        system = "macOS" if sys.platform == "darwin" else sys.platform
        raise SandboxError(f"The sandbox needs Linux, and this is {system}", "Run in a Linux container or VM")
