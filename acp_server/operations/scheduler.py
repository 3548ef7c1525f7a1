"""Run the requests for one path in submission order, without blocking requests for other paths."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable
from typing import Any

import anyio.to_thread

from acp_server.fs import Workspace, is_within
from acp_server.fs.steps import Steps
from acp_server.operations.writer import GroupWriter

type MaybeAwaitable[T] = T | Awaitable[T]
type Work[T] = Callable[[], T] | Steps[T]  # a generator can share fsync calls with other writes

_MAX_SEARCH_THREADS = 2  # searches are CPU-bound, so more threads would only slow the event loop


class ScheduledFuture[T](asyncio.Future[T]):
    """Can be cancelled only before it starts, so that a cancelled request never has an effect."""

    has_started = False

    def cancel(self, msg: Any = None) -> bool:
        return not self.has_started and super().cancel(msg)


class _PathAccess:
    """The path that a request reads or writes."""

    def __init__(self, workspace: Workspace, path: str, writes: bool) -> None:
        self.workspace, self.path, self.writes = workspace, path, writes

    @functools.cached_property
    def resolved_path(self) -> str:
        """Resolved lazily, since it is needed only for comparison with a concurrent request."""
        return self.workspace.resolve_path(self.path) or os.path.normpath(self.path)

    def must_wait_for(self, earlier: _PathAccess) -> bool:
        """An access to a directory covers its descendants, but a listing does not block writes to them."""
        if is_within(earlier.resolved_path, self.resolved_path):
            return earlier.resolved_path == self.resolved_path or earlier.writes or self.writes
        return earlier.writes and is_within(self.resolved_path, earlier.resolved_path)


class Scheduler:
    """Orders the pending requests of one connection."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[None], _PathAccess] = {}
        self._search_limiter = anyio.CapacityLimiter(_MAX_SEARCH_THREADS)
        self._writer = GroupWriter()

    def submit[T](
        self,
        work: Work[T],
        workspace: Workspace,
        path: str,
        *,
        is_slow: bool = False,
        is_write: bool = False,
    ) -> MaybeAwaitable[T]:
        """Run `work` after conflicting requests: in a thread if `is_slow`, otherwise inline if possible."""
        if callable(work) and not (is_slow or self._running):
            return work()
        access = _PathAccess(workspace, path, is_write)
        earlier = [task for task, other in self._running.items() if access.must_wait_for(other)]
        if callable(work) and not (is_slow or earlier):
            return work()
        future: ScheduledFuture[T] = ScheduledFuture()
        task = asyncio.create_task(self._run_in_order(future, work, earlier, is_slow, access))
        self._running[task] = access
        return future

    def run_in_thread[T](self, work: Work[T], path: str = "", *, is_write: bool = False) -> Awaitable[T]:
        """Run `work` in a thread, unordered. For a generator, `path` selects the per-directory limit."""
        if callable(work):
            return anyio.to_thread.run_sync(work, limiter=None if is_write else self._search_limiter)
        return self._writer.submit(work, path.rpartition("/")[0])

    async def _run_in_order[T](
        self,
        future: ScheduledFuture[T],
        work: Work[T],
        earlier: list[asyncio.Task[None]],
        slow: bool,
        access: _PathAccess,
    ) -> None:
        try:
            if earlier:
                await asyncio.wait(earlier)
            if not future.cancelled():
                future.has_started = True
                if callable(work) and not slow:
                    future.set_result(work())
                else:
                    future.set_result(await self.run_in_thread(work, access.path, is_write=access.writes))
        except Exception as error:
            future.set_exception(error)
        finally:
            self._running.pop(asyncio.current_task())  # type: ignore[arg-type]
