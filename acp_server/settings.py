"""The declarations of all options, shared by the command line, the config file and transcripts.

This module is imported before the agent starts, so it imports `acp_server.fs` lazily.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

from acp_server.options import (
    CODEC,
    DIRECTORY,
    EXTRA_ROOT,
    FILE,
    HOST,
    PATTERN,
    SWITCH,
    Mode,
    Option,
    OptionSet,
    SettingsError,
    ValueType,
    build_choice_type,
    build_integer_type,
    build_regex_type,
    option,
)

if TYPE_CHECKING:
    from acp_server.fs import Audit, NewFileMode, PathRules, Workspace
    from acp_server.fs.roots import Root

_AGENT_MODES: tuple[Mode, ...] = ("endpoint", "host", "serve", "run")  # the endpoint ignores these
_ACP_MODES: tuple[Mode, ...] = ("endpoint", "host", "serve")
_FILE_MODES: tuple[Mode, ...] = (*_ACP_MODES, "mcp")
_STDIO_MODES: tuple[Mode, ...] = ("endpoint", "host")


class ConfigSource(Protocol):
    """The config file behind some `Settings`. It may have tables for workspaces that are opened later."""

    @property
    def path(self) -> str: ...

    def load_workspace_settings(self, directory: str) -> Settings: ...

    def has_inactive_table(self, directory: str) -> bool:
        """Whether a [workspace] table matches `directory` but is not in effect."""


class Settings(OptionSet):
    """The configuration of one run. Unlike the command line, it denies writes unless `trusted=True`."""

    # Path access.
    workspaces: Sequence[str] = option(
        "workspace",
        DIRECTORY,
        "a root (default: the current folder, or the folders of the editor's sessions)",
        (),
        in_transcripts=True,
    )
    allow_read: Sequence[Root] = option(
        "allow-read", EXTRA_ROOT, "also let the agent read this", (), in_transcripts=True
    )
    allow_write: Sequence[Root] = option(
        "allow-write", EXTRA_ROOT, "also let the agent read and write this", (), in_transcripts=True
    )
    trusted: bool | None = option(
        "trusted",
        SWITCH,
        "whether the agent may write at all (default: on)",
        negated_flag="untrusted",
        in_transcripts=True,
    )
    protect: Sequence[str] = option(
        "protect",
        PATTERN,
        "refuse writes to these paths (gitignore syntax; !PATTERN lifts)",
        (),
        in_transcripts=True,
    )
    hide: Sequence[str] = option(
        "hide",
        PATTERN,
        "refuse reads and writes of these paths, and leave them out of lists",
        (),
        in_transcripts=True,
    )
    hide_secrets: bool = option(
        "hide-secrets",
        SWITCH,
        "hide .env files, private keys and credential files",
        True,
        in_transcripts=True,
    )

    # File requests.
    encoding: str | None = option(
        "encoding",
        CODEC,
        "the codec of files that have no BOM and are not UTF-8",
        modes=_FILE_MODES,
        in_transcripts=True,
    )
    max_read_bytes: int | None = option(
        "max-read-bytes",
        build_integer_type("N", 1),
        "the most that one read returns (default: 256 KiB; for a host, 5 MiB)",
        host=5 * 1024 * 1024,  # agents read a file whole to edit it
        modes=_FILE_MODES,
        in_transcripts=True,
    )
    new_file_mode: NewFileMode = option(
        "new-file-mode",
        build_choice_type("owner", "system"),
        "0600 files and 0700 folders, or the umask's",
        "owner",
        modes=_FILE_MODES,
        in_transcripts=True,
    )
    reads: Literal["delegated", "local"] | None = option(
        "reads",
        build_choice_type("delegated", "local"),
        "local tells the agent to read from disk by itself",
        "delegated",
        serve="local",
        modes=_ACP_MODES,
        in_transcripts=True,
    )
    files: Literal["auto", "disk"] = option(
        "files",
        build_choice_type("auto", "disk"),
        "auto works in the editor's buffers, if it offers them",
        "auto",
        modes=_STDIO_MODES,
        in_transcripts=True,
    )
    outside_writes: Literal["never", "approved", "marked"] | None = option(
        "outside-writes",
        build_choice_type("never", "approved", "marked"),
        "when a write may leave the roots; marked is for `serve` alone",
        "never",
        serve="approved",
        modes=_ACP_MODES,
        in_transcripts=True,
    )

    # The agent process.
    sandbox: bool = option(
        "sandbox", SWITCH, "have the system confine the agent", True, modes=_AGENT_MODES, in_transcripts=True
    )
    profile: str | None = option(
        "profile",
        ValueType(str, "NAME"),
        "which agent this is (default: told from its command)",
        modes=_AGENT_MODES,
    )
    env: Sequence[str] = option(
        "env",
        build_regex_type("NAME", r"[^=\s\0]+", "the name of a variable"),
        "also pass this variable into the sandbox",
        (),
        modes=_AGENT_MODES,
    )
    network: Literal["ask", "listed", "open"] = option(
        "network",
        build_choice_type("ask", "listed", "open"),
        "what happens to a host that is not listed",
        "ask",
        modes=_AGENT_MODES,
    )
    allow_host: Sequence[str] = option(
        "allow-host", HOST, "let the agent reach this host", (), modes=_AGENT_MODES
    )
    publish: Sequence[int] = option(
        "publish",
        build_integer_type("PORT", 1, 65535),
        "open this port of the sandbox on your loopback",
        (),
        modes=_AGENT_MODES,
    )

    # History and logs.
    history: bool = option(
        "history",
        SWITCH,
        "record each turn, so that it can be undone",
        True,
        modes=_AGENT_MODES,
        in_transcripts=True,
    )
    audit_log: str | None = option("audit-log", FILE, "append a JSON line for every operation")
    record: str | None = option("record", FILE, "write a transcript for `replay`", modes=_STDIO_MODES)

    # For embedders: base rules that the options extend, and an `Audit` to use instead of `audit_log`.
    rules: PathRules | None = None
    audit: Audit | None = None

    config: ConfigSource | None = None  # None in the library, which reads no config file

    def _validate_combination(self) -> None:
        if self.sandbox and self.outside_writes == "marked":
            raise SettingsError(
                "--outside-writes marked would let the agent escape the sandbox, so it requires --no-sandbox"
            )
        if self.audit and self.audit_log:
            raise SettingsError("audit and audit_log are mutually exclusive")

    def copy_with(self, **values: Any) -> Settings:
        """Return a copy with the fields in `values` replaced. Only the new values are validated."""
        copy = object.__new__(type(self))
        vars(copy).update({field: getattr(self, field) for field in self._defaults})
        copy._set_values(values)
        return self._share_audit(copy)

    def apply_mode_defaults(self, mode: Mode) -> Settings:
        """Return a copy in which unset options have the defaults of `mode`."""
        unset_options = [declared for declared in self.options if getattr(self, declared.field) is None]
        return self.copy_with(**{declared.field: declared.get_default(mode) for declared in unset_options})

    def get_workspace_settings(self, directory: str) -> Settings:
        """Return the settings for the workspace at `directory`, including its config file table."""
        return self._share_audit(self.config.load_workspace_settings(directory)) if self.config else self

    def _share_audit(self, other: Settings) -> Settings:
        if other.audit_log == self.audit_log:
            vars(other)["audit_trail"] = self.audit_trail
        return other

    @functools.cached_property
    def audit_trail(self) -> Audit:
        """Opens the log. Raises `OSError`."""
        from acp_server.fs import Audit

        return self.audit or Audit(self.audit_log)

    @functools.cached_property
    def path_rules(self) -> PathRules:
        import attrs

        from acp_server.fs import PathRules

        # `Audit` is slow to import.
        audit_path = self.audit_trail.path if self.audit or self.audit_log else None
        base_rules = self.rules or PathRules(hide_secrets=False)
        return attrs.evolve(
            base_rules,
            protect=(*base_rules.protect, *self.protect),
            hide=(*base_rules.hide, *self.hide),
            hide_secrets=base_rules.hide_secrets or self.hide_secrets,
            anchors=(*base_rules.anchors, *self.workspaces),
            own_files=(*base_rules.own_files, *filter(None, (audit_path, self.record))),
            private_paths=(*base_rules.private_paths, *([self.config.path] if self.config else [])),
        )

    def open_workspace(self, *roots: str) -> Workspace:
        from acp_server.fs import MAX_READ_BYTES, Workspace

        return Workspace(
            *roots,
            trusted=self.trusted,
            allow_read=self.allow_read,
            allow_write=self.allow_write,
            rules=self.path_rules,
            encoding=self.encoding,
            max_read_bytes=self.max_read_bytes or MAX_READ_BYTES,
            new_file_mode=self.new_file_mode,
            audit=self.audit_trail,
        )

    def get_fs_capabilities(self) -> dict[str, bool]:
        """The `fs` capabilities advertised to the agent in every mode."""
        return {"readTextFile": self.reads != "local", "writeTextFile": True}


class HttpSettings(OptionSet):
    """The listen address and access control of `acp-server serve`."""

    hostname: str = option(
        "hostname", ValueType(str, "HOST"), "the address to listen on", "127.0.0.1", modes=("serve",)
    )
    port: int = option(
        "port", build_integer_type("PORT", 0, 65535), "the port; 0 takes a free one", 4170, modes=("serve",)
    )
    token: str | None = option(
        "token",
        ValueType(str, "TOKEN"),
        "what clients must send (default: $ACP_SERVER_TOKEN, or one that is made and printed)",
        modes=("serve",),
    )
    auth: bool = option(
        "auth", SWITCH, "ask for the token; --no-auth is for loopback only", True, modes=("serve",)
    )
    allow_origin: Sequence[str] = option(
        "allow-origin", ValueType(str, "ORIGIN"), "let a web origin call", (), modes=("serve",)
    )


OPTIONS = {declared.name: declared for cls in (Settings, HttpSettings) for declared in cls.options}
_OPTIONS_BY_ANY_NAME = OPTIONS | {
    declared.negated_name: declared for declared in OPTIONS.values() if declared.negated_name
}


def read_option(name: str, value: Any) -> tuple[Option, Any]:
    """Resolve `name` and `value` from a file. For example, `untrusted = true` means `trusted = false`."""
    name = name.replace("_", "-")
    if (declared := _OPTIONS_BY_ANY_NAME.get(name)) is None:
        import difflib

        [nearest] = difflib.get_close_matches(name, _OPTIONS_BY_ANY_NAME, 1, cutoff=0)
        raise SettingsError(f"is not an option; the nearest is {nearest}")
    declared.validate_type(value)
    return declared, not value if name == declared.negated_name else value
