"""Commands in the sandbox that change a repository's format or layout leave it usable for the user."""

import pytest

from support.git_formats import use_current_git

ADD_DIRECTORIES = "mkdir src docs; touch src/b docs/c; git add .; git commit -m directories"
LIST_SETTINGS = "git config --local -l | sort"


@pytest.fixture
def start_current_agent(monkeypatch, start_agent):
    use_current_git(monkeypatch)
    return start_agent


@pytest.mark.parametrize("setup_command", ["true", "touch ../bare/config.worktree"])
def test_sparse_checkout_retains_worktrees_of_bare_repository(
    user_shell, start_agent, tmp_path, setup_command
):
    user_shell(f"{ADD_DIRECTORIES}; git clone --bare . ../bare; {setup_command}")
    user_shell("cd ../bare; git worktree add ../one; git worktree add ../two")
    agent = start_agent(tmp_path / "one")
    agent.run("git sparse-checkout set src")
    agent.close()
    assert user_shell("cd ../one; git status --porcelain; git sparse-checkout list; ls") == "src\na\nsrc\n"
    assert user_shell("cd ../two; git status --porcelain; ls") == "a\ndocs\nsrc\n"
    assert (user_shell("git -C ../bare rev-parse --is-bare-repository"), agent.notices) == ("true\n", [])


@pytest.mark.parametrize("workspace", ["workspace/lib", "linked"])
def test_sparse_checkout_retains_worktrees_of_submodule(user_shell, start_agent, root, tmp_path, workspace):
    user_shell(f"{ADD_DIRECTORIES}; git clone . ../lib; git submodule add $PWD/../lib lib")
    user_shell("git -C lib worktree add ../../linked")
    agent = start_agent(tmp_path / workspace)
    agent.run("git sparse-checkout set src")
    agent.close()
    assert user_shell(f"git -C ../{workspace} sparse-checkout list") == "src\n"
    work_trees = user_shell(
        "for d in .git/modules/lib ../linked; do git -C $d rev-parse --show-toplevel; done"
    )
    assert (work_trees.split(), agent.notices) == ([f"{root}/lib", f"{root.parent}/linked"], [])


def test_ref_migration_is_written_back(user_shell, start_current_agent):
    agent = start_current_agent()
    agent.run("git config extensions.noop true")  # not written back, which must not block the rest
    for ref_format in ("reftable", "files"):
        agent.run(f"git refs migrate --ref-format={ref_format}; git commit --allow-empty -m {ref_format}")
        agent.sandbox.finish_turn()
        assert (
            user_shell("git fsck; git rev-parse --show-ref-format; git log -1 --format=%s").split()
            == [ref_format] * 2
        )


@pytest.mark.parametrize(
    "script",
    [
        "git worktree add --relative-paths tree",
        "git sparse-checkout set --sparse-index src",
        "git config core.repositoryFormatVersion 1; git config extensions.submodulePathConfig true\n"
        "git submodule add $PWD lib",
    ],
)
def test_extensions_are_written_back(user_shell, start_current_agent, script):
    user_shell(ADD_DIRECTORIES)
    agent = start_current_agent()
    check = f"{LIST_SETTINGS}; git status --porcelain; git submodule status 2>/dev/null"
    agent.run(script)
    expected = agent.run(check)
    agent.close()
    assert (user_shell(check), agent.notices) == (expected, [])


@pytest.mark.parametrize(
    "setting",
    [
        "core.bare true",
        "core.worktree /tmp",
        "core.repositoryFormatVersion 2",
        "extensions.objectFormat sha256",
        "extensions.refStorage reftable",
        "extensions.refStorage files:///tmp",
        "extensions.unknown true",
        "submodule.lib.gitdir /tmp/lib",
        "submodule.lib.gitdir .git/../lib",
    ],
)
def test_inconsistent_or_external_setting_is_not_written_back(user_shell, start_agent, setting):
    before, agent = user_shell(LIST_SETTINGS), start_agent()
    agent.run(f"git config {setting}")
    agent.close()
    assert user_shell(LIST_SETTINGS) == before and agent.has_notice("only in its sandbox")


def test_worktree_config_alone_is_not_written_back_to_bare_repository(user_shell, start_agent, tmp_path):
    user_shell("git clone --bare . ../bare; git -C ../bare worktree add ../one")
    agent = start_agent(tmp_path / "one")
    agent.run("git config extensions.worktreeConfig true")
    agent.close()
    assert user_shell("git -C ../one rev-parse --is-inside-work-tree") == "true\n"


@pytest.mark.parametrize("setting", ["extensions.refStorage files:///tmp", "submodule.lib.gitdir /tmp/lib"])
def test_external_location_in_new_repository_is_disabled(start_agent, root, setting):
    agent = start_agent()
    agent.run(f"git init new; git -C new config {setting}")
    agent.close()
    assert agent.has_notice("is now a comment")


@pytest.mark.parametrize("repository_format", ["reftable", "split-sha256"])
def test_subdirectory_and_tracked_hooks_in_other_formats(request, monkeypatch, root, repository_format):
    use_current_git(monkeypatch, repository_format)
    run_as_user, start_agent = map(request.getfixturevalue, ("user_shell", "start_agent"))
    run_as_user(f"echo public > test.pem; {ADD_DIRECTORIES}; git config core.hooksPath hooks")
    run_as_user("git switch -c other; mkdir hooks; echo : > hooks/pre-push; git add .; git commit -m hook")
    run_as_user("git switch main")
    assert start_agent(root / "src").run("echo b > b; git status --porcelain") == " M src/b\n"
    agent = start_agent()
    agent.run("cat test.pem; git commit -am b; git switch other")
    agent.close()
    assert (run_as_user("git status --porcelain; cat hooks/pre-push"), agent.notices) == (":\n", [])


def test_commit_and_gc_in_linked_worktree_with_reftable(user_shell, start_current_agent, tmp_path):
    user_shell("git refs migrate --ref-format=reftable; git worktree add ../one; git worktree add ../two")
    agent = start_current_agent(tmp_path / "one")
    agent.run("touch b; git add b; git commit -m b; git worktree prune")
    assert agent.run("git -c gc.reflogExpire=now gc -q") == ""
    agent.close()
    assert user_shell("git fsck; git log -1 --format=%s one; git -C ../two status -sb") == "b\n## two\n"
