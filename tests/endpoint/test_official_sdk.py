import asyncio
from asyncio.subprocess import PIPE

import pytest
from acp import RequestError
from acp.agent.connection import AgentSideConnection

from support.peers import COMMAND, TIMEOUT_SECONDS


def test_official_sdk_reads_and_writes_files(root, outside):
    path = str(root / "new/notes.md")

    async def run_agent():
        server = await asyncio.create_subprocess_exec(*COMMAND, stdin=PIPE, stdout=PIPE, cwd=root)
        client = AgentSideConnection(object(), server.stdin, server.stdout)
        try:
            await client.write_text_file(session_id="s", path=path, content="é\n😀\nend", bom=True)
            response = await client.read_text_file(session_id="s", path=path)
            assert (response.content, response.field_meta["bom"]) == ("é\n😀\nend", True)
            assert (await client.read_text_file(session_id="s", path=path, line=2, limit=1)).content == "😀\n"
            for denied_path, code, kind in (
                (root / "missing", -32002, "path_not_found"),
                (outside / "secret.txt", -32603, "path_outside_workspace"),
            ):
                with pytest.raises(RequestError) as exc_info:
                    await client.read_text_file(session_id="s", path=str(denied_path))
                assert (exc_info.value.code, exc_info.value.data["errorKind"]) == (code, kind)
        finally:
            await client.close()
            server.stdin.close()
        return await server.wait()

    assert asyncio.run(asyncio.wait_for(run_agent(), TIMEOUT_SECONDS)) == 0
    assert (root / "new/notes.md").read_text("utf-8") == "\ufeffé\n😀\nend"
