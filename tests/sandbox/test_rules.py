"""The path rules apply to the agent's commands, at startup and while it runs."""

import os
import subprocess
import time

import pytest

from support.peers import COMMAND, get_error_kind
from support.sandboxes import wait_until
from support.trees import create_files


def get_sandbox_pid(host):
    """Return a PID for inspecting the sandbox through /proc, without starting a command in it."""
    return list_descendants(host.editor.process.pid)[-1]


def list_descendants(pid):
    """Return the longest chain of descendants of `pid`, which ends at the agent."""
    with open(f"/proc/{pid}/task/{pid}/children") as children:
        return max(
            ([child, *list_descendants(child)] for child in children.read().split()), key=len, default=[]
        )


def test_same_rules_apply_to_requests_and_shell(sandboxed, root, home, user_shell):
    create_files(root, ".env", "uv.lock", "../../state/a")
    user_shell("git init -q")
    host = sandboxed("--protect", "*.lock", "--allow-write", home / "state", "--audit-log", "audit")
    for path in (".env", "uv.lock", ".git/hooks/pre-commit", "audit"):
        assert get_error_kind(host.agent.write(root / path, "changed")) == "permission_denied"
    host.check(
        denied=["cat .env", "echo > .env"],
        read_only=["echo > uv.lock", "echo > .git/hooks/a", "echo > audit"],
    )
    for path in (root / "notes", home / "state/b"):
        assert "result" in host.agent.write(path, "asked")
        host.sh(f"grep asked {path} && echo direct > {path}")
        assert path.read_text() == "direct\n"
    assert host.sh("grep -c . audit") == "6\n"


def test_hidden_paths_cannot_be_read_changed_or_moved(sandboxed, root):
    create_files(root, {".env": "secret"}, ".env.example", "a/private/x", "a/environment.ts", "other/x")
    sandboxed("--hide", "/a/private").check(
        works=["cat .env.example a/environment.ts", "mv a/environment.ts other/", "mv other another"],
        denied=["cat .env", "echo > .env", "ls a/private", "cat a/private/x", f"cat /proc/1/root{root}/.env"],
        held=["mv .env x", "rm .env", "ln .env x", "mv a b"],
        read_only=["chmod 777 a/private", "chmod 777 .env"],
    )
    assert (root / ".env").read_text() == "secret"


def test_protected_paths_are_read_only_unless_negated(sandboxed, root):
    create_files(
        root, "a/b/uv.lock", "vendor/x", "vendor/ours/y", "-odd name\n.lock", "real", "link.lock -> real"
    )
    sandboxed("--protect", "*.lock", "--protect", "vendor/", "--protect", "!vendor/ours").check(
        works=["cat a/b/uv.lock vendor/x link.lock", "echo > vendor/ours/y", "echo > a/b/other"],
        read_only=["echo > a/b/uv.lock", "chmod 0 a/b/uv.lock", "echo > vendor/new", "echo > link.lock"],
        held=["rm a/b/uv.lock", "mv a/b a/c", "mv a z", "mv vendor v", "rm ./-odd*", "rm link.lock"],
    )


def test_negation_exposes_path_in_hidden_directory(sandboxed, root):
    create_files(root, "private/a", "private/b/c", "private/b/README", "private/d/e")
    sandboxed("--hide", "private", "--hide", "!README").check(
        works=["cat private/b/README", "echo > private/b/README"],
        denied=["cat private/a", "cat private/b/c", "ls private/d"],
        read_only=["echo > private/new"],
    )


def test_hidden_symlink_hides_its_target(sandboxed, root):
    create_files(
        root, "values", "store/a", ".env -> values", "private -> store", "a.key -> gone", "b.key -> .", "c"
    )
    sandboxed("--hide", "private/").check(works=["cat c"], denied=["cat .env", "cat values", "cat store/a"])


def test_untrusted_workspace_is_read_only_inside_allowed_directory(sandboxed, root):
    create_files(root, "a", ".env", "../.env")
    sandboxed("--untrusted", "--allow-write", root.parent).check(
        works=["cat a", "echo > ../b"],
        read_only=["echo > a"],
        held=["mv ../app ../moved"],
        denied=["cat .env ../.env"],
    )


@pytest.mark.skipif(os.geteuid() == 0, reason="root can list every folder")
def test_unlistable_directory_is_masked(sandboxed, root):
    create_files(root, "shut/.env", "shut/a")
    (root / "shut").chmod(0)
    host = sandboxed()
    host.check(read_only=["chmod 700 shut"])
    (root / "shut").chmod(0o700)
    with host.turn():
        host.check(works=["cat shut/a"], denied=["cat shut/.env"])


def test_thousands_of_matches_are_masked(sandboxed, root):
    create_files(root, *(f"keys/{number % 100}/{number}.key" for number in range(1500)))
    assert sandboxed().sh("cat keys/*/* 2>&1 | grep -c denied") == "1500\n"


def test_large_workspace_is_masked_until_session_opens(sandboxed, root):
    create_files(root, "top", ".tool/settings", "big/deep/.env", "big/deep/a")
    for number in range(5001):
        os.link(root / "top", root / f"big/{number}")
    host = sandboxed(session=None)
    host.check(works=["cat top .tool/settings"], denied=["cat big/deep/.env", "cat big/deep/a"])
    host.new_session(root)
    host.check(works=["cat big/deep/a", "mv big/deep/a b", "ln top big/new"], denied=["cat big/deep/.env"])
    nested_host = sandboxed("--workspace", root, cwd=root / "big/deep", session=None)
    nested_host.check(works=["ls"], denied=["cat .env"])


def test_start_in_hidden_directory_reports_cause(sandboxed, startup_error, root):
    create_files(root, "private/")
    assert "private', is hidden" in startup_error(
        "--workspace", root, "--hide", "private", cwd=root / "private"
    )
    sandboxed("--workspace", root, cwd=root / "private").check(works=["ls"])


def test_hidden_paths_are_reported_once_with_remedy(sandboxed, root):
    create_files(root, ".env", "api/[a].key", "a")
    host = sandboxed()
    for _ in range(2):
        with host.turn():
            pass
    assert host.notices == [
        "**acp-server:** Hidden from the agent: `.env`, `api/[a].key`. "
        f"To uncover the first, start acp-server with `--hide '!{root}/.env'`"
    ]


class TestLiveUpdates:
    @pytest.mark.parametrize(
        "save_script",
        ["echo new > t; mv t .env", "mv .env .env~; echo new > .env; rm .env~", "rm .env; echo new > .env"],
    )
    def test_replaced_file_is_masked_again_immediately(self, sandboxed, root, user_shell, save_script):
        create_files(root, ".env")
        host = sandboxed()
        with host.turn():
            for _ in range(3):
                user_shell(save_script)
                wait_until(lambda: host.outcome("cat .env") == "denied")
        assert (root / ".env").read_text() == "new\n"

    def test_recreated_directory_is_masked_and_pinned(self, sandboxed, root, user_shell):
        create_files(root, "data/customers/a", "data/uv.lock")
        host = sandboxed("--hide", "customers/", "--protect", "*.lock")
        user_shell("rm -r data")
        with host.turn():
            user_shell("mkdir -p data/customers; echo > data/customers/a; echo > data/uv.lock")
            wait_until(lambda: host.outcome("cat data/customers/a") == "denied")
            wait_until(lambda: host.outcome("echo > data/uv.lock") == "read_only")
            wait_until(lambda: host.outcome("mv -T data data2; mv -T data2 data") == "held")

    def test_first_pattern_match_in_root_is_masked_immediately(self, sandboxed, user_shell):
        host = sandboxed("--hide", "customers/")
        with host.turn():
            user_shell("mkdir customers; echo > customers/a")
            wait_until(lambda: host.outcome("cat customers/a") == "denied")

    @pytest.mark.parametrize(
        ("save_script", "path"),
        [
            ("echo secret > .env", ".env"),
            ("echo secret > old/deep/t; mv old/deep/t old/deep/a.key", "old/deep/a.key"),
            ("mkdir -p new/deep; echo secret > new/deep/.env", "new/deep/.env"),
            ("mv ~/brought .aws", ".aws/credentials"),
        ],
    )
    def test_secret_saved_by_user_during_turn_is_masked(
        self, sandboxed, root, home, user_shell, save_script, path
    ):
        create_files(home, "code/app/old/deep/", {"brought/credentials": "secret"})
        host = sandboxed()
        with host.turn():
            user_shell(save_script)
            wait_until(lambda: os.path.ismount(f"/proc/{get_sandbox_pid(host)}/root{root}/{path}"))
            host.check(denied=[f"cat {path}"])

    def test_agent_authored_secret_is_exempt_until_user_write_or_next_turn(self, sandboxed, root, user_shell):
        create_files(root, {".env.example": "KEY="})
        host = sandboxed()
        with host.turn():
            host.sh("cp -p .env.example .env; mkdir -p t/.ssh; echo k > t/.ssh/id; echo k > k; mv k a.key")
            host.sh("touch b.key; sleep 0.3; echo k > b.key")
            host.new_session(root, "another")  # triggers a rescan
            host.check(works=["cat .env t/.ssh/id a.key b.key", "rm -r t b.key"])
            host.sh("sleep 600 > /dev/null 2>&1 &")
            time.sleep(1)  # until the agent is idle
            user_shell("echo KEY=real >> .env")
            wait_until(lambda: os.path.ismount(f"/proc/{get_sandbox_pid(host)}/root{root}/.env"))
            host.check(works=["cat a.key"], denied=["cat .env"])
        with host.turn():
            host.check(denied=["cat a.key"])

    def test_backup_of_hidden_file_is_never_attributed_to_agent(self, sandboxed, root):
        create_files(root, ".env", "a.key")
        host = sandboxed()
        with host.turn():
            # The agent writes them, so that they are certain to appear while it is active.
            host.sh("for name in .env.swp .env~ .a.key.swp own.key~; do echo k > $name; done")
            for name in (".env.swp", ".env~", ".a.key.swp"):
                wait_until(lambda name=name: host.outcome(f"cat {name}") == "denied")
            host.check(works=["cat own.key~"])

    def test_new_secret_is_masked_between_turns_and_before_prompt(self, sandboxed, root):
        host = sandboxed()
        create_files(root, ".env", "far/down/.env")
        wait_until(lambda: host.outcome("cat .env") == "denied")
        create_files(root, "farther/down/.env")
        with host.turn():
            host.check(denied=["cat far/down/.env", "cat farther/down/.env"])
        assert "`farther/down/.env`" in host.notices[0]

    @pytest.mark.parametrize("script", ["chmod 0 a", "ln -s a b.key", "ln -s a b.lock"])
    def test_rules_apply_to_process_inside_masked_directory(self, sandboxed, root, user_shell, script):
        create_files(root, "a/.env", "a/uv.lock", "a/other")
        as_user = ["unshare", "--map-user=1234", "--map-group=1234", *COMMAND]
        host = sandboxed("--protect", "*.lock", command=as_user)
        host.agent.run("os.chdir('a')")
        host.sh(f"cd ..; {script}")
        with host.turn():
            host.agent.run("os.chmod('/proc/self/cwd', 0o755)")
            host.check(works=["cat other"], denied=["cat .env"], read_only=["echo > uv.lock"])
            user_shell("echo > t; mv t a/.env")
            wait_until(lambda: host.outcome("cat .env") == "denied")
        with host.turn():
            host.check(works=[f"cat {root}/a/other"], denied=["cat .env", f"cat {root}/a/.env"])

    def test_masks_are_maintained_when_watches_are_exhausted(self, sandboxed, root, user_shell):
        create_files(root, *(f"{number}/" for number in range(900)))
        limit_script = 'echo 700 > /proc/sys/user/max_inotify_watches; exec "$@"'
        host = sandboxed(command=["unshare", "-Ur", "sh", "-ec", limit_script, "sh", *COMMAND])
        create_files(root, *(f"{number}/new/.env" for number in range(0, 900, 100)))
        with host.turn():
            assert host.sh("cat */new/.env 2>&1 | grep -c denied") == "9\n"
            user_shell("echo > t; mv t 800/new/.env")
            wait_until(lambda: host.outcome("cat 800/new/.env") == "denied")

    def test_directory_is_unpinned_after_secret_is_deleted(self, sandboxed, root):
        create_files(root, "a/.env")
        host = sandboxed()
        host.check(held=["mv a b"])
        (root / "a/.env").unlink()
        with host.turn():
            host.check(works=["mv a b"])

    def test_agent_is_stopped_if_rules_cannot_be_enforced(self, sandboxed, root, user_shell):
        create_files(root, ".env")
        host = sandboxed()
        host.editor.send_request("session/prompt", sessionId="s", prompt=[])
        host.agent.expect("session/prompt")
        with open(f"/proc/{(pid := host.editor.process.pid)}/task/{pid}/children") as children:
            mounter = next(
                child_pid
                for child_pid in children.read().split()
                if "mounter" in user_shell(f"cat /proc/{child_pid}/cmdline")
            )
        user_shell(f"kill -9 {mounter}; echo > t; mv t .env")
        assert "its rules could not be kept" in host.receive_non_update()["error"]["message"]


def test_inaccessible_workspace_ends_run_without_traceback(root, user_shell):
    user_shell("git init -q")
    as_user = ["unshare", "--map-user=1234", "--map-group=1234", *COMMAND]
    result = subprocess.run(
        [*as_user, "run", "--", "chmod", "0", "."], cwd=root, capture_output=True, text=True
    )
    assert root.stat().st_mode & 0o777 == 0
    root.chmod(0o755)
    assert "Traceback" not in result.stderr


class TestInternalFiles:
    def test_state_and_config_are_hidden_inside_workspace(self, sandboxed, home):
        host = sandboxed("--workspace", home, "--no-hide-secrets", "--hide", "!*")
        host.check(
            works=["echo > ~/a", "mkdir ~/.config/other"],
            denied=["ls ~/.local/state/acp-server", "echo > ~/.config/acp-server/config.toml"],
            held=["mv ~/.config ~/old", "mv ~/.local ~/old", "rmdir ~/.config/acp-server"],
        )
        assert (home / "a").exists()

    @pytest.mark.parametrize(
        "grant_options", ["--reads local", "--allow-read {home}/.config", "--allow-read {home}"]
    )
    def test_state_and_config_are_hidden_under_read_grants(self, sandboxed, home, grant_options):
        create_files(home, ".config/acp-server/config.toml", ".local/state/acp-server/kept", ".config/other")
        internal_paths = [home / ".config/acp-server/config.toml", home / ".local/state/acp-server/kept"]
        host = sandboxed(
            *grant_options.format(home=home).split(), arguments=[*internal_paths, home / ".local"]
        )
        with host.turn():
            for path in internal_paths:
                host.request_permission("read", path)
                assert host.outcome(f"cat {path}") in ("absent", "denied")
            host.check(works=["cat ~/.config/other"])

    def test_symlinked_config_is_masked_at_its_target(self, sandboxed, home, root):
        create_files(home, "code/app/acp/config.toml", ".config/acp-server -> ../code/app/acp")
        sandboxed().check(denied=["echo > acp/config.toml"], held=["mv acp old"])

    def test_sandbox_leaves_no_files_in_workspace_or_home(self, sandboxed, user_shell):
        user_shell("git init -q; rm -r .git/hooks; echo > .env")
        list_script = "git status --short --ignored; find ~ -path ~/.local -prune -o -type f -print | sort"
        before = user_shell(list_script)
        host = sandboxed("--profile", "qwen")
        assert user_shell(list_script) == before
        host.end()
        assert user_shell(list_script) == before
