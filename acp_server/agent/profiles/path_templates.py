"""Templates for an agent's paths, resolved against a home directory and an environment."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple


class PathTemplate(NamedTuple):
    """A path under the home directory. An environment variable can override it or any of its ancestors."""

    parent: PathTemplate | None = None
    name: str = ""
    variable: str = ""

    def __truediv__(self, name: str) -> PathTemplate:
        return PathTemplate(self, name)

    def override_with(self, variable: str) -> PathTemplate:
        return PathTemplate(self, variable=variable)

    def resolve(self, env: Mapping[str, str], home: str) -> str:
        if override := env.get(self.variable):
            return os.path.abspath(home + override[1:] if override.startswith("~/") else override)
        return (
            os.path.normpath(os.path.join(self.parent.resolve(env, home), self.name)) if self.parent else home
        )

    @property
    def variables(self) -> set[str]:
        """The environment variables that can override this path."""
        return {self.variable, *(self.parent.variables if self.parent else ())} - {""}


class FilePattern(NamedTuple):
    """The files under `directory` whose relative paths match the regex `pattern`."""

    directory: PathTemplate
    pattern: str = ".+"

    def contains_path(self, resolved_path: str) -> bool:
        directory = os.path.realpath(self.directory.resolve(os.environ, os.path.expanduser("~")))
        return bool(re.fullmatch(f"{re.escape(directory)}/(?:{self.pattern})", resolved_path))


HOME = PathTemplate()
CACHE = (HOME / ".cache").override_with("XDG_CACHE_HOME")
CONFIG = (HOME / ".config").override_with("XDG_CONFIG_HOME")
DATA = (HOME / ".local/share").override_with("XDG_DATA_HOME")
STATE = (HOME / ".local/state").override_with("XDG_STATE_HOME")
COMMON_SKILLS = HOME / ".agents"
TMP = PathTemplate(HOME, "/tmp")  # an absolute name replaces its parent's path
