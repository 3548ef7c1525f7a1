"""The sandboxed process, and the errors on systems that cannot create a sandbox."""

import asyncio
import errno
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from acp_server.agent.bridge import Bridge
from acp_server.agent.process import AgentProcess
from acp_server.fs import Audit
from acp_server.sandbox import bubblewrap
from acp_server.settings import Settings
from support.peers import COMMAND
from support.sandboxes import wait_until
from support.trees import create_files

SSH_INCLUDES = "/etc/ssh/ssh_config.d"


def wait_for_exit(agent):
    exit_status = asyncio.run(agent.wait())
    agent.close()
    return exit_status


def create_fake_bwrap(directory, script):
    create_files(directory, {"bwrap": f"#!/bin/sh\n{script}"})
    (directory / "bwrap").chmod(0o755)


class TestSandboxedProcess:
    def test_check_does_not_treat_other_failures_as_denials(self, sandboxed):
        host = sandboxed()
        for invalid_command in ("cta /etc/passwd", "cat --no-such-option", "./typo", "false", "if"):
            with pytest.raises(AssertionError):
                host.check(absent=[invalid_command])

    def test_agent_cannot_remove_mounts(self, sandboxed, root):
        create_files(root, ".env")
        host = sandboxed()
        host.check(
            works=["grep -q '^CapBnd:.0*$' /proc/self/status", "grep -q '^NoNewPrivs:.1' /proc/self/status"],
            denied=["mknod disk b 7 0", "ls /dev/.mounts"],
            read_only=["chmod 700 /dev/.mounts"],
        )
        assert "No space left" in host.outcome("unshare -Um true")
        for script in (
            "echo 9 > /proc/sys/user/max_user_namespaces",
            "chmod 666 /dev/null",
            "ls /dev/.mounts/0",
        ):
            assert host.outcome(script) in ("denied", "read_only")
        host.attempt("umount .env")
        host.check(denied=["cat .env"])

    def test_host_processes_and_descriptors_are_inaccessible(self, sandboxed, root):
        host = sandboxed("--audit-log", "audit")
        assert host.agent.run("result = sorted(filter(str.isdigit, os.listdir('/proc')))") == ["1", "2"]
        fd_targets = host.agent.run(
            "result = [os.readlink(entry.path) for entry in os.scandir('/proc/self/fd')][:-1]"
        )
        # The standard streams and the socket to the test. The omitted descriptor belongs to scandir.
        assert [name.partition(":")[0] for name in fd_targets] == ["pipe", "pipe", "pipe", "socket"]
        assert not [name for name in host.attempt("readlink /proc/1/fd/*")[1].split() if name.startswith("/")]

    @pytest.mark.skipif(not shutil.which("keyctl"), reason="needs keyutils")
    def test_kernel_keyring_is_inaccessible(self, root):
        keyctl_script = (
            'keyctl print "$0"; keyctl request user token; keyctl add user planted text @s; echo ran'
        )

        def run_with_option(option):
            script = (
                f'key=$(keyctl add user token hush @s) && exec "$@" sh -c {shlex.quote(keyctl_script)} "$key"'
            )
            command = ["keyctl", "session", "-", "sh", "-c", script, "sh", *COMMAND, "run", option, "--"]
            result = subprocess.run(
                command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, text=True
            )
            return result.stdout.split(), result.stderr.count("Function not implemented")

        (value, _found, _added, end), failures = run_with_option("--no-sandbox")
        assert (value, end, failures) == ("hush", "ran", 0)
        assert run_with_option("--sandbox") == (["ran"], 3)

    def test_vsock_and_io_uring_are_blocked(self, sandboxed):
        errors = sandboxed().agent.run(
            "import ctypes, socket; libc = ctypes.CDLL(None, use_errno=True);"
            "error = lambda status: ctypes.get_errno() if status < 0 else None;"
            "families = socket.AF_INET, socket.AF_UNIX, 40;"  # AF_VSOCK
            "result = [error(libc.socket(family, socket.SOCK_STREAM, 0)) for family in families];"
            "result.append(error(libc.syscall(425, 1, None)))"  # io_uring_setup
        )
        assert errors == [None, None, errno.ENOSYS, errno.ENOSYS]

    def test_later_host_mount_does_not_propagate(self, root, outside):
        agent = "echo > ready; read _ < go; ls disk > seen"
        script = f"""mount --make-rshared /; mkdir disk; mkfifo ready go
            {" ".join(COMMAND)} --sandbox --allow-write ready --allow-write go -- sh -c '{agent}' < ready.in &
            read _ < ready; mount --bind {outside} disk; ls disk; echo > go; exec 9>&-; wait"""
        script = "mkfifo ready.in; exec 9<> ready.in; " + script.replace("< ready.in", "< ready.in 9>&-")
        result = subprocess.run(
            ["unshare", "-Urm", "sh", "-c", script], cwd=root, capture_output=True, timeout=60
        )
        assert (result.stdout, (root / "seen").read_text()) == (b"secret.txt\n", "")

    def test_all_processes_exit_with_host(self, sandboxed, root):
        os.mkfifo(root / "pipe")
        host = sandboxed("--allow-write", root / "pipe")
        host.agent.run("""os.system("trap '' TERM; setsid sleep 600 > pipe &")""")
        with open(root / "pipe") as pipe:
            host.editor.process.kill()
            assert pipe.read() == ""

    def test_agent_gets_grace_period_and_exit_code_is_returned(self, root):
        settings = Settings(sandbox=True, trusted=True)
        script = "trap 'sleep 0.1; echo > finished; exit' TERM; echo; read _"
        agent = AgentProcess(["sh", "-c", script], cwd=str(root)).start(settings)
        os.read(agent.stdout, 1)
        agent.terminate()
        wait_for_exit(agent)
        assert (root / "finished").exists()
        assert wait_for_exit(AgentProcess(["sh", "-c", "exit 7"], cwd=str(root)).start(settings)).code == 7

    def test_embedder_gets_sandbox_and_protected_audit_log(self, root, outside):
        settings = Settings(sandbox=True, trusted=True, audit=Audit(root / "audit"))
        script = f"echo > ran; echo planted > audit; echo > {outside}/a"

        async def embed():
            bridge = Bridge(AgentProcess(["sh", "-c", script], cwd=str(root)), settings)
            bridge.connect(lambda *_: None)
            await bridge.run()

        asyncio.run(embed())
        assert (root / "ran").exists() and (root / "audit").read_text() == "" and not (outside / "a").exists()
        unconfined = AgentProcess(["true"]).start(Settings(sandbox=False))
        with pytest.raises(ValueError, match="other settings"):
            Bridge(unconfined, settings)
        wait_for_exit(unconfined)

    @pytest.mark.requires_root
    @pytest.mark.skipif(not os.path.isdir(SSH_INCLUDES), reason="needs OpenSSH")
    def test_ssh_accepts_system_config_with_unmapped_owner(self, sandboxed, outside):
        create_files(outside, {"site.conf": "Port 2222\n"})
        os.chown(outside / "site.conf", 12345, 12345)
        script = f'mount --bind {outside} {SSH_INCLUDES}; exec "$@"'
        host = sandboxed(command=["unshare", "-m", "sh", "-ec", script, "sh", *COMMAND])
        assert "port 2222" in host.sh("ssh -G example.invalid")

    def test_sandbox_works_for_non_root_user(self, sandboxed, root, outside, user_shell):
        """Bubblewrap then creates two user namespaces, and the agent runs in the inner one."""
        create_files(root, ".env")
        host = sandboxed(command=["unshare", "--map-user=1234", "--map-group=1234", *COMMAND])
        host.new_session(outside, "second")
        user_shell("echo > t; mv t .env")
        wait_until(lambda: host.outcome("cat .env") == "denied")
        assert host.sh(f"id -u; echo > {outside}/a") == "1234\n" and (outside / "a").exists()
        assert "No space left" in host.outcome("unshare -U true")

    def test_restricted_directories_do_not_block_next_start(self, root, user_shell):
        user_shell("git init; mkdir .githooks; touch .githooks/pre-push; git config core.hooksPath .githooks")
        as_user = ["unshare", "--map-user=1234", "--map-group=1234", *COMMAND, "run", "--", "sh", "-ec"]
        for script in ("chmod -R a-w .githooks; chmod 0 ~", "touch ~/new"):
            result = subprocess.run([*as_user, script], cwd=root, input="", capture_output=True, text=True)
            assert result.returncode == 0, result.stderr

    def test_env_file_in_opt_is_hidden(self, sandboxed, outside):
        create_files(outside, "shop/.env", "shop/.env.example")
        # The interpreter or the checkout may be under /opt, so its entries stay mounted.
        script = f"""for entry in /opt/*/; do
                test -d "$entry" || continue
                mkdir -p "{outside}/${{entry#/opt/}}"; mount --rbind "$entry" "{outside}/${{entry#/opt/}}"
            done
            mount --rbind {outside} /opt; exec "$@" """
        host = sandboxed(command=["unshare", "-Urm", "sh", "-ec", script, "sh", *COMMAND])
        host.check(works=["cat /opt/shop/.env.example"], denied=["cat /opt/shop/.env"])

    def test_sandbox_works_on_python_without_recent_syscalls(self, root):
        """Conda's builds lack these names, as did uv's older ones."""
        names = "pidfd_open pidfd_send_signal memfd_create copy_file_range getrandom AF_VSOCK"
        remove_statement = (
            f"[vars(module).pop(name, 0) for module in (os, signal, socket) for name in {names.split()}]"
        )
        program = f"import os, signal, socket; {remove_statement}; from acp_server.cli import main; main()"
        for arguments, expected_names in ((["run", "--", "touch", "new"], ["new"]), (["undo"], [])):
            subprocess.run([sys.executable, "-c", program, *arguments], cwd=root, input=b"", check=True)
            assert os.listdir(root) == expected_names

    def test_agent_writable_bwrap_is_skipped(self, sandboxed, root, outside, monkeypatch):
        create_fake_bwrap(root / "bin", f"echo > {outside}/ran")
        monkeypatch.setenv("PATH", f"bin:{root}/bin:{os.environ['PATH']}")
        sandboxed().sh("touch bin/bwrap")
        sandboxed(cwd=outside, session=outside).check(works=["true"])
        assert not (outside / "ran").exists()


class TestFailClosed:
    def test_start_fails_on_macos(self, root, monkeypatch):
        monkeypatch.setattr(sys, "platform", "darwin")
        exit_status = wait_for_exit(
            AgentProcess(["touch", "started"], cwd=str(root)).start(Settings(sandbox=True))
        )
        assert "needs Linux, and this is macOS" in exit_status.cause and "--no-sandbox" in exit_status.cause
        assert not (root / "started").exists()

    @pytest.mark.skipif(sys.platform != "linux", reason="the sandbox is for Linux")
    @pytest.mark.parametrize(
        ("bwrap_stderr", "remedy"),
        [
            (None, "apt install bubblewrap"),
            ("bwrap: Unknown option --perms", "0.6.1 or newer"),
            ("bwrap: a cause\nof two lines", r"a cause\nof two lines"),
        ],
    )
    def test_start_fails_without_working_bwrap(self, startup_error, root, outside, bwrap_stderr, remedy):
        if bwrap_stderr:
            create_fake_bwrap(outside, f"echo '{bwrap_stderr}' >&2; exit 1")
        message = startup_error(env=os.environ | {"PATH": str(outside)})
        assert remedy in message and "--no-sandbox" in message and "\n" not in message
        assert not (root / "started").exists()

    @pytest.mark.parametrize(
        ("setup_script", "remedy"),
        [
            ("mount --bind /dev/null /proc/uptime", "systempaths=unconfined"),
            ("echo 0 > /proc/sys/user/max_user_namespaces", "user.max_user_namespaces"),
        ],
    )
    def test_start_fails_in_restricted_container(self, start, root, setup_script, remedy):
        container = ["unshare", "-Urm", "sh", "-ec", f'{setup_script}; exec "$@"', "sh", *COMMAND]
        editor = start("--sandbox", "--", "touch", "started", command=container)
        assert remedy in editor.call("initialize", protocolVersion=1)["error"]["message"]
        assert editor.finish() != 0 and not (root / "started").exists()

    @pytest.mark.parametrize(
        "bwrap_stderr",
        ["setting up uid map: Permission denied", "loopback: Failed RTM_NEWADDR: Operation not permitted"],
    )
    def test_apparmor_remedy_requires_enabled_restriction(self, bwrap_stderr):
        assert "apparmor_parser" in str(bubblewrap.parse_bwrap_error(f"bwrap: {bwrap_stderr}", True))
        assert "apparmor_parser" not in str(bubblewrap.parse_bwrap_error(f"bwrap: {bwrap_stderr}", False))

    def test_start_fails_for_missing_agent_or_writable_root(self, startup_error):
        assert "'no-such-agent' is not a program" in startup_error(command=["no-such-agent"])
        assert "confine nothing" in startup_error("--allow-write", "/")


class TestDoctor:
    def run_doctor(self, root, *arguments, **run_options):
        return subprocess.run(
            [*COMMAND, "doctor", *arguments], cwd=root, capture_output=True, text=True, **run_options
        )

    def test_reports_mounts_and_variables_without_running_agent(self, root, home):
        create_files(root, ".env", "\x1b[2J.key")
        create_files(home, {"bin/qwen": "#!/bin/sh\ntouch started"})
        (home / "bin/qwen").chmod(0o755)
        env = os.environ | {"OPENAI_API_KEY": "hush", "GITHUB_TOKEN": "hush"}
        result = self.run_doctor(root, "--hide-secrets", "--", home / "bin/qwen", env=env)
        assert result.returncode == 0 and not (root / "started").exists()
        sections = {part.partition("\n")[0]: part for part in result.stdout.split("\n\n")}
        assert "The sandbox works" in result.stdout and "profile: qwen" in result.stdout
        assert "a workspace: ~/code/app" in sections["Read and write"]
        assert "the agent's installation: ~/bin" in sections["Read only"]
        assert "~/code/app/.env" in sections["Hidden"]
        assert (
            "OPENAI_API_KEY" in sections["Variables passed"]
            and "GITHUB_TOKEN" in sections["Variables withheld"]
        )
        assert "hush" not in result.stdout and "\x1b" not in result.stdout

    def test_failure_reports_cause_and_remedy(self, root, outside):
        assert self.run_doctor(root).returncode == 0
        result = self.run_doctor(root, env=os.environ | {"PATH": str(outside)})
        assert result.returncode == 1 and "apt install bubblewrap" in result.stdout

    def test_unknown_program_is_not_reported_as_sandbox_failure(self, root):
        result = self.run_doctor(root, "--", "qwne")
        assert result.returncode == 1 and "'qwne' is not a program" in result.stdout
        assert "sandbox" not in result.stdout
