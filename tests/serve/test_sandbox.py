"""The daemon's agent in the sandbox, where it reads locally."""

from support.sandboxes import SandboxedHost
from support.trees import create_files


def test_agent_reads_user_files_except_secrets_and_writes_only_workspace(
    serve_agent, agent_listener, root, scratch_home
):
    create_files(scratch_home, "notes/a", ".codex/auth.json")
    create_files(root, ".env")
    session = serve_agent().open()
    SandboxedHost(None, session.agent).check(
        works=["cat ~/notes/a", "echo > made"],
        read_only=["echo > ~/notes/a"],
        denied=["cat .env", "cat ~/.codex/auth.json"],
    )
    assert (root / "made").exists()
