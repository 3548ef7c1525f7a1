import sys

import pytest

from support.peers import get_error_kind

EMBEDDER_SCRIPT = """
import anyio
from acp_server.adapter import unconfined_adapter
from acp_server.endpoint import serve_endpoint
from acp_server.fs import FsError
from acp_server.protocol.acp import ReadTextFileResponse, WriteTextFileResponse
from acp_server.settings import Settings

class QuotaError(Exception):
    kind, hint, status = "over_quota", "Buy more.", 507

class MissingFileError(Exception):
    kind = "path_not_found"

ERRORS = dict(
    quota=QuotaError("Full"), fs_error=FsError("io_error", "Down", "Wait."), crash=KeyError("PRIVATE")
)

class MemoryAdapter:
    files = dict()

    def read_text(self, request):
        if request.path not in self.files:
            raise ERRORS.get(request.path, MissingFileError("Not here"))
        return ReadTextFileResponse(self.files[request.path])

    def write_text(self, request):
        self.files[request.path] = request.content
        return WriteTextFileResponse()

class AsyncAdapter(MemoryAdapter):
    async def read_text(self, request):
        await anyio.sleep(1000 if request.path == "slow" else 0)
        return super().read_text(request)

    async def write_text(self, request):
        await anyio.sleep(0)
        return super().write_text(request)

anyio.run(lambda: serve_endpoint(Settings(), adapter={}))
"""


@pytest.fixture
def start_embedder(start):
    return lambda adapter: start(command=[sys.executable, "-P", "-c", EMBEDDER_SCRIPT.format(adapter)])


@pytest.mark.parametrize("adapter", ["MemoryAdapter()", "AsyncAdapter()"])
def test_custom_adapter_serves_files_and_errors_keep_their_kind(start_embedder, root, adapter):
    server = start_embedder(adapter)
    assert server.write("file", "text")["result"] == {}
    assert server.read("file")["result"] == {"content": "text"}
    assert not any(root.iterdir())

    quota, fs_error, missing, crash = (
        server.read(path)["error"] for path in ("quota", "fs_error", "none", "crash")
    )
    data = {"errorKind": "over_quota", "hint": "Buy more.", "status": 507}
    assert quota == {"code": -32603, "message": "Full", "data": data}
    assert fs_error["data"] == {"errorKind": "io_error", "hint": "Wait.", "status": 503}
    assert missing["code"] == -32002 and missing["message"].startswith("Resource not found")
    assert crash["code"] == -32603 and "PRIVATE" not in str(crash) + server.stderr
    assert server.finish() == 0


def test_async_adapter_can_be_cancelled(start_embedder):
    server = start_embedder("AsyncAdapter()")
    slow = server.send_request("fs/read_text_file", sessionId="s", path="slow")
    server.write("other", "text")
    server.notify("$/cancel_request", requestId=slow)
    assert server.receive()["error"]["code"] == -32800
    assert server.finish() == 0


def test_default_settings_are_confined_and_untrusted(start_embedder, outside):
    server = start_embedder(None)
    assert get_error_kind(server.read(outside / "secret.txt")) == "path_outside_workspace"
    assert get_error_kind(server.write("file", "text")) == "untrusted_workspace"


def test_unconfined_adapter_accepts_regular_files_up_to_100_mib(start_embedder, outside):
    (outside / "large").write_text("x" * 6_000_000)
    with (outside / "huge").open("w") as file:
        file.truncate(100 * 1024 * 1024 + 1)
    server = start_embedder("unconfined_adapter()")
    assert len(server.read(outside / "large")["result"]["content"]) == 6_000_000
    assert server.write(outside / "secret.txt", "new")["result"] == {}
    assert (outside / "secret.txt").read_text() == "new"
    assert get_error_kind(server.read(outside / "huge")) == "file_too_large"
    assert get_error_kind(server.read("/dev/zero")) == "parse_error"
