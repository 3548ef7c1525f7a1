"""A printed remedy, pasted into a shell, exempts exactly the path that it names."""

import os
import re
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.fs import FsError, PathRules, Workspace
from acp_server.fs.rules.path_rules import format_exemption_option
from support.trees import create_files

NAMES = st.text("ab*?[]{},\\ !#~'\"$`\n\r\t\x1bé\udcff", min_size=1, max_size=6)


def split_shell_words(text):
    output = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {text}"])
    return os.fsdecode(output).split("\0")[:-1]


def list_readable(host, paths):
    return [path for path in paths if host.outcome(f"cat {shlex.quote(path)}") != "denied"]


def get_printed_options(host):
    with host.turn():
        pass
    return split_shell_words(re.search(r"start acp-server with `(.*)`", host.notices[0])[1])


@pytest.mark.parametrize(
    ("directory", "name"),
    [("app", ".env"), ("my [app]", "a*\n'.key"), ("app", f"{'a' * 200}/{'a' * 200}/.env")],
    ids=["plain", "special characters", "long"],
)
def test_notice_remedy_unmasks_one_file(sandboxed, home, directory, name):
    first_root, second_root = home / "a" / directory, home / "b"
    paths = [f"{parent}/{name}" for parent in (first_root, first_root / "deploy", second_root)]
    paths += [f"{first_root}/z{first_root}/{name}", f"{first_root}{first_root}/{name}"]
    paths += [f"{first_root}/a*x'.key"] * name.endswith(".key")
    create_files(home, *paths)
    options = ["--workspace", first_root, "--workspace", second_root]
    host = sandboxed(*options, session=first_root)
    assert list_readable(host, paths) == []
    host = sandboxed(*options, *get_printed_options(host), session=first_root)
    assert list_readable(host, paths) == [min(paths)]


@pytest.mark.parametrize("target", ["a.txt", "a.key"])
def test_notice_remedy_unmasks_symlink_target(sandboxed, root, target):
    create_files(root, target, f"b.key -> {target}", "deploy/b.key")
    host = sandboxed(*get_printed_options(sandboxed()))
    host.check(works=[f"cat {target}", "cat b.key"], denied=["cat deploy/b.key"])


@settings(max_examples=60)
@given(directory=NAMES, name=NAMES, other_name=NAMES, is_in_root=st.booleans())
def test_negation_matches_one_path(directory, name, other_name, is_in_root):
    roots = [f"/work{directory}", "/second"]
    path = f"{roots[0] if is_in_root else '/data'}/{name}"
    remedy = format_exemption_option("--hide", path, roots)
    assert remedy.isprintable()
    _, pattern = split_shell_words(remedy)
    rules = PathRules(hide=["*", pattern]).anchor_to(roots)
    paths = {path, f"{os.path.dirname(path)}/{other_name}"}
    paths |= {root + suffix for root in roots for suffix in (path, f"/sub/{name}")}
    assert [candidate for candidate in paths if not rules.is_hidden(candidate, False)] == [path]


def test_request_remedy_works_in_root_with_space(tmp_path):
    create_files(root := tmp_path / "my app", ".env", "deploy/.env")
    with pytest.raises(FsError) as denial:
        Workspace(root, trusted=True).read_text(".env")
    _, pattern = split_shell_words(denial.value.option)
    workspace = Workspace(root, trusted=True, rules=PathRules(hide=[pattern]))
    workspace.read_text(".env")
    with pytest.raises(FsError, match="hidden"):
        workspace.read_text("deploy/.env")
