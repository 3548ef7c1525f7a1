"""Recognize credentials in tools' settings, whether they come from a file or from the environment."""

import re

_SECRET_NAME = re.compile(
    r"token|secret|passw|passphrase|pass$|pwd|credential|auth(?!or)|authoriz|key(?!s$)|apikeys|(?<!h)otp"
    r"|cookie|login|header|(?<![a-z])pat$"
    r"|(?:_INDEX_|_HTTP_BASIC_|^//|^pypi\.).*username$"  # some registries take a token as the user name
    r"|^BUNDLE_(?!(?:MIRROR|BUILD|LOCAL|GEM)__).*__",  # Bundler names a login after its host
    re.IGNORECASE,
)
# In @auth0:registry the user chose the first part, and in POETRY_PYPI_TOKEN_MIRROR the last.
_SOURCE_NAME = re.compile(r"(?:registry|index|mirror)$|^BUNDLE_MIRROR__", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"""
    (?:token|secret|passw(?:or)?d|passphrase|api[_-]?key|_key|_auth)\w{0,20}+["']?
        (?: [ \t]{0,8}=[ \t]{0,8}["']?[^\s"'$] | (?::\ ?|\ |\()["'][^\s"'$] )
    | authorization: | \bbearer\ | PRIVATE\ KEY-
    | (?-i: \b(?: (?:gh[opsur]_|npm_|sk-|AKIA)[A-Za-z0-9]{16}
                | github_pat_ | glpat- | pypi-Ag | sk-(?:ant|proj)- | xox[abp]- ) )
    """,
    re.IGNORECASE | re.VERBOSE,
)
# The user information extends to the last @ of the authority, because users leave an @ in it unescaped.
_URL_REMAINDER = re.compile(r"""(?<=://)(?:([^/\s]*)@)?([^\s"'<>,|]*)""")
_UNESCAPED_PASSWORD = re.compile(r"[^/:\[]*:(?!\d+/)[^@]*@")
_CONDA_TOKEN = re.compile(r"/t/[^/]+(?=/)")
# A query that selects a revision of a repository is public.
_QUERY = re.compile(r"\?(?!(?:(?:rev|ref|tag|branch|subdirectory)=[^&#]*+&?)++(?![^#]))[^#]*")
_PATH_TOKEN = re.compile(r"(?:(?<=/auth/)|(?<=\.fury\.io/))[\w-]{16,}+(?=/.)")  # MyGet and Gemfury
_RANDOM_VALUE = re.compile(r"(?!/)(?=[\w+/=.-]*+$)(?:.*?[\W_])??(?=[a-z]*+\d)(?=\d*+[a-z])[a-z\d]{20}", re.I)
# In sh, csh and fish. A value that starts with $ is computed, so the script does not contain it.
_EXPORTED_LITERAL = re.compile(r"""\b(?:export|setenv|set(?: -\w+)+) +(\w+)[= ]["']?([^\s"'$`(;]+)""")
_RANDOM_PATH_SEGMENT = re.compile(r"(?<=/)(?=\w*?[a-z])(?=\w*?[A-Z])(?=\w*?\d)\w{16,}+(?![^/])")


def is_secret_setting(name: str, value: object) -> bool:
    is_source = _SOURCE_NAME.search(name) and isinstance(value, str) and "://" in value
    return not is_source and bool(_SECRET_NAME.search(name))


def is_random_value(value: object) -> bool:
    """Whether `value` looks generated, as an API key does."""
    return isinstance(value, str) and bool(_RANDOM_VALUE.match(value))


def has_credential(script: str) -> bool:
    exports = _EXPORTED_LITERAL.findall(script)
    return redact_value(script) != script or any(is_secret_setting(name, value) for name, value in exports)


def redact_value(value: str) -> str | None:
    """Return `value` without the credentials in its URLs, or None if it contains another credential.

    The URL is retained, because without it a tool would silently use its public registry.
    """
    redacted = _URL_REMAINDER.sub(_redact_url, value)
    return None if _SECRET_TEXT.search(redacted) else redacted


def _redact_url(match: re.Match[str]) -> str:
    if match[1] == "git" or match.string.endswith("file://", 0, match.start()):
        return match[0]
    location = match[2]
    if password := _UNESCAPED_PASSWORD.match(location):
        location = location[password.end() :]
    location = _PATH_TOKEN.sub("REDACTED", _CONDA_TOKEN.sub("", _QUERY.sub("", location)))
    return _RANDOM_PATH_SEGMENT.sub("REDACTED", location)
