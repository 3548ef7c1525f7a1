"""Matches file requests to their responses, and collects the file entries to put before each request."""

import attrs

from acp_server.conformance.record.files import FileStateTracker
from acp_server.conformance.transcript import FileEntries
from acp_server.fs import Workspace
from acp_server.fs.observation import Observation
from acp_server.protocol.jsonrpc import Message, RequestId, get_object

_WRITE_METHODS = ("fs/write_text_file", "_workspace/write", "_workspace/edit")


@attrs.define
class PendingStep:
    """An unwritten step. The `files` to put before it are complete once all its requests have responses."""

    step: Message = attrs.Factory(dict)
    files: FileEntries = attrs.Factory(dict)
    open_request_count: int = 0


@attrs.define(eq=False)
class _FileRequest:
    id: RequestId
    pending: PendingStep
    workspace: Workspace
    path: str
    is_write: bool
    is_observed: bool = False


class FileRequestTracker:
    def __init__(self, files: FileStateTracker) -> None:
        self._files = files
        self._open_requests: list[_FileRequest] = []
        self._delegated_requests: dict[RequestId, _FileRequest] = {}

    def track_message(
        self, action: str, message: Message, pending: PendingStep, workspace: Workspace | None
    ) -> None:
        """Update the open requests from `message`. `workspace` belongs to the session that it names."""
        method, request_id = message.get("method", ""), message.get("id")
        params = get_object(message, "params")
        path = params.get("cwd", ".") if method == "_workspace/glob" else params.get("path")
        request = next((candidate for candidate in self._open_requests if candidate.id == request_id), None)
        is_file_request = method.startswith(("fs/", "_workspace/")) and type(path) is str
        if action == "fromAgent" and is_file_request and workspace:
            self._open_requests.append(
                _FileRequest(request_id, pending, workspace, str(path), method in _WRITE_METHODS)
            )
            pending.open_request_count += 1
            if "id" not in message:
                self._close_request(self._open_requests[-1])
        elif action == "toAgent" and request and not method:
            self._close_request(request)
        elif action == "toEditor" and request and is_file_request:
            # Read the file state now, because the editor may be slow. It is read again on the response.
            request.pending.files |= self._files.track_path(request.workspace.trace_path(request.path))
            request.is_observed, self._delegated_requests[request_id] = True, request
            self._close_request(request)
        elif (
            action == "fromEditor"
            and not method
            and (request := self._delegated_requests.pop(request_id, None))
        ):
            pending.files |= self._files.track_path(request.workspace.trace_path(request.path))

    def track_operation(self, observation: Observation) -> None:
        """Attach the file state in `observation` to its request. Called before the response is sent."""
        candidates = (
            candidate
            for candidate in self._open_requests
            if candidate.path == observation.requested_path and not candidate.is_observed
        )
        if not observation.event.delegated and (request := next(candidates, None)):
            request.is_observed = True
            request.pending.files |= self._files.track_observation(observation)

    def close_all(self) -> None:
        while self._open_requests:
            self._close_request(self._open_requests[0])

    def _close_request(self, request: _FileRequest) -> None:
        self._open_requests.remove(request)
        request.pending.open_request_count -= 1
        # A write that was cancelled or got no response may or may not take effect in a replay.
        if (
            request.is_write
            and not request.is_observed
            and (path := request.workspace.resolve_path(request.path))
        ):
            self._files.invalidate(path)
