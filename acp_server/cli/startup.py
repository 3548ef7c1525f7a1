"""Initialization that the long-running commands share."""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable

from acp_server.cli.arguments import UsageError
from acp_server.settings import Settings

Recording = Callable[..., contextlib.AbstractContextManager[object]]

_RETAINED_BLOCK_BYTES = 12 * 1024 * 1024
_M_ARENA_MAX = -8  # from malloc.h


def open_logs(settings: Settings) -> None:
    """Log warnings to stderr, and open the audit log now, while a failure can still abort startup."""
    import logging

    from acp_server.cli.stderr import StderrHandler

    logging.getLogger().addHandler(StderrHandler())
    try:
        _ = settings.audit_log and settings.audit_trail
    except OSError as error:
        raise UsageError(f"cannot open the audit log {settings.audit_log!r}: {error.strerror}") from None


def open_recording(settings: Settings) -> Recording:
    """Return a factory for the context manager that records the channels. Without --record it is a no-op."""
    if not settings.record:
        return lambda *_: contextlib.nullcontext()
    from acp_server.conformance.record.recorder import TranscriptRecorder, open_recording_file

    try:
        return functools.partial(TranscriptRecorder, open_recording_file(settings.record), settings)
    except OSError as error:
        raise UsageError(f"cannot record to {settings.record!r}: {error.strerror}") from None


def finish_startup() -> None:
    """Enable the garbage collector. It is disabled during the imports, which create little garbage."""
    gc.freeze()
    gc.enable()
    # Freeing one large block raises glibc's mmap threshold, so that it retains such blocks and a large
    # response does not incur a page fault for each page.
    bytes(_RETAINED_BLOCK_BYTES)
    _limit_malloc_arenas()


def _limit_malloc_arenas() -> None:
    """Use one malloc arena. By default glibc creates one per thread, and each retains large freed blocks."""
    import ctypes

    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):  # musl has none
        mallopt(_M_ARENA_MAX, 1)
