"""Detect credentials in git's config: a token in a remote URL, an Authorization header, a password."""

import re

from acp_server.fs.git.config import Setting, decode_config, parse_settings

_SECRET_NAME = re.compile(r"token|password|passphrase|secret|apikey|extraheader")
# In a URL's userinfo, a password follows a colon, and 20 or more characters are taken for a token.
_SECRET_TEXT = re.compile(
    r"://[^/\s:]*+:[^/\s]*@|https?://[^/\s]{20,}@"
    r"|\b(?=\w*?(?:password|token|secret))\w++=(?![\"']?\$)"  # possessive, to match in linear time
    r"|authorization:|bearer |\bgh[opsur]_|github_pat_|glpat-",
    re.IGNORECASE,
)
_URL_USERINFO = re.compile(r"\A(https?://)[^/\s]*@", re.IGNORECASE)


def is_credential(setting: Setting) -> bool:
    key, value = setting
    return bool(_SECRET_NAME.search(key.rpartition(".")[2]) or _SECRET_TEXT.search(f"{key} {value}"))


def has_credentials(config: bytes) -> bool:
    """Whether `config` contains a credential, in a setting or in a comment."""
    return bool(_SECRET_TEXT.search(decode_config(config))) or any(map(is_credential, parse_settings(config)))


def parse_public_settings(config: bytes) -> list[Setting]:
    """Parse `config`, strip the userinfo from URLs, and omit any other setting that has a credential."""
    settings = ((key, _URL_USERINFO.sub(r"\1", value)) for key, value in parse_settings(config))
    return [setting for setting in settings if not is_credential(setting)]
