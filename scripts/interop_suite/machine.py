"""Simulates a realistic system: an unprivileged user, and a host name and TLS certificate for the model."""

import shlex
import ssl
import subprocess
from pathlib import Path

MODEL_HOST = "model.test"
_USER_ID = "1500"


def build_unprivileged_prefix(directory, home):
    """Return a bwrap prefix that runs a command without capabilities, as the owner of the test's files."""
    hosts, passwd = directory / "hosts", directory / "passwd"
    hosts.write_text(f"127.0.0.1 localhost {MODEL_HOST}\n")
    passwd.write_text(f"user:x:{_USER_ID}:{_USER_ID}::{home}:/bin/bash\n")
    prefix = ["bwrap", "--unshare-user", "--uid", _USER_ID, "--gid", _USER_ID, "--cap-drop", "ALL"]
    prefix += ["--dev-bind", "/", "/"]
    for file in (hosts, passwd):
        prefix += ["--ro-bind", str(file), str(Path("/etc", file.name).resolve())]
    return [*prefix, "--"]


def create_model_certificate(directory):
    """Return the model's TLS context, and the environment variables that make agents trust its CA."""
    for arguments in (
        "-subj /CN=Interop -addext keyUsage=keyCertSign -keyout authority.key -out authority.crt",
        f"-subj /CN={MODEL_HOST} -addext subjectAltName=DNS:{MODEL_HOST} -addext basicConstraints=CA:FALSE"
        " -CA authority.crt -CAkey authority.key -keyout model.key -out model.crt",
    ):
        command = f"openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 {arguments}"
        subprocess.run(shlex.split(command), cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "model.crt", directory / "model.key")
    return context, dict.fromkeys(("NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"), str(directory / "authority.crt"))
