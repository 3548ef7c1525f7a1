"""Recordings of random file operations by the agent, the editor and the user must replay."""

import contextlib
import os
import random
import select
import shutil

import pytest

from support.agents import BOTH_FILE_METHODS
from support.peers import TIMEOUT_SECONDS

NAMES = ["a", "b", "d", "d/a", "d/e/a", "link", "link/a"]
TEXTS = ["", "one\n", "two\n", "a\r\nb\r\n", "\0", "long line\n" * 30_000]


def make_external_change(rng, path):
    with contextlib.suppress(OSError):
        match rng.choice(["write", "write", "touch", "remove", "mkdir", "link", "mode"]):
            case "write":
                path.write_text(rng.choice(TEXTS))
            case "touch":
                os.utime(path, (rng.random(), rng.random()))
            case "remove":
                path.unlink() if path.is_symlink() or path.is_file() else shutil.rmtree(path)
            case "mkdir":
                path.mkdir(parents=True)
            case "link":
                path.symlink_to(rng.choice(["a", "d", ".env"]))
            case "mode" if path.is_file():
                path.chmod(rng.choice([0o444, 0o600, 0o755]))


def serve_as_editor(rng, editor, request):
    path, text = request["params"]["path"], request["params"].get("content")
    if text is not None and rng.random() < 0.8:
        with contextlib.suppress(OSError), open(path, "w") as file:
            file.write(rng.choice([text, text, "formatted"]))
    editor.respond(request, {"content": "in the buffer"} if text is None else {})


@pytest.mark.parametrize("seed", range(4))
def test_random_session_replays(open_session, root, replay_recording, seed):
    rng = random.Random(seed)
    (root / ".env").write_text("hidden")
    host = open_session(capabilities=BOTH_FILE_METHODS if seed % 2 else None)
    assert ".env" in host.editor.receive()["params"]["update"]["content"]["text"]
    for _ in range(150):
        path = root / rng.choice(NAMES)
        if rng.random() < 0.35:
            make_external_change(rng, path)
            continue
        if rng.random() < 0.5:
            host.agent.send_request(
                "fs/read_text_file", sessionId="s", path=str(path), limit=rng.choice([None, 1])
            )
        else:
            host.agent.send_request(
                "fs/write_text_file", sessionId="s", path=str(path), content=rng.choice(TEXTS)
            )
        if (
            host.editor.read_fd
            in select.select([host.editor.read_fd, host.agent.read_fd], [], [], TIMEOUT_SECONDS)[0]
        ):
            serve_as_editor(rng, host.editor, host.editor.receive())
        host.agent.receive()
    host.shut_down()
    replay_recording()
