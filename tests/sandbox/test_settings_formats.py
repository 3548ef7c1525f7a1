"""The filters for tools' settings files."""

import contextlib
import string
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acp_server.sandbox.environment import build_agent_environment
from acp_server.sandbox.redaction import redact_value
from acp_server.sandbox.settings_files import SETTINGS_FILES
from acp_server.sandbox.settings_formats import CredentialError, LimitError, SettingsFilter

FILTER = SettingsFilter("/home/user", keep_proxies=False)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("https://token@example.com/a", "https://example.com/a"),
        ("https://me@example.org:p@ss@example.com:8443/a", "https://example.com:8443/a"),
        ("https://me:pa/ss@example.com/a", "https://example.com/a"),
        ("https://example.com:8443/@scope/a", "https://example.com:8443/@scope/a"),
        (
            "https://example.com/a,https://u:p@example.org|direct",
            "https://example.com/a,https://example.org|direct",
        ),
        ("https://example.com/aB3aB3aB3aB3aB3aB3/simple", "https://example.com/REDACTED/simple"),
        ("https://example.com/a?subdirectory=b&rev=v1#c", "https://example.com/a?subdirectory=b&rev=v1#c"),
        ("https://example.com/a?rev=v1&sig=b", "https://example.com/a"),
        ("https://example.com/auth/0a1b2c3d-0a1b-0a1b/v3", "https://example.com/auth/REDACTED/v3"),
        ("ssh://git@example.com/a", "ssh://git@example.com/a"),
        ("/home/user/sk-learn-experiments-2/bin", "/home/user/sk-learn-experiments-2/bin"),
        ("-Xmx1g -Drepo.password=a", None),
        ("Authorization: Basic YTpi", None),
    ],
)
def test_redact_value(value, expected):
    assert redact_value(value) == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_npmrc_retains_only_usable_settings(newline):
    lines = ["; comment", " a = 1 # comment", 'b="x # y"', "ignore-scripts", "c[]=1", "cache=/home/user/c"]
    lines += [
        "GONOPROXY=a",
        "store-dir=/data",
        "https-proxy=http://example.com",
        "_auth=a",
        "//a/:_password=b",
    ]
    expected = 'a=1\nb="x # y"\nignore-scripts=true\nc[]=1\ncache=/home/user/c\nGONOPROXY=a\n'
    assert FILTER.filter_npmrc(newline.join(lines)) == expected


def test_proxy_is_retained_on_the_host_network():
    settings_filter = SettingsFilter("/home/user", keep_proxies=True)
    assert settings_filter.filter_npmrc("proxy=http://a:b@example.com") == "proxy=http://example.com\n"


@given(st.text(string.ascii_letters + string.digits + "@:%!$&*+=._~-", min_size=1))
def test_password_in_url_is_removed(password):
    assert redact_value(f"https://user:{password}@example.com/a") == "https://example.com/a"


@given(st.text().filter(lambda text: redact_value(text) == text))
def test_toml_strings_round_trip(text):
    literal = "".join(f"\\U{ord(character):08x}" for character in text)
    source = f'a = "{literal}"\nb = 2027-01-01T00:00:00Z\n[[c."d.e"]]\nf = [1.5, true, {{g = "{literal}"}}]'
    assert tomllib.loads(FILTER.filter_toml(source)) == tomllib.loads(source)


@pytest.mark.parametrize("method", [method for method in SETTINGS_FILES if method])
@given(
    text=st.lists(st.sampled_from([*"[]{}<>/=:#;%\"'\\\n\r\t -a1\0", "[a]\n", "<a>", "</a>"])).map("".join)
)
def test_invalid_input_raises_only_documented_errors(method, text):
    with contextlib.suppress(ValueError, CredentialError):
        assert isinstance(method(FILTER, text), str)


def test_environment_omits_credentials_named_after_a_registry():
    public = {"CARGO_REGISTRIES_KEYCLOAK_INDEX": "https://example.com", "JJ_USER": "a"}
    names = ("POETRY_PYPI_TOKEN_MY_REGISTRY", "UV_INDEX_A_USERNAME", "POETRY_HTTP_BASIC_A_USERNAME")
    assert build_agent_environment(public | dict.fromkeys(names, "a"), (), True) == public


@pytest.mark.parametrize("template", ["export {}={}", "set -gx {} {}", "setenv {} '{}'"])
def test_script_that_exports_a_credential_is_rejected(template):
    for script in (template.format("DB_HOST", "a"), template.format("DB_PASS", "$OTHER")):
        assert FILTER.check_script(script) == script
    with pytest.raises(CredentialError):
        FILTER.check_script(template.format("DB_PASS", "a"))


def test_package_names_are_not_mistaken_for_credentials():
    source = """
        exclude-newer-package.tiktoken = "2026-01-01"
        extra-build-dependencies.tokenizers = ["a"]
        patch.crates-io.keyring.path = "a"
        tools.gopass = "1"
    """
    assert tomllib.loads(FILTER.filter_toml(source)) == tomllib.loads(source)


def test_env_table_omits_random_values():
    public = '[env]\nA = "aarch64-unknown-linux-gnu"\nB = "/nix/store/0a1b2c3d4e0a1b2c3d4e0a1b-a"\n'
    source = public + 'STRIPE = "live_0a1b2c3d4e0a1b2c3d4e0a1b"'
    assert tomllib.loads(FILTER.filter_toml(source)) == tomllib.loads(public)


def test_yaml_scalars_keep_their_spelling():
    source = "---\na: 3.10\nb: '3.10'\nc: off\nd: 010\n:e: 2027-01-01\n1.20: f\n"
    assert FILTER.filter_yaml(source) == source


def test_yaml_alias_expansion_is_limited():
    assert FILTER.filter_yaml("a: &a [x]\nb: *a") == "---\na:\n- x\nb:\n- x\n"
    levels = (f"a{index + 1}: &a{index + 1} [*a{index}, *a{index}]\n" for index in range(40))
    with pytest.raises(LimitError):
        FILTER.filter_yaml("a0: &a0 [x]\n" + "".join(levels))
