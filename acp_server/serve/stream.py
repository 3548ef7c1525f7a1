"""One subscriber's server-sent event stream: replayed events, then live events until either side closes."""

import uuid

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from acp_server.lifetime import wait_for_first
from acp_server.serve.events import EventLog
from acp_server.serve.frames import encode_event

_HEARTBEAT_SECONDS = 15.0
_FINAL_WRITE_TIMEOUT_SECONDS = 30.0


class EventStream(Response):
    """`after_id` and `epoch` identify the last event that the client received. None disables replay."""

    def __init__(
        self, log: EventLog, after_id: int | None, epoch: str | None, max_queued: int, stall_seconds: float
    ) -> None:
        self.status_code = 200
        self.init_headers(
            {
                "Content-Type": "text/event-stream",
                "Cache-Control": "no-cache, no-transform",
                "X-Accel-Buffering": "no",
                "X-Qwen-Event-Epoch": log.epoch,
                "X-Qwen-SSE-Stream-Id": str(uuid.uuid4()),
            }
        )
        self._log = log
        self._max_queued = max_queued
        self._stall_seconds = stall_seconds
        self._preamble = b"retry: 3000\n\n"
        self._replay_end_id = None if after_id is None else log.last_id
        if after_id is not None and (resync_reason := _get_resync_reason(log, after_id, epoch)):
            details = {
                "reason": resync_reason,
                "lastDeliveredId": after_id,
                "earliestAvailableId": log.first_id,
            }
            self._preamble += encode_event("state_resync_required", details)
            after_id = log.first_id - 1
        self._subscriber = log.subscribe(log.last_id if after_id is None else after_id)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, more_body: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more_body})

        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._write = write
        subscriber = self._subscriber
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            if scope["method"] != "HEAD":
                await wait_for_first(
                    self._send_events, self._watch_for_stall, subscriber.dropped.wait, wait_for_disconnect
                )
        finally:
            self._log.unsubscribe(subscriber)
        eviction_event = encode_event(
            "client_evicted", {"reason": "queue_overflow", "droppedAfter": subscriber.position}
        )
        with anyio.move_on_after(_FINAL_WRITE_TIMEOUT_SECONDS):
            await write(eviction_event if subscriber.dropped.is_set() else b"", more_body=False)

    async def _send_events(self) -> None:
        log, subscriber = self._log, self._subscriber
        await self._write(self._preamble)
        if self._replay_end_id is not None:
            replayed_count = self._replay_end_id - subscriber.position
            await self._send_up_to(self._replay_end_id)
            replay_ids = {"lastReplayedEventId": self._replay_end_id, "lastEventId": self._replay_end_id}
            await self._write(
                encode_event("replay_complete", {**replay_ids, "replayedCount": replayed_count})
            )
        while not subscriber.dropped.is_set():
            if subscriber.position < log.last_id:
                await self._send_up_to(log.last_id)
            elif log.is_ended:
                return
            else:
                log.changed.clear()
                with anyio.move_on_after(_HEARTBEAT_SECONDS) as timeout_scope:
                    await log.changed.wait()
                if timeout_scope.cancelled_caught:
                    await self._write(b": heartbeat\n\n")

    async def _send_up_to(self, last_id: int) -> None:
        subscriber = self._subscriber
        while subscriber.position < last_id:
            if subscriber.dropped.is_set():
                await anyio.sleep_forever()  # its events were evicted, and this task is about to be cancelled
            data, position = self._log.read_batch(subscriber.position, last_id)
            await self._write(data)
            subscriber.position = position

    async def _watch_for_stall(self) -> None:
        """Drop a subscriber that reads nothing for `stall_seconds` while it lags by over `max_queued` events
        or the log has ended.
        """
        subscriber = self._subscriber
        while True:
            position = subscriber.position
            is_behind = self._log.last_id - position > self._max_queued or self._log.is_ended
            await anyio.sleep(self._stall_seconds)
            if is_behind and subscriber.position == position:
                subscriber.dropped.set()


def _get_resync_reason(log: EventLog, after_id: int, epoch: str | None) -> str | None:
    """Return the reason why the events after `after_id` cannot all be replayed, or None."""
    if after_id > log.last_id or epoch not in (None, log.epoch):
        return "epoch_reset"
    return "ring_evicted" if after_id < log.first_id - 1 else None
