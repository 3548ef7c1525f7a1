"""Parser for git's config files (see git-config). Keys are normalized as by `git config --list`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from acp_server.fs.errors import FsError, quote
from acp_server.fs.git.files import read_config
from acp_server.fs.git.versions import FileVersions

Setting = tuple[str, str]

_CONFIG_ITEM = re.compile(
    r"""
    [\#;] [^\n]*
    | \[ (?P<section> [\w.-]* ) (?: [ \t\r]+ "(?P<subsection> (?>(?:\\.|[^"\\\n])*) )" )? \]
    | (?P<name>[\w-]++) [ \t]*+
      (?: = (?>(?:[ \t\r]|\\\n|"")*)
          (?P<value> (?> (?: "(?>(?:\\.|[^"\\\n])*)" | \\.? | [^"\\\n\#;] )* ) ) )?
    """,
    re.DOTALL | re.VERBOSE,
)
_QUOTING = re.compile(r'\\(.?)|"', re.DOTALL)
_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}
_INCLUDE = re.compile(r"include(if\..*)?\.path", re.DOTALL)
_MAX_FILES = 1000
_MAX_INCLUDE_DEPTH = 10  # git's own limit


class GitConfig:
    """The settings of the config `files` and their includes, followed by `overrides`."""

    def __init__(
        self, files: Iterable[str], versions: FileVersions, overrides: Iterable[Setting] = ()
    ) -> None:
        self.files: list[str] = []  # every file that git may read, including missing ones
        self.settings: list[Setting] = []  # in order, regardless of includeIf conditions
        self.values: dict[str, str] = {}  # the last value of each key, excluding includeIf files
        self._versions = versions
        for file in files:
            self._read_file(file, (), is_unconditional=True)
        self._add_settings(overrides, "/", (), is_unconditional=True)

    def _read_file(self, file: str, include_stack: tuple[str, ...], is_unconditional: bool) -> None:
        if len(self.files) >= _MAX_FILES:
            cause = f"Git's {quote(self.files[0])} includes over {_MAX_FILES} files"
            raise FsError("io_error", cause, "Ask the user to shorten it.")
        self.files.append(file)
        if self._versions.record_path(file) and len(include_stack) <= _MAX_INCLUDE_DEPTH:
            settings = parse_settings(read_config(file))
            self._add_settings(settings, os.path.dirname(file), (*include_stack, file), is_unconditional)

    def _add_settings(
        self,
        settings: Iterable[Setting],
        directory: str,
        include_stack: tuple[str, ...],
        is_unconditional: bool,
    ) -> None:
        for key, value in settings:
            self.settings.append((key, value))
            if is_unconditional:
                self.values[key] = value
            if value and (include := _INCLUDE.fullmatch(key)):
                file = os.path.join(directory, expand_config_path(value))
                if file not in include_stack:
                    self._read_file(file, include_stack, is_unconditional and not include[1])


def load_user_config(versions: FileVersions) -> GitConfig:
    """Load the system, global and environment settings, which apply to all of the user's repositories."""
    files = [f"{get_config_home()}/git/config", os.path.expanduser("~/.gitconfig")]
    if "GIT_CONFIG_GLOBAL" in os.environ:
        files = [os.environ["GIT_CONFIG_GLOBAL"]]
    if not is_true(os.environ.get("GIT_CONFIG_NOSYSTEM", "")):
        files.insert(0, os.environ.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig"))
    return GitConfig(
        map(os.path.abspath, filter(None, files)), versions, overrides=_read_environment_settings()
    )


def _read_environment_settings() -> Iterator[Setting]:
    count = os.environ.get("GIT_CONFIG_COUNT", "").strip()
    for index in range(min(int(count), len(os.environ)) if count.isdecimal() else 0):
        section, _, rest = os.environ.get(f"GIT_CONFIG_KEY_{index}", "").partition(".")
        subsection, dot, name = rest.rpartition(".")
        value = os.environ.get(f"GIT_CONFIG_VALUE_{index}", "")
        yield f"{section.lower()}.{subsection}{dot}{name.lower()}", value


def make_config_variables(settings: Sequence[Setting], env: Mapping[str, str]) -> dict[str, str]:
    """Return the GIT_CONFIG_* variables that append `settings` to those already defined in `env`."""
    first_index = int(count) if (count := env.get("GIT_CONFIG_COUNT", "")).isdecimal() else 0
    variables = {"GIT_CONFIG_COUNT": str(first_index + len(settings))}
    for index, (key, value) in enumerate(settings, first_index):
        variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return variables


def get_config_home() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")


def get_excludes_path(values: dict[str, str], work_tree: str) -> str:
    return os.path.join(
        work_tree, expand_config_path(values.get("core.excludesfile", f"{get_config_home()}/git/ignore"))
    )


def expand_config_path(value: str) -> str:
    return os.path.expanduser(value.removeprefix(":(optional)"))


def is_true(value: str) -> bool:
    return value.lower() not in ("", "false", "no", "off", "0")


def parse_settings(config: bytes) -> list[Setting]:
    """Return (key, value) pairs such as `("core.ignorecase", "true")`, in file order."""
    return [setting for _, _, setting in parse_items(decode_config(config)) if setting]


def decode_config(config: bytes) -> str:
    return config.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")


def parse_items(text: str) -> Iterator[tuple[re.Match[str], str, Setting | None]]:
    """Yield (match, section, setting or None) for each comment, section header and setting in `text`."""
    section = ""
    for item in _CONFIG_ITEM.finditer(text):
        setting = None
        if item["section"] is not None:
            section = item["section"].lower()
            if item["subsection"] is not None:
                section += "." + re.sub(r"\\(.)", r"\1", item["subsection"])
        elif item["name"]:
            value = "true" if item["value"] is None else _unquote_value(item["value"].rstrip(" \t\r"))
            # Git continues parsing after a NUL, but truncates the key or value at it.
            setting = f"{section}.{item['name'].lower()}".partition("\0")[0], value.partition("\0")[0]
        yield item, section, setting


def _unquote_value(value: str) -> str:
    return _QUOTING.sub(lambda match: _ESCAPES.get(match[1], match[1] or ""), value)
