"""Produce every audit event type and key through public interfaces.

Release 0.2.0 ran these functions to write fixtures/released/0.2.0/audit.jsonl.
"""

import contextlib
import http.server
import json
import os
import socket
import subprocess
import threading

import httpx

from support.agents import BOTH_FILE_METHODS, AgentListener
from support.peers import Server
from support.sandboxes import SandboxedHost

LIBRARY_PROGRAM = """
import sys
from acp_server.fs import Audit, Caller, Workspace
workspace = Workspace(".", trusted=True, audit=Audit(sys.argv[1]))
workspace.stat("notes.txt")
workspace.read_text("notes.txt", caller=Caller("importer", "batch-1"))
"""


class _EmptyResponseHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_loopback_http():
    """Yield the port of an HTTP server that responds to each GET with status 204."""
    with http.server.HTTPServer(("127.0.0.1", 0), _EmptyResponseHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextlib.contextmanager
def open_chat(command, workspace, *options, capabilities=None, **session_parameters):
    """Yield a host with the default safeguards and the open session "s"."""
    with contextlib.closing(AgentListener()) as agent_listener:
        arguments = [*options, *agent_listener.arguments]
        editor = Server(*arguments, command=command, cwd=workspace)
        with contextlib.closing(editor):
            chat = SandboxedHost(editor, agent_listener.accept_agent())
            chat.initialize(capabilities)
            chat.new_session(workspace, **session_parameters)
            yield chat


def run_endpoint(command, workspace, *options):
    (workspace / "notes.txt").write_text("one\ntwo\n")
    (workspace / ".env").write_text("KEY=dummy\n")
    (workspace / "linked.txt").write_text("shared\n")
    os.link(workspace / "linked.txt", workspace / "second-name.txt")
    with contextlib.closing(Server(*options, command=command, cwd=workspace)) as endpoint:
        endpoint.call("initialize", protocolVersion=1)
        endpoint.read(workspace / "notes.txt")
        endpoint.write(workspace / "notes.txt", "one\nthree\n")
        endpoint.write(workspace / "linked.txt", "split\n")
        endpoint.read(workspace / "missing.txt")
        endpoint.read(workspace / ".env")
        endpoint.write(workspace / "../outside.txt", "denied\n")
        content_hash = endpoint.call("_workspace/read", path="notes.txt")["result"]["hash"]
        edit = {"path": "notes.txt", "oldText": "three", "newText": "four", "expectedHash": content_hash}
        endpoint.call("_workspace/edit", **edit)
        endpoint.call("_workspace/edit", **edit)
        endpoint.call("_workspace/write", path="created.txt", content="new\n", mode="create")
        endpoint.call("_workspace/read_bytes", path="notes.txt")
        endpoint.call("_workspace/stat", path="notes.txt")
        endpoint.call("_workspace/list", path=".")
        endpoint.call("_workspace/glob", pattern="*.txt")
        assert endpoint.finish() == 0, endpoint.stderr


def run_mcp_server(command, workspace, *options):
    with contextlib.closing(Server("mcp", *options, command=command, cwd=workspace)) as server:
        client_info = {"name": "client", "version": "1"}
        server.call("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client_info)
        server.notify("notifications/initialized")
        arguments = {"source": "created.txt", "destination": "moved.txt"}
        assert not server.call("tools/call", name="move_file", arguments=arguments)["result"].get("isError")
        assert server.finish() == 0, server.stderr


def run_daemon(command, workspace, *options):
    arguments = ["serve", "--port", "0", "--no-auth", "--no-sandbox", "--no-history", "--profile", "qwen"]
    arguments += ["--outside-writes", "marked", *options]
    with contextlib.closing(AgentListener()) as agent_listener:
        daemon = Server(*arguments, "--", *agent_listener.command, command=command, cwd=workspace)
        with contextlib.closing(daemon):
            url = daemon.receive_line().split()[-1].decode()
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                client.get("/file?path=notes.txt").raise_for_status()
                client.get("/stat?path=%FF.txt")
                session_request = threading.Thread(target=client.post, args=["/session"])
                session_request.start()
                agent = agent_listener.accept_agent()
                agent.expect("initialize", {"protocolVersion": 1})
                agent.expect("session/new", {"sessionId": "s"})
                session_request.join()
            marker = {"qwen-code/tool-write-origin": {"version": 1, "source": "write_file"}}
            assert "result" in agent.write(workspace.parent / "marked.txt", "marked\n", _meta=marker)
            daemon.process.terminate()
            daemon.process.wait()


def run_chat(command, workspace, home, *options):
    external_file = workspace.parent / "approved.txt"
    external_file.write_text("approved\n")
    with serve_loopback_http() as open_port, serve_loopback_http() as denied_port, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # reserves a port that accepts no connection
        ports = open_port, closed.getsockname()[1]
        options += ("--profile", "kimi", "--network", "listed")
        options += tuple(f"--allow-host=localhost:{port}" for port in ports)
        with open_chat(command, workspace, *options, capabilities=BOTH_FILE_METHODS) as chat:
            with chat.turn():
                chat.agent.send_request("fs/read_text_file", sessionId="s", path=str(workspace / "notes.txt"))
                chat.editor.respond(chat.receive_non_update(), {"content": "one\nfour\n"})
                chat.agent.receive()
                path = str(workspace / "notes.txt")
                chat.agent.send_request("fs/write_text_file", sessionId="s", path=path, content="five\n")
                chat.editor.respond(chat.receive_non_update(), {})
                chat.agent.receive()
                chat.request_permission("read", external_file)
                assert "result" in chat.agent.read(external_file)
                plan_file = home / ".kimi-code/sessions/w/s/agents/a/plans/p.md"
                assert "result" in chat.agent.write(plan_file, "plan\n")
                chat.sh("echo new > added.txt; echo more >> linked.txt; rm moved.txt; echo K=v > new.env")
                chat.sh("mkdir node_modules; echo x > node_modules/index.js; git init -q --template= nested")
                for port in (*ports, denied_port):
                    chat.attempt(f"curl -s --max-time 20 --noproxy '' http://localhost:{port}/")
            for slash_command in ("/undo", "/redo"):
                prompt = [{"type": "text", "text": slash_command}]
                chat.editor.send_request("session/prompt", sessionId="s", prompt=prompt)
                assert "result" in chat.receive_non_update()
            chat.end()


def write_audit_log(python, workspace, home, log_file):
    """Run each mode of the acp-server that is installed for `python`, in the empty `workspace`."""
    command, options = [python, "-P", "-m", "acp_server"], ("--audit-log", str(log_file))
    run_endpoint(command, workspace, *options)
    run_mcp_server(command, workspace, *options)
    subprocess.run([python, "-P", "-c", LIBRARY_PROGRAM, log_file], cwd=workspace, check=True)
    run_daemon(command, workspace, *options)
    run_chat(command, workspace, home, *options)
    return list(map(json.loads, log_file.read_text().splitlines()))
