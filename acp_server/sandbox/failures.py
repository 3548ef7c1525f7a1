"""Convert errors in sandbox setup and maintenance to a `SandboxError` with a remedy."""

import contextlib
import errno
from collections.abc import Iterator

from acp_server.fs.errors import FsError, quote
from acp_server.sandbox.errors import SandboxError

_REMEDIES_BY_ERRNO = {
    errno.ENOSYS: "The sandbox needs Linux 5.12 or newer",
    errno.ENOSPC: "Free some disk space",
    errno.EMFILE: "Raise the hard limit on open files. "
    "If the rules match thousands of files, match their directories instead",
}


class UnprotectedError(SandboxError):
    """The rules cannot be enforced in a directory, so an agent that has it mounted must be stopped."""


@contextlib.contextmanager
def convert_to_sandbox_error() -> Iterator[None]:
    try:
        yield
    except FsError as error:
        raise SandboxError(error.message) from None
    except OSError as error:
        path_suffix = f" ({quote(error.filename)})" if isinstance(error.filename, str) else ""
        cause = f"The sandbox cannot be set up: {error.strerror or error}{path_suffix}"
        raise SandboxError(
            cause, _REMEDIES_BY_ERRNO.get(error.errno or 0, "Fix the error, and start again")
        ) from None
