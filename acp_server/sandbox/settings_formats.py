"""Rewrite a tool's settings file without credentials or comments. Each method handles one format."""

import io
import json
import re
from collections.abc import Callable
from typing import Any

from acp_server.sandbox.plan import is_in_directory
from acp_server.sandbox.redaction import has_credential, is_random_value, is_secret_setting, redact_value

# These refer to keys and sockets that the sandbox lacks, or contain only logins.
_OMITTED_NAME = re.compile(r"signing|servers|http-basic|client[-_]?cert|cert-?file", re.IGNORECASE)
_PROXY_NAME = re.compile(
    r"(?:^|[._-]|https?|^no)prox(?:y|ies)(?:$|_servers|host|port|user)|nonproxyhosts", re.IGNORECASE
)
# Outside the home directory, the sandbox cannot create these.
_OUTPUT_DIRECTORY_NAME = re.compile(
    r"(?:global-?)?(?:cache|store|target|build|logs|state)(?:[-_]?(?:dir|folder))?|localRepository"
    r"|GO(?:PATH|CACHE|MODCACHE|TMPDIR)|pkgs_dirs",
    re.IGNORECASE,
)
_CA_FILE_NAME = re.compile(r"cert|.*ca-?(?:file|info|_cert|filepath)|ssl_verify", re.IGNORECASE)
# The keys of these tables are names that the user chose, such as a registry called "keycloak".
_NAME_TABLE = re.compile(r"registries|source|repositories|(?:npm)?scopes|custom_\w*channels", re.IGNORECASE)
# The keys of these tables are names of packages or commands, such as "tiktoken".
_PACKAGE_TABLE = re.compile(
    r"(?:.*-)?(?:package|alias(?:es)?)|extra-build-.*|crates-io|tools|extensions|allowBuilds|overrides"
)
_MAX_YAML_ALIASES = 16  # nested aliases expand exponentially
_GRADLE_PROPERTY = re.compile(r"(?:org\.gradle|systemProp|kotlin|android)\.")
_LINE_BREAK = re.compile(r"\r\n?|\n")
_ASSIGNMENT = re.compile(r"""("[^"]*"|[^\s=]+)\s*=\s*(.*)|([a-z-]{1,40})""")
_YARN_ASSIGNMENT = re.compile(r"""("[^"]*"|\S+)\s+(.*)""")
_PROPERTY = re.compile(r"((?:\\.|[^\s=:\\])+)\s*[=:]?\s*(.*)")
_VALUE_BEFORE_COMMENT = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.*?(?=\s[#;]|$)""")


class CredentialError(Exception):
    """The file contains a credential, and its format does not allow removing it."""


class LimitError(ValueError):
    """The file is too expensive to filter. The message does not quote its content."""


class SettingsFilter:
    """Methods raise `ValueError` for invalid input. Parsers are imported on demand, for start-up time."""

    def __init__(self, home: str, *, keep_proxies: bool) -> None:
        self._home, self._keep_proxies = home, keep_proxies
        self.ca_files: list[str] = []  # the certificate bundles that the filtered settings name

    def filter_npmrc(self, text: str) -> str:
        """KEY=VALUE lines, which Go's env file has too."""
        return self._filter_lines(text, _ASSIGNMENT, "=")

    def filter_yarnrc(self, text: str) -> str:
        return self._filter_lines(text, _YARN_ASSIGNMENT, " ")

    def filter_gradle_properties(self, text: str) -> str:
        """Builds name their own properties freely, so of those only URLs and booleans are retained."""
        lines = [line.strip() for line in _LINE_BREAK.split(text)]
        logical_lines = "\n".join(line for line in lines if not line.startswith(("#", "!"))).replace(
            "\\\n", ""
        )
        output = []
        for match in filter(None, map(_PROPERTY.fullmatch, logical_lines.split("\n"))):
            name, value = match[1], match[2].replace("\\:", ":")
            is_known = _GRADLE_PROPERTY.match(name) or "://" in value or value in ("true", "false")
            if is_known and (public_value := self._filter_value(name, value)) is not None:
                output.append(f"{name}={public_value}\n")
        return "".join(output)

    def filter_ini(self, text: str) -> str:
        import configparser

        class Parser(configparser.RawConfigParser):
            def optionxform(self, optionstr: str) -> str:
                return optionstr  # Mercurial's names are case-sensitive

        # % starts Mercurial's %include, whose target would not be filtered.
        source = Parser(
            strict=False,
            comment_prefixes=("#", ";", "%"),
            inline_comment_prefixes=("#", ";"),
            default_section="",
        )
        try:
            source.read_file(io.StringIO(text, newline=None))
        except configparser.Error as error:
            raise ValueError from error
        sections = self._filter_value("", {name: dict(source[name]) for name in source.sections()})
        return "".join(
            f"[{section}]\n"
            + "".join(f"{name} = {value.replace('\n', '\n  ')}\n" for name, value in items.items())
            for section, items in sections.items()
        )

    def filter_toml(self, text: str) -> str:
        import tomllib

        return _format_toml_table(self._filter_value("", tomllib.loads(text)), "")

    def filter_yaml(self, text: str) -> str:
        import yaml

        class Loader(yaml.SafeLoader):
            pass

        class Dumper(yaml.SafeDumper):
            pass

        # Scalars other than strings keep their spelling: as a float, 3.10 would become 3.1.
        for tag in ("bool", "int", "float", "timestamp"):
            Loader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda _, node: node)
        Dumper.add_representer(yaml.ScalarNode, lambda _, node: node)
        try:
            if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > _MAX_YAML_ALIASES:
                raise LimitError(f"it has more than {_MAX_YAML_ALIASES} YAML aliases")
            document = self._filter_value("", yaml.load(text, Loader) or {})
        except yaml.YAMLError as error:
            raise ValueError from error
        if not isinstance(document, dict):
            raise ValueError
        return yaml.dump(document, Dumper=Dumper, sort_keys=False, explicit_start=True, width=1 << 20)

    def filter_xml(self, text: str) -> str:
        from xml.etree import ElementTree

        def filter_element(element: ElementTree.Element) -> bool:
            element.tag, element.tail = element.tag.rpartition("}")[2], None
            name = element.get("key", element.tag)  # NuGet writes <add key="NAME" value="VALUE"/>
            element.text = self._filter_value(name, (element.text or "").strip())
            attributes = {
                key: redact_value(value) if key == "key" else self._filter_value(key, value)
                for key, value in element.items()
                if "}" not in key
            }
            element.attrib = {key: value for key, value in attributes.items() if value is not None}
            element[:] = [child for child in element if filter_element(child)]
            return element.text is not None

        try:
            root = ElementTree.fromstring(text.lstrip())
        except ElementTree.ParseError as error:
            raise ValueError from error
        filter_element(root)
        return ElementTree.tostring(root, encoding="unicode")

    def check_script(self, text: str) -> str:
        """For a file that cannot be rewritten: return it unchanged, or raise `CredentialError`."""
        if has_credential(text):
            raise CredentialError
        return text

    def filter_metadata(self, text: str) -> str:
        """For a record of an installation, in any text format: remove the credentials from its URLs."""
        if (redacted := redact_value(text)) is None:
            raise CredentialError
        return redacted

    def _filter_lines(self, text: str, assignment: re.Pattern[str], separator: str) -> str:
        output = []
        for line in map(str.strip, _LINE_BREAK.split(text)):
            if not line or line.startswith(("#", ";")):
                continue
            if not (match := assignment.fullmatch(line)):
                raise ValueError
            name, value = (match[1], match[2]) if match[1] else (line, "true")
            value = next(_VALUE_BEFORE_COMMENT.finditer(value))[0]
            if (public_value := self._filter_value(name.strip('"'), value)) is not None:
                output.append(f"{name}{separator}{public_value}\n")
        return "".join(output)

    def _filter_value(self, name: str, value: Any, *, is_user_defined_name: bool = False) -> Any:
        """Return `value` without credentials, or None to omit the setting."""
        if redact_value(name) != name or (not is_user_defined_name and self._is_omitted(name, value)):
            return None
        match value:
            case dict():
                items = {
                    key: self._filter_value(
                        str(key), item, is_user_defined_name=_is_named_by_user(name, item)
                    )
                    for key, item in value.items()
                    if not (name == "env" and is_random_value(item))  # a variable's name may reveal nothing
                }
                return {key: item for key, item in items.items() if item is not None}
            case list():
                elements = [self._filter_value(name, item, is_user_defined_name=True) for item in value]
                # Part of a command line or of a list of flags would have another meaning.
                return None if None in elements else elements
            case str():
                if _CA_FILE_NAME.fullmatch(name):
                    self.ca_files.append(value.strip("\"'"))
                return redact_value(value)
        return value

    def _is_omitted(self, name: str, value: Any) -> bool:
        if _OUTPUT_DIRECTORY_NAME.fullmatch(name):
            paths = [str(path).strip("\"'") for path in (value if isinstance(value, list) else [value])]
            return any(path.startswith("/") and not is_in_directory(path, self._home) for path in paths)
        if _PROXY_NAME.search(name) and not self._keep_proxies:
            return True  # only the sandbox's own proxy is reachable
        return is_secret_setting(name, value) or bool(_OMITTED_NAME.fullmatch(name))


type FilterMethod = Callable[[SettingsFilter, str], str]


def _is_named_by_user(table_name: str, item: object) -> bool:
    if _NAME_TABLE.fullmatch(table_name):
        return isinstance(item, dict) or "://" in str(item)
    return bool(_PACKAGE_TABLE.fullmatch(table_name))


def _format_toml_table(table: dict[str, Any], prefix: str) -> str:
    """Tables get headers, because some tools do not accept inline tables in their place."""
    lines, subtables = [], []
    for key, value in table.items():
        name = _format_toml_value(key)
        if isinstance(value, dict):
            subtables.append(f"[{prefix}{name}]\n{_format_toml_table(value, f'{prefix}{name}.')}")
        else:
            lines.append(f"{name} = {_format_toml_value(value)}\n")
    return "".join(lines + subtables)


def _format_toml_value(value: Any) -> str:
    match value:
        case dict():
            pairs = (f"{_format_toml_value(key)} = {_format_toml_value(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        case list():
            return f"[{', '.join(map(_format_toml_value, value))}]"
        case str() | bool():
            return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return str(value)
