"""Builds `Settings` from the command line and the config file."""

import argparse
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from acp_server.agent.profiles import PROFILES, find_profile
from acp_server.cli import COMMANDS
from acp_server.cli.config import OptionValues, UserConfig, load_config, merge_options
from acp_server.directories import contains_home, get_config_path
from acp_server.options import FILE, Mode, Option, SettingsError
from acp_server.settings import OPTIONS, Settings

CWD_DELETED_MESSAGE = "the current folder is gone; go to another, or enter it again if it is back"


class UsageError(Exception):
    """The command cannot start with the given arguments. The message is one line."""


class CommandParser(argparse.ArgumentParser):
    """Raises one-line usage errors, and disables abbreviations, which a new option could make ambiguous."""

    def __init__(self, prog: str, **kwargs: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, allow_abbrev=False, formatter_class=formatter, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class Invocation(NamedTuple):
    """A parsed command line."""

    settings: Settings
    command: list[str]  # the arguments after --
    option_values: OptionValues  # the options that were set, on the command line or in the config file
    arguments: argparse.Namespace  # includes the command-specific arguments


def split_command(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split `arguments` at `--` into the arguments of acp-server and the command to run."""
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    server_arguments, command = list(arguments[:separator_index]), list(arguments[separator_index + 1 :])
    if separator_index < len(arguments) and not command:
        raise UsageError("a command must follow --")
    # Argparse would parse this value as [].
    if any(argument.endswith("=--") for argument in server_arguments):
        raise UsageError("-- cannot be the value of an option")
    return server_arguments, command


def parse_invocation(parser: CommandParser, arguments: Sequence[str], mode: Mode) -> Invocation:
    """Add the options of `mode` to `parser`, and parse `arguments`.

    A positional argument named `workspace` extends the --workspace option.
    """
    server_arguments, command = split_command(arguments)
    for option in OPTIONS.values():
        if mode in option.modes:
            _add_option(parser, option, mode)
    parser.add_argument("--config", metavar="FILE", help="default: $XDG_CONFIG_HOME/acp-server/config.toml")
    parsed, unknown = parser.parse_known_args(server_arguments)
    while mode == "mcp" and unknown and not unknown[0].startswith("-"):  # directories after an option
        parsed.workspace.append(unknown.pop(0))
    if unknown:
        hint = "" if unknown[0].startswith("-") else "; an agent's command goes after --"
        if unknown[0] in COMMANDS and parser.prog == "acp-server":
            parser.error(f"{unknown[0]!r} goes first, before the options")
        parser.error(f"unknown argument {unknown[0]!r}{hint}")
    cli_values = {
        name: value for name, value in vars(parsed).items() if name in OPTIONS and value is not None
    }
    if cli_values.get("sandbox") and not command and mode != "run":
        parser.error("--sandbox needs an agent's command, after --")
    if mode in ("host", "run"):
        _get_working_directory()  # must exist, since the command starts there
    config = _read_config(parsed.config, cli_values.get("workspace") or [_get_working_directory()])
    sources = _SettingsSources(mode, command, config, cli_values)
    settings, option_values = sources.read(None)
    return Invocation(settings, command, option_values, parsed)


class _SettingsSources(NamedTuple):
    """The command line and the config file. Implements `ConfigSource` for the settings that it builds."""

    mode: Mode
    command: list[str]
    config: UserConfig
    cli_values: OptionValues
    active_directories: Sequence[str] = ()

    @property
    def path(self) -> str:
        return self.config.path

    def load_workspace_settings(self, directory: str, /) -> Settings:
        return self.read(directory)[0]

    def has_inactive_table(self, directory: str, /) -> bool:
        return bool(set(self.config.find_table_directories([directory])) - set(self.active_directories))

    def read(self, directory: str | None) -> tuple[Settings, OptionValues]:
        """Return the settings and option values for `directory`, or for the initial roots if it is None."""
        profile = self._resolve_profile(self._get_table_directories(directory, None))
        explicit_roots = self._get_value("workspace", profile, ())
        directories = self._get_table_directories(directory, profile)
        names = [name for name, option in OPTIONS.items() if self.mode in option.modes]
        option_values = merge_options(
            [self.config.get_option_values(profile, directories, names), self.cli_values]
        )
        # A host takes its roots from each session, and mcp from its client.
        uses_working_directory = not explicit_roots and self.mode not in ("host", "mcp")
        if uses_working_directory and contains_home(cwd := _get_working_directory()):
            raise UsageError(
                f"{cwd!r} contains your home directory; "
                f"change to a project directory, or pass --workspace {cwd!r}"
            )
        defaults = {
            "trusted": True,
            "workspace": [_get_working_directory()] if uses_working_directory else [],
        }
        settings = Settings.from_options(
            self.mode,
            defaults | {name: value for name, value in option_values.items() if value != []},
            config=self._replace(active_directories=directories),
        )
        _require_consistent(settings, self.mode)
        return settings, option_values

    def _get_value(self, name: str, profile: str | None, directories: Sequence[str]) -> Any:
        return merge_options(
            [self.config.get_option_values(profile, directories, [name]), self.cli_values]
        ).get(name)

    def _get_table_directories(self, directory: str | None, profile: str | None) -> list[str]:
        """Return the directories whose [workspace] tables apply."""
        if directory:
            return self.config.find_table_directories([directory])
        if self.mode == "serve":  # each workspace has its own agent, and gets its table when it is opened
            return []
        roots = self._get_value("workspace", profile, ()) or [_get_working_directory()]
        return self.config.find_table_directories(map(os.path.expanduser, roots))

    def _resolve_profile(self, directories: Sequence[str]) -> str | None:
        if not self.command:
            return None
        try:
            name = find_profile(self.command, self._get_value("profile", None, directories)).name
        except ValueError as error:
            raise UsageError(f"--profile: {error}") from None
        _reject_misspelled_profiles(self.config)
        return name


class _BooleanAction(argparse.Action):
    """Stores True for the first option string and False for the second."""

    def __call__(
        self, parser: object, namespace: object, values: object, option_string: str | None = None
    ) -> None:
        setattr(namespace, self.dest, option_string == self.option_strings[0])


def _add_option(parser: CommandParser, option: Option, mode: Mode) -> None:
    default = option.get_default(mode)
    default_text = {True: "on", False: "off"}[default] if type(default) is bool else default
    help_text = ("repeatable: " if option.is_repeatable else "") + option.help
    if default_text and "(default: " not in help_text:
        help_text += f" (default: {default_text})"
    if option.negated_name:
        names = f"--{option.name}", f"--{option.negated_name}"
        parser.add_argument(*names, dest=option.name, action=_BooleanAction, nargs=0, help=help_text)
        return
    parser.add_argument(
        f"--{option.name}",
        dest=option.name,
        metavar=option.value_type.metavar,
        type=option.value_type.type,
        action="append" if option.is_repeatable else "store",
        help=help_text,
    )


def _read_config(config_argument: str | None, roots: Sequence[str]) -> UserConfig:
    if config_argument is None:
        return load_config(get_config_path(), required=False)
    try:
        path = FILE.normalize(config_argument)
    except ValueError as error:
        raise UsageError(f"--config: {error}") from None
    # Check every prefix of the path, since a symlink in a workspace could be redirected to any file.
    prefixes = [path[:end] for end, character in enumerate(f"{path}/") if character == "/" and end]
    resolved_prefixes = [os.path.realpath(prefix) + "/" for prefix in prefixes]
    resolved_roots = {os.path.realpath(os.path.expanduser(root)) for root in roots}
    for root in resolved_roots - {"/", os.path.realpath(os.path.expanduser("~"))}:
        if any(resolved.startswith(f"{root}/") for resolved in resolved_prefixes):
            raise UsageError(f"--config: {path!r} is in the workspace, where an agent can write; move it out")
    return load_config(path, required=True)


def _reject_misspelled_profiles(config: UserConfig) -> None:
    """Reject a table name that resembles a profile's, since it would never apply.

    Any other name may be the program name of an unknown agent.
    """
    for name in config.profiles.keys() - PROFILES.keys():
        import difflib

        # Map a program name, such as claude-agent-acp, or a product name to its profile name.
        short_name = find_profile([name]).name.lower().removesuffix("-code").removesuffix("-cli")
        if close_matches := difflib.get_close_matches(short_name, PROFILES, 1, cutoff=0.8):
            raise UsageError(
                f"{config.path}: there is no profile {name!r}; the nearest is {close_matches[0]}"
            )


def _require_consistent(settings: Settings, mode: Mode) -> None:
    record, audit_log = settings.record, settings.audit_log
    if record and audit_log and os.path.realpath(record) == os.path.realpath(audit_log):
        raise SettingsError("--record would overwrite the audit log")
    if settings.outside_writes == "marked" and mode != "serve":
        raise SettingsError("--outside-writes marked is for `serve` alone; use never or approved")


def _get_working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise UsageError(CWD_DELETED_MESSAGE) from None
