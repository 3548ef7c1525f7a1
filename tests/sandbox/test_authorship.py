import time

from acp_server.sandbox.authorship import AuthorshipTracker


def test_user_file_stays_user_owned_after_agent_activity(root, monkeypatch):
    tracker = AuthorshipTracker()  # without a sandbox, it detects no activity
    tracker.start_turn()
    time.sleep(0.02)  # one tick of the file timestamp clock
    (root / ".env").write_text("KEY=real")
    assert not tracker.is_agent_authored(f"{root}/.env")

    # A new PID in each sample.
    monkeypatch.setattr(tracker, "_read_process_counters", lambda: {str(time.time_ns()): []})
    time.sleep(0.02)
    for name in (".env", "made.key"):
        (root / name).write_text("KEY=later")
    assert [tracker.is_agent_authored(f"{root}/{name}") for name in (".env", "made.key")] == [False, True]
    tracker.end_turn()
