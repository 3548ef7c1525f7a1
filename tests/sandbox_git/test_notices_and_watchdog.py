"""The user is notified of disabled hooks and settings, even if acp-server was killed."""

import signal

from support.sandboxes import SandboxedHost, wait_until

INJECT_FSMONITOR = "git init -q s; git -C s config core.fsmonitor '[a](b)'"


def test_notice_precedes_turn_result(user_shell, start, agent_listener, root):
    editor = start(*agent_listener.arguments)
    host = SandboxedHost(editor, agent_listener.accept_agent())
    host.initialize()
    host.new_session(root)
    with host.turn():
        host.sh(INJECT_FSMONITOR)
    assert "`core.fsmonitor=[a](b)` is now a comment" in "".join(host.notices)


def test_watchdog_continues_after_server_is_killed(user_shell, start, root, home, start_agent):
    script = (
        f"touch ready; until test -e go; do sleep 0.01; done; {INJECT_FSMONITOR}; touch injected; sleep 60"
    )
    server = start("--workspace", root, "--", "sh", "-c", script).process
    try:
        wait_until((root / "ready").exists)
        server.send_signal(signal.SIGSTOP)  # so that only the watchdog can disable the setting
        (root / "go").touch()
        wait_until((root / "injected").exists)
        assert user_shell("git -C s config core.fsmonitor")
    finally:
        server.kill()
    wait_until(lambda: not user_shell("git -C s config core.fsmonitor", check=False))
    wait_until(lambda: any(file.read_text() for file in home.glob(".local/state/*/git-notices")))
    agent = start_agent()
    agent.close()
    assert agent.has_notice("From an earlier run") and agent.has_notice("core.fsmonitor")


def test_final_check_follows_renamed_workspace(user_shell, start_agent, root, tmp_path):
    user_shell("git config alias.own '!true'; git init -q own; git -C own config core.fsmonitor ./monitor")
    user_shell("mkdir .hooks; echo true > .hooks/pre-push; git config core.hooksPath .hooks")
    user_shell("echo old > .env; git add .env .hooks; git commit -m env; echo s3cret > .env")
    agent = start_agent()
    (root / ".git/index.lock").touch()  # postpones the merge of the shadow index
    agent.run("touch staged; git add staged; ln -s ../a .git/MERGE_MSG")
    agent.run("mkdir .git/rebase-merge; echo 'exec touch ran' > .git/rebase-merge/git-rebase-todo")
    renamed = root.rename(tmp_path / "renamed")
    (renamed / ".git/index.lock").unlink()
    agent.close()
    renamed.rename(root)
    assert (root / ".git/rebase-merge/git-rebase-todo").read_text().startswith("exec false")
    assert not (root / ".git/MERGE_MSG").is_symlink() and not list(root.glob(".git/acp-server*"))
    assert user_shell("git diff --cached --name-only; git config alias.own") == "staged\n!true\n"
    assert user_shell("git -C own config core.fsmonitor; ls .hooks") == "./monitor\npre-push\n"
