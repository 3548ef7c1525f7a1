"""Writes a transcript incrementally, so that a killed process loses only the steps in progress."""

import collections
import contextlib
import errno
import fcntl
import functools
import logging
import os
import re
import threading
from collections.abc import Callable
from typing import IO, Any

from acp_server.conformance.patterns import escape_placeholders
from acp_server.conformance.record.files import FileStateTracker
from acp_server.conformance.record.header import build_header, get_late_options
from acp_server.conformance.record.placeholders import PlaceholderEncoder
from acp_server.conformance.record.requests import FileRequestTracker, PendingStep
from acp_server.conformance.record.secrets import SecretMasker
from acp_server.conformance.record.unstable import UnstableValueRewriter
from acp_server.conformance.transcript import MESSAGE_STEPS, is_internal_message
from acp_server.fs.observation import Observation
from acp_server.protocol.channel import Channel
from acp_server.protocol.framing import MAX_MESSAGE_BYTES, DroppedMessage, Line
from acp_server.protocol.jsonrpc import Message, RequestId, dumps, get_object, is_blank, is_message, loads
from acp_server.protocol.large_json import ParseLimitError
from acp_server.session.sessions import OPENING_METHODS, SessionRegistry, get_requested_roots
from acp_server.settings import Settings

_UNDO_OR_REDO = re.compile(rb'"text":"(\s|\\n)*/(acp-)?(undo|redo)')

log = logging.getLogger("acp_server")


def open_recording_file(path: str) -> IO[bytes]:
    """Open and lock `path`. It is truncated only after locking: an editor may start one host per window."""
    mode = "wb" if os.path.exists(path) and not os.path.isfile(path) else "w+b"  # a pipe cannot be reread
    file = open(path, mode, opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, 0o600))  # noqa: SIM115
    if file.readable():
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EAGAIN:  # other errors mean that the file system has no locks
                raise OSError(
                    0, "it is locked by another acp-server; stop that process or use another file"
                ) from None
        os.fchmod(file.fileno(), 0o600)
        file.truncate(0)
    return file


class TranscriptRecorder(contextlib.AbstractContextManager["TranscriptRecorder"]):
    """Records from construction until the context exits. In host mode, pass `editor` and `sessions`."""

    def __init__(
        self,
        file: IO[bytes],
        settings: Settings,
        agent: Channel,
        editor: Channel | None = None,
        sessions: SessionRegistry | None = None,
    ) -> None:
        self._file, self._agent, self._sessions = file, agent, sessions
        self._settings = settings
        self._workspace = None if editor else settings.open_workspace(*settings.workspaces)
        self._cwd = os.path.realpath(settings.workspaces[0] if settings.workspaces else ".")
        self._placeholders, self._secrets = PlaceholderEncoder(self._cwd), SecretMasker(self._cwd)
        self._files = FileStateTracker(self._placeholders, self._secrets, settings.path_rules.own_files)
        self._file_requests = FileRequestTracker(self._files)
        self._unstable = UnstableValueRewriter(host=bool(editor))
        self._pending_steps: collections.deque[PendingStep] = collections.deque()
        self._open_requests: dict[tuple[str, RequestId], str] = {}  # method by (requesting peer, request id)
        self._internal_request_ids: set[RequestId] = set()  # acp-server's requests to the editor
        self._late_options: list[Message] = []
        self._is_complete = True  # false after an event that no step can represent
        self._lock = threading.Lock()  # operations are observed on worker threads
        self._run_guarded(
            self._write, build_header(settings, self._placeholders, self._files.track_root, host=bool(editor))
        )
        settings.audit_trail.observer = functools.partial(self._run_guarded, self._record_operation)
        for name, channel in (("Agent", agent), ("Editor", editor)):
            if channel:
                channel.reader.tap = functools.partial(self._run_guarded, self._record_line, f"from{name}")
                channel.writer.tap = functools.partial(self._run_guarded, self._record_line, f"to{name}")

    def __exit__(self, *_: object) -> None:
        self._run_guarded(self._finish)

    def _run_guarded(self, callback: Callable[..., None], *arguments: Any) -> None:
        """Run `callback` under the lock. An exception stops the recording, but not the session."""
        with self._lock:
            try:
                if not self._file.closed:
                    callback(*arguments)
            except Exception as error:
                log.error("recording stopped: %s", getattr(error, "strerror", type(error).__name__))
                with contextlib.suppress(OSError):
                    self._file.close()

    def _record_operation(self, observation: Observation) -> None:
        self._file_requests.track_operation(observation)
        options = get_late_options(observation, self._settings, self._placeholders)
        if options and options not in self._late_options:
            self._late_options.append(options)
            self._write({"options": options})

    def _record_line(self, action: str, line: Line) -> None:
        if type(line) is bytes and is_blank(line):
            return
        pending, value = PendingStep(), line
        try:
            value = loads(line, allow_raw=False) if type(line) is bytes else line
        except ParseLimitError:  # secrets in an unparsed container could not be masked
            self._is_complete = False
            self._pending_steps.append(pending)
            pending.step = {"note": f"A message was omitted ({action}): it has too many JSON values"}
            self._flush()
            return
        except ValueError:
            pass
        has_agent_exited = self._sessions and self._agent.reader.ended.is_set()
        if has_agent_exited or not (isinstance(value, dict | list) or MESSAGE_STEPS[action][1]):
            self._is_complete = False  # no step can cause an agent exit, or expect a non-JSON line
            return
        previous_secrets = set(self._secrets.known_secrets)
        if isinstance(value, list):  # a batch
            pending.step = {action: [self._convert_message(action, item, pending) for item in value]}
        elif not isinstance(value, dict):
            pending.step = {action: _build_substitute_line(line) if value is line else "null"}
        elif action.endswith("Editor") and self._is_internal(value):
            pending.step = {"note": self._mask_and_encode(_extract_text(value), self._cwd)}
        else:
            pending.step = {action: self._convert_message(action, value, pending)}
        if new_secrets := [
            secret for secret in self._secrets.known_secrets if secret not in previous_secrets
        ]:
            self._mask_written_lines(new_secrets)
        self._pending_steps.append(pending)
        self._flush()

    def _is_internal(self, message: Message) -> bool:
        """Return whether `message` is between acp-server and the user. Those vary between replays."""
        request_id = get_object(message, "params").get("requestId", message.get("id"))
        if is_internal_message(message) and type(request_id) is str:
            self._internal_request_ids.add(request_id)
        return is_internal_message(message) or (
            type(request_id) is str and request_id in self._internal_request_ids
        )

    def _convert_message(self, action: str, message: Any, pending: PendingStep) -> Any:
        """Return `message` in transcript form, and add the files that it depends on to `pending`."""
        if not is_message(message):
            encoded = self._mask_and_encode(message, self._cwd)
            return {"jsonrpc": None} | encoded if type(encoded) is dict else encoded
        (side, sends), params = MESSAGE_STEPS[action], get_object(message, "params")
        method = self._resolve_method(message, side, sends)
        session = self._sessions and self._sessions.find_session(params.get("sessionId"))
        workspace = session.workspace if session else self._workspace
        self._file_requests.track_message(action, message, pending, workspace)
        if method == "authenticate":
            parts = message.keys() & {"params", "result"}
            message = message | {part: self._secrets.mask_all(message[part]) for part in parts}
        elif action == "fromEditor" and method in OPENING_METHODS:
            for root in get_requested_roots(params):
                pending.files |= (
                    self._files.track_root(root) if type(root) is str and root.startswith("/") else {}
                )
        elif action == "fromEditor" and _UNDO_OR_REDO.search(dumps(params)):
            self._files.invalidate()  # undo and redo depend on history that a replay lacks
        encoded = self._mask_and_encode(message, workspace.root if workspace else self._cwd)
        del encoded["jsonrpc"]
        (self._unstable.rewrite_sent if sends else self._unstable.rewrite_expected)(encoded)
        return encoded

    def _resolve_method(self, message: Message, side: str, sends: bool) -> Any:
        """Return the method of `message`. For a response, return the method of its request."""
        if "method" in message:
            if sends and "id" in message:
                self._open_requests[side, message["id"]] = message["method"]
            return message["method"]
        if sends:
            return self._open_requests.get(("editor" if side == "agent" else "agent", message["id"]))
        return self._open_requests.pop((side, message["id"]), None)

    def _mask_and_encode(self, value: Any, base: str) -> Any:
        return self._placeholders.encode_message(self._secrets.mask(value), base)

    def _finish(self) -> None:
        self._file_requests.close_all()
        self._flush()
        # If requests are still open, a replay would receive responses that were never recorded.
        self._write(
            {"end" if self._is_complete and not self._open_requests else "expect": self._files.final_entries}
        )
        self._file.close()

    def _flush(self) -> None:
        while self._pending_steps and not self._pending_steps[0].open_request_count:
            pending = self._pending_steps.popleft()
            if pending.files:
                self._write({"put": pending.files})
            self._write(pending.step)

    def _write(self, fields: Message) -> None:
        self._file.write(self._secrets.mask_line(dumps(fields), self._secrets.known_secrets) + b"\n")
        self._file.flush()

    def _mask_written_lines(self, new_secrets: list[str]) -> None:
        """Mask `new_secrets` in the lines already written.

        Each line is padded to its original length and overwritten in place, so a kill cannot corrupt other
        lines.
        """
        self._files.discard_hashes()
        if not self._file.readable():
            return
        offset = self._file.seek(0)
        for line in self._file:
            text = line.removesuffix(b"\n")
            if (masked := self._secrets.mask_line(text, new_secrets).ljust(len(text))) != text:
                os.pwrite(self._file.fileno(), masked, offset)
            offset += len(line)


def _build_substitute_line(line: Line) -> Any:
    """Return a synthetic line with the same effect as `line`, which is not JSON and cannot be masked."""
    if not (unreadable := DroppedMessage.from_line(line)):
        return f"({len(line)} bytes that are not JSON)"
    prefix = "" if unreadable.id is None else f'{{"id":{dumps(unreadable.id).decode().replace("/", "_")},'
    prefix = escape_placeholders(prefix + ('"result"' if unreadable.is_response else '"method"'))
    return (
        {"$join": [prefix, {"$repeat": ["x", MAX_MESSAGE_BYTES]}]} if unreadable is line else prefix + ":NaN}"
    )


def _extract_text(message: Message) -> Any:
    """Return the text of an internal message. Diffs are omitted, because they may expose a hidden file."""
    update = get_object(message, "params", "update")
    text = get_object(update, "content").get("text") or update.get("title") or update.get("sessionUpdate")
    return text or message.get("method") or message.get("result")
