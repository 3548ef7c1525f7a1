"""The approval requests of one turn: shown sequentially, and shared by connections to one destination."""

import asyncio
from typing import NamedTuple

from acp_server.hosts import Destination, HostPattern
from acp_server.sandbox.network.addresses import PrivateAddress
from acp_server.sandbox.network.allowlist import Allowlist
from acp_server.sandbox.network.allowlist_store import AllowlistEntry, AllowlistStoreError
from acp_server.session.notifier import PermissionChoice, format_code
from acp_server.session.turn import Turn, TurnPhase

_ALLOW_FOR_SESSION = PermissionChoice("allow_once", "Allow for this session")
_ALLOW_ALWAYS = PermissionChoice("allow_always", "Always allow in this workspace")
_DENY = PermissionChoice("reject_once", "Refuse")


class ApprovalKey(NamedTuple):
    destination: Destination
    is_private: bool


class HostApproval(asyncio.Event):
    """Set when the request is resolved. If it was approved, the allowlist then contains the grant."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self.title = title
        self.denial_reason: str | None = None


class ApprovalQueue:
    def __init__(self, turn: Turn, allowlist: Allowlist) -> None:
        self.turn = turn
        self.approvals: dict[ApprovalKey, HostApproval] = {}
        self._allowlist = allowlist
        self._displayed_key: ApprovalKey | None = None
        self._request_task: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return self.turn.phase is TurnPhase.RUNNING and not self.turn.is_cancelled

    def request_approval(
        self, destination: Destination, private_address: PrivateAddress | None
    ) -> HostApproval:
        approval = self.approvals[ApprovalKey(destination, bool(private_address))] = HostApproval(
            _format_title(destination, private_address)
        )
        if not self._request_task or self._request_task.done():
            self._request_task = asyncio.create_task(self._process_queue())
        return approval

    def apply_allowlist(self) -> None:
        """Resolve the pending requests that were granted elsewhere, such as by `acp-server allow`."""
        for key in self._get_pending_keys():
            if self._allowlist.find_grant(*key):
                self.approvals[key].set()
                if key == self._displayed_key:
                    self.turn.session.notifier.cancel_choice_requests()

    async def wait_until_drained(self) -> None:
        """Called at the end of the turn, so that its notice includes the denials of pending connections."""
        if self._request_task:
            await self._request_task

    def _get_pending_keys(self) -> list[ApprovalKey]:
        return [key for key, approval in self.approvals.items() if not approval.is_set()]

    async def _process_queue(self) -> None:
        while pending_keys := self._get_pending_keys():
            self._displayed_key = key = pending_keys[0]
            approval, choice = self.approvals[key], None
            if self.is_running:
                choice = await self.turn.session.notifier.request_choice(
                    approval.title, [_ALLOW_FOR_SESSION, _ALLOW_ALWAYS, _DENY]
                )
            if choice in (_ALLOW_FOR_SESSION, _ALLOW_ALWAYS):
                self._add_grant(key, is_persistent=choice == _ALLOW_ALWAYS)
            else:
                approval.denial_reason = "the answer was no" if choice else "the question got no answer"
            approval.set()

    def _add_grant(self, key: ApprovalKey, is_persistent: bool) -> None:
        session, pattern = self.turn.session, HostPattern(*key.destination)
        if is_persistent:
            try:
                self._allowlist.store.add_entry(
                    AllowlistEntry(pattern, session.workspace.root, key.is_private)
                )
                return
            except AllowlistStoreError as error:
                session.queue_notice(
                    f"{format_code(str(pattern))} is allowed for this session only: {format_code(str(error))}"
                )
        self._allowlist.allow_for_session(session, pattern, key.is_private)


def _format_title(destination: Destination, private_address: PrivateAddress | None) -> str:
    """The title must be self-contained, since some editors show no other part of a permission request."""
    if not private_address:
        return f"Let the agent connect to {destination}?"
    scope_description = (
        f"is on {private_address.scope}"
        if private_address.address == destination.host
        else f"leads to {private_address}"
    )
    # State the private address first, since this request often follows the generic one above.
    return f"{destination} {scope_description}. Let the agent connect to it?"
