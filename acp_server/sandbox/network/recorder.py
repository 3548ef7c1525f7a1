"""Report connection results to the open turns, the user and the audit log. No request data is stored."""

import logging
import time
from collections.abc import Sequence, Sized
from typing import Literal

from acp_server.fs import Audit
from acp_server.fs.events import NetworkEvent
from acp_server.hosts import Destination, HostPattern
from acp_server.sandbox.network import limits
from acp_server.session.notices import Denial
from acp_server.session.notifier import Notifier, format_code
from acp_server.session.turn import Turn

ConnectionResult = Literal["reached", "refused", "failed"]

log = logging.getLogger("acp_server")


class ConnectionRecorder:
    """A connection does not identify its session, so it is attributed to every open turn."""

    def __init__(self, audit: Audit, telemetry_hosts: Sequence[str], startup_hosts: Sequence[str]) -> None:
        self.turns: list[Turn] = []  # open turns, oldest first
        self._audit = audit
        self._telemetry_hosts, self._startup_hosts = telemetry_hosts, startup_hosts
        self._first_connection_time: float | None = None
        # Cleared when a turn starts or ends.
        self._logged_results: set[tuple[Destination, ConnectionResult]] = set()
        self._deferred_results: dict[Destination, tuple[ConnectionResult, str, bool]] = {}
        self._notified_destinations: set[Destination] = set()
        self._last_warning = ""

    def start_turn(self, turn: Turn) -> None:
        self.turns.append(turn)
        self._logged_results.clear()
        for destination, (result, reason, is_notifiable) in self._deferred_results.items():
            # Notify once per destination, or an agent's idle traffic would add a notice to every turn.
            should_notify = is_notifiable and destination not in self._notified_destinations
            _record_in_turn(turn, destination, result, reason, should_notify=should_notify)
            if is_notifiable and len(self._notified_destinations) < limits.MAX_HOSTS_PER_TURN:
                self._notified_destinations.add(destination)
        self._deferred_results.clear()

    def end_turn(self, turn: Turn) -> None:
        self.turns.remove(turn)
        self._logged_results.clear()

    def record_result(self, destination: Destination, result: ConnectionResult, reason: str) -> None:
        should_notify = not self._is_background_traffic(destination)
        for turn in self.turns:
            _record_in_turn(turn, destination, result, reason, should_notify=should_notify)
        was_reached = self._deferred_results.get(destination, [None])[0] == "reached"
        if not self.turns and not was_reached and _has_capacity(self._deferred_results, result):
            self._deferred_results[destination] = result, reason, should_notify
        if (destination, result) not in self._logged_results:
            if _has_capacity(self._logged_results, result):
                self._logged_results.add((destination, result))
                if result == "refused" and should_notify and not self.turns:  # a turn may never follow
                    log.warning("refused %s: %s", destination, reason)
            session = self.turns[0].session.id if len(self.turns) == 1 else None
            host, port = destination
            event = NetworkEvent(host=host, port=port, result=result, reason=reason, session=session)
            self._audit.record_activity([event])

    def notify_user(self, markdown: str) -> None:
        for turn in self.turns:
            turn.queue_notice(markdown)
        if not self.turns and markdown != self._last_warning:
            log.warning("%s", markdown)
            self._last_warning = markdown

    def _is_background_traffic(self, destination: Destination) -> bool:
        """Whether this is telemetry or startup traffic, whose denial is recorded without a notice."""
        now = time.monotonic()
        self._first_connection_time = self._first_connection_time or now
        is_starting = now - self._first_connection_time < limits.STARTUP_PERIOD_SECONDS
        return destination.host in (*self._telemetry_hosts, *(self._startup_hosts if is_starting else ()))


def format_allow_command(notifier: Notifier, destination: Destination) -> str:
    pattern = str(HostPattern.from_destination(destination))
    return notifier.format_command(f"allow '{pattern}'" if "[" in pattern else f"allow {pattern}")


def _has_capacity(records: Sized, result: ConnectionResult) -> bool:
    """Reserve extra capacity for "reached", so that denials cannot displace hosts that received data."""
    return len(records) < limits.MAX_HOSTS_PER_TURN * (2 if result == "reached" else 1)


def _record_in_turn(
    turn: Turn, destination: Destination, result: ConnectionResult, reason: str, *, should_notify: bool
) -> None:
    name, notices = str(destination), turn.session.notices
    if turn.hosts.get(name) != "reached" and (name in turn.hosts or _has_capacity(turn.hosts, result)):
        turn.hosts[name] = result
    if result != "refused":
        notices.remove_denial(destination)
    elif should_notify:
        remedy = format_code(format_allow_command(turn.session.notifier, destination))
        notices.add_denial(Denial(f"connecting to {format_code(name)}: {reason}", remedy), key=destination)
