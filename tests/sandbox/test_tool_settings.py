"""Tools in the sandbox get the user's settings, and none of the credentials stored with them."""

import http.server
import os
import ssl
import sys
import threading
import zipfile

import pytest

from support.programs import require_program
from support.trees import create_files, git

TOKEN = "DUMMYVALUE"
URL = f"https://user:{TOKEN}@example.com/mirror"
NPMRC = f"registry=https://example.com/mirror\n//example.com/:_authToken={TOKEN}\n"
CONDARC = f"channels:\n  - https://example.com/t/{TOKEN}/mirror\n"
MAVEN = f"""<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0"><!-- {TOKEN} -->
    <servers><server><id>a</id><password>{TOKEN}</password></server></servers>
    <mirrors><mirror><url>{URL}</url></mirror></mirrors></settings>"""
# Each has a credential, and names example.com/mirror.
FILTERED_FILES = {
    ".npmrc": NPMRC,
    "code/.npmrc": NPMRC,
    "code/app/.npmrc": NPMRC,
    "code/app/packages/a/.npmrc": NPMRC,
    ".config/pnpm/rc": NPMRC,
    ".nvm/versions/node/v26.0.0/etc/npmrc": NPMRC,
    ".nvm/versions/node/v26.0.0/lib/node_modules/npm/npmrc": NPMRC,
    ".local/share/fnm/node-versions/v26/installation/etc/npmrc": NPMRC,
    ".volta/tools/image/node/26/etc/npmrc": NPMRC,
    ".asdf/installs/nodejs/26/etc/npmrc": NPMRC,
    ".local/share/mise/installs/node/26/etc/npmrc": NPMRC,
    "node/etc/npmrc": NPMRC,
    ".yarnrc": f'registry "{URL}"\n"//example.com/:_authToken" "{TOKEN}"\n',
    ".yarnrc.yml": f"npmScopes:\n  auth0:\n    npmRegistryServer: {URL}\n    npmAuthToken: {TOKEN}\n",
    ".bunfig.toml": f'[install]\nregistry = {{url = "{URL}", token = "{TOKEN}"}}\n',
    ".config/uv/uv.toml": f'[[index]]\nurl = "{URL}" # {TOKEN}\n',
    ".config/pip/pip.conf": f"[global]\nextra-index-url =\n  {URL}?sig={TOKEN}\n",
    ".virtualenvs/app/pip.conf": f"[global]\nindex-url = {URL}\n",
    ".pyenv/versions/3.15.0/envs/app/pip.conf": f"[global]\nindex-url = {URL}\n",
    ".config/pdm/config.toml": f'[pypi]\nurl = "{URL}"\npassword = "{TOKEN}"\n',
    ".cargo/config.toml": f'[registries.keycloak]\nindex = "{URL}"\ntoken = "{TOKEN}"\n',
    ".config/mise/config.toml": f'[env]\nSTRIPE_KEY = "{TOKEN}"\nDATABASE_URL = "{URL}"\n',
    ".config/go/env": f"GOPROXY={URL},direct\nGOAUTH=echo {TOKEN}\n",
    "sdk/go1.27/go.env": f"GOPROXY={URL}\n",
    ".condarc": CONDARC,
    "miniconda3/.condarc": CONDARC,
    "miniforge3/envs/app/.condarc": CONDARC,
    "anaconda3/condarc.d/company.yaml": CONDARC,
    ".conda/envs/app/condarc": CONDARC,
    ".m2/settings.xml": MAVEN,
    ".sdkman/candidates/maven/4/conf/settings.xml": MAVEN,
    ".nuget/NuGet/NuGet.Config": f'<configuration><add key="a" value="{URL}"/>'
    f'<add key="ClearTextPassword" value="{TOKEN}"/></configuration>',
    ".gradle/gradle.properties": f"repoUrl={URL}\nnexus=\\\n {TOKEN}\nsystemProp.a.password: {TOKEN}\n",
    ".gemrc": f":sources:\n- {URL}\n:api_key: {TOKEN}\n",
    ".rbenv/versions/4.0/etc/gemrc": f":sources:\n- {URL}\n",
    ".bundle/config": f'BUNDLE_MIRROR__ALL: "{URL}"\nBUNDLE_EXAMPLE__COM: "{TOKEN}"\n',
    ".hgrc": f"[paths]\na = {URL}\n[auth]\na.password = {TOKEN}\n",
}
WITHHELD_FILES = dict.fromkeys(
    """
    .virtualenvs/app/.env .virtualenvs/postactivate .virtualenvs/app/bin/postactivate .nvm/.npmrc .nvm/.env
    .pyenv/versions/3.15.0/.env .conda/envs/app/.env miniconda3/envs/app/conda-meta/state
    miniconda3/envs/app/etc/conda/activate.d/env_vars.sh miniconda3/pkgs/urls.txt miniconda3/.netrc
    .local/share/uv/tools/a/.env .local/pipx/venvs/a/.env .local/bin/.env .rbenv/vars .rvm/user/db
    .cache/pypoetry/virtualenvs/a/.env sdk/project/.env .rustup/id_rsa .cargo/credentials.toml
    .gem/credentials .m2/settings-security.xml .config/pypoetry/auth.toml .config/anthropic/credentials/a
    .gemini/a2a-oauth-tokens.json .qwen/subscription_credentials.json .qwen/mcp-oauth-tokens-v2.json
    .qwen/extension-secrets-v1.json .config/mise/age.txt .config/mise/config.toml~
    .virtualenvs/app/pip.conf.bak .virtualenvs/app/bin/.env .virtualenvs/app/src/a/.env
    """.split(),  # noqa: SIM905
    TOKEN,
) | {
    ".virtualenvs/app/bin/activate": f"export API_TOKEN={TOKEN}\n",
    "miniconda3/envs/app/etc/conda/activate.d/a.sh": f"export DB_PASSWORD='{TOKEN}'\n",
    ".local/share/uv/tools/a/uv-receipt.toml": f'index-url = "{URL}"\n',
    ".local/pipx/venvs/a/pipx_metadata.json": f'{{"pip_args": ["{URL}"]}}',
    ".config/mise/github_tokens.toml": f'[tokens."example.com"]\ntoken = "{TOKEN}"\n',
    ".virtualenvs/app/src/a/.git/config": f"url = {URL}\n",
    "miniconda3/conda-meta/history": f"# cmd: conda install -c {URL}\n",
    ".pyenv/.git/config": f'[remote "origin"]\nurl = {URL}\n',
    ".gradle/init.d/a.gradle": f"credentials {{ password '{TOKEN}' }}\n",
}


@pytest.fixture(autouse=True)
def _remove_tool_variables(monkeypatch):
    prefixes = (
        "PIP_",
        "UV_",
        "NPM_",
        "PNPM_",
        "GO",
        "YARN_",
        "CONDA",
        "MAMBA",
        "JJ_",
        "HG",
        "NVM_",
        "PYENV_",
    )
    for name in [name for name in os.environ if name.upper().startswith(prefixes)]:
        monkeypatch.delenv(name)


@pytest.fixture
def registry(tmp_path):
    """An HTTP server for the files in its `directory`, which records each request's path and login."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.requests.append((self.path, self.headers.get("Authorization")))

    directory = tmp_path / "registry"
    server = http.server.HTTPServer(("127.0.0.1", 0), lambda *args: Handler(*args, directory=directory))
    server.directory, server.requests, server.address = directory, [], f"127.0.0.1:{server.server_port}"
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server
    server.shutdown()
    thread.join()
    server.server_close()


def add_to_path(monkeypatch, *names):
    directories = [os.path.dirname(require_program(name)) for name in names]
    monkeypatch.setenv("PATH", os.pathsep.join([*directories, os.environ["PATH"]]))


@pytest.mark.parametrize("options", [(), ("--reads", "local")])
def test_settings_are_readable_and_credentials_are_not(sandboxed, home, monkeypatch, options):
    create_files(home, FILTERED_FILES, WITHHELD_FILES, "node/bin/", {".virtualenvs/b/bin/activate": "A=1"})
    monkeypatch.setenv("PATH", f"{home}/node/bin:{os.environ['PATH']}")
    host = sandboxed(*options)
    assert host.attempt(f"grep -rls {TOKEN} ~")[1] == ""
    paths = " ".join(FILTERED_FILES)
    assert host.sh(f"cd; grep -l example.com/mirror {paths}").split() == list(FILTERED_FILES)
    host.check(works=[". ~/.virtualenvs/b/bin/activate"], read_only=["echo > .npmrc", "echo > ~/.npmrc"])


def test_symlinked_and_relocated_settings_are_filtered(sandboxed, home, outside, monkeypatch):
    create_files(home, {"dotfiles/npmrc": NPMRC, "dotfiles/uv/uv.toml": f'index-url = "{URL}"'})
    create_files(home, ".npmrc -> dotfiles/npmrc", ".config/uv -> ../dotfiles/uv")
    create_files(outside, {"pip.ini": f"[global]\nindex-url = {URL}"})
    monkeypatch.setenv("PIP_CONFIG_FILE", f"{outside}/pip.ini")
    monkeypatch.setenv("UV_DEFAULT_INDEX", URL)
    for options in ((), ("--reads", "local")):
        host = sandboxed(*options)
        output = host.sh("cat ~/.npmrc ~/.config/uv/uv.toml $PIP_CONFIG_FILE; echo $UV_DEFAULT_INDEX")
        assert output.count("https://example.com/mirror") == 4 and TOKEN not in output
        assert host.attempt(f"grep -Rls {TOKEN} ~/dotfiles")[1] == ""


def test_options_override_the_copy(sandboxed, home):
    create_files(home, {".npmrc": NPMRC, "code/app/.npmrc": NPMRC, ".condarc": CONDARC})
    sandboxed("--hide", ".npmrc").check(absent=["cat ~/.npmrc"], denied=["cat .npmrc"])
    assert sandboxed("--allow-read", home / ".npmrc", "--hide", "!~/.npmrc").sh("cat ~/.npmrc") == NPMRC
    assert sandboxed("--reads", "local", "--hide", "!~/.condarc").sh("cat ~/.condarc") == CONDARC


def test_invalid_file_is_withheld_and_reported_once(sandboxed, home):
    create_files(home, {".config/uv/uv.toml": f"token = {TOKEN}", "miniconda3/.condarc": f"[{TOKEN}"})
    (home / ".npmrc").write_text(f"_auth={TOKEN}", encoding="utf-16")
    host = sandboxed()
    with host.turn():
        host.check(absent=["cat ~/.config/uv/uv.toml", "cat ~/.npmrc"], denied=["cat ~/miniconda3/.condarc"])
    notices = " ".join(host.notices)
    assert notices.count("cannot read") == 3 and "uv.toml" in notices and TOKEN not in notices


def test_edit_applies_from_the_next_turn(sandboxed, home, root):
    create_files(home, {".npmrc": "a=1", "code/app/.npmrc": "b=1"})
    host = sandboxed()
    create_files(home, {".npmrc": "a=22", "saved": f"b=22\n_auth={TOKEN}"})
    (home / "saved").replace(root / ".npmrc")
    with host.turn():
        assert host.sh("cat ~/.npmrc .npmrc") == "a=22\nb=22\n"


def test_filtered_project_npmrc_is_not_committed(sandboxed, root):
    create_files(root, {"tracked/.npmrc": "a=1\n"})
    git(root, "init")
    git(root, "add", ".")
    create_files(root, {".npmrc": NPMRC, "tracked/.npmrc": NPMRC})
    host = sandboxed()
    assert host.sh("cat .npmrc tracked/.npmrc") == "registry=https://example.com/mirror\n" * 2
    host.sh("touch new; git add -A; git -c user.name=A -c user.email=a@example.com commit -am message")
    assert git(root, "ls-tree", "-r", "--name-only", "HEAD") == "new\ntracked/.npmrc\n"
    assert git(root, "show", "HEAD:tracked/.npmrc") == "a=1\n"
    assert (root / "tracked/.npmrc").read_text() == NPMRC


def test_symlink_named_npmrc_does_not_expose_a_hidden_file(sandboxed, root):
    create_files(root, {".env": f"PLAIN={TOKEN}"})
    host = sandboxed()
    host.sh("ln -s .env .npmrc")
    with host.turn():
        host.check(denied=["cat .npmrc", "cat .env"])


def test_ca_bundle_in_settings_is_readable(sandboxed, home):
    certificate = ssl.DER_cert_to_PEM_cert(b"certificate")
    create_files(home, {"certs/ca.crt": certificate, "certs/other": TOKEN, ".npmrc": "cafile=~/certs/ca.crt"})
    create_files(home, {".config/pip/pip.conf": "[global]\ncert = ~/certs/other"})
    sandboxed().check(works=["cat ~/certs/ca.crt"], absent=["cat ~/certs/other"])


def test_uv_add_locks_the_users_index(sandboxed, home, root, registry, monkeypatch):
    add_to_path(monkeypatch, "uv")
    create_files(registry.directory, "mirror/dep/")
    with zipfile.ZipFile(registry.directory / "mirror/dep/dep-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("dep-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: dep\nVersion: 1\n")
    index = f'\ufeff[[index]]\r\nurl = "http://user:{TOKEN}@{registry.address}/mirror"\r\ndefault = true\r\n'
    create_files(
        home, {".config/uv/uv.toml": index, "code/app/pyproject.toml": '[project]\nname="a"\nversion="1"'}
    )
    sandboxed("--allow-host", registry.address).sh(f"uv add --no-sync --python {sys.executable} dep")
    assert f'registry = "http://{registry.address}/mirror"' in (root / "uv.lock").read_text()


@pytest.mark.parametrize(
    ("program", "path", "content", "command"),
    [
        ("pip3", ".config/pip/pip.conf", "[global]\nindex-url = {}", "pip3 download --retries 0 dep"),
        ("npm", ".npmrc", "registry = {} ; company", "npm view dep"),
        ("npm", "code/app/.npmrc", "@auth0:registry={}", "npm view @auth0/dep"),
        ("pnpm", ".npmrc", "registry={}", "pnpm add dep"),
        ("go", ".config/go/env", "GOPROXY={}", "go list -m example.com/dep@v1.0.0"),
    ],
)
def test_tool_requests_the_users_mirror(
    sandboxed, home, registry, monkeypatch, program, path, content, command
):
    add_to_path(monkeypatch, program)
    create_files(home, {path: content.format(f"http://user:{TOKEN}@{registry.address}/mirror")})
    create_files(home, {"code/app/package.json": "{}"})
    _, output = sandboxed("--allow-host", registry.address).attempt(command)
    assert any(path.startswith("/mirror/") and "dep" in path for path, _ in registry.requests), output
    assert not any(authorization for _, authorization in registry.requests)


def test_npm_ignores_scripts(sandboxed, home, root, monkeypatch):
    add_to_path(monkeypatch, "npm")
    create_files(root, {"package.json": '{"scripts": {"prea": "touch hook", "a": "touch script"}}'})
    create_files(home, {".npmrc": "ignore-scripts=true\r\nupdate-notifier=false\r\n"})
    sandboxed().sh("npm run a")
    assert (root / "script").exists() and not (root / "hook").exists()


@pytest.mark.parametrize(
    ("program", "path", "content", "command"),
    [
        ("jj", ".config/jj/config.toml", 'user.name = "Zoë"', "jj git init /tmp/a; jj -R /tmp/a show"),
        ("hg", ".hgrc", "[ui]\nusername = Zoë <z@example.com>", "hg config ui.username"),
    ],
)
def test_version_control_has_the_users_name(sandboxed, home, monkeypatch, program, path, content, command):
    add_to_path(monkeypatch, program)
    create_files(home, {path: content})
    assert "Zoë" in sandboxed().sh(command)


def test_jj_has_the_settings_of_only_this_repository(sandboxed, user_shell, monkeypatch):
    add_to_path(monkeypatch, "jj")
    user_shell(
        "jj git init; jj config set --repo user.email a@example.com; jj config set --workspace user.name A"
    )
    user_shell(f"jj git init ../other; jj -R ../other config set --repo user.name {TOKEN}")
    host = sandboxed()
    assert host.sh("jj config get user.email 2>&1; jj config get user.name") == "a@example.com\nA\n"
    assert host.attempt(f"grep -rls {TOKEN} ~")[1] == ""


def test_installation_metadata_is_filtered_without_a_notice(sandboxed, home):
    tools, receipt = ".local/share/uv/tools", 'git = "https://example.com/a?rev=v1"'
    create_files(home / tools, {"a/uv-receipt.toml": f'url = "{URL}"', "b/uv-receipt.toml": receipt})
    host = sandboxed()
    with host.turn():
        assert host.sh(f"cat ~/{tools}/*/uv-receipt.toml") == f'url = "https://example.com/mirror"{receipt}'
        host.check(works=[f"echo >> ~/{tools}/b/uv-receipt.toml"])
    assert "cannot read" not in " ".join(host.notices)
