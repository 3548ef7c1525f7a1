"""No `Bridge` configuration gives the agent more access than its `Settings` allow."""

import sys

import pytest

from acp_server.options import SettingsError
from acp_server.settings import Settings
from support.agents import PERMISSION_OPTIONS, Host
from support.peers import get_error_kind

EMBEDDER_SCRIPT = """
import asyncio
import sys
from acp_server.adapter import unconfined_adapter
from acp_server.agent.bridge import Bridge
from acp_server.agent.process import AgentProcess
from acp_server.fs import FsError
from acp_server.host import serve_host
from acp_server.lifetime import run_until_signalled
from acp_server.protocol.channel import Channel
from acp_server.settings import Settings

class SyncAdapter:
    read_text = None
    disk = unconfined_adapter()

    def write_text(self, request):
        if request.content == "fail":
            raise FsError("io_error", "Not now")
        return self.disk.write_text(request)

class AsyncAdapter(SyncAdapter):
    async def write_text(self, request):
        if request.content == "hang":
            await asyncio.Future()
        return await super().write_text(request)

async def main():
    adapter, sandbox, *command = sys.argv[1:]
    options = {"sandbox": sandbox == "True", "history": False, "outside_writes": "approved"}
    settings = Settings(trusted=True, allow_read=command[-2:], **options)
    return await serve_host(Bridge(AgentProcess(command), settings, globals()[adapter]()), Channel(0, 1))

run_until_signalled(main)
"""


@pytest.fixture
def start_embedder(start, agent_listener, root):
    def start_with_adapter(adapter, sandbox=True):
        editor = start(
            adapter, sandbox, *agent_listener.command, command=[sys.executable, "-P", "-c", EMBEDDER_SCRIPT]
        )
        host = Host(editor, agent_listener.accept_agent())
        host.initialize()
        host.new_session(root)
        return host

    return start_with_adapter


def approve_edit(host, file):
    tool_call = {"toolCallId": "c", "kind": "edit", "locations": [{"path": str(file)}]}
    host.agent.send_request(
        "session/request_permission", sessionId="s", toolCall=tool_call, options=PERMISSION_OPTIONS
    )
    permission_request = next(message for message in iter(host.editor.receive, None) if "id" in message)
    host.editor.respond(permission_request, {"outcome": {"outcome": "selected", "optionId": "yes"}})
    host.agent.receive()


@pytest.mark.parametrize("sandbox", [True, False] if sys.platform == "linux" else [False])
def test_custom_adapter_cannot_bypass_sandbox(start_embedder, root, outside, sandbox):
    host = start_embedder("unconfined_adapter", sandbox)
    (root / "link").symlink_to(outside)
    assert "result" in host.agent.write(root / "a", "inside")
    assert host.agent.read(root / "a")["result"] == {"content": "inside"}
    responses = [
        host.agent.write(outside / "a", ""),
        host.agent.read(root / "link/secret.txt"),
        host.agent.write(root / ".git/hooks/pre-commit", ""),
    ]
    if sandbox:
        assert list(map(get_error_kind, responses)) == [
            "path_outside_workspace",
            "symlink_escape",
            "permission_denied",
        ]
    else:
        assert all("result" in response for response in responses)


@pytest.mark.parametrize("adapter", ["SyncAdapter", "AsyncAdapter"])
def test_only_successful_adapter_write_consumes_approval(start_embedder, outside, adapter):
    host, file = start_embedder(adapter), outside / "new"
    approve_edit(host, file)
    assert get_error_kind(host.agent.write(file, "fail")) == "io_error"
    assert "result" in host.agent.write(file, "retried")
    assert get_error_kind(host.agent.write(file, "once more")) == "path_outside_workspace"
    assert file.read_text() == "retried"


def test_pending_or_cancelled_write_consumes_approval(start_embedder, outside):
    host, file = start_embedder("AsyncAdapter"), outside / "new"
    approve_edit(host, file)
    first = host.agent.send_request("fs/write_text_file", sessionId="s", path=str(file), content="hang")
    assert get_error_kind(host.agent.write(file, "beside it")) == "path_outside_workspace"
    host.agent.notify("$/cancel_request", requestId=first)
    assert host.agent.receive()["error"]["code"] == -32800
    assert get_error_kind(host.agent.write(file, "after it")) == "path_outside_workspace"
    approve_edit(host, file)
    assert "result" in host.agent.write(file, "approved again")


def test_copied_settings_are_validated():
    unconfined = Settings(sandbox=False, outside_writes="marked")
    with pytest.raises(SettingsError, match="no-sandbox"):
        unconfined.copy_with(sandbox=True)
    with pytest.raises(SettingsError, match="no-sandbox"):
        Settings().copy_with(outside_writes="marked")
    assert unconfined.copy_with(sandbox=True, outside_writes="never").sandbox


def test_replaced_audit_log_is_written_and_protected(root):
    first = Settings(trusted=True)
    first.open_workspace(root)
    workspace = first.copy_with(audit_log=root / "log").open_workspace(root)
    workspace.write_text("a", "")
    assert "fs.access" in (root / "log").read_text()
    with pytest.raises(Exception, match="protected"):
        workspace.write_text("log", "")
