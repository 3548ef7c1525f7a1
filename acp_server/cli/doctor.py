"""`acp-server doctor [OPTION...] [-- AGENT]`: start a real sandbox, and report the agent's access."""

import asyncio
import os
import shutil
import subprocess
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from acp_server.agent.process import AgentProcess
from acp_server.cli.arguments import CommandParser, parse_invocation
from acp_server.cli.startup import open_logs
from acp_server.printable import escape_unencodable_output, escape_unprintable
from acp_server.sandbox.errors import SandboxError
from acp_server.sandbox.network.allowlist_store import AllowlistStore, AllowlistStoreError
from acp_server.sandbox.plan import MountType, is_in_directory
from acp_server.settings import Settings

if TYPE_CHECKING:
    from acp_server.sandbox.lifecycle import Sandbox

# Runs instead of the agent, which is never started.
_STUB_COMMAND = ("/bin/sh", "-c", "read -r _; exit 0")
_MOUNT_SECTIONS = {
    "Read and write": (MountType.WRITE,),
    "Its own": (MountType.PRIVATE, MountType.OVERLAY),
    "Read only": (MountType.READ, MountType.SYMLINK),
    "Hidden": (MountType.HIDDEN,),
}


def main(arguments: Sequence[str]) -> int:
    description = "Try a sandbox here, and show what AGENT would get in it. AGENT is not run."
    parser = CommandParser(
        "acp-server doctor", usage="%(prog)s [OPTION...] [-- AGENT]", description=description
    )
    settings, command, *_ = parse_invocation(parser, arguments, "host")
    open_logs(settings)
    escape_unencodable_output()
    agent = AgentProcess(command or ["/bin/sh"], command_prefix=_STUB_COMMAND).start(
        settings.copy_with(sandbox=True)
    )
    report, failure = [], None
    if agent.confinement and agent.plugins:
        try:
            report = list(_generate_report(agent, agent.confinement.sandbox, settings, bool(command)))
        except SandboxError as error:
            failure = str(error)
    agent.close_stdin()
    agent_exit = asyncio.run(agent.wait())
    agent.close()
    if failure or agent_exit.code != 0:
        prefix = "" if command else "The sandbox does not work here. "  # AGENT may be mistyped
        print(_wrap_text(prefix + (failure or agent_exit.explanation)))
        return 1
    print("\n\n".join(report))
    return 0


def _generate_report(
    agent: AgentProcess, sandbox: Sandbox, settings: Settings, has_agent: bool
) -> Iterator[str]:
    sandbox.refresh()
    version = subprocess.run([sandbox.bwrap, "--version"], capture_output=True, text=True).stdout.strip()
    yield _wrap_text(f"The sandbox works, with {version} ({sandbox.bwrap}) on Linux {os.uname().release}.")
    if not has_agent:
        yield "To see what an agent would get here: acp-server doctor -- AGENT"
        return
    if not settings.sandbox:
        yield "But it is turned off, so the agent would get all that you have. With --sandbox:"
    yield _format_section(
        "The agent", [f"profile: {agent.profile.name}", f"private home: {sandbox.home.directory}/home"]
    )
    for title, kinds in _MOUNT_SECTIONS.items():
        yield _format_section(title, _format_mounts_by_reason(sandbox, kinds))
    yield _format_section(
        "Copied in from your home", _format_paths(filter(os.path.exists, sandbox.copied_files), sandbox)
    )
    yield _format_section(
        "Copied back when they change", _format_paths(sandbox.requirements.login_files, sandbox)
    )
    if links := _format_paths(sandbox.untrusted_symlinks, sandbox):
        yield _format_section("Links not followed, since an agent may have made them", links)
    yield "All else is absent. --allow-read PATH and --allow-write PATH add to it."
    yield _format_section("Variables passed", [", ".join(sorted(sandbox.environment))])
    withheld = ", ".join(sorted(os.environ.keys() - sandbox.environment.keys()))
    yield _format_section("Variables withheld", [withheld, "--env NAME passes one."] if withheld else [])
    yield _format_section("Network", _format_network_access(agent, sandbox, settings))


def _format_mounts_by_reason(sandbox: Sandbox, kinds: Sequence[MountType]) -> list[str]:
    paths: dict[str, list[str]] = {}
    for path, mount in sandbox.plan.items():
        if mount.kind in kinds and os.path.lexists(mount.source or path):
            paths.setdefault(mount.reason or "a link on the way", []).append(path)
    return [
        f"{reason}: {line}"
        for reason, reason_paths in paths.items()
        for line in _format_paths(reason_paths, sandbox)
    ]


def _format_network_access(agent: AgentProcess, sandbox: Sandbox, settings: Settings) -> list[str]:
    if not sandbox.has_private_network:
        return ["this machine's own, with no limit"]
    urls = agent.profile.get_base_urls(os.environ, sandbox.home.real_home, sandbox.grants.writable_paths)
    servers = [url.split("/")[2].rpartition("@")[2] for url in urls]
    hosts_by_source = {
        "its profile": agent.profile.hosts,
        "its settings": servers,
        "--allow-host": settings.allow_host,
        "acp-server allow": _list_allowed_hosts(sandbox.grants.roots),
    }
    default_action = "an editor asks you, and `run` refuses it" if settings.network == "ask" else "refused"
    lines = [f"from {source}: {', '.join(hosts)}" for source, hosts in hosts_by_source.items() if hosts]
    return [*lines, f"any other host: {default_action}"]


def _list_allowed_hosts(roots: Collection[str]) -> list[str]:
    try:
        return [
            str(entry.pattern)
            for entry in AllowlistStore().read_entries()
            if any(map(entry.is_applicable_in, roots))
        ]
    except AllowlistStoreError as error:
        return [f"none, since {error}"]


def _format_paths(paths: Iterable[str], sandbox: Sandbox) -> list[str]:
    home = sandbox.home.real_home
    names = [f"~{path.removeprefix(home)}" if is_in_directory(path, home) else path for path in sorted(paths)]
    return [", ".join(names)] if names else []


def _format_section(title: str, lines: Sequence[str]) -> str:
    return "\n".join([title, *(_wrap_text(line, "  ", "      ") for line in lines or ["nothing"])])


def _wrap_text(text: str, initial_indent: str = "", subsequent_indent: str = "") -> str:
    width = shutil.get_terminal_size().columns
    return textwrap.fill(
        escape_unprintable(text),
        width,
        initial_indent=initial_indent,
        subsequent_indent=subsequent_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
