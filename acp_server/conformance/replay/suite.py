"""Finds and replays transcripts."""

import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import anyio

from acp_server.conformance.replay.outcome import Outcome, Problem
from acp_server.conformance.replay.player import play_transcript
from acp_server.conformance.transcript import Transcript, TranscriptError, parse_transcript

SUITE_DIRECTORY = (Path(__file__).parent.parent / "transcripts").resolve()
DEFAULT_TIMEOUT = 10.0

StrPath = str | os.PathLike[str]


def find_transcripts(
    *paths: StrPath, tags: Collection[str] = (), without: Collection[str] = ()
) -> list[Path]:
    """Return the files in `paths` and the `*.jsonl` files under its directories; by default, the suite.

    Each result has all of `tags` and none of `without`. A transcript's mode counts as a tag.
    """
    files = []
    for path in map(Path, paths or [SUITE_DIRECTORY]):
        files += sorted(path.rglob("*.jsonl")) if path.is_dir() else [path]
    return [file for file in files if not (tags or without) or _is_selected(file, tags, without)]


def replay(file: StrPath, command: Sequence[str] = (), *, timeout: float = DEFAULT_TIMEOUT) -> Outcome:
    """Replay `file` against `command`, or acp-server by default. `timeout` is in seconds, per step."""
    return anyio.run(lambda: replay_async(file, command, timeout=timeout))


async def replay_async(
    file: StrPath, command: Sequence[str] = (), *, timeout: float = DEFAULT_TIMEOUT
) -> Outcome:
    """Like `replay`, for use in a running asyncio event loop."""
    outcome, start_time = Outcome(Path(file)), time.monotonic()
    try:
        transcript = _load_transcript(outcome.file)
        outcome.title = transcript.title + (" (cut off)" if transcript.is_truncated else "")
        outcome.problems = await play_transcript(transcript, command, timeout)
        outcome.status = "failed" if outcome.problems else "passed"
    except TranscriptError as error:
        outcome.status, outcome.problems = "error", [Problem(error.line, str(error))]
    outcome.seconds = time.monotonic() - start_time
    return outcome


def _load_transcript(file: Path) -> Transcript:
    try:
        with file.open("rb") as lines:
            return parse_transcript(lines)
    except OSError as error:
        raise TranscriptError(1, f"cannot be read: {error.strerror}") from None


def _is_selected(file: Path, tags: Collection[str], without: Collection[str]) -> bool:
    try:
        transcript = _load_transcript(file)
    except TranscriptError:
        return True  # select it, so that the replay reports the error
    transcript_tags = {transcript.mode, *transcript.tags}
    return transcript_tags.issuperset(tags) and transcript_tags.isdisjoint(without)
