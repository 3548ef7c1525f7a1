"""The JSON-RPC connection of pygls, adapted to ACP.

pygls holds the method table and tracks outgoing requests. Incoming requests are tracked here: both ACP peers
number their ids from 0, so ids would collide in pygls' single table. Unlike pygls, this module never logs a
message body or sends a traceback.
"""

import asyncio
import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import anyio
import attrs

from acp_server.protocol import jsonrpc
from acp_server.protocol.channel import LineReader
from acp_server.protocol.forwarded import ForwardedFuture
from acp_server.protocol.framing import MAX_MESSAGE_BYTES, MESSAGE_TOO_LONG, DroppedMessage, Line
from acp_server.protocol.jsonrpc import (
    MAX_BATCH_MESSAGES,
    Message,
    RequestId,
    RpcError,
    build_error_response,
    dumps,
)
from acp_server.protocol.large_json import ParseLimitError
from acp_server.protocol.params import ParamsError, converter, structure, unstructure
from acp_server.protocol.pygls_base import JsonRpcException, JsonRPCProtocol, JsonRpcRequestCancelled

# Reading pauses when the pending requests reach either limit.
_MAX_PENDING_REQUESTS = 64
_MAX_PENDING_BYTES = 32 * 1024 * 1024

Send = Callable[[bytes], None]

log = logging.getLogger("acp_server")


class Connection(JsonRPCProtocol):
    """One end of a connection. A handler returns its result, or an awaitable of it."""

    def __init__(
        self,
        send: Send,
        reader: LineReader | None = None,
        translate_error: Callable[[Exception], Exception] = lambda error: error,
        notification_prefix: str | None = None,
        max_batch_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        """`translate_error` may convert a handler's exception to the `RpcError` for the response.

        If `notification_prefix` is set, a method with that prefix must have no id, and any other must have
        one. `max_batch_bytes` limits the size of a batch response.
        """
        super().__init__(None, converter)  # type: ignore[arg-type]
        self._send = send
        self._reader = reader
        self._translate_error = translate_error
        self._notification_prefix = notification_prefix
        self._max_batch_bytes = max_batch_bytes
        self._pending: dict[asyncio.Future[Any], Message] = {}
        self._active_count = self._active_bytes = 0  # of the pending requests that are not forwarded
        self.register_handler(jsonrpc.CANCEL_REQUEST, lambda params: self.cancel(jsonrpc.get_object(params)))

    def register_handler[P](
        self, method: str, handler: Callable[[P], Any], params_type: type[P] | None = None
    ) -> None:
        """Register `handler` for `method`. Without `params_type`, it receives the unvalidated parameters."""
        wrapper = handler if params_type is None else lambda params: handler(structure(params, params_type))
        self.fm.add_builtin_feature(method, wrapper)

    def request(self, method: str, params: Message, on_response: Callable[[Any], None]) -> None:
        """`on_response` receives the result or an `RpcError` before the next message is dispatched."""

        def on_done(future: Future[Any]) -> None:
            try:
                result = future.result()
            except JsonRpcException as error:
                result = RpcError(error.code, error.message, error.data)
            on_response(result)

        self.send_request(method, params).add_done_callback(on_done)

    def receive(self, line: Line) -> None:
        if isinstance(line, DroppedMessage):
            if not line.is_response:
                self._send(dumps(build_error_response(line.id, jsonrpc.INVALID_REQUEST, MESSAGE_TOO_LONG)))
            return
        try:
            value = jsonrpc.loads(line)
        except ParseLimitError as error:
            self._reject_over_limit(line, error)
            return
        except ValueError:
            if not jsonrpc.is_blank(line):
                cause = "Parse error: each line must be one JSON value, in UTF-8"
                self._send(dumps(build_error_response(None, jsonrpc.PARSE_ERROR, cause)))
            return
        self.dispatch(value, len(line))

    def _reject_over_limit(self, line: bytes, error: ParseLimitError) -> None:
        ids = [
            message.id for message in DroppedMessage.from_limit_error(line, error) if not message.is_response
        ]
        if len(ids) > MAX_BATCH_MESSAGES:
            ids = [None]
        responses = [
            build_error_response(request_id, jsonrpc.INVALID_REQUEST, str(error)) for request_id in ids
        ]
        if responses:
            self._send(dumps(responses if ids != [None] and jsonrpc.is_batch(line) else responses[0]))

    def dispatch(self, value: Any, size: int, reply: Send | None = None) -> None:
        """Dispatch `value`, a message or a batch that was parsed from a line of `size` bytes."""
        if type(value) is list and value:
            self._dispatch_batch(value, size, reply or self._send)
        else:
            self._dispatch_message(value, size, reply or self._send)

    def _dispatch_message(self, message: Any, size: int, reply: Send) -> None:
        if not jsonrpc.is_message(message):
            request_id = jsonrpc.get_object(message).get("id")
            request_id = request_id if type(request_id) in jsonrpc.ID_TYPES else None
            cause = 'Invalid request: expected "jsonrpc": "2.0", a method, and a string or number as id'
            reply(dumps(build_error_response(request_id, jsonrpc.INVALID_REQUEST, cause)))
        elif "method" not in message:
            self._receive_response(message)
        else:
            self._call_handler(message, size, reply if "id" in message else _discard)

    def _dispatch_batch(self, messages: list[Any], size: int, reply: Send) -> None:
        if len(messages) > MAX_BATCH_MESSAGES:
            reply(dumps(build_error_response(None, jsonrpc.INVALID_REQUEST, jsonrpc.BATCH_TOO_LONG)))
            return
        batch = _BatchResponse(reply, sum(map(_expects_response, messages)), self._max_batch_bytes)
        callbacks = [
            functools.partial(self._dispatch_message, message, size // len(messages), batch.add)
            for message in messages
        ]
        if self._reader:  # so that back-pressure also applies within a batch
            self._reader.insert_callbacks(callbacks)
        else:
            for callback in callbacks:
                callback()

    def cancel(self, params: Message, *, send_response: bool = True) -> bool:
        """Cancel the handlers of `params["requestId"]`, and return whether that request is pending.

        ACP responds to a cancelled request. MCP does not, except to complete a batch response.
        """
        request_id = params.get("requestId", ())
        futures = [
            future
            for future, request_info in self._pending.items()
            if request_info.get("id", ...) == request_id
        ]
        for future in futures:
            self._pending[future]["suppress_response"] = not send_response
            future.cancel()
        return bool(futures)

    async def wait_until_idle(self, *, cancel: bool = False) -> None:
        """Wait until every pending request has a response. With `cancel`, cancel the handlers first."""
        with anyio.CancelScope(shield=cancel):
            while self._pending:
                for future in list(self._pending) if cancel else ():
                    future.cancel()
                await asyncio.wait(self._pending)

    def _call_handler(self, message: Message, size: int, reply: Send) -> None:
        request_id, prefix = message.get("id"), self._notification_prefix
        try:
            if prefix and message["method"].startswith(prefix) == ("id" in message):
                raise RpcError(
                    jsonrpc.INVALID_REQUEST, "A notification must have no id, and a request must have one"
                )
            self._ctx_msg_id.set(request_id)
            result = self._get_handler(message["method"])(message.get("params"))
            if not hasattr(result, "__await__"):
                response = _encode_result(request_id, result)
            else:
                self._track_pending(message, result, size, reply)
                return
        except Exception as error:
            response = self._encode_error(request_id, error)
        reply(response)

    def _track_pending(self, message: Message, result: Any, size: int, reply: Send) -> None:
        future = asyncio.ensure_future(result)
        self._pending[future] = {"id": message["id"]} if "id" in message else {}
        self._update_backpressure(future, 1, size)
        future.add_done_callback(functools.partial(self._complete_pending, size, reply))

    def _complete_pending(self, size: int, reply: Send, future: asyncio.Future[Any]) -> None:
        request_info = self._pending.pop(future)
        request_id = request_info.get("id")
        try:
            if future.cancelled():
                raise JsonRpcRequestCancelled
            response = _encode_result(request_id, future.result())
        except Exception as error:
            response = self._encode_error(request_id, error)
        if not (request_info.get("suppress_response") and reply == self._send):
            reply(response)
        self._update_backpressure(future, -1, -size)

    def _update_backpressure(self, future: asyncio.Future[Any], count_delta: int, bytes_delta: int) -> None:
        if self._reader is None or isinstance(future, ForwardedFuture):
            return
        self._active_count += count_delta
        self._active_bytes += bytes_delta
        if self._active_count >= _MAX_PENDING_REQUESTS or (
            self._active_count > 1 and self._active_bytes > _MAX_PENDING_BYTES
        ):
            self._reader.pause(self)
        else:
            self._reader.resume(self)

    def _encode_error(self, request_id: RequestId, error: Exception) -> bytes:
        error = self._translate_error(error)
        if isinstance(error, RpcError | JsonRpcException):
            return dumps(build_error_response(request_id, error.code, error.message, error.data))
        if isinstance(error, ParamsError):
            return dumps(build_error_response(request_id, jsonrpc.INVALID_PARAMS, f"Invalid params: {error}"))
        log.error("a handler failed with %s", type(error).__name__)
        return dumps(build_error_response(request_id, jsonrpc.INTERNAL_ERROR, "Internal error"))

    def _receive_response(self, message: Message) -> None:
        if message["id"] not in self._request_futures:
            return
        error: Any = RpcError.from_response(message)  # has the fields of lsprotocol's `ResponseError`
        self._handle_response(message["id"], message.get("result"), error)

    def _send_data(self, data: Any) -> None:
        self._send(dumps(attrs.asdict(data, recurse=False)))


def _encode_result(request_id: RequestId, result: Any) -> bytes:
    return dumps({"jsonrpc": "2.0", "id": request_id, "result": unstructure(result)})


def _expects_response(message: Any) -> bool:
    return not jsonrpc.is_message(message) or ("method" in message and "id" in message)


def _discard(_: bytes) -> None:
    pass


class _BatchResponse:
    """Collects the responses to a batch, which are sent as one message of at most `max_bytes`."""

    _SMALL_RESPONSE_BYTES = 4096  # never replaced, so that a completed write is reported

    def __init__(self, send: Send, expected_count: int, max_bytes: int) -> None:
        self._send = send
        self._responses: list[bytes] = []
        self._max_bytes = max_bytes
        self._remaining_bytes = max_bytes - expected_count * (
            self._SMALL_RESPONSE_BYTES + 2
        )  # with commas and brackets
        self._expected_count = expected_count

    def add(self, response: bytes) -> None:
        if len(response) > max(self._remaining_bytes, self._SMALL_RESPONSE_BYTES):
            cause = (
                f"The response to this batch would exceed {self._max_bytes} bytes. Send the request alone."
            )
            response = dumps(
                build_error_response(jsonrpc.loads(response)["id"], jsonrpc.INTERNAL_ERROR, cause)
            )
        self._remaining_bytes -= len(response)
        self._responses.append(response)
        if len(self._responses) == self._expected_count:
            self._send(b"[" + b",".join(self._responses) + b"]")
