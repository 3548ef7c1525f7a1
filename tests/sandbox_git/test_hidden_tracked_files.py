"""Git in the sandbox, in repositories whose tracked files are hidden or filtered."""

import mmap
import os
import resource
import signal
import threading

import pytest

from acp_server.fs.git.files import read_file_prefix
from acp_server.fs.git.repository import find_enclosing_repository
from acp_server.fs.history import History
from acp_server.sandbox.git import disk
from acp_server.sandbox.git.shadow_index import ShadowIndex
from support.git_formats import use_current_git
from support.programs import require_program
from support.sandboxes import wait_until
from support.turns import turn

COMMIT_ALL = "git add -A; git commit -m setup"
GIT_CRYPT = (
    "git-crypt init; printf '%s filter=git-crypt diff=git-crypt\\n' .env vault.yml > .gitattributes\n"
    f"echo s3cret > .env; echo visible > vault.yml; {COMMIT_ALL}"
)
MODIFIED = f"echo old > .env; {COMMIT_ALL}; echo s3cret > .env"
SETUPS = {
    "git-crypt": GIT_CRYPT,
    "modified": MODIFIED,
    "filter": "git config filter.rot.clean 'tr a-z n-za-m'; git config filter.rot.smudge 'tr a-z n-za-m'\n"
    f"echo '.env filter=rot' > .gitattributes; echo s3cret > .env; {COMMIT_ALL}",
    "ident": f"echo '.env ident' > .gitattributes; echo '$Id$' > .env; {COMMIT_ALL}\n"
    "rm .env; git restore .env",
    "assume-unchanged": f"{MODIFIED}; git update-index --assume-unchanged .env",
    "split-version-4": f"git config core.splitIndex true; git update-index --index-version 4; {MODIFIED}",
}
WORKFLOW = """git status --porcelain; echo b >> a; git diff; git stash; git stash pop
git stash -u; git stash pop
touch new; git add -A; git commit -m add; echo c >> a; git commit -am all; git reset --hard HEAD~
git switch -c topic; git rebase -f HEAD~; git log -p; echo d >> a; git add ."""
SAVED_STATE = ".local/state/acp-server/sandbox/**/git/notes"
ENV_STATE = "cat .env; git ls-files -sv .env; git rev-parse HEAD:.env; git status --porcelain .env"


@pytest.fixture(params=["system", "current"])
def _select_git(request, monkeypatch):
    if request.param == "current":
        use_current_git(monkeypatch)


@pytest.mark.usefixtures("_select_git")
@pytest.mark.parametrize("setup", SETUPS)
def test_workflow_leaves_hidden_file_unchanged(user_shell, start_agent, root, setup):
    if setup == "git-crypt":
        require_program("git-crypt")
    user_shell(SETUPS[setup])
    before, agent = user_shell(ENV_STATE), start_agent()
    assert "s3cret" not in agent.run(WORKFLOW)
    agent.assert_fails("cat .env", "Permission denied")
    agent.close()
    assert user_shell(ENV_STATE) == before
    assert (
        user_shell("git fsck --no-dangling; git diff --cached --name-status; git ls-files new")
        == "M\ta\nnew\n"
    )
    assert not list(root.glob(".git/acp-server*")) and not agent.has_notice("index")


def test_commit_in_sparse_checkout(user_shell, start_agent):
    user_shell(f"mkdir docs; touch docs/b; {MODIFIED}; git sparse-checkout set --sparse-index src")
    before, agent = user_shell(ENV_STATE), start_agent()
    agent.run("for n in 1 2 3; do echo $n > a; git status; git diff; git add -A; git commit -am $n; done")
    agent.close()
    assert user_shell(ENV_STATE) == before
    assert user_shell("git status --porcelain; git ls-files -t") == " M .env\nH .env\nH a\nS docs/b\n"


def test_hidden_directory_is_not_committed_as_deleted(user_shell, start_agent):
    user_shell(f"mkdir private; echo x > private/x; {COMMIT_ALL}")
    agent = start_agent(hide=["private/"])
    assert agent.run("git status --porcelain") == ""
    agent.run(WORKFLOW)
    agent.close()
    assert (
        user_shell("git ls-tree -r --name-only HEAD; git status --porcelain") == "a\nnew\nprivate/x\nM  a\n"
    )


@pytest.mark.parametrize("workspace", ["workspace", "workspace/app", "linked"])
def test_git_crypt_key_is_hidden(user_shell, start_agent, root, tmp_path, workspace):
    require_program("git-crypt")
    user_shell(f"git worktree add ../linked; mkdir app; echo s3cret > app/.env; {GIT_CRYPT}")
    agent = start_agent(tmp_path / workspace)
    assert agent.run("git status --porcelain; git diff") == ""
    agent.assert_fails(f"cat {root}/.git/git-crypt/keys/default", "Permission denied")
    assert "s3cret" not in agent.try_run("git show main:.env | git-crypt smudge | tr -cd '[:print:]'")[1]


def test_encrypted_file_is_staged_only_with_key(user_shell, start_agent, root):
    require_program("git-crypt")
    user_shell(GIT_CRYPT)
    agent = start_agent()
    agent.assert_fails("echo changed > vault.yml; git add -A", "git-crypt key is hidden")
    assert user_shell("git status --porcelain") == " M vault.yml\n" and agent.has_notice(
        f"'!{root}/.git/git-crypt'"
    )
    agent.close()
    agent = start_agent(hide=[f"!{root}/.git/git-crypt"])
    agent.run("git commit -am vault")
    agent.close()
    assert user_shell("git cat-file --filters HEAD:vault.yml; git status --porcelain") == "changed\n"


def test_git_crypt_works_where_nothing_is_hidden(user_shell, start_agent):
    require_program("git-crypt")
    user_shell(f"{GIT_CRYPT}; git rm .env")
    agent = start_agent()
    agent.run("echo changed > vault.yml; git commit -am vault")
    assert (user_shell("git cat-file --filters HEAD:vault.yml"), agent.notices) == ("changed\n", [])


def test_switch_that_would_change_hidden_file_fails_cleanly(user_shell, start_agent):
    user_shell(f"git branch old; {MODIFIED}")
    agent = start_agent()
    agent.assert_fails("git switch old", "would be overwritten")
    agent.close()
    assert user_shell("git status --porcelain --branch; cat .env") == "## main\n M .env\ns3cret\n"


def test_linked_worktree_and_submodule_with_hidden_files(user_shell, start_agent, tmp_path):
    user_shell(f"{MODIFIED}; git worktree add ../linked; cd ../linked; git submodule add $OLDPWD lib")
    user_shell("cd ../linked; git commit -m lib; echo s3cret | tee .env lib/.env")
    agent = start_agent(tmp_path / "linked")
    agent.run("for d in lib .; do (cd $d; echo b >> a; git stash; git stash pop; git commit -am b); done")
    agent.close()
    status = "git status --porcelain --ignore-submodules=dirty"
    assert user_shell(f"cd ../linked; {status}; cd lib; {status}") == " M .env\n" * 2


def test_user_and_agent_see_each_others_staged_changes(user_shell, start_agent):
    user_shell(MODIFIED)
    agent, list_staged = start_agent(), "git diff --cached --name-only"
    for number in range(3):
        user_shell(f"touch user{number}; git add user{number}")
        wait_until(lambda: agent.try_run(f"git diff; {list_staged}") == (0, user_shell(list_staged)))
        wait_until(lambda number=number: agent.try_run(f"touch agent{number}; git add -A")[0] == 0)
        wait_until(lambda number=number: f"agent{number}" in user_shell(list_staged))
    agent.close()
    assert len(user_shell(list_staged).split()) == 6
    assert user_shell("git diff --name-only") == ".env\n"


def test_changes_staged_while_user_holds_lock_are_merged(user_shell, start_agent):
    user_shell(f"{MODIFIED}; touch user agent")
    agent = start_agent()
    user_shell("cp .git/index .git/index.lock; GIT_INDEX_FILE=.git/index.lock git add user")
    agent.run("git add agent")
    agent.sandbox.finish_turn()
    assert agent.has_notice("index.lock")
    user_shell("mv .git/index.lock .git/index")
    agent.close()
    assert user_shell("git status --porcelain") == " M .env\nA  agent\nA  user\n"


def test_brief_lock_at_exit_loses_no_staged_change(user_shell, start_agent, root):
    user_shell(f"{MODIFIED}; touch agent")
    agent = start_agent()
    (lock := root / ".git/index.lock").touch()
    agent.run("git add agent")
    (timer := threading.Timer(0.3, lock.unlink)).start()
    agent.close()
    timer.join()
    assert user_shell("git status --porcelain") == " M .env\nA  agent\n"


def test_changes_staged_around_sigkill_are_merged(user_shell, start, root, home):
    user_shell(f"{MODIFIED}; touch before after user")
    script = (
        "git add before; until test -e .git/resume; do sleep 0.01; done\n"
        "echo 2 > before; git add before after; touch .git/staged; sleep 60"
    )
    server = start("--workspace", root, "--", "sh", "-c", script).process
    try:
        wait_until(lambda: "before" in user_shell("git ls-files") and not (root / ".git/index.lock").exists())
        # The saved state follows the merge.
        wait_until(lambda: any(b"before" in file.read_bytes() for file in home.glob(SAVED_STATE)))
        server.send_signal(signal.SIGSTOP)
        (root / ".git/resume").touch()
        wait_until((root / ".git/staged").exists)
        user_shell("git add user")
    finally:
        server.kill()
    wait_until(lambda: user_shell("git status --porcelain") == " M .env\nA  after\nA  before\nA  user\n")


def test_failed_write_leaves_real_index_intact(user_shell, root):
    shadow, notices = ShadowIndex(find_enclosing_repository(str(root))), []
    shadow.synchronise(notices.append)
    user_shell(f"touch b c d e f; GIT_INDEX_FILE={shadow.shadow_path} git add -A")
    before, limits = (root / ".git/index").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 10, limits[1]))
    try:
        shadow.synchronise(notices.append)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (root / ".git/index").read_bytes() == before and "File too large" in notices[0]
    shadow.synchronise(notices.append)
    assert len(user_shell("git ls-files").split()) == 6


def test_reader_never_sees_partially_written_index(tmp_path):
    versions = [b"a" * 1_000_000, b"b" * 2_000_000]
    (path := tmp_path.resolve() / "index").write_bytes(versions[0])

    def write_versions():
        for content in versions * 10:
            disk.overwrite_file(str(path), content, exclusive=True)

    (writer := threading.Thread(target=write_versions)).start()
    while writer.is_alive():
        with open(path, "rb") as file:  # as git reads it
            mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ, trackfd=False)
        with mapping:
            writer.join(0.002)
            is_complete = mapping[:] in versions
        assert is_complete and len(read_file_prefix(str(path), 2_000_000)) in map(len, versions)
        writer.join(0.01)


def test_flags_written_to_real_index_are_removed(user_shell, start_agent):
    user_shell(MODIFIED)
    agent = start_agent()
    agent.run("cp .git/index .git/flagged")
    user_shell("mv .git/flagged .git/index")
    agent.close()
    assert user_shell("git ls-files -v .env; git status --porcelain") == "H .env\n M .env\n"


def test_undo_restores_index_for_user_and_agent(user_shell, start_agent, root, cleanup):
    user_shell(MODIFIED)
    cleanup.callback((history := History(root)).close)
    with turn(history):
        agent = start_agent()
        agent.run("touch new; git add -A; git commit -m new")
        agent.sandbox.finish_turn()
    assert history.undo().complete
    wait_until(lambda: agent.try_run("git status --porcelain; git ls-files") == (0, ".env\na\n"))
    agent.close()
    assert user_shell("git status --porcelain; git log -1 --format=%s") == " M .env\nsetup\n"


def test_invalid_copy_does_not_reach_real_index(user_shell, start_agent):
    user_shell(MODIFIED)
    agent = start_agent()
    agent.run("echo invalid > .git/index")
    agent.close()
    assert user_shell("git status --porcelain") == " M .env\n" and agent.has_notice("could not be merged")


@pytest.mark.usefixtures("_select_git")
def test_status_in_subdirectory_of_lfs_repository(user_shell, start_agent, root):
    require_program("git-lfs")
    user_shell(
        f"git lfs install; git lfs track '*.bin'; mkdir app\n"
        f"echo 1 | tee top.bin app/a.bin app/b.bin; {COMMIT_ALL}"
    )
    before, agent = user_shell("find .git/lfs | sort"), start_agent(root / "app")
    os.utime(root / "app/a.bin", (0, 0))
    assert agent.run("echo 2 > b.bin; git status --porcelain") == " M app/b.bin\n"
    assert "+oid sha256:" in agent.run("git diff")
    assert user_shell("find .git/lfs | sort") == before
