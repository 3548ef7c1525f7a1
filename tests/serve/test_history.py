"""The history routes: listing, diffing, undoing and redoing an agent's turns."""

import subprocess

import pytest
from serve.daemons import get_message_texts

from acp_server.fs.history import History
from support.trees import create_files


def record_turn(root, change):
    history = History(root, watch=False)
    turn = history.begin(agent="test", prompt="Change it")
    change()
    history.end(turn)
    history.close()


@pytest.fixture
def changed_root(root):
    """`root`, after a turn that changed `a` and deleted `b`."""
    create_files(root, {"a": "one\n", "b": "two\n"})
    record_turn(root, lambda: ((root / "a").write_text("changed\n"), (root / "b").unlink()))
    return root


def test_turn_is_listed_diffed_undone_and_redone(serve_agent, root):
    create_files(root, {"a": "one\n", "b": "two\n"})
    session = serve_agent().open()
    daemon, events, prompt = session.client, session.subscribe(), session.start_turn()
    session.agent.run("os.remove('b'); open('a', 'w').write('changed\\n')")
    assert daemon.post("/history/undo").status == 409  # the turn is running
    session.agent.respond(prompt, {"stopReason": "end_turn"})
    assert "/undo" in get_message_texts(events.read_until("turn_complete"))[-1]

    turn = daemon.get("/history")["turns"][0]
    assert (turn["prompt"], turn["session"], turn["summary"]["deleted"]) == ("hello", session.id, 1)
    assert [change["path"] for change in daemon.get(f"/history/{turn['turn']}")["changes"]] == ["a", "b"]
    patch = daemon.get("/history/diff")
    assert patch.raw == daemon.get(f"/history/{turn['turn']}/diff").raw
    subprocess.run(["git", "apply", "--reverse", "--check"], input=patch.raw, cwd=root, check=True)

    assert daemon.post("/history/undo", dryRun=True)["dryRun"] and not (root / "b").exists()
    undo_result = daemon.post("/history/undo", {"X-Qwen-Client-Id": session.open_response["clientId"]})
    assert (undo_result["complete"], undo_result["takesBack"]) == (True, turn["turn"])
    assert ((root / "a").read_text(), (root / "b").read_text()) == ("one\n", "two\n")
    assert len(session.start_turn()["params"]["prompt"]) == 2  # includes a notice of the undo
    daemon.delete(session.url)
    while (redo_result := daemon.post("/history/redo")).status == 409:  # until that turn's end is recorded
        pass
    assert redo_result["complete"] and not (root / "b").exists()


def test_undo_slash_command_restores_file(serve_agent, root):
    create_files(root, {"a": "one\n"})
    session = serve_agent().open()
    events, prompt = session.subscribe(), session.start_turn()
    session.agent.run("os.remove('a')")
    session.agent.respond(prompt, {"stopReason": "end_turn"})
    events.read_until("turn_complete")
    session.send_prompt("/undo")
    assert (
        "Took back turn" in get_message_texts(events.read_until("turn_complete"))[-1]
        and (root / "a").exists()
    )


def test_each_workspace_has_separate_history(serve, changed_root, outside):
    daemon = serve("--workspace", outside, "--workspace", changed_root)
    capabilities = daemon.get("/capabilities")
    assert {"workspace_history", "workspace_history_undo"} <= set(capabilities["features"])
    assert daemon.get("/history") == {"workspace": str(outside), "turns": []}
    for response in (daemon.get("/history/diff"), daemon.get("/history/1"), daemon.post("/history/undo")):
        assert response.status_and_code == (404, "path_not_found")
    history_url = f"/workspaces/{capabilities['workspaces'][1]['id']}/history"
    assert daemon.post(f"{history_url}/undo", paths=["b"])["files"] == [{"path": "b", "action": "restored"}]
    assert (changed_root / "a").read_text() == "changed\n"
    assert [turn["kind"] for turn in daemon.get(history_url, limit=1)["turns"]] == ["undo"]


def test_undo_skips_modified_file_unless_forced(serve, changed_root):
    daemon = serve()
    (changed_root / "a").write_text("the user's\n")
    undo_result = daemon.post("/history/undo")
    assert not undo_result["complete"] and [entry["path"] for entry in undo_result["left"]] == ["a"]
    assert daemon.post("/history/undo", turn=undo_result["takesBack"], force=True)["complete"]
    assert (changed_root / "a").read_text() == "one\n"


def test_invalid_request_undoes_nothing(serve, changed_root):
    daemon = serve()
    for body in ({"dry_run": True}, {"path": "b"}, {"paths": []}, {"paths": [1]}, {"turn": 0}, {"turn": "1"}):
        assert daemon.post("/history/undo", **body).status_and_code == (400, "parse_error"), body
    assert daemon.call("POST", "/history/undo?dryRun=1").status_and_code == (400, "parse_error")
    assert daemon.post("/history/redo", turn=1).status_and_code == (400, "parse_error")
    for turn in ("0", "9" * 30):
        assert daemon.get(f"/history/{turn}").status_and_code == (400, "parse_error")
    assert daemon.get("/history", {"Authorization": None}).status == 401
    assert not (changed_root / "b").exists()


def test_untrusted_workspace_allows_diff_but_denies_undo_and_redo(serve, changed_root):
    daemon = serve("--untrusted")
    assert b"+changed" in daemon.get("/history/diff").raw
    for route in ("/history/undo", "/history/redo"):
        assert daemon.post(route).status_and_code == (403, "untrusted_workspace")
    assert not (changed_root / "b").exists()


def test_patch_omits_hidden_files(serve, changed_root):
    patch = serve("--hide", "a").get("/history/diff").raw
    assert b"-two" in patch and b"+changed" not in patch and b"-one" not in patch
