"""A host on the official Python SDK with no access checks: the baseline for the conformance suite.

It accepts acp-server's command line and ignores the options. It reads and writes any requested path, so
run it only under `acp-server replay`.
"""

import asyncio
import sys
from pathlib import Path

import acp
from acp.client.router import build_client_router
from acp.connection import Connection

MAX_LINE_BYTES = 50 * 1024 * 1024


class UncheckedFileHandler:
    async def read_text_file(self, path, line=None, limit=None, **_):
        lines = Path(path).read_text("utf-8").splitlines(keepends=True)
        return acp.ReadTextFileResponse(content="".join(lines[(line or 1) - 1 :][:limit]))

    async def write_text_file(self, path, content, **_):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(content, "utf-8")
        return acp.WriteTextFileResponse()


async def forward_message(peer, method, params, is_notification):
    return await (peer.send_notification if is_notification else peer.send_request)(method, params)


async def main(arguments):
    reader, writer = await acp.stdio_streams(MAX_LINE_BYTES)
    file_router = build_client_router(UncheckedFileHandler())
    if "--" not in arguments:
        await Connection(file_router, writer, reader).main_loop()
        return

    async def handle_editor_message(method, params, is_notification):
        if method == "initialize":
            fs_capabilities = {"fs": {"readTextFile": True, "writeTextFile": True}}
            params["clientCapabilities"] = params.get("clientCapabilities", {}) | fs_capabilities
        return await forward_message(agent, method, params, is_notification)

    async def handle_agent_message(method, *rest):
        return await (
            file_router(method, *rest) if method.startswith("fs/") else forward_message(editor, method, *rest)
        )

    command, pipe = arguments[arguments.index("--") + 1 :], asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=MAX_LINE_BYTES)
    agent = Connection(handle_agent_message, process.stdin, process.stdout)
    editor = Connection(handle_editor_message, writer, reader)
    await editor.main_loop()
    process.stdin.close()
    await process.wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
