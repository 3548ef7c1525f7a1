"""In any event order, each request gets one response, and each started turn ends exactly once."""

import contextlib
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.agents import AgentListener
from support.peers import Server

HOST_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("slow_host.py"))]
CHECKPOINTS = ("open", "start", "end")

sessions = st.sampled_from("aab")
methods = st.sampled_from(
    ["prompt"] * 4 + ["load", "load", "new", "fork", "close", "cancel", "cancel_request"]
)
requests_strategy = st.tuples(methods, sessions)
steps = st.one_of(
    st.tuples(st.just("send_requests"), st.lists(requests_strategy, min_size=1, max_size=3), st.booleans()),
    st.tuples(st.just("send_results"), st.lists(st.integers(0, 3), min_size=1, max_size=2), st.booleans()),
    st.tuples(st.just("send_error"), st.integers(0, 3)),
    st.tuples(st.just("toggle_file"), st.sampled_from([*CHECKPOINTS, "fail-start"])),
)


class ScenarioDriver:
    """Acts as both peers of one host. After each step, a barrier request flushes messages in transit."""

    def __init__(self, editor, agent, root):
        self.editor, self.agent, self.root = editor, agent, root
        self.ids = itertools.count()
        self.pending_requests = {}  # the editor's requests
        self.agent_pending_ids = []
        self.non_overlapping_prompt_ids = set()  # prompts that must each start a turn
        self.forwarded_ids = set()

    def send_requests(self, requests, as_batch):
        send_in_one_write(self.editor, [self.build_message(*request) for request in requests], as_batch)

    def build_message(self, method, session):
        if method == "cancel_request":
            return {
                "method": "$/cancel_request",
                "params": {"requestId": max(self.pending_requests, default=-1)},
            }
        if method == "cancel":
            return {"method": "session/cancel", "params": {"sessionId": session}}
        request_id = next(self.ids)
        params = {"cwd": str(self.root)} | ({} if method == "new" else {"sessionId": session})
        if method == "prompt":
            params["prompt"] = [{"type": "text", "text": f"number {request_id}"}]
            if (method, session) not in self.pending_requests.values():
                self.non_overlapping_prompt_ids.add(request_id)
        self.pending_requests[request_id] = method, session
        return {"id": request_id, "method": f"session/{method}", "params": params}

    def send_results(self, indexes, as_batch):
        responses = []
        for index in indexes[: len(self.agent_pending_ids)]:
            request_id = self.agent_pending_ids.pop(index % len(self.agent_pending_ids))
            result = {"sessionId": self.pending_requests[request_id][1], "stopReason": "end_turn"}
            responses.append({"id": request_id, "result": result})
        send_in_one_write(self.agent, responses, as_batch)

    def send_error(self, index):
        if self.agent_pending_ids:
            request_id = self.agent_pending_ids.pop(index % len(self.agent_pending_ids))
            self.agent.send(id=request_id, error={"code": -32603, "message": "No"})

    def toggle_file(self, name):
        file = self.root / name
        file.unlink() if file.exists() else file.touch()
        time.sleep(0.02)  # the plugin polls every 10 ms

    def collect_messages(self):
        self.editor.send(id="barrier", method="x/barrier")
        while (received := self.agent.receive()) != {
            "jsonrpc": "2.0",
            "id": "barrier",
            "method": "x/barrier",
        }:
            for message in unwrap_batch(received):
                if "id" in message:
                    assert message["id"] not in self.forwarded_ids
                    self.forwarded_ids.add(message["id"])
                    self.agent_pending_ids.append(message["id"])
        self.agent.send(id="barrier", result={})
        while (received := self.editor.receive()) != {"jsonrpc": "2.0", "id": "barrier", "result": {}}:
            self.check_responses(received)

    def check_responses(self, received):
        for message in unwrap_batch(received):
            if "method" not in message:
                assert self.pending_requests.pop(message["id"], None), "duplicate response"
                assert "Internal error" not in json.dumps(message)

    def shut_down(self, should_crash_agent):
        if should_crash_agent:
            self.agent.run("os._exit(3)")
        for name in CHECKPOINTS:
            (self.root / name).unlink(missing_ok=True)
        while self.pending_requests:
            if should_crash_agent:
                self.check_responses(self.editor.receive())
            else:
                self.send_results([0], as_batch=False)
                self.collect_messages()
        if not should_crash_agent:
            self.agent.run("os._exit(0)")
        while (line := self.editor.receive_line()) is not None:
            self.check_responses(json.loads(line))
        self.editor.finish()


def unwrap_batch(received):
    return received if type(received) is list else [received]


def send_in_one_write(peer, messages, as_batch):
    full_messages = [{"jsonrpc": "2.0", **message} for message in messages]
    lines = [full_messages] if as_batch and full_messages else full_messages
    peer.send_bytes("".join(json.dumps(line) + "\n" for line in lines).encode())


def check_events(lines):
    """A session has one turn at a time, between its opening and its closing."""
    turns = {}  # of each open session
    for event, session, *turn in map(str.split, lines):
        if event == "open":
            turns[session] = []
        elif event == "close":
            assert turns.pop(session) == []
        else:
            assert turns[session] == (turn if event == "end" else [])
            turns[session] = [] if event == "end" else turn
    assert not turns


LOAD, PROMPT = ("send_requests", [("load", "a")], False), ("send_requests", [("prompt", "a")], False)


@settings(max_examples=12)
@given(st.lists(steps, min_size=15, max_size=40), st.booleans())
@example([LOAD, LOAD, ("send_error", 0), ("send_error", 0), PROMPT], False)
def test_invariants_hold_in_any_event_order(scenario, should_crash_agent):
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        agent_listener = stack.enter_context(contextlib.closing(AgentListener()))
        editor = stack.enter_context(
            contextlib.closing(Server(*agent_listener.command, command=HOST_COMMAND, cwd=root))
        )
        driver = ScenarioDriver(editor, agent_listener.accept_agent(), root)
        for name, *arguments in [LOAD, ("send_results", [0], False), *scenario]:
            getattr(driver, name)(*arguments)
            driver.collect_messages()
            driver.collect_messages()
        driver.shut_down(should_crash_agent)

        check_events((root / "events").read_text().splitlines())
        checkpoints = (root / "checkpoints").read_text().splitlines()
        assert all(
            f"start number {request_id}" in checkpoints
            for request_id in driver.non_overlapping_prompt_ids & driver.forwarded_ids
        )
        assert "Traceback" not in editor.stderr
