"""Run a server until its input ends or a termination signal arrives."""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING

import anyio

if TYPE_CHECKING:
    from acp_server.protocol.channel import Channel
    from acp_server.protocol.connection import Connection


async def wait_for_first[T](*functions: Callable[[], Awaitable[T]]) -> T:
    """Run `functions` concurrently, return the first result, and cancel the others."""
    results: list[T] = []

    async def collect_result(function: Callable[[], Awaitable[T]]) -> None:
        results.append(await function())
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for function in functions:
            tasks.start_soon(collect_result, function)
    return results[0]


async def serve_until_closed(connection: Connection, channel: Channel) -> None:
    """Serve requests until the input ends or the output closes."""

    async def serve_requests() -> None:
        channel.reader.start(connection.receive)
        await channel.reader.ended.wait()
        await connection.wait_until_idle()
        await channel.writer.drain()

    try:
        await wait_for_first(serve_requests, channel.writer.closed.wait)
    finally:
        channel.reader.stop()
        await connection.wait_until_idle(cancel=True)  # a write that has started runs to completion
        channel.stop()


def get_termination_signals() -> list[signal.Signals]:
    is_sighup_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([] if is_sighup_ignored else [signal.SIGHUP])]


def run_until_signalled(main: Callable[[], Awaitable[int]]) -> int:
    """Run `main` and return its exit status. A termination signal cancels it and waits for its cleanup."""

    async def wait_for_signal(signals: AsyncIterator[signal.Signals]) -> int:
        signal_number = await anext(signals)
        return 0 if signal_number == signal.SIGTERM else 128 + signal_number

    async def run() -> int:
        with anyio.open_signal_receiver(*get_termination_signals()) as signals:
            return await wait_for_first(main, lambda: wait_for_signal(signals))

    return anyio.run(run, backend_options={"use_uvloop": True})
