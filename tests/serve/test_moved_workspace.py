"""The daemon stops the agent of a renamed workspace, and keeps serving."""


def test_rename_stops_agent_and_new_path_can_be_opened(
    serve_agent, make_workspace_driver, agent_listener, root
):
    driver = serve_agent()
    session = driver.open()
    events = session.subscribe()
    session.start_turn()
    renamed = root.rename(root.with_name("renamed"))
    assert f"was moved to '{renamed}'" in str(list(events))
    assert session.agent.receive_line() is None
    assert driver.client.post("/workspaces", cwd=str(renamed)).status == 201
    assert make_workspace_driver(driver.client, renamed).open().is_open()
