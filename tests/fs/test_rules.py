import shlex
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.fs import Caller, FsError, PathRules, Workspace
from acp_server.fs.patterns.gitignore import GitignorePatterns
from support.rules import get_denial, get_write_denial, open_workspace, parametrize_paths, write_file
from support.trees import isolate_git


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    return isolate_git(tmp_path.resolve() / "home", monkeypatch)


PATTERN_CASES = [
    (["*.lock"], "a/b/uv.lock", True),
    (["*.lock"], "a/uv.lock.md", False),
    (["/top"], "top", True),
    (["/top"], "a/top", False),
    (["vendor/"], "a/vendor/b/c", True),
    (["vendor"], "vendors/c", False),
    (["a/**/z"], "a/b/c/z", True),
    (["workspace"], "file", False),
    (["*"], "a/b", True),
    (["vendor", "!vendor/ours"], "vendor/ours/x", False),
    (["vendor", "!*.md"], "vendor/deep/README.md", False),
    (["vendor", "!*.md"], "vendor/deep/x.c", True),
    (["!*.md", "vendor"], "vendor/README.md", True),
    (["*.c", "!ours/", "ours/x.c"], "ours/x.c", True),
    (["*.c", "!ours/", "ours/x.c"], "ours/y.c", False),
    (["Secret"], "sECRET/x", True),
    (["[A-C].txt"], "b.TXT", True),
    (["ÉTÉ"], unicodedata.normalize("NFD", "été"), True),
    ([unicodedata.normalize("NFD", "été")], "ÉTÉ", True),
    (["secret"], "ſec\u200dret", True),
    (["\\#a", "\\!b"], "!b", True),
    (["{{name}}"], "{{name}}/x", True),
    (["*.log"], "line\nbreak.log", True),
]


@pytest.mark.parametrize(("patterns", "path", "is_matched"), PATTERN_CASES)
def test_protect_denies_only_writes(root, patterns, path, is_matched):
    write_file(root / path)
    files = open_workspace(root, protect=patterns)
    assert files.read_text(path).content == "text"
    assert bool(get_denial(files.edit, path, "text", "new")) == is_matched
    assert bool(get_write_denial(files, path)) == is_matched
    assert (root / path).read_text() == ("text" if is_matched else "new")


@pytest.mark.parametrize(("patterns", "path", "is_matched"), PATTERN_CASES)
def test_hide_denies_all_operations(root, patterns, path, is_matched):
    write_file(root / path)
    files = open_workspace(root, hide=patterns)
    for operation in (files.read_text, files.read_bytes, files.stat):
        assert bool(get_denial(operation, path)) == is_matched
    assert bool(get_write_denial(files, path)) == is_matched
    assert PathRules(hide=patterns).anchor_to([str(root)]).is_hidden(str(root / path), False) == is_matched


GLOB_TOKENS = st.sampled_from(["a", "B", ".a", "*", "**", "?", "[ab]", "[!a]", "\\a", " ", "a ", "\\ "])
GLOBS = st.lists(st.lists(GLOB_TOKENS, min_size=1, max_size=2).map("".join), min_size=1, max_size=3).map(
    "/".join
)
LINES = st.tuples(st.sampled_from(["", "/", "!"]), GLOBS, st.sampled_from(["", "/"])).map("".join)
NAMES = st.lists(st.sampled_from(["a", "b", "ab", "Ba", ".a", "a "]), min_size=1, max_size=4)


@settings(max_examples=300)
@given(st.lists(LINES, min_size=1, max_size=4), st.lists(NAMES, min_size=8, max_size=8), st.booleans())
def test_last_match_on_path_or_ancestor_wins(lines, paths, is_directory):
    lines = [rule.text for rule in GitignorePatterns(lines, fold_case=True).rules]
    patterns, rules = (
        GitignorePatterns(lines, fold_case=True),
        PathRules(hide=lines).anchor_to(["/top/of/it"]),
    )
    for names in paths:
        prefixes = [
            ("/".join(names[:end]), end < len(names) or is_directory) for end in range(1, len(names) + 1)
        ]
        matches = [rule for prefix in prefixes if (rule := patterns.match(*prefix))]
        hidden = bool(matches) and not max(matches, key=lambda rule: rule.index).negated
        assert rules.is_hidden("/".join(["/top/of/it", *names]), is_directory) == hidden


@pytest.mark.parametrize(
    "pattern",
    ["", " ", "!", "/", "#a", "a[", "a\\", "a//b", "./a", "!./a", "../a", "a/../b", "a\nb", "*.{pem,key}"],
)
@pytest.mark.parametrize("option", ["protect", "hide"])
def test_unmatchable_pattern_is_rejected(option, pattern):
    with pytest.raises(FsError) as error_info:
        PathRules(**{option: ["fine", pattern]})
    assert error_info.value.kind == "parse_error"
    assert repr(pattern) in error_info.value.message


def test_string_is_rejected_as_pattern_list():
    with pytest.raises(FsError, match="list of patterns"):
        PathRules(hide="secret")


def test_denial_names_the_rule(root):
    files = open_workspace(root, protect=["*.md", "*.lock"], hide=["private/"], hide_secrets=True)
    assert "--protect '*.lock'" in get_write_denial(files, "uv.lock")
    assert "--hide 'private/'" in get_denial(files.read_text, "private/a")
    assert "--hide-secrets" in get_denial(files.read_text, ".env")
    assert "git's hooks and config" in get_write_denial(files, ".git/config")


def test_directory_pattern_does_not_match_file(root):
    write_file(root / "notes")
    files = open_workspace(root, hide=["notes/"], protect=["build/"])
    assert files.read_text("notes").content == "text"
    assert not get_write_denial(files, "build")


def test_denial_does_not_reveal_whether_hidden_path_exists(root):
    files = open_workspace(root, hide=["private/"])
    paths = ["private", "private/a", "private/a/b", "private/link", "private/link/x"]
    before = [get_denial(files.read_text, path) for path in paths]
    write_file(root / "private/a")
    write_file(root / "public/x")
    (root / "private/link").symlink_to("../public")
    assert [get_denial(files.read_text, path) for path in paths] == before
    assert all(before)


def test_symlinks_and_dot_segments_do_not_bypass_rules(root):
    write_file(root / "private/a")
    write_file(root / "public/b")
    (root / "to-file").symlink_to("private/a")
    (root / "to-folder").symlink_to("private")
    (root / ".env").symlink_to("public/b")
    (root / "locked").symlink_to("public")
    files = open_workspace(root, hide=["private"], protect=["locked/"], hide_secrets=True)
    for path in ("to-file", "to-folder/a", "public/../private/a", "./private//a", ".env"):
        assert get_denial(files.read_text, path)
    assert get_write_denial(files, "locked/b")
    assert not get_write_denial(files, "public/b")


def test_patterns_are_relative_to_each_root_and_anchor(root, tmp_path):
    for name in ("app/config", "app/top", "app/deep/top"):
        write_file(root / name)
    write_file(tmp_path / "state/top")
    rules = PathRules(hide=["/app/config", "/top"], anchors=[root])
    files = Workspace(root / "app", trusted=True, allow_write=[tmp_path / "state"], rules=rules)
    for path in ("config", "top", tmp_path / "state/top"):
        assert get_denial(files.read_text, path)
    assert not get_denial(files.read_text, "deep/top")


def test_workspace_inside_hidden_directory_is_hidden(root):
    write_file(root / "private/app/a")
    assert get_denial(open_workspace(root / "private/app", hide=["private"], anchors=[root]).read_text, "a")


def test_pattern_may_be_absolute_path(root, home, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    for path in (root / "a", root / "b", root / "c", home / "diary"):
        write_file(path)
    rules = PathRules(hide=[f"{root}/a", f"{tmp_path}/alias/b", "~/diary"])
    files = Workspace(root, home, trusted=True, rules=rules)
    assert [bool(get_denial(files.read_text, path)) for path in ("a", "b", "c", home / "diary")] == [
        1,
        1,
        0,
        1,
    ]


def test_absolute_negation_overrides_absolute_pattern(root):
    write_file(root / "a/b")
    assert not get_denial(open_workspace(root, hide=[f"{root}/a", f"!{root}/a/b"]).read_text, "a/b")


def test_no_approval_overrides_a_rule(root, home):
    files = open_workspace(root, protect=["*.lock", f"{home}/bin"], hide_secrets=True)
    approved_caller = Caller(permit=lambda *_: "approval")
    for name in ("uv.lock", "bin/tool", ".ssh/config", ".gitconfig", ".config/git/config", "x/.git/config"):
        assert get_write_denial(files, home / name, caller=approved_caller)
    assert not get_write_denial(files, home / "notes", caller=approved_caller)


def test_negation_does_not_unprotect_internal_files(root):
    files = open_workspace(root, protect=["!*"], protect_git=False, own_files=[root / "audit.jsonl"])
    assert "own files" in get_write_denial(files, "AUDIT.jsonl")


def test_presets_do_not_import_pattern_libraries(root):
    script = (
        "import sys; from acp_server.fs import PathRules, Workspace;"
        "Workspace('.', trusted=True, rules=PathRules(hide_secrets=True)).write_text('a', '');"
        "assert not {'pathspec', 're2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=root, check=True)


@pytest.mark.parametrize("name", ["folder", "out", "loop", "missing"])
@pytest.mark.parametrize("suffix", ["", "/../../open.txt"])
def test_traversal_reveals_nothing_about_hidden_directory(root, outside, name, suffix):
    (root / "private/folder").mkdir(parents=True)
    (root / "private/out").symlink_to(outside)
    (root / "private/loop").symlink_to("loop")
    (root / "open.txt").touch()
    workspace = Workspace(root, trusted=True, rules=PathRules(hide=["private/"]))
    with pytest.raises(FsError, match="The path is hidden by the rule --hide 'private/'"):
        workspace.read_text(f"private/{name}{suffix}")


def test_tilde_expands_to_home_directory(root, home):
    write_file(home / "diary")
    write_file(home / "project/a")
    approved_caller = Caller(permit=lambda *_: "approval")
    for roots in ([home / "project"], [home], [home.parent]):
        files = Workspace(*roots, trusted=True, rules=PathRules(hide=["~"]))
        assert get_denial(files.read_text, home / "diary", caller=approved_caller)
    assert not get_denial(open_workspace(home / "project", hide=["~"]).read_text, "a")
    assert get_write_denial(open_workspace(home, protect=["~/"]), "diary")


def test_no_option_exposes_state_or_config(home):
    paths = [".local/state/acp-server/history/a", ".config/acp-server/config.toml", "dotfiles/acp", "chosen"]
    for path in (paths[0], *paths[2:], ".config/acp-server/other", ".config/other"):
        write_file(home / path)
    (home / paths[1]).symlink_to(home / "dotfiles/acp")
    files = open_workspace(
        home, hide=["!*"], protect=["!*"], hide_secrets=False, private_paths=[home / "chosen"]
    )
    for path in paths:
        assert "own files" in get_denial(files.read_text, path)
        assert "own files" in get_write_denial(files, path)
    assert files.glob("**/*[ar]").paths == [".config/other"]


SAMPLE_NAMES = st.sampled_from(
    [".env", "a.PEM", "id_rsa", ".ssh", ".config", "gh", "a", "b", "É", "node_modules"]
)


@given(st.lists(LINES, max_size=2), st.lists(SAMPLE_NAMES, max_size=3), st.lists(SAMPLE_NAMES), st.booleans())
def test_may_hide_has_no_false_negatives(lines, components, names, is_directory):
    lines = [rule.text for rule in GitignorePatterns(lines, fold_case=True).rules]
    rules = PathRules(hide=[*lines, "/top/b/é"], hide_secrets=True).anchor_to(["/top"])
    directory = "/".join(["/top", *components])
    assert {name for name in names if rules.is_hidden(f"{directory}/{name}", is_directory)} <= set(
        rules.filter_hide_candidates(directory, names)
    )


@parametrize_paths(".env .git/hooks/a private/a*[b]{c,d} uv.lock")
def test_option_in_denial_exempts_the_path(root, path):
    rules = {"hide": ["private/"], "protect": ["*.lock"]}
    with pytest.raises(FsError) as error_info:
        open_workspace(root, hide_secrets=True, **rules).write_text(path, "", parents=True)
    option, pattern = shlex.split(error_info.value.option)
    rules[option[2:]].append(pattern)
    assert not get_write_denial(open_workspace(root, hide_secrets=True, **rules), path)


def test_pattern_does_not_match_ancestors_of_root(root):
    write_file(root / "a")
    assert open_workspace(root, hide=[f"{root.parent.name}/"]).list_folder(".").entries
