"""Authorize connections by the allowlist, or else by requesting the user's approval."""

from collections.abc import Sequence

from acp_server.fs import Audit, FsError
from acp_server.hosts import Destination
from acp_server.sandbox.network import limits
from acp_server.sandbox.network.addresses import PrivateAddress
from acp_server.sandbox.network.allowlist import Allowlist
from acp_server.sandbox.network.approval_queue import ApprovalKey, ApprovalQueue
from acp_server.sandbox.network.errors import ConnectionDeniedError, ProxyError
from acp_server.sandbox.network.recorder import ConnectionRecorder, format_allow_command
from acp_server.session.notifier import Notifier
from acp_server.session.turn import Turn

_NOT_LISTED_REASON = "it is not listed"


class NetworkPolicy:
    def __init__(
        self,
        allowlist: Allowlist,
        audit: Audit,
        is_interactive: bool,
        telemetry_hosts: Sequence[str],
        startup_hosts: Sequence[str],
    ) -> None:
        self.recorder = ConnectionRecorder(audit, telemetry_hosts, startup_hosts)
        self._allowlist, self._audit, self._is_interactive = allowlist, audit, is_interactive
        self._telemetry_hosts = telemetry_hosts
        self._approval_queues: dict[Turn, ApprovalQueue] = {}  # one per open turn, oldest first
        self._pending_count = 0

    def start_turn(self, turn: Turn) -> None:
        self.recorder.start_turn(turn)
        self._allowlist.active_sessions.append(turn.session)
        self._approval_queues[turn] = ApprovalQueue(turn, self._allowlist)

    async def end_turn(self, turn: Turn) -> None:
        try:
            await self._approval_queues.pop(turn).wait_until_drained()
        finally:
            self._allowlist.active_sessions.remove(turn.session)
            self.recorder.end_turn(turn)

    def apply_allowlist(self) -> None:
        for queue in self._approval_queues.values():
            queue.apply_allowlist()

    async def authorize(self, destination: Destination, private_address: PrivateAddress | None) -> bool:
        try:
            self._audit.require_writable()
        except FsError as error:
            raise ProxyError(503, error.message) from None
        reason = _NOT_LISTED_REASON
        if (
            not (grant := self._allowlist.find_grant(destination, bool(private_address)))
            and self._is_interactive
        ):
            reason = await self._request_approval(destination, private_address) or reason
            grant = self._allowlist.find_grant(destination, bool(private_address))
        if grant:
            return grant.allows_any_address
        if (
            private_address
            and private_address.address != destination.host
            and self._allowlist.find_grant(destination)
        ):
            reason = f"it leads to {private_address}, and is not allowed to"
        self.recorder.record_result(destination, "refused", reason)
        notifier = self.recorder.turns[-1].session.notifier if self.recorder.turns else Notifier()
        remedy = format_allow_command(notifier, destination)
        raise ConnectionDeniedError(f"Refused {destination}: {reason}. The user can allow it: {remedy}")

    def record_closed_port(self, destination: Destination) -> None:
        """Record a denial. The connection has already failed, so no approval is requested."""
        self.recorder.record_result(destination, "refused", _NOT_LISTED_REASON)

    def record_success(self, destination: Destination) -> None:
        grant = self._allowlist.find_grant(destination)
        self.recorder.record_result(destination, "reached", grant.source if grant else "allowed until now")

    def record_failure(self, destination: Destination, reason: str) -> None:
        self.recorder.record_result(destination, "failed", reason)

    def notify_user(self, markdown: str) -> None:
        self.recorder.notify_user(markdown)

    async def _request_approval(
        self, destination: Destination, private_address: PrivateAddress | None
    ) -> str | None:
        """Request approval for `destination`, and add it to the allowlist if granted.

        Return a specific denial reason, or None.
        """
        if destination.host in self._telemetry_hosts:
            return "it only collects the agent's usage data"
        if not (active_queues := [queue for queue in self._approval_queues.values() if queue.is_running]):
            return f"{_NOT_LISTED_REASON}, and no turn was running in which to ask"
        if not active_queues[-1].turn.session.notifier.can_request_choice:
            return None
        if self._pending_count >= limits.MAX_PENDING_CONNECTIONS:
            return f"{_NOT_LISTED_REASON}, and {self._pending_count} connections were waiting for an answer"
        key = ApprovalKey(destination, bool(private_address))
        approval = next((queue.approvals[key] for queue in active_queues if key in queue.approvals), None)
        if not approval:
            if (request_count := len(active_queues[-1].approvals)) >= limits.MAX_APPROVALS_PER_TURN:
                return f"{_NOT_LISTED_REASON}, and this turn has had {request_count} questions"
            approval = active_queues[-1].request_approval(destination, private_address)
        self._pending_count += 1
        try:
            await approval.wait()
        finally:
            self._pending_count -= 1
        return approval.denial_reason
