"""The `Notifier` for an ACP client: an editor, or the daemon, which converts it to events and votes."""

import asyncio
import itertools
import secrets
from collections.abc import Callable, Sequence

from acp_server.protocol.jsonrpc import CANCEL_REQUEST, Message, get_object
from acp_server.session.commands import CommandList
from acp_server.session.notifier import Notifier, PermissionChoice, format_code

# The `_meta` of every message that acp-server originates, so that a client can distinguish it from the
# agent's.
SERVER_MESSAGE_META = {"acp-server": {"own": True}}

_MAX_TITLE_LENGTH = 85  # Zed truncates longer titles, which would hide the significant end of a host name


class ServerMessageSender:
    """Sends the messages that acp-server originates to the client, and tracks the pending requests."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.pending_requests: dict[str, asyncio.Future[Message]] = {}
        self._send = send
        # The agent never sees this prefix, so it cannot forge an acp-server request id.
        self._prefix = f"acp-server-{secrets.token_hex(8)}-"
        self._id_counter = itertools.count()

    def generate_id(self) -> str:
        return f"{self._prefix}{next(self._id_counter)}"

    def send_notification(self, method: str, params: Message) -> None:
        self._send({"jsonrpc": "2.0", "method": method, "params": params})

    def send_request(self, method: str, params: Message) -> asyncio.Future[Message]:
        """Send a request and return a future for its response. Cancelling the future cancels the request."""
        request_id = self.generate_id()
        response = self.pending_requests[request_id] = asyncio.Future()
        response.add_done_callback(lambda _: self._remove_request(request_id))
        self._send({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})
        return response

    def handle_response(self, response: Message) -> bool:
        """Deliver `response`.

        Return whether its id is one of acp-server's, even if that request was cancelled.
        """
        if (future := self.pending_requests.get(response["id"])) and not future.done():
            future.set_result(response)
        return str(response["id"]).startswith(self._prefix)

    def _remove_request(self, request_id: str) -> None:
        if self.pending_requests.pop(request_id).cancelled():
            self.send_notification(CANCEL_REQUEST, {"requestId": request_id})


class EditorNotifier(Notifier):
    """Queues updates until `start_sending` is called, since editors drop updates for an unknown session."""

    can_request_choice = True
    is_chat = True

    def __init__(self, client: ServerMessageSender, commands: CommandList) -> None:
        self.commands = commands
        self._client = client
        self._session_id: str | None = None
        self._queued_updates: list[Message] = []
        self._pending_responses: set[asyncio.Future[Message]] = set()

    def start_sending(self, session_id: str) -> None:
        """Flush the queued updates.

        Call after the editor has received the response that opens the session.
        """
        self._session_id = session_id
        self.advertise_commands()
        while self._queued_updates:
            self._send_update(self._queued_updates.pop(0))

    def advertise_commands(self) -> None:
        if self.commands.builtin_commands:
            self._send_or_queue_update(
                "available_commands_update", availableCommands=self.commands.list_available()
            )

    def send_notice(self, markdown: str) -> None:
        # Editors concatenate this chunk with the agent's text, so separate it with blank lines.
        text = f"\n\n**acp-server:** {markdown}\n\n"
        self._send_or_queue_update("agent_message_chunk", content={"type": "text", "text": text})

    def show_diff(self, path: str, before: str | None, after: str, title: str) -> None:
        self._send_or_queue_update(
            "tool_call",
            toolCallId=self._client.generate_id(),
            title=title,
            kind="edit",
            status="completed",
            locations=[{"path": path}],
            content=[{"type": "diff", "path": path, "oldText": before, "newText": after}],
        )

    async def request_choice(
        self, title: str, choices: Sequence[PermissionChoice]
    ) -> PermissionChoice | None:
        tool_call: Message = {
            "toolCallId": self._client.generate_id(),
            "title": title,
            "kind": "other",
            "status": "pending",
        }
        if len(title) > _MAX_TITLE_LENGTH:
            tool_call["content"] = [
                {"type": "content", "content": {"type": "text", "text": format_code(title)}}
            ]
        options = [{"optionId": option.kind, "kind": option.kind, "name": option.label} for option in choices]
        params = {
            "sessionId": self._session_id,
            "toolCall": tool_call,
            "options": options,
            "_meta": SERVER_MESSAGE_META,
        }
        self._send_or_queue_update("tool_call", **tool_call)
        self._pending_responses.add(
            response := self._client.send_request("session/request_permission", params)
        )
        try:
            await asyncio.wait([response])
        finally:
            self._pending_responses.discard(response)
            response.cancel()
        outcome = {} if response.cancelled() else get_object(response.result(), "result", "outcome")
        selected_id = outcome.get("optionId") if outcome.get("outcome") == "selected" else None
        choice = next((option for option in choices if option.kind == selected_id), None)
        status = "completed" if choice and choice.kind.startswith("allow") else "failed"
        # The tool call stays in the chat, so append the choice to its title, or it would appear pending.
        final_title = f"{title} ({choice.label if choice else 'No answer'})"
        self._send_or_queue_update(
            "tool_call_update", toolCallId=tool_call["toolCallId"], status=status, title=final_title
        )
        return choice

    def cancel_choice_requests(self) -> None:
        for response in self._pending_responses:
            response.cancel()

    def format_command(self, command: str) -> str:
        name, separator, arguments = command.partition(" ")
        return f"/{self.commands.get_exposed_name(name)}{separator}{arguments}"

    def _send_or_queue_update(self, kind: str, /, **fields: object) -> None:
        update = {"sessionUpdate": kind, **fields}
        if self._session_id is None:
            self._queued_updates.append(update)
        else:
            self._send_update(update)

    def _send_update(self, update: Message) -> None:
        params = {"sessionId": self._session_id, "update": update, "_meta": SERVER_MESSAGE_META}
        self._client.send_notification("session/update", params)
