"""Executes the steps of one transcript, and reports where the program deviates from them."""

import contextlib
import functools
import itertools
import os
import signal
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import anyio

from acp_server.agent.process import AgentExit
from acp_server.conformance.patterns import ABSENT, format_value
from acp_server.conformance.replay.containment import ContainmentChecker
from acp_server.conformance.replay.outcome import Problem
from acp_server.conformance.replay.program import ProgramUnderTest, SimulatedPeer
from acp_server.conformance.replay.scratch import ScratchDirectory
from acp_server.conformance.transcript import (
    MESSAGE_STEPS,
    Transcript,
    TranscriptError,
    TranscriptStep,
    is_internal_message,
)
from acp_server.protocol.acp import WRITE_TEXT_FILE
from acp_server.protocol.jsonrpc import dumps, get_object

_MAX_DETAILS = 8


async def play_transcript(transcript: Transcript, command: Sequence[str], timeout: float) -> list[Problem]:
    """Replay `transcript` against `command`. Raises `TranscriptError` if the transcript is invalid."""
    with tempfile.TemporaryDirectory(prefix="acp-replay-", ignore_cleanup_errors=True) as temp_directory:
        with _attribute_errors_to_line(transcript.line):
            scratch = ScratchDirectory(
                os.path.join(os.path.realpath(temp_directory), "outside"), transcript.workspace
            )
            scratch.put_files(transcript.files)
            containment = ContainmentChecker(scratch, transcript, may_run_commands=bool(command))
            program = ProgramUnderTest(
                command, containment.build_arguments(), transcript, scratch.workspace, temp_directory
            )
        try:
            return await _Player(program, scratch, containment, timeout).play_steps(transcript.steps)
        finally:
            await program.stop()


@contextlib.contextmanager
def _attribute_errors_to_line(line: int) -> Iterator[None]:
    """Convert errors into a `TranscriptError` at `line`."""
    try:
        yield
    except (ValueError, LookupError, OSError, RecursionError) as error:
        raise TranscriptError(line, error) from None


class _Player:
    def __init__(
        self,
        program: ProgramUnderTest,
        scratch: ScratchDirectory,
        containment: ContainmentChecker,
        timeout: float,
    ) -> None:
        self._program = program
        self._scratch = scratch
        self._bindings = scratch.bindings
        self._containment = containment
        self._timeout = timeout
        self._problems: list[Problem] = []

    async def play_steps(self, steps: Iterable[TranscriptStep]) -> list[Problem]:
        """Execute `steps`. The replay continues after a mismatched message, but stops at a missing one."""
        try:
            for step in steps:
                with _attribute_errors_to_line(step.line):
                    if not await self._play_step(step):
                        break
        except TranscriptError:
            if not self._problems:  # an earlier mismatch may be the cause, such as a failed `$save`
                raise
        return self._problems

    async def _play_step(self, step: TranscriptStep) -> bool:
        """Execute `step`. Return False if the program exited or timed out, which ends the replay."""
        if step.action not in MESSAGE_STEPS:
            await self._play_file_step(step)
            return True
        name, sends = MESSAGE_STEPS[step.action]
        try:
            with anyio.move_on_after(self._timeout):
                peer = await self._program.get_peer(name)
                await (self._send_message(peer, step) if sends else self._expect_message(peer, step))
                return True
            summary = f"timed out waiting for the program after {self._timeout:g} s"
        except EOFError:
            summary = _describe_exit(await self._program.close_input())
        details = [f"at {step.action} {format_value(step.value)}", *self._describe_unmatched()]
        self._add_problem(step, summary, [*details, *_format_stderr(await self._program.stop())])
        return False

    async def _send_message(self, peer: SimulatedPeer, step: TranscriptStep) -> None:
        message = self._bindings.build_value(step.value)
        if _classify_message(message) == "response" and "id" in message:
            message["id"] = peer.request_ids.pop(repr(message["id"]), message["id"])
        # In a raw text line, \udc80 to \udcff encode bytes that are not valid UTF-8.
        data = message.encode(errors="surrogateescape") if type(message) is str else dumps(message)
        self._containment.check_message(data)
        peer.channel.writer.send(data)
        peer.channel.writer.flush()
        await peer.channel.writer.drain()

    async def _expect_message(self, peer: SimulatedPeer, step: TranscriptStep) -> None:
        expected = step.value
        actual = await peer.take_message(functools.partial(self._matches_step, step))
        if (
            _classify_message(expected) == _classify_message(actual) == "call"
            and "id" in expected
            and "id" in actual
        ):
            peer.request_ids[repr(expected["id"])] = actual["id"]  # the program chooses its request ids
            expected = expected | {"id": {"$any": True}}
        elif _classify_message(expected) == _classify_message(actual) == "batch":
            actual = self._reorder_batch(expected, actual)
        if (
            step.action == "toEditor"
            and _classify_message(actual) == "call"
            and actual["method"] == WRITE_TEXT_FILE
        ):
            self._scratch.allow_parent_directories(get_object(actual, "params").get("path"))
        differences = list(itertools.islice(self._bindings.find_differences(expected, actual), _MAX_DETAILS))
        if differences:
            self._add_problem(
                step, f"the message {step.action} differs", [*differences, f"received {format_value(actual)}"]
            )

    def _matches_step(self, step: TranscriptStep, message: Any) -> bool:
        """Match responses by id, and requests and notifications by order."""
        if is_internal_message(step.value) or is_internal_message(message):
            return _get_internal_topic(step.value) == _get_internal_topic(message)
        kind = _classify_message(message)
        if step.is_next or kind == "invalid":
            return True
        return kind == _classify_message(step.value) and (
            kind != "response" or self._has_id(step.value, message)
        )

    def _has_id(self, expected: Any, message: Any) -> bool:
        if type(expected) is not dict or type(message) is not dict:
            return False
        return self._bindings.matches(expected.get("id", {"$absent": True}), message.get("id", ABSENT))

    def _reorder_batch(self, expected: list[Any], batch: list[Any]) -> list[Any]:
        """Sort `batch` to match `expected`, because batch responses may be in any order."""
        remaining, ordered = list(batch), []
        for pattern in expected:
            index = next((index for index, item in enumerate(remaining) if self._has_id(pattern, item)), None)
            if index is not None:
                ordered.append(remaining.pop(index))
        return ordered + remaining

    async def _play_file_step(self, step: TranscriptStep) -> None:
        if step.action == "put":
            self._scratch.put_files(step.value)
            return
        if step.action == "end":
            exit_info = await self._program.close_input()
            if exit_info and exit_info.code != 0:
                self._add_problem(step, _describe_exit(exit_info), _format_stderr(exit_info))
            if unmatched := self._describe_unmatched():
                self._add_problem(step, "the program sent unexpected messages", unmatched)
        differences = list(self._scratch.find_differences(step.value))
        if step.action == "end":
            differences += self._scratch.find_unexpected_changes()
        if differences:
            self._add_problem(step, "the files differ", differences)

    def _describe_unmatched(self) -> list[str]:
        """Describe the received messages that no step has matched."""
        return [
            f"unexpected, to the {name}: {format_value(message)}"
            for name, peer in self._program.peers.items()
            for message, _ in [item for item in peer.inbox if not is_internal_message(item[0])][:_MAX_DETAILS]
        ]

    def _add_problem(self, step: TranscriptStep, summary: str, details: Iterable[str]) -> None:
        paths = self._scratch.workspace, self._scratch.outside
        portable_details = (
            line.replace(paths[0], "${workspace}").replace(paths[1], "${outside}") for line in details
        )
        self._problems.append(Problem(step.line, summary, tuple(portable_details)))


def _classify_message(message: Any) -> str:
    if type(message) is dict:
        return "call" if "method" in message else "response"
    return "batch" if type(message) is list else "invalid"


def _get_internal_topic(message: Any) -> object:
    update = get_object(message, "params", "update")
    return is_internal_message(message) and (message.get("method"), update.get("sessionUpdate"))


def _format_stderr(exit_info: AgentExit) -> list[str]:
    return [f"stderr: {line}" for line in exit_info.stderr_tail]


def _describe_exit(exit_info: AgentExit | None) -> str:
    if exit_info is None:
        return "the program closed its output"
    if exit_info.signal is not None:
        return f"the program was killed by signal {exit_info.signal} ({signal.strsignal(exit_info.signal)})"
    if exit_info.code is not None:
        return f"the program exited with status {exit_info.code}"
    return f"the program has no exit status: {exit_info.cause}"
