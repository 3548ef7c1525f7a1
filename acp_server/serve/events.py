"""A session's event log: events are numbered, encoded once, and retained for replay and slow subscribers.

A subscriber has a position in the log instead of a queue, so the cost of publishing is independent of the
subscriber count. A slow subscriber never blocks the agent: it is dropped when its lag exceeds the limits.
"""

import asyncio
import time
import uuid
from typing import Any

from acp_server.serve.daemon_limits import DaemonLimits
from acp_server.serve.frames import encode_event

_BATCH_BYTES = 256 * 1024


class Subscriber:
    def __init__(self, position: int) -> None:
        self.position = position  # id of the last event delivered
        self.dropped = asyncio.Event()


class EventBudget:
    """A byte limit shared by all logs. When it is exceeded, the largest log evicts its oldest events."""

    def __init__(self, limit: int) -> None:
        self.logs: set[EventLog] = set()
        self.remaining_bytes = limit

    def enforce(self) -> None:
        while self.remaining_bytes < 0:
            # A log always retains its last event, so a log with only one counts as empty.
            largest = max(self.logs, key=lambda log: log.size * (log.first_id < log.last_id))
            if largest.first_id >= largest.last_id:
                return
            target_size = largest.size * 7 // 8  # evict extra, so that this search is rare
            while largest.size > target_size and largest.first_id < largest.last_id:
                largest.evict_oldest()


class EventLog:
    def __init__(self, limits: DaemonLimits, budget: EventBudget) -> None:
        self.epoch = str(uuid.uuid4())
        self.first_id, self.last_id = 1, 0
        self.size = 0
        self.is_ended = False
        self.last_unsubscribed_at = 0.0  # monotonic time
        self.subscribers: set[Subscriber] = set()
        self.changed = asyncio.Event()
        self._frames: dict[int, bytes] = {}
        self._limits = limits
        self._budget = budget
        self._min_needed_id = 1  # lower bound on the event ids that subscribers still need
        budget.logs.add(self)

    def publish(self, event_type: str, data: Any, context: dict[str, str] | None) -> None:
        if self.is_ended:
            return
        encoded = encode_event(event_type, data, self.last_id + 1, context)  # a failure consumes no id
        self.last_id += 1
        self._frames[self.last_id] = encoded
        self._adjust_size(len(encoded))
        self.changed.set()
        self._trim()
        self._budget.enforce()

    def subscribe(self, position: int) -> Subscriber:
        subscriber = Subscriber(position)
        self.subscribers.add(subscriber)
        self._min_needed_id = min(self._min_needed_id, position + 1)
        return subscriber

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self.subscribers.discard(subscriber)
        self.last_unsubscribed_at = time.monotonic()
        self._clear_if_unused()

    def read_batch(self, after_id: int, last_id: int) -> tuple[bytes, int]:
        """Return about `_BATCH_BYTES` at most of the frames in (`after_id`, `last_id`], and the last id
        included.
        """
        frames, size = [], 0
        while after_id < last_id and size < _BATCH_BYTES:
            after_id += 1
            frames.append(self._frames[after_id])
            size += len(frames[-1])
        return b"".join(frames), after_id

    def end(self) -> None:
        self.is_ended = True
        self.changed.set()

    def release(self) -> None:
        """Return this log's bytes to the budget. Call after `end`; subscribers may still finish reading."""
        if self in self._budget.logs:
            self._budget.logs.remove(self)
            self._budget.remaining_bytes += self.size
        self._clear_if_unused()

    def evict_oldest(self) -> None:
        if self._is_oldest_needed():
            for subscriber in [
                subscriber for subscriber in self.subscribers if subscriber.position < self.first_id
            ]:
                self.subscribers.remove(subscriber)
                subscriber.dropped.set()
        self._adjust_size(-len(self._frames.pop(self.first_id)))
        self.first_id += 1

    def _clear_if_unused(self) -> None:
        """Free the frames explicitly: a prompt that never gets a response keeps this object referenced."""
        if not self.subscribers and self not in self._budget.logs:
            self._frames.clear()

    def _trim(self) -> None:
        """Enforce the replay limits, but retain events for subscribers within `subscriber_lag_bytes`."""
        limits = self._limits
        while self.first_id < self.last_id and (
            len(self._frames) > limits.replay_events or self.size > limits.replay_bytes
        ):
            # Exclude the oldest event, or one huge event would drop the subscribers about to read it.
            lag_bytes = self.size - len(self._frames[self.first_id])
            if lag_bytes <= limits.subscriber_lag_bytes and self._is_oldest_needed():
                return
            self.evict_oldest()

    def _is_oldest_needed(self) -> bool:
        """Whether any subscriber has not yet received the oldest event."""
        if self.first_id >= self._min_needed_id:
            self._min_needed_id = (
                min((subscriber.position for subscriber in self.subscribers), default=self.last_id) + 1
            )
        return self.first_id >= self._min_needed_id

    def _adjust_size(self, delta_bytes: int) -> None:
        self.size += delta_bytes
        self._budget.remaining_bytes -= delta_bytes
