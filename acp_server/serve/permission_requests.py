"""A session's permission requests: published to all subscribers, and resolved by the first valid vote."""

import asyncio
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from acp_server.protocol.jsonrpc import Message, filter_objects
from acp_server.serve.responses import ApiError

_CANCELLED = {"outcome": "cancelled"}
_MAX_RESOLVED_OUTCOMES = 256


class _PendingPermission(NamedTuple):
    option_ids: list[Any]
    response: asyncio.Future[Message]


class PermissionRequests:
    def __init__(self, session_id: str, publish: Callable[[str, Message], None], limit: int) -> None:
        self.pending: dict[str, _PendingPermission] = {}
        self._resolved_outcomes: dict[str, Message] = {}
        self._session_id = session_id
        self._publish = publish
        self._limit = limit

    def has_request(self, request_id: str) -> bool:
        return request_id in self.pending or request_id in self._resolved_outcomes

    def add_request(self, params: Message, origin: Message, *, cancelled: bool) -> asyncio.Future[Message]:
        """Publish a request and return a future for its response. `origin` identifies the sender in the
        event.
        """
        response: asyncio.Future[Message] = asyncio.Future()
        if cancelled or len(self.pending) >= self._limit:
            response.set_result({"outcome": _CANCELLED})
            return response
        request_id = str(uuid.uuid4())
        options = filter_objects(params.get("options"))
        self.pending[request_id] = _PendingPermission(
            [option.get("optionId") for option in options], response
        )
        # In case the agent cancels the request.
        response.add_done_callback(lambda _: self._resolve(request_id, _CANCELLED))
        details = {"toolCall": params.get("toolCall"), "options": options}
        self._publish("permission_request", {"requestId": request_id, **origin, **details})
        return response

    def cast_vote(self, request_id: str, outcome: Message, voter_id: str | None) -> None:
        request = self.pending.get(request_id)
        if request is None:
            if request_id in self._resolved_outcomes:
                identifiers = {"requestId": request_id, "sessionId": self._session_id}
                self._publish(
                    "permission_already_resolved",
                    identifiers | {"outcome": self._resolved_outcomes[request_id]},
                )
            raise build_not_pending_error()
        if outcome != _CANCELLED and outcome["optionId"] not in request.option_ids:
            raise ApiError(400, "invalid_option_id", "The agent did not offer that option")
        self._resolve(request_id, outcome, voter_id)

    def cancel_all(self) -> None:
        for request_id in list(self.pending):
            self._resolve(request_id, _CANCELLED)

    def _resolve(self, request_id: str, outcome: Message, voter_id: str | None = None) -> None:
        request = self.pending.pop(request_id, None)
        if request is None:
            return
        self._resolved_outcomes[request_id] = outcome
        if len(self._resolved_outcomes) > _MAX_RESOLVED_OUTCOMES:
            del self._resolved_outcomes[next(iter(self._resolved_outcomes))]
        if not request.response.done():
            request.response.set_result({"outcome": outcome})
        voter_fields = {"voterClientId": voter_id} if voter_id else {}
        self._publish("permission_resolved", {"requestId": request_id, "outcome": outcome, **voter_fields})


def parse_outcome(value: Message) -> Message:
    if value.get("outcome") == "cancelled":
        return _CANCELLED
    if value.get("outcome") == "selected" and isinstance(value.get("optionId"), str):
        return {"outcome": "selected", "optionId": value["optionId"]}
    raise ApiError(400, "invalid_vote", 'outcome must be "cancelled", or "selected" with an optionId')


def build_not_pending_error() -> ApiError:
    return ApiError(404, "permission_not_pending", "That permission request is not open")
