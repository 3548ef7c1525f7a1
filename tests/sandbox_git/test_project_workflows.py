"""A typical development workflow in three projects gives the same results with and without the sandbox."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import acp_server
from acp_server.sandbox.symlinks import SymlinkResolver
from support.trees import create_files

UNPRIVILEGED_UID = 1000  # when the tests run as root
RUSTUP_HOME = os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup")
PYTHON = os.path.realpath(sys.executable)

# As in husky 8, each install writes to the hooks directory and sets core.hooksPath.
INSTALL_HOOKS = "mkdir -p .husky/_ && echo '*' > .husky/_/.gitignore && git config core.hooksPath .husky"
PIP = ".venv/bin/pip -q --disable-pip-version-check"
NPM = "npm --offline --no-audit --no-fund --no-update-notifier --silent"

# By project: the required program, the files, the user's setup commands, and the workflow's commands.
PROJECTS = {
    "python": (
        PYTHON,
        {
            ".gitignore": ".env\n.venv\n__pycache__\n",
            "app.py": "import dep\nprint(dep.NAME)\n",
            "test_app.py": "import unittest\nclass T(unittest.TestCase):\n def test(self): import app\n",
        },
        [
            f"test -d ~/venv || ({PYTHON} -m venv .venv",
            f"{PIP} install --no-index ../shared/*.whl; mv .venv ~/venv)",
            "cp -a ~/venv .venv",
        ],
        [
            f"{PIP} install --no-index --force-reinstall ../shared/*.whl",
            "cat .venv/lib/*/site-packages/dep/key.pem",
            ".venv/bin/python -m unittest",
            "echo 'print(2)' >> app.py; .venv/bin/python app.py",
            "rm -r .venv",
        ],
    ),
    "node": (
        "npm",
        {
            ".gitignore": ".env\nnode_modules\n",
            ".npmrc": "save-exact=true\n",
            ".husky/pre-commit": "#!/bin/sh\necho checked >> ../shared/hook.log\n",
            "package.json": json.dumps(
                {"name": "app", "scripts": {"prepare": INSTALL_HOOKS, "test": "node ."}}
            ),
            "index.js": "console.log(require('dep'))\n",
            "../shared/package/package.json": json.dumps({"name": "dep", "version": "1.0.0"}),
            "../shared/package/index.js": "module.exports = 'dep'\n",
            "../shared/package/key.pem": "a dependency's test key\n",
        },
        [
            "chmod +x .husky/*",
            "tar czf ../shared/dep.tgz -C ../shared --mtime=@0 --sort=name package",
            f"{NPM} i ../shared/dep.tgz; {NPM} i",
        ],
        [
            f"{NPM} ci",
            "cat node_modules/dep/key.pem",
            f"{NPM} install",
            f"{NPM} config get save-exact",
            f"{NPM} test",
        ],
    ),
    "rust": (
        "cargo",
        {
            ".gitignore": ".env\ntarget\n",
            "Cargo.toml": '[package]\nname = "app"\nversion = "0.1.0"\nedition = "2021"\n[dependencies]\n',
            "src/main.rs": 'fn main() { println!("{}", dep::add(1, 2)); }\n',
        },
        [
            "cargo new -q --lib ../shared/dep; git -C ../shared/dep add .",
            "git -C ../shared/dep commit -m dep",
            'echo "dep = { git = \\"file://${PWD%/*}/shared/dep\\" }" >> Cargo.toml',
        ],
        ["cargo run -q", "cargo new -q --vcs none tool; rm -r tool", "cargo clean -q"],
    ),
}
GIT_SETUP = """
git add .; git commit -m first
git switch -c feature; echo other > test/key.pem; git commit -am key; git switch main
git init --bare ../shared/origin; git remote add origin ${PWD%/*}/shared/origin
git push -u origin main feature; git branch -D feature
git clone . ../shared/lib; git submodule add ${PWD%/*}/shared/lib lib; git commit -m lib
git submodule deinit lib; rm -rf .git/modules
"""
GIT_WORKFLOW = [
    "git status --short --branch",
    "echo more >> notes; git diff; git stash -u -q; git stash pop -q",
    "git switch -q -c work; git add -A; git commit -q -m work",
    "git switch -q feature; cat test/key.pem; git rebase -q work; git switch -q work",
    "git push -q -u origin work; git branch -m work done",
    "git remote add fork https://example.com/fork.git",
    "git submodule -q update --init; git submodule status",
    "git merge -q feature; git tag -m one v1; git gc -q",
    "git status --short --branch",
]
SHOW_FINAL_STATE = """
git status --short --ignored; git log --all --format='%H %d %s'; git config --local -l | sort
git -C ../shared/origin show-ref; git fsck --no-dangling; cat .env; cat ../shared/hook.log
"""


@pytest.fixture
def unprivileged_shell(tmp_path, home):
    """A function that runs a script as a non-root user.

    Under root, a private mount namespace exposes the required paths in directories that only root can enter.
    """
    program_directories = [
        os.path.dirname(executable) for name in ("npm", "cargo") if (executable := shutil.which(name))
    ]
    env = {
        "HOME": str(home),
        "PATH": ":".join([*program_directories, "/usr/bin", "/bin"]),
        "RUSTUP_HOME": RUSTUP_HOME,
        "GIT_CONFIG_NOSYSTEM": "1",
    }
    required_paths = [
        sys.prefix,
        sys.base_prefix,
        Path(acp_server.__file__).parents[1],
        RUSTUP_HOME,
        *program_directories,
    ]
    required_paths = [os.path.abspath(path) for path in (*required_paths, *sys.path) if os.path.isdir(path)]
    chains = map(SymlinkResolver(str(tmp_path)).resolve_path, (sys.executable, *required_paths))
    symlink_directories = [os.path.dirname(link) for chain in chains for link, _ in chain.links]
    required_paths = sorted({Path(path).resolve() for path in (*required_paths, *symlink_directories)})
    inaccessible_directories = {
        ancestor
        for path in (*required_paths, tmp_path)
        for ancestor in path.parents
        if not ancestor.stat().st_mode & 0o001
    }
    prefix = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"]
    for directory in sorted(inaccessible_directories):
        prefix += ["--tmpfs", directory]
    for path in (path for path in (*required_paths, tmp_path) if inaccessible_directories & {*path.parents}):
        for directory in reversed(path.parents):
            prefix += ["--dir", directory]
        prefix += ["--bind" if path == tmp_path else "--ro-bind", path, path]
    prefix += [
        "setpriv",
        f"--reuid={UNPRIVILEGED_UID}",
        f"--regid={UNPRIVILEGED_UID}",
        "--clear-groups",
        "--inh-caps=-all",
    ]

    def run_script(script, cwd, wrapper=()):
        if is_root := os.geteuid() == 0:
            subprocess.run(
                ["chown", "-R", "--from=0", f"{UNPRIVILEGED_UID}:{UNPRIVILEGED_UID}", tmp_path], check=True
            )
        dates = "export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000'"
        command = [*prefix * is_root, *wrapper, "sh", "-ec", f"{dates}\n{script}"]
        result = subprocess.run(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run_script


def make_project(base_directory, files):
    create_files(
        base_directory / "app", files, {"notes": "", ".env": "KEY=secret\n", "test/key.pem": "a test key\n"}
    )
    create_files(base_directory, "shared/hook.log")
    with zipfile.ZipFile(base_directory / "shared/dep-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("dep/__init__.py", "NAME = 'dep'\n")
        wheel.writestr("dep/key.pem", "a dependency's test key\n")
        wheel.writestr("dep-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: dep\nVersion: 1\n")
        wheel.writestr("dep-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("dep-1.dist-info/RECORD", "")


@pytest.mark.parametrize("name", PROJECTS)
def test_workflow_output_is_identical_with_and_without_sandbox(name, unprivileged_shell, tmp_path, home):
    program, files, setup_commands, commands = PROJECTS[name]
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    base_directory, outputs = tmp_path.resolve() / "day", []
    app = base_directory / "app"
    workflow = "\n".join(f"echo {shlex.quote(f'$ {step}')}; {step}" for step in (*commands, *GIT_WORKFLOW))
    sandbox_command = [
        sys.executable,
        "-m",
        "acp_server",
        "run",
        "--sandbox",
        "--allow-write",
        base_directory / "shared",
        "--",
    ]
    for wrapper, read_test in (([], "test"), (sandbox_command, "test !")):
        make_project(base_directory, files)
        unprivileged_shell("\n".join(["git init", *setup_commands, GIT_SETUP]), app)
        check = f'test $(id -u) != 0; {read_test} -n "$(cat .env 2>/dev/null)"'
        workflow_result = unprivileged_shell(f"{check}\n{workflow}", app, wrapper)
        assert (
            "It appeared" not in workflow_result.stderr
            and "only in its sandbox" not in workflow_result.stderr
        )
        outputs.append((workflow_result.stdout, unprivileged_shell(SHOW_FINAL_STATE, app).stdout))
        for directory in (base_directory, home / ".cargo", home / ".npm"):
            shutil.rmtree(directory, ignore_errors=True)
    assert outputs[1] == outputs[0]
    assert "branch.done.merge=refs/heads/work" in outputs[1][1]
