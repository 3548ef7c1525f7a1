"""Replaces each agent that the manual names. It writes hello.txt, which over ACP needs a permission."""

import json
import os
import sys
from pathlib import Path


def send_message(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def send_request(method, **params):
    send_message(id=method, method=method, params={"sessionId": "s", **params})
    return json.loads(sys.stdin.readline())["result"]


def run_turn(workspace):
    options = [{"optionId": "proceed_once", "name": "Allow", "kind": "allow_once"}]
    tool_call = {"toolCallId": "1", "title": "Write hello.txt", "kind": "edit"}
    outcome = send_request("session/request_permission", toolCall=tool_call, options=options)["outcome"]
    if outcome.get("optionId") == "proceed_once":
        send_request("fs/write_text_file", path=f"{workspace}/hello.txt", content="hello\n")


def serve_requests():
    workspace = None
    for request in map(json.loads, sys.stdin):
        result = {}
        match request["method"]:
            case "initialize":
                result = {"protocolVersion": 1, "agentCapabilities": {}}
            case "session/new":
                workspace, result = request["params"]["cwd"], {"sessionId": "s"}
            case "session/prompt":
                run_turn(workspace)
                result = {"stopReason": "end_turn"}
        if "id" in request:
            send_message(id=request["id"], result=result)


if __name__ == "__main__":
    if "acp" in " ".join([os.path.basename(sys.argv[0]), *sys.argv[1:]]):
        serve_requests()
    else:
        Path("hello.txt").write_text("hello\n")
