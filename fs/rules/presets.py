"""The names that `--hide-secrets` hides. Paths here are absolute and folded."""

import os
import re
from collections.abc import Sequence

_TOOLS = """
    .aws .azure .cache/huggingface/token .cargo/credentials .cargo/credentials.toml .config/gcloud .config/gh
    .config/git/credentials .docker/config.json .gem/credentials .git-credentials .gnupg .kube
    .local/share/keyrings .netrc .npmrc .password-store .pgpass .pypirc .ssh
    .terraform.d/credentials.tfrc.json .vault-token
    .composer/auth.json .config/binstar .config/composer/auth.json .config/pypoetry/auth.toml
    .continuum/anaconda-client .ivy2/.credentials .local/share/gem/credentials .local/share/uv/credentials
    .m2/settings-security.xml .mamba/auth .sbt/.credentials
"""
_AGENT_LOGINS = """
    .claude.json .claude/.credentials.json .claude/backups .codex/auth.json .codex/.credentials.json
    .config/cursor/auth.json .config/github-copilot .config/goose/secrets.yaml .copilot/config.json
    .gemini/.env .gemini/gemini-credentials.json .gemini/mcp-oauth-tokens.json .gemini/oauth_creds.json
    .kimi/credentials .kimi-code/credentials .local/share/opencode/auth.json
    .local/share/opencode/mcp-auth.json .qwen/.env .qwen/mcp-oauth-tokens.json .qwen/oauth_creds.json
    .vibe/.env .config/anthropic .gemini/a2a-oauth-tokens.json .gemini/google_accounts.json
    .qwen/extension-secrets-v1.json .qwen/mcp-oauth-tokens-v2.json .qwen/subscription_credentials.json
"""
_BROWSERS = """
    .config/BraveSoftware .config/chromium .config/google-chrome .config/google-chrome-beta
    .config/google-chrome-unstable .config/microsoft-edge .config/mozilla .config/opera .config/vivaldi
    .librewolf .mozilla .pki/nssdb .thunderbird .var/app/com.brave.Browser .var/app/com.google.Chrome
    .var/app/org.chromium.Chromium .var/app/org.mozilla.firefox snap/chromium/common snap/firefox/common
    Library/Cookies Library/Keychains Library/Safari
"""
_MACOS_BROWSERS = ("BraveSoftware", "Chromium", "Firefox", "Google/Chrome", "Microsoft Edge")
_HISTORIES = """
    .bash_history .histfile .local/share/atuin .local/share/fish/fish_history .mysql_history
    .node_repl_history .psql_history .python_history .rediscli_history .sh_history .sqlite_history .zhistory
    .zsh_history .zsh_sessions
"""
# The sandbox checks these paths in the home directory without a scan. They are hidden in any directory.
CREDENTIAL_PATHS = (
    *f"{_TOOLS} {_AGENT_LOGINS} {_BROWSERS} {_HISTORIES}".split(),
    *(f"Library/Application Support/{name}" for name in _MACOS_BROWSERS),
)
# Variables that relocate some of `CREDENTIAL_PATHS`.
_RELOCATION_VARIABLES = {
    "CARGO_HOME": ".cargo/",
    "CLAUDE_CONFIG_DIR": ".claude/",
    "CODEX_HOME": ".codex/",
    "COPILOT_HOME": ".copilot/",
    "HISTFILE": ".bash_history",
    "KIMI_CODE_HOME": ".kimi-code/",
    "QWEN_HOME": ".qwen/",
    "XDG_CONFIG_HOME": ".config/",
    "XDG_DATA_HOME": ".local/share/",
}

_CREDENTIALS = frozenset(path.lower() for path in CREDENTIAL_PATHS)
_CREDENTIAL_BASENAMES = frozenset(path.rpartition("/")[2] for path in _CREDENTIALS)
_EXTENSIONS = "env|pem|key|p12|pfx|jks|keystore|ppk"
_SECRET_FILE = re.compile(
    rf"""
    \.env(?:rc)?(?:[._~\ -].*)?
    | id_(?:rsa|dsa|ecdsa|ed25519)(?:[._-].*)?
    | .*\.(?:{_EXTENSIONS})
    | credentials\.json | \.htpasswd
    """,
    re.VERBOSE | re.DOTALL,
)
# The names of backup and swap files: NAME~, #NAME#, .NAME.swp, NAME.bak.
_BACKUP_EXTENSIONS = r"sw[nop]|un~|~\d+~|bak|old|orig|save"
_BACKUP_NAME = re.compile(rf"#(.+)#|(.+?)(?:~|\.(?:{_BACKUP_EXTENSIONS}))", re.DOTALL)
_SECRET_NAME_FRAGMENT = re.compile(rf"\.(?:{_EXTENSIONS}|htpasswd|{_BACKUP_EXTENSIONS})")
# Hiding a bundle of certificate authorities would break TLS for the tools that carry one.
_PUBLIC_FILE = re.compile(
    r"""
    .*[._-](?:example|sample|template|dist|pub)
    | \.?(?:example|sample|template)\.env
    | (?:cacerts?|cert|roots|.*ca-bundle)\.pem
    """,
    re.VERBOSE | re.DOTALL,
)
# What a package manager installs is public, and it must be able to replace all of it.
_DEPENDENCIES = re.compile(
    r"""
    /(?: node_modules | bower_components | site-packages | dist-packages | vendor/bundle | pkg/mod
       | \.cargo/(?:registry|git) | \.m2/repository | \.gradle/caches | archive-v\d+ )/
    """,
    re.VERBOSE,
)


def list_home_secrets() -> list[str]:
    """Return the possible paths of the current user's credentials."""
    home = os.path.realpath(os.path.expanduser("~"))
    return [*(os.path.join(home, path) for path in CREDENTIAL_PATHS), *list_relocated_secrets()]


def list_relocated_secrets() -> list[str]:
    """Return the credential paths that an environment variable has relocated."""
    return [
        os.path.normpath(os.path.join(os.path.realpath(directory), path.removeprefix(default_prefix)))
        for variable, default_prefix in _RELOCATION_VARIABLES.items()
        if os.path.isabs(directory := os.environ.get(variable, "")) and not directory.startswith("/dev/")
        for path in CREDENTIAL_PATHS
        if path.startswith(default_prefix)
    ]


def is_secret(path: str, is_directory: bool, root_length: int) -> bool:
    """`root_length` is the length of the root that contains `path`, which may itself be in node_modules."""
    if dependency_match := _DEPENDENCIES.search(path, root_length):
        return is_credential(path[: dependency_match.start()])
    if _is_secret_original(path, is_directory):
        return True
    return not is_directory and any(
        _is_secret_original(original, False) for original in guess_original_paths(path)
    )


def guess_original_paths(path: str) -> list[str]:
    """Return the paths of which `path` may be a backup, based on its name."""
    directory, _, name = path.rpartition("/")
    if not (match := _BACKUP_NAME.fullmatch(name)):
        return []
    original = match[1] or match[2]
    return [f"{directory}/{original}", f"{directory}/{original.removeprefix('.')}"]  # Vim prepends a dot


def _is_secret_original(path: str, is_directory: bool) -> bool:
    if is_credential(path):
        return True
    name = path.rpartition("/")[2]
    # A directory named .env is a Python virtual environment.
    return not is_directory and bool(_SECRET_FILE.fullmatch(name)) and not _PUBLIC_FILE.fullmatch(name)


def is_credential(path: str) -> bool:
    """Return whether `path` or an ancestor ends in one of the `CREDENTIAL_PATHS`."""
    names = path.split("/")
    return not _CREDENTIAL_BASENAMES.isdisjoint(names) and any(
        "/".join(names[start:end]) in _CREDENTIALS
        for end in range(1, len(names) + 1)
        if names[end - 1] in _CREDENTIAL_BASENAMES
        for start in range(max(0, end - 4), end)
    )


def has_secret_name(names: Sequence[str]) -> bool:
    """A fast filter for a directory's `names`. It has false positives, but no false negatives."""
    joined = "/" + "/".join(names)
    return (
        not _CREDENTIAL_BASENAMES.isdisjoint(names)
        or "~" in joined
        or "#" in joined
        or "/id_" in joined
        or "/credentials.json" in joined
        or bool(_SECRET_NAME_FRAGMENT.search(joined))
    )
