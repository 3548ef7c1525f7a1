"""Ordinary git commands in the sandbox, and their effect on the user's repository."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.sandbox.git.config_text import apply_changes
from support.sandboxes import wait_until

STATUS = "git status --porcelain --ignored"
HOOKS_ON_TWO_BRANCHES = """
mkdir .githooks; touch .githooks/README; echo 'exit 0' > .githooks/pre-push; chmod +x .githooks/*
git add .; git commit -m hooks
git switch -c other; echo 'exit 00' > .githooks/pre-commit; chmod +x .githooks/*; git rm -q .githooks/pre-push
git add .; git commit -m other; git switch main; git config core.hooksPath .githooks
"""


@pytest.fixture
def remote(user_shell, tmp_path):
    user_shell("git clone --bare . ../remote.git; git -C ../remote.git branch feature")
    user_shell("git remote add origin $PWD/../remote.git; git fetch")
    return tmp_path.resolve() / "remote.git"


def test_branch_and_remote_settings_are_written_back(user_shell, start_agent, remote):
    agent = start_agent(allow_write=[remote])
    agent.run("git switch feature; git switch -c mine; git push -u origin mine; git branch -m mine ours")
    agent.run(
        "git remote add fork https://example.com/a.git; git remote add gone a:b; git remote remove gone"
    )
    wait_until(lambda: user_shell("git config --local -l") == agent.run("git config --local -l"))
    assert user_shell("git rev-parse --abbrev-ref feature@{u} ours@{u}") == "origin/feature\norigin/mine\n"
    agent.close()
    assert agent.has_notice("added the git remote `fork`") and not agent.has_notice("only in its sandbox")


def test_partial_clone_can_fetch_missing_objects(user_shell, start_agent, root, tmp_path):
    user_shell("echo b > a; git commit -am b; git config uploadpack.allowFilter true")
    user_shell("git clone --depth 1 file://$PWD ../clone")
    agent = start_agent(tmp_path / "clone", allow_read=[root])
    agent.run("git fetch --unshallow --filter=blob:none; git remote rename origin upstream")
    agent.close()
    assert user_shell("cd ../clone; git fsck; GIT_NO_LAZY_FETCH=0 git show HEAD~:a") == "a\n"
    assert not agent.has_notice("only in its sandbox")


def test_editor_branch_setting_follows_rename_and_delete(user_shell, start_agent):
    user_shell(
        "for b in old done; do git branch $b; git config branch.$b.vscode-merge-base origin/main; done"
    )
    (agent := start_agent()).run("git branch -m old new; git branch -d done")
    agent.close()
    assert user_shell("git config --get-regexp ^branch") == "branch.new.vscode-merge-base origin/main\n"
    assert agent.notices == []


@pytest.mark.parametrize(
    "command",
    [
        "remote set-url origin https://example.com/b",
        "remote set-url --push origin https://example.com/b",
        "remote add x 'ext::sh -c id'",
        "config remote.origin.uploadpack id",
        "config branch.main.remote https://example.com/b",
        "config url.https://example.com/.insteadOf /",
        "config submodule.a.update '!id'",
        "config user.email agent@example.com",
    ],
)
def test_other_settings_apply_only_in_sandbox(user_shell, start_agent, remote, command):
    list_settings = "git config --local -l"
    before, agent = user_shell(list_settings), start_agent()
    assert agent.run(f"git {command}; {list_settings}") != before
    agent.close()
    assert user_shell(list_settings) == before
    assert agent.has_notice("only in its sandbox")


def test_agent_sees_later_user_settings(user_shell, start_agent):
    agent = start_agent()
    agent.run("git config a.agents 1")
    for number in range(3):
        user_shell(f"git config a.persons {number}")
        expected = (0, f"a.agents 1\na.persons {number}\n")
        wait_until(lambda expected=expected: agent.try_run("git config --get-regexp '^a[.]'") == expected)
    assert user_shell("git config --get-regexp '^a[.]'") == "a.persons 2\n"


def test_submodules_can_be_initialised(user_shell, start_agent, remote, tmp_path):
    user_shell(f"git submodule add {remote} lib; git commit -m lib; git clone . ../clone")
    agent = start_agent(tmp_path / "clone", allow_read=[remote])
    agent.run("git submodule update --init; git -C lib commit --allow-empty -m more")
    agent.close()
    assert user_shell("cd ../clone; git submodule status").startswith("+")
    assert agent.notices == []


def test_switch_recurses_into_submodules(user_shell, start_agent, remote, root):
    user_shell(f"git submodule add {remote} lib; git commit -m lib; git branch old")
    user_shell(
        "git -C lib commit --allow-empty -m more; git commit -am more; git config submodule.recurse true"
    )
    gitfile_content, agent = (root / "lib/.git").read_text(), start_agent()
    agent.run("git switch old; echo b > lib/a; git reset --hard; echo gitdir: ../.git > lib/.git")
    assert user_shell(f"git -C lib log --format=%s; {STATUS}") == "first\n"
    assert (root / "lib/.git").read_text() == gitfile_content
    assert agent.notices == []

    user_shell(f"git rm -f lib; git clone {remote} lib")
    agent.sandbox.refresh()
    agent.run("git -C lib commit --allow-empty -m more")


def test_user_can_move_submodule_while_agent_runs(user_shell, start_agent, remote):
    user_shell(f"git submodule add {remote} lib; git commit -m lib")
    agent = start_agent()
    user_shell("mkdir vendor; git mv lib vendor/lib; git commit -m moved")
    wait_until(lambda: agent.try_run(f"{STATUS}; git -C vendor/lib log --format=%s") == (0, "first\n"))


def test_new_repositories_work(user_shell, start_agent):
    agent = start_agent()
    agent.run("git clone . copy; git init new; git worktree add tree; git -C new config pull.rebase true")
    agent.run("for d in copy new tree; do git -C $d commit --allow-empty -m more; done; git gc")
    agent.run("git sparse-checkout set d; git rebase --exec true --root")
    agent.sandbox.finish_turn()
    agent.sandbox.refresh()
    agent.run("git worktree remove tree; rm -rf copy")
    assert user_shell("git -C new config pull.rebase; git sparse-checkout list") == "true\nd\n"
    assert agent.notices == []


def test_commit_in_linked_worktree(user_shell, start_agent, root, tmp_path):
    user_shell("git worktree add ../tree; git worktree add ../third")
    agent = start_agent(tmp_path / "tree")
    agent.run(
        "touch b; git add b; git commit -m b; git branch x; git branch -d x; git worktree prune; git gc"
    )
    agent.assert_fails(f"touch {root}/.git/hooks/pre-commit")
    agent.assert_fails(f"echo > {root}/.git/HEAD")
    agent.assert_fails(f"cat {root}/a", "No such file")
    assert user_shell(f"git log -1 --format=%s tree; {STATUS}; cd ../third; {STATUS}") == "b\n"


def test_worktree_added_later_by_user_is_not_pruned(user_shell, start_agent):
    agent = start_agent()
    for step in ("add ../tree; echo b > ../tree/b; git -C ../tree add b", "move ../tree ../moved"):
        user_shell(f"git worktree {step}")
        wait_until(lambda: "prunable" not in agent.run("git worktree list"))
        agent.run("git worktree prune")
    agent.assert_fails("cat ../moved/b", "No such file")
    assert user_shell(f"cd ../moved; {STATUS}") == "A  b\n"


@pytest.mark.parametrize(
    "setup",
    [
        "git clone . ../lib; git submodule add $PWD/../lib tree",
        "git clone --bare . ../bare; git -C ../bare worktree add $PWD/tree",
    ],
)
def test_commit_with_external_git_directory(user_shell, start_agent, root, setup):
    user_shell(setup)
    agent = start_agent(root / "tree")
    agent.run("touch b; git add b; git commit -m b")
    agent.assert_fails("touch $(git rev-parse --git-path hooks)/pre-commit")
    agent.close()
    assert (user_shell("git -C tree log -1 --format=%s"), agent.notices) == ("b\n", [])


def test_worktrees_and_secrets_in_bare_repository_are_masked(user_shell, start_agent, root):
    user_shell(
        "git clone --bare . bare; cd bare; git worktree add mine; git worktree add feature/other\n"
        "echo key > .env; echo draft > feature/other/notes; mkdir mine/part; touch mine/part/f\n"
        "git -C mine add part; git -C mine commit -m part"
    )
    agent = start_agent(root / "bare/mine")
    agent.run("touch b; git add b; git commit -m b; git worktree prune; git gc")
    agent.assert_fails("cat ../feature/other/notes", "No such file")
    agent.assert_fails("echo > ../feature/other/a")
    agent.assert_fails("mv ../feature ../moved")
    agent.assert_fails("rm ../worktrees/other/gitdir")  # the pointer that identifies the worktree
    agent.assert_fails("cat ../.env", "denied")
    user_shell("git -C bare worktree add later")
    wait_until(lambda: "No such file" in agent.try_run("cat ../later/a")[1])
    agent.close()
    assert user_shell("cd bare/feature/other; git log -1 --format=%s mine; git status -s") == "b\n?? notes\n"

    agent = start_agent(root / "bare/mine/part")
    agent.run("cat f")
    agent.assert_fails("cat ../a ../../feature/other/notes", "No such file")


@pytest.mark.parametrize(
    "forge_script",
    [
        "echo gitdir: $PWD/.git > ../outside/.git",
        "mkdir ../outside/.git; cd ../outside/.git; cp ../../workspace/.git/HEAD .\n"
        "echo $PWD > gitdir; echo ../../workspace/.git > commondir",
    ],
)
def test_forged_pointer_exposes_no_other_repository(user_shell, start_agent, root, outside, forge_script):
    user_shell(forge_script)
    agent = start_agent(outside)
    agent.assert_fails(f"ls {root}/.git", "No such file")
    assert agent.has_notice("--allow-write")


@pytest.mark.parametrize("allowed_path", ["", ".git"])
def test_git_is_read_only_in_subdirectory_workspace(user_shell, start_agent, root, allowed_path):
    user_shell(
        "mkdir app; touch app/b; echo '*.log' > .gitignore; git add .; git commit -m app; git branch old"
    )
    user_shell("echo more > a; git commit -am more; echo private > notes")
    agent = start_agent(root / "app", allow_write=[root / allowed_path] if allowed_path else [])
    assert agent.run("echo b > b; touch c.log; git status --porcelain") == " M app/b\n"
    assert agent.run("git log --format=%s") == "more\napp\nfirst\n"
    agent.assert_fails("git checkout old")
    agent.assert_fails("cat ../notes", "No such file")
    user_shell("git commit -am b")
    wait_until(lambda: agent.run("git status --porcelain") == "")
    assert agent.has_notice(f"--allow-write {root}")


def test_checkout_in_subdirectory_works_with_writable_root(user_shell, start_agent, root):
    user_shell(
        "mkdir app; touch app/b; git add .; git commit -m app; git branch old; echo b > a; git commit -am b"
    )
    start_agent(root / "app", allow_write=[root]).run("git checkout old")
    assert user_shell(f"cat a; {STATUS}") == "a\n"


def test_switch_updates_real_and_shadow_hooks(user_shell, start_agent):
    user_shell(HOOKS_ON_TWO_BRANCHES)
    agent = start_agent()
    for branch in ("other", "main", "other"):
        assert agent.run(f"git switch -q {branch}; {STATUS}") == ""
        wait_until(lambda: user_shell(f"GIT_OPTIONAL_LOCKS=0 {STATUS}") == "")
    user_shell("git switch main; echo 'exit 0 # mine' > .githooks/pre-push")
    wait_until(lambda: agent.try_run("cat .githooks/*") == (0, "exit 0 # mine\n"))
    agent.close()
    assert agent.notices == []


def test_agent_hook_change_is_saved_in_state_directory(user_shell, start_agent, home):
    user_shell(HOOKS_ON_TWO_BRANCHES)
    agent = start_agent()
    agent.run("echo better > .githooks/pre-push")
    agent.close()
    assert user_shell(STATUS) == ""
    assert [file.read_text() for file in home.glob(".local/state/**/pre-push")] == ["better\n"]
    assert agent.has_notice("among the git hooks")


def test_husky_can_be_reinstalled(user_shell, start_agent):
    install = "mkdir -p .husky/_; echo '*' > .husky/_/.gitignore; echo : > .husky/_/husky.sh\n"
    install += "git config core.hooksPath .husky"
    user_shell(install)
    agent = start_agent()
    agent.run(install)
    agent.close()
    assert agent.notices == []


def test_caches_and_downloads_can_be_removed(user_shell, start_agent):
    user_shell(
        "mkdir -p cache/sdists; touch cache/sdists/.git; echo build > .gitignore; git clone . build/deps/x"
    )
    agent = start_agent()
    agent.run("rm -r cache; rm -rf build; mkdir cache; touch cache/.git")
    agent.close()
    assert agent.notices == []


def test_hidden_files_do_not_break_git_commands(user_shell, start_agent, home):
    user_shell("echo public > .npmrc; git add .; git commit -m npmrc")
    user_shell("echo secret > .env; mkdir 'k [1]'; echo s > 'k [1]/a.pem'")
    user_shell("mkdir -p ~/.config/git; echo '*.swp' > ~/.config/git/ignore; touch a.swp")
    agent = start_agent()
    agent.run("cat .npmrc; echo b >> a; git diff; git stash -u; git stash pop; git add -A; git commit -m b")
    agent.run("git rebase -f --root")
    agent.assert_fails("cat .env", "Permission denied")
    assert user_shell("git ls-files") == ".npmrc\na\n"


def test_new_repository_ignores_hidden_files(start_agent, root):
    (root / ".env").write_text("secret")
    assert start_agent().run("git init -q; touch a; git add -A; git ls-files") == "a\n"


def test_run_leaves_workspace_unchanged(user_shell, start_agent):
    user_shell("rm -r .git/hooks; git config core.hooksPath t/h; git config include.path ../team; touch .env")
    before = user_shell(STATUS), user_shell("find . | sort; cat .git/config")
    agent = start_agent()
    assert user_shell(STATUS) == before[0]
    agent.close()
    assert (user_shell(STATUS), user_shell("find . | sort; cat .git/config")) == before


@pytest.mark.parametrize("reads", ["delegated", "local"])
def test_user_config_is_redacted(user_shell, start_agent, home, reads):
    user_shell("mkdir ~/dotfiles; mv ~/.gitconfig ~/dotfiles/git; ln -s dotfiles/git ~/.gitconfig")
    user_shell("git config --global include.path more; git config -f ~/more alias.st 'status # \"a\"'")
    with (home / "more").open("a") as file:
        file.write(
            '# s3cret\n[github]\ntoken = s3cret\n[url "https://s3cret@example.com/"]\ninsteadOf = x:\n'
            '[http]\nextraHeader = X-Key: s3cret\n[credential]\nhelper = "!echo password=s3cret"\n'
        )
    agent = start_agent(reads=reads)
    assert agent.run("git config user.name; git config alias.st") == 'A\nstatus # "a"\n'
    assert "s3cret" not in agent.run("git config -l; cat ~/.gitconfig ~/more ~/dotfiles/git")


class TestRepositoryCredentials:
    SHOW_CONFIG = "git remote -v; git config -l; cat $(git rev-parse --git-common-dir)/config"

    @pytest.fixture(autouse=True)
    def _credentials(self, user_shell):
        user_shell("git remote add origin https://me:s3cret@example.com/a.git")
        user_shell(
            "git config http.extraheader 'X-Key: s3cret'; mkdir part; mv a part; git add -A; git commit -m a"
        )

    @pytest.mark.parametrize("directory", [".", "part", "../linked"])
    def test_credentials_are_hidden_unless_rule_is_negated(self, user_shell, start_agent, root, directory):
        user_shell("git worktree add ../linked")
        agent = start_agent(root / directory)
        assert (
            "https://example.com/a.git" in (output := agent.run(self.SHOW_CONFIG)) and "s3cret" not in output
        )
        pattern = f"!{'' if directory == '.' else '/'}{root}/.git/config"
        assert agent.has_notice(f"--hide '{pattern}'")
        agent.close()
        for override_options in ({"hide": [pattern]}, {"hide_secrets": False}):
            assert "me:s3cret@" in start_agent(root / directory, **override_options).run(self.SHOW_CONFIG)

    def test_credential_added_later_is_hidden(self, user_shell, start_agent):
        agent = start_agent()
        user_shell("git remote add fork https://me:s3cret@example.com/b.git")
        wait_until(lambda: "https://example.com/b.git" in agent.run("git remote -v"))
        assert "s3cret" not in agent.run(self.SHOW_CONFIG)

    def test_write_back_preserves_credentials(self, user_shell, start_agent):
        agent = start_agent()
        agent.run("git config branch.main.remote origin; git remote add own https://it:own@example.com/c.git")
        agent.close()
        assert not agent.has_notice("only in its sandbox")
        (agent := start_agent()).run("git remote remove origin")
        agent.close()
        assert agent.has_notice("remote.origin.url")
        assert user_shell(
            "git remote get-url origin; git remote get-url own; git config http.extraheader"
        ) == ("https://me:s3cret@example.com/a.git\nhttps://it:own@example.com/c.git\nX-Key: s3cret\n")


@pytest.mark.skipif(not shutil.which("ssh-agent"), reason="needs OpenSSH")
def test_commits_are_signed_only_if_ssh_agent_socket_is_allowed(
    user_shell, start_agent, agent_listener, cleanup, monkeypatch
):
    monkeypatch.setenv("SSH_AUTH_SOCK", path := f"{agent_listener.directory}/keys")
    ssh_agent = cleanup.enter_context(
        subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL)
    )
    cleanup.callback(ssh_agent.kill)
    wait_until(lambda: os.path.exists(path))
    user_shell("mkdir ~/.ssh; ssh-keygen -t ed25519 -N '' -f ~/.ssh/id; ssh-add ~/.ssh/id")
    user_shell("git config --global gpg.format ssh; git config --global user.signingKey ~/.ssh/id")
    user_shell("git config commit.gpgSign true; git config tag.gpgSign true")
    script = "git commit --allow-empty -m a; git tag -f -m a a; git cat-file commit HEAD; git cat-file tag a"
    assert start_agent().run(script).count("BEGIN SSH SIGNATURE") == 0
    assert start_agent(allow_write=[path]).run(script).count("BEGIN SSH SIGNATURE") == 2


KEYS = st.sampled_from(["a.k", "a.j", 'b.X "y\\.k', "b.x.k"])
VALUES = st.lists(st.text('a #;"\\\n\t', max_size=4), max_size=2)


@settings(max_examples=60)
@given(st.lists(st.dictionaries(KEYS, VALUES), max_size=3))
def test_git_parses_edited_config_as_expected(edits):
    config, expected = b"# mine\n[a] k = 0 ; note\n[c]\n\td = e", {"a.k": ["0"], "c.d": ["e"]}
    for changes in edits:
        config, expected = apply_changes(config, changes), expected | changes
    result = subprocess.run(
        ["git", "config", "-f", "-", "-lz"], input=config, capture_output=True, check=True
    )
    actual = [tuple(entry.split("\n", 1)) for entry in os.fsdecode(result.stdout).split("\0")[:-1]]
    assert sorted(actual) == sorted((key, value) for key, values in expected.items() for value in values)
    assert config.startswith(b"# mine\n")
