"""The notices that report denied requests to the user."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from acp_server.printable import escape_unprintable
from acp_server.session.notifier import format_code
from support.peers import get_error_kind


@pytest.fixture
def collect_notice(start_host, root):
    """Run a turn in which `send_requests` acts as the agent. Return the notice before its result."""

    def run_turn(send_requests, *options):
        host = start_host(*options)
        host.initialize()
        host.new_session(root)
        host.editor.send_request("session/prompt", sessionId="s", prompt=[])
        prompt_request = host.agent.receive()
        send_requests(host.agent)
        host.agent.respond(prompt_request, {"stopReason": "end_turn"})
        if "result" in (message := host.editor.receive()):
            return None
        assert "result" in host.editor.receive()
        return message["params"]["update"]["content"]["text"]

    return run_turn


def test_single_notice_lists_denials_and_remedies(collect_notice, root, outside):
    def send_requests(agent):
        agent.write(outside / "new", "")
        agent.write(outside / "new", "again")
        agent.write(root / "locked", "")
        agent.read(root / "missing")
        assert "result" in agent.write(root / "allowed", "")

    text = collect_notice(send_requests, "--protect", "locked")
    first, second = [line for line in text.splitlines() if line.startswith("- ")]
    assert text.startswith("\n\n**acp-server:** ") and "Refused" in text
    assert f"writing `{outside}/new`" in first and f"`--allow-write {outside}" in first
    assert "writing `locked`" in second and "--protect" in second


def test_denial_is_omitted_after_successful_retry(collect_notice, root):
    def send_requests(agent):
        agent.write(root / "a", "the agent's")
        (root / "a").write_text("the user's")
        assert get_error_kind(agent.write(root / "a", "stale")) == "hash_mismatch"
        agent.read(root / "a")
        assert "result" in agent.write(root / "a", "fresh")

    assert "Refused" not in collect_notice(send_requests)


def test_excess_denials_are_summarized_as_count(collect_notice, outside):
    text = collect_notice(lambda agent: [agent.read(outside / str(index)) for index in range(50)])
    assert text.count("\n- ") == 6 and "45 more" in text


@given(st.text(st.sampled_from("` \n*[]()<>!\\&a\x1b\u202e"), min_size=1, max_size=12))
def test_code_span_escapes_any_markdown(text):
    _, inline, _ = MarkdownIt().parse(f"before {format_code(text)} after")
    assert [token.type for token in inline.children] == ["text", "code_inline", "text"]
    assert inline.children[1].content.strip() == escape_unprintable(text).strip()
