"""Outside its workspace, the agent sees only the paths that it needs."""

import os
import select
import socket
import sys
import tempfile

import pytest

from support.sandboxes import wait_until
from support.trees import create_files

SHEBANG = "#!/bin/sh\n"


def create_programs(directory, **scripts):
    create_files(directory, {name: SHEBANG + script for name, script in scripts.items()})
    for name in scripts:
        (directory / name).chmod(0o755)


def build_connect_command(path):
    return f"{sys.executable} -I -S -c \"import socket; socket.socket(socket.AF_UNIX).connect('{path}')\""


@pytest.fixture
def short_directory():
    """A directory for Unix sockets, whose path length is limited."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        yield os.path.realpath(directory)


def test_ungranted_paths_are_absent(sandboxed, home, outside):
    create_files(
        home, ".ssh/id_ed25519", ".bash_history", ".codex/auth.json", "code/other/a", "Documents/tax"
    )
    sandboxed().check(
        works=["echo > a", "mkdir -p b/c", "cat /etc/passwd", "ls /usr/bin", "mktemp", "echo > /dev/null"],
        absent=[
            *("cat ~/.ssh/id_ed25519", "cat ~/.bash_history", "cat ~/.codex/auth.json", "ls ../other"),
            *("ls ~/Documents", f"ls {outside}", "ls /run/user", "ls /mnt", "ls /var/log"),
        ],
        read_only=["touch /usr/a", "touch /etc/a", "mkdir /elsewhere"],
    )


def test_writes_to_home_stay_private_and_are_reported(sandboxed, home):
    create_files(home, {".bashrc": "mine\n"})
    host = sandboxed()
    with host.turn():
        host.sh("echo planted >> ~/.bashrc; echo text > ~/report.md; mkdir ~/.tool; echo a > ~/.tool/state")
    assert (home / ".bashrc").read_text() == "mine\n" and not (home / "report.md").exists()
    (notice,) = host.notices
    assert "wrote `~/.bashrc`, `~/report.md` in its private home" in notice
    with open(notice.split("`")[-2] + "/report.md") as report_file:
        assert report_file.read() == "text\n"


def test_tmp_directory_is_private(sandboxed):
    with tempfile.NamedTemporaryFile(dir="/tmp") as host_file:
        sandbox_path = sandboxed().sh(f"test ! -e {host_file.name}; mktemp").strip()
    assert sandbox_path.startswith("/tmp/") and not os.path.exists(sandbox_path)


def test_toolchains_are_executable_and_read_only(sandboxed, home, monkeypatch):
    create_files(
        home, "kit/lib/data", "kit/notes", ".nvm/nvm.sh", ".cargo/credentials.toml", ".local/share/mail/a"
    )
    create_programs(
        home, **{"kit/bin/tool": 'cat "$(dirname "$0")/../lib/data"', ".cargo/bin/cargo": "", "far/bin/x": ""}
    )
    create_files(home, ".local/bin/linked -> ../../far/bin/x", "kit/bin/.env", ".config/mise/config.toml")
    create_files(home, ".config/mise/.env")
    monkeypatch.setenv("PATH", f"{home}/kit/bin:{home}/.local/bin:{home}:{os.environ['PATH']}")
    sandboxed().check(
        works=["tool", "linked", "~/.cargo/bin/cargo", "cat ~/.nvm/nvm.sh ~/.config/mise/config.toml"],
        read_only=["echo >> ~/kit/bin/tool", "touch ~/.cargo/bin/new", "touch ~/.nvm/a"],
        absent=["cat ~/kit/notes", "cat ~/.cargo/credentials.toml", "ls ~/.local/share/mail"],
        denied=["cat ~/kit/bin/.env", "cat ~/.config/mise/.env"],
    )


@pytest.mark.parametrize("marker", ["pyvenv.cfg", "conda-meta/", "release", "bin/m2.conf", "pkg/tool/"])
def test_recognized_installation_on_path_is_fully_exposed(sandboxed, home, monkeypatch, marker):
    create_files(home, f"known/{marker}", "known/bin/a", "known/boot/data", "other/bin/b", "other/boot/data")
    monkeypatch.setenv("PATH", f"{home}/known/bin:{home}/other/bin:{os.environ['PATH']}")
    sandboxed().check(works=["cat ~/known/boot/data"], absent=["cat ~/other/boot/data"])


def test_homebrew_program_finds_libraries_of_other_package(sandboxed, home, monkeypatch):
    create_programs(
        home, **{"brew/Cellar/tool/1/bin/tool": "cat ~/brew/opt/ssl/lib/data ~/brew/etc/ssl/cert"}
    )
    create_files(home, "brew/bin/tool -> ../Cellar/tool/1/bin/tool", "brew/opt/ssl -> ../Cellar/ssl/3")
    create_files(home, "brew/Cellar/ssl/3/lib/data", "brew/etc/ssl/cert", "brew/var/database")
    monkeypatch.setenv("PATH", f"{home}/brew/bin:{os.environ['PATH']}")
    sandboxed().check(works=["tool"], absent=["cat ~/brew/var/database"])


def test_paths_in_agent_and_mcp_command_lines_are_readable(sandboxed, home, root):
    create_files(home, "prompts/a.md", "prompts/b.md", "c.json", "server/package.json", "server/dist/main.js")
    create_files(home, "server/lib.js", "server/.env", "node_modules/dependency/index.js")
    create_programs(home, **{"node_modules/tool/cli": ""})
    host = sandboxed(session=None, arguments=[home / "prompts/a.md", f"--settings={home}/c.json", home])
    host.check(works=["cat ~/prompts/a.md ~/c.json"], absent=["cat ~/prompts/b.md", "ls ~/server"])
    servers = [
        {"name": "a", "command": "sh", "args": [f"{home}/server/dist/main.js", 7], "env": []},
        {"name": "b", "command": f"{home}/node_modules/tool/cli", "args": [], "env": []},
        {"name": "c", "type": "http", "url": "http://localhost"},
    ]
    host.relay("session/new", {"sessionId": "s"}, cwd=str(root), mcpServers=servers)
    host.check(
        works=["cat ~/server/lib.js", "~/node_modules/tool/cli", "cat ~/node_modules/dependency/index.js"],
        denied=["cat ~/server/.env"],
        read_only=["touch ~/server/new"],
    )


def test_agent_in_virtual_environment_finds_its_packages(start, home, root, user_shell):
    create_files(home, {"source/greeting.py": "TEXT = 'hello'"})
    user_shell(f"{sys.executable} -m venv --without-pip ~/tools/agent")
    user_shell("cd ~/tools/agent/lib/*/site-packages; echo ~/source > a.pth")
    agent = home / "tools/agent/bin/agent"
    agent.write_text(f"#!{agent.parent}/python\nimport greeting; open('out', 'w').write(greeting.TEXT)")
    agent.chmod(0o755)
    create_files(home, f"links/agent -> {agent}")
    editor = start("--sandbox", "--", home / "links/agent")
    editor.call("initialize", protocolVersion=1)
    assert (root / "out").read_text() == "hello"


def test_symlinked_dotfiles_are_readable(sandboxed, home):
    create_files(
        home, {"dotfiles/git": "[user]\nname = Linked\n", "dotfiles/config/mise/config.toml": "a = 1"}
    )
    create_files(home, "dotfiles/diary", ".gitconfig -> dotfiles/git", ".config -> dotfiles/config")
    host = sandboxed()
    assert host.sh("git config user.name; cat ~/.config/mise/config.toml") == 'Linked\n"a" = 1\n'
    host.check(works=["mkdir ~/.config/tool"], absent=["cat ~/dotfiles/diary"])


def test_symlinked_home_works_under_both_paths(sandboxed, home, outside, monkeypatch):
    create_files(outside, f"home -> {home}")
    create_files(home, {"state/settings.json": "mine"})
    monkeypatch.setenv("HOME", f"{outside}/home")
    monkeypatch.setenv("XDG_CACHE_HOME", f"{outside}/home/.cache")
    monkeypatch.setenv("QWEN_HOME", f"{outside}/home/state")
    host = sandboxed("--profile", "qwen", session=outside / "home/code/app")
    host.check(
        works=["echo > ~/code/app/a", "mkdir -p $XDG_CACHE_HOME/a", "grep mine $QWEN_HOME/settings.json"]
    )


def test_agent_symlink_exposes_nothing_in_later_run(sandboxed, startup_error, home, root, monkeypatch):
    create_files(home, "private/a", "shown/a", "code/other/", "code/app/persons -> ../../shown")
    first = sandboxed()
    first.sh("ln -s ~/private bin; ln -s ~/private/a named; ln -s ~/private given")
    first.end()
    monkeypatch.setenv("PATH", f"{root}/bin:{os.environ['PATH']}")
    other = home / "code/other"
    second = sandboxed(cwd=other, session=other, arguments=[root / "named", root / "persons"])
    second.check(works=[f"cat {root}/persons/a"], absent=["cat ~/private/a", f"cat {root}/named"])
    assert "a link that an agent may have made" in second.get_session_error(root / "given")
    assert "a link that an agent may have made" in startup_error("--allow-read", root / "given")


def test_package_caches_are_persistent_overlays(sandboxed, home, outside, monkeypatch):
    create_files(home, {".cargo/registry/old": "theirs"})
    monkeypatch.setenv("XDG_CACHE_HOME", str(outside))
    first = sandboxed()
    first.sh("mkdir -p ~/.npm $XDG_CACHE_HOME/pip; echo a > ~/.npm/a; echo b > $XDG_CACHE_HOME/pip/b")
    if first.outcome("cat ~/.cargo/registry/old") == "absent":
        pytest.skip("this file system cannot keep an overlay")
    first.sh("echo c >> ~/.cargo/registry/old")
    assert sandboxed().sh("cat ~/.cargo/registry/old") == "theirs"  # concurrent runs have separate layers
    first.end()
    assert sandboxed().sh("cat ~/.npm/a $XDG_CACHE_HOME/pip/b ~/.cargo/registry/old") == "a\nb\ntheirsc\n"
    assert (home / ".cargo/registry/old").read_text() == "theirs"
    assert not (home / ".npm").exists() and os.listdir(outside) == ["secret.txt"]


def test_pnpm_uses_same_store_path_as_on_host(sandboxed, home, outside, monkeypatch):
    script = "mkdir -p $pnpm_config_store_dir/new; echo $pnpm_config_store_dir"
    assert sandboxed().sh(script) == f"{home}/.local/share/pnpm/store\n"
    monkeypatch.setenv("PNPM_CONFIG_STORE_DIR", str(outside))
    assert sandboxed().sh(script) == f"{outside}\n"
    assert not (outside / "new").exists()


def test_uv_tools_directory_is_writable_overlay(sandboxed, home):
    tools = home / ".local/share/uv/tools"
    create_programs(tools, **{"a/bin/a": ""})
    create_files(home, f".local/bin/a -> {tools}/a/bin/a", ".cargo/registry/old")
    host = sandboxed()
    if host.outcome("cat ~/.cargo/registry/old") == "absent":
        pytest.skip("this file system cannot keep an overlay")
    host.check(works=["~/.local/bin/a", f"echo > {tools}/.lock"])
    assert os.listdir(tools) == ["a"]


def test_environment_is_filtered_by_allowlist(sandboxed):
    passed = {
        "LANG": "C.UTF-8",
        "CARGO_BUILD_JOBS": "2",
        "OPENAI_API_KEY": "own",
        "ASKED": "a",
        "MY_TOKEN": "b",
    }
    withheld = {"AWS_SECRET_ACCESS_KEY": "x", "ANTHROPIC_API_KEY": "x", "CARGO_REGISTRY_TOKEN": "x"}
    withheld |= {"MAVEN_OPTS": "-Drepo.password=x", "SSH_AUTH_SOCK": "x", "ACP_SERVER_TOKEN": "x"}
    options = ["--profile", "codex", "--env", "ASKED", "--env", "MY_*", "--env", "ACP_SERVER_TOKEN"]
    host = sandboxed(*options, env=os.environ | passed | withheld)
    assert {name: host.agent.env.get(name) for name in passed | withheld} == passed | dict.fromkeys(withheld)
    environ_text = host.sh("cat /proc/[0-9]*/environ")
    assert "ASKED=a" in environ_text and not any(name in environ_text for name in withheld)


@pytest.mark.parametrize(("network", "expected"), [("listed", "true"), ("open", "")])
def test_npx_prefers_cache_when_network_is_restricted(start, home, root, network, expected):
    create_programs(home, **{"bin/npx": 'printf "$npm_config_prefer_offline" > seen'})
    start("--sandbox", "--network", network, "--", home / "bin/npx").call("initialize", protocolVersion=1)
    assert (root / "seen").read_text() == expected


@pytest.mark.parametrize(
    ("arguments", "added_option"),
    [("cached acp", "--offline "), ("--from cached a", "--offline "), ("new acp", "")],
)
def test_uvx_runs_cached_package_offline(start, home, root, arguments, added_option):
    create_programs(
        home, **{"bin/uvx": 'if [ "$4" = python ]; then test "$3" = cached; else echo "$*" > seen; fi'}
    )
    start("--sandbox", "--", home / "bin/uvx", *arguments.split()).call("initialize", protocolVersion=1)
    assert (root / "seen").read_text() == f"{added_option}{arguments}\n"


def test_file_socket_and_device_can_be_granted(sandboxed, home, short_directory):
    create_files(home, "notes/read", "notes/write", "notes/other")
    device = next(path for path in ("/dev/kmsg", "/dev/fuse", "/dev/ptmx") if os.path.exists(path))
    paths = [f"{short_directory}/{name}" for name in ("given", "other")]
    with (
        socket.create_server(paths[0], family=socket.AF_UNIX),
        socket.create_server(paths[1], family=socket.AF_UNIX),
    ):
        options = ["--allow-read", home / "notes/read", "--allow-write", home / "notes/write"]
        host = sandboxed(*options, "--allow-write", paths[0], "--allow-read", device)
        host.check(
            works=[
                "cat ~/notes/read",
                "echo new > ~/notes/write",
                build_connect_command(paths[0]),
                f"test -c {device}",
            ],
            read_only=["echo > ~/notes/read"],
            absent=["cat ~/notes/other", build_connect_command(paths[1])],
        )
    assert (home / "notes/write").read_text() == "new\n"
    create_files(home, {"saved": "by the editor"})
    (home / "saved").replace(home / "notes/read")
    wait_until(lambda: host.attempt("cat ~/notes/read")[1] == "by the editor")


def test_sockets_and_fifos_in_readable_directory_are_masked(sandboxed, short_directory):
    os.mkfifo(f"{short_directory}/pipe")
    with socket.create_server(f"{short_directory}/socket", family=socket.AF_UNIX):
        host = sandboxed(arguments=[short_directory])
        host.check(works=[f"ls {short_directory}"], denied=[f"echo 1<> {short_directory}/pipe"])
        assert host.attempt(build_connect_command(f"{short_directory}/socket"))[1].endswith(
            "Connection refused\n"
        )


def test_only_agent_sockets_and_fifos_work_in_workspace(sandboxed, root, monkeypatch):
    monkeypatch.chdir(root)
    os.mkfifo("pipe")
    socket.create_server("stale", family=socket.AF_UNIX).close()
    with socket.create_server("served", family=socket.AF_UNIX) as server_socket:
        host = sandboxed()
        with host.turn():
            host.sh("mkfifo own-pipe")
            host.agent.run(
                "import socket, sys; sys.kept = socket.create_server('own', family=socket.AF_UNIX)"
            )
        with host.turn():
            host.check(
                works=["echo 1<> own-pipe", build_connect_command("own"), "rm stale"],
                denied=["echo 1<> pipe"],
            )
            assert host.attempt(build_connect_command("served"))[1].endswith("Connection refused\n")
        assert not select.select([server_socket], [], [], 0)[0]  # acp-server did not connect either


class TestLocalReads:
    def test_user_files_are_readable_except_secrets(self, sandboxed, home):
        secrets = [".ssh/id", ".bash_history", ".codex/auth.json", ".mozilla/firefox/logins.json"]
        secrets += ["code/other/.env", ".config/gh/hosts.yml", "dotfiles/aws/credentials"]
        secrets += ["code/a/b/c/d/e/.env", ".config/tool/deep/a.pem", ".tool/a/b/.env"]
        create_files(
            home, *secrets, ".aws -> dotfiles/aws", "Documents/a", ".bashrc", ".config/tool/a", "code/other/a"
        )
        host = sandboxed("--reads", "local")
        host.check(
            works=[
                "cat ~/Documents/a ~/.bashrc ~/.config/tool/a ../other/a",
                "mkdir ~/.config/new",
                "echo > a",
            ],
            read_only=["echo >> ~/.bashrc", "rm ../other/a", "touch ~/Documents/b"],
        )
        assert {host.outcome(f"cat ~/{path}") for path in secrets} == {"absent", "denied"}
        assert not (home / ".config/new").exists()

    def test_paths_outside_home_require_explicit_grant(self, sandboxed, short_directory):
        with (
            open(f"{short_directory}/a", "w"),
            socket.create_server(f"{short_directory}/s", family=socket.AF_UNIX),
        ):
            sandboxed("--reads", "local").check(absent=[f"cat {short_directory}/a"])
            sandboxed("--allow-read", "/").check(
                works=[f"cat {short_directory}/a", f"test ! -S {short_directory}/s"], absent=["ls /run/user"]
            )

    def test_hide_patterns_and_negations_apply_in_home(self, sandboxed, home):
        create_files(home, "notes/diary", "notes/list", ".ssh/id", ".ssh/known_hosts")
        sandboxed("--reads", "local", "--hide", "~/notes/d*", "--hide", "!~/.ssh/known_hosts").check(
            works=["cat ~/notes/list ~/.ssh/known_hosts"], denied=["cat ~/notes/diary", "cat ~/.ssh/id"]
        )

    def test_placeholders_are_removed_before_next_run(self, sandboxed, home):
        create_files(home, "Documents/a", {"notes.txt": "a"})
        sandboxed("--reads", "local").end()
        sandboxed().check(absent=["ls ~/Documents", "cat ~/notes.txt"])
