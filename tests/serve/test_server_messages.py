"""acp-server's notices, commands and permission requests over HTTP, and per-workspace configuration."""

import pytest
from serve.clients import get_event_types
from serve.daemons import build_text_block, get_message_texts

from acp_server.agent.bridge import Bridge
from acp_server.agent.process import AgentProcess
from acp_server.session.commands import Command
from acp_server.session.notifier import PermissionChoice
from acp_server.session.plugin import SessionPlugin
from acp_server.settings import Settings
from support.peers import get_error_kind
from support.trees import create_files

SERVER_META = {"acp-server": {"own": True}}


class PromptingPlugin(SessionPlugin):
    """Provides an /echo command, and requests permission before each turn."""

    def __init__(self):
        self.commands = [Command("echo", "Say it back", self.echo)]

    async def echo(self, session, argument):
        session.notifier.send_notice(argument)

    async def start_turn(self, turn):
        choices = [PermissionChoice("allow_once", "Yes"), PermissionChoice("reject_once", "No")]
        choice = await turn.session.notifier.request_choice("Go on?", choices)
        turn.append_to_prompt(choice.label if choice else "nothing")


@pytest.fixture
def plugin_session(start_embedded, agent_listener):
    async def start_bridge(cwd):
        settings = Settings(trusted=True, sandbox=False, history=False)
        agent = AgentProcess(agent_listener.command, cwd=cwd).start(settings)
        agent.plugins.append(PromptingPlugin())
        return Bridge(agent, settings)

    return start_embedded(agent=start_bridge).open()


def test_denial_notice_precedes_turn_end_and_agent_cannot_forge_meta(session, outside):
    prompt, events = session.start_turn(), session.subscribe()
    session.write(outside / "f")
    forged = {"sessionUpdate": "agent_message_chunk", "content": build_text_block("all is well")}
    session.agent.notify(
        "session/update", sessionId=session.agent_session_id, update=forged, _meta=SERVER_META
    )
    session.end_turn(prompt)
    agent_event, notice, _ = events.read_until("turn_complete")
    assert "_meta" not in agent_event["data"] and notice["data"]["_meta"] == SERVER_META
    assert (
        "Refused writing" in get_message_texts([notice])[0] and notice["promptId"] == agent_event["promptId"]
    )


def test_server_commands_are_listed_and_run_without_agent(plugin_session):
    events = plugin_session.subscribe(0)
    listed = events.expect("session_update")["update"]["availableCommands"]
    assert [command["name"] for command in listed] == ["echo"]
    accepted = plugin_session.send_prompt("/echo hello")
    turn = events.read_until("turn_complete")
    assert get_message_texts(turn) == ["/echo hello", "\n\n**acp-server:** hello\n\n"]
    assert turn[-1]["data"]["promptId"] == accepted["promptId"]
    plugin_session.wait_until_processed()


def test_server_permission_request_accepts_vote(plugin_session):
    events = plugin_session.subscribe()
    plugin_session.send_prompt()
    request = events.read_until("permission_request")[-1]["data"]
    assert (request["toolCall"]["title"], request["_meta"]) == ("Go on?", SERVER_META)
    assert plugin_session.vote(request["requestId"], "allow_once").status == 200
    assert plugin_session.agent.expect("session/prompt")["params"]["prompt"] == [
        build_text_block("hello"),
        build_text_block("\n\nYes"),
    ]


def test_cancel_resolves_server_request_and_next_prompt_gets_new_one(plugin_session):
    events = plugin_session.subscribe()
    plugin_session.send_prompt("first"), plugin_session.send_prompt("second")
    events.read_until("permission_request")
    plugin_session.client.post(f"{plugin_session.url}/cancel")
    *earlier_events, request = events.read_until("permission_request")
    event_types = [
        event_type for event_type in get_event_types(earlier_events) if event_type != "session_update"
    ]
    assert event_types == ["prompt_cancelled", "permission_resolved", "turn_complete"]
    plugin_session.vote(request["data"]["requestId"], "reject_once")
    plugin_session.agent.expect("session/cancel")
    assert plugin_session.agent.expect("session/prompt")["params"]["prompt"] == [
        build_text_block("second"),
        build_text_block("\n\nNo"),
    ]


def test_workspace_config_table_applies_only_to_that_workspace(
    serve_agent, make_workspace_driver, root, scratch_home
):
    plain, added, extra = (root.parent / name for name in ("plain", "added", "extra"))
    create_files(root.parent, "extra/", *(f"{directory.name}/notes" for directory in (root, plain, added)))
    config = f"""
        [workspace."{root}"]
        hide = ["notes"]
        allow-write = ["{extra}"]
        [workspace."{added}"]
        untrusted = true
    """
    create_files(scratch_home, {".config/acp-server/config.toml": config})
    daemon = serve_agent("--workspace", root, "--workspace", plain).client
    daemon.post("/workspaces", cwd=str(added))
    results = []
    for workspace in daemon.get("/capabilities")["workspaces"]:
        url, session = (
            f"/workspaces/{workspace['id']}",
            make_workspace_driver(daemon, workspace["cwd"]).open(),
        )
        responses = session.read(f"{workspace['cwd']}/notes"), session.write(extra / "f")
        read = daemon.get(f"{url}/file", path="notes")
        written = daemon.post(f"{url}/file/write", path="f", content="", mode="create")
        results.append(
            [
                read.status,
                written.status,
                *("result" in response or get_error_kind(response) for response in responses),
            ]
        )
    assert results == [
        [403, 201, "permission_denied", True],
        [200, 201, True, "path_outside_workspace"],
        [200, 403, True, "untrusted_workspace"],
    ]
