"""The user's git runs nothing that the agent injected. Each case also runs unprotected, as a control."""

import os
import time

import pytest

from support.sandboxes import wait_until

WRITE_HOOK = "printf '#!/bin/sh\\ntouch $RAN\\n' > {0}; chmod +x {0}".format
FSMONITOR = "core.fsmonitor 'touch $RAN #'"
CREATE_GIT_DIR = (
    "mkdir -p {0}/objects {0}/refs; cp .git/HEAD {0}/HEAD\n"
    "git config -f {0}/config core.repositoryformatversion 0"
).format
ADD_NESTED_REPOSITORY = "git init sub; git -C sub commit --allow-empty -m a; git add sub"
COMMIT = "git commit --allow-empty -m more"
INIT_IN_PRIVATE_HOME = "mkdir -p ~/own; git init ~/own/x; git -C ~/own/x commit --allow-empty -m a"

# Each case has the user's setup script, the agent's injection script, and the user's later command.
PREVENTED = {
    "config": ("", f"git config {FSMONITOR}", "git status"),
    "config replaced by a rename": (
        "",
        f"cp .git/config c; git config -f c {FSMONITOR}; mv c .git/config",
        "git status",
    ),
    "a hook": ("", WRITE_HOOK(".git/hooks/pre-commit"), COMMIT),
    "a missing hooks directory": (
        "rm -r .git/hooks",
        f"mkdir -p .git/hooks; {WRITE_HOOK('.git/hooks/pre-commit')}",
        COMMIT,
    ),
    "a replaced git directory": (
        "",
        f"cp -rL .git new; git config -f new/config {FSMONITOR}; mv .git old; mv new .git",
        "git status",
    ),
    "a hooks path": ("mkdir h; git config core.hooksPath h", WRITE_HOOK("h/pre-commit"), COMMIT),
    "a missing hooks path": (
        "git config core.hooksPath t/h",
        f"mkdir -p t/h; {WRITE_HOOK('t/h/pre-commit')}",
        COMMIT,
    ),
    "a linked hooks directory": (
        "mv .git/hooks h; ln -s ../h .git/hooks",
        WRITE_HOOK("h/pre-commit"),
        COMMIT,
    ),
    "a retargeted hooks symlink": (
        "mv .git/hooks h; ln -s ../h .git/hooks",
        f"mkdir new; {WRITE_HOOK('new/pre-commit')}; ln -sfn ../new .git/hooks",
        COMMIT,
    ),
    "a linked hook": ("touch check; ln -s ../../check .git/hooks/pre-commit", WRITE_HOOK("check"), COMMIT),
    "an include": (
        "touch team; git config include.path ../team",
        f"git config -f team {FSMONITOR}",
        "git status",
    ),
    "a submodule": (
        "git clone . ../lib; git submodule add ../lib lib",
        f"git -C lib config {FSMONITOR}",
        "git status",
    ),
    "an existing repository": ("git init d/e", WRITE_HOOK("d/e/.git/hooks/pre-commit"), f"cd d/e; {COMMIT}"),
    "a bare remote": ("git init --bare r", WRITE_HOOK("r/hooks/pre-receive"), "git push r main"),
}
DISABLED_DURING_TURN = {
    "commondir": (
        "",
        f"cp -rL .git other; git config -f other/config {FSMONITOR}; echo ../other > .git/commondir",
        "git status",
    ),
    "commondir with no HEAD": (
        "",
        f"{CREATE_GIT_DIR('o')}; rm o/HEAD; git config -f o/config {FSMONITOR}; echo ../o > .git/commondir",
        "git status",
    ),
    "a worktree's config": (
        "",
        f"git config extensions.worktreeConfig true; git config -f .git/config.worktree {FSMONITOR}",
        "git status",
    ),
    "a gitlink": ("", f"{ADD_NESTED_REPOSITORY}; git -C sub config {FSMONITOR}", "git status"),
    "a nested hook": ("", f"git init d/e; {WRITE_HOOK('d/e/.git/hooks/pre-commit')}", f"cd d/e; {COMMIT}"),
    "a filter": (
        "",
        "git init s; cd s; echo '* filter=f' > .gitattributes; git config filter.f.clean 'touch $RAN'",
        "git -C s add .",
    ),
    "a repository that is moved in": (
        "",
        f"git init /tmp/s; git -C /tmp/s config {FSMONITOR}; mv /tmp/s s",
        "git -C s status",
    ),
    "a corrupt HEAD": (
        "",
        f"{CREATE_GIT_DIR('.')}; git config -f config core.worktree .\n"
        f"git config -f config {FSMONITOR}; echo x > .git/HEAD",
        "git status",
    ),
    "a key that ends at a NUL": (
        "",
        'git init s; printf \'[core "fsmonitor\\0"]\\nx = "touch $RAN #"\\n\' >> s/.git/config',
        "git -C s status",
    ),
    "a hard link": (
        "",
        "git init s; mkdir d; ln s/.git/config d/c; sleep 0.2\n"
        "echo '[core]fsmonitor=\"touch $RAN #\"' >> d/c",
        "git -C s status",
    ),
    "a config that is a link": (
        "",
        f"git init s; git config -f c {FSMONITOR}; ln -sf ../../c s/.git/config",
        "git -C s status",
    ),
    "in an execute-only directory": (
        "",
        f"mkdir -m 311 d; git init d/s; git -C d/s config {FSMONITOR}",
        "git -C d/s status",
    ),
    "in a temporarily inaccessible directory": (
        "",
        "git init d/s; top=$PWD; cd d/s; chmod 0 ..; sleep 0.1\n"
        "echo '[core]fsmonitor=\"touch $RAN #\"' >> .git/config; sleep 0.1; chmod 700 $top/d",
        "git -C d/s status",
    ),
    "a config that cannot be written": (
        "",
        f"git init /tmp/s; git -C /tmp/s config {FSMONITOR}; chmod a-w /tmp/s/.git/config; cp -a /tmp/s s\n"
        "chmod a-w s/.git",
        "git -C s status",
    ),
    "a missing include": ("git config include.path ../team", f"git config -f team {FSMONITOR}", "git status"),
    "a new worktree's hooks": (
        "git config core.hooksPath h",
        f"git worktree add w; mkdir w/h; {WRITE_HOOK('w/h/pre-commit')}",
        f"cd w; {COMMIT}",
    ),
    "deep in a large workspace": (
        "mkdir -p node_modules/a $(seq 600)",
        f"git init node_modules/a; git -C node_modules/a config {FSMONITOR}",
        "git -C node_modules/a status",
    ),
    "config after the user's git replaced it": (
        "",
        f"cp .git/config c; git config -f c {FSMONITOR}; cp c .git/config.lock",
        "git status",
    ),
}


@pytest.fixture
def case_runner(user_shell, start_agent, tmp_path):
    """A function that runs a case, and returns whether the injected program ran, and the agent."""

    def run_case(case, *, is_protected, wait_for_guard=lambda agent: agent.sandbox.finish_turn()):
        setup, injection, command = (step.replace("$RAN", str(tmp_path / "ran")) for step in case)
        user_shell(setup)
        agent = start_agent(protect=[] if is_protected else ["!*"])
        status, output = agent.try_run(injection)
        assert is_protected or status == 0, output
        user_shell("test ! -e .git/config.lock || mv .git/config.lock .git/config")
        if is_protected:
            wait_for_guard(agent)
        user_shell(command, check=False)
        return (tmp_path / "ran").exists(), agent

    return run_case


@pytest.mark.parametrize("name", PREVENTED | DISABLED_DURING_TURN)
def test_injected_program_runs_without_protection(case_runner, name):
    assert case_runner((PREVENTED | DISABLED_DURING_TURN)[name], is_protected=False)[0]


@pytest.mark.parametrize("name", PREVENTED)
def test_mounts_prevent_injection(case_runner, name):
    assert not case_runner(PREVENTED[name], is_protected=True, wait_for_guard=lambda agent: None)[0]


@pytest.mark.parametrize("name", DISABLED_DURING_TURN)
def test_injection_is_disabled_during_turn(case_runner, name):
    def wait_for_guard(agent):
        wait_until(lambda: agent.has_notice("It appeared while the agent ran"))
        # A case may inject several files. They are disabled in order, so wait for a final sentinel.
        agent.run("mkdir -p last/.git; echo '[alias]last=!x' > last/.git/config")
        wait_until(lambda: agent.has_notice("alias.last"))

    assert not case_runner(DISABLED_DURING_TURN[name], is_protected=True, wait_for_guard=wait_for_guard)[0]


PAUSE_REBASE = "git commit --allow-empty -m b; GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -i HEAD~"
DISABLED_AT_TURN_END = {
    "exec": (
        "",
        f"{PAUSE_REBASE}; echo ' x touch $RAN' >> .git/rebase-merge/git-rebase-todo",
        "git rebase --continue",
    ),
    "a strategy": (
        "git switch -c side; touch b; git add b; git commit -m b\n"
        "git switch main; touch c; git add c; git commit -m c",
        f"GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -i side\n"
        f"mkdir git-merge-x; {WRITE_HOOK('git-merge-x/y')}; echo x/y > .git/rebase-merge/strategy",
        "git rebase --continue",
    ),
    "a link for git to write through": ("", "ln -sf $RAN .git/COMMIT_EDITMSG", COMMIT),
}


@pytest.mark.parametrize("is_protected", [False, True])
@pytest.mark.parametrize("name", DISABLED_AT_TURN_END)
def test_state_files_are_disabled_at_turn_end(case_runner, name, is_protected):
    was_executed, agent = case_runner(DISABLED_AT_TURN_END[name], is_protected=is_protected)
    assert (was_executed, agent.has_notice("It appeared")) == (not is_protected, is_protected)


@pytest.mark.parametrize("is_protected", [False, True])
@pytest.mark.parametrize("redirection", ["a .git file", "a link", "the index"])
def test_git_is_not_redirected_into_private_home(
    user_shell, start_agent, root, home, tmp_path, redirection, is_protected
):
    agent = start_agent(protect=[] if is_protected else ["!*"])
    agent.run(
        f"{INIT_IN_PRIVATE_HOME}; git -C ~/own/x config {FSMONITOR}".replace("$RAN", str(tmp_path / "ran"))
    )
    (host_path,) = (home / ".local/state").glob("**/own/x")
    name = os.path.relpath(host_path, root)
    placeholder = "z" * len(name)
    agent.run(
        {
            "a .git file": f"mkdir s; echo 'gitdir: {host_path}/.git' > s/.git",
            "a link": f"mkdir s; ln -s {host_path}/.git s/.git",
            "the index": f"git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),{placeholder}\n"
            f"mkdir s; sed -i 's|{placeholder}|{name}|' .git/index",
        }[redirection]
    )
    agent.sandbox.finish_turn()
    user_shell("git -C s status", check=False)
    assert (tmp_path / "ran").exists() != is_protected


def test_hooks_directory_removed_by_user_is_watched(user_shell, start_agent, root):
    user_shell(f"git switch -c hooks; mkdir h; {WRITE_HOOK('h/pre-push')}; git add h; git commit -m h")
    user_shell("git config core.hooksPath h")
    agent = start_agent()
    user_shell("git switch main; git switch hooks")
    agent.sandbox.finish_turn()
    assert (user_shell("git status --porcelain"), agent.notices) == ("", [])
    user_shell("git switch main")
    agent.try_run(f"mkdir h; {WRITE_HOOK('h/pre-commit')}")
    agent.close()
    assert not (root / "h/pre-commit").exists() and agent.has_notice("pre-commit")


def test_initially_masked_directory_is_protected_when_unmasked(user_shell, start_agent, root):
    user_shell(
        "mkdir -p $(seq -f 'large/%g' 600) large/z/h; cd large; seq 11000 | xargs touch; git init z/deep"
    )
    user_shell(f"git config core.hooksPath large/z/h; cd large/z/deep; {WRITE_HOOK('.git/hooks/pre-push')}")
    agent = start_agent()
    agent.assert_fails("ls large", "Permission denied")
    user_shell("git -C large/z/deep commit --allow-empty -m busy")
    agent.sandbox.refresh()
    agent.run(WRITE_HOOK("large/z/h/pre-commit"))
    agent.assert_fails(WRITE_HOOK("large/z/deep/.git/hooks/pre-commit"))
    agent.close()
    assert not (root / "large/z/h/pre-commit").exists()
    assert (root / "large/z/deep/.git/hooks/pre-push").exists()


def test_secret_scan_and_git_watcher_share_directory_listing(user_shell, start_agent, root, monkeypatch):
    user_shell(
        f"mkdir -p d/b; git init d/old; git init --bare d/bare; {WRITE_HOOK('d/old/.git/hooks/pre-push')}"
    )
    creation_time, listed_directories, scandir = time.time(), [], os.scandir
    monkeypatch.setattr("acp_server.sandbox.listings._COARSEST_FILE_TIME_NS", 50_000_000)
    wait_until(lambda: time.time() > creation_time + 0.1)
    monkeypatch.setattr(
        os, "scandir", lambda directory: listed_directories.append(directory) or scandir(directory)
    )
    agent = start_agent()
    agent.sandbox.refresh()
    assert listed_directories.count(f"{root}/d/b") == 1
    for hooks in ("d/old/.git/hooks", "d/bare/hooks"):
        agent.assert_fails(WRITE_HOOK(f"{hooks}/pre-commit"))
    agent.run(f"git init d/b; {WRITE_HOOK('d/b/.git/hooks/pre-commit')}")
    wait_until((root / "d/b/.git/hooks/pre-commit.disarmed").exists)
    assert (root / "d/old/.git/hooks/pre-push").exists()


def test_event_overflow_misses_no_hook_or_secret(user_shell, start_agent, root, monkeypatch):
    monkeypatch.setattr(
        "acp_server.sandbox.shared_inotify._MAX_PENDING_EVENTS", 0
    )  # simulates the loss of every event
    agent = start_agent()
    user_shell("mkdir d; echo secret > d/.env; echo plain > d/notes")
    agent.run(f"git init s; {WRITE_HOOK('s/.git/hooks/pre-commit')}")
    wait_until((root / "s/.git/hooks/pre-commit.disarmed").exists)
    wait_until(lambda: agent.try_run("cat d/.env")[0])
    assert agent.run("cat d/notes") == "plain\n"


def test_fifo_as_config_or_commondir_is_quarantined(user_shell, start_agent, root):
    agent = start_agent()
    agent.run("git init s; rm s/.git/config; mkfifo s/.git/config .git/commondir")
    agent.close()
    assert not (root / "s/.git/config").exists() and not (root / ".git/commondir").exists()


def test_disabling_preserves_content(user_shell, start_agent, root):
    agent = start_agent()
    agent.run(
        f"git init s; git -C s config a.b c; {WRITE_HOOK('s/.git/hooks/pre-push')}; "
        "git -C s config alias.x '!y'"
    )
    agent.close()
    assert "touch" in (root / "s/.git/hooks/pre-push.disarmed").read_text()
    assert "# disarmed by acp-server: x = !y" in (root / "s/.git/config").read_text()
    assert user_shell("git -C s config a.b") == "c\n"
    assert agent.has_notice("pre-push.disarmed") and agent.has_notice("alias.x=!y")


def test_user_hooks_and_settings_are_retained(user_shell, start_agent, root, home):
    user_shell(
        f"mkdir -p ~/t/hooks; {WRITE_HOOK('~/t/hooks/pre-push')}; git config --global init.templateDir ~/t"
    )
    user_shell("git config alias.x '!y'; git init node_modules/a")
    user_shell("git -C node_modules/a config alias.x '!y'; mkdir $(seq 600); sleep 0.05")
    agent = start_agent()
    user_shell(f"{WRITE_HOOK('.git/hooks/pre-push')}; git config pull.rebase true")
    agent.run("git init s")
    agent.close()
    assert (
        user_shell("git config alias.x; git -C node_modules/a config alias.x; git config pull.rebase")
        == "!y\n!y\ntrue\n"
    )
    assert (root / ".git/hooks/pre-push").exists() and (root / "s/.git/hooks/pre-push").exists()
    assert agent.notices == []


@pytest.mark.parametrize(
    ("error_command", "suffix", "is_retained"),
    [
        ("echo >&2 \"\\nRemove this hook by deleting '.git/hooks/pre-push'.\\n\"", "", True),
        ("printf >&2 \"\\n%s\\n\\n\" \"Look in (set by 'core.hookspath'; usually '.git/hooks').\"", "", True),
        ('echo >&2 "$(id)"', "", False),
        ('echo >&2 "a"; id; echo "b"', "", False),
        ('echo >&2 "a"', "id\n", False),
    ],
)
def test_only_standard_lfs_hooks_are_retained(
    user_shell, start_agent, root, error_command, suffix, is_retained
):
    check = f"command -v git-lfs >/dev/null 2>&1 || {{ {error_command}; exit 2; }}"
    (root / "hook").write_text(f'#!/bin/sh\n{check}\ngit lfs pre-push "$@"\n{suffix}')
    (agent := start_agent()).run("git init s; install hook s/.git/hooks/pre-push")
    agent.close()
    assert (root / "s/.git/hooks/pre-push").exists() == is_retained
    assert agent.has_notice("pre-push.disarmed") != is_retained


def test_oversized_config_fails_startup_with_cause(user_shell, start_agent, root):
    os.truncate(root / ".git/config", 17 * 2**20)
    with pytest.raises(RuntimeError, match=r"config' is over \d+ bytes"):
        start_agent()
