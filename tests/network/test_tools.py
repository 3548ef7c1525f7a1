"""Real tools fetch from local mirrors through the gateway, each after one approval."""

import base64
import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
import zipfile

import pytest

from support.gated import ProxiedHost
from support.programs import TOOLS_DIRECTORY, require_program

MIRROR_URL = "https://mirror.example.test"
RUSTUP_HOME = os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
PATH = os.pathsep.join([str(TOOLS_DIRECTORY.resolve()), os.environ["PATH"], "/usr/sbin"])

CA_FILE_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
)


def skip_unless_installed(*programs):
    missing = [name for name in programs if not shutil.which(name, path=PATH)]
    return pytest.mark.skipif(bool(missing), reason=f"{missing} not installed")


@pytest.fixture
def script_runner(net, start, root):
    """Run a script in a turn that must request exactly one approval. Return its last output line."""

    def run_script(script, expected_destination="mirror.example.test:443"):
        env = {"HOME": os.environ["HOME"], "PATH": PATH, "RUSTUP_HOME": RUSTUP_HOME}
        host = ProxiedHost(start, root, env=env | dict.fromkeys(CA_FILE_VARIABLES, str(net.authority)))
        turn = host.turn(f"set -e; {script}", "allow_once")
        assert (
            turn.questions == [f"Let the agent connect to {expected_destination}?"]
            and "Refused" not in turn.notices
        ), turn
        print(turn.output)
        return turn.output.splitlines()[-1]

    return run_script


def build_tarball(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as tar:
        for name, text in files.items():
            (member := tarfile.TarInfo(name)).size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


def create_repository(directory):
    commit = "git -c user.name=a -c user.email=a@example.com commit -qm first"
    script = f"git init -q work; cd work; echo fetched >file; git add .; {commit}"
    script += "; git clone -q --bare . ../tool.git"
    directory.mkdir()
    subprocess.run(f"{script}; git -C ../tool.git update-server-info", shell=True, cwd=directory, check=True)
    return directory


@skip_unless_installed("curl")
def test_curl(net, script_runner):
    net.serve_http(443, {"file": "fetched"}, tls=True)
    assert script_runner(f"curl -sS {MIRROR_URL}/file") == "fetched"


@pytest.mark.parametrize("section", [None, "http", f'http "{MIRROR_URL}"'])
def test_git_over_https_overrides_configured_proxy(net, script_runner, scratch_home, section):
    if section:
        (scratch_home / ".gitconfig").write_text(f"[{section}]\nproxy = http://proxy.test:8080\n")
    net.serve_http(443, create_repository(net.directory / "git"), tls=True)
    assert script_runner(f"git clone -q {MIRROR_URL}/tool.git /tmp/tool; cat /tmp/tool/file") == "fetched"


@skip_unless_installed("ssh", "sshd")
@pytest.mark.requires_root  # sshd switches to its privilege separation user
@pytest.mark.parametrize(
    "command",
    [
        "ssh {options} {host} cat {directory}/work/file",
        "scp {options} {host}:{directory}/work/file /tmp/file; cat /tmp/file",
        "git -c core.sshCommand='ssh {options}' clone -q {host}:{directory}/tool.git /tmp/t; cat /tmp/t/file",
    ],
    ids=["ssh", "scp", "git"],
)
def test_ssh_clients(net, script_runner, root, command):
    directory, key = create_repository(net.directory / "git"), net.directory / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    subprocess.run("mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd", shell=True, check=True)
    options = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "UsePAM=yes", "PermitUserRC=no"]
    options += [f"SetEnv=HOME={net.directory}", "Subsystem=sftp internal-sftp"]
    sshd = [
        shutil.which("sshd", path=PATH),
        "-ie",
        "-f/dev/null",
        f"-h{key}",
        *(f"-o{option}" for option in options),
    ]
    net.serve_tcp(22, lambda connection: subprocess.run(sshd, stdin=connection, stdout=connection))
    shutil.copy(key, root / "login")
    (root / "ssh_config").write_text(
        f"IdentityFile {root}/login\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel error\n"
    )
    script = command.format(options=f"-F {root}/ssh_config", host="mirror.example.test", directory=directory)
    assert script_runner(script, "mirror.example.test:22") == "fetched"


@skip_unless_installed("ssh")
def test_ssh_denial_is_reported_with_its_remedy(net, start, root):
    turn = ProxiedHost(start, root).turn("git clone git@a.test:tool", "reject_once")
    assert "a.test port 22: Connection refused" in turn.output and "`/allow a.test:22`" in turn.notices


@skip_unless_installed("curl")
def test_curl_without_proxy(net, script_runner):
    net.serve_http(443, {"file": "fetched"}, tls=True)
    assert script_runner(f"curl -sS --noproxy '*' {MIRROR_URL}/file") == "fetched"


@skip_unless_installed("node")
def test_node_without_proxy(net, script_runner):
    net.serve_http(8080, {"file": "fetched"})
    # `resolve4` uses c-ares, and `http.get` uses getaddrinfo.
    request = "http.get('http://mirror.example.test:8080/file', response => response.pipe(process.stdout))"
    script = f"dns.promises.resolve4('mirror.example.test').then(() => {request})"
    assert script_runner(f'env -i PATH="$PATH" node -e "{script}"', "mirror.example.test:8080") == "fetched"


def test_go_resolver_without_proxy(net, script_runner):
    """`go` is itself a Go program, so nothing has to be compiled."""
    net.serve_http(
        443,
        {
            "example.com/tool/@v/list": "v1.2.3\n",
            "example.com/tool/@v/v1.2.3.mod": "module example.com/tool\n",
            "example.com/tool/@v/v1.2.3.info": '{"Version": "v1.2.3"}',
        },
        tls=True,
    )
    require_program("go")
    variables = f"HOME=/tmp GODEBUG=netdns=go GOPROXY={MIRROR_URL} GOSUMDB=off SSL_CERT_FILE=$SSL_CERT_FILE"
    script = f"cd /tmp; env -i {variables} $(command -v go) list -m -versions example.com/tool"
    assert script_runner(script) == "example.com/tool v1.2.3"


@pytest.mark.parametrize(
    "install",
    [
        "$PYTHON -m pip install --no-cache-dir --disable-pip-version-check",
        pytest.param("uv pip install --no-cache --python $PYTHON", marks=skip_unless_installed("uv")),
    ],
    ids=["pip", "uv"],
)
def test_python_installers(net, script_runner, install):
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as files:
        files.writestr("tool.py", "fetched")
        files.writestr("tool-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tool\nVersion: 1\n")
        files.writestr("tool-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr("tool-1.dist-info/RECORD", "")
    name = "tool-1-py3-none-any.whl"
    net.serve_http(
        443, {"tool/index.html": f'<a href="/{name}">{name}</a>', name: wheel.getvalue()}, tls=True
    )
    script = f"PIP_CONFIG_FILE=/dev/null {install} --index-url {MIRROR_URL} --target /tmp/site tool"
    assert script_runner(f"{script}; cat /tmp/site/tool.py") == "fetched"


def serve_npm_package(net):
    package = {"name": "tool", "version": "1.0.0"}
    tar = build_tarball({"package/package.json": json.dumps(package), "package/file": "fetched"})
    integrity = f"sha512-{base64.b64encode(hashlib.sha512(tar).digest()).decode()}"
    versions = {"1.0.0": package | {"dist": {"tarball": f"{MIRROR_URL}/tool.tgz", "integrity": integrity}}}
    packument = {"name": "tool", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    net.serve_http(443, {"tool": json.dumps(packument), "tool.tgz": tar}, tls=True)


@skip_unless_installed("npm")
def test_npm(net, script_runner):
    serve_npm_package(net)
    install = f"npm install --registry {MIRROR_URL} --no-audit --no-update-notifier --prefix /tmp/p tool"
    assert script_runner(f"{install}; cat /tmp/p/node_modules/tool/file") == "fetched"


@skip_unless_installed("yarn")
def test_yarn(net, script_runner):
    serve_npm_package(net)
    project = "mkdir /tmp/p; cd /tmp/p; echo {} >package.json"
    settings = "npm_config_cafile=$SSL_CERT_FILE YARN_NODE_LINKER=node-modules YARN_ENABLE_TELEMETRY=0"
    install = f"{settings} yarn add tool@{MIRROR_URL}/tool.tgz"
    assert script_runner(f"{project}; {install}; cat node_modules/tool/file") == "fetched"


@skip_unless_installed("node")
@pytest.mark.parametrize(("scheme", "port"), [("https", 443), ("http", 80)])
def test_node_fetch(net, script_runner, scheme, port):
    net.serve_http(port, {"file": "fetched"}, tls=scheme == "https")
    script = f"fetch('{scheme}://mirror.example.test/file').then(r => r.text()).then(console.log)"
    assert script_runner(f'node --no-warnings -e "{script}"', f"mirror.example.test:{port}") == "fetched"


@skip_unless_installed("cargo")
def test_cargo(net, script_runner, root):
    manifest = '[package]\nname = "{}"\nversion = "1.0.0"\n'
    crate = build_tarball(
        {"tool-1.0.0/Cargo.toml": manifest.format("tool"), "tool-1.0.0/src/lib.rs": "// fetched"}
    )
    entry = {
        "name": "tool",
        "vers": "1.0.0",
        "deps": [],
        "features": {},
        "cksum": hashlib.sha256(crate).hexdigest(),
    }
    index = {
        "config.json": json.dumps({"dl": MIRROR_URL + "/{crate}.crate"}),
        "to/ol/tool": json.dumps(entry),
    }
    net.serve_http(443, index | {"tool.crate": crate}, tls=True)
    dependency = '[lib]\npath = "lib.rs"\n[dependencies]\ntool = { version = "1", registry = "own" }\n'
    (root / "Cargo.toml").write_text(manifest.format("mine") + dependency)
    script = f"CARGO_HOME=/tmp/cargo CARGO_REGISTRIES_OWN_INDEX=sparse+{MIRROR_URL}/ cargo fetch"
    assert script_runner(f"{script}; cat /tmp/cargo/registry/src/*/tool-1.0.0/src/lib.rs") == "// fetched"


@skip_unless_installed("mvn")
def test_maven(net, script_runner, root):
    parent = "<groupId>a</groupId><artifactId>b</artifactId><version>1</version>"
    project = "<project><modelVersion>4.0.0</modelVersion>{}</project>".format
    net.serve_http(80, {"a/b/1/b-1.pom": project(f"{parent}<packaging>pom</packaging>")})
    (root / "pom.xml").write_text(project(f"<parent>{parent}</parent><artifactId>mine</artifactId>"))
    mirror = "<mirror><id>own</id><mirrorOf>*</mirrorOf><url>http://mirror.example.test</url></mirror>"
    (root / "settings.xml").write_text(f"<settings><mirrors>{mirror}</mirrors></settings>")
    script = "mvn -q -s settings.xml -Dmaven.repo.local=/tmp/m2 validate; echo; ls /tmp/m2/a/b/1/*.pom"
    assert script_runner(script, "mirror.example.test:80") == "/tmp/m2/a/b/1/b-1.pom"


@skip_unless_installed("javac", "keytool")
def test_jvm(net, script_runner, root):
    net.serve_http(443, {"file": "fetched"}, tls=True)
    body = f'new java.net.URL("{MIRROR_URL}/file").openStream().transferTo(System.out); System.out.println();'
    (root / "Get.java").write_text(
        f"class Get {{ public static void main(String[] a) throws Exception {{{body}}} }}"
    )
    import_command = (
        "keytool -importcert -noprompt -file $SSL_CERT_FILE -keystore /tmp/trust -storepass secret"
    )
    java = "java -Djavax.net.ssl.trustStore=/tmp/trust -Djavax.net.ssl.trustStorePassword=secret"
    assert script_runner(f"{import_command}; {java} Get.java") == "fetched"
